"""Which labelled images choose among the candidates. With --labels, those are never the ones that score the model."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.sources.source import Source
from diptych.engine.auto.selection import FOLDS, Labels
from diptych.engine.evaluation import sampling
from diptych.engine.evaluation.splits import ScoringSplit, folds_of_unpicked, groups_of, without_files_of
from diptych.utils import spreadsheet

log = logging.getLogger("diptych")


def can_choose(known: Labels) -> bool:
    labels_of_groups = np.unique(np.stack(known), axis=1)[0]
    return bool(np.count_nonzero(np.bincount(labels_of_groups) >= 2) >= 2 and sampling.fold_masks(*known, FOLDS))


def set_choosers_apart(split: ScoringSplit) -> tuple[ScoringSplit, Source | None]:
    """The split for the model, which learns from all labels, and the images that choose. None if they are too few.

    Where all labels would be cross-validated, half of them choose, and then count as picked.
    """
    train, groups_n = split.train, groups_of(split.train)
    if not split.folds:
        chooses_n = np.ones(len(train), bool)
    elif train.is_picked().any():
        chooses_n = ~np.any(split.folds, axis=0)
    else:
        chooses_n = ~sampling.hold_out(train.labels, groups_n, 0.5)
    choosers = train.subset(np.flatnonzero(chooses_n))
    if not len(choosers) or not can_choose(Labels(choosers.labels, groups_of(choosers))):
        return split, None
    if not split.folds or train.is_picked().any():
        return split, choosers
    if not (folds := folds_of_unpicked(groups_n, chooses_n, sampling.FOLDS)):
        return split, None
    note = f"{len(choosers):,} of the labels choose the encoder, so only the other {(~chooses_n).sum():,} are scored."
    log.info(note)
    train = dataclasses.replace(train, picked=chooses_n)
    return dataclasses.replace(split, train=train, folds=folds, notes=[*split.notes, note]), choosers


def without_held_out(images: Source, split: ScoringSplit) -> Source:
    """No network may learn from a file that the model is scored on."""
    kept = images
    for side in filter(None, (split.val, split.test)):
        kept = without_files_of(kept, side)
    if len(kept) == len(images):
        return images
    if None in images.files():
        raise UserError("--data_path holds images that are held out for scoring. Leave them out with --exclude.")
    return kept


def write_image_list(path: Path, images: Source) -> None:
    dist.on_master(lambda: spreadsheet.write_csv(path, [["path"], *([str(file)] for file in images.files())]))
