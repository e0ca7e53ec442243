"""What the training loop asks of whatever scores its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from diptych.engine.evaluation.scores import Metrics
from diptych.engine.inference.predictor import Predictor


class Monitor(ABC):
    def __init__(self, predictor: Predictor, notes: Sequence[str] = (), no_score: str = "") -> None:
        self.predictor = predictor
        self.notes = list(notes)  # on the groups that were found, and on the split
        self.no_score = no_score  # why no honest score exists, if none does
        self.latest: dict[
            str, Any
        ] = {}  # what the last scoring found. Its `extras` are saved with its `step`'s weights

    @abstractmethod
    def score_run(self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None]) -> Metrics:
        """The scores of a method's `export_modules`. Collective.

        Each forward pass of that encoder checks for a signal. Other long work must call `check_for_stop`.
        """

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        """What the report shows beyond the scores, as plain values. `best_step` is that of best.pth. On one rank."""
        return {"step": self.latest.get("step", 0), "notes": self.notes, "no_score": self.no_score}

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest = state["latest"]
