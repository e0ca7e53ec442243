"""A data set as the rest of the code sees it: named, labelled images, divided into splits."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diptych.data.sources.stores import Store


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    stores: Sequence[Store]
    prefixes: Sequence[str]  # what tells the names of several paths apart
    starts: Sequence[int]  # the number of each store's first row
    rows: np.ndarray
    labels: np.ndarray  # -1 where there is none
    classes: list[str]
    groups: np.ndarray | None  # images of one group (a patient, a scene) belong on one side of a split

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, index: int) -> tuple[Store, int]:
        row = self.rows.item(index)
        number = bisect.bisect_right(self.starts, row) - 1
        return self.stores[number], row - self.starts[number]

    def name(self, index: int) -> str:
        store, row = self.locate(index)
        return self.prefixes[self.stores.index(store)] + store.index.name(row)

    def read(self, index: int, min_side: int | None = None) -> np.ndarray:
        """(H, W, C) at the file's own depth, possibly read-only. Raises Unreadable."""
        store, row = self.locate(index)
        return store.read(row, min_side)

    def column(self, key: str) -> np.ndarray:
        """One of the indexes' arrays, in this source's order."""
        return np.concatenate([store.index.arrays[key] for store in self.stores])[self.rows]

    def subset(self, indices: Any) -> "Source":
        if not isinstance(indices, slice):
            indices = np.asarray(indices, None if len(indices) else np.int64)
        groups = None if self.groups is None else self.groups[indices]
        return replace(self, rows=self.rows[indices], labels=self.labels[indices], groups=groups)


@dataclass(frozen=True)
class Splits:
    train: Source
    val: Source | None
    all: Source  # train, then val
    unsupported: list[tuple[str, str]] = field(default_factory=list)  # (name, reason): images in other formats
