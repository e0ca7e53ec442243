"""The labels or the number of each image of a source."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

CLASS, LABELS, NUMBER = "class", "labels", "number"  # the kinds of target, as --target names them
IN_WORDS = {CLASS: "a class", LABELS: "several labels", NUMBER: "a number"}


@dataclass(frozen=True, eq=False)
class Targets:
    kind: str  # LABELS or NUMBER
    names: list[str]  # of the labels, or the one of the number
    values_nk: np.ndarray  # a label is 0 or 1. NaN is unknown
    # Whether an image lacks any label beyond `names`. A cell of names says so, and columns of 0 and 1 do not.
    lists_all_n: np.ndarray
    problem: str = ""  # on the first cell that could not be read, and so counts as unknown

    def subset(self, indices: Any) -> "Targets":
        return dataclasses.replace(self, values_nk=self.values_nk[indices], lists_all_n=self.lists_all_n[indices])

    def is_known(self) -> np.ndarray:
        """For each image, whether anything is known of it."""
        return ~np.isnan(self.values_nk).all(1)

    def counts(self) -> dict[str, dict[str, int]]:
        """For each label, the images that have it, those that do not, and those of which that is unknown."""
        return {
            name: {"yes": int((own_n == 1).sum()), "no": int((own_n == 0).sum()), "unknown": int(np.isnan(own_n).sum())}
            for name, own_n in zip(self.names, self.values_nk.T)
        }
