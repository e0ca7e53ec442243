"""Which images a comparison needs, and each encoder's scores on them, all from the same draws of labels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from diptych.configs.contenders import PIXELS
from diptych.configs.errors import UserError
from diptych.data.progress import with_progress
from diptych.data.sources.source import Source
from diptych.engine.evaluation import few_labels
from diptych.engine.evaluation.intervals import paired_difference
from diptych.engine.evaluation.sampling import SPLIT_SEED, stratified_sample
from diptych.engine.evaluation.splits import ScoringSplit, groups_of
from diptych.engine.evaluation.verdict import judge_difference
from diptych.engine.results import ComparedWeights

log = logging.getLogger("diptych")

CURVE = (1, 2, 5, 10, 20, 50)  # labels a class
LABELS_PER_CLASS = 10
POOL_PER_CLASS = 100  # labels are drawn from this many. Draws from a smaller pool overlap, which widens the intervals
SCORED_IMAGES = 2000
DRAWS = 20  # for up to ten classes
MOST_DRAWN = 2500  # images in one fit, whose cost grows with the cube of that
MOST_IN_POOL, MOST_DRAWN_FOR_CURVE = 3000, 500  # images, so that many classes cost little more than few
STANDINGS = {"better": "behind", "no better": "level", "worse": "level", "too few labels": "too few labels"}


@dataclass(frozen=True)
class Features:
    values_nd: np.ndarray
    indices_n: np.ndarray  # the readable images
    images_per_second: float
    cached: bool = False


@dataclass(frozen=True)
class Sample:
    """The pool that labels are drawn from, then the held-out images."""

    labels_n: np.ndarray
    groups_n: np.ndarray
    pool_size: int
    pool_is_scored: bool = False  # a draw is then also scored on the groups of the pool that it did not take from


@dataclass(frozen=True)
class Ranking:
    entries: list[ComparedWeights]  # the best first
    labels_per_class: int
    scored_images: int
    scored_groups: int
    constant_top1: float  # what always guessing the commonest class scores
    classes: int
    draws: int


def choose_images(
    split: ScoringSplit, per_class: int | None, most_scored: int, may_score_pool: bool
) -> tuple[Source, Source, Sample]:
    """The pool and the held-out images. They depend on the data alone, so that cached features serve any seed."""
    pool, held_out = split.train, split.held_out()
    classes = few_labels.choose_classes(pool.labels)
    if len(classes) < (total := len(np.unique(pool.labels))):
        log.info(f"The comparison uses {len(classes)} of the {total} classes, always the same ones.")
        pool, held_out = (side.subset(np.flatnonzero(np.isin(side.labels, classes))) for side in (pool, held_out))
    if per_class and np.minimum(np.bincount(pool.labels), per_class).sum() > MOST_DRAWN:
        raise UserError(
            f"compare fits on at most {MOST_DRAWN:,} images. Give --labels_per_class {MOST_DRAWN // len(classes)} or "
            "less, or use the linear command, which takes any number."
        )
    pool_per_class = max(min(POOL_PER_CLASS, MOST_IN_POOL // len(classes)), 2 * (per_class or 0))
    pool = pool.subset(np.sort(few_labels.draw_labels(pool.labels, pool_per_class, 1, SPLIT_SEED)[0]))
    held_out = held_out.subset(stratified_sample(held_out.labels, most_scored))
    pool_is_scored = may_score_pool and len(pool) == len(split.train) and len(pool) + len(held_out) <= most_scored
    labels_n, groups_n = (
        np.concatenate([pool.labels, held_out.labels]),
        np.concatenate([groups_of(pool), groups_of(held_out)]),
    )
    return pool, held_out, Sample(labels_n, groups_n, len(pool), pool_is_scored)


def rank(features: Mapping[str, Features], sample: Sample, per_class: int | None, seed: int) -> Ranking:
    """Only images that every encoder could read take part, so that all scores stay paired."""
    kept_n = np.arange(len(sample.labels_n))
    for found in features.values():
        kept_n = np.intersect1d(kept_n, found.indices_n)
    pool_size = int((kept_n < sample.pool_size).sum())
    sample = Sample(sample.labels_n[kept_n], sample.groups_n[kept_n], pool_size, sample.pool_is_scored)
    pool_m = sample.labels_n[: sample.pool_size]
    class_sizes = np.unique(pool_m, return_counts=True)[1]
    if len(class_sizes) < 2 or sample.pool_size == len(kept_n):
        raise UserError(
            "Too few of the labelled images are readable: compare needs two classes to learn from, and images to "
            "score. The check command gives the reasons."
        )
    per_class, counts = _label_counts(class_sizes, per_class)
    draws = few_labels.count_draws(pool_m, DRAWS)
    drawn = {count: few_labels.draw_labels(pool_m, count, draws, seed) for count in counts}

    curves: dict[str, dict[int, float]] = {}
    right: dict[str, np.ndarray] = {}
    scored = slice(0 if sample.pool_is_scored else sample.pool_size, None)
    for name, found in with_progress(features.items(), "Scoring", "encoders"):
        features_nd = torch.from_numpy(found.values_nd[np.isin(found.indices_n, kept_n)])
        kernel_nm = few_labels.kernel(features_nd, slice(sample.pool_size), columns=sample.pool_size)
        answers = {
            count: few_labels.right_answers(kernel_nm, sample.labels_n, sample.groups_n, rows)[:, scored]
            for count, rows in drawn.items()
        }
        curves[name] = {count: few_labels.mean_accuracy(right_rn) for count, right_rn in answers.items()}
        right[name] = answers[per_class]

    order = sorted(features, key=lambda name: (-curves[name][per_class], name != PIXELS))
    was_scored_n = ~np.isnan(right[PIXELS]).all(0)
    labels_n, groups_n = sample.labels_n[scored][was_scored_n], sample.groups_n[scored][was_scored_n]
    right = {name: right_rn[:, was_scored_n] for name, right_rn in right.items()}
    scored_images, drawn_share = len(labels_n), len(drawn[per_class][0]) / sample.pool_size

    def lead(name: str, other: str) -> tuple[float, float]:
        """The more weights are compared, the more chances luck has to part two of them."""
        if name == other:
            return 0.0, 0.0
        return paired_difference(right[name], right[other], groups_n, drawn_share, comparisons=len(order) - 1)

    entries = []
    for name in order:
        behind, margin = lead(order[0], name)
        over_pixels, over_pixels_margin = lead(name, PIXELS)
        score = few_labels.summarise(right[name], labels_n, groups_n)
        entries.append(
            ComparedWeights(
                name=name,
                top1=score["top1"],
                top1_low=score["top1_low"],
                top1_high=score["top1_high"],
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
    return Ranking(
        entries, per_class, scored_images, int(score["groups"]), score["constant_top1"], len(class_sizes), draws
    )


def _label_counts(class_sizes: np.ndarray, asked: int | None) -> tuple[int, list[int]]:
    """The labels a class at which the weights are ranked, and the points of the curve."""
    typical = int(np.median(class_sizes))
    per_class = min(asked or LABELS_PER_CLASS, max(1, 2 * typical // 3))  # or all draws would be nearly the same
    if asked and per_class < asked:
        log.warning(f"A typical class has {typical} images to draw from, so a draw takes {per_class}, not {asked}.")
    points = (count for count in CURVE if np.minimum(class_sizes, count).sum() <= MOST_DRAWN_FOR_CURVE)
    return per_class, sorted({*(count for count in points if count <= typical), per_class})
