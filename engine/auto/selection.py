"""Which candidates are joined, and a score for that choice which the choosing does not flatter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from diptych.engine.evaluation import few_labels
from diptych.engine.evaluation.sampling import FEW_IN_GROUPS, fold_masks
from diptych.engine.store.run.search_file import Candidate

LABELS_PER_CLASS = 10
MOST_DRAWN = 400  # images in one fit
DRAWS, DRAWS_IN_A_FOLD = 16, 6  # for up to ten classes
FOLDS = 4
# A part that scores this many points under the best gets 1/e of its weight. A smooth rule like this one is steadier
# than a search over all weights, which on a few hundred labels would mostly fit their noise.
POINTS_PER_FACTOR_E = 8.0
LEAST_WEIGHT = 0.25  # a part that deserves less is not worth its time
# But what was trained here keeps a weight while it is within these points. A small network costs next to nothing, and
# sees other things than a download, so it helps even from far behind.
TRAINED_WEIGHT, TRAINED_WITHIN = 0.3, 25.0
# A join is the safer bet, so leaving parts out must gain more than chance would. That is about so many points, divided
# by the root of the number of labelled images.
NOISE_POINTS, LEAST_LEAD = 25.0, 1.0
CHEAP_SPEED = 5.0  # times the best part's. A frozen network that is slower must show what it adds

Repeats = dict[str, int]  # by the candidate's name


class Labels(NamedTuple):
    """Of the images that the candidates are scored on."""

    labels_n: np.ndarray
    groups_n: np.ndarray

    def subset(self, rows: np.ndarray) -> "Labels":
        return Labels(self.labels_n[rows], self.groups_n[rows])

    def draw(self, per_class: int, usual_draws: int, seed: int) -> list[np.ndarray]:
        has_groups = len(np.unique(self.groups_n)) < (1 - FEW_IN_GROUPS) * len(self.groups_n)
        draws = few_labels.count_draws(self.labels_n, usual_draws)
        return few_labels.draw_labels(self.labels_n, per_class, draws, seed, self.groups_n if has_groups else None)


def cross_validated(kernel: Tensor, known: Labels, rows: np.ndarray | None = None) -> float:
    """Among `rows`, the accuracy of classifiers fitted on a few of each class and scored on the other groups."""
    if rows is not None:
        kernel, known = kernel[rows][:, rows], known.subset(rows)
    drawn = known.draw(labels_per_class(known.labels_n), DRAWS if rows is None else DRAWS_IN_A_FOLD, seed=0)
    return few_labels.mean_accuracy(few_labels.right_answers(kernel, *known, drawn))


def labels_per_class(labels_n: np.ndarray) -> int:
    """Half of a typical class is kept to score on."""
    counts = np.unique(labels_n, return_counts=True)[1]
    return int(np.clip(min(np.median(counts) // 2, MOST_DRAWN // len(counts)), 1, LABELS_PER_CLASS))


def choose(candidates: Sequence[Candidate], known: Labels) -> Repeats:
    """The parts of the encoder: one form of each network, weighted by its score."""
    return _choose_by({candidate.name: candidate.score or 0.0 for candidate in candidates}, candidates, known, None)


def may_join(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    """Beside a continued network, its start must have the same size, at which the two share their frozen blocks."""
    return all(other.size == candidate.size for other in others if other.start == candidate.source)


def closing_work(known: Labels, networks: int) -> float:
    """How many times as long as one candidate's score `choose` and `nested_answers` take together."""
    usual, in_a_fold = (few_labels.count_draws(known.labels_n, draws) for draws in (DRAWS, DRAWS_IN_A_FOLD))
    return 3 + FOLDS * (networks + 7) * in_a_fold / usual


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


def nested_answers(candidates: Sequence[Candidate], known: Labels) -> tuple[dict[str, np.ndarray], float]:
    """(draws, images) of 0 and 1 for the "result", raw "pixels", and the best "download" and "given" weights.

    Each image is scored by an encoder that was chosen, and a classifier that was fitted, without its fold. Also
    returns the share of the other folds' labels that one draw takes.
    """
    networks = [candidate for candidate in candidates if candidate.kind != "pixels"]
    per_class, draws = labels_per_class(known.labels_n), few_labels.count_draws(known.labels_n, DRAWS_IN_A_FOLD)
    answers: dict[str, np.ndarray] = {}
    for scored in fold_masks(*known, FOLDS):
        others = np.flatnonzero(~scored)
        scores = {candidate.name: cross_validated(_kernel(candidate), known, others) for candidate in networks}
        kernels = {"result": joined_kernel(_choose_by(scores, networks, known, others), networks)}
        for kind in ("pixels", "download", "given"):
            if of_kind := [candidate for candidate in candidates if candidate.kind == kind]:
                kernels[kind] = _kernel(max(of_kind, key=lambda candidate: scores.get(candidate.name, 0.0)))
        drawn = [others[rows] for rows in few_labels.draw_labels(known.labels_n[others], per_class, draws, seed=1)]
        for name, kernel in kernels.items():
            right_rn = few_labels.right_answers(kernel, *known, drawn)
            answers.setdefault(name, np.empty_like(right_rn))[:, scored] = right_rn[:, scored]
    return answers, len(drawn[0]) / len(others)


def _choose_by(
    scores: dict[str, float], candidates: Sequence[Candidate], known: Labels, rows: np.ndarray | None
) -> Repeats:
    ranked = sorted(candidates, key=lambda candidate: scores[candidate.name])
    best = ranked[-1]
    joinable = [candidate for candidate in ranked if may_join(candidate, candidates)]
    # A trained network joins with all its layers, since choosing among its forms would mostly fit noise.
    forms = sorted(joinable, key=lambda candidate: candidate.features == "both")
    best_forms = {candidate.source: candidate for candidate in forms}.values()  # a later entry replaces a worse one
    *weaker, leader = sorted(best_forms, key=lambda form: scores[form.name])
    weights = {form.name: _weight(form, behind=scores[leader.name] - scores[form.name]) for form in best_forms}
    weights = {name: weight for name, weight in weights.items() if weight >= LEAST_WEIGHT}
    clear_lead = max(LEAST_LEAD, NOISE_POINTS / math.sqrt(len(known.labels_n if rows is None else rows)))

    def score_of(parts: dict[str, float]) -> float:
        return cross_validated(joined_kernel(to_repeats(parts, candidates), candidates), known, rows)

    joined_score = score_of(weights)
    for form in weaker:
        if form.kind != "trained" and form.name in weights:
            others = {name: weight for name, weight in weights.items() if name != form.name}
            is_cheap = form.source != leader.start and form.images_per_sec >= CHEAP_SPEED * leader.images_per_sec
            if (others_score := score_of(others)) >= joined_score + (clear_lead if is_cheap else 0.0):
                weights, joined_score = others, others_score
    return {best.name: 1} if joined_score < scores[best.name] - clear_lead else to_repeats(weights, candidates)


def _weight(candidate: Candidate, behind: float) -> float:
    least = TRAINED_WEIGHT if candidate.kind == "trained" and behind <= TRAINED_WITHIN else 0.0
    return max(least, math.exp(-behind / POINTS_PER_FACTOR_E))


def _kernel(candidate: Candidate) -> Tensor:
    if candidate.kernel is None:
        raise ValueError(f"{candidate.name} was tried without labels")
    return candidate.kernel
