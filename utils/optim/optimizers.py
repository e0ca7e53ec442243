"""Optimizers, and which parameters get which rate and decay."""

from collections import defaultdict
from typing import Any

import torch
from timm.optim import Lamb, Lars, param_groups_layer_decay
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from diptych.utils.optim.muon import Muon

NEVER_DECAYED = ("token", "pos_embed")  # beside biases and norms


def parameter_groups(method: nn.Module, backbone: nn.Module, layer_decay: float = 1.0) -> list[dict[str, Any]]:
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


def make_optimizer(name: str, groups: list[dict[str, Any]], beta2: float = 0.999) -> Optimizer:
    if name == "adamw":
        return AdamW(groups, betas=(0.9, beta2), fused=True)
    if name == "muon":
        return Muon(groups, betas=(0.9, beta2), foreach=True)
    if name == "lars":  # leaves out the groups without decay
        return Lars(groups, momentum=0.9, trust_coeff=0.02, trust_clip=True)
    if name == "lamb":
        return Lamb(groups, betas=(0.9, beta2), max_grad_norm=None)
    optimizer = SGD(groups, momentum=0.9, fused=True)
    for group in groups:  # the fused kernel would leave these uninitialised if it skipped the first step
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def step_if(optimizer: Optimizer, ok: Tensor) -> None:
    """The fused kernels read the flag on the device. For the others the host has to wait for it."""
    if optimizer.defaults.get("fused"):
        optimizer.found_inf = (~ok).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif ok:
        optimizer.step()


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    for parameter, values in optimizer.state.items():  # fused kernels take all layouts to be the parameter's
        for name, value in values.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.stride() != parameter.stride():
                values[name] = torch.empty_like(parameter).copy_(value)
