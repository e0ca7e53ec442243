"""Which images a comparison needs, and each encoder's scores on them, all from the same draws of labels."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import torch

from diptych.configs.contenders import PIXELS
from diptych.configs.errors import UserError
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation import few_labels
from diptych.engine.evaluation.scores import Z_95
from diptych.engine.evaluation.splits import SPLIT_SEED, held_out_side, stratified_sample
from diptych.engine.evaluation.verdict import judge_difference
from diptych.engine.results import ComparedWeights
from diptych.engine.store.feature_cache import Features

log = logging.getLogger("diptych")

CURVE = (1, 2, 5, 10, 20, 50)  # labels a class
LABELS_PER_CLASS = 10
POOL_PER_CLASS = 100  # labels are drawn from this many. Draws from a smaller pool overlap, which widens the intervals
SCORED_IMAGES = 2000
DRAWS = 20
MOST_CLASSES = 100
MOST_DRAWN = 2500  # images in one fit, whose cost grows with the cube of that
BATCH_VALUES = 2**23  # numbers in the kernels of the draws that are fitted at once
STANDINGS = {"better": "behind", "no better": "level", "worse": "level", "too few labels": "too few labels"}


@dataclass(frozen=True)
class Sample:
    """The pool that labels are drawn from, then the held-out images."""

    labels_n: np.ndarray
    pool_size: int
    pool_is_scored: bool = False  # a draw is then also scored on the part of the pool that it did not take


@dataclass(frozen=True)
class Ranking:
    entries: list[ComparedWeights]  # the best first
    labels_per_class: int
    scored_images: int
    classes: int


def choose_images(
    sides: Splits, per_class: int | None, most_scored: int, may_score_pool: bool
) -> tuple[Source, Source, Sample]:
    """The pool and the held-out images. They depend on the data alone, so that cached features serve any seed."""
    pool = sides.train
    held_out = held_out_side(sides)
    classes = np.unique(pool.labels)
    if len(classes) > MOST_CLASSES:
        log.warning(f"The comparison uses {MOST_CLASSES} of the {len(classes)} classes, always the same ones.")
        classes = np.random.default_rng(SPLIT_SEED).choice(classes, MOST_CLASSES, replace=False)
        pool, held_out = (side.subset(np.flatnonzero(np.isin(side.labels, classes))) for side in (pool, held_out))
    if per_class and np.minimum(np.bincount(pool.labels), per_class).sum() > MOST_DRAWN:
        raise UserError(
            f"compare fits on at most {MOST_DRAWN:,} images. Give --labels_per_class {MOST_DRAWN // len(classes)} or "
            "less, or use the linear command, which takes any number."
        )
    pool_per_class = max(POOL_PER_CLASS, 2 * (per_class or 0))
    pool = pool.subset(np.sort(few_labels.draw_labels(pool.labels, pool_per_class, 1, SPLIT_SEED)[0]))
    held_out = held_out.subset(stratified_sample(held_out.labels, most_scored))
    pool_is_scored = may_score_pool and len(pool) == len(sides.train) and len(pool) + len(held_out) <= most_scored
    return pool, held_out, Sample(np.concatenate([pool.labels, held_out.labels]), len(pool), pool_is_scored)


def rank(features: Mapping[str, Features], sample: Sample, per_class: int | None, seed: int) -> Ranking:
    """Only images that every encoder could read take part, so that all scores stay paired."""
    kept_n = np.arange(len(sample.labels_n))
    for found in features.values():
        kept_n = np.intersect1d(kept_n, found.indices_n)
    sample = replace(sample, labels_n=sample.labels_n[kept_n], pool_size=int((kept_n < sample.pool_size).sum()))
    pool_m = sample.labels_n[: sample.pool_size]
    class_sizes = np.unique(pool_m, return_counts=True)[1]
    if len(class_sizes) < 2 or sample.pool_size == len(kept_n):
        raise UserError(
            "Too few of the labelled images are readable: compare needs two classes to learn from, and images to "
            "score. The check command gives the reasons."
        )
    per_class, counts = _label_counts(class_sizes, per_class)
    drawn = {count: few_labels.draw_labels(pool_m, count, DRAWS, seed) for count in counts}

    curves: dict[str, dict[int, float]] = {}
    right: dict[str, np.ndarray] = {}
    for name, found in features.items():
        features_nd = torch.from_numpy(found.values_nd[np.isin(found.indices_n, kept_n)])
        kernel_nm = few_labels.kernel(features_nd, slice(sample.pool_size), columns=sample.pool_size)
        answers = {count: _right_answers(kernel_nm, sample, rows) for count, rows in drawn.items()}
        curves[name] = {count: 100 * float(np.nanmean(right_rn)) for count, right_rn in answers.items()}
        right[name] = answers[per_class]

    order = sorted(features, key=lambda name: (-curves[name][per_class], name != PIXELS))
    scored_images = int((~np.isnan(right[PIXELS])).any(0).sum())
    drawn_share = drawn[per_class].shape[1] / sample.pool_size
    # The more weights are compared, the more chances luck has to part two of them (Bonferroni).
    widening = NormalDist().inv_cdf(1 - 0.025 / max(len(order) - 1, 1)) / Z_95

    def lead(name: str, other: str) -> tuple[float, float]:
        if name == other:
            return 0.0, 0.0
        difference, margin = few_labels.paired_difference(right[name], right[other], drawn_share)
        return difference, widening * margin

    entries = []
    for name in order:
        behind, margin = lead(order[0], name)
        over_pixels, over_pixels_margin = lead(name, PIXELS)
        entries.append(
            ComparedWeights(
                name=name,
                top1=curves[name][per_class],
                standing="best" if name == order[0] else STANDINGS[judge_difference(behind, margin, scored_images)],
                behind_best=behind,
                margin=margin,
                over_pixels=over_pixels,
                over_pixels_margin=over_pixels_margin,
                curve=curves[name],
                images_per_second=features[name].images_per_second,
                width=features[name].values_nd.shape[1],
                cached=features[name].cached,
            )
        )
    return Ranking(entries, per_class, scored_images, len(class_sizes))


def _label_counts(class_sizes: np.ndarray, asked: int | None) -> tuple[int, list[int]]:
    """The labels a class at which the weights are ranked, and the points of the curve."""
    typical = int(np.median(class_sizes))
    per_class = min(asked or LABELS_PER_CLASS, max(1, 2 * typical // 3))  # or all draws would be nearly the same
    if asked and per_class < asked:
        log.warning(f"A typical class has {typical} images to draw from, so a draw takes {per_class}, not {asked}.")
    points = [count for count in CURVE if count <= typical and np.minimum(class_sizes, count).sum() <= MOST_DRAWN]
    return per_class, sorted({*points, per_class})


def _right_answers(kernel_nm: torch.Tensor, sample: Sample, drawn_rk: np.ndarray) -> np.ndarray:
    """(draws, images), with NaN for an image that a draw is not scored on."""
    batches = min(len(drawn_rk), math.ceil(drawn_rk.size * drawn_rk.shape[1] / BATCH_VALUES))
    labels_n = sample.labels_n
    parts = [
        few_labels.right_answers(few_labels.fit_and_predict(kernel_nm, labels_n, rows), labels_n, rows)
        for rows in np.array_split(drawn_rk, batches)
    ]
    return np.concatenate(parts)[:, 0 if sample.pool_is_scored else sample.pool_size :]
