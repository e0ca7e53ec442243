"""What is known of each image: its class, labels, number or mask. All that learns or scores reads that here."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.boxes.opening import only_with_boxes, open_with_boxes, require_boxes
from diptych.data.images import open_images, open_labels
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.spelling import unify
from diptych.data.sources.values.labels import matched
from diptych.data.sources.values.table import CLASS, IN_WORDS, LABELS, NUMBER, Targets

log = logging.getLogger("diptych")

MOST_IN_POOL = 20_000  # images
MOST_STRATA = 5  # of a number


class TooFewLabels(UserError):
    """The data has not enough labels to learn from, or to score on."""


def target_kind(data: DataSettings) -> str:
    """What the labels of --labels, or else of --data_path, are: CLASS, LABELS or NUMBER. Collective.

    Data without labels gives CLASS. Where the data leaves it open, this asks for --target.
    """
    if data.target or not (data.labels or data.data_path):
        return data.target or CLASS
    source = open_labels(data, data.labels, quiet=True).all
    if source.target_doubt:
        raise UserError(printable(source.target_doubt))
    return kind_of(source)


def kind_of(source: Source) -> str:
    """Of images that are open already. Where --target could make it another, they have a `target_doubt`."""
    return source.targets.kind if source.targets else CLASS


def require_classes(source: Source, needer: str = "This") -> None:
    if source.targets:
        way = "linear and finetune learn those." + " To take each value for a class, give --target class." * (
            source.targets.kind == NUMBER
        )
        raise UserError(f"{needer} needs a class for each image, and these have {IN_WORDS[source.targets.kind]}. {way}")


def read_classes(data: DataSettings) -> Splits:
    """The images that have a class, with those of --eval_path as `val`. Collective."""
    splits = _open(data, "labelled images")
    require_classes(splits.all)
    return with_classes(splits, open_eval_path(dataclasses.replace(data, target=CLASS)))


def read_labels(data: DataSettings) -> Splits:
    """The images of which any label is known, with those of --eval_path as `val`. Collective.

    Every side has the labels that the training images can teach. `Source.labels` holds strata, by which a split
    spreads the rare labels evenly.
    """
    splits = _read_targets(data, LABELS)
    names = _learnable_labels(targets_of(splits.train))
    sides = {}
    for name in ("train", "val", "test"):
        if side := getattr(splits, name):
            targets, lacking = matched(targets_of(side), names)
            if lacking and name != "train":
                log.warning(printable(f"{len(lacking):,} labels of {name} are not learned, nor scored: {lacking[:5]}"))
            sides[name] = _with_targets(dataclasses.replace(side, targets=targets)) or None
    assert sides["train"] is not None
    has_nk = targets_of(sides["train"]).values_nk == 1
    rarest_n = np.where(has_nk, has_nk.sum(0), np.inf).argmin(1)
    sides["train"] = _in_strata(sides["train"], np.where(has_nk.any(1), rarest_n, -1))
    return dataclasses.replace(splits, **sides)  # type: ignore[arg-type]


def read_numbers(data: DataSettings) -> Splits:
    """The images that have a number, likewise. The strata are ranges of it."""
    splits = _read_targets(data, NUMBER)
    values_n = targets_of(splits.train).values_nk[:, 0]
    if values_n.min() == values_n.max():
        raise TooFewLabels(f"Every labelled image has the number {values_n[0]:g}. Label some that differ.")
    strata = min(max(len(values_n) // 10, 1), MOST_STRATA)
    edges = np.quantile(values_n, np.linspace(0, 1, strata + 1)[1:-1])
    return dataclasses.replace(splits, train=_in_strata(splits.train, np.searchsorted(edges, values_n)))


def targets_of(source: Source) -> Targets:
    """Of a side that `read_labels` or `read_numbers` gave."""
    assert source.targets is not None
    return source.targets


def read_masks(data: DataSettings) -> Splits:
    """The images that have a mask, with those of --eval_path as `val`. All get the label 0. Collective."""
    splits = _open(data, "images with masks")
    _require_masks(splits.all, "--labels" if data.labels else "--data_path")
    other = open_images(data, [data.eval_path]) if data.eval_path else None
    if other:
        _require_masks(other.val or other.train, "--eval_path")
    return _keep_known(splits, other, _with_masks)


def without_label_flags(data: DataSettings) -> DataSettings:
    """For --data_path beside --labels. Only a list may still need to be told which column is not its paths."""
    is_table = any(os.path.isfile(path) for path in data.data_path)
    return dataclasses.replace(data, label_pattern=None, label_column=data.label_column if is_table else ())


def read_boxes(data: DataSettings) -> Splits:
    """The images whose objects are known, with those of --eval_path as `val`. All get the label 0. Collective."""
    if not data.data_path:
        raise UserError("This command needs images with boxes. Name them with --data_path.")
    splits = open_with_boxes(data, data.labels)
    require_boxes(splits.all, "--labels" if data.labels else "--data_path")
    if other := open_with_boxes(data, [data.eval_path]) if data.eval_path else None:
        require_boxes(other.val or other.train, "--eval_path")
    found = _keep_known(splits, other, only_with_boxes)
    return dataclasses.replace(found, pool=open_pool(data)) if data.labels else found


def open_pool(data: DataSettings, most: int | None = MOST_IN_POOL) -> Source:
    """The images of --data_path that may be learned from, without any labels that they have. Collective."""
    splits = open_images(without_label_flags(data))
    if held_out := len(splits.all) - len(splits.train):
        log.info(f"The {held_out:,} held-out images of --data_path are not used. To score on them, give --eval_path.")
    pool = dataclasses.replace(
        splits.train, labels=np.full(len(splits.train), -1), classes=[], picked=None, targets=None
    )
    if most is None or len(pool) <= most:
        return pool
    log.info(f"Using {most:,} of the {len(pool):,} images of --data_path, drawn at random.")
    return pool.at_most(most)


def open_eval_path(data: DataSettings) -> Splits | None:
    if not data.eval_path:
        return None
    splits = open_images(data, [data.eval_path])
    require_classes(splits.all, "--eval_path")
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
    return dataclasses.replace(open_labels(data, data.labels), pool=open_pool(data))


def _read_targets(data: DataSettings, kind: str) -> Splits:
    if data.labels_per_class:
        raise UserError(f"--labels_per_class needs classes, and these images have {IN_WORDS[kind]}. Leave it out.")
    if not (data.labels or data.data_path):
        raise UserError("This command needs labelled images. Name them with --data_path.")
    data = dataclasses.replace(data, target=kind)
    splits = _open_targets(data, data.labels or data.data_path, "--labels" if data.labels else "--data_path")
    if data.labels:
        log.info(f"With {IN_WORDS[kind]} for each image, the other images of --data_path are not learned from.")
    other = _open_targets(data, [data.eval_path], "--eval_path") if data.eval_path else None
    splits = _keep_known(splits, other, _with_targets)
    if len(splits.train) < 2:
        raise TooFewLabels("This needs at least two labelled images outside the test split. Label more.")
    return splits


def _open_targets(data: DataSettings, paths: Sequence[str], flag: str) -> Splits:
    splits = open_labels(data, paths) if paths == data.labels else open_images(data, paths)
    if splits.all.targets is None:
        raise TooFewLabels(
            f"No image of {flag} has {IN_WORDS[str(data.target)]}. List the images in a CSV file, and name the column "
            "or columns with --label_column."
        )
    if splits.all.targets.problem:
        raise UserError(printable(splits.all.targets.problem))
    return splits


def _with_targets(source: Source) -> Source:
    source = source.subset(np.flatnonzero(targets_of(source).is_known()))
    return dataclasses.replace(source, labels=np.zeros(len(source), np.int64))


def _in_strata(source: Source, strata_n: np.ndarray) -> Source:
    """Those of a single image are joined, since a split keeps one image of each for training."""
    _, which_n, counts = np.unique(strata_n, return_inverse=True, return_counts=True)
    strata_n = np.where(counts[which_n] > 1, which_n, counts.argmax())
    return dataclasses.replace(source, labels=np.unique(strata_n, return_inverse=True)[1])


def _learnable_labels(targets: Targets) -> list[str]:
    """Those that some images have and some lack."""
    counts = targets.counts()
    for name, own in counts.items():
        if own["yes"] and own["unknown"] and not own["no"]:
            raise TooFewLabels(
                printable(f"No image is known to lack the label '{name}': an empty cell is unknown. Write 0 for a no.")
            )
    names = [name for name, own in counts.items() if own["yes"] and own["no"]]
    if not names:
        raise TooFewLabels("This needs a label that some images have and others lack. Label more images.")
    if others := [name for name in counts if name not in names]:
        log.warning(
            printable(f"{len(others):,} labels are left out, since all training images or none have them: {others[:5]}")
        )
    return names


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
