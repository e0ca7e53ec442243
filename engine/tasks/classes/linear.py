"""A linear classifier on a frozen encoder: what `linear` makes, and what `finetune` starts from."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych import dist
from diptych.data.sources.source import Source
from diptych.engine.evaluation import confidence
from diptych.engine.evaluation.features import effective_rank, store_features
from diptych.engine.evaluation.pool import Pool
from diptych.engine.evaluation.probe import Examples, Fit, cross_validated_logits, fit_head, fit_path
from diptych.engine.evaluation.sampling import stratified_sample
from diptych.engine.evaluation.splits import ScoringSplit, groups_of
from diptych.engine.evaluation.with_pool import PooledProbe
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import none_readable
from diptych.engine.store.weights import Weights
from diptych.models.weights.folding import State
from diptych.utils.files import writable_folder

RANK_IMAGES = 50_000


@dataclass(frozen=True)
class LinearClassifier:
    head: State  # which gives calibrated logits
    classes: list[str]
    extras: dict[str, Any]
    decay: float
    train_images: int
    effective_rank: float
    # Of the scored images of the held-out side, or else of the training side, each by a head that has not seen it.
    scored_indices_n: np.ndarray
    logits_nc: Tensor | None  # None where no honest score exists
    findings: list[str] = field(default_factory=list)  # sentences for the report
    uses_pool: bool = False
    # With a pool, for what is to learn from this classifier: see `PooledProbe.guesses`. The columns are the images of
    # the training side and then those of the pool.
    guesses_fn: np.ndarray | None = None

    def on(self, weights: Weights) -> Weights:
        """The whole model, given the weights of the encoder that it was fitted on."""
        head: dict[str, Any] = {"task": "classes", "classes": self.classes, "head": self.head, "extras": self.extras}
        return replace(weights, method="linear", **head)


def fit_linear(
    model: Model, split: ScoringSplit, scratch_folder: str | None = None, taught_fn: np.ndarray | None = None
) -> LinearClassifier:
    """The features wait in a nameless file on the disk of `scratch_folder`. Collective.

    `taught_fn` has the `guesses_fn` of a teacher that was fitted on the same split. The head then learns those.
    """
    folder = dist.on_master(lambda: writable_folder(scratch_folder or tempfile.gettempdir()))
    classes = split.train.classes

    def examples_of(side: Source) -> tuple[Examples, np.ndarray]:
        """Those that have a label, and the indices of all that are readable."""
        features_nd, readable_n = store_features(model.features(side), folder)
        side = side.subset(readable_n)
        rows = np.flatnonzero(side.labels >= 0)
        return Examples(features_nd, side.labels, groups_of(side), len(classes), rows), readable_n

    images = split.train.followed_by(split.pool) if split.pool else split.train
    train, readable_n = examples_of(images)
    if not len(train.rows):
        raise none_readable(split.train)
    labelled_n = readable_n[train.rows]
    val, scored_n = examples_of(split.val) if split.val else (None, labelled_n)
    folds = [fold[labelled_n] for fold in split.folds]

    def fit_on_master() -> LinearClassifier:
        if taught_fn is not None:
            found = _fit_on_guesses(train, classes, val, folds, taught_fn[:, readable_n])
        else:
            pool = Pool(train.features_nd) if len(train.rows) < len(readable_n) else None
            found = fit_on_features(train, classes, val, folds, pool)
        is_scored_n = np.isin(scored_n, split.cross_validated_rows()) if split.folds else np.ones(len(scored_n), bool)
        logits_nc, guesses_fn = None if found.logits_nc is None else found.logits_nc[is_scored_n.tolist()], None
        if found.guesses_fn is not None:
            guesses_fn = np.full((len(found.guesses_fn), len(images)), -1)
            guesses_fn[:, readable_n] = found.guesses_fn
        return replace(found, scored_indices_n=scored_n[is_scored_n], logits_nc=logits_nc, guesses_fn=guesses_fn)

    return dist.on_master(fit_on_master)


def fit_on_features(
    train: Examples,
    classes: list[str],
    val: Examples | None = None,
    folds: Sequence[np.ndarray] = (),
    pool: Pool | None = None,
) -> LinearClassifier:
    """`pool` is made of all rows of the matrix of which `train` has the labelled ones."""
    if pool is None:
        return _completed(fit_head(train), train, classes, val, cross_validated_logits(train, folds) if folds else None)
    pooled = PooledProbe(train, pool)
    found = _completed(pooled.fit(), train, classes, val, pooled.cross_validated_logits(folds) if folds else None)
    return replace(found, findings=[pooled.describe()], uses_pool=pooled.uses_pool, guesses_fn=pooled.guesses(folds))


def _fit_on_guesses(
    train: Examples, classes: list[str], val: Examples | None, folds: Sequence[np.ndarray], guesses_fn: np.ndarray
) -> LinearClassifier:
    """Each fold learns from a teacher that has not seen it, so the score is as honest as the teacher's."""
    every, *of_folds = (replace(train, labels_n=row_n, rows=np.flatnonzero(row_n >= 0)) for row_n in guesses_fn)
    fit, logits_nc = fit_head(every), torch.zeros(len(train.rows), len(classes))
    for fold, taught in zip(folds, of_folds):
        logits_nc[fold] = fit_path(taught, [fit.decay])[0].logits(train.subset(fold))
    if folds:  # the confidence then follows the true labels, and not the teacher's
        is_scored_n = np.any(folds, axis=0)
        fit = replace(fit, unseen_logits_nc=logits_nc[is_scored_n], unseen_labels_n=train.labels[is_scored_n])
    elif val:
        fit = replace(fit, unseen_logits_nc=logits_nc[:0], unseen_labels_n=train.labels[:0])
    return _completed(fit, train, classes, val, logits_nc if folds else None)


def _completed(
    fit: Fit, train: Examples, classes: list[str], val: Examples | None, cross_validated_nc: Tensor | None
) -> LinearClassifier:
    temperature = _temperature_with(val, train, fit) if val else fit.temperature
    logits_nc = fit.head.logits(val) if val else cross_validated_nc
    ranked = val or train
    return LinearClassifier(
        fit.head.state_dict(temperature),
        classes,
        _extras(train, val),
        fit.decay,
        len(train.rows),
        effective_rank(torch.tensor(ranked.features_nd[ranked.rows[:: 1 + len(ranked.rows) // RANK_IMAGES]])),
        np.arange(len((val or train).rows)),
        None if logits_nc is None else logits_nc / temperature,
    )


def _temperature_with(val: Examples, train: Examples, fit: Fit) -> float:
    """From all images that a head has not seen. It changes no label, so the held-out side's score stays unbiased."""
    known_n = torch.from_numpy(np.isin(val.labels, train.labels))
    logits_nc = torch.cat([fit.unseen_logits_nc, fit.head.logits(val)[known_n]])
    return confidence.calibrate(logits_nc, torch.cat([fit.unseen_labels_n, val.labels[known_n]]))[0]


def _extras(train: Examples, val: Examples | None) -> dict[str, Any]:
    def sample(side: Examples) -> tuple[Tensor, Tensor]:
        some = side.subset(stratified_sample(side.labels.numpy(), confidence.REFERENCE_IMAGES))
        return torch.from_numpy(np.concatenate(list(some.blocks()))), some.labels

    return {"reference": confidence.make_reference(*sample(train), sample(val)[0] if val else None)}
