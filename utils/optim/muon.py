"""Muon (Jordan and others, 2024): momentum, then each weight matrix's update is made nearly orthogonal.

torch's and timm's do that in bf16, which most CPUs only emulate, and torch's takes no convolutions.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from diptych.utils.optim.descent import descend

MOMENTUM, ITERATIONS = 0.9, 3
UPDATE_RMS = 0.2  # about AdamW's, so that both parts can share a rate
NARROW = 128  # filters
WIDE_RATE = 1 / 40  # AdamW's share of Muon's rate


def orthogonalize(matrices: Tensor, iterations: int = ITERATIONS) -> Tensor:
    """Newton-Schulz steps on a stack. They keep the singular vectors, and push all but tiny values towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices) / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def _orthogonalize_in_place(updates: Sequence[Tensor]) -> None:
    """Also scales them to UPDATE_RMS. Those of one shape go through the kernels together."""
    by_shape = defaultdict(list)
    for update in updates:
        by_shape[update.shape].append(update.movedim(1, -1))  # channels-last flattens without a copy
    for alike in by_shape.values():
        stack = torch.stack(alike)
        matrices = orthogonalize(stack.flatten(2))
        matrices *= UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        torch._foreach_copy_(alike, matrices.reshape(stack.shape).unbind())


class Muon(AdamW):
    """Muon for the groups marked `decays`, which hold the matrices and filters, and AdamW for the rest.

    A group marked `adamw` stays with AdamW all the same.
    """

    found_inf: Tensor | None = None  # 1 skips the step; the fused AdamW reads it too

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights or not group["decays"] or group.get("adamw"):
                continue
            for weight in weights:
                if not (state := self.state[weight]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))  # AdamW's loader wants a step
            grads = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            descend(momenta, torch._foreach_sub(momenta, grads), 1 - MOMENTUM, self.found_inf)  # towards the gradients
            updates = torch._foreach_lerp(grads, momenta, MOMENTUM)  # Nesterov's look ahead
            _orthogonalize_in_place(updates)
            descend(weights, updates, group["lr"], self.found_inf, group["weight_decay"])
            for weight in weights:
                weight.grad = None  # so that AdamW passes over it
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
