"""One way in for every kind of data: `open_data` turns paths into sources of named, labelled images."""

import contextlib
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
from diptych.data.sources.combining import combine
from diptych.data.sources.containers.kinds import HEAD_BYTES
from diptych.data.sources.group_ids import NO_GROUP, ids_for_numbers
from diptych.data.sources.index import TEST, TRAIN, UNUSED, VAL, Index
from diptych.data.sources.layout.arrange import apply_options
from diptych.data.sources.layout.pairing import stem_of
from diptych.data.sources.layout.splits import choose_held_out
from diptych.data.sources.options import Options
from diptych.data.sources.packed import open_packed
from diptych.data.sources.scans.paths import Plan, make_plans
from diptych.data.sources.scans.scanning import scan
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import Store, open_store
from diptych.data.sources.values.table import LABELS
from diptych.data.sources.words import split_named, splits_among, words_of

log = logging.getLogger("diptych")


def open_data(
    paths: Sequence[str],
    *,
    label_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    label_pattern: str | None = None,
    encoding: str | None = None,
    target: str | None = None,
    quiet: bool = False,
) -> Splits:
    """Collective: the master scans, and all ranks share the result. Unless `quiet`, logs what was understood.

    `include` and `exclude` are glob patterns on the images' paths, and the group of `label_pattern` is the label.
    `target` says whether the labels are a class, several labels or a number, which is otherwise told from the data.
    """
    paths = _as_tuple(paths)
    patterns = _as_tuple(include), _as_tuple(exclude), label_pattern or None
    columns = _as_tuple(label_column)
    changes_scan = target == LABELS or len(columns) > 1  # else one cached index serves every target
    options = Options(columns, group_column, *patterns, encoding or None, target if changes_scan else None)
    plans = dist.on_master(lambda: make_plans(paths))
    stores = [_open(plan, options) for plan in plans]
    indexes = [store.index for store in stores]
    _split_by_names(plans, indexes)
    _choose_val(plans, indexes)
    places = [plan.paths[0] if plan.kind == "packed" else store.root for plan, store in zip(plans, stores)]
    common = os.path.commonpath(places)
    prefixes = ["" if place == common else os.path.relpath(place, common) + "/" for place in places]
    may_overlap = any(plan.kind in ("list", "files") for plan in plans)
    splits = combine(stores, prefixes, [plan.paths[0] for plan in plans] if may_overlap else (), target=target)
    release_freed_memory()

    if not len(splits.all):
        causes = " ".join(describe_left_out(indexes) + list_warnings(splits)[:5])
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


def _split_by_names(plans: Sequence[Plan], indexes: Sequence[Index]) -> None:
    """`train.csv val.csv` are two splits, as `train/ val/` are, unless they state splits of their own. So are
    `labels.csv test.csv`."""
    names = [stem_of(os.path.basename(plan.paths[0])) for plan in plans]
    sides = splits_among(names)
    are_lists = all(plan.kind == "list" for plan in plans)
    if TRAIN not in sides.values() and not (are_lists and sides and sides.keys() < set(names)):
        return
    if choose_held_out(sides.values()) is not None:
        sides |= {name: UNUSED for name in names if name not in sides and split_named(name) not in (None, TRAIN)}
    sides |= {name: UNUSED for name in names if name not in sides and "ood" in words_of(name)}
    if set(sides.values()) == {TRAIN}:
        return
    for name, index in zip(names, indexes):
        if name in sides and not 0 < np.count_nonzero(index.arrays["is_val"]) < len(index):
            index.meta["splits_from"] = "the names of the paths"
            if sides[name] != TRAIN:
                index.arrays["is_val"] = np.full(len(index), sides[name], np.int8)


def _choose_val(plans: Sequence[Plan], indexes: Sequence[Index]) -> None:
    """Leaves each `is_val` with TRAIN, VAL, TEST and UNUSED. Several lists are read as one would be. Any other source
    with a train split is a data set of its own, with its own val."""
    present = [np.unique(index.arrays["is_val"]).tolist() for index in indexes]
    overall = choose_held_out([side for own in present for side in own])
    for plan, index, own in zip(plans, indexes, present):
        val, sides = choose_held_out(own) if plan.kind != "list" and TRAIN in own else overall, index.arrays["is_val"]
        roles = np.select([sides == TRAIN, sides == val, sides == TEST], [TRAIN, VAL, TEST], UNUSED)
        index.arrays["is_val"] = roles.astype(np.int8)
        index.meta["test_is_val"] = val == TEST and TEST in own
