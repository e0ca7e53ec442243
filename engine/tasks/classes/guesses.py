"""`finetune --labels`: the classes that a linear classifier gives the pool, which are learned beside the labels."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from diptych.data.sources.source import Source

LABELLED_SHARE = 0.2  # of an epoch; the labelled images are repeated to fill it
MOST_REPEATS = 10


@dataclass(frozen=True)
class Guesses:
    pool: Source
    classes_fn: np.ndarray  # a row for the run, then one for each fold from a classifier without it; -1 for none

    @classmethod
    def from_dict(cls, stored: dict[str, Any], pool: Source) -> "Guesses":
        """An image that has since joined the pool has no guess."""
        columns = {name: column for column, name in enumerate(stored["names"])}
        classes_fn = np.pad(stored["classes"].numpy(), ((0, 0), (0, 1)), constant_values=-1)
        return cls(pool, classes_fn[:, [columns.get(pool.name(index), -1) for index in range(len(pool))]])

    def to_dict(self) -> dict[str, Any]:
        names = [self.pool.name(index) for index in range(len(self.pool))]
        return {"names": names, "classes": torch.from_numpy(self.classes_fn).int()}

    def beside(self, labelled: Source, fold: int = 0) -> Source:
        """Folds count from 1."""
        classes_n = self.classes_fn[fold].astype(np.int64)
        guessed = dataclasses.replace(self.pool, labels=classes_n).subset(np.flatnonzero(classes_n >= 0))
        repeats = np.clip(round(LABELLED_SHARE / (1 - LABELLED_SHARE) * len(guessed) / len(labelled)), 1, MOST_REPEATS)
        return labelled.subset(np.tile(np.arange(len(labelled)), repeats)).followed_by(guessed)
