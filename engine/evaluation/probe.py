"""The one probe: scikit-learn's logistic regression on standardised features.

`fit_head` is what `linear` and `finetune` fit: every class counts alike, and cross-validation chooses the weight decay.
"""

import dataclasses
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.data.progress import with_progress
from diptych.engine.evaluation.confidence import calibrate
from diptych.engine.evaluation.features import BLOCK, mean_and_scale
from diptych.engine.evaluation.sampling import fold_masks, stratified_sample

DECAYS = (1.0, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0001)  # each fit starts from the one before
USUAL_DECAY = 0.01  # where the labels are too few to choose by
MOST_FOR_ALL_FOLDS = 1500  # images; with more, one fold is enough to choose by
MOST_FOR_CHOOSING = 20_000
MOST_IN_MEMORY = 2**28  # numbers; more features are standardised into a temporary file
TOLERANCE = 1e-5  # of the gradient
MOST_NEWTON_STEPS = 50
JITTER = 1e-6  # lets a kernel of alike images be factored
ABSENT = -30.0  # the logit of a class without a training image


@dataclass(frozen=True)
class Examples:
    """Some rows of a feature matrix that may lie on disk."""

    features_nd: np.ndarray
    labels_n: np.ndarray
    groups_n: np.ndarray
    classes: int
    rows: np.ndarray
    are_components: bool = False  # of standardised features. Standardising each again would blow up the weakest

    @classmethod
    def of(cls, features_nd: np.ndarray, labels_n: np.ndarray, groups_n: np.ndarray, classes: int) -> "Examples":
        return cls(features_nd, labels_n, groups_n, classes, np.arange(len(labels_n)))

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.labels_n[self.rows]).long()

    def subset(self, chosen: np.ndarray) -> "Examples":
        return self.with_rows(self.rows[chosen])

    def with_rows(self, rows: np.ndarray) -> "Examples":
        return dataclasses.replace(self, rows=rows)

    def blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.rows), BLOCK):
            yield self.features_nd[self.rows[start : start + BLOCK]]


@dataclass(frozen=True)
class LinearHead:
    """It reads the features as they are. The standardisation is part of its weights."""

    weight_cd: Tensor
    bias_c: Tensor

    def logits(self, examples: Examples) -> Tensor:
        blocks = (torch.from_numpy(block_bd).double() for block_bd in examples.blocks())
        return torch.cat([F.linear(block_bd, self.weight_cd, self.bias_c).float() for block_bd in blocks])

    def state_dict(self, temperature: float = 1.0) -> dict[str, Tensor]:
        return {"weight": (self.weight_cd / temperature).float(), "bias": (self.bias_c / temperature).float()}


@dataclass(frozen=True)
class Fit:
    head: LinearHead
    decay: float
    unseen_logits_nc: Tensor  # of training images, each from a fold's head that was fitted without it
    unseen_labels_n: Tensor

    @property
    def temperature(self) -> float:
        return calibrate(self.unseen_logits_nc, self.unseen_labels_n)[0]


def fit_head(examples: Examples) -> Fit:
    """The decay is the one whose folds give the lowest loss. That varies far less by chance than accuracy does."""
    sample = examples.subset(stratified_sample(examples.labels.numpy(), MOST_FOR_CHOOSING))
    folds = fold_masks(sample.labels_n[sample.rows], sample.groups_n[sample.rows])
    logits: list[list[Tensor]] = [[] for _ in DECAYS]
    labels = []
    for scored in folds[: None if len(sample.rows) <= MOST_FOR_ALL_FOLDS else 1]:
        learned = sample.subset(~scored)
        known = sample.subset(scored & np.isin(sample.labels, learned.labels))
        if len(known.rows):
            labels.append(known.labels)
            for of_decay, head in zip(logits, fit_path(learned, DECAYS)):
                of_decay.append(head.logits(known))
    if not labels:
        nothing = torch.zeros(0, examples.classes), torch.zeros(0, dtype=torch.long)
        return Fit(fit_path(examples, [USUAL_DECAY])[0], USUAL_DECAY, *nothing)
    labels_n = torch.cat(labels)
    losses = [calibrate(torch.cat(of_decay), labels_n, balanced=True)[1] for of_decay in logits]
    best = int(np.argmin(losses))
    return Fit(fit_path(examples, [DECAYS[best]])[0], DECAYS[best], torch.cat(logits[best]), labels_n)


def cross_validated_logits(examples: Examples, folds: Sequence[np.ndarray]) -> Tensor:
    """Each fold chooses its own decay, so that no scored image has had a say in it."""
    logits_nc = torch.zeros(len(examples.rows), examples.classes)
    for scored in with_progress(folds, "Cross-validating", "folds"):
        if scored.any() and not scored.all():
            logits_nc[scored] = fit_head(examples.subset(~scored)).head.logits(examples.subset(scored))
    return logits_nc


def fit_path(examples: Examples, decays: Sequence[float]) -> list[LinearHead]:
    """A head for each decay."""
    mean_d, scale_d = mean_and_scale(examples.blocks)
    if examples.are_components:
        scale_d[:] = math.sqrt(np.square(scale_d).mean())
    scale_d *= math.sqrt(len(scale_d))
    features_nd = standardised(examples, mean_d, scale_d)
    labels_n = examples.labels.numpy()
    if len(features_nd) < min(len(mean_d), BLOCK):
        solutions = fit_on_kernel(features_nd.astype(np.float64) @ features_nd.T, labels_n, examples.classes, decays)
        solutions = [(weights_cn @ features_nd, bias_c) for weights_cn, bias_c in solutions]
    else:
        solutions = fit_logistic(features_nd, labels_n, examples.classes, decays)
    return [
        LinearHead(torch.from_numpy(weight_cd / scale_d), torch.from_numpy(bias_c - weight_cd @ (mean_d / scale_d)))
        for weight_cd, bias_c in solutions
    ]


def fit_logistic(
    features_nd: np.ndarray, labels_n: np.ndarray, classes: int, decays: Sequence[float]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each decay, the (classes, width) weights and the biases. The features have about unit length."""
    from sklearn.linear_model import LogisticRegression  # here, because pretraining should not wait for its import

    solver = LogisticRegression(
        solver="newton-cg", class_weight="balanced", tol=TOLERANCE, max_iter=MOST_NEWTON_STEPS, warm_start=True
    )
    present_k = np.unique(labels_n)
    solutions = []
    for decay in with_progress(decays, "Fitting a head", "decays"):
        weight_cd, bias_c = np.zeros((classes, features_nd.shape[1])), np.full(classes, ABSENT)
        bias_c[present_k] = 0.0
        if len(present_k) > 1:
            with warnings.catch_warnings(action="ignore"):  # at the solution, its line search complains of rounding
                solver.set_params(C=1 / decay).fit(features_nd, labels_n)
            fitted_k = present_k[-len(solver.coef_) :]  # of two classes, only the second has weights
            weight_cd[fitted_k], bias_c[fitted_k] = solver.coef_, solver.intercept_
        solutions.append((weight_cd, bias_c))
    return solutions


def fit_on_kernel(
    kernel_nn: np.ndarray, labels_n: np.ndarray, classes: int, decays: Sequence[float]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The same from the features' inner products, at a cost that does not depend on their width.

    The weights are (classes, images): an image's logits are its inner products with these images, times them. The
    solver works in the kernel's precision.
    """
    jitter = JITTER * max(np.trace(kernel_nn), 1.0) * np.eye(len(kernel_nn)) / math.sqrt(len(kernel_nn))
    factor_nn = scipy.linalg.cholesky(kernel_nn + jitter, lower=True)  # its rows have those inner products
    return [
        (scipy.linalg.solve_triangular(factor_nn, weight_cn.T, lower=True, trans="T").T, bias_c)
        for weight_cn, bias_c in fit_logistic(factor_nn.astype(kernel_nn.dtype), labels_n, classes, decays)
    ]


def standardised(examples: Examples, mean_d: np.ndarray, scale_d: np.ndarray) -> np.ndarray:
    shape, dtype = (len(examples.rows), len(mean_d)), examples.features_nd.dtype
    if math.prod(shape) <= MOST_IN_MEMORY:
        features_nd = np.empty(shape, dtype)
    else:
        with tempfile.TemporaryFile() as file:
            features_nd = np.memmap(file, dtype, "w+", shape=shape)
    for start, block_bd in zip(range(0, len(features_nd), BLOCK), examples.blocks()):
        features_nd[start : start + BLOCK] = (block_bd - mean_d) / scale_d
    return features_nd
