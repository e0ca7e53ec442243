"""`finetune`: a class for each image."""

import logging
from typing import Any

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, UserFlags, fill
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import read_classes
from diptych.engine.evaluation.probe import MOST_FOR_CHOOSING, Examples, fit_head
from diptych.engine.evaluation.sampling import stratified_sample
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.building import load_frozen, standalone
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import join
from diptych.engine.resolve.draft import Draft
from diptych.engine.results import Predictions
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights, seeing_whole_images
from diptych.engine.store.weights.base import READING_SETTINGS, SETTINGS
from diptych.engine.tasks.classes import answers, frozen
from diptych.engine.tasks.classes.guesses import Guesses
from diptych.engine.tasks.classes.linear import LinearClassifier, fit_linear
from diptych.engine.tasks.classes.monitor import ClassifierMonitor, CrossValidatedMonitor
from diptych.engine.tasks.classes.network import Classifier
from diptych.engine.tasks.classes.report import REPORT
from diptych.engine.tasks.shared.finetuning_rules import choose_for_finetuning
from diptych.engine.tasks.shared.linear_model import LinearModel
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.training.task import RunStart
from diptych.models.backbones.features import with_features
from diptych.models.methods.base import Method

log = logging.getLogger("diptych")

GUESSES_FOR_HEAD = 400  # images, beside the labelled ones


class Classification(ModelTask):
    model_class = Classifier
    report = REPORT
    least_scores = 3
    may_cross_validate = True
    linear_start: LinearClassifier | None = None  # where what `linear` makes is another model than step 0
    guesses: Guesses | None = None

    def read_targets(self, data: DataSettings) -> Splits:
        return read_classes(data)

    def fit_linear(
        self, model: Model, weights: Weights, scratch_folder: str | None, teacher: LinearModel | None = None
    ) -> LinearModel:
        classifier = fit_linear(model, self.splits, scratch_folder, teacher.guesses_fn if teacher else None)
        return frozen.judged(classifier, model, weights, self.splits)

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:
        draft.choose("folds", len(self.splits.folds))
        if self.splits.folds:
            self.trainings = 1 + len(self.splits.folds)
            draft.choose("eval_every", 0)
        has_pool = self.splits.pool is not None and start.weights.backbone is not None
        if self.splits.pool and not has_pool:
            log.info("The images without labels are left out, since the weights are random. Pretrain on them first.")
        if start.weights.joined or has_pool:
            self._fit_linear_start(start)
        choose_for_finetuning(draft, self.with_targets(source), start, has_guesses=self.guesses is not None)

    def _fit_linear_start(self, start: RunStart) -> None:
        """A run trains one network, whose head starts without the pool. So it must beat `linear`, or is not used."""
        used = (*(READING_SETTINGS if start.weights.joined else SETTINGS), "dataloader_workers")
        flags = seeing_whole_images({name: start.flags[name] for name in used if name in start.flags}, start.weights)
        weights = standalone(flags, start.weights, self.splits.train)
        log.info("Fitting the classifier that linear would. The run keeps that unless it does better.")
        flags = {name: value for name, value in flags.items() if name not in SETTINGS}
        linear = self.linear_start = fit_linear(load_frozen(flags, weights, self.splits.train), self.splits)
        self.start_model = linear.on(weights)
        for sentence in linear.findings:
            log.info(sentence)
            self.splits.notes.append(sentence)
        if linear.uses_pool and linear.guesses_fn is not None and self.splits.pool:
            self.guesses = Guesses(self.splits.pool, linear.guesses_fn[:, len(self.splits.train) :])

    def with_targets(self, source: Source, fold: int = 0) -> Source:
        return self.guesses.beside(source, fold) if self.guesses else source

    def fitted(self) -> dict[str, Any]:
        return {"guesses": self.guesses.to_dict()} if self.guesses else {}

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        if checkpoint.classes != source.classes:
            differing = sorted(set(checkpoint.classes or ()) ^ set(source.classes))
            raise UserError(
                f"The classes differ from the checkpoint's ({', '.join(differing[:5]) or 'in their order'}). "
                "Restore them, or finetune into a new --exp_dir."
            )
        if "guesses" in checkpoint.fitted and self.splits.pool:
            self.guesses = Guesses.from_dict(checkpoint.fitted["guesses"], self.splits.pool)

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        counts = np.bincount(self.with_targets(self.splits.train).labels, minlength=len(self.classes())).tolist()
        return Classifier(encoder, fill(Classifier.settings_class, settings.values()), self.classes(), counts)

    def count_scored(self, settings: Settings, scorings: int) -> tuple[int, int]:
        train, val, test = (len(side or ()) for side in (self.splits.train, self.splits.val, self.splits.test))
        if self.splits.folds:  # each fold fits a head, and is scored twice
            return (len(self.splits.folds) + 4) * train + test, train + test
        each_time = min(train, settings.scoring.eval_images) + val
        return min(train, MOST_FOR_CHOOSING) + scorings * each_time + test, each_time + test

    def build_monitor(self, settings: Settings) -> ClassifierMonitor:
        return (CrossValidatedMonitor if self.splits.folds else ClassifierMonitor)(self, settings, self.linear_start)

    def start_head(self, model: Any, weights: Weights, source: Source, settings: Settings, fold: int = 0) -> None:
        """As `linear` would fit it. A random head's gradients would spoil the features (Kumar and others, 2022)."""
        has_same_features = weights.settings.get("features", "last") == model.features
        if weights.head and weights.classes == source.classes and has_same_features and weights.module:
            return  # the weights came with a head for these classes
        most = min(len(source) + GUESSES_FOR_HEAD * (self.guesses is not None), MOST_FOR_CHOOSING)
        source = self.with_targets(source, fold)
        sample = source.subset(stratified_sample(source.labels, most))
        found = join(self.build_predictor(settings).checked_run(with_features(model.encoder, model.features), sample))
        sample = sample.subset(found["indices"].numpy())
        examples = Examples.of(found["features"].numpy(), sample.labels, groups_of(sample), len(source.classes))
        fit = dist.on_master(lambda: fit_head(examples))
        model.head.load_state_dict(fit.head.state_dict(fit.temperature))
        log.info(f"The head starts as a linear classifier that was fitted on {len(sample):,} images.")

    def starts_as_a_model(self, settings: Settings) -> bool:
        return not settings.run.starts_untrained

    def prefers_start(self, start_scores: Metrics, scores: Metrics) -> bool:
        if "linear_top1" in start_scores:
            return scores.get("val_top1", -1.0) < start_scores["linear_top1"]
        return bool(start_scores.get("joined"))  # with no score, nothing shows that the trained network does better

    def classes(self) -> list[str]:
        return list(self.splits.train.classes)

    def build_head(self, weights: Weights, encoder: nn.Module) -> answers.ClassHead:
        return answers.ClassHead(weights)

    def score(self, model: Model, source: Source) -> Metrics:
        results = answers.classify(model, source)
        return answers.score_classes(results, source.subset(results["indices"].numpy()))

    def predict(self, model: Model, source: Source, asked: UserFlags) -> Predictions:
        return answers.predict(model, source, asked)


TASK = Classification
