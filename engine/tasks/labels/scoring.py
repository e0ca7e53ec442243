"""mAP and macro F1, the verdict on them, and what the report shows.

A label is scored on the images of which it is known, and only if some of them have it and some do not.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.targets import targets_of
from diptych.engine.evaluation.intervals import CROSS_VALIDATED_VARIANCE, resampled_margin, share_interval
from diptych.engine.evaluation.scores import Metrics, counted, describe, describe_weakest, with_interval
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.history import Row
from diptych.engine.report.verdict import against_guessing
from diptych.engine.tasks.labels.readout import LabelReadout
from diptych.engine.tasks.shared.values.readout import Answers
from diptych.engine.tasks.shared.values.scoring import SHOWN_MISTAKES, Scoring, picture

WEAKEST = 5


class Ranking:
    """The images of which one label is known, from the likeliest to have it."""

    def __init__(self, outputs_n: np.ndarray, truth_n: np.ndarray) -> None:
        known = np.flatnonzero(~np.isnan(truth_n))
        self.rows = known[np.argsort(-outputs_n[known], kind="stable")]
        self.has_r = truth_n[self.rows] == 1
        descending_r = -outputs_n[self.rows]
        self.ends_p = np.searchsorted(descending_r, descending_r[self.has_r], "right") - 1  # ties count as one rank

    def precisions(self, counts_n: np.ndarray) -> np.ndarray:
        """Down to each image that has the label."""
        counts_r = counts_n[self.rows]
        return np.cumsum(counts_r * self.has_r)[self.ends_p] / np.maximum(np.cumsum(counts_r)[self.ends_p], 1)

    def average_precision(self, counts_n: np.ndarray) -> float:
        """In percent, with each image counted so many times. NaN if none that has the label counts."""
        counts_p = counts_n[self.rows[self.has_r]]
        return 100 * float(np.average(self.precisions(counts_n), weights=counts_p)) if counts_p.any() else np.nan


class LabelScoring(Scoring):
    name, sign = "map", 1

    def main_score(self, answers: Answers, source: Source) -> Callable[[np.ndarray], float]:
        rankings = _rankings(answers, source).values()
        return lambda counts_n: _mean([ranking.average_precision(counts_n) for ranking in rankings])

    def scores(self, answers: Answers, source: Source, readout: Any, cross_validated: bool = False) -> Metrics:
        if not (rankings := _rankings(answers, source)):
            return {}
        targets, groups_n, once_n = targets_of(source), groups_of(source), np.ones(len(source))
        factor = CROSS_VALIDATED_VARIANCE if cross_validated else 1.0
        truth_nk, given_nk = targets.values_nk[:, list(rankings)], answers["margins"][:, list(rankings)] > 0
        hits_nk, errors_nk = given_nk & (truth_nk == 1), ~np.isnan(truth_nk) & (given_nk != (truth_nk == 1))

        def macro_f1(counts_n: np.ndarray) -> float:
            hits_k, errors_k = counts_n @ hits_nk, counts_n @ errors_nk
            return _mean([200 * hits / (2 * hits + errors) for hits, errors in zip(hits_k, errors_k) if hits + errors])

        # Resampling finds no doubt in a perfect score. So the interval is at least that of a share of the images that
        # have a label (Boyd and others, 2013).
        rows_p = np.concatenate([ranking.rows[ranking.has_r] for ranking in rankings.values()])
        weights_p = np.concatenate([np.full(own.has_r.sum(), 1 / own.has_r.sum()) for own in rankings.values()])

        def interval(score_of: Callable[[np.ndarray], float]) -> tuple[float, float, float]:
            score, margin = resampled_margin(score_of, groups_n, factor)
            _, low, high = share_interval(np.full(len(rows_p), score / 100), groups_n[rows_p], weights_p, factor)
            return score, max(min(low, score - margin), 0.0), min(max(high, score + margin), 100.0)

        return (
            with_interval("map", interval(self.main_score(answers, source)))
            | with_interval("macro_f1", interval(macro_f1))
            | counted(groups_n)
            | {"constant_map": 100 * _mean([ranking.has_r.mean() for ranking in rankings.values()])}
            | {"unscored_labels": len(targets.names) - len(rankings)}
            | {f"ap_{targets.names[label]}": ranking.average_precision(once_n) for label, ranking in rankings.items()}
        )

    def judge(self, found: Row, prefix: str, images: str) -> Verdict:
        guess = f"Giving every image the same answer would score {found[f'{prefix}_constant_map']:.1f}%."
        headline = f"The labels' mAP is {describe(found, prefix, 'map', images)}. {guess}"
        verdict = Verdict(against_guessing(found, prefix, "map"), headline)
        of_label = f"{prefix}_ap_"
        aps = {name.removeprefix(of_label): value for name, value in found.items() if name.startswith(of_label)}
        uncounted = {name: value for name, value in found.items() if name != f"{prefix}_images"}
        verdict.findings = [
            f"At each label's threshold, the macro F1 is {describe(uncounted, prefix, 'macro_f1')}.",
            f"The weakest labels: {describe_weakest(aps, 'AP', WEAKEST)}.",
        ]
        if unscored := found[f"{prefix}_unscored_labels"]:
            verdict.findings.append(f"{unscored:,} labels are not scored, since all these images or none have them.")
        if verdict.kind != "better":
            verdict.advice.append("Label more images, above all with the rare labels, or try another encoder.")
        return verdict

    def report_data(
        self, answers: Answers, source: Source, readout: LabelReadout, pixels: PixelFormat
    ) -> dict[str, Any]:
        names, truth_nk = targets_of(source).names, targets_of(source).values_nk
        given_nk, rankings = answers["margins"] > 0, _rankings(answers, source)

        def row(label: int) -> dict[str, Any]:
            has_n, given_n = truth_nk[:, label] == 1, given_nk[:, label]
            return {
                "name": names[label],
                "images": int(has_n.sum()),
                "found": int((has_n & given_n).sum()),
                "false": int((given_n & (truth_nk[:, label] == 0)).sum()),
                "ap": rankings[label].average_precision(np.ones(len(source))) if label in rankings else None,
                "threshold": float(expit(readout.thresholds[label])),
            }

        is_wrong_nk = ~np.isnan(truth_nk) & (given_nk != (truth_nk == 1))
        sureness_nk = np.where(is_wrong_nk, np.abs(answers["margins"]), -1.0)
        worst = np.argsort(-sureness_nk.max(1), kind="stable")[: min(SHOWN_MISTAKES, is_wrong_nk.any(1).sum())]
        mistakes = [
            picture(source, int(index), pixels)
            | {"label": names[label], "is_missed": not given_nk[index, label]}
            | {"probability": float(answers["probabilities"][index, label])}
            for index, label in zip(worst, sureness_nk.argmax(1)[worst])
        ]
        return {"labels": [row(label) for label in range(len(names))], "mistakes": mistakes}


def _rankings(answers: Answers, source: Source) -> dict[int, Ranking]:
    """Of the labels that can be scored."""
    pairs = enumerate(zip(answers["outputs"].T, targets_of(source).values_nk.T))
    return {label: Ranking(own_n, truth_n) for label, (own_n, truth_n) in pairs if 0 in truth_n and 1 in truth_n}


def _mean(values: list[float]) -> float:
    finite = [value for value in values if np.isfinite(value)]
    return float(np.mean(finite)) if finite else np.nan
