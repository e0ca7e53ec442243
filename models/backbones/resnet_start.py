"""`--resnet_start`: how a new ResNet-18 or 34 begins, so that a short run on small images can learn.

timm starts every block's last gain at zero. The new network is then its stem and three strided 1x1 shortcuts, which at
32 px see only the image's top left corner. Views of one image share nothing there, and training collapses.
"""

from typing import Any

import torch
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from diptych.configs.errors import UserError


class IdleBlock(nn.Module):
    """A block whose last gain is zero gives back its input. This holds its tensors, and spares the work."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        for name, layer in block.named_children():
            self.add_module(name, layer)
        self.requires_grad_(False)

    def forward(self, x_bchw: Tensor) -> Tensor:
        return x_bchw


@torch.no_grad()
def apply_start(encoder: Any, start: str) -> None:
    """With "pooling", each strided block starts as a 2x2 average pool. "shallow" also leaves the other blocks idle."""
    if start == "timm":
        return
    blocks = {path: block for path, block in encoder.named_modules() if isinstance(block, BasicBlock)}
    if encoder.description.family != "resnet" or not blocks:
        raise UserError(f"--resnet_start {start} is for ResNet-18 and 34. Leave it out, or change --model.")
    for path, block in blocks.items():
        if block.downsample is not None:
            _start_as_pooling(block)
        elif start == "shallow":
            encoder.set_submodule(path, IdleBlock(block))


def _start_as_pooling(block: Any) -> None:
    """The convolutions take the shortcut's place. Each filter keeps its centre's weights and its length."""
    block.bn2.weight.fill_(1)
    block.downsample[1].weight.zero_()
    first_centre = block.conv1.weight[:, :, 1:2, 1:2].clone()
    block.conv1.weight.zero_()
    block.conv1.weight[:, :, 1:, 1:] = 1.5 * first_centre  # with stride 2, these four taps tile the map
    second_centre = block.conv2.weight[:, :, 1, 1].clone()
    block.conv2.weight.zero_()
    block.conv2.weight[:, :, 1, 1] = 3 * second_centre
