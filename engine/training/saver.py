"""When a run saves, and what: the checkpoint, the weights for use, and the report."""

import logging
import time
from pathlib import Path
from typing import Any

import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import SavingSettings
from diptych.configs.settings import Settings, UserFlags
from diptych.data.sources.fingerprint import fingerprint
from diptych.data.sources.source import Splits
from diptych.engine.report import page
from diptych.engine.report.health import best_row
from diptych.engine.report.pictures import collect_report_data, patch_feature_rows, picture_rows
from diptych.engine.resolve.resume import newer_flags
from diptych.engine.store.run import report_data
from diptych.engine.store.run.checkpoint import BEST_ENCODER, Checkpoint, SavedModel, save_checkpoint, save_weights
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.skipped_files import SkippedFiles
from diptych.engine.tasks import Task
from diptych.engine.training.monitor import Scorer
from diptych.engine.training.run_logger import RunLogger
from diptych.engine.training.step import Stepper
from diptych.models.layers.low_rank import merged
from diptych.models.weights.folding import plain_state_dict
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
        splits: Splits,
        stepper: Stepper,
        monitor: Scorer,
        logger: RunLogger,
    ) -> None:
        self.folder = folder
        self.intervals = settings.saving
        self.best_by = task.best_by
        self.first_candidate = 0 if task.fits_its_head and not monitor.starts_untrained else 1  # step, for best.pth
        self.stepper = stepper
        self.monitor = monitor
        self.logger = logger
        self.skipped = SkippedFiles(folder, splits, monitor.predictor.skipped)
        # What a checkpoint says about the run.
        self.args = settings.flatten()  # every resolved setting
        self.given = asked.flatten()  # the flags of the first launch
        self.classes = task.classes(splits.train)
        self.extras = task.extras()
        self.fingerprint = dist.on_master(lambda: fingerprint(splits.train))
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

    def after_scoring(self, step: int) -> None:
        self.saved_step = None  # the checkpoint lacks this score
        if step < self.first_candidate:
            return
        if self.best_by:
            rows = [row for row in self.logger.scores if row["step"] >= self.first_candidate]
            *earlier, latest = (row.get(self.best_by, -1.0) for row in rows)
            if latest > max(earlier, default=-1.0):
                self._save_model(step, "best.pth")
        elif not self.monitor.starts_untrained and best_row(self.logger.scores)["step"] == step:
            self._save_model(step, BEST_ENCODER)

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
                content = collect_report_data(self.monitor, views, self.fingerprint["count"])
                content["method_pictures"] = picture_rows(self.logger.pictures.method_pictures)
                content["patch_features"] = patch_feature_rows(self.monitor, self.stepper.method.encoder)
                report_data.save(self.folder.path, content)
            return page.write_report(self.folder.path).headline

        if self.logger.scores:
            log.info(dist.on_master(write))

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
        )
        with self.logger.timing("saving"):
            self.folder.save_checkpoint(checkpoint, snapshot=step > 0 and is_due(self.intervals.snapshot_every, step))

    def _save_weights(self, step: int) -> None:
        encoder = self.stepper.method.export_modules()["encoder"]
        with self.logger.timing("saving"):
            self.folder.write(lambda: save_weights(plain_state_dict(encoder), self.folder.path / "encoder.pth"))
            if self.best_by:
                self._save_model(step, "last.pth")
            self.skipped.write()

    def _save_model(self, step: int, name: str) -> None:
        module = merged(self.stepper.method.export_modules().state_dict())
        scored = self.monitor.latest.get("extras", {}) if self.monitor.latest.get("step") == step else {}
        saved = SavedModel(**self._metadata(step), module=module, extras=self.extras | scored)
        self.folder.write(lambda: save_checkpoint(saved.to_dict(), self.folder.path / name))

    def _metadata(self, step: int) -> dict[str, Any]:
        return {
            "args": self.args,
            "classes": self.classes,
            "step": step,
            "epoch": step // self.logger.epoch_steps,
            "performance_desc": self.logger.describe_scores(),
        }
