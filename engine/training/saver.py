"""When a run saves, and what: the checkpoint, the weights for use, and the report."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import SavingSettings
from diptych.configs.settings import Settings, UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.fingerprint import fingerprint
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.report import page
from diptych.engine.report.health import best_row
from diptych.engine.report.pictures import picture_rows
from diptych.engine.report.run_page import write_report
from diptych.engine.resolve.resume import newer_flags
from diptych.engine.store.run import report_data
from diptych.engine.store.run.checkpoint import (
    BEST,
    BEST_ENCODER,
    ENCODER,
    LAST,
    START,
    Checkpoint,
    SavedModel,
    is_whole,
    save_checkpoint,
    save_weights,
)
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.metrics import Row
from diptych.engine.store.run.skipped_files import SkippedFiles
from diptych.engine.store.weights.model_file import write_model
from diptych.engine.training.monitor import Monitor
from diptych.engine.training.run_logger import RunLogger
from diptych.engine.training.step import Stepper
from diptych.engine.training.task import Task
from diptych.models.layers.low_rank import merged
from diptych.models.weights.folding import plain_state_dict
from diptych.utils.files import atomic_write
from diptych.utils.optim.schedules import is_due

log = logging.getLogger("diptych")

SUSPECT_STEPS = 3  # after this many faulty steps, the weights may be the cause, and do not replace the checkpoint
SAVE_SPACING = 60  # by default, saves are at least this many times their own length apart


class Diverged(UserError):
    def __init__(self, step: int, folder: Path) -> None:
        super().__init__(
            f"The loss or its gradient is no longer finite at step {step}. The last good checkpoint is kept in "
            f"{folder}. Likely causes: too high a --base_lr, too short a warm-up (--wp_ep), no --clip, "
            "--precision fp16, or a wrong --std. Start a new run from it, with --init_weight and other settings."
        )


class Saver:
    """Everything that writes is collective."""

    def __init__(
        self,
        folder: RunFolder,
        asked: UserFlags,
        settings: Settings,
        task: Task,
        stepper: Stepper,
        monitor: Monitor,
        logger: RunLogger,
    ) -> None:
        self.folder = folder
        self.intervals = settings.saving
        self.settings = settings
        self.task = task
        self.stepper = stepper
        self.monitor = monitor
        self.logger = logger
        self.skipped = SkippedFiles(folder, task.splits, monitor.predictor.skipped)
        # What a checkpoint says about the run.
        self.args = settings.flatten()  # every resolved setting
        self.given = asked.flatten()  # the flags of the first launch
        self.extras = task.extras()
        self.fingerprint = dist.on_master(lambda: fingerprint(task.splits.train))
        # When to save next.
        self.saved_step: int | None = None  # None while the folder's checkpoint lacks something
        self.requested = False
        self.save_at = time.monotonic() + 60 * self.intervals.save_minutes

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.given = checkpoint.given
        self.args = {name: value for name, value in self.args.items() if name not in newer_flags(checkpoint)}
        if checkpoint.data == self.fingerprint:  # otherwise the unreadable files may have been repaired
            self.skipped.met_in_training.load_state_dict(checkpoint.skipped)
        self.saved_step = checkpoint.step if self.folder.holds(checkpoint) else None
        self.skipped.write()

    def interval_has_passed(self) -> bool:
        """Only the master's clock counts, since all ranks must save at the same step."""
        return dist.is_master() and time.monotonic() >= self.save_at

    def request_save(self) -> None:
        self.requested = True

    def save_if_due(self, step: int) -> None:
        if is_due(self.intervals.snapshot_every, step) or is_due(self.intervals.save_every, step):
            self.request_save()
        if self.requested and step < self.stepper.schedule.steps:
            self.logger.flush()
            if not self.logger.faulty_streak:
                self.save(step)

    def save_if_unsaved(self, step: int) -> None:
        if self.saved_step != step:
            self.save(step)

    def keep_best(self, step: int, scores: Metrics) -> Metrics:
        """Save the weights that a score has singled out. Returns what the row of that score should say of them.

        The best.pth of a run with labels is its latest scored model, or the one of step 0 if training has not beaten
        that. To pick among more steps would flatter the score.
        """
        self.saved_step = None  # the checkpoint lacks this score
        row = {"step": step, **scores}
        if not self.task.name:
            if step and not self.settings.run.starts_untrained and best_row([*self.logger.scores, row]) is row:
                self._save_model(row, BEST_ENCODER)
            return {}
        if step == 0 and not self.task.starts_as_a_model(self.settings):
            return {}
        start = self.folder.path / START
        if step == 0 and not scores.get("joined"):
            self._save_model(row, START)
        best_step = step
        if step and self.task.prefers_start(self.logger.scores[0], scores) and dist.on_master(start.exists):
            best_step = 0
        self._save_best(row, best_step)
        is_last = step == self.stepper.schedule.steps
        on_test_split = self.task.score_test_split(self.folder.path / BEST, self.settings) if is_last else {}
        return {"best_step": best_step, **on_test_split}

    def restore_weights(self, step: int) -> None:
        """Write the files of a finished run again, from its checkpoint."""
        self._save_weights(step)
        row = self.logger.scores[-1]
        if self.task.name and not dist.on_master(lambda: is_whole(self.folder.path / BEST)):
            best_step = row.get("best_step", step)
            if best_step != step and not dist.on_master(lambda: is_whole(self.folder.path / START)):
                raise UserError(
                    f"{self.folder.path / BEST} and {START} are damaged, and the checkpoint does not hold their linear "
                    f"head. Restore one of them, or give {self.folder.path / LAST} as --init_weight."
                )
            self._save_best(row, best_step)
        self.write_report()

    def end_launch(self, step: int) -> None:
        """Save and report, whether or not this is also the end of the run."""
        self.save_if_unsaved(step)
        if not self._run_is_finished():  # the last save of a finished run has written it
            self.write_report()

    def save(self, step: int) -> None:
        """A finished run is never touched again, so its last checkpoint comes after all its other files.

        Raises Diverged instead of replacing a good checkpoint with weights that are not finite, or are suspect.
        """
        self.logger.flush()
        state = self.stepper.method.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in state.values()]).all()
        if self.logger.faulty_streak >= SUSPECT_STEPS or not finite:
            self.write_report()
            raise Diverged(step, self.folder.path)
        started = time.monotonic()
        if (start_model := self.task.start_model) is not None:
            self.folder.write(lambda: write_model(self.folder.path / START, start_model))
            self.task.start_model = None
        if self._run_is_finished():
            self._save_weights(step)
            self.write_report()
            self._save_checkpoint(step)
        else:
            self._save_checkpoint(step)
            self._save_weights(step)
        interval = 60 * self.intervals.save_minutes
        if self.intervals.save_minutes == SavingSettings.save_minutes:  # the default, which a slow disk may stretch
            interval = max(interval, SAVE_SPACING * (time.monotonic() - started))
        self.saved_step = step
        self.requested = False
        self.save_at = time.monotonic() + interval

    def write_report(self) -> None:
        def write() -> str:
            views = self.logger.pictures.sample_views
            if views or not (self.folder.path / page.FILE_NAME).exists():  # a launch without a step has no views
                best_step = self.logger.scores[-1].get("best_step")
                content = self.monitor.report_data(self.stepper.method.encoder, best_step)
                content["images"] = self.fingerprint["count"]
                content["views"] = list(picture_rows({str(number): view for number, view in enumerate(views)}).values())
                content["method_pictures"] = picture_rows(self.logger.pictures.method_pictures)
                report_data.save(self.folder.path, content)
            return write_report(self.folder.path, self.task.report).headline

        if self.logger.scores:
            log.info(printable(dist.on_master(write)))

    def _run_is_finished(self) -> bool:
        return self.logger.has_scores_for(self.stepper.schedule.steps)

    def _save_checkpoint(self, step: int) -> None:
        checkpoint = Checkpoint(
            **self._metadata(step),
            module=self.stepper.method.state_dict(),
            extras=self.extras,
            given=self.given,
            optimizer=self.stepper.optimizer.state_dict(),
            scaler=self.stepper.scaler.state_dict(),
            warmup_steps=self.stepper.schedule.warmup_steps,
            seconds=self.logger.seconds,
            scores=self.logger.scores,
            monitor=self.monitor.state_dict(),
            skipped=self.skipped.met_in_training.state_dict(),
            data=self.fingerprint,
            fitted=self.task.fitted(),
        )
        with self.logger.timing("saving"):
            self.folder.save_checkpoint(checkpoint, snapshot=step > 0 and is_due(self.intervals.snapshot_every, step))

    def _save_weights(self, step: int) -> None:
        encoder = self.stepper.method.export_modules()["encoder"]
        with self.logger.timing("saving"):
            self.folder.write(lambda: save_weights(plain_state_dict(encoder), self.folder.path / ENCODER))
            if self.task.name:
                self._save_model({"step": step}, LAST)
            self.skipped.write()

    def _save_best(self, row: Row, best_step: int) -> None:
        def copy_start() -> None:
            with (self.folder.path / START).open("rb") as start, atomic_write(self.folder.path / BEST) as file:
                shutil.copyfileobj(start, file)

        if best_step:
            self._save_model(row, BEST)
        else:
            self.folder.write(copy_start)

    def _save_model(self, row: Row, name: str) -> None:
        """`row` has the step, and its scores if the logger does not have them yet."""
        step = row["step"]
        module = merged(self.stepper.method.export_modules().state_dict())
        scored = self.monitor.latest.get("extras", {}) if self.monitor.latest.get("step") == step else {}
        metadata = self._metadata(step)
        if row.keys() != {"step"}:
            metadata["performance_desc"] = self.logger.describe_scores(row)
        saved = SavedModel(**metadata, module=module, extras=self.extras | scored)
        self.folder.write(lambda: save_checkpoint(saved.to_dict(), self.folder.path / name))

    def _metadata(self, step: int) -> dict[str, Any]:
        return {
            "args": self.args,
            "task": self.task.name,
            "classes": self.task.classes(),
            "step": step,
            "epoch": step // self.logger.epoch_steps,
            "performance_desc": self.logger.describe_scores(),
        }
