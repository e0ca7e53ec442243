"""The compare command: several weights side by side, on the same images and the same draws of labels."""

import dataclasses
import logging
from pathlib import Path

from diptych import dist
from diptych.configs.contenders import list_contenders
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.targets import read_classes
from diptych.engine.compare import scoring
from diptych.engine.compare.display import format_table, write_comparison
from diptych.engine.compare.embedding import embed_sides
from diptych.engine.compare.verdict import judge_ranking
from diptych.engine.evaluation.splits import split_for_scoring
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.inference.predictor import log_skipped
from diptych.engine.report import page
from diptych.engine.results import Comparison
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import seeing_whole_images

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    return [Output(Path(asked["out"]), page.is_comparison)] if "out" in asked else []


def run(asked: UserFlags) -> Comparison:
    contenders = list_contenders(asked.several_weights)
    # All are opened first, so that a mistake in the last name does not wait for the features of the others.
    opened = {name: open_weights(name) for name in dict.fromkeys(contender.weights for contender in contenders)}
    pool, held_out, sample = _open_sample(asked)
    skipped: dict[str, str] = {}
    features = {}
    for contender in contenders:
        log.info(printable(f"Embedding with {contender.name}."))
        weights = opened[contender.weights]
        model = load_frozen(seeing_whole_images({**asked, **contender.flags}, weights), weights, pool)
        features[contender.name] = embed_sides(model, pool, held_out)
        model.release()
        skipped |= model.predictor.skipped
    log_skipped(skipped)

    per_class = asked.get("labels_per_class")
    ranking = dist.on_master(lambda: scoring.rank(features, sample, per_class, asked.or_default("seed")))
    verdict = judge_ranking(ranking)
    log.info(format_table(ranking))
    log.info(printable(verdict.headline))
    path = Path(asked["out"]) if "out" in asked else None
    if path is not None:
        dist.on_master(lambda: write_comparison(path, ranking, verdict, ", ".join(asked["data_path"])))
        log.info(f"Wrote {path}")
    counts = (ranking.labels_per_class, ranking.scored_images, ranking.scored_groups)
    return Comparison(ranking.entries, verdict.headline, verdict.kind, *counts, ranking.constant_top1, path)


def _open_sample(asked: UserFlags) -> tuple[Source, Source, scoring.Sample]:
    data = dataclasses.replace(asked.section(DataSettings), labels_per_class=None)  # here it is the size of a draw
    labelled = read_classes(data)
    split = split_for_scoring(labelled, data, seed=0)
    is_by_chance = labelled.val is None  # a split that the user made may keep more apart than groups do
    most_scored = asked.get("eval_images", scoring.SCORED_IMAGES)
    pool, held_out, sample = scoring.choose_images(split, asked.get("labels_per_class"), most_scored, is_by_chance)
    also = ", and on those of the others that it did not take" if sample.pool_is_scored else ""
    log.info(f"Labels are drawn from {len(pool):,} images. Each draw is scored on {len(held_out):,} held out{also}.")
    return pool, held_out, sample
