"""Before an export is kept, it must give what `predict` computes: from numbers, and from image files."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from diptych.data.outputs import write_bands
from diptych.data.views.resizing import squash
from diptych.engine.export.base import Exportable, Target
from diptych.engine.export.printed import python_lines, reading_lines
from diptych.engine.inference import tiles
from diptych.engine.inference.boxes import BoxHead
from diptych.engine.inference.heads import FeatureHead, HeatHead, PixelHead
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results

TOLERANCE = 1e-3  # rounding gives about 1e-6, folded GroupNorm about 1e-4, a misplaced layer about 1
# `crop` works on bytes, with OpenCV's filter, and colours become grey bytes. No export rounds in just the same way.
BYTES_TOLERANCE = 0.1
# Some models magnify rounding. So the tolerance grows by what this much noise in the pixels does to our own outputs.
NOISE, BYTES_NOISE = 1e-4, 3 / 255
MASK_TOLERANCE = 0.02  # of the pixels, which may lie where two classes are as likely
BOX_TOLERANCE = 0.2  # of the boxes; a fault in the tiles or the padding moves nearly all
SHAPES = ((1.0, 1.0), (1.3, 2.9), (2.1, 0.7))  # of the files, in input sizes or in windows


class Agreement(NamedTuple):
    error: float  # relative, of the output that differs most
    is_close: bool


def check_export(target: Target, exported: Exportable, path: Path, model: Model) -> tuple[Agreement, Agreement]:
    """On numbers, and on files. Ours reads each file as `predict` does, and the export by the lines printed for it."""
    run = target.open_written(exported, path)
    printed: dict[str, Any] = {}
    exec(reading_lines(exported) if exported.with_preprocessing else python_lines(exported), printed)
    prepare = printed["read" if exported.with_preprocessing else "preprocess"]
    rounds_to_bytes = exported.resize == "crop" or exported.channels == 1
    limits = (BYTES_TOLERANCE, BYTES_NOISE) if rounds_to_bytes else (TOLERANCE, NOISE)
    in_tiles = isinstance(model.head, PixelHead | BoxHead) and exported.with_preprocessing

    agreements = []
    for file in _write_files(exported, path.parent):
        found, image_hwc = run(torch.tensor(prepare(file))), model.read(file)
        agreements.append(_compare(found, model, _prepared(model, image_hwc, in_tiles), *limits))
        if in_tiles and isinstance(model.head, BoxHead):
            agreements.append(_compare_boxes(found, model, image_hwc))
        elif in_tiles:
            agreements.append(_compare_maps(found, model, image_hwc))
    on_files = Agreement(max(error for error, _ in agreements), all(is_close for _, is_close in agreements))
    if exported.with_preprocessing:  # such a graph takes no normalised images
        return on_files, on_files
    images_bhwc = torch.rand(3, *exported.size, exported.channels, generator=torch.Generator().manual_seed(0))
    return _compare(
        run(model.predictor.normalized(images_bhwc).contiguous()), model, images_bhwc, TOLERANCE, NOISE
    ), on_files


def _prepared(model: Model, image_hwc: np.ndarray, in_tiles: bool) -> Tensor:
    """The batch that one image becomes, in 0-1."""
    if in_tiles and isinstance(model.head, PixelHead):
        parts = [tile.pixels_hwc for tile in tiles.cut_into_tiles(image_hwc, model.head.window, model.predictor.size)]
    elif in_tiles and isinstance(model.head, BoxHead):
        parts = list(model.predictor.transform(tile.pixels_hwc for tile in model.head.cut_into_tiles(image_hwc))[0])
    else:
        parts = list(model.predictor.transform([image_hwc])[0])
    return torch.tensor(np.stack([part / np.float32(255 if part.dtype == np.uint8 else 1) for part in parts]))


def _outputs(model: Model, images_bhwc: Tensor) -> Results:
    if isinstance(model.head, BoxHead):
        return {"cells": model.predictor.forward(model.head.network(model.encoder), images_bhwc)}
    if isinstance(model.head, PixelHead):
        return {model.head.output: model.predictor.forward(model.head.network(model.encoder), images_bhwc)}
    features_bd = model.predictor.forward(model.encoder, images_bhwc)
    return {"features": features_bd} | (model.head(features_bd) if isinstance(model.head, FeatureHead) else {})


def _compare(found: Results, model: Model, images_bhwc: Tensor, tolerance: float, noise: float) -> Agreement:
    expected = _outputs(model, images_bhwc)
    noise_bhwc = noise * torch.randn(images_bhwc.shape, generator=torch.Generator().manual_seed(1))
    disturbed = [_outputs(model, images_bhwc + change) for change in (noise_bhwc, noise)]
    derived = model.head.derived_outputs if isinstance(model.head, FeatureHead) else ()
    errors = {name: _relative_error(found[name], expected[name]) for name in expected if name not in derived}
    allowed = {
        name: tolerance + sum(_relative_error(other[name], expected[name]) for other in disturbed) for name in errors
    }
    return Agreement(max(errors.values()), all(errors[name] <= allowed[name] for name in errors))


def _compare_maps(found: Results, model: Model, image_hwc: np.ndarray) -> Agreement:
    assert isinstance(model.head, PixelHead)
    ours = model.head.infer(model.encoder, model.predictor, image_hwc)
    if isinstance(model.head, HeatHead):  # each tile's scores have been compared already
        error = _relative_error(found["heat_map"], ours["heat_map"])
        return Agreement(error, error <= BYTES_TOLERANCE)
    found_hw, classes_hw = found["mask"], ours["classes"].long()
    if found_hw.shape != classes_hw.shape:
        return Agreement(float("inf"), False)
    share = float((found_hw != torch.tensor(model.head.values)[classes_hw]).float().mean())
    return Agreement(share, share <= MASK_TOLERANCE)


def _compare_boxes(found: Results, model: Model, image_hwc: np.ndarray) -> Agreement:
    """Rounding may decide for a box at the threshold, or for another cell's box around the same object."""
    assert isinstance(model.head, BoxHead)
    ours = model.head.infer(model.encoder, model.predictor, image_hwc)
    is_pair_nm = box_iou(found["boxes"].double(), ours["boxes"]) > 0.9
    is_pair_nm &= found["labels"][:, None] == ours["labels"]
    alone = int((~is_pair_nm.any(0)).sum() + (~is_pair_nm.any(1)).sum())
    return Agreement(0.0, alone <= 2 + BOX_TOLERANCE * sum(is_pair_nm.shape))


def _write_files(model: Exportable, folder: Path) -> list[Path]:
    """Soft blotches in several shapes, of which a segmenter sees some in tiles. Where the model allows, one is grey.

    A model with a range gets deep files, but for the first.
    """
    rng = np.random.default_rng(0)
    is_plain = model.channels in (1, 3)
    unit = model.head.window if isinstance(model.head, PixelHead) else model.size
    unit = model.head.framing.window if isinstance(model.head, BoxHead) else unit
    files = []
    for number, shape in enumerate(SHAPES):
        height, width = (round(share * side) for share, side in zip(shape, unit))
        blotches_hwc = rng.integers(256, size=(7, 7, 3 if is_plain else model.channels), dtype=np.uint8)
        pixels_hwc = squash(blotches_hwc, (height, width))
        if is_plain and number == 1 and len(model.pixel_range or ()) <= 2:
            pixels_hwc = pixels_hwc[..., :1]
        if model.pixel_range and number:
            pixels_hwc = _deepened(pixels_hwc, *map(np.array, model.range_ends))
        is_png = is_plain and (
            pixels_hwc.dtype == np.uint8 or (pixels_hwc.dtype == np.uint16 and pixels_hwc.shape[2] == 1)
        )
        files.append(folder / f".check-{number}.{'png' if is_png else 'tif'}")
        with files[-1].open("wb") as file:
            if is_png:
                Image.fromarray(pixels_hwc[..., 0] if pixels_hwc.shape[2] == 1 else pixels_hwc).save(file, "PNG")
            else:
                write_bands(file, pixels_hwc)
    return files


def _deepened(pixels_hwc: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Spread over the range: in 16 bits where that suits it, and otherwise in floats."""
    suits_16_bits = low.min() >= 0 and high.max() < 2**16 and (high - low).min() >= 255
    return (low + pixels_hwc / 255 * (high - low)).astype(np.uint16 if suits_16_bits else np.float32)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return float("inf")
    return float((actual.double() - expected).norm() / expected.double().norm().clamp_min(1e-30))
