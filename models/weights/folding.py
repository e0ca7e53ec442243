"""Moves a ResNet's weights between the standardized network and the plain one, keeping its features.

A standardized filter has variance 1, tens of times the usual scale: it would overflow float16 and barely learn at a
normal finetuning rate. So folding also shrinks each filter, and the norm that follows makes up for it.
"""

import math
import re

import torch
from torch import Tensor, nn

from diptych.models.layers.convolutions import EPS, standardized
from diptych.models.layers.low_rank import merged

State = dict[str, Tensor]

NORM_EPS = 1e-5
ROUNDING = 1e-3  # a filter's sum, relative to its length, below which its mean counts as zero


def is_standardized(encoder: nn.Module) -> bool:
    return any(getattr(layer, "standardize", False) for layer in encoder.modules())


def plain_state_dict(encoder: nn.Module) -> State:
    """A copy of the encoder's weights for the plain network of the same name: contiguous, float32, on the CPU."""
    state = {key: value.detach().cpu() for key, value in merged(encoder.state_dict()).items()}
    if is_standardized(encoder):
        state = fold(state)
    return {
        key: value.to(
            torch.float32 if value.is_floating_point() else value.dtype,
            memory_format=torch.contiguous_format,
            copy=True,
        )
        for key, value in state.items()
    }


def fold(state: State) -> State:
    """Weights with which the plain network computes what the standardized one does with `state`.

    Exact with BatchNorm. GroupNorm has no statistics to adjust, and cancels the new scale only up to its epsilon.
    """
    folded = dict(state)
    for conv, norm in _convolutions(state).items():
        weight = state[conv].double()
        if f"{norm}.running_var" in state:
            scale = math.sqrt(2 / weight[:, 0].numel())  # He's scale by fan-out, at which ResNets are initialised
            folded |= _rescaled_batch_norm(state, norm, scale)
        else:
            scale = _group_norm_scale(weight)
        folded[conv] = standardized(weight) * scale
    return folded


def unfold(state: State) -> State | None:
    """The inverse of `fold`, or None if standardizing these plain weights would change the features.

    Standardizing removes each filter's mean, which nothing downstream can put back, and gives each filter its own
    scale, which BatchNorm can undo and GroupNorm cannot. Weights that were once folded pass both tests.
    """
    unfolded = dict(state)
    for conv, norm in _convolutions(state).items():
        weight = state[conv].double()
        filters_on = weight.flatten(1)
        if (filters_on.sum(dim=1).abs() > ROUNDING * filters_on.norm(dim=1)).any():
            return None
        std_o = filters_on.std(dim=1)
        if f"{norm}.running_var" in state:
            unfolded |= _rescaled_batch_norm(state, norm, 1 / (std_o + EPS))
            continue
        # Folding turned a spread s into scale * s / (s + eps). Solve that for s.
        scale = _group_norm_scale(weight)
        if std_o.max() >= scale or std_o.median() < scale / 2:
            return None
        unfolded[conv] = weight * (EPS / (scale - std_o)).view(-1, 1, 1, 1)
    return unfolded


def _group_norm_scale(weight_oihw: Tensor) -> float:
    """He's scale by fan-in, which keeps the output's variance far above the norm's epsilon."""
    return math.sqrt(2 / weight_oihw[0].numel())


def _convolutions(state: State) -> dict[str, str]:
    """Each convolution's weight key, with the name of the norm that follows it."""
    layers = [key.removesuffix(".weight") for key, value in state.items() if value.ndim == 4]
    return {
        f"{layer}.weight": re.sub(r"conv(\d)$", r"bn\1", layer).replace("downsample.0", "downsample.1")
        for layer in layers
    }


def _rescaled_batch_norm(state: State, norm: str, scale: float | Tensor) -> State:
    """The entries with which this BatchNorm gives the same output for an input `scale` times as large."""
    gain, mean, var = (state[f"{norm}.{name}"].double() for name in ("weight", "running_mean", "running_var"))
    new_var = var * scale**2
    return {
        f"{norm}.weight": gain * (new_var + NORM_EPS).sqrt() / (scale * (var + NORM_EPS).sqrt()),
        f"{norm}.running_mean": mean * scale,
        f"{norm}.running_var": new_var,
    }
