"""The one training loop, for every method and for finetuning."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.loader import Batch, Loader
from diptych.data.skipped import SkipList, printable
from diptych.data.sources.cache import release_freed_memory
from diptych.data.sources.fingerprint import fingerprint
from diptych.data.sources.source import Splits
from diptych.engine.commands.report import write_report
from diptych.engine.resolve.resume import newer_settings
from diptych.engine.run.checkpoint import save_checkpoint, save_weights
from diptych.engine.run.folder import Row, RunFolder
from diptych.engine.training import build
from diptych.engine.training.monitor import Monitor
from diptych.engine.training.pictures import log_method, log_pictures
from diptych.engine.training.run_logger import Journal
from diptych.engine.training.step import Stepper
from diptych.models.methods.base import Method
from diptych.models.weights.folding import plain_state_dict
from diptych.utils import hardware
from diptych.utils.optim.schedules import Schedule
from diptych.utils.profiling import tracing
from diptych.utils.signals import Interrupted, StopRequest

log = logging.getLogger("diptych")

MOST_FAULTY_STEPS = 10  # in a row
SUSPECT_STEPS = 3  # after this many, the weights may be the cause, and do not replace the last checkpoint
SAVE_SPACING = 60  # by default, saves are at least this many times their own length apart
SHOWN_IMAGES = 13


class Trainer:
    """Every decision to stop, skip, score or save is taken by all ranks together."""

    def __init__(
        self,
        config: Config,
        given: dict[str, Any],
        method: Method,
        schedule: Schedule,
        splits: Splits,
        monitor: Monitor,
        journal: Journal,
        folder: RunFolder,
    ) -> None:
        self.config, self.method, self.schedule, self.source = config, method, schedule, splits.train
        self.monitor, self.journal, self.folder = monitor, journal, folder
        self.given = {name: value for name, value in Config(**given).to_dict().items() if name in given}
        self.stepper, self.feed = Stepper(method, config, schedule), build.build_feed(config)
        self.data = dist.on_master(lambda: fingerprint(self.source))
        self.skipped, self.unsupported = SkipList(len(self.source)), splits.unsupported
        self.step, self.saved_step = 0, -1
        self.newer: set[str] = set()  # settings that this run's checkpoints leave out
        self.save_wanted, self.save_at = False, time.monotonic() + 60 * config.save_minutes
        self.sample_views: list[torch.Tensor] = []

    def run(self, loader: Loader) -> int:
        """Train to the end of the schedule, to --stop_after_steps, or until a signal. Returns the exit code."""
        config, journal, self.stop = self.config, self.journal, StopRequest()
        last = self.schedule.steps if config.stop_after_steps is None else config.stop_after_steps
        last = min(last, self.schedule.steps)
        log.info(
            f"{config.method} on {config.model}: {len(self.source):,} images, {self.schedule.steps:,} steps of "
            f"{config.bs}, {dist.get_world_size()} x {dist.get_device().type}, {config.precision}."
        )
        self._list_skipped()
        try:
            if self.saved_step < 0:
                self._save()  # at once, so that what was fitted is never fitted again
            self._score_if_due(last)
            with contextlib.closing(loader), tracing(self.folder.path / "trace.json", config.profile) as profiler:
                for batch in journal.meters.log_every(_or_error(loader), journal.every, last, self.step):
                    self._train_on(self._agree_to_go_on(batch))
                    self._score_if_due(last)
                    self._save_if_due()
                    profiler.step()
        except Interrupted:
            return self._finish(interrupted=True)
        return self._finish(interrupted=False)

    def _train_on(self, batch: Batch) -> None:
        self.step += 1
        views, labels = self.feed(batch)
        self.journal.add_step(self.step, self.schedule.lr(self.step), self.stepper(self.step, views, labels))
        if self.journal.faulty_streak >= MOST_FAULTY_STEPS:
            raise self._diverged()
        board = self.journal.board
        board.set_step(self.step)
        if not self.sample_views:
            self.sample_views = [self.feed.pixels(view[:SHOWN_IMAGES]) for view in views]
            log_pictures(board, self.feed, {f"view{n}": view[:SHOWN_IMAGES] for n, view in enumerate(views[:4])})
        if self.step in (1, self.schedule.steps) or _every(self.config.eval_every, self.step):
            inputs = self.stepper.prepare(self.step, views, labels)  # collective
            if dist.is_master():
                with hardware.autocast(self.config.precision, dist.get_device()):
                    log_method(board, self.feed, self.method, inputs)

    def _agree_to_go_on(self, batch: Batch | UserError) -> Batch:
        """Share what only one rank may know. Mostly there is nothing, which costs one tiny exchange between hosts."""
        error = batch if isinstance(batch, UserError) else self.journal.failure
        met = [] if isinstance(batch, UserError) else batch.skipped
        new = [pair for pair in met if pair[0] not in self.skipped.reasons]
        news = (self.stop.received, dist.is_master() and time.monotonic() >= self.save_at, new, error and str(error))
        if dist.allreduce(torch.tensor([int(any(news))])):
            signals, due, skipped, errors = zip(*dist.gather_object(news))
            self.save_wanted |= any(due)
            try:
                self._note_skipped([pair for pairs in skipped for pair in pairs])
                if any(errors):
                    raise UserError(next(filter(None, errors)))
            except UserError:
                self._save()
                raise
            if any(signals):
                self.stop.received = max(signals)
                raise Interrupted
        assert isinstance(batch, Batch)
        return batch

    def _note_skipped(self, pairs: list[tuple[str, str]]) -> None:
        for number, (name, reason) in enumerate(new := self.skipped.add(pairs), len(self.skipped) - len(new)):
            if number < 10:
                log.warning(printable(f"Skipping {name}: {reason}. All such files are listed in skipped_files.txt."))
        if len(self.skipped) - len(new) < 100:  # later ones are listed at each save
            self._list_skipped()
        self.skipped.check()

    def _list_skipped(self) -> None:
        listed = SkipList(0)
        listed.add([*self.unsupported, *self.monitor.evaluator.skipped.items(), *self.skipped.reasons.items()])
        self.folder.write_text("skipped_files.txt", listed.text())

    def _score_if_due(self, last: int) -> None:
        journal, step = self.journal, self.step
        due = step in (0, last) or _every(self.config.eval_every, step)
        if not due or (journal.scores and journal.scores[-1]["step"] == step):
            return
        journal.flush()
        network = self.method.handed_on()
        head = getattr(network, "head", None)
        untrained = step == 0 and self.config.init_weight in (None, "random")
        with journal.timing("scoring"), self.stop.interrupting(network["encoder"]):
            scores = self.monitor.score(network["encoder"], step, untrained=untrained, head=head)
            if step == 0 and (pixels := self.monitor.raw_pixel_knn()) is not None:
                scores["raw_pixel_knn_top1"] = pixels
        release_freed_memory()
        best = max((row["val_top1"] for row in journal.scores if row["step"] and "val_top1" in row), default=-1.0)
        journal.add_scores(step, scores)
        if step and scores.get("val_top1", -1.0) > best:
            self._save_classifier("best.pth")
        self.saved_step = min(self.saved_step, step - 1)  # the checkpoint lacks this score

    def _save_if_due(self) -> None:
        snapshot = _every(self.config.snapshot_every, self.step)
        self.save_wanted |= snapshot or _every(self.config.save_every, self.step)
        if self.save_wanted and self.step < self.schedule.steps:
            self.journal.flush()
            if not self.journal.faulty_streak:
                self._save()

    def _save(self) -> None:
        """A finished run is never touched again, so its last checkpoint comes after all its other files."""
        self.journal.flush()
        finite = torch.stack([tensor.isfinite().all() for tensor in self.method.state_dict().values()]).all()
        if self.journal.faulty_streak >= SUSPECT_STEPS or not finite:
            raise self._diverged()
        before, finished = time.monotonic(), is_finished(self.config, self.journal.scores)
        with self.journal.timing("saving"):
            if not finished:
                self._save_state()
            self.folder.write(self._save_encoder)
            self._save_classifier("last.pth")
            self._list_skipped()
        if finished:
            self._report()
            with self.journal.timing("saving"):
                self._save_state()
        now, interval = time.monotonic(), 60 * self.config.save_minutes
        if self.config.save_minutes == Config.save_minutes:
            interval = max(interval, SAVE_SPACING * (now - before))
        self.saved_step, self.save_wanted, self.save_at = self.step, False, now + interval

    def _save_state(self) -> None:
        snapshot = self.step > 0 and _every(self.config.snapshot_every, self.step)
        self.folder.save_checkpoint(self.state_dict(), snapshot)

    def _save_encoder(self) -> None:
        save_weights(plain_state_dict(self.method.handed_on()["encoder"]), self.folder.path / "encoder.pth")

    def _save_classifier(self, name: str) -> None:
        if self.config.method == "finetune":
            state = self._metadata() | {"module": self.method.handed_on().state_dict()}
            self.folder.write(lambda: save_checkpoint(state, self.folder.path / name))

    def _report(self) -> None:
        def draw() -> str:
            if self.sample_views or not (self.folder.path / "report.html").exists():
                self.monitor.write_evidence(self.sample_views)
            return write_report(self.folder.path)

        if self.journal.scores:
            log.info(dist.on_master(draw))

    def _finish(self, interrupted: bool) -> int:
        journal, finished = self.journal, is_finished(self.config, self.journal.scores)
        if self.saved_step != self.step:
            self._save()
        if not finished:
            self._report()
        if interrupted:
            name = signal.Signals(self.stop.received).name
            log.info(f"Stopped by {name} and saved at step {self.step}. Run the same command again to continue.")
            return 128 + self.stop.received
        pixels = journal.scores[0].get("raw_pixel_knn_top1") if journal.scores else None
        log.info(
            f"{'Finished' if finished else 'Stopped and saved'}: {journal.describe()}"
            f"{'' if pixels is None else f' (raw pixels: {pixels:.1f})'}. See {self.folder.path / 'report.html'}"
        )
        costs = ", ".join(f"{task} {seconds:.1f} s" for task, seconds in journal.aside.items())
        log.info(f"{journal.seconds:.0f} s in all; {costs}; peak {hardware.peak_memory_mb(dist.get_device()):.0f} MB.")
        return 0

    def _diverged(self) -> UserError:
        self._report()
        return UserError(
            f"The loss or its gradient is no longer finite at step {self.step}. The last good checkpoint is kept in "
            f"{self.folder.path}. Likely causes: too high a --base_lr, too short a warm-up (--wp_ep), no --clip, "
            "--precision fp16, or a wrong --std. Start a new run from it, with --init_weight and other settings."
        )

    def _metadata(self) -> dict[str, Any]:
        args, is_pretrain = self.config.to_dict(), self.config.method != "finetune"
        return {
            "args": {name: value for name, value in args.items() if name not in self.newer},
            "input_size": args["input_size"],
            "arch": self.config.model,
            "step": self.step,
            "epoch": self.step // self.journal.epoch_steps,
            "performance_desc": self.journal.describe(),
            "is_pretrain": is_pretrain,
            "classes": None if is_pretrain else list(self.source.classes),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._metadata(),
            **self.stepper.state_dict(),
            "given": self.given,
            "warmup_steps": self.schedule.warmup_steps,
            "seconds": self.journal.seconds,
            "scores": self.journal.scores,
            "monitor": self.monitor.state_dict(),
            "skipped": self.skipped.state_dict(),
            "data": self.data,
        }

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self.stepper.load_state_dict(state)
        self.monitor.load_state_dict(state["monitor"])
        if state["data"] == self.data:  # otherwise they may have been repaired
            self.skipped.load_state_dict(state["skipped"])
        self.step, self.given = state["step"], state["given"]
        self.newer = newer_settings(state)
        self.saved_step = self.step if self.folder.holds(state) else -1
        log.info(f"Resuming at step {self.step} of {need(self.config.max_steps)}.")


def is_finished(config: Config, scores: list[Row]) -> bool:
    """A run ends with the score of its last step."""
    return bool(scores) and scores[-1]["step"] == config.max_steps


def _every(interval: int | None, step: int) -> bool:
    return bool(interval) and step % need(interval) == 0


def _or_error(loader: Loader) -> Iterator[Batch | UserError]:
    try:
        yield from loader
    except UserError as error:
        yield error
