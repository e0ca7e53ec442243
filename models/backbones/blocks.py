"""`--train_blocks` and `--lora_rank`: only a part of the backbone learns."""

from typing import Any

from torch import nn

from diptych.configs.errors import UserError
from diptych.models.backbones.description import Description
from diptych.models.layers.low_rank import add_low_rank_updates
from diptych.models.layers.norms import GroupedBatchNorm, group_batch_norms


def train_last_blocks(encoder: nn.Module, count: int, lora_rank: int | None = None) -> None:
    """Freezes everything before the last `count` blocks. Those blocks and the final norm still learn.

    Autograd then records nothing for the frozen part, so it has no backward pass and keeps no activations. Its
    BatchNorms keep their statistics. Call this before a method copies the encoder, and before DDP wraps it.

    With `lora_rank`, the frozen blocks get low-rank updates and their norms learn too. `count` may then be 0.
    """
    backbone: Any = encoder
    description: Description = backbone.description
    if not description.blocks:
        raise UserError(
            f"--{'train_blocks' if count else 'lora_rank'} is for ViTs, ResNets, ConvNeXts and the small nets, "
            f"not for {description.name}. Leave it out."
        )
    if count > description.depth:
        raise UserError(
            f"--train_blocks {count} does not fit {description.name}, which has {description.depth} blocks. "
            f"Give 1 to {description.depth}, or 0 to train the whole network."
        )
    group_batch_norms(encoder, None)  # only a GroupedBatchNorm can be frozen; the run sets the groups' size later
    frozen_blocks = description.blocks[: description.depth - count]
    first_trained = description.blocks[-count] if count else None
    for path, module in encoder.named_modules():  # these families register their layers in the order of computing
        if path == first_trained:
            break
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        if isinstance(module, GroupedBatchNorm):
            module.frozen = True
    if lora_rank:
        for norm in encoder.modules():
            if isinstance(norm, GroupedBatchNorm | nn.LayerNorm | nn.GroupNorm):
                norm.requires_grad_(True)
        for path in frozen_blocks:
            add_low_rank_updates(encoder.get_submodule(path), lora_rank)
