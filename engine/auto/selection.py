"""Which candidates are joined, and a score for that choice which the choosing does not flatter."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from diptych.engine.evaluation import few_labels
from diptych.engine.store.run.search_file import Candidate

LABELS_PER_CLASS = 10
DRAWS = 16
FOLDS = 4
# A part that scores this many points under the best gets 1/e of its weight. A smooth rule like this one is steadier
# than a search over all weights, which on a few hundred labels would mostly fit their noise.
POINTS_PER_FACTOR_E = 8.0
LEAST_WEIGHT = 0.25  # a part that deserves less is not worth its time
SINGLE_MUST_LEAD_BY = 1.0  # points; within that, a join is the safer bet

Repeats = dict[str, int]  # by the candidate's name


def cross_validated(kernel: Tensor, labels_n: np.ndarray, rows: np.ndarray | None = None) -> float:
    """Among `rows`, the accuracy of classifiers fitted on a few of each class and scored on the others."""
    rows = np.arange(len(labels_n)) if rows is None else rows
    labels_m = labels_n[rows]
    drawn = few_labels.draw_labels(labels_m, labels_per_class(labels_m), DRAWS, seed=0)
    right = few_labels.right_answers(
        few_labels.fit_and_predict(kernel[rows][:, rows], labels_m, drawn), labels_m, drawn
    )
    return 0.0 if np.isnan(right).all() else 100 * float(np.nanmean(right))


def labels_per_class(labels_n: np.ndarray) -> int:
    """Half of a typical class is kept to score on."""
    counts = np.unique(labels_n, return_counts=True)[1]
    return int(np.clip(np.median(counts) // 2, 1, LABELS_PER_CLASS))


def choose(candidates: Sequence[Candidate], labels_n: np.ndarray, rows: np.ndarray | None = None) -> Repeats:
    """The parts of the encoder, by the labels of `rows` alone: each network's best form, weighted by its score."""
    scores = {candidate.name: cross_validated(_kernel(candidate), labels_n, rows) for candidate in candidates}
    return _choose_by(scores, candidates, labels_n, rows)


def to_repeats(weights: dict[str, float], candidates: Sequence[Candidate]) -> Repeats:
    """How often each part's features must stand in the result to give it about that share of them."""
    widths = {candidate.name: candidate.width for candidate in candidates}
    unit = max(widths[name] / max(weight, 0.5) for name, weight in weights.items())  # the width for a weight of 1
    return {name: max(1, round(weight * unit / widths[name])) for name, weight in weights.items()}


def joined_kernel(repeats: Repeats, candidates: Sequence[Candidate]) -> Tensor:
    parts = [candidate for candidate in candidates if candidate.name in repeats]
    widths = [repeats[part.name] * part.width for part in parts]
    weighted = [_kernel(part) * (width / sum(widths)) for part, width in zip(parts, widths)]
    return sum(weighted[1:], weighted[0])


def nested_answers(candidates: Sequence[Candidate], labels_n: np.ndarray) -> tuple[dict[str, np.ndarray], float]:
    """(draws, images) of 0 and 1 for the "result", raw "pixels", and the best "download" and "given" weights.

    Each image is scored by an encoder that was chosen, and a classifier that was fitted, without its fold. Also
    returns the share of the other folds' labels that one draw takes.
    """
    networks = [candidate for candidate in candidates if candidate.kind != "pixels"]
    fold_n = _folds(labels_n)
    answers: dict[str, np.ndarray] = {}
    for fold in np.unique(fold_n):
        others = np.flatnonzero(fold_n != fold)
        scores = {candidate.name: cross_validated(_kernel(candidate), labels_n, others) for candidate in networks}
        kernels = {"result": joined_kernel(_choose_by(scores, networks, labels_n, others), networks)}
        for kind in ("pixels", "download", "given"):
            if of_kind := [candidate for candidate in candidates if candidate.kind == kind]:
                kernels[kind] = _kernel(max(of_kind, key=lambda candidate: scores.get(candidate.name, 0.0)))
        drawn = others[few_labels.draw_labels(labels_n[others], labels_per_class(labels_n), DRAWS, seed=1)]
        for name, kernel in kernels.items():
            right = few_labels.right_answers(few_labels.fit_and_predict(kernel, labels_n, drawn), labels_n, drawn)
            answers.setdefault(name, np.empty_like(right))[:, fold_n == fold] = right[:, fold_n == fold]
    return answers, drawn.shape[1] / len(others)


def _choose_by(
    scores: dict[str, float], candidates: Sequence[Candidate], labels_n: np.ndarray, rows: np.ndarray | None
) -> Repeats:
    ranked = sorted(candidates, key=lambda candidate: scores[candidate.name])
    best = ranked[-1]
    best_forms = {candidate.source: candidate for candidate in ranked}.values()  # a later entry replaces a worse one
    weights = {
        form.name: math.exp((scores[form.name] - scores[best.name]) / POINTS_PER_FACTOR_E) for form in best_forms
    }
    repeats = to_repeats({name: weight for name, weight in weights.items() if weight >= LEAST_WEIGHT}, candidates)
    if cross_validated(joined_kernel(repeats, candidates), labels_n, rows) < scores[best.name] - SINGLE_MUST_LEAD_BY:
        return {best.name: 1}
    return repeats


def _folds(labels_n: np.ndarray) -> np.ndarray:
    """Each class is dealt out evenly over the folds."""
    order = np.lexsort((np.random.default_rng(0).permutation(len(labels_n)), labels_n))
    fold_n = np.empty(len(labels_n), np.int64)
    fold_n[order] = np.arange(len(labels_n)) % FOLDS
    return fold_n


def _kernel(candidate: Candidate) -> Tensor:
    if candidate.kernel is None:
        raise ValueError(f"{candidate.name} was tried without labels")
    return candidate.kernel
