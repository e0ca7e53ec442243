"""The compare command: several weights side by side, on the same images and the same draws of labels."""

import logging
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.contenders import OWN_FLAGS, Contender, list_contenders
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_images
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.compare import scoring
from diptych.engine.compare.display import format_table, write_comparison
from diptych.engine.compare.verdict import judge_ranking
from diptych.engine.evaluation.splits import labelled_splits, open_eval_path
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.report import page
from diptych.engine.results import Comparison
from diptych.engine.store.feature_cache import Features, cached_features, digest_images
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import Weights

log = logging.getLogger("diptych")

NAMED_SKIPPED = 10


def outputs(asked: UserFlags) -> list[Output]:
    return [Output(Path(asked["out"]), page.is_comparison)] if "out" in asked else []


def run(asked: UserFlags) -> Comparison:
    contenders = list_contenders(asked.several_weights)
    # All are opened first, so that a mistake in the last name does not wait for the features of the others.
    opened = {name: open_weights(name) for name in dict.fromkeys(contender.weights for contender in contenders)}
    pool, held_out, sample = _open_sample(asked)
    digests = dist.on_master(lambda: [digest_images(pool), digest_images(held_out)])
    skipped: dict[str, str] = {}
    features = {
        contender.name: _embed(contender, opened[contender.weights], asked, (pool, held_out), digests, skipped)
        for contender in contenders
    }
    for name, reason in list(skipped.items())[:NAMED_SKIPPED]:
        log.warning(printable(f"Skipped {name}: {reason}"))
    if skipped:
        log.warning(f"Unreadable images are left out for all weights alike: {len(skipped):,}. check lists them.")

    per_class = asked.get("labels_per_class")
    ranking = dist.on_master(lambda: scoring.rank(features, sample, per_class, asked.or_default("seed")))
    verdict = judge_ranking(ranking)
    log.info(format_table(ranking))
    log.info(printable(verdict.headline))
    path = Path(asked["out"]) if "out" in asked else None
    if path is not None:
        dist.on_master(lambda: write_comparison(path, ranking, verdict, ", ".join(asked["data_path"])))
        log.info(f"Wrote {path}")
    return Comparison(
        ranking.entries, verdict.headline, verdict.kind, ranking.labels_per_class, ranking.scored_images, path
    )


def _open_sample(asked: UserFlags) -> tuple[Source, Source, scoring.Sample]:
    data = asked.section(DataSettings)
    splits = open_images(data)
    separate = open_eval_path(data)
    sides = labelled_splits(splits, seed=0, val_fraction=data.val_fraction, held_out=separate)
    # A split that the user made, or one by groups, keeps look-alikes apart. One made by chance need not be kept.
    split_by_chance = splits.val is None and separate is None and splits.train.groups is None
    most_scored = asked.get("eval_images", scoring.SCORED_IMAGES)
    pool, held_out, sample = scoring.choose_images(sides, data.labels_per_class, most_scored, split_by_chance)
    also = ", and on those of the others that it did not take" if sample.pool_is_scored else ""
    log.info(f"Labels are drawn from {len(pool):,} images. Each draw is scored on {len(held_out):,} held out{also}.")
    return pool, held_out, sample


def _embed(
    contender: Contender,
    weights: Weights,
    asked: UserFlags,
    sides: tuple[Source, Source],
    digests: list[str],
    skipped: dict[str, str],
) -> Features:
    """The features of the pool, then of the held-out images. Unreadable ones are added to `skipped`."""
    flags = UserFlags({**asked, **contender.flags, "init_weight": contender.weights})
    log.info(printable(f"Embedding with {contender.name}."))
    network, predictor = load_frozen(flags, weights, sides[0])
    identity = [weights, {name: flags.get(name) for name in OWN_FLAGS}]
    pool, held_out = (
        cached_features(network, predictor, side, [identity, digest]) for side, digest in zip(sides, digests)
    )
    predictor.release(network)
    skipped |= predictor.skipped
    seconds = sum(len(part.indices_n) / part.images_per_second for part in (pool, held_out))
    indices_n = np.concatenate([pool.indices_n, held_out.indices_n + len(sides[0])])
    cached = pool.cached and held_out.cached
    if cached:
        log.info("Its features and its speed come from the cache.")
    return Features(np.concatenate([pool.values_nd, held_out.values_nd]), indices_n, len(indices_n) / seconds, cached)
