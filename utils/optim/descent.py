"""The last move of LARS, LAMB and Muon, in torch's fused kernel, which reads on the device whether to skip the step."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.sgd import sgd


def descend(
    weights: Sequence[Tensor],
    updates: Sequence[Tensor],
    lr: float,
    skip: Tensor | None,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    momenta: Sequence[Tensor] | None = None,
) -> None:
    """A step of SGD, unless `skip` holds 1. Each update must have its weight's memory layout."""
    sgd(
        list(weights),
        list(updates),
        list(momenta) if momenta else [None] * len(weights),
        fused=True,
        found_inf=skip,
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )
