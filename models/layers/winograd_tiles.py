"""The algebra of `winograd.py`, along one axis of a map.

Convolving is multiplying polynomials. Toom and Cook evaluate both at a few points, multiply the values, and
interpolate. For four outputs of three taps, that takes 6 multiplications instead of 12.
"""

import math
from typing import NamedTuple

import numpy as np

# Pairs of opposite points keep the matrices sparse. In fp32, these give half the error of the usual 1 and 2.
POINTS = (0.0, 0.75, -0.75, 1.5, -1.5)
TILE_SIDES = (4, 3, 2)  # in outputs
TAPS = 3

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray]  # of taps, of pixels and of outputs, each with a row for a point


class Axis(NamedTuple):
    """Three matrices, each of (tiles, points, length). The kernel counts as one tile.

    At every point of every tile, the kernel's value is multiplied by the input's. `of_output` tells how much of that
    product each output gets.
    """

    of_kernel: np.ndarray
    of_input: np.ndarray
    of_output: np.ndarray


def cheapest_axis(length: int, stride: int) -> Axis:
    if (length, stride) == (2, 1):
        return _two_pixels()
    axes = [_in_tiles(side, length, stride) for side in TILE_SIDES]
    return min(axes, key=lambda axis: math.prod(axis.of_input.shape[:2]))


def _two_pixels() -> Axis:
    """They are fewer than the taps, so the two swap roles and the pixels slide over the kernel: 3 multiplications."""
    of_pixels, of_taps, of_outputs = _toom_cook(outputs=2, taps=2)
    return Axis(of_taps[None], of_pixels[None], of_outputs[None, :, ::-1])


def _in_tiles(side: int, length: int, stride: int) -> Axis:
    of_taps, of_pixels, of_outputs = _toom_cook(side, TAPS) if stride == 1 else _every_other(side)
    outputs = math.ceil(length / stride)
    tiles = math.ceil(outputs / side)

    def for_each_tile(matrix: np.ndarray, step: int) -> np.ndarray:
        return np.stack([np.pad(matrix, [(0, 0), (tile * step, (tiles - tile) * step)]) for tile in range(tiles)])

    of_padded_input = for_each_tile(of_pixels, side * stride)
    return Axis(of_taps[None], of_padded_input[..., 1 : length + 1], for_each_tile(of_outputs, side)[..., :outputs])


def _every_other(outputs: int) -> Matrices:
    """A stride of 2. The outer taps slide over the even pixels, and the middle tap just scales the odd ones."""
    taps, pixels = np.eye(TAPS), np.eye(2 * outputs + 1)
    of_outer_taps, of_even_pixels, of_outputs = _toom_cook(outputs, taps=2)
    return (
        np.vstack([of_outer_taps @ taps[::2], *[taps[1]] * outputs]),
        np.vstack([of_even_pixels @ pixels[::2], pixels[1::2]]),
        np.vstack([of_outputs, np.eye(outputs)]),
    )


def _toom_cook(outputs: int, taps: int) -> Matrices:
    points = outputs + taps - 1

    def evaluating(terms: int) -> np.ndarray:
        """From a polynomial's coefficients to its values. The last one, at infinity, is the highest coefficient."""
        return np.vstack([np.vander(POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    of_pixels = np.linalg.inv(evaluating(points)).T
    of_pixels[np.abs(of_pixels) < 1e-12] = 0  # what rounding left of them would be multiplied too
    return evaluating(taps), of_pixels, evaluating(outputs)
