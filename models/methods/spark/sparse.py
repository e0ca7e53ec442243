"""Runs a convolutional backbone on the visible cells of each image alone.

Every image keeps the same number of cells, so they stack into one tall map of shape (B, C, cells x side, side). Norms,
activations, sums and convolutions that stay inside a cell run on that stack unchanged, and never meet a hidden
position. Only around a layer that reaches across cells is the stack laid out on its grid, with zeros in between.
"""

import copy
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from diptych.configs.errors import UserError
from diptych.models.methods.spark.tracing import Block, Unmaskable, trace_blocks

LEVELS = 4


class Cells:
    """Some cells of each image's grid, given by their numbers row by row. `patch` is a cell's side in pixels."""

    def __init__(self, numbers_bn: Tensor, grid: tuple[int, int], patch: int) -> None:
        self.grid = rows, columns = grid
        row_bn = numbers_bn // columns + rows * torch.arange(len(numbers_bn), device=numbers_bn.device)[:, None]
        # A line of a cell is one run in channels-last memory. For each side that a cell can have: which runs are ours.
        self.lines = {}
        side = patch
        while side:
            line_bns = row_bn[..., None] * side + torch.arange(side, device=numbers_bn.device)
            self.lines[side] = (line_bns * columns + numbers_bn[..., None] % columns).flatten()
            side //= 2

    def stack(self, map_bchw: Tensor) -> Tensor:
        batch, channels, _, width = map_bchw.shape
        side = width // self.grid[1]
        lines = map_bchw.permute(0, 2, 3, 1).reshape(-1, side * channels).index_select(0, self.lines[side])
        return _channels_first(lines.view(batch, -1, side, channels))

    def lay_out(self, stack_bcls: Tensor, fill: Tensor | float = 0.0) -> Tensor:
        """The inverse of `stack`. All other cells hold `fill`: a number, or one for each channel."""
        batch, channels, _, side = stack_bcls.shape
        rows, columns = self.grid
        count = batch * rows * columns * side
        if isinstance(fill, Tensor):
            lines = fill.to(stack_bcls.dtype).reshape(1, channels).repeat(count, side)
        else:
            lines = stack_bcls.new_full((count, side * channels), fill)
        lines.index_copy_(0, self.lines[side], stack_bcls.permute(0, 2, 3, 1).reshape(-1, side * channels))
        return _channels_first(lines.view(batch, rows * side, columns * side, channels))


def _channels_first(map_bhwc: Tensor) -> Tensor:
    """Channels-last in memory, except on Apple's GPU; see `hardware.memory_format`."""
    map_bchw = map_bhwc.permute(0, 3, 1, 2)
    return map_bchw.contiguous() if map_bchw.is_mps else map_bchw


class SparseEncoder(nn.Module):
    """Holds the backbone untouched, and its blocks as functions of `(backbone, stack, cells)`.

    They look each layer up by name when they run, so a layer may still be swapped for one of its kind.
    """

    def __init__(self, backbone: nn.Module, channels: int = 3, recompute: bool = False) -> None:
        super().__init__()
        self.sp_cnn, self.recompute = backbone, recompute
        trial = _trial_copy(backbone)
        try:
            with torch.no_grad():
                blocks = trace_blocks(trial, channels)
                self.patch = blocks[-1].stride
                self.levels = _levels(blocks)
                self.steps = [_as_function(trial, block, masked=True) for block in blocks]
                for block, step in zip(blocks, self.steps):
                    _check(trial, block, step, self.patch)
                _freeze_head(backbone, blocks)
        except Unmaskable as reason:
            raise UserError(
                f"SparK cannot mask this backbone: {reason}. "
                "Use a plain ResNet, ResNeXt or ConvNeXt as --model, or another --method."
            ) from None
        self.widths = [blocks[i].width for i in self.levels]

    def forward(self, images_bchw: Tensor, visible: Cells) -> list[Tensor]:
        """The stack of visible features at each level, deepest first."""
        x, kept = visible.stack(images_bchw), []
        for i, step in enumerate(self.steps):
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(step, self.sp_cnn, x, visible, use_reentrant=False)
            else:
                x = step(self.sp_cnn, x, visible)
            if i in self.levels:
                kept.append(x)
        return kept[::-1]


def _levels(blocks: list[Block]) -> list[int]:
    """The last block at each of the deepest strides, deepest first."""
    last_at = {block.stride: i for i, block in enumerate(blocks)}
    levels: list[int] = []
    stride = blocks[-1].stride
    while stride > 1 and stride in last_at and len(levels) < LEVELS:
        levels.append(last_at[stride])
        stride //= 2
    if len(levels) < 2 or levels != sorted(levels, reverse=True):
        raise Unmaskable("it has no stages that halve the resolution one after another")
    return levels


def _crosses_cells(layer: nn.Module) -> bool:
    if not isinstance(layer, (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)):
        return False
    kernel, stride, padding = (
        value if isinstance(value, (tuple, list)) else (value, value)
        for value in (layer.kernel_size, layer.stride, layer.padding)
    )
    return any(padding) or any(int(k) > int(s) for k, s in zip(kernel, stride))


def _as_function(backbone: nn.Module, block: Block, masked: bool) -> Callable[..., Tensor]:
    graph = fx.Graph()
    values = {block.source: graph.placeholder("x")}
    cells = graph.placeholder("cells")
    for node in block.nodes:
        layer = backbone.get_submodule(str(node.target)) if node.op == "call_module" else None
        if masked and layer is not None and _crosses_cells(layer):
            padding = -math.inf if isinstance(layer, nn.MaxPool2d) else 0.0  # what the layer sees beyond a border
            laid_out = graph.call_method("lay_out", (cells, values[node.all_input_nodes[0]], padding))
            values[node] = graph.call_method("stack", (cells, graph.call_module(str(node.target), (laid_out,))))
        else:
            values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(values[block.nodes[-1]])
    return type(fx.GraphModule(backbone, graph)).forward  # unbound, so that it serves a copy of the backbone too


@torch.no_grad()
def _trial_copy(backbone: nn.Module) -> nn.Module:
    trial: Any = copy.deepcopy(backbone).to("cpu", torch.float32).eval()
    for layer in trial.modules():
        if getattr(layer, "grad_checkpointing", False):
            layer.grad_checkpointing = False
    for parameter in trial.parameters():
        if parameter.flatten()[:64].abs().max() < 1e-3:  # a gain that starts at zero would hide its branch from _check
            parameter.fill_(0.5)
    return trial


def _check(trial: nn.Module, block: Block, step: Callable[..., Tensor], patch: int) -> None:
    """With a square of cells visible, a block must give what it gives densely on that square alone."""
    side = 2 * patch // block.in_stride
    crop = torch.randn(1, block.in_width, side, side, generator=torch.Generator().manual_seed(0))
    whole = Cells(torch.tensor([[0, 1, 2, 3]]), (2, 2), patch)
    inner = Cells(torch.tensor([[4, 5, 7, 8]]), (3, 3), patch)
    try:
        got = step(trial, whole.stack(crop), inner)
        wanted = whole.stack(_as_function(trial, block, masked=False)(trial, crop, None))
        same = got.shape == wanted.shape and bool((got - wanted).norm() <= 1e-4 * wanted.norm())
    except (RuntimeError, KeyError, IndexError):
        same = False
    if not same:
        raise Unmaskable(
            f"a layer up to the end of {block.name} mixes positions, and is no zero-padded convolution or pool"
        )


def _freeze_head(backbone: nn.Module, blocks: list[Block]) -> None:
    """What follows the last feature map gets no gradient, and DDP would wait for one."""
    used: set[Tensor] = set()
    for node in (node for block in blocks for node in block.nodes if node.op in ("call_module", "get_attr")):
        try:
            part = attrgetter(str(node.target))(backbone)
        except AttributeError:
            raise Unmaskable("it makes up tensors of its own as it runs") from None
        used.update(part.parameters() if isinstance(part, nn.Module) else [part])
    for parameter in backbone.parameters():
        if parameter not in used:
            parameter.requires_grad_(False)
