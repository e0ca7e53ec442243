"""From a logit for each label to its probability, and to whether it is given."""

import dataclasses
from typing import Self

import numpy as np
import torch.nn.functional as F
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor

from diptych.engine.inference.predictor import Results
from diptych.engine.results import LabelsAnswer
from diptych.engine.tasks.shared.values.readout import Readout

LEAST_SCALE = 1e-3  # so that calibration never turns the images' order round


@dataclasses.dataclass(frozen=True)
class LabelReadout(Readout):
    """For each label: its output, times the scale and plus the shift, is a calibrated logit."""

    derived = ("probabilities",)

    scales: list[float]
    shifts: list[float]
    thresholds: list[float]  # of that logit

    @classmethod
    def for_targets(cls, truth_nk: np.ndarray) -> Self:
        labels = truth_nk.shape[1]
        return cls([1.0] * labels, [0.0] * labels, [0.0] * labels)

    def calibrated(self, outputs_nk: np.ndarray, truth_nk: np.ndarray, groups_n: np.ndarray) -> Self:
        """A label that all these images have, or none, stays as it is."""
        by_label = []
        for outputs_n, truth_n, before in zip(outputs_nk.T, truth_nk.T, zip(self.scales, self.shifts, self.thresholds)):
            known_n = ~np.isnan(truth_n)
            by_label.append(calibrate(outputs_n[known_n], truth_n[known_n] == 1) or before)
        return type(self)(*map(list, zip(*by_label)))

    def read(self, outputs_bk: Tensor) -> Results:
        """A label is given where its margin is above 0."""
        logits_bk = outputs_bk * outputs_bk.new_tensor(self.scales) + outputs_bk.new_tensor(self.shifts)
        margins_bk = logits_bk - outputs_bk.new_tensor(self.thresholds)
        return {"logits": logits_bk, "margins": margins_bk, "probabilities": logits_bk.sigmoid()}

    def answer(self, results: Results, names: list[str]) -> LabelsAnswer:
        given = [name for name, margin in zip(names, results["margins"].tolist()) if margin > 0]
        return LabelsAnswer(given, dict(zip(names, results["probabilities"].tolist())))

    def loss(self, outputs_bk: Tensor, truth_bk: Tensor) -> Tensor:
        is_known_bk = (~truth_bk.isnan()).to(outputs_bk.dtype)
        return F.binary_cross_entropy_with_logits(outputs_bk, truth_bk.nan_to_num(0.0), is_known_bk)


def calibrate(outputs_n: np.ndarray, has_n: np.ndarray) -> tuple[float, float, float] | None:
    """The scale, the shift and the threshold of one label. None unless some images have it and some do not.

    One wrong label more of each kind is assumed (Platt, 1999), or a few right answers would make it certain.
    """
    positives, negatives = int(has_n.sum()), int((~has_n).sum())
    if not (positives and negatives):
        return None
    outputs_n = outputs_n.astype(np.float64)
    wanted_n = np.where(has_n, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss_and_gradient(scale_and_shift: np.ndarray) -> tuple[float, np.ndarray]:
        logits_n = scale_and_shift[0] * outputs_n + scale_and_shift[1]
        errors_n = expit(logits_n) - wanted_n
        loss = -(wanted_n * log_expit(logits_n) + (1 - wanted_n) * log_expit(-logits_n)).mean()
        return loss, np.array([(errors_n * outputs_n).mean(), errors_n.mean()])

    bounds = [(LEAST_SCALE, None), (None, None)]
    scale, shift = minimize(loss_and_gradient, [1.0, 0.0], jac=True, method="L-BFGS-B", bounds=bounds).x
    return float(scale), float(shift), _threshold(expit(scale * outputs_n + shift))


def _threshold(probabilities_n: np.ndarray) -> float:
    """Half of the best F1 is the probability that gives it (Lipton and others, 2014). The F1 is that which the
    probabilities expect, which varies far less by chance than the one that a few images show."""
    ranked_n = np.sort(probabilities_n)[::-1]
    expected_n = 2 * np.cumsum(ranked_n) / (np.arange(1, len(ranked_n) + 1) + ranked_n.sum())
    half = expected_n.max() / 2
    return float(np.log(half / (1 - half)))
