"""WebDataset-style tar shards, indexed by offset. Only headers and label files are read; nothing is extracted."""

import json
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from diptych.configs.errors import UserError, suggest
from diptych.data.decoding.formats import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, is_clutter, suffix_of
from diptych.data.sources.index import TRAIN_NAMES, VAL_NAMES, Index, IndexBuilder

BLOCK = tarfile.BLOCKSIZE
MAX_SIDECAR = 1 << 20
LABEL_KEYS = ("cls", "label", "class")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def scan_shards(
    paths: Sequence[str], label_column: str | None, group_column: str | None, root: str | None = None
) -> Index:
    """An image's label comes from `KEY.cls`, else from `KEY.json`, else from the folder it is in."""
    root = root or os.path.commonpath([os.path.dirname(path) for path in paths])
    builder = IndexBuilder("shards", root, ("shards", "offsets"))
    builder.meta["shards"] = list(paths)
    wanted = {"json", *LABEL_KEYS, *(column.lower() for column in (label_column, group_column) if column)}
    known_fields: set[str] = set()
    for number, path in enumerate(paths):
        builder.watch(path)
        shard = os.path.relpath(path, root).replace(os.sep, "/")
        images, fields = _read_shard(path, shard, wanted, builder)
        known_fields.update(*fields.values())
        shard_is_val = bool(set(re.split(r"[^a-z]+", shard.lower())) & set(VAL_NAMES))
        for name, offset, size in images:
            own = fields.get(_key(name)) or fields.get(name.rpartition(".")[0]) or {}
            folders = name.split("/")[:-1]
            split = next((at for at, part in enumerate(folders) if part.lower() in TRAIN_NAMES + VAL_NAMES), None)
            is_val = shard_is_val or (split is not None and folders[split].lower() in VAL_NAMES)
            classes = folders[-1:] if split is None else folders[split + 1 :]
            if label_column:
                label = own.get(label_column.lower())
            else:
                label = next((own[key] for key in LABEL_KEYS if key in own), classes[0] if classes else None)
            group = own.get(group_column.lower()) if group_column else None
            builder.add(f"{shard}/{name}", size, label, is_val, group, shards=number, offsets=offset)
    for flag, column in (("--label_column", label_column), ("--group_column", group_column)):
        if column and known_fields and column.lower() not in known_fields:
            raise UserError(f"{flag} {column}: the shards have no such field. {suggest(column, known_fields)}")
    return builder.finish()


def _key(name: str) -> str:
    """WebDataset's rule: the files of one sample share their name up to its first dot."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _read_shard(
    path: str, shard: str, wanted: set[str], builder: IndexBuilder
) -> tuple[list[tuple[str, int, int]], dict[str, dict[str, str]]]:
    images, fields = [], dict[str, dict[str, str]]()
    try:
        with open(path, "rb") as file:
            head = file.read(BLOCK)
            if head.startswith(_COMPRESSED) and head[257:262] != b"ustar":
                raise UserError(
                    f"{path} is compressed, so its images cannot be reached by offset. Decompress it first."
                )
            for name, offset, size in _members(file):
                if any(is_clutter(part) for part in name.split("/") if part != ".."):
                    continue
                suffix = suffix_of(name)
                if suffix in IMAGE_SUFFIXES:
                    images.append((name, offset, size))
                elif suffix in FOREIGN_SUFFIXES:
                    builder.add_foreign(f"{shard}/{name}", FOREIGN_SUFFIXES[suffix])
                elif suffix in wanted and size < MAX_SIDECAR:
                    fields.setdefault(name.rpartition(".")[0], {}).update(_parse(suffix, file.read(size)))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        builder.note(f"{path} is damaged or cut short ({reason}); using the {len(images):,} images before that point.")
    return images, fields


def _parse(suffix: str, content: bytes) -> dict[str, str]:
    if suffix != "json":
        text = content.decode("utf-8-sig", "replace").strip()
        return {suffix: text} if text else {}
    try:
        items = json.loads(content).items()
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {key.lower(): str(value) for key, value in items if isinstance(value, str | int | float) and value != ""}


def _members(file: BinaryIO) -> Iterator[tuple[str, int, int]]:
    """(name, offset, size) of each file, with `file` at its content. tarfile takes several times as long over a
    header, and ends a damaged archive without a word."""
    at, end, long_name = 0, os.fstat(file.fileno()).st_size, None
    places: dict[bytes, tuple[int, int]] = {}
    if not end:
        raise ValueError("it is empty")
    while at < end:
        file.seek(at)
        header = file.read(BLOCK)
        at += BLOCK
        if not header.strip(b"\0"):  # padding; archives joined with `cat` go on after it
            continue
        try:
            size = int(header[124:136].strip(b"\0 ") or b"0", 8)
            intact = int(header[148:156].strip(b"\0 "), 8) == sum(header) - sum(header[148:156]) + 8 * ord(" ")
        except ValueError:
            intact = False
        if not intact or len(header) < BLOCK or size < 0:
            raise ValueError(f"no tar header at byte {at - BLOCK:,}")
        kind = header[156:157]
        if kind == tarfile.GNUTYPE_LONGNAME:
            long_name = file.read(min(size, MAX_SIDECAR)).partition(b"\0")[0]
        elif kind == tarfile.XHDTYPE:
            record = re.search(rb"(?:^|\n)\d+ path=([^\n\0]*)\n", file.read(min(size, MAX_SIDECAR)))
            long_name = record[1] if record else long_name
        elif kind != tarfile.GNUTYPE_LONGLINK:
            prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
            name = long_name or prefix + b"/" * bool(prefix) + header[:100].partition(b"\0")[0]
            long_name = None
            if kind in (tarfile.REGTYPE, tarfile.AREGTYPE):
                places[name] = at, size
            place = places.get(header[157:257].partition(b"\0")[0] if kind == tarfile.LNKTYPE else name)
            if place:  # a hard link names an earlier member
                file.seek(place[0])
                yield os.fsdecode(name).removeprefix("./").lstrip("/"), *place
        at += size + -size % BLOCK
    if at > end:
        raise ValueError("it ends inside a file")
