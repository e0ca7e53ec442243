"""All of a task but what tells several labels from a number: its readout, its linear fit, its scores and its table."""

import dataclasses
import itertools
import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, UserFlags, fill
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.values.table import IN_WORDS
from diptych.data.targets import targets_of
from diptych.engine.evaluation.probe import MOST_FOR_CHOOSING, Examples
from diptych.engine.evaluation.scores import Metrics, prefixed
from diptych.engine.evaluation.splits import data_settings, with_groups
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.inference.building import load_frozen, suited_to_flags
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import join
from diptych.engine.resolve.draft import Draft
from diptych.engine.store import written_tables
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights, seeing_whole_images
from diptych.engine.store.weights.base import READING_SETTINGS
from diptych.engine.tasks.shared.finetuning_rules import choose_for_finetuning
from diptych.engine.tasks.shared.linear_model import LinearModel
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.tasks.shared.values.linear import FittedHead, FrozenFit, fit_frozen, fit_start
from diptych.engine.tasks.shared.values.monitor import ValueMonitor
from diptych.engine.tasks.shared.values.network import ValueNetwork
from diptych.engine.tasks.shared.values.readout import Answers, Readout, ValueHead
from diptych.engine.tasks.shared.values.scoring import NOTHING_TO_SCORE, Scoring, scored_images
from diptych.engine.training.task import RunStart
from diptych.models.methods.base import Method
from diptych.utils import spreadsheet

log = logging.getLogger("diptych")

FOR_CLASSES_ONLY = ("balance", "mixup", "cutmix", "smoothing", "erase_p")


class Table(NamedTuple):
    """What `predict` writes after each path."""

    header: list[str]
    cells: Iterable[Sequence[str]]
    ends_in_decimal: bool


class ValueTask(ModelTask):
    model_class = ValueNetwork
    least_scores = 3
    may_cross_validate = True
    scoring: Scoring
    readout_class: type[Readout]
    readout: Readout  # of a run: what its files hold until a score has calibrated it
    on_joined_encoder: FrozenFit | None = None
    unused_in_predict: tuple[str, ...] = ("distance",)

    @abstractmethod
    def fit_head(self, examples: Examples, truth_nk: np.ndarray) -> FittedHead:
        """On frozen features. `truth_nk` has a row for each of them, of which `examples` picks some."""

    @abstractmethod
    def known_targets(self, source: Source, names: list[str], asked: UserFlags) -> Source | None:
        """For `predict`: the source with its targets as the model's `names`, if it has those."""

    @abstractmethod
    def predictions(
        self, paths: list[str], answers: Answers, head: ValueHead, scores: Metrics, asked: UserFlags
    ) -> tuple[Any, Table]:
        """What `predict` returns, and what it writes."""

    def open_splits(self, data: DataSettings, seed: int, learned: Collection[str] = ()) -> Splits:
        splits = super().open_splits(data, seed, learned)
        self.readout = self.readout_class.for_targets(targets_of(splits.train).values_nk)
        return splits

    def classes(self) -> list[str]:
        return list(targets_of(self.splits.train).names)

    def extras(self) -> dict[str, Any]:
        return self.readout.to_extras()

    # On a frozen encoder.

    def fit_linear(
        self, model: Model, weights: Weights, scratch_folder: str | None, teacher: LinearModel | None = None
    ) -> LinearModel:
        split = self.splits
        fit = fit_frozen(self.fit_head, model, split, scratch_folder)
        scored, readout = (split.val or split.train).subset(fit.scored_indices_n), fit.fitted.readout
        found = self.scoring.scores(fit.answers, scored, readout, split.val is None) if fit.answers else {}
        verdict = Verdict("cannot tell", split.no_score or NOTHING_TO_SCORE)
        if found:
            verdict = self.scoring.judge(prefixed("linear", found), "linear", scored_images(len(split.folds)))
        pixels = model.predictor.pixel_format
        return LinearModel(
            weights=self._with_fitted(weights, fit.fitted),
            noun="model",
            decay=fit.fitted.decay,
            train_images=fit.train_images,
            effective_rank=fit.effective_rank,
            scores=found,
            verdict=verdict,
            facts={"learns": IN_WORDS[str(self.target)]},
            report_data=lambda: self.scoring.report_data(fit.answers, scored, readout, pixels) if found else {},
        )

    def _with_fitted(self, weights: Weights, fitted: FittedHead) -> Weights:
        head: dict[str, Any] = {"head": fitted.head.state_dict(), "extras": fitted.readout.to_extras()}
        return dataclasses.replace(weights, method="linear", task=self.name, classes=self.classes(), **head)

    # Finetuning.

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:
        if name := next((name for name in FOR_CLASSES_ONLY if draft[name]), None):
            raise UserError(
                f"--{name} is for classes, and these images have {IN_WORDS[str(self.target)]}. Leave it out."
            )
        draft.choose("folds", len(self.splits.folds))
        if self.splits.folds:
            self.trainings = 1 + len(self.splits.folds)
            draft.choose("eval_every", 0)
        choose_for_finetuning(draft, source, start)
        if start.weights.joined:
            self._fit_on_joined_encoder(start)

    def _fit_on_joined_encoder(self, start: RunStart) -> None:
        """Only one of its networks is trained. So that must beat what `linear` makes of them all, or is not used."""
        used = (*READING_SETTINGS, "dataloader_workers")
        flags = seeing_whole_images({name: start.flags[name] for name in used if name in start.flags}, start.weights)
        weights = suited_to_flags(start.weights, flags)
        log.info("Fitting a linear head on the whole joined encoder. The run keeps that unless it does better.")
        self.on_joined_encoder = fit_frozen(self.fit_head, load_frozen(flags, weights, self.splits.train), self.splits)
        self.start_model = self._with_fitted(weights, self.on_joined_encoder.fitted)

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        if checkpoint.classes != self.classes():
            differing = sorted(set(checkpoint.classes or ()) ^ set(self.classes()))
            raise UserError(
                f"The labels differ from the checkpoint's ({', '.join(differing[:5]) or 'in their order'}). "
                "Restore them, or finetune into a new --exp_dir."
            )
        self.readout = self.readout_class.from_extras(checkpoint.extras)

    def with_targets(self, source: Source) -> Source:
        """Each image's label is its position among the training images."""
        rows_n = self.splits.train.rows
        order = np.argsort(rows_n)
        return dataclasses.replace(source, labels=order[np.searchsorted(rows_n, source.rows, sorter=order)])

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        own, truth_nk = fill(ValueNetwork.settings_class, settings.values()), targets_of(self.splits.train).values_nk
        return ValueNetwork(encoder, own, self.classes(), truth_nk, self.readout)

    def count_scored(self, settings: Settings, scorings: int) -> tuple[int, int]:
        train, val, test = (len(side or ()) for side in (self.splits.train, self.splits.val, self.splits.test))
        if self.splits.folds:  # each fold fits a head, and is scored twice
            return (len(self.splits.folds) + 2) * train + test, test
        return min(train, MOST_FOR_CHOOSING) + scorings * val + test, val + test

    def build_monitor(self, settings: Settings) -> ValueMonitor:
        return ValueMonitor(self, settings, self.scoring, lambda: self.readout, self.fit_head, self.on_joined_encoder)

    def start_head(self, model: Any, weights: Weights, source: Source, settings: Settings) -> None:
        self.readout = fit_start(self.fit_head, model, self.build_predictor(settings), source).readout

    def starts_as_a_model(self, settings: Settings) -> bool:
        return not settings.run.starts_untrained

    def prefers_start(self, start_scores: Metrics, scores: Metrics) -> bool:
        linear, trained = start_scores.get(f"linear_{self.scoring.name}"), scores.get(f"val_{self.scoring.name}")
        if linear is None:
            return bool(start_scores.get("joined"))  # with no score, nothing shows that one network does better
        return trained is None or self.scoring.sign * (trained - linear) < 0

    # Using a model.

    def build_head(self, weights: Weights, encoder: nn.Module) -> ValueHead:
        return ValueHead(weights, self.readout_class.from_extras(weights.extras))

    def score(self, model: Model, source: Source) -> Metrics:
        indices_n, answers, head = _answer(model, source)
        return self.scoring.scores(answers, source.subset(indices_n), head.readout)

    def predict(self, model: Model, source: Source, asked: UserFlags) -> Any:
        if name := next((name for name in self.unused_in_predict if asked.get(name)), None):
            raise UserError(f"--{name} is not for a model of {IN_WORDS[str(self.target)]}. Leave it out.")
        if "out" in asked and dist.on_master(Path(asked["out"]).is_dir):
            check_outputs([Output(Path(asked["out"]), written_tables.is_own)], asked)
        indices_n, answers, head = _answer(model, source)
        model.release()
        source = source.subset(indices_n)
        scores = model.predictor.finish("predict", self._score_known(answers, source, head, asked))
        paths = [source.name(index) for index in range(len(source))]
        found, table = self.predictions(paths, answers, head, scores, asked)
        if "out" in asked:
            body = ([spreadsheet.path_cell(path), *own] for path, own in zip(paths, table.cells))
            rows = itertools.chain([["path", *table.header]], body)
            dist.on_master(lambda: written_tables.write(Path(asked["out"]), rows, table.ends_in_decimal))
            log.info(f"Wrote {len(paths):,} predictions to {asked['out']}")
        return found

    def _score_known(self, answers: Answers, source: Source, head: ValueHead, asked: UserFlags) -> Metrics:
        labelled = self.known_targets(source, head.classes, asked)
        if labelled is None or not len(known := np.flatnonzero(targets_of(labelled).is_known())):
            return {}
        [scored], _ = with_groups([labelled.subset(known)], data_settings(asked))
        if found := self.scoring.scores({name: rows[known] for name, rows in answers.items()}, scored, head.readout):
            images = "labelled images, including any that it learned from"
            log.info(printable(self.scoring.judge(prefixed("predict", found), "predict", images).headline))
        return found


def _answer(model: Model, source: Source) -> tuple[np.ndarray, Answers, ValueHead]:
    """The indices of the readable images, and their answers. Collective."""
    head = model.head
    assert isinstance(head, ValueHead)
    found = join(model.features(source, lambda features_bd: {"outputs": head.linear(features_bd)}))
    return found["indices"].numpy(), head.readout.answers(found["outputs"].numpy()), head
