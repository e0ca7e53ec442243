"""Muon (Jordan and others, 2024): momentum, then each weight matrix's update is made nearly orthogonal.

torch's and timm's do that in bf16, which most CPUs only emulate, and torch's takes no convolutions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

MOMENTUM, ITERATIONS = 0.9, 3
UPDATE_RMS = 0.2  # about AdamW's, so that both parts can share a rate
NARROW = 128  # filters
WIDE_RATE = 1 / 40  # AdamW's share of Muon's rate


def orthogonalize(matrix: Tensor, iterations: int = ITERATIONS) -> Tensor:
    """Newton-Schulz steps that keep the singular vectors and push all but tiny singular values towards 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(iterations):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(AdamW):
    """Muon for the groups marked `decays`, which hold the matrices and filters, and AdamW for the rest.

    A group marked `adamw` stays with AdamW all the same.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group["decays"] and not group.get("adamw") else ():
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))  # AdamW's loader wants a step
                ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).movedim(1, -1)
                update = orthogonalize(ahead.flatten(1))
                rate = group["lr"] * UPDATE_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(ahead.shape).movedim(-1, 1), alpha=rate)
                weight.grad = None
        return super().step(closure)


def leave_wide_to_adamw(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Groups in which only narrow convolutions get Muon. On a CPU, wide matrices would slow a step by 40%."""
    divided = []
    for group in groups:
        if not group["decays"]:
            divided.append(group)
            continue
        narrow = [weight for weight in group["params"] if weight.ndim == 4 and len(weight) <= NARROW]
        wide = [weight for weight in group["params"] if weight.ndim != 4 or len(weight) > NARROW]
        divided.append(group | {"params": narrow})
        divided.append(group | {"params": wide, "adamw": True, "lr_scale": group["lr_scale"] * WIDE_RATE})
    return [group for group in divided if group["params"]]
