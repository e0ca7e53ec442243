"""What is known of each image: its class or its mask. Every command that learns or scores reads that here."""

import dataclasses
import logging
import os
from collections.abc import Callable

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.images import open_images
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.spelling import unify

log = logging.getLogger("diptych")

MOST_IN_POOL = 20_000  # images


class TooFewLabels(UserError):
    """The data has not enough labels to learn from, or to score on."""


def read_classes(data: DataSettings) -> Splits:
    """The images that have a class, with those of --eval_path as `val`. Collective."""
    return with_classes(_open(data, "labelled images"), open_eval_path(data))


def read_masks(data: DataSettings) -> Splits:
    """The images that have a mask, with those of --eval_path as `val`. All get the label 0. Collective."""
    splits = _open(data, "images with masks")
    _require_masks(splits.all, "--labels" if data.labels else "--data_path")
    other = open_images(data, [data.eval_path]) if data.eval_path else None
    if other:
        _require_masks(other.val or other.train, "--eval_path")
    return _keep_known(splits, other, _with_masks)


def open_pool(data: DataSettings, most: int | None = MOST_IN_POOL) -> Source:
    """The images of --data_path that may be learned from, without any labels that they have. Collective."""
    is_table = any(os.path.isfile(path) for path in data.data_path)  # --label_column may be about --labels alone
    unlabelled = dataclasses.replace(data, label_pattern=None, label_column=data.label_column if is_table else None)
    splits = open_images(unlabelled)
    if held_out := len(splits.all) - len(splits.train):
        log.info(f"The {held_out:,} held-out images of --data_path are not used. To score on them, give --eval_path.")
    pool = dataclasses.replace(splits.train, labels=np.full(len(splits.train), -1), classes=[], picked=None)
    if most is None or len(pool) <= most:
        return pool
    log.info(f"Using {most:,} of the {len(pool):,} images of --data_path, drawn at random.")
    return pool.subset(np.sort(np.random.default_rng(0).permutation(len(pool))[:most]))


def open_eval_path(data: DataSettings) -> Splits | None:
    if not data.eval_path:
        return None
    splits = open_images(data, [data.eval_path])
    if not splits.all.classes:
        raise UserError(
            f"--eval_path {data.eval_path} has no labels. Give class folders, or a CSV file with a label column."
        )
    return splits


def with_classes(splits: Splits, other: Splits | None = None) -> Splits:
    """`other` takes the place of `val`: its own val if it has one, else its train."""
    found = _keep_known(splits, other, labelled)
    if len(np.unique(found.train.labels)) < 2:
        raise TooFewLabels(
            "This needs labelled images of at least two classes. Put the images in one folder for each class, "
            "or list them in a CSV file with a label column."
        )
    if other is None or found.val is None:
        return found
    spelled = unify([*found.train.classes, *found.val.classes], [found.train.classes, found.val.classes])
    as_trained = {spelled[name]: name for name in found.train.classes}
    names = [as_trained.get(spelled[name], name) for name in found.val.classes]
    found = dataclasses.replace(found, val=dataclasses.replace(found.val, classes=names))
    if not set(found.train.classes) & set(names):
        raise UserError(
            f"--eval_path has classes {names[:5]} and --data_path has {found.train.classes[:5]}, with none "
            "in common. Classes are matched by name."
        )
    classes = list(dict.fromkeys([*found.train.classes, *names]))
    val, test = (renumbered(side, classes) if side else None for side in (found.val, found.test))
    return dataclasses.replace(found, train=renumbered(found.train, classes), val=val, test=test)


def labelled(source: Source) -> Source:
    return source if (source.labels >= 0).all() else source.subset(np.flatnonzero(source.labels >= 0))


def renumbered(source: Source, classes: list[str]) -> Source:
    """With its labels as positions in `classes`, by name. An image of any other class has none."""
    number = {name: label for label, name in enumerate(classes)}
    labels = np.array([*(number.get(name, -1) for name in source.classes), -1])[source.labels]
    return dataclasses.replace(source, classes=classes, labels=labels)


def _open(data: DataSettings, wanted: str) -> Splits:
    if not data.data_path:
        raise UserError(f"This command needs {wanted}. Name them with --data_path.")
    if not data.labels:
        return open_images(data)
    return dataclasses.replace(open_images(data, data.labels), pool=open_pool(data))


def _keep_known(splits: Splits, other: Splits | None, known: Callable[[Source], Source]) -> Splits:
    train = known(splits.train)
    val, test = (known(side) or None if side else None for side in (splits.val, splits.test))
    if val and not train:  # the only labels are in val/, so that is what gets divided
        train, val = val, None
    if other:
        val = known(other.val or other.train) or None
    return dataclasses.replace(splits, train=train, val=val, test=test)


def _require_masks(source: Source, flag: str) -> None:
    if not source.has_mask().any():
        raise UserError(
            f"None of the {len(source):,} images of {flag} has a mask. Put them in images/ and their masks under the "
            "same names in masks/, or give each NAME.jpg a NAME_mask.png beside it."
        )


def _with_masks(source: Source) -> Source:
    has_mask = source.has_mask()
    if len(lacking := np.flatnonzero(~has_mask)):
        example = printable(source.name(int(lacking[0])))
        log.warning(
            f"{len(lacking):,} of {len(source):,} images have no mask and are left out, such as {example}. "
            "If one shows only background, give it a mask that says so."
        )
    source = source.subset(np.flatnonzero(has_mask))
    return dataclasses.replace(source, labels=np.zeros(len(source), np.int64))
