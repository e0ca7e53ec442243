"""The model that learns as labels arrive: its suggestions, its score, its doubts, and what it wants labelled next."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from diptych.engine.evaluation import scores
from diptych.engine.evaluation.pool import Pool
from diptych.engine.evaluation.probe import Examples
from diptych.engine.evaluation.sampling import FOLDS, place_in_class
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import folds_of_unpicked
from diptych.engine.evaluation.with_pool import PooledProbe
from diptych.engine.labelling.choosing import Choice, choose
from diptych.engine.tasks.classes.linear import LinearClassifier, fit_on_features

# The share of the errors that twice the labels leave: what is usual, how many errors that counts as, and the least.
USUAL_REMAINDER, USUAL_ERRORS, LEAST_REMAINDER = 0.8, 10, 0.6


class Doubt(NamedTuple):
    row: int
    likelier: int  # the class that a model gives it which has not seen its label
    ratio: float  # that model's probability of the given label, over its highest


@dataclass(frozen=True)
class Progress:
    probabilities_nc: np.ndarray | None = None  # None until two classes have labels
    scores: Metrics = field(default_factory=dict)  # empty where no honest score exists
    sentences: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)  # of all labels, the likeliest to be wrong first


class Learner:
    """Over all images, labelled or not. `labels_n` is always -1 where there is no label."""

    def __init__(self, features_nd: np.ndarray, groups_n: np.ndarray, seed: int = 0) -> None:
        self.features_nd = features_nd
        self.groups_n = groups_n
        self.seed = seed
        self.pool = Pool(features_nd)
        self.directions_nk = self.pool.directions_nk

    def learn(self, labels_n: np.ndarray, is_picked_n: np.ndarray, classes: list[str]) -> Progress:
        """On the main components alone, which is quicker than `classifier` and nearly the same."""
        rows = np.flatnonzero(labels_n >= 0)
        if len(np.unique(labels_n[rows])) < 2:
            return Progress(sentences=["The model starts to learn once two classes have labels."])
        labelled = Examples(self.pool.components_nk, labels_n, self.groups_n, len(classes), rows, are_components=True)
        probe = PooledProbe(labelled, self.pool)
        logits_nc = probe.logits_without(np.zeros(len(rows), bool), np.arange(len(labels_n)))
        found = _score(probe, is_picked_n[rows])
        if found:
            score = scores.describe_accuracy(scores.prefixed("own", found), "own", "images that no model picked")
        else:
            score = "There is no honest score yet, since too few of the labelled images were drawn at random."
        return Progress(logits_nc.softmax(1).numpy(), found, [score, *_outlook(probe, found)], _doubts(probe))

    def choose(self, count: int, progress: Progress, is_taken_n: np.ndarray, is_picked_n: np.ndarray) -> list[Choice]:
        """`is_taken_n` has the rows that are in the list already, with or without a label."""
        rng = np.random.default_rng([self.seed, int(is_taken_n.sum())])
        return choose(self.directions_nk, self.groups_n, progress.probabilities_nc, is_taken_n, is_picked_n, count, rng)

    def classifier(self, labels_n: np.ndarray, is_picked_n: np.ndarray, classes: list[str]) -> LinearClassifier:
        """As `linear --labels` fits it."""
        labelled = Examples(self.features_nd, labels_n, self.groups_n, len(classes), np.flatnonzero(labels_n >= 0))
        return fit_on_features(labelled, classes, pool=self.pool)


def _score(probe: PooledProbe, is_picked_m: np.ndarray) -> Metrics:
    labelled = probe.labelled
    groups_m = labelled.groups_n[labelled.rows]
    folds = folds_of_unpicked(groups_m, is_picked_m, FOLDS) if is_picked_m.any() else probe.folds
    if not folds:
        return {}
    right_m = (probe.cross_validated_logits(folds).argmax(1) == labelled.labels).double().numpy()
    fair_m = ~is_picked_m
    return scores.accuracy(right_m[fair_m], labelled.labels.numpy()[fair_m], groups_m[fair_m], cross_validated=True)


def _outlook(probe: PooledProbe, found: Metrics) -> list[str]:
    """Errors tend to fall by the same factor at each doubling of the labels, so the last one tells of the next."""
    if not probe.is_checked_m.any():
        return []
    labelled, labels_m = probe.labelled, probe.labelled.labels
    is_dropped_m = place_in_class(labels_m.numpy(), seed=0) % 2 == 1
    errors_of_half = 0
    for fold in probe.folds:
        checked = fold & probe.is_checked_m
        answers = probe.logits_without(fold | is_dropped_m, labelled.rows[checked]).argmax(1)
        errors_of_half += int((answers != labels_m[checked]).sum())
    errors = int((probe.unseen_logits().argmax(1) != labels_m)[probe.is_checked_m].sum())
    remainder = np.clip((errors + USUAL_REMAINDER * USUAL_ERRORS) / (errors_of_half + USUAL_ERRORS), LEAST_REMAINDER, 1)
    # The labelled images are no fair sample, so the error on all images is taken from the score, where there is one.
    error = 100 * errors / probe.is_checked_m.sum()
    if found:
        error = (found["images"] * (100 - found["top1"]) + USUAL_ERRORS * error) / (found["images"] + USUAL_ERRORS)
    gain = error * (1 - remainder)
    brings = "less than a point" if gain < 1 else f"about {gain:.0f} point{'s' * (round(gain) > 1)}"
    return [f"Another {len(labels_m):,} labels are likely to add {brings}, judging by what the last half added."]


def _doubts(probe: PooledProbe) -> list[Doubt]:
    """A label that could not be checked, as the only one of its class, comes last."""
    logits_mc, labels_m = probe.unseen_logits(), probe.labelled.labels
    highest_m, likeliest_m = logits_mc.max(1)
    log_ratios_m = np.where(probe.is_checked_m, logits_mc.gather(1, labels_m[:, None])[:, 0] - highest_m, 0)
    likelier_m = np.where(probe.is_checked_m, likeliest_m, labels_m)
    own_m = np.where(probe.is_checked_m, logits_mc.softmax(1).gather(1, labels_m[:, None])[:, 0], 1)
    return [
        Doubt(int(probe.labelled.rows[place]), int(likelier_m[place]), float(np.exp(log_ratios_m[place])))
        for place in np.lexsort((own_m, log_ratios_m))
    ]
