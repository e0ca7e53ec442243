"""How well scores tell defective images from good ones, and how well heat maps show the defects. All in percent."""

import numpy as np

from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.legend import VOID, Legend
from diptych.data.sources.source import Source
from diptych.engine.evaluation.intervals import jackknife_interval, share_interval, wilson_interval
from diptych.engine.evaluation.scores import Metrics, counted, with_interval

CHANCE = 50.0  # the AUROC of any guess
HEAT_BINS, HEAT_OCTAVES = 1024, 5  # a heat map's pixels are counted between 2**-5 and 2**5 times the threshold


def image_scores(
    scores_n: np.ndarray, is_defective_n: np.ndarray, groups_n: np.ndarray, counts_false_alarms: bool = True
) -> Metrics:
    """A score above 1 is an alarm. Good images that the threshold was fitted on say nothing of its false alarms."""
    found = counted(groups_n) | {"defective_images": int(is_defective_n.sum())}
    for name, rows_n in (("caught", is_defective_n), ("false_alarms", ~is_defective_n & counts_false_alarms)):
        if rows_n.any():
            found |= with_interval(name, share_interval((scores_n[rows_n] > 1).astype(float), groups_n[rows_n]))
    if is_defective_n.any() and not is_defective_n.all():
        found |= with_interval("auroc", auroc_interval(scores_n, is_defective_n, groups_n))
        found["constant_auroc"] = CHANCE
    return found


def auroc_interval(
    scores_n: np.ndarray, is_defective_n: np.ndarray, groups_n: np.ndarray
) -> tuple[float, float, float]:
    """The chance that a defective image scores above a good one. Its variance is DeLong's, summed over groups."""
    defective_d, good_g = scores_n[is_defective_n], scores_n[~is_defective_n]
    wins_d, wins_g = _share_below(good_g, defective_d), 1 - _share_below(defective_d, good_g)
    auroc = float(wins_d.mean())
    deviations_n = np.empty(len(scores_n))
    deviations_n[is_defective_n] = (wins_d - auroc) / len(wins_d)
    deviations_n[~is_defective_n] = (wins_g - auroc) / len(wins_g)
    variance = np.square(np.bincount(np.unique(groups_n, return_inverse=True)[1], deviations_n)).sum()
    fewest = min(len(np.unique(groups_n[rows_n])) for rows_n in (is_defective_n, ~is_defective_n))
    # As for a share, one more group that is all wrong is assumed, so that a perfect score keeps an honest interval.
    count = (auroc * (1 - auroc) + 1 / fewest) / (variance + 1 / fewest**2)
    return wilson_interval(auroc, float(count), fewest)


def _share_below(others_m: np.ndarray, scores_n: np.ndarray) -> np.ndarray:
    """For each score. A tie counts as half."""
    ordered_m = np.sort(others_m)
    return (ordered_m.searchsorted(scores_n, "left") + ordered_m.searchsorted(scores_n, "right")) / (2 * len(ordered_m))


def count_heat(heat_hw: np.ndarray, classes_hw: np.ndarray) -> np.ndarray:
    """(2 x HEAT_BINS): how hot the good pixels are, which have the class 0, and then the defects'."""
    octaves_hw = np.log2(np.maximum(heat_hw, np.float32(1e-9)))
    bins_hw = ((octaves_hw / HEAT_OCTAVES + 1) * (HEAT_BINS / 2)).clip(0, HEAT_BINS - 1).astype(np.int16)
    bins_hw[classes_hw > 0] += HEAT_BINS
    return np.bincount(bins_hw[classes_hw != VOID], minlength=2 * HEAT_BINS)


def true_classes(
    source: Source, index: int, shape: tuple[int, ...], is_defective: bool, legend: Legend
) -> np.ndarray | None:
    """A good image needs no mask. None for a defective one that has none that can be used."""
    if not is_defective:
        return np.zeros(shape, np.uint8)
    try:
        return legend.read(source, index, shape) if source.locate_masks(index) else None
    except Unreadable:
        return None


def pixel_scores(counts_nk: np.ndarray, groups_n: np.ndarray) -> Metrics:
    """From `count_heat` of each image."""
    if not all(half.any() for half in np.hsplit(counts_nk, 2)):
        return {}
    auroc, low, high = jackknife_interval(_pixel_auroc, counts_nk, groups_n)
    return with_interval("pixel_auroc", (auroc, low, high)) | {"constant_pixel_auroc": CHANCE}


def _pixel_auroc(counts_rk: np.ndarray) -> np.ndarray:
    """Where the only group with a defect is left out, nothing is known, and that is chance."""
    good_rb, defect_rb = np.hsplit(counts_rk, 2)
    wins_r = (defect_rb * (good_rb.cumsum(1) - good_rb / 2)).sum(1)
    pairs_r = good_rb.sum(1) * defect_rb.sum(1)
    return np.where(pairs_r > 0, 100 * wins_r / np.maximum(pairs_r, 1), CHANCE)
