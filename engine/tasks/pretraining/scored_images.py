"""The sample on which pretraining is scored. Groups are looked for only within it, so a large set starts at once."""

import dataclasses
import logging

import numpy as np

from diptych.configs.sections import DataSettings
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import TooFewLabels, open_eval_path, with_classes
from diptych.engine.evaluation.sampling import SPLIT_SEED, hold_out, place_in_class, stratified_sample
from diptych.engine.evaluation.splits import groups_of, split_for_scoring, with_groups
from diptych.engine.tasks.shared.knn_monitor import SHOWN_QUERIES, ScoredImages

log = logging.getLogger("diptych")

QUERY_SHARE = 0.4  # of the images; the queries set the uncertainty, the bank the level
LEAST_PER_CLASS = 10
MOST_DROPPED = 0.1  # of the queries, for sharing a group with the bank. Beyond it, the sample is split anew by groups


def choose_scored_images(splits: Splits, data: DataSettings, count: int, seed: int) -> ScoredImages:
    """At most `count` images: of --eval_path, else of the data's own labels, else unlabelled ones. Collective."""
    separate = open_eval_path(data)
    try:
        return _labelled(with_classes(separate or splits), data, count, seed)
    except TooFewLabels as error:
        if separate:
            raise
        if splits.all.classes:
            log.warning(f"There will be no kNN score. {error}")
        return _unlabelled(splits.train, count)._replace(notes=(str(error),) * bool(splits.all.classes))


def _labelled(splits: Splits, data: DataSettings, count: int, seed: int) -> ScoredImages:
    bank, queries = splits.train, splits.val
    if queries is None:
        held = hold_out(bank.labels, np.arange(len(bank)), data.val_fraction)
        bank, queries = bank.subset(np.flatnonzero(~held)), bank.subset(np.flatnonzero(held))
    if data.labels_per_class:
        bank = bank.subset(np.flatnonzero(place_in_class(bank.labels, seed) < data.labels_per_class))
    bank, queries = _at_most(count, bank, queries)

    (bank, queries), notes = with_groups([bank, queries], data)
    is_new = ~np.isin(groups_of(queries), groups_of(bank))
    if is_new.sum() >= max(2, (1 - MOST_DROPPED) * len(queries)):
        for note in notes:
            log.info(printable(note))
        return ScoredImages(bank, queries.subset(np.flatnonzero(is_new)), gives_score=True, notes=tuple(notes))
    whole = splits.all.subset(np.flatnonzero(np.isin(splits.all.rows, [*bank.rows, *queries.rows])))
    by_groups = dataclasses.replace(data, labels_per_class=None, val_fraction=len(queries) / len(whole))
    split = split_for_scoring(Splits(whole, None, whole), by_groups, seed)
    return ScoredImages(split.train, split.held_out(), gives_score=True, notes=tuple(split.notes))


def _at_most(count: int, bank: Source, queries: Source) -> tuple[Source, Source]:
    shared = np.intersect1d(bank.labels, queries.labels)
    room = max(2, count // LEAST_PER_CLASS)
    if len(bank) + len(queries) > count and len(shared) > room:  # an image or two of each class would score noise
        kept = np.random.default_rng(SPLIT_SEED).choice(shared, room, replace=False)
        bank, queries = (side.subset(np.flatnonzero(np.isin(side.labels, kept))) for side in (bank, queries))
        log.info(f"Scores during training use {room} of the {len(shared)} classes; --eval_images makes room for more.")
    asked = min(len(queries), max(round(QUERY_SHARE * count), count - len(bank), 1))
    return bank.subset(stratified_sample(bank.labels, count - asked)), queries.subset(
        stratified_sample(queries.labels, asked)
    )


def _unlabelled(source: Source, count: int) -> ScoredImages:
    chosen = np.random.default_rng(SPLIT_SEED).choice(len(source), min(count, len(source)), replace=False)
    cut = min(SHOWN_QUERIES, len(chosen) // 2)
    return ScoredImages(source.subset(np.sort(chosen[cut:])), source.subset(chosen[:cut] if cut else chosen), False)
