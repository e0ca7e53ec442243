"""Learning from images without labels, on frozen features. The result is still one linear head.

The labels spread over a graph of nearest neighbours (Zhou and others, 2004). A linear discriminant is fitted on the
surest of those guesses, and its answers make the next guesses. Thousands of images tell it in which directions a class
varies, which a few labels cannot. That takes classes that form clusters, so `with_pool.py` checks it on the labels.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
import torch.nn.functional as F

from diptych.engine.evaluation.features import BLOCK, mean_and_scale, principal_axes
from diptych.engine.evaluation.neighbours import nearest
from diptych.engine.evaluation.probe import LinearHead

COMPONENTS, COMPONENTS_FOR_DISTANCES = 256, 128
AXES_IMAGES = 5000  # on which the components are found
NEIGHBOURS = 10
# For each spreading: the share that a step hands on to the neighbours, and the steps.
FROM_LABELS, FROM_ANSWERS = (0.9, 20), (0.7, 5)
ROUNDS = 4
SUREST_SHARE = 0.9  # of each class's guesses
LABEL_WEIGHT = 10  # guesses
MOST_GUESSES = 10_000  # in one fit
SHRINKAGE = 0.03  # of the classes' covariance, as a share of its mean variance
ABSENT = -1e4  # the logit of a class without a label


class Pool:
    """All images, with or without a label, by their main components and their neighbours."""

    def __init__(self, features_nd: np.ndarray) -> None:
        sample_md = features_nd[np.sort(np.random.default_rng(0).permutation(len(features_nd))[:AXES_IMAGES])]
        self.mean_d, scale_d = mean_and_scale(lambda: np.array_split(sample_md, 1 + len(sample_md) // BLOCK))
        sample_md = (sample_md - self.mean_d.astype(np.float32)) / scale_d.astype(np.float32)
        axes_kd, strengths_k = principal_axes(torch.from_numpy(sample_md).float(), COMPONENTS, roughly=True)
        if not len(axes_kd):  # all images are alike
            axes_kd, strengths_k = torch.zeros(1, len(scale_d)), torch.ones(1)
        self.axes_kd = axes_kd.numpy() / scale_d
        blocks = (features_nd[start : start + BLOCK] for start in range(0, len(features_nd), BLOCK))
        axes_dk = self.axes_kd.T.astype(np.float32)
        self.components_nk = np.concatenate([(block - self.mean_d).astype(np.float32) @ axes_dk for block in blocks])
        evened_nk = torch.from_numpy(self.components_nk) / strengths_k.sqrt()  # so that the first do not decide alone
        self.directions_nk = F.normalize(evened_nk[:, :COMPONENTS_FOR_DISTANCES], dim=1).numpy()
        self._graph_nn: scipy.sparse.csr_array | None = None

    def __len__(self) -> int:
        return len(self.components_nk)

    def fit(self, labels_n: np.ndarray, classes: int, is_hidden_n: np.ndarray) -> LinearHead:
        """A head that reads the components. `labels_n` is -1 where there is none. Hidden images play no part."""
        labelled = np.flatnonzero((labels_n >= 0) & ~is_hidden_n)
        seeds_nc = _one_hot(labelled, labels_n[labelled], len(self), classes)
        # Between counting the labels alike, which drowns rare classes, and the classes, which inflates them.
        seeds_nc /= np.sqrt(np.maximum(seeds_nc.sum(0), 1))
        guesses_nc = from_labels_nc = self._spread(seeds_nc, is_hidden_n, *FROM_LABELS)
        is_free_n = (labels_n < 0) & ~is_hidden_n
        for _ in range(ROUNDS - 1):
            answers_n = self.logits(self._fit_on(guesses_nc, is_free_n, labelled, labels_n)).argmax(1).numpy()
            answers_n[labelled] = labels_n[labelled]
            answers_nc = _one_hot(np.arange(len(self)), answers_n, len(self), classes)
            guesses_nc = from_labels_nc + self._spread(answers_nc, is_hidden_n, *FROM_ANSWERS)
        return self._fit_on(guesses_nc, is_free_n, labelled, labels_n)

    def logits(self, head: LinearHead, rows: np.ndarray | slice = slice(None)) -> torch.Tensor:
        return F.linear(torch.from_numpy(self.components_nk[rows]), head.weight_cd.float(), head.bias_c.float())

    def on_features(self, head: LinearHead) -> LinearHead:
        """The same head for the features themselves."""
        weight_cd = head.weight_cd @ torch.from_numpy(self.axes_kd)
        return LinearHead(weight_cd, head.bias_c - weight_cd @ torch.from_numpy(self.mean_d))

    def _fit_on(
        self, guesses_nc: np.ndarray, is_free_n: np.ndarray, labelled: np.ndarray, labels_n: np.ndarray
    ) -> LinearHead:
        classes, guessed_n = guesses_nc.shape[1], guesses_nc.argmax(1)
        sure = surest(guesses_nc, is_free_n & guesses_nc.any(1), SUREST_SHARE, MOST_GUESSES // classes)
        weights_m = np.repeat([LABEL_WEIGHT, 1], [len(labelled), len(sure)])
        labels_m = np.concatenate([labels_n[labelled], guessed_n[sure]])
        return fit_discriminant(self.components_nk[np.concatenate([labelled, sure])], labels_m, weights_m, classes)

    def _spread(self, seeds_nc: np.ndarray, is_hidden_n: np.ndarray, share: float, steps: int) -> np.ndarray:
        """Each row sums to 1, or to 0 if nothing reaches it."""
        if self._graph_nn is None:
            self._graph_nn = _neighbour_graph(self.directions_nk)
        hidden = np.flatnonzero(is_hidden_n)
        mass_nc = seeds_nc.copy()
        for _ in range(steps):
            mass_nc[hidden] = 0
            mass_nc = share * (self._graph_nn @ mass_nc) + seeds_nc
        return mass_nc / np.maximum(mass_nc.sum(1, keepdims=True), np.finfo(np.float32).tiny)


def surest(scores_nc: np.ndarray, is_free_n: np.ndarray, share: float, most_of_a_class: int) -> np.ndarray:
    """Among the free rows, that share of each class which has the highest scores. Too many are thinned evenly."""
    free = np.flatnonzero(is_free_n)
    guessed_m = scores_nc[free].argmax(1)
    ranked = free[np.lexsort((-scores_nc[free, guessed_m], guessed_m))]
    by_class = np.split(ranked, np.cumsum(np.bincount(guessed_m))[:-1])
    kept = (rows[: round(share * len(rows))] for rows in by_class)
    return np.concatenate([rows[:: 1 + len(rows) // max(most_of_a_class, 1)] for rows in kept])


def fit_discriminant(points_mk: np.ndarray, labels_m: np.ndarray, weights_m: np.ndarray, classes: int) -> LinearHead:
    """Linear discriminant analysis in which every class counts alike. scikit-learn's takes no weights."""
    totals_c = np.bincount(labels_m, weights_m, classes)
    shares_m = (weights_m / totals_c[labels_m]).astype(np.float32)
    averaging_cm = scipy.sparse.csr_array((shares_m, (labels_m, np.arange(len(labels_m)))), (classes, len(labels_m)))
    means_ck = averaging_cm @ points_mk
    deviations_mk = (points_mk - means_ck[labels_m]) * np.sqrt(shares_m / np.count_nonzero(totals_c))[:, None]
    covariance_kk = (deviations_mk.T @ deviations_mk).astype(np.float64)
    ridge = SHRINKAGE * covariance_kk.diagonal().mean() or 1.0
    weight_ck = scipy.linalg.solve(covariance_kk + ridge * np.eye(len(covariance_kk)), means_ck.T, assume_a="pos").T
    bias_c = np.where(totals_c > 0, -0.5 * (weight_ck * means_ck).sum(1), ABSENT)
    return LinearHead(torch.from_numpy(weight_ck), torch.from_numpy(bias_c))


def _neighbour_graph(directions_nk: np.ndarray) -> scipy.sparse.csr_array:
    """Symmetric, with the weight cosine³ to each of an image's nearest, and divided by the roots of the degrees."""
    count, points_nk = len(directions_nk), torch.from_numpy(directions_nk)
    cosines_nj, columns_nj = (found.numpy() for found in nearest(points_nk, [points_nk], NEIGHBOURS + 1))
    rows_nj = np.broadcast_to(np.arange(count)[:, None], columns_nj.shape)
    weights_nj = np.where(columns_nj == rows_nj, 0, cosines_nj.clip(0) ** 3)
    edges_nn = scipy.sparse.csr_array((weights_nj.ravel(), (rows_nj.ravel(), columns_nj.ravel())), (count, count))
    edges_nn = edges_nn + edges_nn.T
    scaling_nn = scipy.sparse.diags_array(np.maximum(edges_nn.sum(1), 1e-12) ** -0.5)
    return (scaling_nn @ edges_nn @ scaling_nn).tocsr().astype(np.float32)


def _one_hot(rows: np.ndarray, labels_m: np.ndarray, count: int, classes: int) -> np.ndarray:
    table_nc = np.zeros((count, classes), np.float32)
    table_nc[rows, labels_m] = 1
    return table_nc
