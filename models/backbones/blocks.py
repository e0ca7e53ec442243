"""`--train_blocks`: only the end of the backbone learns."""

from typing import Any

from torch import nn

from diptych.configs.errors import UserError
from diptych.models.backbones.description import Description
from diptych.models.layers.norms import GroupedBatchNorm, group_batch_norms


def train_last_blocks(encoder: nn.Module, count: int) -> None:
    """Freezes everything before the last `count` blocks. Those blocks and the final norm still learn.

    Autograd then records nothing for the frozen part, so it has no backward pass and keeps no activations. Its
    BatchNorms keep their statistics. Call this before a method copies the encoder, and before DDP wraps it.
    """
    backbone: Any = encoder
    description: Description = backbone.description
    if not description.blocks:
        raise UserError(
            f"--train_blocks is for ViTs, ResNets, ConvNeXts and the small nets, not for {description.name}. "
            "Leave it out."
        )
    if not 1 <= count <= description.depth:
        raise UserError(
            f"--train_blocks {count} does not fit {description.name}, which has {description.depth} blocks. "
            f"Give 1 to {description.depth}, or leave it out to train the whole network."
        )
    group_batch_norms(encoder, None)  # only a GroupedBatchNorm can be frozen; the run sets the groups' size later
    first_trained = description.blocks[-count]
    for path, module in encoder.named_modules():  # these families register their layers in the order of computing
        if path == first_trained:
            break
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        if isinstance(module, GroupedBatchNorm):
            module.frozen = True
