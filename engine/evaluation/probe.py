"""Linear classifiers on frozen features, fitted at several learning rates at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.evaluation.scores import BLOCK

RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
DEFAULT_RATE = 0.01  # when there are too few labels to spare any for choosing
EPOCHS, MIN_STEPS, WEIGHT_DECAY = 30, 300, 1e-4


@dataclass(frozen=True)
class Probes:
    mean_d: Tensor
    scale_d: Tensor
    weight_drc: Tensor
    bias_rc: Tensor

    def logits_nrc(self, features_nd: Tensor) -> Tensor:
        standard_nd = (features_nd.to(self.mean_d) - self.mean_d) / self.scale_d
        return (standard_nd @ self.weight_drc.flatten(1)).unflatten(1, self.bias_rc.shape) + self.bias_rc


@dataclass(frozen=True)
class Examples:
    """Some rows of a feature matrix that may lie on disk. Only a batch is in memory at a time."""

    features_nd: np.ndarray
    labels_n: np.ndarray
    rows: np.ndarray

    def batches(self, size: int, rng: np.random.Generator | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        order = self.rows if rng is None else rng.permutation(self.rows)
        for rows in np.array_split(order, math.ceil(len(order) / size)):
            yield torch.from_numpy(self.features_nd[rows]), torch.from_numpy(self.labels_n[rows])


def fit_probes(examples: Examples, classes: int, rates: Sequence[float], seed: int, device: torch.device) -> Probes:
    """Softmax regression on standardised features by SGD, one classifier for each rate, sharing every batch."""
    count, width = len(examples.rows), examples.features_nd.shape[1]
    mean_d = torch.stack([x.double().sum(0) for x, _ in examples.batches(BLOCK)]).sum(0) / count
    squares_d = torch.stack([(x - mean_d).square().sum(0) for x, _ in examples.batches(BLOCK)]).sum(0)
    std_d = (squares_d / count).sqrt()
    scale_d = std_d.clamp(min=0.05 * std_d.mean().item() + 1e-12)  # or a nearly dead feature would be all noise
    learned = [torch.zeros(width, len(rates), classes, device=device), torch.zeros(len(rates), classes, device=device)]
    probes = Probes(mean_d.float().to(device), scale_d.float().to(device), *(p.requires_grad_() for p in learned))

    size = 256 if count < 100_000 else 1024
    per_epoch = math.ceil(count / size)
    epochs = max(EPOCHS, math.ceil(MIN_STEPS / per_epoch))
    rates_r1, rng = torch.tensor(rates, device=device)[:, None], np.random.default_rng(seed)
    velocities = [torch.zeros_like(parameter) for parameter in learned]
    for step, (features, labels) in enumerate(batch for _ in range(epochs) for batch in examples.batches(size, rng)):
        loss = _losses_nr(probes.logits_nrc(features), labels.to(device)).mean(0).sum()
        gradients = torch.autograd.grad(loss, learned)
        cosine = (1 + math.cos(math.pi * step / (epochs * per_epoch))) / 2
        with torch.no_grad():  # by hand, because torch's optimizers cannot give slices of one tensor their own rates
            for parameter, velocity, gradient in zip(learned, velocities, gradients):
                velocity.mul_(0.9).add_(gradient).add_(parameter, alpha=WEIGHT_DECAY)
                parameter.addcmul_(velocity, rates_r1, value=-cosine)
    for parameter in learned:
        parameter.requires_grad_(False)
    return probes


def best_rate(probes: Probes, rates: Sequence[float], examples: Examples) -> float:
    """The rate whose classifier gets most of the examples right; among equals, the one with the lowest loss."""
    errors_r, loss_r = torch.zeros(len(rates)), torch.zeros(len(rates))
    for features, labels in examples.batches(BLOCK):
        logits_nrc = probes.logits_nrc(features).cpu()
        errors_r += (logits_nrc.argmax(2) != labels[:, None]).sum(0)
        loss_r += _losses_nr(logits_nrc, labels).sum(0)
    return min(zip(errors_r.tolist(), loss_r.tolist(), rates))[2]


def _losses_nr(logits_nrc: Tensor, labels_n: Tensor) -> Tensor:
    count, probes, _ = logits_nrc.shape
    losses = F.cross_entropy(logits_nrc.flatten(0, 1), labels_n.repeat_interleave(probes), reduction="none")
    return losses.view(count, probes)
