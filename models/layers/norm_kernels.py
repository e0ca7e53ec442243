"""Two ways to run torch's BatchNorm kernel on groups of rows. `norms.py` chooses between them.

Both write each group's statistics into a row of `means` and of `variances`.
"""

from typing import Any

import torch
from torch import Tensor


def _batch_norm_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor | None, centre: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the gain and the bias."""
    return torch.ops.aten.native_batch_norm_backward(
        grad_y, x, weight, None, None, centre, scale, True, eps, [True] * 3
    )


class GroupByGroupFn(torch.autograd.Function):
    """Each group writes into its part of one result. Joining them afterwards costs a copy, and fragments the heap."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, means: Tensor, variances: Tensor, eps: float
    ) -> Tensor:
        y, (centres, scales) = torch.empty_like(x), means.new_empty(2, *means.shape)
        for part, mean, var, *out in zip(x.chunk(len(means)), means, variances, y.chunk(len(means)), centres, scales):
            torch.native_batch_norm(part, weight, bias, mean, var, True, 1.0, eps, out=tuple(out))
        ctx.save_for_backward(x, weight, centres, scales)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, centres, scales = ctx.saved_tensors
        count = len(centres)
        grad_x = torch.empty_like(x)
        grad_parts, affine_parts = [], []
        groups = zip(grad_x.chunk(count), grad_y.chunk(count), x.chunk(count), centres, scales)
        for target, grad, part, centre, scale in groups:
            grad_part, *affine = _batch_norm_backward(grad, part, weight, centre, scale, ctx.eps)
            affine_parts += affine
            if x.is_cpu:  # while it is in the cache
                target.copy_(grad_part)
            else:
                grad_parts.append(grad_part)
        if grad_parts:
            torch.cat(grad_parts, out=grad_x)
        grad_affine = torch.stack(affine_parts).view(count, 2, -1).sum(0)
        return grad_x, *(grad_affine if weight is not None else (None, None)), None, None, None


def _widened(x: Tensor, groups: int) -> Tensor:
    """A copy with a row for each position in a group, and a column for each channel of each group."""
    return x.unflatten(0, (groups, -1)).movedim((0, 2), (-2, -1)).reshape(-1, groups * x.shape[1])


def _narrowed(wide: Tensor, like: Tensor, groups: int) -> Tensor:
    """The inverse of `_widened`."""
    x = torch.empty_like(like)
    arranged = x.unflatten(0, (groups, -1)).movedim((0, 2), (-2, -1))
    arranged.copy_(wide.view(arranged.shape))
    return x


class SideBySideFn(torch.autograd.Function):
    """Left to autograd, the result would be a view, and an in-place activation on that would cost three more copies."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, means: Tensor, variances: Tensor, eps: float
    ) -> Tensor:
        groups = len(means)
        if weight is not None and bias is not None:
            weight, bias = torch.cat([weight] * groups + [bias] * groups).chunk(2)
        wide = _widened(x, groups)
        y, centres, scales = torch.native_batch_norm(
            wide, weight, bias, means.view(-1), variances.view(-1), True, 1.0, eps
        )
        ctx.save_for_backward(wide, weight, centres, scales)
        ctx.groups = groups
        ctx.eps = eps
        return _narrowed(y, x, groups)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        wide, weight, centres, scales = ctx.saved_tensors
        grad_wide, *affine = _batch_norm_backward(_widened(grad_y, ctx.groups), wide, weight, centres, scales, ctx.eps)
        grad_affine = [None if weight is None else grad.view(ctx.groups, -1).sum(0) for grad in affine]
        return _narrowed(grad_wide, grad_y, ctx.groups), *grad_affine, None, None, None
