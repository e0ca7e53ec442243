"""A head on a frozen encoder: what `linear` makes, and what `finetune` starts from."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from diptych import dist
from diptych.data.progress import with_progress
from diptych.data.sources.source import Source
from diptych.data.targets import targets_of
from diptych.engine.evaluation.features import effective_rank, store_features
from diptych.engine.evaluation.probe import MOST_FOR_CHOOSING, Examples, LinearHead
from diptych.engine.evaluation.sampling import stratified_sample
from diptych.engine.evaluation.splits import ScoringSplit, groups_of
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Predictor, join
from diptych.engine.tasks.shared.values.readout import Answers, Readout, pooled
from diptych.models.backbones.features import with_features
from diptych.utils.files import writable_folder

log = logging.getLogger("diptych")

RANK_IMAGES = 50_000


@dataclass(frozen=True)
class FittedHead:
    head: LinearHead
    readout: Readout  # calibrated on the training images, each by a head that was fitted without it
    decay: float

    def answers(self, examples: Examples) -> Answers:
        return self.readout.answers(self.head.logits(examples).numpy())


FitHead = Callable[[Examples, np.ndarray], FittedHead]  # the second has the targets of all rows of the features


@dataclass(frozen=True)
class FrozenFit:
    fitted: FittedHead
    train_images: int
    effective_rank: float
    # Of the held-out side, or else of the training side, each answered by a head that has not seen it.
    scored_indices_n: np.ndarray
    answers: Answers  # empty where no honest score exists


def examples_of(features_nd: np.ndarray, source: Source) -> tuple[Examples, np.ndarray]:
    """With their targets. Their labels are the source's strata."""
    return Examples.of(features_nd, source.labels, groups_of(source), 0), targets_of(source).values_nk


def fit_frozen(fit_head: FitHead, model: Model, split: ScoringSplit, scratch_folder: str | None = None) -> FrozenFit:
    """The features wait in a nameless file on the disk of `scratch_folder`. Collective."""
    folder = dist.on_master(lambda: writable_folder(scratch_folder or tempfile.gettempdir()))
    train_nd, readable_n = store_features(model.features(split.train), folder)
    val_nd, scored_n = store_features(model.features(split.val), folder) if split.val else (train_nd, readable_n)

    def fit_on_master() -> FrozenFit:
        train, truth_nk = examples_of(train_nd, split.train.subset(readable_n))
        fitted = fit_head(train, truth_nk)
        rank = effective_rank(torch.tensor(val_nd[:: 1 + len(val_nd) // RANK_IMAGES]))
        if split.val:
            answers = fitted.answers(examples_of(val_nd, split.val.subset(scored_n))[0])
            return FrozenFit(fitted, len(readable_n), rank, scored_n, answers)
        # Each fold makes all its own choices, so that no scored image has had a say in them.
        parts = []
        for left_out_n in (fold[readable_n] for fold in with_progress(split.folds, "Cross-validating", "folds")):
            scored = np.flatnonzero(left_out_n & np.isin(readable_n, split.cross_validated_rows()))
            if len(scored) and not left_out_n.all():
                of_fold = fit_head(train.subset(~left_out_n), truth_nk)
                parts.append((readable_n[scored], of_fold.answers(train.subset(scored))))
        return FrozenFit(fitted, len(readable_n), rank, *(pooled(parts) if parts else (readable_n[:0], {})))

    return dist.on_master(fit_on_master)


def fit_start(fit_head: FitHead, network: Any, predictor: Predictor, source: Source) -> FittedHead:
    """Give a `ValueNetwork` the head that `linear` would fit. Collective.

    A random head's gradients would spoil the features (Kumar and others, 2022).
    """
    sample = source.subset(stratified_sample(source.labels, MOST_FOR_CHOOSING))
    found = join(predictor.checked_run(with_features(network.encoder, network.features), sample))
    sample = sample.subset(found["indices"].numpy())
    fitted = dist.on_master(lambda: fit_head(*examples_of(found["features"].numpy(), sample)))
    network.head.load_state_dict({"weight": fitted.head.weight_cd, "bias": fitted.head.bias_c})
    log.info(f"The head starts as a linear one that was fitted on {len(sample):,} images.")
    return fitted
