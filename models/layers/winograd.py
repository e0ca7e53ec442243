"""A padded 3x3 convolution by Winograd's method (Lavin and Gray, 2015), for training in fp32 on a CPU.

The map is cut into tiles of up to 4x4 outputs. A tile and the kernel are each turned into values at some points, where
convolving is one product across channels: 36 of those instead of 144, or 81 with a stride of 2. oneDNN has no such
kernel for x86. The result differs from the plain sum by about 1e-6 of its size. In half precision it would be useless.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.models.layers.winograd_tiles import cheapest_axis

TILES_FOR_A_THREAD = 256  # at a time: enough for efficient products, and few enough to stay in the cache
# For each stride, the fewest channels, and tiles in a batch, at which the transforms cost less than they save.
LEAST = {1: (64, 32), 2: (128, 128)}
MOST_TILES = 4096  # of one image. The transforms' matrices take 12 kB for each


class _SparseMatrix:
    """`embedding_bag` adds up weighted rows. That is this product, and several times as fast as `torch.sparse`'s."""

    def __init__(self, matrix: scipy.sparse.csr_array, dtype: torch.dtype) -> None:
        self.columns, self.starts = torch.tensor(matrix.indices).int(), torch.tensor(matrix.indptr[:-1]).int()
        self.values = torch.tensor(matrix.data, dtype=dtype)

    def __matmul__(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, rows, self.starts, mode="sum", per_sample_weights=self.values)


class _Transform:
    """Between some maps and the values of all their tiles at each point, given the matrices of the two axes."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, maps: int, dtype: torch.dtype, odd: bool) -> None:
        """`odd` adds a tile of zeros to an even count. `to_maps` reads all points at once, and takes nearly twice as
        long where they lie a power of two apart, since they then share a few lines of the cache."""
        self.points, self.size = rows.shape[1] * columns.shape[1], (rows.shape[2], columns.shape[2])
        of_rows, of_columns = (scipy.sparse.csr_array(axis.reshape(-1, axis.shape[2])) for axis in (rows, columns))
        order = np.arange(of_rows.shape[0] * of_columns.shape[0]).reshape(*rows.shape[:2], *columns.shape[:2])
        of_map = scipy.sparse.kron(of_rows, of_columns, "csr")[order.transpose(0, 2, 1, 3).ravel()]
        by_tile = scipy.sparse.kron(scipy.sparse.eye_array(maps), of_map, "csr")
        tiles = maps * len(rows) * len(columns)
        if odd and tiles % 2 == 0:
            tiles += 1
            by_tile.resize(tiles * self.points, by_tile.shape[1])
        by_point = by_tile[np.arange(tiles * self.points).reshape(tiles, self.points).T.ravel()]
        self.matrix, self.transposed = _SparseMatrix(by_tile, dtype), _SparseMatrix(by_point.T.tocsr(), dtype)

    def to_points(self, x_bchw: Tensor) -> Tensor:
        """(points, tiles, channels)"""
        pixels_nc = x_bchw.detach().permute(0, 2, 3, 1).contiguous().flatten(0, 2)
        return (self.matrix @ pixels_nc).unflatten(0, (-1, self.points)).transpose(0, 1)

    def to_maps(self, values_ptc: Tensor) -> Tensor:
        """The transpose of `to_points`."""
        pixels_nc = self.transposed @ values_ptc.flatten(0, 1)
        return pixels_nc.unflatten(0, (-1, *self.size)).permute(0, 3, 1, 2)


class _Shape(NamedTuple):
    """Of one image's convolution."""

    size: tuple[int, ...]
    stride: int
    dtype: torch.dtype


@functools.lru_cache(maxsize=256)
def _count_tiles(shape: _Shape) -> int:
    return math.prod(len(cheapest_axis(length, shape.stride).of_input) for length in shape.size)


@functools.lru_cache(maxsize=256)
def _transform(shape: _Shape, matrix: str, maps: int) -> _Transform:
    rows, columns = (getattr(cheapest_axis(length, shape.stride), matrix) for length in shape.size)
    return _Transform(rows, columns, maps, shape.dtype, odd=matrix != "of_kernel")


def _chunks(x_bchw: Tensor, shape: _Shape) -> tuple[Tensor, ...]:
    return x_bchw.split(math.ceil(TILES_FOR_A_THREAD * torch.get_num_threads() / _count_tiles(shape)))


def _join(chunks: list[Tensor]) -> Tensor:
    """Detached, since autograd forbids changing a Function's result in place, as a ReLU does, if that is a view."""
    return torch.cat(chunks) if len(chunks) > 1 else chunks[0].detach()


def is_faster(x_bchw: Tensor, out_channels: int, stride: int) -> bool:
    batch, in_channels, *size = x_bchw.shape
    if stride not in LEAST or min(size) <= stride:
        return False
    least_channels, least_tiles = LEAST[stride]
    if min(in_channels, out_channels) < least_channels:
        return False
    tiles = _count_tiles(_Shape(tuple(size), stride, x_bchw.dtype))
    return tiles <= MOST_TILES and batch * tiles >= least_tiles


class Winograd(torch.autograd.Function):
    """`conv2d(x, weight, stride=stride, padding=1)`. Like that, it keeps only its arguments for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x_bchw: Tensor, weight_oikk: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x_bchw, weight_oikk)
        ctx.shape = shape = _Shape(x_bchw.shape[2:], stride, x_bchw.dtype)
        kernel_poi = _transform(shape, "of_kernel", len(weight_oikk)).to_points(weight_oikk)
        results = []
        for chunk in _chunks(x_bchw, shape):
            x_pti = _transform(shape, "of_input", len(chunk)).to_points(chunk)
            results.append(_transform(shape, "of_output", len(chunk)).to_maps(x_pti @ kernel_poi.mT))
        return _join(results)

    @staticmethod
    def backward(ctx: Any, grad_bohw: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x_bchw, weight_oikk), shape = ctx.saved_tensors, ctx.shape
        wants_x, wants_weight, _ = ctx.needs_input_grad
        of_kernel = _transform(shape, "of_kernel", len(weight_oikk))
        kernel_poi = of_kernel.to_points(weight_oikk)
        grad_kernel_poi, grads_x = kernel_poi.new_empty(kernel_poi.shape), []
        for number, (chunk, grad_chunk) in enumerate(zip(_chunks(x_bchw, shape), _chunks(grad_bohw, shape))):
            of_input = _transform(shape, "of_input", len(chunk))
            grad_pto = _transform(shape, "of_output", len(chunk)).to_points(grad_chunk)
            if wants_x:
                grads_x.append(of_input.to_maps(grad_pto @ kernel_poi))
            if wants_weight:  # the first chunk overwrites
                grad_kernel_poi.baddbmm_(grad_pto.mT, of_input.to_points(chunk), beta=min(number, 1))
        return _join(grads_x) if wants_x else None, of_kernel.to_maps(grad_kernel_poi) if wants_weight else None, None
