"""One way in for every kind of data: `open_data` turns paths into sources of named, labelled images."""

import contextlib
import itertools
import logging
import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.decoding.formats import SUPPORTED, Unreadable, identify
from diptych.data.skipped import printable
from diptych.data.sources.account import describe_left_out, list_warnings, log_account
from diptych.data.sources.cache import release_freed_memory, shared_index
from diptych.data.sources.containers.kinds import HEAD_BYTES
from diptych.data.sources.group_ids import NO_GROUP, ids_for_numbers
from diptych.data.sources.index import TRAIN, strings
from diptych.data.sources.layout.arrange import apply_options
from diptych.data.sources.layout.pairing import stem_of
from diptych.data.sources.layout.splits import choose_held_out, describe_unused
from diptych.data.sources.layout.words import splits_among
from diptych.data.sources.options import Options
from diptych.data.sources.packed import open_packed
from diptych.data.sources.scans.paths import Plan, make_plans
from diptych.data.sources.scans.scanning import scan
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import Store, open_store

log = logging.getLogger("diptych")


def open_data(
    paths: Sequence[str],
    *,
    label_column: str | None = None,
    group_column: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    label_pattern: str | None = None,
    quiet: bool = False,
) -> Splits:
    """Collective: the master scans, and all ranks share the result. Unless `quiet`, logs what was understood.

    `include` and `exclude` are glob patterns on the images' paths, and the group of `label_pattern` is the label.
    """
    paths = _as_tuple(paths)
    options = Options(label_column, group_column, _as_tuple(include), _as_tuple(exclude), label_pattern or None)
    plans = dist.on_master(lambda: make_plans(paths))
    stores = [_open(plan, options) for plan in plans]
    _split_by_names(plans, stores)
    places = [plan.paths[0] if plan.kind == "packed" else store.root for plan, store in zip(plans, stores)]
    common = os.path.commonpath(places)
    prefixes = ["" if place == common else os.path.relpath(place, common) + "/" for place in places]
    splits = _combine(stores, prefixes)
    release_freed_memory()

    if not len(splits.all):
        causes = " ".join(describe_left_out([store.index for store in stores]) + list_warnings(splits)[:5])
        hint = causes or f"Diptych reads {', '.join(SUPPORTED)}, in folders, lists, tar, zip and Parquet files."
        raise UserError(printable(f"No images found in {', '.join(paths)}. {hint}"))
    if not quiet:
        log_account(splits)
        if options.named_group_column and splits.all.groups is None and not _has_dicom(splits.all):
            log.warning(printable(f"--group_column has no effect on {', '.join(paths)}, which names no groups."))
    return splits


def _has_dicom(source: Source) -> bool:
    """There, --group_column may name a tag."""
    for index in np.unique(np.linspace(0, len(source) - 1, 16).astype(int)).tolist():
        store, row = source.locate(index)
        with contextlib.suppress(Unreadable):
            if identify(store.head(row, HEAD_BYTES)) == "DICOM":
                return True
    return False


def _as_tuple(values: Sequence[str] | None) -> tuple[str, ...]:
    """One string is not a sequence of letters."""
    return tuple(map(os.fsdecode, [values] if isinstance(values, str | os.PathLike) else values or ()))


def _open(plan: Plan, options: Options) -> Store:
    if plan.kind == "packed":
        store = open_packed(plan.paths[0])
        arrays = store.index.arrays
        if options.groups_are_off:
            arrays["groups"] = np.full(len(store.index), NO_GROUP, np.int64)
        elif arrays["groups"].itemsize < 8:  # an earlier release numbered them
            arrays["groups"] = ids_for_numbers(arrays["groups"], os.path.realpath(plan.paths[0]))
        apply_options(store.index, options)
        return store
    start = os.getcwd() if plan.kind == "list" or options.include or options.exclude else None  # paths may start there
    return open_store(shared_index((plan, options, start), partial(scan, plan, options)))


def _split_by_names(plans: Sequence[Plan], stores: Sequence[Store]) -> None:
    """`train.csv val.csv` are two splits, as `train/ val/` are, unless they state splits of their own."""
    names = [stem_of(os.path.basename(plan.paths[0])) for plan in plans]
    sides = splits_among(names)
    held_out = choose_held_out(sides.values())
    if held_out is None or TRAIN not in sides.values():
        return
    for name, store in zip(names, stores):
        index, side = store.index, sides.get(name, TRAIN)
        if side == TRAIN or not len(index) or 0 < np.count_nonzero(index.arrays["is_val"]) < len(index):
            continue
        if side == held_out:
            index.arrays["is_val"] = np.ones(len(index), np.int8)
            index.meta["splits_from"] = "the names of the paths"
        else:
            index.leave_out(len(index), "image", describe_unused(side), index.name(0))
            index.keep(np.zeros(len(index), bool))


def _combine(stores: Sequence[Store], prefixes: Sequence[str], classes: list[str] | None = None) -> Splits:
    """Classes are matched by name across paths and splits."""
    indexes = [store.index for store in stores]
    if classes is None:
        names = {name for index in indexes for name in index.meta["classes"]}
        numeric = all(name.isdecimal() and len(name) < 20 for name in names)
        classes = sorted(names, key=lambda name: (int(name), name)) if numeric else sorted(names)
        classes = classes if len(classes) > 1 else []  # one folder of images is not a class
    numbers = {name: number for number, name in enumerate(classes)}
    tables = [np.array([*(numbers.get(name, -1) for name in index.meta["classes"]), -1]) for index in indexes]
    labels = np.concatenate([table[index.arrays["labels"]] for table, index in zip(tables, indexes)])
    groups = np.concatenate([index.arrays["groups"] for index in indexes])
    grouped = [index for index in indexes if (index.arrays["groups"] != NO_GROUP).any()]
    groups_from = " and ".join(dict.fromkeys(index.meta.get("groups_from") or "the packed copy" for index in grouped))
    is_val = np.concatenate([index.arrays["is_val"] for index in indexes])
    rows = np.argsort(is_val, kind="stable").astype(np.int32)
    starts = [0, *itertools.accumulate(map(len, indexes))][:-1]
    whole = Source(
        stores, prefixes, starts, rows, labels[rows], classes, groups[rows] if grouped else None, groups_from
    )
    unsupported = []
    for prefix, index in zip(prefixes, indexes):
        words = strings(index.arrays["foreign"])
        unsupported += [(prefix + name, f"{kind} is not supported") for name, kind in zip(words[::2], words[1::2])]
    boundary = len(whole) - int(np.count_nonzero(is_val))
    if boundary in (0, len(whole)):
        return Splits(whole, None, whole, unsupported)
    return Splits(whole.subset(slice(boundary)), whole.subset(slice(boundary, None)), whole, unsupported)
