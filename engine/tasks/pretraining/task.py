"""Learning without labels: from the images alone, or from a teacher."""

import dataclasses
import logging
from collections.abc import Collection

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.sections import ComputeSettings, DataSettings
from diptych.configs.settings import Settings, fill
from diptych.data.images import open_images
from diptych.data.sources.account import log_account
from diptych.data.sources.bundled import open_bundled
from diptych.data.sources.fingerprint import describe_changes
from diptych.data.sources.source import Source, Splits
from diptych.engine.inference.predictor import CALIBRATION_IMAGES, Predictor
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.tasks.pretraining.report import REPORT
from diptych.engine.tasks.pretraining.scored_images import choose_scored_images
from diptych.engine.tasks.pretraining.teacher import Teacher, numbered
from diptych.engine.tasks.shared.knn_monitor import KnnMonitor
from diptych.engine.training.task import RunStart, Task
from diptych.models.methods import get_method
from diptych.models.methods.base import Method
from diptych.models.methods.distill import DistillTargets

log = logging.getLogger("diptych")


class Pretraining(Task):
    command = "pretrain"
    report = REPORT
    least_scores = 1

    def __init__(self, method: str) -> None:
        self.model_class = get_method(method)

    def open_splits(self, data: DataSettings, seed: int, learned: Collection[str] = ()) -> Splits:
        if data.data_path:
            self.splits = open_images(data)
        else:
            log.info("No --data_path: training on the bundled cut of Fashion-MNIST. This is a demo, not a benchmark.")
            self.splits = open_bundled()
            log_account(self.splits)
        self.splits = dataclasses.replace(self.splits, train=self.splits.train.at_most(data.max_images))
        return self.splits

    def count_scored(self, settings: Settings, scorings: int) -> tuple[int, int]:
        images = settings.scoring.eval_images
        images = images if settings.data.eval_path else min(images, len(self.splits.all))
        return scorings * images + min(images, CALIBRATION_IMAGES) * settings.run.starts_untrained, images

    def build_predictor(self, settings: Settings) -> Predictor:
        return Predictor(settings.inputs, settings.compute, quick_decoding=True)

    def build_monitor(self, settings: Settings) -> KnnMonitor:
        images = choose_scored_images(self.splits, settings.data, settings.scoring.eval_images, settings.run.seed)
        return KnnMonitor(images, settings, self.build_predictor(settings))


class Distillation(Pretraining):
    """A run with cached targets needs its teacher again only if the images change."""

    targets: DistillTargets
    teacher: Teacher | None = None  # None where the targets are cached

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:
        teacher = Teacher(draft["teacher"], draft.section(ComputeSettings), source)
        self.targets = teacher.fit_targets(draft)
        self.teacher = None if draft["teacher_cache"] else teacher

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        name = settings.method_flags["teacher"]
        self.targets = DistillTargets(*(checkpoint.module[key] for key in DistillTargets._fields))
        if not settings.method_flags["teacher_cache"]:
            self.teacher = Teacher(name, settings.compute, source)
        elif dist.on_master(lambda: describe_changes(checkpoint.data, source)):
            targets_nk = Teacher(name, settings.compute, source).targets(self.targets, np.arange(len(source)))
            self.targets = self.targets._replace(cached_targets=targets_nk)
            checkpoint.module["cached_targets"] = targets_nk

    def with_targets(self, source: Source) -> Source:
        return source if self.teacher else numbered(source)

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        network = self.teacher.beside_student(settings.inputs) if self.teacher else None
        return self.model_class(
            encoder, fill(self.model_class.settings_class, settings.values()), self.targets, network
        )
