"""From an image of any size to a class for each of its pixels. A large image is seen in overlapping tiles.

`engine/export/onnx_tiles.py` does the same inside an ONNX graph.
"""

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
from diptych.data.progress import with_progress
from diptych.data.sources.source import Source
from diptych.data.views.maker import stack_views
from diptych.data.views.resizing import squash
from diptych.data.views.with_masks import span
from diptych.engine.inference.predictor import Predictor
from diptych.utils.modes import evaluating

TILE_STEP = 0.75  # of a tile, at most. Only its middle is kept, since its rim sees too little


@dataclass
class ClassMap:
    index: int  # of its image
    classes_hw: np.ndarray
    tiles_left: int
    is_finite: bool = True


@dataclass(frozen=True)
class Tile:
    class_map: ClassMap
    pixels_hwc: np.ndarray  # at the input size
    shown: tuple[slice, ...]  # of the image
    kept: tuple[slice, ...]  # likewise


def predict_maps(network: nn.Module, predictor: Predictor, source: Source, window: Size) -> Iterator[list[ClassMap]]:
    """This rank's share, in rounds that all ranks go through together. Unreadable images go to `predictor.skipped`."""
    skipped: dict[str, str] = {}
    tiles = _tiles_of_source(predictor, source, window, skipped)
    with evaluating(network):
        while True:
            batch = _next_batch(tiles, predictor)
            if not any(dist.gather_object(bool(batch))):
                break
            logits_bchw = tile_logits(network, predictor, batch)
            yield [tile.class_map for tile, logits_chw in zip(batch, logits_bchw) if _paste(tile, logits_chw)]
    predictor.skipped.update(sorted(pair for part in dist.gather_object(skipped) for pair in part.items()))


def predict_map(network: nn.Module, predictor: Predictor, image_hwc: np.ndarray, window: Size) -> ClassMap:
    """For one image. Not collective."""
    for batch in batches_of_tiles(predictor, image_hwc, window):
        for tile, logits_chw in zip(batch, tile_logits(network, predictor, batch)):
            _paste(tile, logits_chw)
    return tile.class_map


def predict_heat(network: nn.Module, predictor: Predictor, image_hwc: np.ndarray, window: Size) -> Tensor:
    """(H, W), for one image, from a network that gives one value for each place. Not collective."""
    heat_hw = torch.empty(image_hwc.shape[:2], dtype=predictor.dtype)
    for batch in batches_of_tiles(predictor, image_hwc, window):
        for tile, values_1hw in zip(batch, tile_logits(network, predictor, batch)):
            heat_hw[tile.kept] = kept_part(tile, values_1hw)[0].cpu()
    return heat_hw


def batches_of_tiles(predictor: Predictor, image_hwc: np.ndarray, window: Size) -> Iterator[list[Tile]]:
    tiles = cut_into_tiles(image_hwc, window, predictor.size)
    while batch := _next_batch(tiles, predictor):
        yield batch


def kept_part(tile: Tile, outputs_chw: Tensor) -> Tensor:
    """Of a network's outputs for this tile, at the image's own scale."""
    size = [int(part.stop - part.start) for part in tile.shown]
    rows, columns = (
        slice(kept.start - part.start, kept.stop - part.start) for kept, part in zip(tile.kept, tile.shown)
    )
    return F.interpolate(outputs_chw[None], size, mode="bilinear")[0, :, rows, columns]


def cut_into_tiles(image_hwc: np.ndarray, window: Size, size: Size, index: int = 0) -> Iterator[Tile]:
    """Row by row. `window` is the part of the image that one input of this `size` shows."""
    rows, columns = map(tile_side, image_hwc.shape, window)
    class_map = ClassMap(index, np.zeros(image_hwc.shape[:2], np.uint8), len(rows) * len(columns))
    for row, column in itertools.product(rows, columns):
        shown, kept = zip(row, column)
        yield Tile(class_map, squash(image_hwc[shown], size, exact=True), shown, kept)


def tile_side(side: int, window: int) -> list[tuple[slice, slice]]:
    """Along one side: what each tile shows, and what is kept of it. The kept parts cover the side exactly."""
    length = span(side, window)
    starts = np.linspace(0, side - length, 1 + math.ceil((side - length) / (TILE_STEP * length))).round().astype(int)
    cuts = [0, *((starts[:-1] + starts[1:] + length) // 2), side]
    return [(slice(start, start + length), slice(*kept)) for start, kept in zip(starts, itertools.pairwise(cuts))]


def tile_logits(network: nn.Module, predictor: Predictor, tiles: list[Tile]) -> Tensor:
    """A rank without tiles runs a blank one, since a forward pass may be collective."""
    blank_hwc = np.zeros((*predictor.size, predictor.inputs.channels), np.uint8)
    images_bhwc = stack_views([tile.pixels_hwc for tile in tiles] or [blank_hwc], predictor.size)
    return predictor.forward(network, torch.from_numpy(images_bhwc))


def _next_batch(tiles: Iterator[Tile], predictor: Predictor) -> list[Tile]:
    return list(itertools.islice(tiles, max(1, predictor.batch_size // dist.get_world_size())))


def _tiles_of_source(predictor: Predictor, source: Source, window: Size, skipped: dict[str, str]) -> Iterator[Tile]:
    for index in with_progress(range(dist.get_rank(), len(source), dist.get_world_size()), "Finding masks"):
        try:
            image_hwc = predictor.pixel_format.convert(source.read(index))
        except Unreadable as error:
            skipped[source.name(index)] = str(error)
            continue
        yield from cut_into_tiles(image_hwc, window, predictor.size, index)


def _paste(tile: Tile, logits_chw: Tensor) -> bool:
    """Whether this completes its image."""
    tile.class_map.classes_hw[tile.kept] = kept_part(tile, logits_chw).max(0).indices.cpu().numpy()
    tile.class_map.is_finite &= bool(logits_chw.isfinite().all())
    tile.class_map.tiles_left -= 1
    return not tile.class_map.tiles_left
