"""What a run is for: pretraining, or learning classes. The loop is the same for both."""

import logging
from abc import ABC, abstractmethod

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.sections import ComputeSettings, DataSettings
from diptych.configs.settings import Settings, fill
from diptych.data.sources.account import log_account
from diptych.data.sources.bundled import open_bundled
from diptych.data.sources.fingerprint import describe_changes
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation.monitor import ScoredImages, classifier_images, pretraining_images
from diptych.engine.evaluation.splits import open_labelled
from diptych.engine.images import open_images
from diptych.engine.resolve.draft import Draft
from diptych.engine.run.checkpoint import Checkpoint
from diptych.engine.training.teacher import Teacher, numbered
from diptych.models.classifier import Classifier
from diptych.models.methods import get_method
from diptych.models.methods.base import Method
from diptych.models.methods.distill import Lesson

log = logging.getLogger("diptych")


class Task(ABC):
    name: str  # the command's, which also heads TensorBoard's tags
    model_class: type[Method]
    least_scores: int  # after step 0, if the interval between scores is fitted
    best_by: str | None = None  # the score that picks best.pth; only a task that has one saves a classifier

    @abstractmethod
    def open_splits(self, data: DataSettings, seed: int) -> Splits: ...

    def begin(self, draft: Draft, source: Source) -> None:  # noqa: B027 (most tasks need nothing)
        """At a run's first launch, before its settings are complete: work out what its model needs. Collective."""

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:  # noqa: B027
        """At a later launch: take that from the checkpoint. Collective."""

    def with_targets(self, source: Source) -> Source:
        """The training images, labelled as the model wants them."""
        return source

    @abstractmethod
    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method: ...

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

    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method:
        return self.model_class(encoder, fill(self.model_class.settings_class, settings.values()))

    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages:
        return pretraining_images(splits, settings.data, settings.scoring.eval_images, settings.run.seed)


class Distillation(Pretraining):
    """A run with cached targets needs its teacher again only if the images change."""

    lesson: Lesson
    teacher: Teacher | None = None  # None where the targets are cached

    def begin(self, draft: Draft, source: Source) -> None:
        teacher = Teacher(draft["teacher"], draft.section(ComputeSettings), source)
        self.lesson = teacher.prepare_lesson(draft)
        self.teacher = None if draft["teacher_cache"] else teacher

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        name = settings.method_flags["teacher"]
        self.lesson = Lesson(*(checkpoint.module[key] for key in Lesson._fields))
        if not settings.method_flags["teacher_cache"]:
            self.teacher = Teacher(name, settings.compute, source)
        elif dist.on_master(lambda: describe_changes(checkpoint.data, source)):
            targets_nk = Teacher(name, settings.compute, source).targets(self.lesson, np.arange(len(source)))
            self.lesson = self.lesson._replace(cached_targets=targets_nk)
            checkpoint.module["cached_targets"] = targets_nk

    def with_targets(self, source: Source) -> Source:
        return source if self.teacher else numbered(source)

    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method:
        network = self.teacher.beside_student(settings.inputs) if self.teacher else None
        return self.model_class(encoder, fill(self.model_class.settings_class, settings.values()), self.lesson, network)


class Classification(Task):
    name = "finetune"
    model_class = Classifier
    least_scores = 4
    best_by = "val_top1"

    def open_splits(self, data: DataSettings, seed: int) -> Splits:
        return open_labelled(data, seed)

    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method:
        return Classifier(encoder, fill(Classifier.settings_class, settings.values()), classes)

    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages:
        return classifier_images(splits, settings.scoring.eval_images)


def get_task(method: str) -> Task:
    """Stored settings name a finetuning run in the place of its method."""
    if method == Classification.name:
        return Classification()
    return Distillation(method) if get_method(method).needs_teacher else Pretraining(method)
