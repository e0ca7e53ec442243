"""The random parameters of views, drawn for a whole batch at once. The loader and the device apply the same ones."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

LUMA = (0.299, 0.587, 0.114)
ATTEMPTS = 10  # at a crop that fits, as in torchvision
DRAWS = 2 * ATTEMPTS + 15
# The columns of a view's parameters. From MATRIX on, a 3x4 colour matrix whose last column waits for the image's mean.
COLOURED, GAIN, PULL, SIGMA, SOLARIZE, FLIP_X, FLIP_Y, TRANSPOSE, MATRIX = range(9)

_PHOTOS = {
    "crop": (0.2, 1.0), "flip_p": 0.5, "rotate_p": 0.0, "jitter_p": 0.8, "brightness": 0.4, "contrast": 0.4,
    "saturation": 0.4, "hue": 0.1, "grey_p": 0.2, "blur_p": 0.5, "solarize_p": 0.0,
}  # fmt: skip
_COLOURLESS = {"saturation": 0.0, "hue": 0.0, "grey_p": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "photos": _PHOTOS,
    "overhead": _PHOTOS | _COLOURLESS | {"rotate_p": 1.0, "saturation": 0.2},
    "microscopy": _PHOTOS | _COLOURLESS | {"rotate_p": 1.0, "crop": (0.3, 1.0)},
    "grey": _PHOTOS | _COLOURLESS | {"crop": (0.5, 1.0)},
    "crop": _PHOTOS | _COLOURLESS | {"crop": (0.67, 1.0), "jitter_p": 0.0, "blur_p": 0.0},
}


@dataclass(frozen=True)
class Strengths:
    flip_p: float
    rotate_p: float
    jitter_p: float
    brightness: float
    contrast: float
    saturation: float
    hue: float
    grey_p: float
    blur_p: float
    solarize_p: float


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniforms(seed: int, epoch: int, indices: np.ndarray, views: int) -> np.ndarray:
    """(images, views, DRAWS) numbers in [0, 1), by hashing: a generator for each image costs more than its views."""
    key = _mix(_mix(_mix(np.array([seed], np.uint64)) ^ np.uint64(epoch)) ^ indices.astype(np.uint64))
    bits = _mix(key[:, None] ^ _mix(np.arange(views * DRAWS, dtype=np.uint64)))
    return (bits >> np.uint64(11)).reshape(len(indices), views, DRAWS) / 2.0**53


def crop_candidates(uniform_bn: np.ndarray, area: tuple[float, float], size: tuple[int, int]) -> list[list[float]]:
    """For each image: where the crop lies, then each attempt's height and width over the root of the image's area."""
    share = area[0] + (area[1] - area[0]) * uniform_bn[:, :ATTEMPTS]
    aspect = (4 / 3) ** (2 * uniform_bn[:, ATTEMPTS : 2 * ATTEMPTS] - 1) * size[1] / size[0]
    sides = np.stack([np.sqrt(share / aspect), np.sqrt(share * aspect)], 2).reshape(len(share), 2 * ATTEMPTS)
    return np.hstack([uniform_bn[:, 2 * ATTEMPTS : 2 * ATTEMPTS + 2], sides]).tolist()


def crop_box(candidates: list[float], height: int, width: int, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Top, left, height and width of the first attempt that fits, or else of the largest central crop."""
    root = math.sqrt(height * width)
    for i in range(2, len(candidates), 2):
        h, w = round(candidates[i] * root), round(candidates[i + 1] * root)
        if 0 < h <= height and 0 < w <= width:
            return int(candidates[0] * (height - h + 1)), int(candidates[1] * (width - w + 1)), h, w
    aspect = size[1] / size[0]
    h, w = min(height, max(1, round(width * 4 / 3 / aspect))), min(width, max(1, round(height * 4 / 3 * aspect)))
    return (height - h) // 2, (width - w) // 2, h, w


def squashed_box(candidates: list[float], shape: tuple[int, ...], size: tuple[int, int]) -> tuple[slice, slice]:
    """The rows and columns of a crop that was drawn as if the image had the proportions of `size`."""
    grid = (1000 * size[0], 1000 * size[1])  # fine enough that its rounding does not show
    top, left, height, width = crop_box(candidates, *grid, size)
    rows, columns = (
        slice(start * side // steps, math.ceil((start + length) * side / steps))
        for start, length, side, steps in zip((top, left), (height, width), shape, grid)
    )
    return rows, columns


def blur_radius(size: tuple[int, ...]) -> int:
    """The kernel spans about a tenth of the view, and never more than three of the largest sigma each way."""
    return min(6, max(1, min(size) // 20))


def draw(uniform_bvn: np.ndarray, strengths: Strengths, sizes: list[tuple[int, int]]) -> np.ndarray:
    """(images, views, parameters). Colour jitter and grey come to one matrix, and so to one pass over the pixels."""
    s, draws = strengths, iter(np.moveaxis(uniform_bvn[..., 2 * ATTEMPTS + 2 :], 2, 0))
    jitter, grey = next(draws) < s.jitter_p, next(draws) < s.grey_p
    brightness, contrast, saturation, hue = (
        jitter * strength * (2 * next(draws) - 1) for strength in (s.brightness, s.contrast, s.saturation, s.hue)
    )
    gain, pull = (1 + brightness) * (1 + contrast), -(1 + brightness) * contrast
    # Hue turns colours about the grey axis; saturation moves them towards their luma.
    cos, sin = (f(2 * np.pi * hue)[..., None, None] for f in (np.cos, np.sin))
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    turn = cos * np.eye(3) + (1 - cos) / 3 + sin * cross
    kept = np.where(grey, 0, 1 + saturation)[..., None, None]
    matrix = np.zeros((*gain.shape, 3, 4))
    matrix[..., :3] = gain[..., None, None] * (kept * np.eye(3) + (1 - kept) * np.array(LUMA)) @ turn

    sigma = (next(draws) < s.blur_p) * (0.1 + 1.9 * next(draws))
    solarize, flip = next(draws) < s.solarize_p, next(draws) < s.flip_p
    quarters = (next(draws) < s.rotate_p) * (4 * next(draws)).astype(int)
    quarters = np.where([height == width for height, width in sizes], quarters, quarters & 2)
    flip_x, flip_y = flip ^ ((quarters == 1) | (quarters == 2)), quarters >= 2
    switches = np.stack([jitter | grey, gain, pull, sigma, solarize, flip_x, flip_y, quarters % 2], 2)
    return np.concatenate([switches, matrix.reshape(*gain.shape, 12)], 2).astype(np.float32)
