"""Which parameters get which share of the learning rate, and which get weight decay."""

from collections import defaultdict
from typing import Any

from timm.optim import param_groups_layer_decay
from torch import nn

ParameterGroup = dict[str, Any]
NEVER_DECAYED = ("token", "pos_embed")  # beside biases and norms


def parameter_groups(method: nn.Module, backbone: nn.Module, layer_decay: float = 1.0) -> list[ParameterGroup]:
    """Groups marked with `backbone`, `lr_scale` and `decays`, which the schedule turns into rates."""
    scales = {id(parameter): 1.0 for parameter in backbone.parameters()}
    if layer_decay < 1:
        for group in param_groups_layer_decay(backbone, layer_decay=layer_decay):
            scales |= {id(parameter): group["lr_scale"] for parameter in group["params"]}
    groups = defaultdict(list)
    for name, parameter in method.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and not any(word in name for word in NEVER_DECAYED)
            groups[id(parameter) in scales, scales.get(id(parameter), 1.0), decays].append(parameter)
    return [dict(zip(("backbone", "lr_scale", "decays"), key), params=members) for key, members in groups.items()]
