"""Optimizers by name, and steps that a flag on the device can skip."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from diptych.utils.optim.layerwise import Lamb, Lars
from diptych.utils.optim.muon import Muon, leave_wide_to_adamw


def make_optimizer(name: str, groups: list[dict[str, Any]], beta2: float = 0.999) -> Optimizer:
    if name == "adamw":
        return AdamW(groups, betas=(0.9, beta2), fused=True)
    if name == "muon":
        return Muon(groups, betas=(0.9, beta2), fused=True)
    if name == "muon_light":
        return Muon(leave_wide_to_adamw(groups), betas=(0.9, beta2), fused=True)
    if name == "lars":
        return Lars(groups)
    if name == "lamb":
        return Lamb(groups, beta2)
    optimizer = SGD(groups, momentum=0.9, fused=True)
    for group in groups:  # the fused kernel would leave these uninitialised if it skipped the first step
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def step_if(optimizer: Optimizer, ok: Tensor) -> None:
    """The fused kernels read the flag on the device, so the host does not wait for it."""
    if not ok.is_mps:
        optimizer.found_inf = (~ok).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif ok:  # Apple's kernels do not promise to read it
        optimizer.step()


def _for_fused_kernels(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint may be from unfused kernels, and LAMB's may count the steps by group instead of by parameter."""
    by_parameter = dict(state["state"])
    groups = [group | {"fused": True, "foreach": None} for group in state["param_groups"]]
    for group in groups:
        if (steps := group.pop("step", None)) is not None:
            for index in by_parameter.keys() & group["params"]:
                by_parameter[index] = by_parameter[index] | {"step": torch.tensor(float(steps))}
    return {"state": by_parameter, "param_groups": groups}


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(_for_fused_kernels(state))
    for parameter, values in optimizer.state.items():  # fused kernels take all layouts to be the parameter's
        for name, value in values.items():
            if isinstance(value, Tensor) and value.ndim > 1 and value.stride() != parameter.stride():
                values[name] = torch.empty_like(parameter).copy_(value)
