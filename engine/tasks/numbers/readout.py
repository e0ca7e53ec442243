"""From a head's output to a number, and the interval that holds 90% of the truths."""

import dataclasses
import math
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.inference.predictor import Results
from diptych.engine.results import NumberAnswer
from diptych.engine.tasks.shared.values.readout import Readout

COVERAGE = 0.9
FEWEST_ERRORS = 9  # the largest of so many is the first that a new error stays within nine times in ten
MOST_GRADES = 11  # as from 0 to 10
IMAGES_A_GRADE = 3  # on average; fewer, and the values are measurements that happen to be few
SMOOTH_BELOW = 0.25  # deviations; a larger error counts by its size, and not by its square


@dataclasses.dataclass(frozen=True)
class NumberReadout(Readout):
    """The head's output is in deviations from the training images' mean, so that no rate depends on the unit."""

    mean: float
    deviation: float
    margin: float  # half of the interval, in the number's unit
    grades: list[float]  # the values that occur, if they are few. No answer lies beyond their ends
    may_be_negative: bool

    @classmethod
    def for_targets(cls, truth_nk: np.ndarray) -> Self:
        """Until errors are known, the interval reaches as far as the training images' whole range."""
        values = np.unique(truth_nk)
        are_grades = 1 < len(values) <= min(MOST_GRADES, len(truth_nk) / IMAGES_A_GRADE)
        deviation = float(truth_nk.std()) or 1.0
        grades = values.tolist() if are_grades else []
        return cls(float(truth_nk.mean()), deviation, float(np.ptp(values)) or deviation, grades, bool(values[0] < 0))

    def calibrated(self, outputs_nk: np.ndarray, truth_nk: np.ndarray, groups_n: np.ndarray) -> Self:
        """A conformal interval (Lei and others, 2018). What it adds for having seen few errors goes by the groups."""
        errors_n = np.sort(np.abs(self.answers(outputs_nk)["value"] - truth_nk)[:, 0])
        if len(errors_n) < FEWEST_ERRORS:
            return dataclasses.replace(self, margin=max([self.margin, *errors_n.tolist()]))
        share = min(COVERAGE * (1 + 1 / len(np.unique(groups_n))), 1.0)
        rank = math.ceil(round(share * len(errors_n), 6))
        return dataclasses.replace(self, margin=float(errors_n[rank - 1]))

    def read(self, outputs_bk: Tensor) -> Results:
        values_b1 = self._within_bounds(outputs_bk * self.deviation + self.mean)
        lows_b1, highs_b1 = (self._within_bounds(values_b1 + side * self.margin) for side in (-1, 1))
        return {"value": values_b1, "low": lows_b1, "high": highs_b1}

    def answer(self, results: Results, names: list[str]) -> NumberAnswer:
        return NumberAnswer(*(results[name].item() for name in ("value", "low", "high")))

    def loss(self, outputs_bk: Tensor, truth_bk: Tensor) -> Tensor:
        """An output beyond a bound is as right as one on it, for an image whose number is that bound."""
        errors_b1 = outputs_bk - (truth_bk - self.mean) / self.deviation
        is_right_b1 = self._within_bounds(truth_bk + errors_b1.detach().sign() * self.deviation) == truth_bk
        errors_b1 = torch.where(is_right_b1, 0.0, errors_b1)
        return F.smooth_l1_loss(errors_b1, torch.zeros_like(errors_b1), beta=SMOOTH_BELOW)

    def _within_bounds(self, values: Tensor) -> Tensor:
        if self.grades:
            return values.clamp(self.grades[0], self.grades[-1])
        return values if self.may_be_negative else values.clamp(min=0.0)
