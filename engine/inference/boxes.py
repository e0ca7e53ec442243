"""From an image of any size to its boxes. A large image is seen in overlapping tiles.

`engine/export/onnx_boxes.py` does the same inside an ONNX graph.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import nms

from diptych import dist
from diptych.data.decoding.formats import Unreadable
from diptych.data.progress import with_progress
from diptych.data.sources.source import Source
from diptych.data.views.with_boxes import Framing
from diptych.engine.inference.heads import Head
from diptych.engine.inference.predictor import Predictor, Results, not_finite
from diptych.utils.modes import evaluating

SAME_OBJECT = 0.55  # the IoU above which the less confident of two boxes of one class is dropped
MOST_DOUBTFUL = 2000  # candidates of a tile below the model's own threshold, which serve only AP


class Detections(NamedTuple):
    """Those of one image, the most confident first."""

    corners_n4: np.ndarray  # x1, y1, x2, y2 in the image's pixels
    labels_n: np.ndarray
    confidences_n: np.ndarray

    def above(self, confidence: float) -> "Detections":
        return Detections(*(values[self.confidences_n > np.float32(confidence)] for values in self))


@dataclass
class Sighting:
    """An image, while its tiles go through the network."""

    index: int
    shape: tuple[int, int]
    tiles: int
    candidates: list[Tensor] = field(default_factory=list)  # for each tile: rows of corners, confidence and class
    is_finite: bool = True

    def detections(self) -> Detections:
        rows_n6 = suppress(torch.cat(self.candidates)).numpy()
        return Detections(
            rows_n6[:, :4].astype(float), rows_n6[:, 5].astype(np.int64), rows_n6[:, 4].astype(np.float32)
        )


class Tile(NamedTuple):
    sighting: Sighting
    corners: tuple[int, int, int, int]
    pixels_hwc: np.ndarray


class BoxHead(Head):
    framing: Framing
    min_confidence: float

    @abstractmethod
    def network(self, encoder: nn.Module) -> nn.Module:
        """From normalised images to (B, cells, 4 + classes): a box in the input's pixels, and its confidences."""

    def infer(self, encoder: nn.Module, predictor: Predictor, image_hwc: np.ndarray) -> Results:
        tiles, network = self.cut_into_tiles(image_hwc), self.network(encoder)
        while batch := _next_batch(tiles, predictor):
            finished = self._look(network, predictor, batch, self.min_confidence)
        if not finished[0].is_finite:
            raise not_finite("this image")
        return dict(zip(("boxes", "labels", "confidences"), map(torch.from_numpy, finished[0].detections())))

    def sightings(
        self, encoder: nn.Module, predictor: Predictor, source: Source, least: float
    ) -> Iterator[list[Sighting]]:
        """This rank's share, down to the confidence `least`, in rounds that all ranks go through together.

        Unreadable images go to `predictor.skipped`.
        """
        skipped: dict[str, str] = {}
        tiles, network = self._tiles_of_source(predictor, source, skipped), self.network(encoder)
        with evaluating(network):
            while any(dist.gather_object(bool(batch := _next_batch(tiles, predictor)))):
                yield self._look(network, predictor, batch, least)
        predictor.skipped.update(sorted(pair for part in dist.gather_object(skipped) for pair in part.items()))

    def cut_into_tiles(self, image_hwc: np.ndarray, index: int = 0) -> Iterator[Tile]:
        places = self.framing.tiles(image_hwc.shape[:2])
        sighting = Sighting(index, (image_hwc.shape[0], image_hwc.shape[1]), len(places))
        return (Tile(sighting, (x1, y1, x2, y2), image_hwc[y1:y2, x1:x2]) for x1, y1, x2, y2 in places)

    def _tiles_of_source(self, predictor: Predictor, source: Source, skipped: dict[str, str]) -> Iterator[Tile]:
        for index in with_progress(range(dist.get_rank(), len(source), dist.get_world_size()), "Finding boxes"):
            try:
                yield from self.cut_into_tiles(predictor.pixel_format.convert(source.read(index)), index)
            except Unreadable as error:
                skipped[source.name(index)] = str(error)

    def _look(self, network: nn.Module, predictor: Predictor, tiles: list[Tile], least: float) -> list[Sighting]:
        """The images that these tiles complete. A rank without tiles runs a blank one, as a pass may be collective."""
        blank_hwc = np.zeros((*predictor.size, predictor.inputs.channels), np.uint8)
        [images_bhwc] = predictor.transform([tile.pixels_hwc for tile in tiles] or [blank_hwc])
        finished = []
        for tile, cells_nk in zip(tiles, predictor.forward(network, torch.from_numpy(images_bhwc)).cpu()):
            sighting = tile.sighting
            sighting.is_finite &= bool(cells_nk.isfinite().all())
            corners_n4, counts_n = self._in_the_image(cells_nk[:, :4], tile, predictor.size)
            confidences_nc = cells_nk[:, 4:] * counts_n[:, None]
            sighting.candidates.append(candidates(corners_n4, confidences_nc, least, self.min_confidence))
            finished += [sighting] * (len(sighting.candidates) == sighting.tiles)
        return finished

    def _in_the_image(self, corners_n4: Tensor, tile: Tile, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Undoes `resizing.pad`. Also tells which boxes are this tile's to give."""
        place_4, image_2, size_2 = (
            torch.tensor(values, dtype=torch.float64)
            for values in (tile.corners, tile.sighting.shape[::-1], size[::-1])
        )
        near_2, far_2 = place_4.chunk(2)
        filled_2 = ((far_2 - near_2) * (size_2 / (far_2 - near_2)).min()).round().clamp(min=1)
        margin_2 = ((size_2 - filled_2) / 2).floor()
        points_n22 = (corners_n4.view(-1, 2, 2) - margin_2) * ((far_2 - near_2) / filled_2) + near_2
        starts_n2, ends_n2 = points_n22.clamp(near_2, far_2).unbind(1)
        rim = self.framing.rim
        is_cut_n2 = ((starts_n2 < near_2 + rim) & (near_2 > 0)) | ((ends_n2 > far_2 - rim) & (far_2 < image_2))
        counts_n = ~is_cut_n2.any(1) & (ends_n2 > starts_n2).all(1)
        if tile.sighting.tiles > 1 and (far_2 - near_2 == image_2).all():  # an overview
            counts_n &= (ends_n2 - starts_n2).amax(1) > self.framing.reach
        return torch.cat([starts_n2, ends_n2], dim=1).to(corners_n4.dtype), counts_n


def candidates(corners_n4: Tensor, confidences_nc: Tensor, least: float, sure: float) -> Tensor:
    """A row of corners, confidence and class for each cell and class above `least`. All above `sure` are kept."""
    cells_m, labels_m = (confidences_nc > least).nonzero().unbind(1)
    confidences_m = confidences_nc[cells_m, labels_m]
    rows_m6 = torch.column_stack([corners_n4[cells_m], confidences_m, labels_m.to(confidences_m.dtype)])
    most = int((confidences_m > sure).sum()) + MOST_DOUBTFUL
    return rows_m6[confidences_m.argsort(descending=True, stable=True)[:most]]


def suppress(rows_n6: Tensor) -> Tensor:
    """Non-maximum suppression within each class. The most confident come first."""
    by_class = (rows_n6[rows_n6[:, 5] == label] for label in rows_n6[:, 5].unique())
    kept_m6 = torch.cat([rows_n6[:0], *(own[nms(own[:, :4], own[:, 4], SAME_OBJECT)] for own in by_class)])
    return kept_m6[kept_m6[:, 4].argsort(descending=True, stable=True)]


def _next_batch(tiles: Iterator[Tile], predictor: Predictor) -> list[Tile]:
    return list(itertools.islice(tiles, max(1, predictor.batch_size // dist.get_world_size())))
