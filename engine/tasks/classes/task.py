"""`finetune`: a class for each image."""

import logging
from typing import Any

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, fill
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation.features import checked_run
from diptych.engine.evaluation.monitor import Monitor, ScoredImages, classifier_images
from diptych.engine.evaluation.probe import MOST_FOR_CHOOSING, Examples, fit_head
from diptych.engine.evaluation.splits import FOLDS, open_labelled, stratified_sample
from diptych.engine.inference.predictor import Predictor, join
from diptych.engine.resolve import supervised
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.classes.cross_validation import CrossValidatedMonitor
from diptych.engine.tasks.classes.network import Classifier
from diptych.engine.training.task import RunStart, Task
from diptych.models.backbones.features import with_features
from diptych.models.methods.base import Method

log = logging.getLogger("diptych")


class Classification(Task):
    name = "finetune"
    model_class = Classifier
    least_scores = 3
    best_by = "val_top1"
    fits_its_head = True
    splits: Splits

    def open_splits(self, data: DataSettings, seed: int) -> Splits:
        self.splits = open_labelled(data, seed, may_cross_validate=True)
        return self.splits

    def begin(self, draft: Draft, source: Source, given: RunStart) -> None:
        draft.choose("folds", 0 if self.splits.val else FOLDS)
        if self.splits.val is None:
            self.trainings = 1 + draft["folds"]
            draft.choose("eval_every", 0)
        supervised.choose_for_classifier(draft, source, given.flags, given.weights, given.stats)

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        if checkpoint.classes != source.classes:
            differing = sorted(set(checkpoint.classes or ()) ^ set(source.classes))
            raise UserError(
                f"The classes differ from the checkpoint's ({', '.join(differing[:5]) or 'in their order'}). "
                "Restore them, or finetune into a new --exp_dir."
            )

    def scored_images(self, splits: Splits, settings: Settings) -> ScoredImages:
        return classifier_images(splits, settings.scoring.eval_images)

    def build_monitor(self, splits: Splits, settings: Settings) -> Monitor:
        if splits.val is None:
            return CrossValidatedMonitor(splits.train, settings, self)
        return Monitor(self.scored_images(splits, settings), settings)

    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method:
        counts = np.bincount(self.splits.train.labels, minlength=len(classes)).tolist()
        return Classifier(encoder, fill(Classifier.settings_class, settings.values()), classes, counts)

    def start_head(self, model: Any, weights: Weights, source: Source, settings: Settings) -> None:
        """As `linear` would fit it. A random head's gradients would spoil the features (Kumar and others, 2022)."""
        if (
            weights.head
            and weights.classes == source.classes
            and weights.settings.get("features", "last") == model.features
        ):
            return  # the weights came with a head for these classes
        sample = source.subset(stratified_sample(source.labels, MOST_FOR_CHOOSING))
        predictor = Predictor(settings.inputs, settings.compute)
        found = join(checked_run(predictor, with_features(model.encoder, model.features), sample))
        sample = sample.subset(found["indices"].numpy())
        examples = Examples.of(found["features"].numpy(), sample.labels, sample.groups, len(source.classes))
        fit = dist.on_master(lambda: fit_head(examples))
        model.head.load_state_dict(fit.head.state_dict(fit.temperature))
        log.info(f"The head starts as a linear classifier that was fitted on {len(sample):,} images.")

    def classes(self, source: Source) -> list[str]:
        return list(source.classes)
