"""The few-label score: the probe on a few labelled images a class, over several draws of those images.

It works on the inner products of the features (their kernel), so a fit costs the same at any width.
Shape suffixes: n images, m images that may be drawn, d features, r draws.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diptych.engine.evaluation.features import BLOCK, mean_and_scale
from diptych.engine.evaluation.probe import USUAL_DECAY, fit_on_kernel
from diptych.engine.evaluation.sampling import SPLIT_SEED
from diptych.engine.evaluation.scores import Metrics, accuracy

MOST_CLASSES = 100
FEWEST_DRAWS = 3
USUAL_CLASSES = 10


def kernel(features_nd: Tensor, reference_rows: np.ndarray | slice, columns: int | None = None) -> Tensor:
    """Inner products of the features, standardised on `reference_rows`, divided by the width.

    The kernel of joined features is therefore the mean of its parts' kernels, weighted by their widths. The result is
    (n, n), or (n, columns) with only the first rows as columns: a fit needs no columns but those that it may draw.
    """
    mean_d, scale_d = map(torch.from_numpy, mean_and_scale(lambda: [features_nd[reference_rows].numpy()]))

    def standardised(block_bd: Tensor) -> Tensor:
        return ((block_bd - mean_d) / (scale_d * math.sqrt(len(scale_d)))).float()

    columns_md = standardised(features_nd[:columns])
    return torch.cat([standardised(block_bd) @ columns_md.T for block_bd in features_nd.split(BLOCK)])


def choose_classes(labels_n: np.ndarray, most: int = MOST_CLASSES) -> np.ndarray:
    """All classes that occur, or always the same `most` of them."""
    classes = np.unique(labels_n[labels_n >= 0])
    return classes if len(classes) <= most else np.random.default_rng(SPLIT_SEED).choice(classes, most, replace=False)


def count_draws(labels_n: np.ndarray, usual: int) -> int:
    """Each class's luck in a draw is its own, so many classes need fewer draws to average it out."""
    return int(np.clip(math.ceil(usual * USUAL_CLASSES / len(np.unique(labels_n))), min(FEWEST_DRAWS, usual), usual))


def draw_labels(
    labels_n: np.ndarray, per_class: int, draws: int, seed: int, groups_n: np.ndarray | None = None
) -> list[np.ndarray]:
    """For each draw, the rows to fit on: `per_class` of each class, or all that it has. Negative labels are left out.

    With one seed, a draw of more labels contains the draw of fewer, which keeps a curve over `per_class` smooth.
    Given `groups_n`, a draw takes from only half of each class's groups, which leaves the others to score on.
    """
    order_rn = np.random.default_rng(seed).random((draws, len(labels_n)))
    by_class = [np.flatnonzero(labels_n == label) for label in np.unique(labels_n[labels_n >= 0])]
    first_of_group_n = None
    if groups_n is not None:
        _, first_g, numbers_n = np.unique(groups_n, return_index=True, return_inverse=True)
        first_of_group_n = first_g[numbers_n]

    def draw(rows: np.ndarray, order_n: np.ndarray) -> np.ndarray:
        if first_of_group_n is not None:
            group_order = order_n[first_of_group_n[rows]]  # alike in all classes, which may share their groups
            rows = rows[group_order <= np.median(np.unique(group_order))]
        return rows[order_n[rows].argsort()[:per_class]]

    return [np.concatenate([draw(rows, order_n) for rows in by_class]) for order_n in order_rn]


def fit_and_predict(kernel_nm: Tensor, labels_n: np.ndarray, drawn_rows: np.ndarray) -> Tensor:
    """(n, classes) logits of every row, from the probe on the drawn rows alone."""
    kernel_nk = kernel_nm.numpy()[:, drawn_rows]
    classes = int(labels_n.max()) + 1
    [(weights_ck, bias_c)] = fit_on_kernel(kernel_nk[drawn_rows], labels_n[drawn_rows], classes, [USUAL_DECAY])
    return torch.from_numpy(kernel_nk @ weights_ck.T + bias_c)


def right_answers(
    kernel_nm: Tensor, labels_n: np.ndarray, groups_n: np.ndarray, draws: Sequence[np.ndarray]
) -> np.ndarray:
    """(draws, n): 1 where a draw's classifier is right, 0 where it is wrong, NaN in the groups it was fitted on."""
    right_rn = np.empty((len(draws), len(labels_n)))
    for right_n, rows in zip(right_rn, draws):
        right_n[:] = fit_and_predict(kernel_nm, labels_n, rows).numpy().argmax(1) == labels_n
        right_n[np.isin(groups_n, groups_n[rows])] = np.nan
    return right_rn


def mean_accuracy(right_rn: np.ndarray) -> float:
    """Over the images that any draw was scored on, in percent."""
    right_rn = right_rn[:, ~np.isnan(right_rn).all(0)]
    return 100 * float(np.nanmean(right_rn, axis=0).mean()) if right_rn.size else 0.0


def summarise(right_rn: np.ndarray, labels_n: np.ndarray, groups_n: np.ndarray) -> Metrics:
    """That accuracy, with its interval and its count. Each image must have been scored."""
    return accuracy(np.nanmean(right_rn, axis=0), labels_n, groups_n)
