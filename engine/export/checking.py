"""Before an export is kept, it must give what Diptych gives: from numbers, and from image files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych.data.outputs import write_bands
from diptych.data.views.resizing import squash
from diptych.engine.export.base import Model, Target
from diptych.engine.export.printed import python_lines, reading_lines
from diptych.engine.inference.encoder import Encoder

TOLERANCE = 1e-3  # rounding gives about 1e-6, folded GroupNorm about 1e-4, a misplaced layer about 1
# `crop` works on bytes, with OpenCV's filter, and colours become grey bytes. No export rounds in just the same way.
BYTES_TOLERANCE = 0.1
SHAPES = ((1.0, 1.0), (1.3, 2.9), (2.1, 0.7))  # of the files, in input sizes


def error_from_numbers(target: Target, model: Model, path: Path, trained: Encoder) -> float:
    """It is 0 for a graph that takes no normalised images."""
    if model.with_preprocessing:
        return 0.0
    images_bchw = torch.randn(3, model.channels, *model.size, generator=torch.Generator().manual_seed(0))
    return _largest_error(target.outputs(model, path, images_bchw), _expected(target, model, trained, images_bchw))


def error_from_files(target: Target, model: Model, path: Path, trained: Encoder) -> float:
    """Ours reads each file as `predict` does. The export gets it from the lines that are printed for its user."""
    files = _write_files(model, path.parent)
    printed: dict[str, Any] = {}
    exec(reading_lines(model) if model.with_preprocessing else python_lines(model), printed)
    if model.with_preprocessing:
        each = [target.outputs(model, path, torch.tensor(printed["read"](file)))[:2] for file in files]
        found = [torch.cat(parts) for parts in list(zip(*each))[: 2 if model.head else 1]]
    else:
        found = target.outputs(model, path, torch.tensor(np.concatenate([printed["preprocess"](f) for f in files])))
    return _largest_error(found, _expected(target, model, trained, torch.stack([*map(trained.preprocess, files)])))


def tolerance_for_files(model: Model) -> float:
    return BYTES_TOLERANCE if model.resize == "crop" or model.channels == 1 else TOLERANCE


def _expected(target: Target, model: Model, trained: Encoder, images_bchw: Tensor) -> list[Tensor]:
    result = trained(images_bchw)
    return [result, model.head(result)] if model.head is not None and target.KEEPS_HEAD else [result]


def _write_files(model: Model, folder: Path) -> list[Path]:
    """Soft blotches in several shapes. Where the model reads colour or grey, one of the files is grey."""
    rng = np.random.default_rng(0)
    files = []
    for number, shape in enumerate(SHAPES):
        height, width = (round(share * side) for share, side in zip(shape, model.size))
        is_plain = model.channels in (1, 3)
        pixels_hwc = squash(
            rng.integers(256, size=(7, 7, 3 if is_plain else model.channels), dtype=np.uint8), (height, width)
        )
        files.append(folder / f"{number}.{'png' if is_plain else 'tif'}")
        with files[-1].open("wb") as file:
            if is_plain:
                Image.fromarray(pixels_hwc if number != 1 else pixels_hwc[..., 0]).save(file, "PNG")
            else:
                write_bands(file, pixels_hwc)
    return files


def _largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    return max(_relative_error(*pair) for pair in zip(found, expected, strict=True))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return float("inf")
    return float((actual.double() - expected).norm() / expected.double().norm().clamp_min(1e-30))
