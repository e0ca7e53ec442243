"""What a task that learns from labels adds to a run's `Task`: its targets, its head, its scores and its answers."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import nn

from diptych.configs.commands import ANSWER_FLAGS
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, UserFlags, Values
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation.scores import Metrics, prefixed
from diptych.engine.evaluation.splits import ScoringSplit, split_for_scoring
from diptych.engine.inference.building import load_frozen, open_weights, refuse_other_features
from diptych.engine.inference.heads import Head
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Predictor
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.shared.linear_model import LinearModel
from diptych.engine.training.monitor import Monitor
from diptych.engine.training.task import Task
from diptych.utils.console import quiet


class ModelTask(Task):
    draws_overlays = False  # whether its `predict` takes --overlays
    splits: ScoringSplit
    may_cross_validate = False
    target: str | None = None  # the --target that chooses it, if its command serves several tasks
    answer_flags: tuple[str, ...] = ()  # those of ANSWER_FLAGS that its head takes

    @abstractmethod
    def read_targets(self, data: DataSettings) -> Splits:
        """The images whose targets are known, from `data/targets.py`. Collective."""

    @abstractmethod
    def build_head(self, weights: Weights, encoder: nn.Module) -> Head:
        """From the `head`, `classes` and `extras` of saved weights."""

    @abstractmethod
    def score(self, model: Model, source: Source) -> Metrics:
        """On a side of a split, in the form of `evaluation/scores.py`. Collective."""

    @abstractmethod
    def predict(self, model: Model, source: Source, asked: UserFlags) -> Any:
        """Write the answers to --out, and return a result that has `paths` and `scores`. Collective."""

    def fit_linear(
        self, model: Model, weights: Weights, scratch_folder: str | None, teacher: LinearModel | None = None
    ) -> LinearModel:
        """For a task that has a `target`: a head on this frozen encoder, fitted and scored on `splits`. Collective."""
        raise NotImplementedError

    def encoder_flags(self, flags: Values, weights: Weights) -> Values:
        """The flags with which the encoder under this head is built."""
        for name in flags.keys() & set(ANSWER_FLAGS) - set(self.answer_flags):
            raise UserError(f"--{name} is not for a model of {self.name}, as {weights.origin} is. Leave it out.")
        refuse_other_features(weights, flags)
        return flags

    def with_head(self, model: Model, weights: Weights) -> Model:
        head = self.build_head(weights, model.encoder).to(model.predictor.device, model.predictor.dtype)
        return dataclasses.replace(model, head=head.eval().requires_grad_(False), task=self.name)

    def load_model(self, flags: Values, weights: Weights, source: Source) -> Model:
        """To answer for the images of `source`. Collective."""
        return self.with_head(load_frozen(self.encoder_flags(flags, weights), weights, source, True), weights)

    def model_in_training(self, modules: nn.ModuleDict, settings: Settings, predictor: Predictor) -> Model:
        """The model that saving these `export_modules` and loading them again would give."""
        head = dict(modules["head"].state_dict())
        weights = Weights("this run", vars(settings.inputs), head=head, classes=self.classes(), extras=self.extras())
        return self.with_head(Model(modules["encoder"], predictor), weights)

    def open_splits(self, data: DataSettings, seed: int, learned: Collection[str] = ()) -> Splits:
        self.splits = split_for_scoring(self.read_targets(data), data, seed, self.may_cross_validate, learned)
        return self.splits

    def count_scored(self, settings: Settings, scorings: int) -> tuple[int, int]:
        val, test = (len(side or ()) for side in (self.splits.val, self.splits.test))
        return (scorings - 1) * val + test, val + test

    def build_predictor(self, settings: Settings) -> Predictor:
        """It computes as `predict` will, and not in the half precision of training."""
        precision = "fp64" if settings.compute.precision == "fp64" else "fp32"
        return Predictor(settings.inputs, dataclasses.replace(settings.compute, precision=precision))

    def build_monitor(self, settings: Settings) -> Monitor:
        return ModelMonitor(self, settings)

    def score_test_split(self, path: Path, settings: Settings) -> Metrics:
        if not self.splits.test:
            return {}
        flags = {"dataloader_workers": settings.compute.dataloader_workers}
        with quiet():
            model = self.load_model(flags, open_weights(str(path)), self.splits.test)
        return prefixed("test", self.score(model, self.splits.test))


class ModelMonitor(Monitor):
    """Scores a run's model on the held-out side, by the code that `predict` uses."""

    def __init__(self, task: ModelTask, settings: Settings) -> None:
        super().__init__(task.build_predictor(settings), task.splits.notes, task.splits.no_score)
        self.task = task
        self.settings = settings

    def score_run(self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None]) -> Metrics:
        self.latest = {"step": step}
        if self.task.splits.val is None:
            return {}
        model = self.task.model_in_training(modules, self.settings, self.predictor)
        return prefixed("val", self.score(model, self.task.splits.val, step))

    def score(self, model: Model, source: Source, step: int) -> Metrics:
        return self.task.score(model, source)
