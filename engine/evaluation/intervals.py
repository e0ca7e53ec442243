"""95% intervals. Images of one patient or part tend to be right or wrong together, so each is taken over groups.

`groups_n` has each image's group. Everything is in percent, or in points.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

# The folds of a cross-validation share their training images, so its score varies more than that of as many
# independent images would (Bates, Hastie and Tibshirani, 2023).
CROSS_VALIDATED_VARIANCE = 1.5
RESAMPLES = 200


def student(degrees: int, comparisons: int = 1) -> float:
    """The standard errors in half of an interval. Several comparisons share the 5% (Bonferroni)."""
    return float(stdtrit(max(degrees, 1), 1 - 0.025 / comparisons))


def share_interval(
    right_n: np.ndarray, groups_n: np.ndarray, weights_n: np.ndarray | None = None, variance_factor: float = 1.0
) -> tuple[float, float, float]:
    """The weighted mean of values within 0-1, and the ends of Wilson's interval, which stays honest at 0 and 100%.

    Its count is that of as many independent images as would vary as the groups do (Korn and Graubard, 1998).
    """
    weights_n = np.ones(len(right_n)) if weights_n is None else weights_n
    share = float(np.average(right_n, weights=weights_n))
    weights_n = weights_n / weights_n.sum()
    deviations_g, weights_g = _sum_by_group(groups_n, weights_n * (right_n - share), weights_n)
    fewest, most = 1 / np.square(weights_g).sum(), 1 / np.square(weights_n).sum()
    # One more group that is all wrong is assumed, since a score near 100% says little about how errors cluster.
    count = (share * (1 - share) + 1 / fewest) / (np.square(deviations_g).sum() + 1 / fewest**2)
    count = float(np.clip(count, fewest, most)) / variance_factor
    return wilson_interval(share, count, len(weights_g))


def wilson_interval(share: float, count: float, groups: int) -> tuple[float, float, float]:
    """For a share that varies as that of `count` independent images would."""
    padding = student(groups - 1) ** 2 / count
    centre = (share + padding / 2) / (1 + padding)
    half = math.sqrt(padding * share * (1 - share) + padding**2 / 4) / (1 + padding)
    return 100 * share, 100 * min(max(centre - half, 0.0), share), 100 * max(min(centre + half, 1.0), share)


def jackknife_interval(
    score_of: Callable[[np.ndarray], np.ndarray], counts_nk: np.ndarray, groups_n: np.ndarray
) -> tuple[float, float, float]:
    """For a score of counts that are summed over the images, such as mIoU. Each group is left out in turn.

    `score_of` maps rows of summed counts to a score for each row.
    """
    counts_gk = np.stack(_sum_by_group(groups_n, *counts_nk.T), axis=1)
    totals_1k = counts_gk.sum(0, keepdims=True)
    score, degrees = float(score_of(totals_1k)[0]), len(counts_gk) - 1
    if not degrees:
        return score, 0.0, 100.0
    margin = student(degrees) * math.sqrt(degrees * score_of(totals_1k - counts_gk).var())
    return score, max(score - margin, 0.0), min(score + margin, 100.0)


def resampled_margin(
    score_of: Callable[[np.ndarray], float], groups_n: np.ndarray, variance_factor: float = 1.0
) -> tuple[float, float]:
    """Any score in its own unit, and the half-width of its interval, from a bootstrap over the groups.

    `score_of` takes how often each image counts, and may give NaN. One group alone leaves the margin infinite.
    """
    score = score_of(np.ones(len(groups_n)))
    numbers_n = np.unique(groups_n, return_inverse=True)[1]
    groups, rng = int(numbers_n.max()) + 1, np.random.default_rng(0)
    draws = (np.bincount(rng.integers(groups, size=groups), minlength=groups) for _ in range(RESAMPLES))
    scores_r = np.array([score_of(counts_g[numbers_n].astype(np.float64)) for counts_g in draws])
    if groups < 2 or np.isfinite(scores_r).sum() < 2:
        return score, math.inf
    variance = np.nanvar(scores_r, ddof=1) * groups / (groups - 1)
    return score, student(groups - 1) * math.sqrt(variance * variance_factor)


def paired_difference(
    right_a: np.ndarray,
    right_b: np.ndarray,
    groups_n: np.ndarray,
    drawn_share: float | None = None,
    comparisons: int = 1,
) -> tuple[float, float]:
    """The accuracy of a minus that of b on the same images, and the half-width of its interval.

    Both are 0 and 1 for each image, or (draws, images) with NaN for an image that a draw of labels was not scored on.
    Draws from one pool of labelled images share that pool's luck, which more draws do not average out (Nadeau and
    Bengio, 2003). `drawn_share` is the part of the pool that one draw takes. It defaults to the share of NaN, which is
    right when the pool is also what is scored.
    """
    differences_rn = np.atleast_2d(np.asarray(right_a, np.float64) - np.asarray(right_b, np.float64))
    scored_n = ~np.isnan(differences_rn).all(0)
    if not scored_n.any():
        return 0.0, 100.0
    differences_rn = differences_rn[~np.isnan(differences_rn).all(1)][:, scored_n]
    draws, images = differences_rn.shape
    mean = float(np.nanmean(differences_rn))
    by_image_n = np.nanmean(differences_rn, axis=0)
    deviations_g, sizes_g = _sum_by_group(groups_n[scored_n], by_image_n - mean, np.ones(images))
    groups = len(sizes_g)
    # Half a group more won and half a group lost, or a handful that agree would look like certainty.
    squares = np.square(deviations_g).sum() + np.square(sizes_g).mean()
    squared_margin = student(groups - 1, comparisons) ** 2 * squares / images**2 * groups / max(groups - 1, 1)
    if draws > 1:
        share = float(np.isnan(differences_rn).mean()) if drawn_share is None else drawn_share
        by_draw_r = np.nanmean(differences_rn - by_image_n, axis=1)
        overlap = share / max(1 - share, 1 / draws)
        squared_margin += student(draws - 1, comparisons) ** 2 * by_draw_r.var(ddof=1) * (1 / draws + overlap)
    return 100 * mean, min(100 * math.sqrt(squared_margin), 100.0)


def _sum_by_group(groups_n: np.ndarray, *columns_n: np.ndarray) -> list[np.ndarray]:
    numbers_n = np.unique(groups_n, return_inverse=True)[1]
    return [np.bincount(numbers_n, column_n) for column_n in columns_n]
