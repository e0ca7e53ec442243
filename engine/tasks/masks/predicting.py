"""From images of any size to masks of that size, and the scores of those masks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.configs.sections import Size
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.legend import VOID, Legend
from diptych.data.sources.source import Source
from diptych.data.views.maker import stack_views
from diptych.data.views.resizing import squash
from diptych.data.views.with_masks import span
from diptych.engine.inference.predictor import Predictor
from diptych.utils import hardware
from diptych.utils.modes import evaluating

TILE_STEP = 0.75  # of a tile, at most. Only its middle is kept, since its rim sees too little


@dataclass
class Prediction:
    index: int
    classes_hw: np.ndarray
    tiles_left: int
    is_finite: bool = True


@dataclass(frozen=True)
class _Tile:
    prediction: Prediction
    pixels_hwc: np.ndarray  # at the input size
    shown: tuple[slice, ...]  # of the image
    kept: tuple[slice, ...]  # likewise


def predict_masks(network: nn.Module, predictor: Predictor, source: Source, window: Size) -> Iterator[list[Prediction]]:
    """This rank's share, in rounds that all ranks go through together. Unreadable images go to `predictor.skipped`."""
    skipped: dict[str, str] = {}
    tiles = _tiles(predictor, source, window, skipped)
    blank_hwc = np.zeros((*predictor.size, predictor.inputs.channels), np.uint8)
    with evaluating(network):
        while True:
            batch = list(itertools.islice(tiles, max(1, predictor.batch_size // dist.get_world_size())))
            if not any(dist.gather_object(bool(batch))):
                break
            images_bhwc = stack_views([tile.pixels_hwc for tile in batch] or [blank_hwc], predictor.size)
            with torch.inference_mode(), hardware.autocast(predictor.precision, predictor.device):
                logits_bchw = network(predictor.normalized(torch.from_numpy(images_bhwc))).to(predictor.dtype)
            yield [tile.prediction for tile, logits_chw in zip(batch, logits_bchw) if _paste(tile, logits_chw)]
    predictor.skipped.update(sorted(pair for part in dist.gather_object(skipped) for pair in part.items()))


def _tiles(predictor: Predictor, source: Source, window: Size, skipped: dict[str, str]) -> Iterator[_Tile]:
    for index in range(dist.get_rank(), len(source), dist.get_world_size()):
        try:
            image_hwc = predictor.pixel_format.convert(source.read(index))
        except Unreadable as error:
            skipped[source.name(index)] = str(error)
            continue
        rows, columns = map(tile_side, image_hwc.shape, window)
        prediction = Prediction(index, np.zeros(image_hwc.shape[:2], np.uint8), len(rows) * len(columns))
        for row, column in itertools.product(rows, columns):
            shown, kept = zip(row, column)
            yield _Tile(prediction, squash(image_hwc[shown], predictor.size, exact=True), shown, kept)


def tile_side(side: int, window: int) -> list[tuple[slice, slice]]:
    """Along one side: what each tile shows, and what is kept of it. The kept parts cover the side exactly."""
    length = span(side, window)
    starts = np.linspace(0, side - length, 1 + math.ceil((side - length) / (TILE_STEP * length))).round().astype(int)
    cuts = [0, *((starts[:-1] + starts[1:] + length) // 2), side]
    return [(slice(start, start + length), slice(*kept)) for start, kept in zip(starts, itertools.pairwise(cuts))]


def _paste(tile: _Tile, logits_chw: Tensor) -> bool:
    """Whether this completes its image."""
    size = [int(part.stop - part.start) for part in tile.shown]
    classes_hw = F.interpolate(logits_chw[None], size, mode="bilinear")[0].max(0).indices.cpu().numpy()
    inside = (slice(kept.start - part.start, kept.stop - part.start) for kept, part in zip(tile.kept, tile.shown))
    tile.prediction.classes_hw[tile.kept] = classes_hw[tuple(inside)]
    tile.prediction.is_finite &= bool(logits_chw.isfinite().all())
    tile.prediction.tiles_left -= 1
    return not tile.prediction.tiles_left


class MaskScores:
    """Counts the pixels of all images, by true class and predicted class."""

    def __init__(self, legend: Legend, source: Source) -> None:
        self.legend = legend
        self.source = source
        self.counts_cc = np.zeros((len(legend.codes),) * 2, np.int64)
        self.unusable: dict[str, str] = {}  # by the image's name, why its mask could not be scored

    def add(self, prediction: Prediction) -> np.ndarray | None:
        """The true classes, if the image has a mask that can be used."""
        if self.source.locate_mask(prediction.index) is None:
            return None
        try:
            true_hw = self.legend.read(self.source, prediction.index, prediction.classes_hw.shape)
        except Unreadable as error:
            self.unusable[self.source.name(prediction.index)] = str(error)
            return None
        pairs_n = (true_hw.astype(np.int32) * len(self.counts_cc) + prediction.classes_hw)[true_hw != VOID]
        self.counts_cc += np.bincount(pairs_n, minlength=self.counts_cc.size).reshape(self.counts_cc.shape)
        return true_hw

    def finish(self) -> dict[str, float]:
        """In percent, over all ranks. A class that is neither there nor predicted has no IoU. Collective."""
        counts_cc = np.sum(dist.gather_object(self.counts_cc), axis=0)
        self.unusable = dict(sorted(pair for part in dist.gather_object(self.unusable) for pair in part.items()))
        if not counts_cc.any():
            return {}
        right_c, true_c = counts_cc.diagonal(), counts_cc.sum(1)
        union_c = true_c + counts_cc.sum(0) - right_c
        by_class = zip(self.legend.names, right_c.tolist(), union_c.tolist())
        ious = {f"iou_{name}": 100 * right / union for name, right, union in by_class if union}
        return {
            "miou": sum(ious.values()) / len(ious),
            "pixel_accuracy": float(100 * right_c.sum() / true_c.sum()),
            "constant_miou": float(100 * true_c.max() / true_c.sum() / np.count_nonzero(true_c)),
            **ious,
        }
