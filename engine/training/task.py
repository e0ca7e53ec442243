"""What a run asks of its task, in the order in which it asks."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import nn

from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, Values
from diptych.data.pixels import DataStats
from diptych.data.sources.source import Source, Splits
from diptych.data.views.maker import ViewMaker
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.training.monitor import Scorer
from diptych.models.methods.base import Method


class RunStart(NamedTuple):
    """What a new run starts from."""

    flags: Values  # those that the user or the method's YAML has set
    weights: Weights
    stats: DataStats


class Task(ABC):
    name: str  # the command's, which also heads TensorBoard's tags
    model_class: type[Method]
    least_scores: int  # after step 0, if the interval between scores is fitted
    best_by: str | None = None  # the score that picks best.pth; only a task that has one saves a head
    fits_its_head = False  # whether, from trained weights, step 0 is already a model to use
    trainings = 1  # how many times the schedule is run, for a budget

    @abstractmethod
    def open_splits(self, data: DataSettings, seed: int) -> Splits: ...

    def begin(self, draft: Draft, source: Source, given: RunStart) -> None:  # noqa: B027 (not every task needs it)
        """At a run's first launch: choose the task's own defaults, and work out what its model needs. Collective."""

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:  # noqa: B027
        """At a later launch: take that from the checkpoint. Collective."""

    def with_targets(self, source: Source) -> Source:
        """The training images, labelled as the model wants them."""
        return source

    def view_maker(self, settings: Settings) -> ViewMaker:
        return ViewMaker.from_settings(settings.views, settings.inputs.input_size, settings.inputs.resize)

    @abstractmethod
    def build_monitor(self, splits: Splits, settings: Settings) -> Scorer: ...

    @abstractmethod
    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method: ...

    def start_head(self, model: Any, weights: Weights, source: Source, settings: Settings) -> None:  # noqa: B027
        """At the first launch, once trained weights are in the model. Collective."""

    def classes(self, source: Source) -> list[str] | None:
        """The names of the head's outputs."""
        return None

    def extras(self) -> dict[str, Any]:
        """What every file of weights must hold beside them; see SavedModel."""
        return {}
