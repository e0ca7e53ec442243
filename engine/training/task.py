"""What a run asks of its task, in the order in which it asks."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, Values, fill
from diptych.data.pixels import DataStats
from diptych.data.sources.source import Source, Splits
from diptych.data.views.maker import ViewMaker
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.inference.predictor import Predictor
from diptych.engine.report.run_page import TaskReport
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.training.monitor import Monitor
from diptych.models.methods.base import Method


class RunStart(NamedTuple):
    """What a new run starts from."""

    flags: Values  # those that the user or the method's YAML has set
    weights: Weights  # a joined encoder's backbone is its best single network
    stats: DataStats


class Task(ABC):
    """One object serves one launch."""

    command: str  # which also heads TensorBoard's tags
    name: str | None = None  # its key in TASKS, if it learns from labels. Only such a task saves a head
    model_class: type[Method]
    report: TaskReport
    least_scores = 2  # after step 0, if the interval between scores is fitted
    trainings = 1  # how many times the schedule is run, for a budget
    splits: Splits  # what `open_splits` gave
    deadline: float | None = None  # by time.monotonic, at which a new run's budget leaves just the time to end it
    start_model: Weights | None = None  # a model other than the run's own that step 0 stands for

    @abstractmethod
    def open_splits(self, data: DataSettings, seed: int, learned: Collection[str] = ()) -> Splits:
        """`learned` has the names of the images that a resumed run has trained on. Collective."""

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:  # noqa: B027 (not every task needs it)
        """At a run's first launch: choose the task's own defaults, and work out what its model needs. Collective."""

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:  # noqa: B027
        """At a later launch: take that from the checkpoint. Collective."""

    def with_targets(self, source: Source) -> Source:
        """The training images, labelled as the model wants them, and perhaps more. An epoch is one pass over these."""
        return source

    def fitted(self) -> dict[str, Any]:
        """What `begin` worked out for the training alone. The checkpoint keeps it for `resume`."""
        return {}

    def view_maker(self, settings: Settings) -> ViewMaker:
        return ViewMaker.from_settings(settings.views, settings.inputs.input_size, settings.inputs.resize)

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        return self.model_class(encoder, fill(self.model_class.settings_class, settings.values()))

    def steps_in_the_time_of(self, first_steps: int, settings: Settings) -> int:
        """A budget is timed on a run's first steps. Fewer fit if the later ones cost more."""
        return first_steps

    @abstractmethod
    def count_scored(self, settings: Settings, scorings: int) -> tuple[int, int]:
        """For a budget: how many images go through the network outside training, in all and at the last step."""

    def rehearse_scoring(self, modules: nn.ModuleDict, settings: Settings, sample: Source) -> None:
        """For a budget: the work that scoring does for each of these images. Collective."""
        predictor = self.build_predictor(settings)
        predictor.collect(modules["encoder"], predictor.batches(sample))

    @abstractmethod
    def build_predictor(self, settings: Settings) -> Predictor: ...

    @abstractmethod
    def build_monitor(self, settings: Settings) -> Monitor: ...

    def start_head(self, model: Any, weights: Weights, source: Source, settings: Settings) -> None:  # noqa: B027
        """At the first launch, once trained weights are in the model. Collective."""

    def prefers_start(self, start_scores: Metrics, scores: Metrics) -> bool:
        """Whether the folder should stand for the model of step 0, and not for the one that has these scores."""
        return False

    def starts_as_a_model(self, settings: Settings) -> bool:
        """Whether step 0 is already one to use."""
        return False

    def score_test_split(self, path: Path, settings: Settings) -> Metrics:
        """The scores of the finished model in this file on the data's test split, if it has one. Collective."""
        return {}

    def classes(self) -> list[str] | None:
        """The names of the head's outputs."""
        return None

    def extras(self) -> dict[str, Any]:
        """What every file of weights must hold beside them; see SavedModel."""
        return {}
