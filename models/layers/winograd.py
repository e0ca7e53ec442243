"""A padded 3x3 convolution by Winograd's method (Lavin and Gray, 2015).

The map is cut into tiles of up to 4x4 outputs. A tile and the kernel are each turned into values at up to 6x6 points,
where convolving is one product across channels: 36 of those instead of 144. oneDNN has no such kernel for x86. In fp32
the result differs from the plain sum by about 1e-5 of its size, and in half precision it would be useless.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # these and infinity lose the fewest digits
TILE_SIDES = (4, 3, 2)
TILES_FOR_A_THREAD = 512  # at a time: enough for efficient products, and few enough to stay in the cache
LEAST_CHANNELS, LEAST_TILES = 64, 32  # with fewer, the transforms cost more than they save


class _Axis(NamedTuple):
    """The matrices for the rows or for the columns of a map."""

    tiles: int
    of_kernel: Tensor  # (points, 3)
    of_input: Tensor  # (tiles * points, length)
    to_output: Tensor  # (a tile's side, points)
    of_gradient: Tensor  # (tiles * points, length): `to_output` transposed, for every tile


def _tile_side(length: int) -> int:
    return min(TILE_SIDES, key=lambda side: math.ceil(length / side) * (side + 2))


def _count_tiles(x_bchw: Tensor) -> int:
    """Of one image."""
    return math.prod(math.ceil(length / _tile_side(length)) for length in x_bchw.shape[2:])


def is_faster(x_bchw: Tensor, out_channels: int) -> bool:
    """On a CPU in fp32. The transforms' cost grows with the map's side, and the saving with the channels."""
    batch, in_channels, height, width = x_bchw.shape
    has_enough_channels = min(in_channels, out_channels) >= max(LEAST_CHANNELS, 2 * height, 2 * width)
    return has_enough_channels and min(height, width) > 2 and batch * _count_tiles(x_bchw) >= LEAST_TILES


@functools.lru_cache(maxsize=256)
def _axis(length: int, dtype: torch.dtype) -> _Axis:
    """Toom and Cook's product of two polynomials, transposed."""
    side = _tile_side(length)
    tiles, points = math.ceil(length / side), side + 2

    def evaluating(terms: int) -> Tensor:
        """From a polynomial's coefficients to its values. The one at infinity is the highest coefficient."""
        finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])

    of_padded = torch.zeros(tiles, points, tiles * side + 2, dtype=torch.float64)
    for tile in range(tiles):
        of_padded[tile, :, tile * side : tile * side + points] = evaluating(points).inverse().T
    of_input = of_padded.flatten(0, 1)[:, 1 : length + 1]
    of_gradient = torch.block_diag(*[evaluating(side)] * tiles)[:, :length]
    matrices = (evaluating(3), of_input, evaluating(side).T, of_gradient)
    return _Axis(tiles, *(matrix.to(dtype).contiguous() for matrix in matrices))


def _mix(matrix: Tensor, x_nkc: Tensor, out: Tensor | None = None) -> Tensor:
    """Along the middle axis. The input may have any strides, but a strided output would be ten times slower."""
    return torch.bmm(matrix.expand(len(x_nkc), -1, -1), x_nkc, out=out)


def _to_points(matrix: Tensor, tiles: int, x_nlc: Tensor) -> Tensor:
    """(points, n * tiles, c)"""
    return _mix(matrix, x_nlc).view(len(x_nlc) * tiles, -1, x_nlc.shape[2]).transpose(0, 1)


def _chunks(x_bchw: Tensor) -> tuple[Tensor, ...]:
    """Of the batch, as (images, rows, columns * channels)."""
    images = math.ceil(TILES_FOR_A_THREAD * torch.get_num_threads() / _count_tiles(x_bchw))
    return x_bchw.permute(0, 2, 3, 1).contiguous().flatten(2).split(images)


def _convolve(x_bchw: Tensor, weight_oikk: Tensor, backwards: bool) -> Tensor:
    """`backwards` mirrors the kernel and swaps its inputs and outputs, which gives the input's gradient."""
    batch, channels, height, width = x_bchw.shape
    rows, columns = _axis(height, x_bchw.dtype), _axis(width, x_bchw.dtype)
    taps_oki = weight_oikk.permute(0, 2, 3, 1).contiguous().flatten(1, 2)
    of_taps = torch.kron(rows.of_kernel, columns.of_kernel)
    kernel_pio = (
        _mix(of_taps.flip(1), taps_oki).transpose(0, 1) if backwards else _mix(of_taps, taps_oki).permute(1, 2, 0)
    )
    kernel_pqio, outputs = kernel_pio.unflatten(0, (len(rows.of_kernel), -1)), kernel_pio.shape[2]

    whole_height, whole_width = (axis.tiles * len(axis.to_output) for axis in (rows, columns))
    y_bhwc = x_bchw.new_empty(batch, whole_height, whole_width, outputs)
    chunks = _chunks(x_bchw)
    for chunk, result in zip(chunks, y_bhwc.split(len(chunks[0]))):
        # n counts the rows of tiles. Each of their points is a convolution along the columns alone.
        lines_pnx = _to_points(rows.of_input, rows.tiles, chunk)
        sums_pnx = chunk.new_empty(*lines_pnx.shape[:2], result[0, 0].numel())
        for line_nx, kernel_qio, sums_nx in zip(lines_pnx, kernel_pqio, sums_pnx):
            products_qto = _to_points(columns.of_input, columns.tiles, line_nx.view(-1, width, channels)) @ kernel_qio
            tiles_tjo = sums_nx.view(-1, len(columns.to_output), outputs)
            _mix(columns.to_output, products_qto.transpose(0, 1), out=tiles_tjo)
        _mix(rows.to_output, sums_pnx.transpose(0, 1), out=result.view(-1, len(rows.to_output), sums_pnx.shape[2]))
    return y_bhwc[:, :height, :width].permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last).detach()


def _weight_gradient(x_bchw: Tensor, grad_bohw: Tensor) -> Tensor:
    (channels, height, width), outputs = x_bchw.shape[1:], grad_bohw.shape[1]
    rows, columns = _axis(height, x_bchw.dtype), _axis(width, x_bchw.dtype)
    sums_pqoi = x_bchw.new_empty(len(rows.of_kernel), len(columns.of_kernel), outputs, channels)
    for number, (chunk, grad_chunk) in enumerate(zip(_chunks(x_bchw), _chunks(grad_bohw))):
        lines_pnx = _to_points(rows.of_input, rows.tiles, chunk)
        grads_pnx = _to_points(rows.of_gradient, rows.tiles, grad_chunk)
        for line_nx, grad_nx, sums_qoi in zip(lines_pnx, grads_pnx, sums_pqoi):
            x_qti = _to_points(columns.of_input, columns.tiles, line_nx.view(-1, width, channels))
            grad_qto = _to_points(columns.of_gradient, columns.tiles, grad_nx.view(-1, width, outputs))
            sums_qoi.baddbmm_(grad_qto.mT, x_qti, beta=min(number, 1))  # the first overwrites
    taps_oki = _mix(torch.kron(rows.of_kernel, columns.of_kernel).T, sums_pqoi.flatten(0, 1).transpose(0, 1))
    return taps_oki.view(outputs, 3, 3, channels).permute(0, 3, 1, 2)


class Winograd(torch.autograd.Function):
    """`conv2d(x, weight, padding=1)`. Like that, it keeps only its arguments for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x_bchw: Tensor, weight_oikk: Tensor) -> Tensor:
        ctx.save_for_backward(x_bchw, weight_oikk)
        return _convolve(x_bchw, weight_oikk, backwards=False)

    @staticmethod
    def backward(ctx: Any, grad_bohw: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x_bchw, weight_oikk = ctx.saved_tensors
        wants_x, wants_weight = ctx.needs_input_grad
        grad_x = _convolve(grad_bohw, weight_oikk, backwards=True) if wants_x else None
        return grad_x, _weight_gradient(x_bchw, grad_bohw) if wants_weight else None
