"""Which images with masks are learned from, and which are scored."""

import dataclasses
import logging

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.images import open_images
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation.splits import hold_out

log = logging.getLogger("diptych")


def open_pairs(data: DataSettings, seed: int) -> Splits:
    """Both sides, as for classes. --labels_per_class counts the masks to learn from. Collective."""
    if not data.data_path:
        raise UserError("segment needs images with masks. Name them with --data_path.")
    splits = open_images(data)
    _require_masks(splits.all, "--data_path")
    train, val = _with_masks(splits.train), splits.val and _with_masks(splits.val)
    if val and not train:
        train, val = val, None
    if data.eval_path:
        other = open_images(data, [data.eval_path])
        val = _with_masks(_require_masks(other.val or other.all, "--eval_path"))
    if not val:
        held = hold_out(np.zeros(len(train), np.int64), train.groups, data.val_fraction)
        if not held.any():
            raise UserError("One image or group with masks leaves none to score on. Draw more masks.")
        log.info(f"Holding out {held.sum()} of {len(train)} images with masks for scoring, the same for every --seed.")
        train, val = train.subset(np.flatnonzero(~held)), train.subset(np.flatnonzero(held))
    if data.labels_per_class:
        train = train.subset(np.sort(np.random.default_rng(seed).permutation(len(train))[: data.labels_per_class]))
        log.info(f"Keeping {len(train)} masks to learn from, chosen by seed {seed}.")
    return dataclasses.replace(splits, train=train, val=val)


def _require_masks(source: Source, flag: str) -> Source:
    if not source.has_mask().any():
        raise UserError(
            f"None of the {len(source):,} images of {flag} has a mask. Put them in images/ and their masks under the "
            "same names in masks/, or give each NAME.jpg a NAME_mask.png beside it. A packed copy holds no masks."
        )
    return source


def _with_masks(source: Source) -> Source:
    has_mask = source.has_mask()
    if len(lacking := np.flatnonzero(~has_mask)):
        example = printable(source.name(int(lacking[0])))
        log.warning(
            f"{len(lacking):,} of {len(source):,} images have no mask and are left out, such as {example}. "
            "If one shows only background, give it a mask that says so."
        )
    return source.subset(np.flatnonzero(has_mask))
