"""The few-label score: logistic regression on a few labelled images a class, over several draws of those images.

It equals scikit-learn's LogisticRegression with C = 100 / width on standardised features. It works on the inner
products of the features (their kernel), so a fit costs the same at any width, and it solves all draws in one batch.
Shape suffixes: n images, m images that may be drawn, d features, r draws, k drawn images, c classes.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.evaluation.scores import BLOCK, Z_95

LOSS_WEIGHT = 100.0  # scikit-learn's C, for features that were divided by the root of their width
TYPICAL_CURVATURE = 2.0  # of the weighted loss at the solution. It sets the solver's speed, not its answer
TOLERANCE = 1e-3  # the solver stops when no logit moves by more than this
MAX_ITERATIONS = 500

Rows = np.ndarray | Tensor | slice


def kernel(features_nd: Tensor, reference_rows: Rows, columns: int | None = None) -> Tensor:
    """Inner products of the features, standardised on `reference_rows`, divided by the width.

    The kernel of joined features is therefore the mean of its parts' kernels, weighted by their widths. The result is
    (n, n), or (n, columns) with only the first rows as columns: a fit needs no columns but those that it may draw.
    """
    reference_md = features_nd[reference_rows].double()
    mean_d = reference_md.mean(0)
    std_d = (reference_md - mean_d).square().mean(0).sqrt()
    constant_d = std_d <= 1e-12 * mean_d.abs()
    scale_d = std_d.masked_fill(constant_d, 1) * math.sqrt(features_nd.shape[1])

    def standardised(block: Tensor) -> Tensor:
        return ((block - mean_d) / scale_d).float()

    columns_md = standardised(features_nd[:columns])
    return torch.cat([standardised(block) @ columns_md.T for block in features_nd.split(BLOCK)])


def draw_labels(labels_n: np.ndarray, per_class: int, draws: int, seed: int) -> np.ndarray:
    """(draws, k) rows to fit on: `per_class` of each class, or all that it has. Negative labels are never drawn.

    With one seed, a draw of more labels contains the draw of fewer, which keeps a curve over `per_class` smooth.
    """
    order_rn = np.random.default_rng(seed).random((draws, len(labels_n)))
    drawn = []
    for label in np.unique(labels_n[labels_n >= 0]):
        rows = np.flatnonzero(labels_n == label)
        drawn.append(rows[order_rn[:, rows].argsort(axis=1)[:, :per_class]])
    return np.concatenate(drawn, axis=1)


def fit_and_predict(kernel: Tensor, labels_n: np.ndarray, drawn_rows: np.ndarray) -> Tensor:
    """(draws, n, classes) log-probabilities of every row, from one classifier for each draw.

    Only the labels of the drawn rows are fitted on. A class that a draw lacks has the log-probability -inf.
    """
    drawn_rk = torch.as_tensor(drawn_rows, device=kernel.device)
    labels_rk = torch.as_tensor(labels_n, device=kernel.device)[drawn_rk].long()
    targets_rck = F.one_hot(labels_rk, int(labels_n.max()) + 1).mT.double().contiguous()
    kernel_rkk = kernel[drawn_rk[:, :, None], drawn_rk[:, None, :]].double()
    weights_rck, bias_rc1 = _fit(kernel_rkk, targets_rck)
    weights_rcm = kernel.new_zeros(*weights_rck.shape[:2], kernel.shape[1])
    weights_rcm.scatter_add_(2, drawn_rk[:, None].expand_as(weights_rck), weights_rck.to(kernel.dtype))
    return (weights_rcm @ kernel.T + bias_rc1.to(kernel.dtype)).log_softmax(1).mT


def _fit(kernel_rkk: Tensor, targets_rck: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the bias that minimise C x cross-entropy + |w|^2 / 2, where logits = weights @ kernel + bias.

    This is preconditioned nonlinear conjugate gradients (Polak and Ribiere). The preconditioner is Newton's matrix
    with one curvature for every image, so it is inverted once and serves all classes.
    """
    present_rc1 = targets_rck.sum(2, keepdim=True) > 0
    # For two classes scikit-learn fits one weight vector, not two, which is the same as halving C.
    loss_weight = torch.where(present_rc1.sum(1, keepdim=True) == 2, LOSS_WEIGHT / 2, LOSS_WEIGHT)
    inverse_rkk = _preconditioner(kernel_rkk)
    weights = torch.zeros_like(targets_rck)
    logits = torch.zeros_like(targets_rck).masked_fill(~present_rc1, -math.inf)
    weights_step, logits_step, last_descent = (torch.zeros_like(weights) for _ in range(3))
    last_progress = torch.full_like(loss_weight, math.inf)
    for _ in range(MAX_ITERATIONS):
        probabilities = logits.softmax(1)
        residual = loss_weight * (targets_rck - probabilities) - weights  # minus the gradient; zero at the solution
        weights_descent = residual @ inverse_rkk
        descent = (residual - weights_descent) / TYPICAL_CURVATURE  # what that change of weights does to the logits
        if not descent.abs().max() > TOLERANCE:
            break
        progress = _dot(residual, descent)
        momentum = ((progress - _dot(residual, last_descent)) / last_progress).nan_to_num(0, 0, 0).clamp(min=0)
        weights_step = weights_descent + momentum * weights_step
        logits_step = descent + momentum * logits_step
        last_descent, last_progress = descent, progress

        centred = logits_step - (probabilities * logits_step).sum(1, keepdim=True)
        curvature = _dot(logits_step, weights_step + loss_weight * probabilities * centred)
        newton = _dot(residual, logits_step) / curvature
        # Curvature grows at most exponentially with the logits, so this shortened step cannot overshoot (Bach, 2010).
        reach = logits_step.abs().amax((1, 2), keepdim=True) * 2
        length = (newton.sign() * torch.log1p(newton.abs() * reach) / reach).nan_to_num(0, 0, 0)
        weights += length * weights_step
        logits += length * logits_step
    return weights, (logits - weights @ kernel_rkk).mean(2, keepdim=True)


def _preconditioner(kernel_rkk: Tensor) -> Tensor:
    """The inverse of I + curvature x kernel, among weights that sum to zero, as an unpenalised bias requires."""
    identity_kk = torch.eye(kernel_rkk.shape[1], dtype=kernel_rkk.dtype, device=kernel_rkk.device)
    inverse_rkk = torch.linalg.inv(identity_kk + TYPICAL_CURVATURE * kernel_rkk)
    sums_rk1 = inverse_rkk.sum(2, keepdim=True)
    return inverse_rkk - sums_rk1 * sums_rk1.mT / sums_rk1.sum(1, keepdim=True)


def _dot(a_rck: Tensor, b_rck: Tensor) -> Tensor:
    return (a_rck * b_rck).sum((1, 2), keepdim=True)


def right_answers(log_probabilities_rnc: Tensor, labels_n: np.ndarray, drawn_rows: np.ndarray) -> np.ndarray:
    """(draws, n): 1 where a draw's classifier is right, 0 where it is wrong, NaN for the images it was fitted on."""
    right_rn = (log_probabilities_rnc.argmax(2).cpu().numpy() == labels_n).astype(np.float64)
    np.put_along_axis(right_rn, drawn_rows, np.nan, axis=1)
    return right_rn


def paired_difference(
    right_a: np.ndarray, right_b: np.ndarray, drawn_share: float | None = None
) -> tuple[float, float]:
    """The accuracy of a minus that of b, and the half-width of its 95% interval, in points.

    Both are (draws, images) of 0 and 1, with NaN for an image that was not scored in that draw. The interval covers
    the choice of the scored images and the draws of labels. Draws from one pool of labelled images share that pool's
    luck, which more draws do not average out (Nadeau and Bengio, 2003). `drawn_share` is the part of the pool that one
    draw takes. It defaults to the share of NaN, which is right when the pool is also what is scored.
    """
    differences_rn = np.asarray(right_a, dtype=np.float64) - np.asarray(right_b, dtype=np.float64)
    differences_rn = differences_rn[:, ~np.isnan(differences_rn).all(0)]
    draws, images = differences_rn.shape
    if images == 0:
        return 0.0, 100.0
    mean = float(np.nanmean(differences_rn))
    by_image_n = np.nanmean(differences_rn, axis=0)
    # One more win and loss, of half an image each, or a handful of images that agree would look like certainty.
    image_variance = (np.square(by_image_n - mean).sum() + 1) / (images * max(images - 1, 1))
    squared_margin = Z_95**2 * image_variance
    if draws > 1:
        share = float(np.isnan(differences_rn).mean()) if drawn_share is None else drawn_share
        by_draw_r = np.nanmean(differences_rn - by_image_n, axis=1)
        overlap = share / max(1 - share, 1 / draws)
        squared_margin += _student_95(draws - 1) ** 2 * by_draw_r.var(ddof=1) * (1 / draws + overlap)
    return 100 * mean, min(100 * math.sqrt(squared_margin), 100.0)


def _student_95(degrees: int) -> float:
    """Student's t for a two-sided 95% interval, by its series in 1 / degrees: within 1% from 3 degrees on."""
    return Z_95 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3
