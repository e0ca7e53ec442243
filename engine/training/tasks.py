"""What a run is for: pretraining, or learning classes. The loop is the same for both."""

import logging
from abc import ABC, abstractmethod

from torch import nn

from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, Values, fill
from diptych.data.sources.account import log_account
from diptych.data.sources.bundled import open_bundled
from diptych.data.sources.source import Splits
from diptych.engine.evaluation.monitor import ScoredImages, classifier_images, pretraining_images
from diptych.engine.evaluation.splits import open_labelled
from diptych.engine.images import open_images
from diptych.models.classifier import Classifier
from diptych.models.methods import get_method
from diptych.models.methods.base import Method

log = logging.getLogger("diptych")


class Task(ABC):
    name: str  # the command's, which also heads TensorBoard's tags
    model_class: type[Method]
    least_scores: int  # after step 0, if the interval between scores is fitted
    best_by: str | None = None  # the score that picks best.pth; only a task that has one saves a classifier

    @abstractmethod
    def open_splits(self, data: DataSettings, seed: int) -> Splits: ...

    @abstractmethod
    def build_model(self, encoder: nn.Module, values: Values, classes: list[str]) -> Method: ...

    @abstractmethod
    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages: ...


class Pretraining(Task):
    name = "pretrain"
    least_scores = 1

    def __init__(self, method: str) -> None:
        self.model_class = get_method(method)

    def open_splits(self, data: DataSettings, seed: int) -> Splits:
        if data.data_path:
            return open_images(data)
        log.info("No --data_path: training on the bundled cut of Fashion-MNIST. This is a demo, not a benchmark.")
        splits = open_bundled()
        log_account(splits)
        return splits

    def build_model(self, encoder: nn.Module, values: Values, classes: list[str]) -> Method:
        return self.model_class(encoder, fill(self.model_class.settings_class, values))

    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages:
        return pretraining_images(splits, settings.data, settings.scoring.eval_images, settings.run.seed)


class Classification(Task):
    name = "finetune"
    model_class = Classifier
    least_scores = 4
    best_by = "val_top1"

    def open_splits(self, data: DataSettings, seed: int) -> Splits:
        return open_labelled(data, seed)

    def build_model(self, encoder: nn.Module, values: Values, classes: list[str]) -> Method:
        return Classifier(encoder, fill(Classifier.settings_class, values), classes)

    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages:
        return classifier_images(splits, settings.scoring.eval_images)


def get_task(method: str) -> Task:
    """Stored settings name a finetuning run in the place of its method."""
    return Classification() if method == Classification.name else Pretraining(method)
