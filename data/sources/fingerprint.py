"""Has the data changed since the checkpoint, and how? Times and places do not count, so a copy is the same data."""

import base64
import json
import os
import zlib
from typing import Any

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.skipped import printable
from diptych.data.sources.index import BOX
from diptych.data.sources.source import Source
from diptych.data.sources.stores import Store

FORMAT_VERSION = 1
NAMED_UP_TO = 20_000  # images; beyond, the record keeps only checksums, and changes are told without names
PROBES, PROBE_BYTES = 128, 1 << 16  # contents are compared for some files, because an edit may keep the size


def fingerprint(source: Source) -> dict[str, Any]:
    """Plain strings and numbers. It reads a few files, so take it once for a run."""
    sizes = source.column("sizes")
    probed = np.unique(np.linspace(0, len(source) - 1, PROBES).astype(int)).tolist() if len(source) else []
    labels = source.labels
    if source.targets:  # each image's checksum of them stands for its label
        labels = np.array([zlib.crc32(values_k.tobytes()) for values_k in source.targets.values_nk], np.int64)
    record = {
        "format_version": FORMAT_VERSION,
        "count": len(source),
        "classes": list(source.classes),
        "names": _checksum_names(source),
        "sizes": zlib.crc32(sizes.data),
        "labels": zlib.crc32(labels.tobytes()),
        "probes": {source.name(index): _probe(*source.locate(index)) for index in probed},
    }
    if source.targets:
        record["has_targets"] = True
    if len(source) and source.has_mask().all():
        record["masks"] = _checksum_masks(source, probed)
    if all(f"{BOX}_checksums" in store.index.arrays for store in source.stores):
        record["boxes"] = zlib.crc32(source.column(f"{BOX}_checksums").data)
    if len(source) <= NAMED_UP_TO:
        files = [[source.name(index) for index in range(len(source))], sizes.tolist(), labels.tolist()]
        record["files"] = base64.b64encode(zlib.compress(json.dumps(files).encode())).decode()
    return record


def describe_changes(old: dict[str, Any], source: Source) -> str | None:
    if old["format_version"] > FORMAT_VERSION:
        raise UserError("This checkpoint's record of its data comes from a newer Diptych. Upgrade to resume it.")
    new = fingerprint(source)
    edited = {name for name, checksum in old["probes"].items() if new["probes"].get(name, checksum) != checksum}
    changes = [f"{old['count']:,} images then, {new['count']:,} now"] if old["count"] != new["count"] else []
    if "files" in old and "files" in new:
        before, after = _files(old), _files(new)
        kept = before.keys() & after.keys()
        changes += _tell("added", after.keys() - kept) + _tell("removed", before.keys() - kept)
        changes += _tell("modified", edited | {name for name in kept if before[name][0] != after[name][0]})
        changes += _tell("relabelled", {name for name in kept if before[name][1] != after[name][1]})
        if not changes and list(before) != list(after):
            changes.append("the same images in another order")
    elif old["names"] != new["names"]:
        changes = changes or ["as many images as before, but with other names or in another order"]
    else:
        changes += _tell("modified", edited) or ["some files have another size"] * (old["sizes"] != new["sizes"])
        changes += ["some labels differ"] * (old["labels"] != new["labels"])
    if not changes and "masks" in old.keys() & new.keys() and old["masks"] != new["masks"]:
        changes.append("some masks were edited")
    if not changes and "boxes" in old.keys() & new.keys() and old["boxes"] != new["boxes"]:
        changes.append("some boxes were edited")
    changes += _tell("new among the classes", set(new["classes"]) - set(old["classes"]))
    changes += _tell("gone from the classes", set(old["classes"]) - set(new["classes"]))
    return "; ".join(changes) or None


def recorded_names(record: dict[str, Any]) -> set[str]:
    """Empty for a set that was too large to record them."""
    return set(_files(record)) if "files" in record else set()


def _checksum_names(source: Source) -> int:
    """Whole runs of neighbouring rows at a time, since a million single names would take seconds."""
    breaks = np.flatnonzero((np.diff(source.rows) != 1) | np.isin(source.rows[1:], source.starts)) + 1
    checksum = 0
    for start, stop in zip([0, *breaks], [*breaks, len(source)]) if len(source) else ():
        store, first = source.locate(start)
        names, ends = store.index.arrays["names"], store.index.arrays["ends"]
        checksum = zlib.crc32(os.fsencode(source.prefixes[source.stores.index(store)]), checksum)
        checksum = zlib.crc32(names[ends[first - 1] if first else 0 : ends[first + stop - start - 1]].data, checksum)
    return checksum


def _checksum_masks(source: Source, probed: list[int]) -> int:
    """Of all their files' sizes, and of some contents."""
    sizes = [
        store.index.arrays["sizes"][row] for index in range(len(source)) for store, row in source.locate_masks(index)
    ]
    contents = [_probe(store, row) for index in probed for store, row in source.locate_masks(index)]
    return zlib.crc32(np.array(sizes + contents, np.int64).data)


def _probe(store: Store, row: int) -> int:
    try:
        return zlib.crc32(store.head(row, PROBE_BYTES))
    except Unreadable:
        return -1


def _files(record: dict[str, Any]) -> dict[str, tuple[int, str | None]]:
    names, sizes, labels = json.loads(zlib.decompress(base64.b64decode(record["files"])))
    if record.get("has_targets"):
        return {name: (size, str(label)) for name, size, label in zip(names, sizes, labels)}
    classes = [*record["classes"], None]
    return {name: (size, classes[label]) for name, size, label in zip(names, sizes, labels)}


def _tell(what: str, names: set[str]) -> list[str]:
    shown = ", ".join(printable(name) for name in sorted(names)[:3]) + ", ..." * (len(names) > 3)
    return [f"{len(names):,} {what} ({shown})"] if names else []
