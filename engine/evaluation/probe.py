"""Softmax regression on frozen features. Every class counts alike, and cross-validation chooses the weight decay.

It equals scikit-learn's LogisticRegression(C=1 / (decay x width), class_weight="balanced") on standardised features.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.evaluation.confidence import calibrate, class_weights
from diptych.engine.evaluation.scores import BLOCK
from diptych.engine.evaluation.splits import fold_masks, stratified_sample
from diptych.utils import hardware

DECAYS = (1.0, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0001)  # each fit starts from the one before
USUAL_DECAY = 0.01  # where the labels are too few to choose by
MOST_FOR_ALL_FOLDS = 1500  # images; with more, one fold is enough to choose by
MOST_FOR_CHOOSING = 20_000
MOST_IN_MEMORY = 2**28  # numbers; more features are read from their file at every iteration
LEAST_SCALE = 0.05  # of the features' mean deviation, or a nearly constant feature would become all noise
MAX_ITERATIONS = 200
TOLERANCE = 1e-4  # of the loss, as a share of it, between two rounds of iterations
ROUND = 10
ABSENT = -30.0  # the logit of a class without a training image


@dataclass(frozen=True)
class Examples:
    """Some rows of a feature matrix that may lie on disk."""

    features_nd: np.ndarray
    labels_n: np.ndarray
    groups_n: np.ndarray | None
    classes: int
    rows: np.ndarray

    @classmethod
    def of(cls, features_nd: np.ndarray, labels_n: np.ndarray, groups_n: np.ndarray | None, classes: int) -> "Examples":
        return cls(features_nd, labels_n, groups_n, classes, np.arange(len(labels_n)))

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.labels_n[self.rows]).long()

    def subset(self, chosen: np.ndarray) -> "Examples":
        return dataclasses.replace(self, rows=self.rows[chosen])

    def folds(self, count: int) -> list[np.ndarray]:
        return fold_masks(self.labels_n[self.rows], None if self.groups_n is None else self.groups_n[self.rows], count)

    def blocks(self) -> Iterator[Tensor]:
        for start in range(0, len(self.rows), BLOCK):
            yield torch.from_numpy(self.features_nd[self.rows[start : start + BLOCK]])


@dataclass(frozen=True)
class LinearHead:
    """It reads the features as they are. The standardisation is part of its weights."""

    weight_cd: Tensor
    bias_c: Tensor

    def logits(self, examples: Examples) -> Tensor:
        blocks = (F.linear(block_bd.double(), self.weight_cd, self.bias_c) for block_bd in examples.blocks())
        return torch.cat([block_bc.float() for block_bc in blocks])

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
    folds = sample.folds(5)[: None if len(sample.rows) <= MOST_FOR_ALL_FOLDS else 1]
    logits: list[list[Tensor]] = [[] for _ in DECAYS]
    labels = []
    for scored in folds:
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


def cross_validated_logits(examples: Examples, folds: int) -> Tensor:
    """Each fold chooses its own decay, so that no scored image has had a say in it."""
    logits_nc = torch.zeros(len(examples.rows), examples.classes)
    for scored in examples.folds(folds):
        logits_nc[scored] = fit_head(examples.subset(~scored)).head.logits(examples.subset(scored))
    return logits_nc


def fit_path(examples: Examples, decays: Sequence[float]) -> list[LinearHead]:
    """A head for each decay, by L-BFGS."""
    features = _Standardised(examples)
    present_k, labels_n = examples.labels.to(features.device).unique(return_inverse=True)
    weights_n = class_weights(labels_n).to(features.dtype)
    weight_kr = weights_n.new_zeros(len(present_k), features.width)
    bias_k = weights_n.new_zeros(len(present_k))
    heads = []
    for decay in decays:
        weight_kr, bias_k = _minimise(features, labels_n, weights_n, decay, weight_kr, bias_k)
        weight_kd = features.to_raw(weight_kr)
        weight_cd = weight_kd.new_zeros(examples.classes, weight_kd.shape[1])
        bias_c = weight_kd.new_full((examples.classes,), ABSENT)
        weight_cd[present_k.cpu()] = weight_kd
        bias_c[present_k.cpu()] = bias_k.cpu() - weight_kd @ features.mean_d
        heads.append(LinearHead(weight_cd, bias_c))
    return heads


class _Standardised:
    """Features of mean 0 and about unit length, in blocks.

    Those that fit into memory are turned to their principal axes. That drops the axes that few images leave unused,
    and lets the solver give each axis its own step.
    """

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.device = hardware.float64_device()
        self.dtype = torch.float64 if examples.features_nd.dtype == np.float64 else torch.float32
        count, self.width = len(examples.rows), examples.features_nd.shape[1]
        self.mean_d = torch.stack([block.double().sum(0) for block in examples.blocks()]).sum(0) / count
        squares_d = torch.stack([(block - self.mean_d).square().sum(0) for block in examples.blocks()]).sum(0)
        std_d = (squares_d / count).sqrt()
        self.scale_d = std_d.clamp(min=LEAST_SCALE * std_d.mean().item() + 1e-12) * math.sqrt(self.width)
        self.squares_r = (squares_d / self.scale_d.square()).to(self.device, self.dtype)  # summed over the images
        self.axes_dr: Tensor | None = None
        self.kept: list[Tensor] = []
        if count * self.width <= MOST_IN_MEMORY:
            self.kept = [torch.cat(list(self))]
            if min(count, self.width) <= BLOCK:
                self._turn_to_principal_axes(self.kept[0])

    def _turn_to_principal_axes(self, features_nd: Tensor) -> None:
        wide = len(features_nd) < self.width
        gram = features_nd @ features_nd.T if wide else features_nd.T @ features_nd
        squares_r, vectors = torch.linalg.eigh(gram.double())
        used_r = squares_r > 1e-6 * squares_r[-1]
        self.squares_r, vectors = squares_r[used_r].to(self.dtype), vectors[:, used_r].to(self.dtype)
        self.axes_dr = features_nd.T @ vectors / self.squares_r.sqrt() if wide else vectors
        self.kept = [features_nd @ self.axes_dr]
        self.width = len(self.squares_r)

    def __iter__(self) -> Iterator[Tensor]:
        blocks = (
            ((block - self.mean_d) / self.scale_d).to(self.device, self.dtype) for block in self.examples.blocks()
        )
        return iter(self.kept) if self.kept else blocks

    def to_raw(self, weight_kr: Tensor) -> Tensor:
        return (weight_kr if self.axes_dr is None else weight_kr @ self.axes_dr.T).cpu() / self.scale_d


def _minimise(
    features: _Standardised, labels_n: Tensor, weights_n: Tensor, decay: float, weight_kr: Tensor, bias_k: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted sum of cross-entropies, plus decay / 2 x the squared weights, from this start."""
    curvature = min(0.1, math.sqrt(decay) / 3)  # about that of an image's loss at the solution; it sets only the speed
    squares_r = torch.cat(
        [features.squares_r, features.squares_r.new_tensor([len(labels_n)])]
    )  # the last is the bias's
    step_r = (decay + curvature * squares_r).rsqrt()
    scaled_kr = torch.cat([weight_kr, bias_k[:, None]], dim=1) / step_r
    optimizer = torch.optim.LBFGS([scaled_kr], max_iter=ROUND, history_size=10, line_search_fn="strong_wolfe")

    @torch.no_grad()
    def loss_and_gradient() -> Tensor:
        weight_kr, bias_k1 = (scaled_kr * step_r).tensor_split([-1], dim=1)
        loss = decay / 2 * weight_kr.double().square().sum()
        gradient_kr, gradient_k1 = decay * weight_kr, torch.zeros_like(bias_k1)
        start = 0
        for block_br in features:
            rows = slice(start, start := start + len(block_br))
            log_probabilities_kb = torch.addmm(bias_k1, weight_kr, block_br.T).log_softmax(0)
            targets_kb = torch.zeros_like(log_probabilities_kb).scatter_(0, labels_n[None, rows], weights_n[None, rows])
            loss -= (targets_kb * log_probabilities_kb).sum(dtype=torch.float64)
            errors_kb = log_probabilities_kb.exp() * weights_n[rows] - targets_kb
            gradient_kr += errors_kb @ block_br
            gradient_k1 += errors_kb.sum(1, keepdim=True)
        scaled_kr.grad = torch.cat([gradient_kr, gradient_k1], dim=1) * step_r
        return loss

    before = math.inf
    for _ in range(MAX_ITERATIONS // ROUND):
        loss = float(optimizer.step(loss_and_gradient))  # as it was before this round
        if before - loss <= TOLERANCE * loss:
            break
        before = loss
    solution_kr = scaled_kr * step_r
    return solution_kr[:, :-1], solution_kr[:, -1]
