"""Stand-ins for torch's layers: with optional weight standardization, or with less work for the same result."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.models.layers import winograd

EPS = 1e-5
# `_along_the_batch` was measured to win on a CPU in bf16, up to this width of the output and from this many images.
SHORT_ROW, LONG_BATCH = 7, 16
Windows = list[tuple[slice, ...]]


def _moments(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each output channel's mean and unbiased deviation. On a CPU, in a fraction of `torch.std_mean`'s time."""
    if not weight.is_cpu and weight[0].numel() > 1:
        std, mean = torch.std_mean(weight, tuple(range(1, weight.ndim)), keepdim=True)
        return mean, std.clamp_min(1e-12)
    rows = weight.movedim(1, -1) if not weight.is_contiguous() else weight  # channels-last flattens without a copy
    rows = rows.flatten(1)
    count, shape = rows.shape[1], (-1,) + (1,) * (weight.ndim - 1)
    mean = rows.mean(1)
    squares = torch.linalg.vector_norm(rows, dim=1).square() - count * mean.square()
    return mean.view(shape), (squares / max(count - 1, 1)).clamp_min(1e-24).sqrt().view(shape)


class _Taps(torch.autograd.Function):
    """The whole `weight`, or a stack of `windows` on it, standardized if asked.

    Left to autograd, each of these small steps would write a tensor of the weight's size. That shows on small images,
    where weights outweigh activations.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, windows: Windows, standardize: bool) -> Tensor:
        taps = torch.stack([weight[window] for window in windows]) if windows else weight
        ctx.windows, ctx.standardize = windows, standardize
        if not standardize:
            ctx.save_for_backward(weight)
            return taps
        mean, std = _moments(weight)
        scale = (std + EPS).reciprocal()
        taps = (taps - mean).mul_(scale)
        ctx.save_for_backward(weight, taps, mean, std, scale)
        return taps

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.standardize:
            weight, taps, mean, std, scale = ctx.saved_tensors
            count = weight[0].numel()
            slope = scale * (grad * taps).sum_to_size(std.shape) / (-max(count - 1, 1) * std)
            offset = (slope * mean).addcmul_(scale, grad.sum_to_size(std.shape), value=1 / count)
            total = (weight * slope).sub_(offset)
        else:
            total, scale = torch.zeros_like(ctx.saved_tensors[0]), grad.new_ones(())
        for window, part in reversed(list(zip(ctx.windows, grad))) if ctx.windows else [(..., grad)]:
            total[window].addcmul_(part, scale)
        return total, None, None


def _taps(weight: Tensor, windows: Windows, standardize: bool) -> Tensor:
    """A compiler gets the plain formula. It fuses that itself, and torch 2.11's would give `_Taps` no gradient."""
    if not torch.compiler.is_compiling():
        return _Taps.apply(weight, windows, standardize)
    taps = torch.stack([weight[window] for window in windows]) if windows else weight
    if not standardize:
        return taps
    mean, std = _moments(weight)
    return (taps - mean) / (std + EPS)


def standardized(weight: Tensor) -> Tensor:
    """`(w - mean) / (std + 1e-5)` for each output channel."""
    return _taps(weight, [], True)


class Linear(nn.Linear):
    """A linear map with standardized weights."""

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, standardized(self.weight), self.bias)


def _skips_pixels(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.padding == (0, 0)


class Conv2d(nn.Conv2d):
    """A convolution that can standardize its weights, and that skips taps which only ever meet padding."""

    standardize = False
    ready_weight: Tensor | None = None  # see standardizing.py

    @classmethod
    def adopt(cls, conv: nn.Conv2d, standardize: bool) -> "Conv2d":
        shape: Any = {name: getattr(conv, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        new = cls(conv.in_channels, conv.out_channels, **shape, bias=conv.bias is not None, device="meta")
        new.weight, new.bias, new.standardize = conv.weight, conv.bias, standardize
        return new

    @staticmethod
    def is_fragile(conv: nn.Conv2d) -> bool:
        """oneDNN's weight gradient of a strided 1x1 convolution over few channels-last inputs overruns its buffer
        (uxlfoundation/oneDNN issue 6035). Taking the pixels first gives the same result."""
        return _skips_pixels(conv) and conv.in_channels < 16

    def effective_weight(self) -> Tensor:
        if self.ready_weight is not None:
            return self.ready_weight
        return standardized(self.weight) if self.standardize else self.weight

    def _first_taps(self, axis: int, extent: int) -> list[int]:
        """For each output along `axis`, the tap on the first pixel; empty unless every output sees the whole input."""
        kernel, stride, padding = self.kernel_size[axis], self.stride[axis], int(self.padding[axis])
        if extent + padding > kernel:
            return []
        taps = [padding - i * stride for i in range((extent + 2 * padding - kernel) // stride + 1)]
        return taps if taps and taps[-1] >= 0 else []

    def forward(self, x_bchw: Tensor) -> Tensor:
        height, width = x_bchw.shape[-2:]
        if self.groups == 1 and self.dilation == (1, 1) and self.bias is None and not torch.compiler.is_exporting():
            if self._suits_winograd(x_bchw):
                return winograd.Winograd.apply(x_bchw, self.effective_weight(), self.stride[0])
            rows, columns = self._first_taps(0, height), self._first_taps(1, width)
            if rows and columns:
                return self._as_matrix(x_bchw, rows, columns)
            if self._has_short_rows(x_bchw):
                return self._along_the_batch(x_bchw)
            if _skips_pixels(self) and self._trains_on_a_cpu(x_bchw, torch.float32, torch.bfloat16):
                return self._on_picked_pixels(x_bchw)
        if self.is_fragile(self):
            rows_apart, columns_apart = self.stride
            return F.conv2d(
                x_bchw[..., ::rows_apart, ::columns_apart], self.effective_weight(), self.bias, groups=self.groups
            )
        return self._conv_forward(x_bchw, self.effective_weight(), self.bias)

    def _trains_on_a_cpu(self, x_bchw: Tensor, *dtypes: torch.dtype) -> bool:
        """Whether it does so in one of these precisions, and without a compiler."""
        if not (self.training and x_bchw.is_cpu and x_bchw.dtype in dtypes) or torch.compiler.is_compiling():
            return False
        return x_bchw.dtype != torch.float32 or not torch.is_autocast_enabled("cpu")

    def _is_padded_3x3(self) -> bool:
        return self.kernel_size == (3, 3) and self.padding == (1, 1)

    def _has_short_rows(self, x_bchw: Tensor) -> bool:
        if not (self._is_padded_3x3() and self._trains_on_a_cpu(x_bchw, torch.bfloat16)):
            return False
        return x_bchw.shape[3] <= SHORT_ROW * self.stride[1] and len(x_bchw) >= LONG_BATCH

    def _suits_winograd(self, x_bchw: Tensor) -> bool:
        if not (self._is_padded_3x3() and self._trains_on_a_cpu(x_bchw, torch.float32)):
            return False
        return self.stride[0] == self.stride[1] and winograd.is_faster(x_bchw, self.out_channels, self.stride[0])

    def _on_picked_pixels(self, x_bchw: Tensor) -> Tensor:
        """A strided 1x1 convolution as a matrix product. On small maps, oneDNN takes up to three times as long."""
        rows_apart, columns_apart = self.stride
        x_bhwc = x_bchw[..., ::rows_apart, ::columns_apart].permute(0, 2, 3, 1).contiguous()
        return F.linear(x_bhwc, self.effective_weight().flatten(1)).permute(0, 3, 1, 2)

    def _along_the_batch(self, x_bchw: Tensor) -> Tensor:
        """The batch becomes the last axis of one volume. oneDNN is fast on that long axis, and skips the taps on
        padding in the two others. On a 3x3 map, that takes under half the time."""
        x_1chwb = x_bchw.movedim(0, -1)[None].contiguous(memory_format=torch.channels_last_3d)
        weight = self.effective_weight().bfloat16()
        y_1chwb = F.conv3d(x_1chwb, weight[..., None], None, (*self.stride, 1), (1, 1, 0))
        return y_1chwb.squeeze(0).movedim(-1, 0).contiguous(memory_format=torch.channels_last)

    def _as_matrix(self, x_bchw: Tensor, rows: list[int], columns: list[int]) -> Tensor:
        """On a 1x1 or 2x2 map, a 3x3 convolution is one matrix product with a ninth or four ninths of the work."""
        batch, _, height, width = x_bchw.shape
        windows: Windows = [(slice(None), slice(i, i + height), slice(j, j + width)) for i in rows for j in columns]
        is_ready = self.ready_weight is not None
        weight = self.effective_weight() if is_ready else self.weight
        taps_pohwi = _taps(weight.permute(0, 2, 3, 1), windows, self.standardize and not is_ready)
        y = F.linear(x_bchw.permute(0, 2, 3, 1).flatten(1), taps_pohwi.flatten(2).flatten(0, 1))
        y_bchw = y.view(batch, len(rows), len(columns), self.out_channels).permute(0, 3, 1, 2)
        return y_bchw.contiguous() if y_bchw.is_mps else y_bchw


class _MaxPool(torch.autograd.Function):
    """torch keeps the input for the backward pass, only to know its shape."""

    @staticmethod
    def forward(ctx: Any, x_bchw: Tensor) -> Tensor:
        y_bchw, where_bchw = F.max_pool2d(x_bchw, 3, 2, 1, return_indices=True)
        ctx.save_for_backward(where_bchw.int())
        ctx.size = x_bchw.shape[2:]
        return y_bchw

    @staticmethod
    def backward(ctx: Any, grad_bchw: Tensor) -> Tensor:
        where_bnc, grad_bnc = (t.permute(0, 2, 3, 1).flatten(1, 2) for t in (*ctx.saved_tensors, grad_bchw))
        sums_bnc = grad_bnc.new_zeros(len(grad_bnc), ctx.size.numel(), grad_bnc.shape[2])
        for sums_nc, where_nc, grad_nc in zip(sums_bnc, where_bnc, grad_bnc):  # an image at a time stays in the cache
            sums_nc.scatter_add_(0, where_nc.long(), grad_nc)
        return sums_bnc.unflatten(1, ctx.size).permute(0, 3, 1, 2)


class StemPool(nn.MaxPool2d):
    """A ResNet stem's ReLU and max-pool. Pooling first gives the same, and lets the network's largest map be freed."""

    def __init__(self) -> None:
        super().__init__(3, 2, 1)

    def forward(self, x_bchw: Tensor) -> Tensor:
        # Scattering would be slow in half precision, and not deterministic on a GPU.
        suited = x_bchw.is_cpu and x_bchw.dtype.itemsize >= 4 and not torch.compiler.is_compiling()
        lean = suited and self.training and x_bchw.requires_grad
        return (_MaxPool.apply(x_bchw) if lean else super().forward(x_bchw)).relu_()
