"""What a classifier and a segmenter share: an encoder, a head, and a moving average of both, which is what is used."""

import copy
from typing import Any

from torch import Tensor, nn

from diptych.models.methods.base import Method, update_ema


class Supervised(Method):
    def __init__(self, encoder: nn.Module, head: nn.Module, classes: list[str], decay: float, steps: int) -> None:
        """A `decay` of 0 means no average."""
        super().__init__()
        self.encoder = encoder
        self.head: Any = head
        self.classes = classes
        self.decay = decay
        self.steps = steps
        self.average = copy.deepcopy(self._trained()).requires_grad_(False) if decay else None

    def _trained(self) -> nn.ModuleDict:
        return nn.ModuleDict({"encoder": self.encoder, "head": self.head})

    def export_modules(self) -> nn.ModuleDict:
        return self.average or self._trained()

    def after_step(self, progress: float, ok: Tensor) -> None:
        if self.average:
            step = progress * self.steps  # a short memory at first, or the starting weights would linger
            average, trained = (_numbers(network) for network in (self.average, self._trained()))
            update_ema(average, trained, min(self.decay, (1 + step) / (10 + step)), ok)

    def reset_ema(self) -> None:
        if self.average:
            self.average.load_state_dict(self._trained().state_dict())


def _numbers(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
