"""In a joined encoder, a continued network begins with the same frozen blocks as its start. They are computed once."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_outputs: ContextVar[dict[object, Tensor]] = ContextVar("outputs")  # of one forward pass, so each thread has its own


@contextlib.contextmanager
def one_forward_pass() -> Iterator[None]:
    token = _outputs.set({})
    try:
        yield
    finally:
        _outputs.reset(token)


def share_first_blocks(first: Any, second: Any) -> int:
    """For two frozen networks of one kind that get the same input. Returns how many blocks they have in common."""
    description = first.description
    if description.family == "quick":  # its blocks are bare convolutions, whose outputs may be changed in place
        return 0
    others = dict(second.named_modules())
    shared = []
    for path, module in first.named_modules():  # the families with blocks register them in the order of computing
        is_block = path in description.blocks
        if not _have_equal_tensors(module, others[path], whole=is_block):
            break
        if is_block:
            shared.append(path)
    for path in shared:
        key = object()
        for block in (first.get_submodule(path), others[path]):
            block.forward = _ComputedOnce(block, key).forward
    return len(shared)


class _ComputedOnce:
    """The block is still called, so the hooks that take features from it still run."""

    def __init__(self, block: nn.Module, key: object) -> None:
        self.block = block
        self.key = key

    def forward(self, x: Tensor) -> Tensor:
        outputs = _outputs.get({})
        if self.key in outputs:
            return outputs.pop(self.key)
        outputs[self.key] = type(self.block).forward(self.block, x)
        return outputs[self.key]


def _have_equal_tensors(one: nn.Module, other: nn.Module, whole: bool) -> bool:
    ones, others = ([*module.parameters(whole), *module.buffers(whole)] for module in (one, other))
    pairs = zip(ones, others, strict=True)
    return all(torch.equal(mine, theirs) for mine, theirs in pairs if mine.is_floating_point())
