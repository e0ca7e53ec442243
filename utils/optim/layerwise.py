"""LARS and LAMB, which scale each tensor's step by the size of its weights. Groups without decay are not scaled.

They compute what timm's do. Those cannot skip a step without the host waiting for the device.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from diptych.utils.optim.descent import descend

Group = dict[str, Any]


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))


class _Layerwise(Optimizer):
    found_inf: Tensor | None = None  # 1 skips the step; torch's fused optimizers use this name

    def _groups_with_gradients(self) -> Iterator[tuple[Group, list[Tensor], list[Tensor]]]:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                yield group, weights, [weight.grad for weight in weights]

    def _states(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        """They start at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                is_count = name == "step"
                zero = weight.new_zeros((), dtype=torch.float32) if is_count else torch.zeros_like(weight)
                self.state[weight][name] = zero
        return [self.state[weight][name] for weight in weights]


class Lars(_Layerwise):
    """You, Gitman and Ginsburg, 2017, with a tensor's rate clipped at the group's."""

    def __init__(self, groups: list[Group]) -> None:
        super().__init__(groups, {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.9, "trust_coeff": 0.02, "eps": 1e-8})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, weights, grads in self._groups_with_gradients():
            updates: Sequence[Tensor] = grads
            if decay := group["weight_decay"]:
                weight_norms, grad_norms = _norms(weights), _norms(grads)
                trust = group["trust_coeff"] * weight_norms / (grad_norms + decay * weight_norms + group["eps"])
                trust = torch.where((weight_norms > 0) & (grad_norms > 0), trust, 1.0)
                updates = torch._foreach_add(grads, weights, alpha=decay)
                torch._foreach_mul_(updates, (trust / group["lr"]).clamp(max=1).unbind())
            momenta = self._states("momentum_buffer", weights)
            descend(weights, updates, group["lr"], self.found_inf, momentum=group["momentum"], momenta=momenta)


class Lamb(_Layerwise):
    """You and others, 2019."""

    def __init__(self, groups: list[Group], beta2: float) -> None:
        super().__init__(groups, {"lr": 1e-3, "weight_decay": 0.01, "betas": (0.9, beta2), "eps": 1e-6})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, weights, grads in self._groups_with_gradients():
            updates = list(torch._foreach_mul(weights, group["weight_decay"]))
            adamw(  # at a rate of -1, it adds Adam's direction to them
                updates,
                grads,
                self._states("exp_avg", weights),
                self._states("exp_avg_sq", weights),
                [],
                self._states("step", weights),
                fused=True,
                found_inf=self.found_inf,
                lr=-1.0,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
            if group["weight_decay"]:
                weight_norms, update_norms = _norms(weights), _norms(updates)
                trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
                torch._foreach_mul_(updates, trust.unbind())
            descend(weights, updates, group["lr"], self.found_inf)
