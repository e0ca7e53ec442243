"""The one training loop, for every method and task."""

import contextlib
import logging
import signal
import time
import traceback
from collections.abc import Iterator

from diptych import dist
from diptych.configs.errors import Interrupted, UserError
from diptych.configs.settings import Settings
from diptych.data.feed import Feed
from diptych.data.loader import Batch, Loader
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.training.monitor import Monitor
from diptych.engine.training.rank_status import RankStatus, share_status
from diptych.engine.training.run_logger import RunLogger
from diptych.engine.training.saver import Diverged, Saver
from diptych.engine.training.step import Stepper
from diptych.utils.memory import is_out_of_memory
from diptych.utils.optim.schedules import is_due
from diptych.utils.profiling import tracing
from diptych.utils.signals import StopRequest

log = logging.getLogger("diptych")

MOST_FAULTY_STEPS = 10  # skipped in a row for a non-finite loss or gradient, before the run gives up


class Trainer:
    """Steps count from 1, and step 0 is the starting weights. All ranks stop, score and save together."""

    def __init__(
        self,
        settings: Settings,
        feed: Feed,
        stepper: Stepper,
        monitor: Monitor,
        logger: RunLogger,
        saver: Saver,
        deadline: float | None = None,
    ) -> None:
        self.feed = feed  # moves a batch to the device and normalises it
        self.stepper = stepper  # takes one optimizer step
        self.monitor = monitor  # scores the encoder
        self.logger = logger  # records metrics
        self.saver = saver  # writes the checkpoint, the weights and the report
        self.deadline = deadline  # of --budget_minutes, by time.monotonic
        self.stop = StopRequest()
        self.step = 0
        self.eval_every = settings.scoring.eval_every
        self.profile = settings.logging.profile
        self.last_step = settings.schedule.max_steps  # of this launch
        if settings.saving.stop_after_steps is not None:
            self.last_step = min(self.last_step, settings.saving.stop_after_steps)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.step = checkpoint.step
        self.stepper.load_checkpoint(checkpoint)
        self.monitor.load_state_dict(checkpoint.monitor)
        self.saver.load_checkpoint(checkpoint)
        log.info(f"Resuming at step {self.step} of {self.stepper.schedule.steps}.")

    def run(self, loader: Loader) -> None:
        """Train to the last step. After a signal, save and raise Interrupted."""
        with self.stop, contextlib.closing(loader):
            try:
                self._train(loader)
            except Interrupted as interruption:
                self.saver.end_launch(self.step)
                name = signal.Signals(interruption.signal_number).name
                log.info(f"Stopped by {name} and saved at step {self.step}. Run the same command again to continue.")
                dist.barrier()  # torchrun kills the other ranks as soon as one exits with a signal's code
                raise
            except Exception as error:
                if is_out_of_memory(error) and dist.get_world_size() == 1 and not self.stepper.is_updating:
                    traceback.clear_frames(error.__traceback__)  # they hold the activations
                    self.saver.save_if_unsaved(self.step)
                raise
            self.saver.end_launch(self.step)

    def _train(self, loader: Loader) -> None:
        self.saver.save_if_unsaved(self.step)  # at once, so that the resolved settings are never resolved again
        self._score_if_due()
        batches = self.logger.showing_progress(_batches_or_error(loader), self.step, self.last_step)
        with tracing(self.saver.folder.path / "trace.json", self.profile) as profiler:
            for batch in batches:
                batch = self._agree_to_go_on(batch)  # a signal or an error on any rank ends the loop here
                views, labels = self.feed(batch)
                metrics = self.stepper.train_step(self.step + 1, views, labels)
                self.step += 1
                self.logger.log_step(self.step, self.stepper.schedule.lr(self.step), metrics)
                if self.logger.faulty_streak >= MOST_FAULTY_STEPS:  # on a GPU, the count lags until a logged step
                    self.saver.write_report()
                    raise Diverged(self.step, self.saver.folder.path)
                self.logger.pictures.log(self.step, views, labels, self.feed, self.stepper)
                self._score_if_due()
                self.saver.save_if_due(self.step)
                profiler.step()
                if self.step == self.last_step:
                    break

    def _agree_to_go_on(self, batch: Batch | UserError) -> Batch:
        """Before each step the ranks share what only one of them may know, so that none stops alone."""
        error = batch if isinstance(batch, UserError) else self.logger.write_error
        unreadable = [] if isinstance(batch, UserError) else self.saver.skipped.not_yet_listed(batch.skipped)
        own_status = RankStatus(
            signal_number=self.stop.received,
            save_is_due=self.saver.interval_has_passed(),
            time_is_up=self.deadline is not None and time.monotonic() >= self.deadline,
            unreadable=unreadable,
            error=str(error or ""),
        )
        status = share_status(own_status)
        if status.save_is_due:
            self.saver.request_save()
        if status.time_is_up and self.step + 1 < self.last_step:
            self.last_step = self.step + 1
            log.info(f"The budget ends at step {self.last_step:,}. The same command again trains the remaining steps.")
        try:
            self.saver.skipped.add(status.unreadable)  # refuses to go on if there are too many
            if status.error or isinstance(batch, UserError):
                raise UserError(status.error)
        except UserError:
            self.saver.save(self.step)
            raise
        if status.signal_number:
            raise Interrupted(status.signal_number)
        return batch

    def _score_if_due(self) -> None:
        due = self.step in (0, self.last_step) or is_due(self.eval_every, self.step)
        if not due or self.logger.has_scores_for(self.step):
            return
        self.logger.flush()
        modules = self.stepper.method.export_modules()
        with self.logger.timing("scoring"), self.stop.interrupting(modules["encoder"]):
            scores = self.monitor.score_run(modules, self.step, self.stop.check)
        self.logger.log_scores(self.step, scores | self.saver.keep_best(self.step, scores))


def _batches_or_error(loader: Loader) -> Iterator[Batch | UserError]:
    """A loader fails on one rank. Its error is handed on as a value, so that the other ranks can be told."""
    try:
        yield from loader
    except UserError as error:
        yield error
