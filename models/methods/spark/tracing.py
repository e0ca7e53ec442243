"""Reads a backbone as a chain of blocks, and refuses one that is more than a pyramid of feature maps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

HEIGHT, WIDTH = 128, 192  # of the trial image: unequal, and more than one cell at any usual stride
STRIDES = {(HEIGHT >> n, WIDTH >> n): 1 << n for n in range(7)}


class Unmaskable(Exception):
    """Why a backbone cannot be masked, as a clause."""


@dataclass(frozen=True)
class Block:
    """A run of operations with one feature map going in and one coming out."""

    name: str
    source: fx.Node
    nodes: list[fx.Node]
    in_width: int
    in_stride: int
    width: int
    stride: int


class _Tracer(fx.Tracer):
    """Never looks inside a layer, so a subclass keeps its own forward. Notes where each container ends."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: dict[fx.Node, str] = {}

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, (_BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.Conv2d)) or not any(
            True for _ in module.children()
        )

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = super().call_module(module, forward, args, kwargs)
        if isinstance(result, fx.Proxy) and not self.is_leaf_module(module, ""):
            self.ends.setdefault(result.node, self.path_of_module(module))
        return result


class _Shapes(fx.Interpreter):
    """Records the shape of every tensor that is computed from the image."""

    def __init__(self, backbone: nn.Module, graph: fx.Graph) -> None:
        super().__init__(backbone, graph=graph)
        self.shapes: dict[fx.Node, torch.Size] = {}
        self.from_image: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder" or not self.from_image.isdisjoint(node.all_input_nodes):
            self.from_image.add(node)
            if isinstance(value, Tensor):
                self.shapes[node] = value.shape
        return value


def _stride(shape: torch.Size) -> int | None:
    return STRIDES.get((shape[2], shape[3])) if len(shape) == 4 else None


def _is_map(shape: torch.Size) -> bool:
    return len(shape) == 4 and (shape[2:] in STRIDES or shape[1:3] in STRIDES)  # channels first or last


def _place(node: fx.Node) -> str:
    return next(reversed(node.meta.get("nn_module_stack", {})), node.name).partition("@")[0]


def trace_blocks(backbone: nn.Module, channels: int) -> list[Block]:
    """The blocks from the image to the last feature map, without the head. `backbone` is a copy in evaluation mode."""
    for name, layer in backbone.named_modules():
        if "Attention" in type(layer).__name__:
            raise Unmaskable(f"{name} is attention, which mixes all positions")
    tracer = _Tracer()
    try:
        recorder = _Shapes(backbone, tracer.trace(backbone))
        recorder.run(torch.zeros(1, channels, HEIGHT, WIDTH))
    except Exception as error:  # someone else's forward, given symbols for tensors, may raise anything
        raise Unmaskable(
            f"its layers cannot be followed one by one ({str(error).strip().partition(chr(10))[0]})"
        ) from error

    shapes, nodes = recorder.shapes, list(recorder.graph.nodes)
    last = [node for node, shape in shapes.items() if _stride(shape)][-1]
    trunk = nodes[: nodes.index(last) + 1]
    for node, shape in shapes.items():
        if _is_map(shape):
            continue
        if sum(extent > 1 for extent in shape) > 1:
            raise Unmaskable(f"{_place(node)} takes positions off their grid, as attention or uneven padding does")
        if node in trunk:
            raise Unmaskable(f"{_place(node)} pools over the whole image, as squeeze-excite does")

    blocks, source, run, waiting = [], trunk[0], [], set(trunk[0].users)
    for node in trunk[1:]:
        run.append(node)
        waiting.discard(node)
        stride = _stride(shapes[node]) if node in shapes else None
        # A block ends with a container, if no shortcut passes by and the next layer leaves its result alone.
        if stride and (node is last or (node in tracer.ends and not waiting and not _overwritten(backbone, node))):
            before = shapes[source]
            name = tracer.ends.get(node, _place(node))
            blocks.append(Block(name, source, run, before[1], HEIGHT // before[2], shapes[node][1], stride))
            source, run = node, []
        waiting.update(node.users)
    return blocks


def _overwritten(backbone: nn.Module, node: fx.Node) -> bool:
    layers = [backbone.get_submodule(str(user.target)) for user in node.users if user.op == "call_module"]
    return any(getattr(layer, "inplace", False) for layer in layers)
