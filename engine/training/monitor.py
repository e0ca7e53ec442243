"""What the training loop asks of whatever scores its model."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from diptych.engine.inference.predictor import Predictor


class Scorer(Protocol):
    predictor: Predictor
    starts_untrained: bool
    latest: dict[
        str, Any
    ]  # what the last scoring found. Its `extras`, if any, are saved with the weights of its `step`

    def score_run(self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None]) -> dict[str, float]:
        """The scores of a method's `export_modules`. Collective.

        Each forward pass of that encoder checks for a signal. Other long work must call `check_for_stop`.
        """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
