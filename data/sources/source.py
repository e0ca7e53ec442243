"""A data set as the rest of the code sees it: named, labelled images, divided into splits."""

import bisect
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diptych.data.sources.index import MASK, TEST, TRAIN, UNUSED, VAL
from diptych.data.sources.stores import ParquetStore, Store
from diptych.data.sources.values.table import Targets


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    stores: Sequence[Store]
    prefixes: Sequence[str]  # what tells the names of several paths apart
    starts: Sequence[int]  # the number of each store's first row
    rows: np.ndarray
    labels: np.ndarray  # -1 where there is none
    classes: list[str]
    # Images of one group (a patient, a scene) belong on one side of a split. A hash of the group's name, which is the
    # same in every source; -1 where none is stated, and None if no image has one.
    groups: np.ndarray | None
    groups_from: str = ""  # such as "the column 'patient_id'"
    # Whether a model picked the image for labelling. Those are no fair sample, so none is scored. None if no image was.
    picked: np.ndarray | None = None
    targets: Targets | None = None  # several labels or a number for each image. There are then no `classes`
    target_doubt: str = ""  # why the classes may be such targets, with the flags that settle it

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

    def locate_masks(self, index: int) -> list[tuple[Store, int]]:
        """Where the files are that make up the image's mask: none, one, or one for each object or class."""
        store, row = self.locate(index)
        return [(store.masks, at) for at in store.index.attached_rows(MASK, row)] if store.masks else []

    def mask_name(self, index: int) -> str | None:
        """Several files are joined by ' + '."""
        prefix = self.prefixes[self.stores.index(self.locate(index)[0])]
        return " + ".join(prefix + store.index.name(row) for store, row in self.locate_masks(index)) or None

    def has_mask(self) -> np.ndarray:
        """For each image, whether it has one."""
        indexes = [store.index for store in self.stores]
        counts = [index.arrays.get(f"{MASK}_counts", np.zeros(len(index), np.int32)) for index in indexes]
        return np.concatenate(counts)[self.rows] > 0

    def column(self, key: str) -> np.ndarray:
        """One of the indexes' arrays, in this source's order."""
        return np.concatenate([store.index.arrays[key] for store in self.stores])[self.rows]

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of each image's block, which is what must be read to get it, and each block's bytes in memory."""
        numbers, sizes = [], list[np.ndarray]()
        for store in self.stores:
            own, own_sizes = store.blocks()
            numbers.append(own + sum(map(len, sizes)))
            sizes.append(own_sizes)
        used, block_of_image = np.unique(np.concatenate(numbers)[self.rows], return_inverse=True)
        return block_of_image, np.concatenate(sizes)[used]

    def in_reading_order(self, indices: np.ndarray) -> np.ndarray:
        """Random indices, with those that share a Parquet row group brought together, so that each is read once."""
        if not any(isinstance(store, ParquetStore) for store in self.stores):
            return indices
        _, first, block = np.unique(self.blocks()[0][indices], return_index=True, return_inverse=True)
        return indices[np.argsort(first[block], kind="stable")]

    def subset(self, indices: Any) -> "Source":
        if not isinstance(indices, slice):
            indices = np.asarray(indices, None if len(indices) else np.int64)
        groups, picked = (None if values is None else values[indices] for values in (self.groups, self.picked))
        known: dict[str, Any] = {
            "labels": self.labels[indices],
            "targets": self.targets and self.targets.subset(indices),
        }
        return replace(self, rows=self.rows[indices], groups=groups, picked=picked, **known)

    def at_most(self, count: int | None, seed: int = 0) -> "Source":
        """A random part, in order. It follows from the seed alone, and is part of every larger one."""
        if count is None or count >= len(self):
            return self
        return self.subset(np.sort(np.random.default_rng(seed).permutation(len(self))[:count]))

    def is_picked(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.picked is None else self.picked

    def followed_by(self, other: "Source") -> "Source":
        """The images of both. Their labels, and their groups if both have any, must be numbered alike."""
        offset = self.starts[-1] + len(self.stores[-1].index)
        has_groups = self.groups is not None and other.groups is not None
        return replace(
            self,
            stores=[*self.stores, *other.stores],
            prefixes=[*self.prefixes, *other.prefixes],
            starts=[*self.starts, *(start + offset for start in other.starts)],
            rows=np.concatenate([self.rows, other.rows + offset]),
            labels=np.concatenate([self.labels, other.labels]),
            groups=np.concatenate([self.groups, other.groups]) if has_groups else None,
            picked=np.concatenate([self.is_picked(), other.is_picked()]),
            targets=None,
        )

    def files(self) -> list[str | None]:
        """Each image's file, by which another source knows it too. None for one inside an archive."""
        real_folder = functools.cache(os.path.realpath)
        paths = (store.path(row) for store, row in map(self.locate, range(len(self))))
        return [path and os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path)) for path in paths]


@dataclass(frozen=True)
class Splits:
    train: Source
    val: Source | None
    all: Source  # train, then val, then test, then the images of any other split, which only get answers
    unsupported: list[tuple[str, str]] = field(default_factory=list)  # (name, reason): images in other formats
    test: Source | None = None  # a test/ beside val/. Only a final model is scored on it, and nothing learns from it
    pool: Source | None = None  # with --labels: images of --data_path, which are learned from without labels

    def sides(self) -> np.ndarray:
        """For each image of `all`: TRAIN, VAL, TEST or UNUSED, as a packed copy stores it."""
        counts = [len(part or ()) for part in (self.train, self.val, self.test)]
        return np.repeat(np.array([TRAIN, VAL, TEST, UNUSED], np.int8), [*counts, len(self.all) - sum(counts)])
