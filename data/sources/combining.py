"""From the indexes of several paths to one data set: one list of classes, and each image in one split."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diptych.data.sources.group_ids import NO_GROUP
from diptych.data.sources.index import TEST, TRAIN, VAL, Index, strings
from diptych.data.sources.repeats import merge_repeats
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.spelling import find_typos, unify
from diptych.data.sources.stores import Store
from diptych.data.sources.values.reading import find_kind, read_targets
from diptych.data.sources.values.table import CLASS

_SHOWN = 5


def combine(
    stores: Sequence[Store],
    prefixes: Sequence[str],
    titles: Sequence[str] = (),
    classes: list[str] | None = None,
    target: str | None = None,
) -> Splits:
    """Each index's `is_val` holds TRAIN, VAL, TEST or UNUSED. `titles` names the stores if they may share images."""
    indexes = [store.index for store in stores]
    kind = find_kind(indexes, CLASS if classes is not None else target)
    if kind.target == CLASS:
        whole = replace(_join(stores, prefixes, *_match_classes(indexes)), target_doubt=kind.doubt)
    else:
        no_classes = np.full(sum(map(len, indexes)), -1)
        whole = replace(_join(stores, prefixes, no_classes, []), targets=read_targets(indexes, kind.target))
    sides = whole.column("is_val")
    kept = merge_repeats(whole, sides, titles) if titles else np.ones(len(whole), bool)
    order = np.flatnonzero(kept)[np.argsort(sides[kept], kind="stable")]
    whole, sides = whole.subset(order), sides[order]
    train_end, val_end, test_end = np.searchsorted(sides, [TRAIN, VAL, TEST], "right").tolist()
    if not train_end:  # a held-out split that is given alone is the data
        train_end = val_end = val_end or len(whole)
        test_end = max(test_end, val_end)
    whole = _settle_classes(whole, val_end, classes)

    unsupported = []
    for prefix, index in zip(prefixes, indexes):
        words = strings(index.arrays["foreign"])
        unsupported += [(prefix + name, f"{kind} is not supported") for name, kind in zip(words[::2], words[1::2])]
    train = whole if train_end == len(whole) else whole.subset(slice(train_end))
    val = whole.subset(slice(train_end, val_end)) if val_end > train_end else None
    test = whole.subset(slice(val_end, test_end)) if test_end > val_end else None
    return Splits(train, val, whole, unsupported, test)


def _match_classes(indexes: Sequence[Index]) -> tuple[np.ndarray, list[str]]:
    """The labels of all rows in their order, and the classes, which are matched by name."""
    own_classes = [index.meta["classes"] for index in indexes]
    trained_first = sorted(indexes, key=lambda index: TRAIN not in index.arrays["is_val"])
    spelled = unify((name for index in trained_first for name in index.meta["classes"]), own_classes)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(spelled.values()))}
    tables = [np.array([*(numbers[spelled[name]] for name in names), -1]) for names in own_classes]
    labels = np.concatenate([table[index.arrays["labels"]] for table, index in zip(tables, indexes)])
    for name, meant in [(name, meant) for name, meant in spelled.items() if name != meant][:_SHOWN]:
        indexes[0].note(f"The class '{name}' is read as '{meant}'.")
    _point_out_typos(indexes[0], list(numbers), labels, [[spelled[name] for name in own] for own in own_classes])
    return labels, list(numbers)


def _join(stores: Sequence[Store], prefixes: Sequence[str], labels: np.ndarray, classes: list[str]) -> Source:
    indexes = [store.index for store in stores]
    grouped = [index for index in indexes if (index.arrays["groups"] != NO_GROUP).any()]
    groups = np.concatenate([index.arrays["groups"] for index in indexes]) if grouped else None
    groups_from = " and ".join(dict.fromkeys(index.meta.get("groups_from") or "the packed copy" for index in grouped))
    starts = [0, *itertools.accumulate(map(len, indexes))][:-1]
    rows = np.arange(len(labels), dtype=np.int32)
    picked = np.concatenate([index.arrays.get("picked", np.zeros(len(index), np.int8)) for index in indexes]) > 0
    return Source(
        stores, prefixes, starts, rows, labels, classes, groups, groups_from, picked if picked.any() else None
    )


def _point_out_typos(index: Index, classes: list[str], labels: np.ndarray, together: list[list[str]]) -> None:
    counts = dict(zip(classes, np.bincount(labels[labels >= 0], minlength=len(classes)).tolist()))
    for name, meant in find_typos(counts, together)[:_SHOWN]:
        index.note(
            f"The class '{name}' ({counts[name]:,} of the images) looks like a typo of '{meant}' ({counts[meant]:,}). "
            "They count as two classes. If they are one, correct the labels."
        )


def _settle_classes(whole: Source, used: int, classes: list[str] | None) -> Source:
    """The classes are those of the first `used` images, so that a test split has no say in the model."""
    if classes is None:
        names = [whole.classes[label] for label in np.unique(whole.labels[:used]) if label >= 0]
        numeric = all(name.isdecimal() and len(name) < 20 for name in names)
        classes = sorted(names, key=lambda name: (int(name), name)) if numeric else sorted(names)
        classes = classes if len(classes) > 1 else []  # one folder of images is not a class
    numbers = {name: number for number, name in enumerate(classes)}
    table = np.array([*(numbers.get(name, -1) for name in whole.classes), -1])
    return replace(whole, labels=table[whole.labels], classes=classes)
