"""The list of a data set's images, held in arrays so that every process on a machine shares one copy."""

import json
import os
import unicodedata
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.progress import progress_bar
from diptych.data.sources.group_ids import group_id

FORMAT_VERSION = 2  # 2: masks and band files are attached to their images
MAGIC = b"DIPTYCH\0"
# The `is_val` column holds one of these. UNUSED is a split of another name, or what lies beside the splits. On opening,
# the first held-out split that the data has becomes VAL, and any other but TEST becomes UNUSED.
TRAIN, VAL, DEV, TEST, HOLDOUT, UNUSED = range(6)
_COLUMNS = ("ends", "sizes", "labels", "groups", "is_val")
_NOT_BY_ROW = ("names", "watched", "stamps", "foreign")
_INTEGERS = {np.dtype(name).str: np.dtype(name) for name in ("u1", "i1", "<i4", "<i8", ">i4", ">i8")}
MASK, BAND = "mask", "band"  # the kinds of file that may be attached to an image. Their arrays' keys are KIND.KEY
BOX = "box"  # likewise for an image's boxes; see `data/boxes/stored.py`


@dataclass
class Index:
    """`arrays` has names, ends, sizes, labels, groups and is_val, and what else the `kind` in `meta` needs."""

    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.arrays["ends"])

    def name(self, row: int) -> str:
        return os.fsdecode(self.name_bytes(row))

    def name_bytes(self, row: int) -> bytes:
        ends = self.arrays["ends"]
        return self.arrays["names"][ends.item(row - 1) if row else 0 : ends.item(row) - 1].tobytes()

    def note(self, message: str) -> None:
        """A warning, which is given whenever this index is opened."""
        self.meta["notes"].append(message)

    def leave_out(self, count: int, unit: str, reason: str, example: str) -> None:
        """A line for the account."""
        _leave_out(self.meta, count, unit, reason, example)

    def also_watch(self, other: "Index") -> None:
        """This index holds only as long as the other does."""
        for key in ("watched", "stamps"):
            self.arrays[key] = np.concatenate([self.arrays[key], other.arrays[key]])

    def keep(self, rows: np.ndarray) -> None:
        """Drop the rows where this mask is false, and the classes that are then empty."""
        if not rows.all():
            lengths = np.diff(self.arrays["ends"], prepend=0)
            for key in self.arrays:
                if _is_by_row(key):
                    self.arrays[key] = self.arrays[key][rows]
            self.arrays["names"] = self.arrays["names"][np.repeat(rows, lengths)]
            self.arrays["ends"] = np.cumsum(lengths[rows])
        labels = self.arrays["labels"]
        used = np.unique(labels[labels >= 0])
        self.arrays["labels"] = np.where(labels < 0, -1, np.searchsorted(used, labels)).astype(np.int32)
        self.meta["classes"] = [self.meta["classes"][label] for label in used]

    def drop_labels(self) -> None:
        """With all that `meta` says about how to read their cells."""
        self.arrays["labels"], self.meta["classes"] = np.full(len(self), -1, np.int32), []
        for key in ("target", "label_names", "label_separator", "several_rows"):
            self.meta.pop(key, None)

    def take(self, rows: np.ndarray) -> "Index":
        """Another index of just these rows, in this order, without what is attached to them."""
        arrays = {key: values[rows] for key, values in self.arrays.items() if _is_by_row(key)}
        names = [self.name_bytes(row) + b"\0" for row in rows.tolist()]
        arrays["names"] = np.frombuffer(b"".join(names), np.uint8)
        arrays["ends"] = np.cumsum([len(name) for name in names], dtype=np.int64)
        return Index(self.meta, arrays)

    def attach(self, kind: str, files: "Index", owners: np.ndarray) -> None:
        """`owners` has the row of each file's image, and ascends. What is attached outlasts `keep`."""
        counts = np.bincount(owners, minlength=len(self))
        self.arrays |= {f"{kind}.{key}": values for key, values in files.arrays.items()}
        self.arrays[f"{kind}_starts"] = (np.cumsum(counts) - counts).astype(np.int32)
        self.arrays[f"{kind}_counts"] = counts.astype(np.int32)

    def attached(self, kind: str) -> "Index | None":
        """The index of the files of this kind, to which `attached_rows` refers."""
        prefix = f"{kind}."
        arrays = {key.removeprefix(prefix): values for key, values in self.arrays.items() if key.startswith(prefix)}
        return Index(self.meta, arrays) if arrays else None

    def attached_rows(self, kind: str, row: int) -> range:
        if f"{kind}_starts" not in self.arrays:
            return range(0)
        start = self.arrays[f"{kind}_starts"].item(row)
        return range(start, start + self.arrays[f"{kind}_counts"].item(row))

    def watch(self, paths: Sequence[str]) -> None:
        """A cached index holds only as long as these files or folders stay as they are now."""
        watched = np.frombuffer(b"".join(encode_name(path) + b"\0" for path in paths), np.uint8)
        stamps = np.array([stamp(path) for path in paths], np.int64).ravel()
        self.also_watch(Index({}, {"watched": watched, "stamps": stamps}))

    def to_bytes(self) -> bytes:
        """Magic, CRC-32 of the rest, the header's length, a JSON header, then the arrays at multiples of 8."""
        layout = [(key, values.dtype.str, len(values)) for key, values in self.arrays.items()]
        header = json.dumps({"format_version": FORMAT_VERSION, "meta": self.meta, "arrays": layout}).encode()
        header += b" " * (-len(header) % 8)
        parts: list[Any] = [len(header).to_bytes(4, "little"), header]
        for values in self.arrays.values():
            parts += [np.ascontiguousarray(values).data, bytes(-values.nbytes % 8)]
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return b"".join([MAGIC, checksum.to_bytes(4, "little"), *parts])

    @classmethod
    def from_buffer(cls, buffer: Any) -> "Index":
        """The arrays are views of `buffer`, which may be a memory map. Raises ValueError if it is damaged."""
        view = memoryview(buffer)
        if view[:8] != MAGIC or zlib.crc32(view[12:]) != int.from_bytes(view[8:12], "little"):
            raise ValueError("its index is damaged")
        at = 16 + int.from_bytes(view[12:16], "little")
        try:
            header = json.loads(bytes(view[16:at]))
            if header["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it has format {header['format_version']}, from a newer Diptych; upgrade to read it")
            arrays = {}
            for key, dtype, count in header["arrays"]:
                arrays[key] = np.frombuffer(view, _INTEGERS[dtype], count, at)
                at += arrays[key].nbytes + -arrays[key].nbytes % 8
            index = cls(header["meta"], arrays)
            if index._is_consistent():
                return index
        except (LookupError, TypeError, AttributeError, OverflowError, RecursionError, UnicodeError):
            pass
        raise ValueError("its index is malformed")

    def _is_consistent(self) -> bool:
        """A checksum that fits shows only that the file is as its writer left it."""
        meta, arrays = self.meta, self.arrays
        texts = [meta["kind"], meta["root"], *(meta.get(f"{key}_from", "") for key in ("labels", "splits", "groups"))]
        for reason, (count, unit, example) in meta.get("left_out", {}).items():
            texts += [reason, unit, example, f"{count:d}"]
        texts += [meta.get("target", ""), meta.get("several_rows", ""), *meta.get("label_names", [])]
        by_row = [*_COLUMNS, *filter(_is_by_row, arrays)]
        return (
            all(isinstance(text, str) for text in texts + meta["classes"] + meta["notes"])
            and 0 not in os.fsencode(meta["root"])
            and all(arrays[key].dtype == np.uint8 for key in ("names", "watched", "foreign"))
            and all(len(arrays[key]) == len(self) for key in by_row)
            and np.array_equal(np.flatnonzero(arrays["names"] == 0) + 1, arrays["ends"])
            and arrays["labels"].min(initial=0) >= -1
            and arrays["labels"].max(initial=-1) < len(meta["classes"])
        )


def _is_by_row(key: str) -> bool:
    return key not in _NOT_BY_ROW and "." not in key


class IndexBuilder:
    """Collects entries without keeping a Python object for each, and shows progress on a long scan."""

    def __init__(self, kind: str, root: str, extra: Sequence[str] = (), quiet: bool = False) -> None:
        self.meta: dict[str, Any] = {"kind": kind, "root": root, "notes": []}
        self.names, self.watched, self.foreign = bytearray(), bytearray(), bytearray()
        self.columns = {key: array("q") for key in ("ends", "sizes", "stamps", *extra)}
        self.columns |= {"labels": array("i"), "groups": array("q"), "is_val": array("b")}
        self.classes: dict[str | None, int] = {None: -1}
        self.progress = progress_bar("Finding images", disable=quiet)

    def __len__(self) -> int:
        return len(self.columns["ends"])

    def add(
        self, name: str, size: int, label: str | None, is_val: int, group: str | int | None = None, **extra: int
    ) -> None:
        """`group` is a name, or the `group_id` of one."""
        columns = self.columns
        self.names += encode_name(name) + b"\0"
        columns["ends"].append(len(self.names))
        columns["sizes"].append(size)
        columns["labels"].append(self.classes.setdefault(label, len(self.classes) - 1))
        columns["groups"].append(group if isinstance(group, int) else group_id(group))
        columns["is_val"].append(is_val)
        for key, value in extra.items():
            columns[key].append(value)
        self.progress.update()

    def add_many(self, names: Sequence[str], sizes: Sequence[int], label: str | None, is_val: int) -> None:
        """What `add` does for each of these in turn, several times faster."""
        if not names:
            return
        blob = os.fsencode("\0".join([*names, ""]))
        ends = len(self.names) + 1 + np.flatnonzero(np.frombuffer(blob, np.uint8) == 0)
        self.names += blob
        self.columns["ends"].extend(ends.tolist())
        self.columns["sizes"].extend(sizes)
        same = {"labels": self.classes.setdefault(label, len(self.classes) - 1), "groups": -1, "is_val": is_val}
        for key, value in same.items():
            self.columns[key] += array(self.columns[key].typecode, [value]) * len(names)
        self.progress.update(len(names))

    def add_foreign(self, name: str, kind: str) -> None:
        """An image in a format that cannot be read."""
        self.foreign += encode_name(f"{name}\0{kind}\0")

    def watch(self, path: str) -> None:
        """A cached index holds only as long as this file or folder stays as it is now."""
        self.watched += encode_name(path) + b"\0"
        self.columns["stamps"].extend(stamp(path))

    def note(self, message: str) -> None:
        self.meta["notes"].append(message)

    def leave_out(self, count: int, unit: str, reason: str, example: str) -> None:
        _leave_out(self.meta, count, unit, reason, example)

    def finish(self) -> Index:
        self.progress.close()
        arrays = {key: np.asarray(column) for key, column in self.columns.items()}
        for key, blob in (("names", self.names), ("watched", self.watched), ("foreign", self.foreign)):
            arrays[key] = np.frombuffer(blob, np.uint8)
        classes = [unicodedata.normalize("NFC", name) for name in self.classes if name is not None]
        return Index(self.meta | {"classes": classes}, arrays)


def _leave_out(meta: dict[str, Any], count: int, unit: str, reason: str, example: str) -> None:
    if count:
        meta.setdefault("left_out", {}).setdefault(reason, [0, unit, example])[0] += count


def encode_name(name: str) -> bytes:
    """A name from a table or a zip may have letters that the locale lacks. On disk it is then most likely UTF-8."""
    try:
        return os.fsencode(name)
    except UnicodeEncodeError:
        return name.encode(errors="surrogateescape")


def stamp(path: str) -> tuple[int, int, int]:
    """Size and both times: a copy can restore the modification time, but not the change time."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1, -1, -1
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def strings(blob: np.ndarray) -> list[str]:
    return os.fsdecode(blob.tobytes()).split("\0")[:-1]


def read_index(path: str, what: str) -> Index:
    try:
        return Index.from_buffer(np.memmap(path, np.uint8, "r"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {what}: {error}.") from None
