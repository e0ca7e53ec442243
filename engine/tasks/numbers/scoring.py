"""The mean absolute error, R², the intervals' coverage and, for grades, kappa. Also the verdict and the report."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.targets import targets_of
from diptych.engine.evaluation.intervals import CROSS_VALIDATED_VARIANCE, resampled_margin, share_interval
from diptych.engine.evaluation.sampling import SPLIT_SEED
from diptych.engine.evaluation.scores import Metrics, counted, describe, figure, with_interval
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.evaluation.verdict import FEWEST_IMAGES, Verdict
from diptych.engine.report.history import Row
from diptych.engine.tasks.numbers.readout import NumberReadout
from diptych.engine.tasks.shared.values.readout import Answers
from diptych.engine.tasks.shared.values.scoring import SHOWN_MISTAKES, Scoring, picture

GAIN_THAT_MATTERS = 0.1  # of the constant's error; "no better" rules out a gain of this size
SHOWN_POINTS = 1000


class NumberScoring(Scoring):
    name, sign = "mae", -1

    def main_score(self, answers: Answers, source: Source) -> Callable[[np.ndarray], float]:
        errors_n = np.abs(answers["value"] - targets_of(source).values_nk)[:, 0]
        return lambda counts_n: float(np.average(errors_n, weights=counts_n))

    def scores(
        self, answers: Answers, source: Source, readout: NumberReadout, cross_validated: bool = False
    ) -> Metrics:
        truth_n, groups_n = targets_of(source).values_nk[:, 0], groups_of(source)
        values_n, lows_n, highs_n = (answers[name][:, 0] for name in ("value", "low", "high"))
        factor = CROSS_VALIDATED_VARIANCE if cross_validated else 1.0

        def interval(name: str, score_of: Callable[[np.ndarray], float], least: float, most: float) -> Metrics:
            score, margin = resampled_margin(score_of, groups_n, factor)
            ends = (score, max(score - margin, least), min(score + margin, most))
            return with_interval(name, ends) if math.isfinite(score) else {}

        found = interval("mae", self.main_score(answers, source), 0.0, math.inf)
        found |= interval("r2", lambda counts_n: r_squared(values_n, truth_n, counts_n), -math.inf, 1.0)
        if readout.grades:
            between = np.convolve(readout.grades, [0.5, 0.5], "valid")
            given_n, true_n = np.searchsorted(between, values_n), np.searchsorted(between, truth_n)
            found |= interval("kappa", lambda counts_n: quadratic_kappa(given_n, true_n, counts_n), -1.0, 1.0)
        is_inside_n = (lows_n <= truth_n) & (truth_n <= highs_n)
        found |= with_interval("coverage", share_interval(is_inside_n.astype(float), groups_n, None, factor))
        constant = float(np.abs(truth_n - np.median(truth_n)).mean())
        return found | counted(groups_n) | {"constant_mae": constant, "interval_margin": readout.margin}

    def judge(self, found: Row, prefix: str, images: str) -> Verdict:
        constant, low, high = (found[f"{prefix}_{name}"] for name in ("constant_mae", "mae_low", "mae_high"))
        guess = f"Always giving the median would be off by {figure('mae', constant)}."
        verdict = Verdict(
            "too few labels", f"The mean absolute error is {describe(found, prefix, 'mae', images)}. {guess}"
        )
        if found[f"{prefix}_images"] >= FEWEST_IMAGES and (high < constant or low > (1 - GAIN_THAT_MATTERS) * constant):
            verdict.kind = "better" if high < constant else "no better"
        uncounted = {name: value for name, value in found.items() if name != f"{prefix}_images"}
        verdict.findings.append(
            f"The 90% intervals reach {figure('mae', found[f'{prefix}_interval_margin'])} to each side. They hold "
            f"{describe(uncounted, prefix, 'coverage')} of the truths."
        )
        sentences = {
            "r2": "R² is {}, where a constant has 0.",
            "kappa": "With the nearest grade, quadratic kappa is {}.",
        }
        for name, sentence in sentences.items():
            if f"{prefix}_{name}" in found:
                verdict.findings.append(sentence.format(describe(uncounted, prefix, name)))
        if verdict.kind != "better":
            verdict.advice.append("Label more images, of other patients, parts or scenes, or try another encoder.")
        return verdict

    def report_data(
        self, answers: Answers, source: Source, readout: NumberReadout, pixels: PixelFormat
    ) -> dict[str, Any]:
        """The points lie in a square from 0 to 1, with the truth to the right and the answer upwards."""
        truth_n, values_n = targets_of(source).values_nk[:, 0], answers["value"][:, 0]
        is_inside_n = (answers["low"][:, 0] <= truth_n) & (truth_n <= answers["high"][:, 0])
        least, most = min(truth_n.min(), values_n.min()), max(truth_n.max(), values_n.max())
        rng, span = np.random.default_rng(SPLIT_SEED), float(most - least) or 1.0
        across_n = (truth_n - least) / span + rng.uniform(-0.025, 0.025, len(source)) * bool(readout.grades)
        points = [
            [
                round(float(across_n[index]), 3),
                round(float(values_n[index] - least) / span, 3),
                bool(is_inside_n[index]),
            ]
            for index in rng.permutation(len(source))[:SHOWN_POINTS]
        ]
        mistakes = [
            picture(source, int(index), pixels) | {"truth": f"{truth_n[index]:g}", "value": f"{values_n[index]:.4g}"}
            for index in np.argsort(-np.abs(values_n - truth_n), kind="stable")[:SHOWN_MISTAKES]
        ]
        plot = {"name": targets_of(source).names[0], "ends": [f"{least:.4g}", f"{most:.4g}"], "points": points}
        return {"plot": plot | {"has_grades": bool(readout.grades)}, "mistakes": mistakes}


def r_squared(values_n: np.ndarray, truth_n: np.ndarray, counts_n: np.ndarray) -> float:
    """NaN if the truths are all alike."""
    if not np.ptp(truth_n[counts_n > 0]):
        return math.nan
    variance = np.average(np.square(truth_n - np.average(truth_n, weights=counts_n)), weights=counts_n)
    return float(1 - np.average(np.square(values_n - truth_n), weights=counts_n) / variance)


def quadratic_kappa(given_n: np.ndarray, true_n: np.ndarray, counts_n: np.ndarray) -> float:
    """Of grades that are numbered in their order. NaN if the truths are all alike."""
    if not np.ptp(true_n[counts_n > 0]):
        return math.nan
    given, true, given_square, true_square, product = np.average(
        [given_n, true_n, given_n**2, true_n**2, given_n * true_n], axis=1, weights=counts_n
    )
    return float(1 - (given_square + true_square - 2 * product) / (given_square + true_square - 2 * given * true))
