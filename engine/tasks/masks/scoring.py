"""The scores of predicted masks, at the masks' own size."""

import numpy as np

from diptych import dist
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.legend import VOID, Legend
from diptych.data.sources.source import Source
from diptych.engine.evaluation.intervals import jackknife_interval
from diptych.engine.evaluation.scores import Metrics, counted, with_interval
from diptych.engine.inference.tiles import ClassMap


class MaskScores:
    """For each image and class, it counts the pixels that are right, those that are true, and those predicted."""

    def __init__(self, legend: Legend, source: Source) -> None:
        self.legend = legend
        self.source = source
        self.counts: dict[int, np.ndarray] = {}  # by the image's index: (3, classes)
        self.unusable: dict[str, str] = {}  # by the image's name, why its mask could not be scored

    def add(self, class_map: ClassMap) -> np.ndarray | None:
        """The true classes, if the image has a mask that can be used."""
        if not self.source.locate_masks(class_map.index):
            return None
        try:
            true_hw = self.legend.read(self.source, class_map.index, class_map.classes_hw.shape)
        except Unreadable as error:
            self.unusable[self.source.name(class_map.index)] = str(error)
            return None
        true_n, predicted_n = true_hw[true_hw != VOID], class_map.classes_hw[true_hw != VOID]
        if len(true_n):
            pixels = (true_n[true_n == predicted_n], true_n, predicted_n)
            self.counts[class_map.index] = np.stack([np.bincount(n, minlength=len(self.legend.codes)) for n in pixels])
        return true_hw

    def finish(self, groups_n: np.ndarray) -> Metrics:
        """Over all ranks. A class that is neither there nor predicted has no IoU. Collective."""
        counts = dict(sorted(pair for part in dist.gather_object(self.counts) for pair in part.items()))
        self.unusable = dict(sorted(pair for part in dist.gather_object(self.unusable) for pair in part.items()))
        if not counts:
            return {}
        counts_nk, groups_n = np.stack([counts_3c.ravel() for counts_3c in counts.values()]), groups_n[list(counts)]
        totals_1k = counts_nk.sum(0, keepdims=True)
        true_c = np.hsplit(totals_1k, 3)[1][0]
        ious = zip(self.legend.names, _ious(totals_1k)[0].tolist())
        return {
            **with_interval("miou", jackknife_interval(_mean_iou, counts_nk, groups_n)),
            **with_interval("pixel_accuracy", jackknife_interval(_pixel_accuracy, counts_nk, groups_n)),
            **counted(groups_n),
            "constant_miou": float(100 * true_c.max() / true_c.sum() / np.count_nonzero(true_c)),
            **{f"iou_{name}": iou for name, iou in ious if not np.isnan(iou)},
        }


def _ious(counts_rk: np.ndarray) -> np.ndarray:
    right_rc, true_rc, predicted_rc = np.hsplit(counts_rk, 3)
    with np.errstate(invalid="ignore"):
        return 100 * right_rc / (true_rc + predicted_rc - right_rc)


def _mean_iou(counts_rk: np.ndarray) -> np.ndarray:
    return np.nanmean(_ious(counts_rk), axis=1)


def _pixel_accuracy(counts_rk: np.ndarray) -> np.ndarray:
    right_rc, true_rc, _ = np.hsplit(counts_rk, 3)
    return 100 * right_rc.sum(1) / true_rc.sum(1)
