"""With --labels: when the unlabelled images join the training of masks or boxes, and how they are read."""

import logging
import math

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.settings import Settings
from diptych.data.decoding.formats import Unreadable
from diptych.data.order import WINDOW_BYTES, stand_ins
from diptych.data.pixels import PixelFormat
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ParquetStore
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.training.monitor import Monitor

log = logging.getLogger("diptych")

# Unlabelled images wait for this share of the run, and until there is little left to learn from the labelled ones.
# Sooner, a teacher hands on its errors, and takes time in which the labels would have taught more.
POOL_FROM, POOL_FROM_EPOCH, POOL_FROM_STEP = 0.5, 60, 400


class TaskWithTeacher(ModelTask):
    """Late in a run, the moving average of the weights labels the pool for the model (Tarvainen and Valpola, 2017)."""

    teacher_cost: float  # as a share of a step without it

    def first_epoch_with_pool(self, settings: Settings) -> int | None:
        """None if the run ends before it."""
        steps, epoch_steps = settings.schedule.max_steps, len(self.splits.train) // settings.schedule.bs
        first = self._first_step_with_pool(settings, steps)
        return first // epoch_steps if self.splits.pool and first < steps else None

    def steps_in_the_time_of(self, first_steps: int, settings: Settings) -> int:
        later = max(0, first_steps - self._first_step_with_pool(settings, first_steps)) if self.splits.pool else 0
        return first_steps - round(later * self.teacher_cost / (1 + self.teacher_cost))

    def say_when_the_pool_joins(self, settings: Settings, monitor: Monitor) -> None:
        if not self.splits.pool:
            return
        first = self._first_step_with_pool(settings, settings.schedule.max_steps)
        note = f"The unlabelled images are learned from after step {first:,}."
        if first >= settings.schedule.max_steps:
            note = f"The unlabelled images are not used. That needs a run of over {first:,} steps."
        log.info(note)
        monitor.notes.append(note)

    def _first_step_with_pool(self, settings: Settings, steps: int) -> int:
        epoch_steps = len(self.splits.train) // settings.schedule.bs
        least = max(POOL_FROM * steps, POOL_FROM_STEP)
        return epoch_steps * max(math.ceil(least / epoch_steps), POOL_FROM_EPOCH)


class Partners:
    """Each labelled image of a batch gets one from the pool. So the loader, the epochs and the ranks stay as they are.

    A view maker holds it, and calls it in the loader's workers.
    """

    def __init__(self, pool: Source, pixel_format: PixelFormat) -> None:
        self.pool = _at_hand(pool)
        self.pixel_format = pixel_format

    def read(self, seed: int, epoch: int, index: int) -> np.ndarray:
        """The partner of the labelled image `index`, which follows from these three alone."""
        for candidate in stand_ins(len(self.pool), seed, epoch, int(index)):
            try:
                return self.pixel_format.convert(self.pool.read(candidate))
            except Unreadable as error:
                example = f"{self.pool.name(candidate)}: {error}"
        raise UserError(
            printable(f"None of the unlabelled images that were tried is readable ({example}). Check --data_path.")
        )


def _at_hand(pool: Source) -> Source:
    """Partners are read at random, and Parquet only by whole row groups. So as many are used as stay in memory."""
    if not any(isinstance(store, ParquetStore) for store in pool.stores):
        return pool
    block_of_image, block_bytes = pool.blocks()
    blocks = np.random.default_rng(0).permutation(len(block_bytes))
    kept = blocks[np.cumsum(block_bytes[blocks]) - block_bytes[blocks] < WINDOW_BYTES]
    return pool.subset(np.flatnonzero(np.isin(block_of_image, kept)))
