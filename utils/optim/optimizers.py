"""Optimizers by name, and steps that a flag on the device can skip."""

from typing import Any

import torch
from timm.optim import Lamb, Lars
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from diptych.utils.optim.muon import Muon, leave_wide_to_adamw


def make_optimizer(name: str, groups: list[dict[str, Any]], beta2: float = 0.999) -> Optimizer:
    if name == "adamw":
        return AdamW(groups, betas=(0.9, beta2), fused=True)
    if name == "muon":
        return Muon(groups, betas=(0.9, beta2), foreach=True)
    if name == "muon_light":
        return Muon(leave_wide_to_adamw(groups), betas=(0.9, beta2), fused=True)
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
    if optimizer.defaults.get("fused") and not isinstance(optimizer, Muon):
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
