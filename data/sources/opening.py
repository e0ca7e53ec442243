"""One way in for every kind of data: `open_data` turns paths into sources of named, labelled images."""

import glob
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.decoding.formats import SUPPORTED, suffix_of
from diptych.data.skipped import printable
from diptych.data.sources.cache import release_freed_memory, shared_index
from diptych.data.sources.folders import ARCHIVE_SUFFIXES, kind_of, scan_files, scan_folder
from diptych.data.sources.index import Index, strings
from diptych.data.sources.lists import scan_list
from diptych.data.sources.packed import INDEX_FILE, open_packed
from diptych.data.sources.shards import scan_shards
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import ShardStore, Store

log = logging.getLogger("diptych")


def open_data(paths: Sequence[str], *, label_column: str | None = None, group_column: str | None = None) -> Splits:
    """Collective: the master scans, and all ranks share the result."""
    paths = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else paths
    stores, places = list[Store](), []
    for kind, members in dist.on_master(lambda: _sort_paths(paths)):
        if kind == "packed":
            stores.append(open_packed(members[0]))
        else:
            options = (label_column, group_column)
            start = os.getcwd() if kind == "list" else None  # a list's paths may be relative to it
            index = shared_index((kind, members, options, start), partial(_scan, kind, members, *options))
            stores.append((ShardStore if index.meta["kind"] == "shards" else Store)(index))
        places.append(members[0] if kind in ("packed", "folder") else stores[-1].root)
    common = os.path.commonpath(places)
    prefixes = ["" if place == common else os.path.relpath(place, common) + "/" for place in places]
    for store in stores:
        for note in store.index.meta["notes"]:
            log.warning(printable(note))
    splits = _combine(stores, prefixes)
    release_freed_memory()
    foreign = _describe_unsupported(splits.unsupported)
    if not len(splits.all):
        hint = foreign or f"Diptych reads {', '.join(SUPPORTED)}, in folders, lists and tar shards."
        raise UserError(f"No images found in {', '.join(map(str, paths))}. {hint}")
    if foreign:
        log.warning(foreign)
    if group_column and splits.all.groups is None:
        log.warning(f"--group_column has no effect on {', '.join(map(str, paths))}, which names no groups.")
    return splits


def expand(pattern: str) -> list[str]:
    """Wildcards and WebDataset's `{000..127}`, for patterns that no shell has seen."""
    path = os.path.abspath(os.path.expanduser(pattern))
    if os.path.exists(path):
        return [path]
    if span := re.search(r"\{(\d+)\.\.(\d+)\}", path):
        numbers = (f"{number:0{len(span[1])}d}" for number in range(int(span[1]), int(span[2]) + 1))
        found = [hit for number in numbers for hit in expand(path[: span.start()] + number + path[span.end() :])]
    else:
        found = sorted(glob.glob(path))
    if not found:
        remote = " Addresses are not fetched: download or mount the data first." if "://" in pattern else ""
        raise UserError(f"The data path {pattern} does not exist.{remote}")
    return found


def _sort_paths(patterns: Sequence[str]) -> list[tuple[str, list[str]]]:
    """(kind, paths) for each index to build. All tar files make one, and so do all single images."""
    if not patterns or not all(str(pattern).strip() for pattern in patterns):
        raise UserError("The data path is empty. Give a folder, a list of paths, tar shards or a packed copy.")
    unique: dict[str, str] = {}
    for path in itertools.chain.from_iterable(expand(os.fspath(pattern)) for pattern in patterns):
        unique.setdefault(os.path.realpath(path), path)
    plans, together = [], dict[str, list[str]]()
    folders = [real for real in unique if os.path.isdir(real)]
    for real, path in unique.items():
        if os.path.isdir(path):
            if outer := next(
                (folder for folder in folders if real.startswith(os.path.join(folder, "")) and folder != real), None
            ):
                raise UserError(f"{path} lies inside {unique[outer]}, so its images would count twice. Give only one.")
            plans.append(("packed" if os.path.isfile(os.path.join(path, INDEX_FILE)) else "folder", [path]))
        elif suffix_of(path) in ARCHIVE_SUFFIXES:
            together.setdefault("shards", []).append(path)
        elif kind_of(path):
            together.setdefault("files", []).append(path)
        else:
            plans.append(("list", [path]))
    return plans + list(together.items())


def _scan(kind: str, paths: list[str], label_column: str | None, group_column: str | None) -> Index:
    if kind == "list":
        return scan_list(paths[0], label_column, group_column)
    if kind == "shards":
        return scan_shards(paths, label_column, group_column)
    if kind == "files":
        return scan_files(paths)
    index = scan_folder(paths[0])
    archives = index.meta.pop("archives")
    usable = [path for path in archives if path.lower().endswith(".tar")]
    # A few pictures beside shards are previews; a tar beside many images is what they were unpacked from.
    if (archives and not len(index)) or len(usable) > len(index):
        shards = scan_shards(usable or archives, label_column, group_column, root=paths[0])
        for key in ("watched", "stamps"):
            shards.arrays[key] = np.concatenate([shards.arrays[key], index.arrays[key]])
        if len(index):
            shards.meta["notes"].append(
                f"In {paths[0]}, using the tar files and leaving out {len(index)} loose images."
            )
        return shards
    if archives:
        index.meta["notes"].append(
            f"Leaving out {len(archives)} tar files, such as {archives[0]}; name them to use them."
        )
    return index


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
    groups = None
    if any(index.meta["group_count"] for index in indexes):
        keys = [index.arrays["groups"].astype(np.int64) for index in indexes]
        groups = np.concatenate([np.where(key < 0, -1, key * len(keys) + n) for n, key in enumerate(keys)])
        groups = np.unique(np.where(groups < 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
    is_val = np.concatenate([index.arrays["is_val"] for index in indexes])
    rows = np.argsort(is_val, kind="stable").astype(np.int32)
    starts = [0, *itertools.accumulate(map(len, indexes))][:-1]
    whole = Source(stores, prefixes, starts, rows, labels[rows], classes, None if groups is None else groups[rows])
    unsupported = []
    for prefix, index in zip(prefixes, indexes):
        words = strings(index.arrays["foreign"])
        unsupported += [(prefix + name, f"{kind} is not supported") for name, kind in zip(words[::2], words[1::2])]
    boundary = len(whole) - int(np.count_nonzero(is_val))
    if boundary in (0, len(whole)):
        return Splits(whole, None, whole, unsupported)
    return Splits(whole.subset(slice(boundary)), whole.subset(slice(boundary, None)), whole, unsupported)


def _describe_unsupported(pairs: list[tuple[str, str]]) -> str:
    examples = {reason: name for name, reason in reversed(pairs)}
    counts = Counter(reason for _, reason in pairs).most_common()
    parts = [f"{reason} ({count:,}, such as {printable(examples[reason])})" for reason, count in counts]
    return f"{len(pairs):,} images are left out: {'; '.join(parts)}. Convert them to PNG or TIFF." if pairs else ""
