"""Which labelled images are learned from and which are scored."""

import dataclasses
import logging

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Values, fill
from diptych.data.images import open_images
from diptych.data.sources.source import Source, Splits

log = logging.getLogger("diptych")

SPLIT_SEED = 0  # not --seed: runs that differ in their sample of labels must be scored on the same images
FEWEST_TO_HOLD_OUT = 250  # labelled images; a fifth of fewer gives a score that is uncertain by over 10 points
FOLDS = 5


class TooFewLabels(UserError):
    """The data cannot give both a training side and a held-out side."""


def data_settings(flags: Values) -> DataSettings:
    """Whoever gives --val_fraction wants a held-out side, however few the labels."""
    return fill(DataSettings, {"folds": 0, **flags} if "val_fraction" in flags else flags)


def open_labelled(data: DataSettings, seed: int, may_cross_validate: bool = False) -> Splits:
    """The two sides that knn, linear and finetune work on. For cross-validation there is no `val`. Collective."""
    if not data.data_path:
        raise UserError("This command needs labelled images. Name them with --data_path.")
    splits = open_images(data)
    return labelled_splits(
        splits,
        seed=seed,
        val_fraction=data.val_fraction,
        labels_per_class=data.labels_per_class,
        held_out=open_eval_path(data),
        folds=data.folds if may_cross_validate else 0,
    )


def held_out_side(splits: Splits) -> Source:
    """The side that `labelled_splits` makes, unless it may cross-validate."""
    if splits.val is None:
        raise ValueError("these splits did not come from labelled_splits")
    return splits.val


def open_eval_path(data: DataSettings) -> Splits | None:
    if not data.eval_path:
        return None
    splits = open_images(data, [data.eval_path])
    if not splits.all.classes:
        raise UserError(
            f"--eval_path {data.eval_path} has no labels. Give class folders, or a CSV file with a label column."
        )
    return splits


def labelled_splits(
    splits: Splits,
    *,
    seed: int,
    val_fraction: float = 0.2,
    labels_per_class: int | None = None,
    held_out: Splits | None = None,
    folds: int | None = 0,
) -> Splits:
    """The labelled images as a training side and a held-out side, which depends on the data alone.

    `held_out` (from --eval_path) takes the place of val/: its own val/ if it has one, else all of it. Where `folds`,
    the flag, asks for cross-validation, there is no held-out side.
    """
    train, val = _labelled(splits.train), None if splits.val is None else _labelled(splits.val)
    if not len(train) and val is not None:  # the only labels are in val/, so that is what gets divided
        train, val = val, None
    if len(np.unique(train.labels)) < 2:
        raise TooFewLabels(
            "Scoring needs labelled images of at least two classes. Put the images in one folder for each class, "
            "or list them in a CSV file with a label column."
        )
    if held_out is not None:
        train, val = _match_classes(train, _labelled(held_out.all if held_out.val is None else held_out.val))
    elif val is None or not len(val):
        cross_validates = len(train) < FEWEST_TO_HOLD_OUT if folds is None else folds > 0
        train, val = (train, None) if cross_validates else _split(train, val_fraction)
    elif train.groups is not None and val.groups is not None and len(np.intersect1d(train.groups, val.groups)):
        log.warning("Some groups have images in both train and val, which flatters the scores.")
    if unseen := val and [train.classes[label] for label in np.setdiff1d(val.labels, train.labels)]:
        log.warning(f"{len(unseen)} held-out classes have no training image and count as errors: {unseen[:5]}")
    if labels_per_class:
        train = train.subset(np.flatnonzero(_place_in_class(train.labels, seed) < labels_per_class))
        log.info(f"Keeping at most {labels_per_class} labels a class, chosen by seed {seed}: {len(train)} images.")
    if val is None:
        _announce_folds(train, folds or FOLDS)
    return dataclasses.replace(splits, train=train, val=val)


def _announce_folds(source: Source, count: int) -> None:
    if count < 2:
        raise UserError("--folds 1 leaves nothing to learn from. Give 2 or more, or 0 to hold images out.")
    if len(folds := fold_masks(source.labels, source.groups, count)) < 2:
        raise _nothing_to_hold_out(source)
    log.info(
        f"All {len(source)} labelled images are learned from, and the score is cross-validated in {len(folds)} folds"
        f"{'' if source.groups is None else ' that keep each group whole'}. --folds 0 holds some out instead."
    )


def fold_masks(labels: np.ndarray, groups: np.ndarray | None, count: int = FOLDS) -> list[np.ndarray]:
    """The images that each of up to `count` folds scores. Classes are spread evenly, and no group is divided.

    It is empty if every image is the only one of its class, or all are in one group.
    """
    fold_n = np.empty(len(labels), np.int64)
    if groups is None:
        fold_n[np.lexsort((_place_in_class(labels, SPLIT_SEED), labels))] = np.arange(len(labels)) % count
    else:
        taken_fc = np.zeros((count, labels.max() + 1))
        for images in sorted(_members(groups), key=len, reverse=True):
            counts_c = np.bincount(labels[images], minlength=taken_fc.shape[1])
            fold = np.lexsort((taken_fc.sum(1), taken_fc @ counts_c))[0]  # the one with least of these classes
            fold_n[images] = fold
            taken_fc[fold] += counts_c
    masks = [fold_n == fold for fold in np.unique(fold_n)]
    return masks if any(np.isin(labels[mask], labels[~mask]).any() for mask in masks) else []


def _members(groups: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def hold_out(labels: np.ndarray, groups: np.ndarray | None, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of each class. Every class keeps a training image, and no group is divided."""
    totals = np.bincount(labels)
    if groups is None:
        wanted = np.minimum(np.maximum(np.round(totals * fraction), 1), totals - 1)
        return _place_in_class(labels, SPLIT_SEED) < wanted[labels]
    members = _members(groups)
    held, taken, spare = np.zeros(len(labels), dtype=bool), np.zeros_like(totals), None
    for group in np.random.default_rng(SPLIT_SEED).permutation(len(members)):
        images = members[group]
        present, counts = np.unique(labels[images], return_counts=True)
        if (taken[present] + counts >= totals[present]).any():
            continue
        before = taken[present] / totals[present] - fraction
        if np.square(before + counts / totals[present]).sum() < np.square(before).sum():
            held[images] = True
            taken[present] += counts
        elif spare is None or len(images) < len(spare):
            spare = images
    if not held.any() and spare is not None:  # every group overshoots the fraction
        held[spare] = True
    return held


def stratified_sample(labels: np.ndarray, count: int) -> np.ndarray:
    """Sorted indices of `count` images, with the classes in proportion and each present if there is room."""
    place = _place_in_class(labels, SPLIT_SEED) / np.bincount(labels)[labels]
    return np.sort(np.argsort(place, kind="stable")[:count])


def _place_in_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each image's position in a shuffle of its class. So a small sample is part of every larger one."""
    order = np.lexsort((np.random.default_rng(seed).permutation(len(labels)), labels))
    place = np.empty(len(labels), dtype=np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place


def _labelled(source: Source) -> Source:
    return source if (source.labels >= 0).all() else source.subset(np.flatnonzero(source.labels >= 0))


def _split(source: Source, fraction: float) -> tuple[Source, Source]:
    held = hold_out(source.labels, source.groups, fraction)
    if not held.any():
        raise _nothing_to_hold_out(source)
    grouped = "" if source.groups is None else ", keeping each group on one side"
    log.info(
        f"Holding out {held.sum()} of {len(source)} labelled images for scoring, "
        f"stratified by class{grouped}. The split is seeded, and the same for every --seed."
    )
    return source.subset(np.flatnonzero(~held)), source.subset(np.flatnonzero(held))


def _nothing_to_hold_out(source: Source) -> TooFewLabels:
    unit = "image" if source.groups is None else "group"
    return TooFewLabels(
        f"No {unit} can be held out for scoring without leaving a class empty. Label more {unit}s, "
        "or give train/ and val/ folders."
    )


def _match_classes(train: Source, val: Source) -> tuple[Source, Source]:
    """Number the classes of two data sets alike, by name."""
    if not set(train.classes) & set(val.classes):
        raise UserError(
            f"--eval_path has classes {val.classes[:5]} and --data_path has {train.classes[:5]}, with none in common. "
            "Classes are matched by name."
        )
    classes = list(dict.fromkeys([*train.classes, *val.classes]))
    number = {name: label for label, name in enumerate(classes)}
    labels = np.array([number[name] for name in val.classes])[val.labels]
    return dataclasses.replace(train, classes=classes), dataclasses.replace(val, classes=classes, labels=labels)
