"""Ridge regression on standardised features. Its weight decay and its interval come from leaving out each group."""

import math
import warnings

import numpy as np
import torch

from diptych.engine.evaluation.features import mean_and_scale
from diptych.engine.evaluation.probe import MOST_FOR_CHOOSING, Examples, LinearHead, standardised
from diptych.engine.evaluation.sampling import SPLIT_SEED, place_in_class
from diptych.engine.tasks.numbers.readout import NumberReadout
from diptych.engine.tasks.shared.values.linear import FittedHead

DECAYS = np.logspace(-3, 3, 19)
USUAL_DECAY = 1.0  # where all images are one group
MOST_OF_A_GROUP = 200  # images, for choosing; leaving a group out costs the cube of its size


def fit_number(examples: Examples, truth_n1: np.ndarray, readout: NumberReadout) -> FittedHead:
    from sklearn.linear_model import Ridge  # here, because pretraining should not wait for its import

    wanted_n = (truth_n1[:, 0] - readout.mean) / readout.deviation
    mean_d, scale_d = mean_and_scale(examples.blocks)
    scale_d *= math.sqrt(len(scale_d))
    place_n = place_in_class(examples.groups_n[examples.rows], SPLIT_SEED)
    usable = np.random.default_rng(SPLIT_SEED).permutation(np.flatnonzero(place_n < MOST_OF_A_GROUP))
    sample = examples.subset(np.sort(usable[:MOST_FOR_CHOOSING]))
    decay = USUAL_DECAY
    if len(np.unique(groups_s := sample.groups_n[sample.rows])) > 1:
        unseen_as = left_out_outputs(standardised(sample, mean_d, scale_d), wanted_n[sample.rows], groups_s, DECAYS)
        errors_as = readout.answers(unseen_as.T)["value"].T - truth_n1[sample.rows, 0]
        best = int(np.square(errors_as).mean(1).argmin())
        decay = float(f"{DECAYS[best]:.3g}")
        readout = readout.calibrated(unseen_as[best, :, None], truth_n1[sample.rows], groups_s)

    own_n = wanted_n[examples.rows]
    with warnings.catch_warnings(action="ignore"):  # of features that repeat each other
        solver = Ridge(decay, fit_intercept=False, copy_X=False)
        weight_d = solver.fit(standardised(examples, mean_d, scale_d), own_n - own_n.mean()).coef_ / scale_d
    head = LinearHead(torch.from_numpy(weight_d[None]), torch.tensor([own_n.mean() - weight_d @ mean_d]))
    return FittedHead(head, readout, decay)


def left_out_outputs(
    features_nd: np.ndarray, wanted_n: np.ndarray, groups_n: np.ndarray, decays: np.ndarray
) -> np.ndarray:
    """(decays, images): what a ridge with a bias gives each image, if it is fitted without that image's group.

    Nothing is fitted again. With H the hat matrix of the whole fit, a group's residuals e become (I - H_gg)^-1 e.
    """
    axes_nr, squares_r = _left_singular_vectors(features_nd - features_nd.mean(0, np.float64))
    axes_nr = np.column_stack([np.full(len(axes_nr), len(axes_nr) ** -0.5), axes_nr])  # the bias, which never decays
    kept_ar = np.column_stack([np.ones(len(decays)), squares_r / (squares_r + decays[:, None])])
    residuals_an = wanted_n - (kept_ar * (wanted_n @ axes_nr)) @ axes_nr.T
    left_out_an = residuals_an / (1 - kept_ar @ np.square(axes_nr).T)  # which is all for a group of one
    groups, sizes = np.unique(groups_n, return_counts=True)
    for group in groups[sizes > 1]:
        rows = np.flatnonzero(groups_n == group)
        hat_agg = (axes_nr[rows] * kept_ar[:, None]) @ axes_nr[rows].T
        left_out_an[:, rows] = np.linalg.solve(np.eye(len(rows)) - hat_agg, residuals_an[:, rows, None])[..., 0]
    return wanted_n - left_out_an


def _left_singular_vectors(features_nd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And the squares of their singular values, from the smaller of the two Gram matrices."""
    is_wide = len(features_nd) < features_nd.shape[1]
    squares_r, vectors = np.linalg.eigh(features_nd @ features_nd.T if is_wide else features_nd.T @ features_nd)
    used_r = squares_r > 1e-10 * max(squares_r[-1], 1e-10)
    squares_r, vectors = squares_r[used_r], vectors[:, used_r]
    return vectors if is_wide else features_nd @ vectors / np.sqrt(squares_r), squares_r
