"""Weight standardization for many convolutions at once, which spares a GPU over a thousand small kernels a step."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from diptych.models.layers.convolutions import Conv2d, standardized


@contextlib.contextmanager
def standardized_together(convolutions: list[Conv2d], dtype: torch.dtype) -> Iterator[None]:
    """Inside, each has its standardized weight ready, in `dtype`. Filters of one length are rows of one matrix.

    A forward pass that is recomputed during the backward pass would not find them, so it cannot use this.
    """
    alike = defaultdict(list)
    for conv in convolutions:
        weight_ohwi = conv.weight.permute(0, 2, 3, 1)  # channels-last flattens without a copy
        alike[weight_ohwi.shape[1:].numel(), weight_ohwi.requires_grad].append((conv, weight_ohwi))
    try:
        for group in alike.values():
            rows = [weight_ohwi.flatten(1) for _, weight_ohwi in group]
            matrix = standardized(torch.cat(rows)).to(dtype)
            for (conv, weight_ohwi), own_rows in zip(group, matrix.split([len(part) for part in rows])):
                conv.ready_weight = own_rows.view(weight_ohwi.shape).permute(0, 3, 1, 2)
        yield
    finally:
        for conv in convolutions:
            conv.ready_weight = None


def standardizing_convolutions(network: nn.Module) -> list[Conv2d]:
    return [layer for layer in network.modules() if isinstance(layer, Conv2d) and layer.standardize]
