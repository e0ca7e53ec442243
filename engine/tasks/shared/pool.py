"""With --labels: the unlabelled images that go with the labelled ones in training.

Each labelled image of a batch gets one partner from the pool. So the loader, the epochs and the ranks stay as they are.
"""

import logging

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.order import WINDOW_BYTES, stand_ins
from diptych.data.pixels import PixelFormat
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ParquetStore

log = logging.getLogger("diptych")


class Partners:
    """A view maker holds it, and calls it in the loader's workers."""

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
