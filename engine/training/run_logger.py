"""What a run records and says as it goes: rows, epoch summaries, TensorBoard, a tracker, and warnings."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from diptych import dist
from diptych.configs.errors import Interrupted, UserError
from diptych.configs.settings import Settings
from diptych.engine.evaluation.scores import figure
from diptych.engine.report.health import SETTLING_STEPS, below_pixels_warning, below_start_warning, collapse_reason
from diptych.engine.store.run import metrics as metrics_file
from diptych.engine.store.run import tracked_runs
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.metrics import Row
from diptych.engine.tracking.tracker import Tracker
from diptych.engine.training.board_pictures import BoardPictures
from diptych.engine.training.task import Task
from diptych.models.methods.base import Metrics
from diptych.utils.console import find_timezone
from diptych.utils.files import append_text
from diptych.utils.memory import peak_memory_mb
from diptych.utils.meters import MetricLogger, SmoothedValue
from diptych.utils.tensorboard_log import TensorboardLogger

log = logging.getLogger("diptych")
T = TypeVar("T")

WAITING_SHARE, WAITING_SECONDS = 0.3, 5.0  # a run that waits this much of its time, and this long, says so
SHOWN_SCORES = ("knn_top1", "raw_pixel_knn_top1", "effective_rank")  # after that of the task


class RunLogger:
    """`started` is when this launch began, by `time.monotonic`. Building it is collective."""

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        task: Task,
        images: int,
        checkpoint: Checkpoint | None,
        started: float,
    ) -> None:
        self.folder = folder
        self.zone = find_timezone(settings.logging.timezone)
        self.every = settings.logging.log_every
        self.batch = settings.schedule.bs
        self.steps = settings.schedule.max_steps
        self.from_trained = not settings.run.starts_untrained
        self.best_by = task.report.best_by
        self.epoch_steps = images // self.batch
        self.scores = list(checkpoint.scores) if checkpoint else []
        self.origin = started - (checkpoint.seconds if checkpoint else 0.0)
        step = checkpoint.step if checkpoint else 0
        folder.write(lambda: metrics_file.rewind(folder.path, step, self.scores))
        board_folder = Path(settings.logging.tb_lg_dir or folder.path / "tensorboard_log")
        self.board = TensorboardLogger(board_folder, task.command, self.every, step)
        self.pictures = BoardPictures(self.board, settings.scoring.eval_every)
        if checkpoint is None:
            folder.write(lambda: tracked_runs.forget(folder.path))
        self.tracker: Tracker | None = None  # it follows metrics.jsonl by itself, so no row is handed to it
        if settings.logging.tracker != "none" and dist.is_master():
            self.tracker = Tracker(settings.logging.tracker, folder.path, settings.compute.timeout)

        self.meters = MetricLogger()
        self.epoch_loss = SmoothedValue()
        self.pending: list[tuple[int, float, Metrics]] = []
        self.faulty_streak = 0  # the latest steps in a row that were skipped for a non-finite number
        self.write_error: UserError | None = None  # on this rank alone; the loop tells the others
        self.aside = {"scoring": 0.0, "saving": 0.0}  # seconds of this launch
        self.warned: set[str] = set()
        self.first_mark: tuple[int, float, float] | None = None
        self.mark = (step, self._training_clock(), 0.0)  # at the last row: its step, the clock, the wait for data

    @property
    def seconds(self) -> float:
        """Over all launches."""
        return time.monotonic() - self.origin

    def _training_clock(self) -> float:
        return self.seconds - sum(self.aside.values())

    @contextlib.contextmanager
    def timing(self, task: str) -> Iterator[None]:
        before = time.monotonic()
        try:
            yield
        finally:
            self.aside[task] += time.monotonic() - before

    def showing_progress(self, batches: Iterable[T], step: int, last_step: int) -> Iterator[T]:
        """The batches of the steps after `step`, up to and including `last_step`."""
        return self.meters.log_every(batches, self.every, last_step, step)

    def log_step(self, step: int, lr: float, metrics: Metrics) -> None:
        """A GPU's figures wait there until a row is due, so that other steps need no sync."""
        self.pending.append((step, lr, metrics))
        if dist.get_device().type == "cpu" or self._has_row(step) or step % self.epoch_steps == 0:
            self.flush()

    def _has_row(self, step: int) -> bool:
        return step in (1, self.steps) or step % self.every == 0

    def flush(self) -> None:
        tensors = [value for *_, metrics in self.pending for value in metrics.values() if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else [])
        pending, self.pending = self.pending, []
        for step, lr, metrics in pending:
            self._record(step, lr, {k: next(numbers) if isinstance(v, Tensor) else v for k, v in metrics.items()})

    def _record(self, step: int, lr: float, figures: dict[str, Any]) -> None:
        ok, faulty = figures.pop("ok"), figures.pop("faulty")
        self.faulty_streak = self.faulty_streak + 1 if faulty else 0
        if self.faulty_streak == 1:
            log.warning(f"Step {step} had a non-finite loss or gradient. All ranks skipped it, and nothing changed.")
        if ok:
            self.meters.update(**figures)
            self.epoch_loss.update(figures["loss"])
        if self._has_row(step):
            row: Row = {"step": step, "epoch": (step - 1) // self.epoch_steps, "lr": lr, **self._speed(step)}
            row |= {name: value if ok and math.isfinite(value) else None for name, value in figures.items()}
            self._append(row)
            self.board.set_step(step)
            self.board.update(per_step=False, **{k: v for k, v in row.items() if k not in ("step", "seconds")})
            medians = {name: meter.median for name, meter in self.meters.meters.items()}
            self._warn_of_collapse({"step": step, **medians})
        if (step % self.epoch_steps == 0 or step == self.steps) and self.epoch_loss.count:
            self._summarise_epoch(step)

    def _speed(self, step: int) -> dict[str, float]:
        before, now = self.mark, (step, self._training_clock(), self.meters.data_wait.total)
        self.mark, self.first_mark = now, self.first_mark or now
        waited, spent = now[2] - self.first_mark[2], now[1] - self.first_mark[1]
        if waited > max(WAITING_SECONDS, WAITING_SHARE * spent):
            self._warn_once(
                "waiting",
                f"This run waits for data {waited / spent:.0%} of its time. Make a fast copy with `pack` and train on "
                "that, raise --dataloader_workers if cores are idle, or move the files to a local disk.",
            )
        seconds = max(now[1] - before[1], 1e-9)
        return {
            "images_per_sec": round(self.batch * (step - before[0]) / seconds, 2),
            "data_wait": round(min(1.0, (now[2] - before[2]) / seconds), 4),
            "seconds": round(self.seconds, 3),
        }

    def _summarise_epoch(self, step: int) -> None:
        now = datetime.now().astimezone(self.zone)
        spent, left = (timedelta(seconds=round(self.seconds * share)) for share in (1, self.steps / step - 1))
        line = (
            f"{now:%Y-%m-%d %H:%M:%S}  epoch {math.ceil(step / self.epoch_steps)}/"
            f"{math.ceil(self.steps / self.epoch_steps)}  step {step}  loss {self.epoch_loss.global_avg:.4f}  "
            f"time {spent}  left {left}"
        )
        self.epoch_loss = SmoothedValue()
        self._write(lambda: append_text(self.folder.path / "pretrain_log.txt", line + "\n"))

    def log_scores(self, step: int, scores: dict[str, float]) -> None:
        row: Row = {"step": step, **scores, "seconds": round(self.seconds, 3)}
        self.scores.append(row | ({} if self.scores else {"format_version": metrics_file.FORMAT_VERSION}))
        self._append(self.scores[-1])
        self.board.set_step(step)
        self.board.update("eval", per_step=False, **scores)
        log.info(self.describe_scores())
        if not self.best_by:  # a classifier of two classes may rightly squeeze its features onto a line
            self._warn_of_collapse(row)
            if self.from_trained and (warning := below_start_warning(self.scores)):
                log.warning(warning)
        if warning := below_pixels_warning(row, self.steps):
            self._warn_once("pixels", warning)

    def has_scores_for(self, step: int) -> bool:
        return bool(self.scores) and self.scores[-1]["step"] == step

    def log_beginning(self, settings: Settings, images: int) -> None:
        log.info(
            f"{settings.run.method} on {settings.backbone.model}: {images:,} images, {self.steps:,} steps of "
            f"{self.batch}, {dist.get_world_size()} x {dist.get_device().type}, {settings.compute.precision}."
        )

    def log_ending(self) -> None:
        outcome = "Finished" if self.has_scores_for(self.steps) else "Stopped and saved"
        pixels = self.scores[0].get("raw_pixel_knn_top1") if self.scores else None
        baseline = "" if pixels is None else f" (raw pixels: {pixels:.1f})"
        log.info(f"{outcome}: {self.describe_scores()}{baseline}. See {self.folder.path / 'report.html'}")
        costs = ", ".join(f"{task} {seconds:.1f} s" for task, seconds in self.aside.items())
        log.info(f"{self.seconds:.0f} s in all; {costs}; peak {peak_memory_mb(dist.get_device()):.0f} MB.")

    def describe_scores(self, row: Row | None = None) -> str:
        """Those of `row`, or the latest ones."""
        row = row or (self.scores[-1] if self.scores else {"step": 0})
        shown = [name for name in (self.best_by, *SHOWN_SCORES) if name and name in row]
        return f"step {row['step']}, " + ", ".join(f"{name} {figure(name, row[name])}" for name in shown)

    def _append(self, row: Row) -> None:
        self._write(lambda: metrics_file.append_row(self.folder.path, row))
        if self.tracker:
            self.tracker.warn_if_failed()

    def _write(self, work: Callable[[], None]) -> None:
        try:
            if self.folder.writes:
                work()
        except UserError as error:
            self.write_error = error

    def _warn_of_collapse(self, row: Row) -> None:
        if reason := collapse_reason(row):
            advice = "If it lasts, start again with a lower --base_lr and a longer warm-up (--wp_ep)."
            # Again whenever the step has doubled, or the one line would soon be lost among the progress lines.
            topic = f"collapse {(row['step'] // SETTLING_STEPS).bit_length()}"
            self._warn_once(topic, f"Signs of collapse at step {row['step']}: {reason}. {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)

    def __enter__(self) -> "RunLogger":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.board.close()
        if self.tracker is None:
            return
        if error is not None and not isinstance(error, Interrupted):
            self.tracker.close("failed")
        else:
            self.tracker.close("finished" if self.has_scores_for(self.steps) else "stopped")
