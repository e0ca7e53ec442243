"""The groups of a large input are kept in the user's cache, for as long as none of its files changes."""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diptych.data.sources.cache import CACHE_FROM, SETTLING_NS, cache_folder, write_cached
from diptych.data.sources.index import stamp
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ArrayStore

RULES_VERSION = 1  # raise it when the same images would be grouped otherwise
CACHE_FROM_BYTES = 50 << 20  # a few large images take as long as many small ones


def cache_path(sources: Sequence[Source], flags: object) -> Path | None:
    """A name that changes with any of the images. None if the result is not worth keeping, or cannot be kept."""
    size = sum(int(source.column("sizes").sum()) for source in sources)
    if sum(map(len, sources)) < CACHE_FROM and size < CACHE_FROM_BYTES:
        return None
    folder = cache_folder()
    roots = [os.path.realpath(store.root) for source in sources for store in source.stores if store.root]
    if any(Path(os.path.realpath(folder)).is_relative_to(root) for root in roots):
        return None  # nothing is written among the data
    key = hashlib.sha256(ascii((RULES_VERSION, flags, roots)).encode())
    for source in sources:
        stamps_n3 = np.array([stamp(path) for path in _files_of(source)], np.int64).reshape(-1, 3)
        if (stamps_n3[:, 2] > time.time_ns() - SETTLING_NS).any():
            return None
        key.update(ascii((len(source), source.prefixes, source.groups_from)).encode())
        arrays = [stamps_n3, source.rows, source.groups]
        for store in source.stores:
            arrays += [store.index.arrays.get(name) for name in ("names", "shards", "offsets", "heights", "widths")]
            if isinstance(store, ArrayStore) and not store.file:
                arrays.append(store.pixels)
        for values in arrays:
            key.update(b"none" if values is None else values.tobytes())
    return folder / f"groups-{key.hexdigest()[:24]}.npz"


def _files_of(source: Source) -> list[str]:
    shared = [shard for store in source.stores for shard in store.index.meta.get("shards", ())]
    shared += [store.file for store in source.stores if isinstance(store, ArrayStore) and store.file]
    own = (store.path(row) for store, row in map(source.locate, range(len(source))))
    return shared + [path for path in own if path]


def load(path: Path) -> tuple[np.ndarray, list[str], list[int]] | None:
    """What `save` was given, unless the file is missing or damaged."""
    try:
        with np.load(io.BytesIO(path.read_bytes())) as arrays:
            return arrays["numbers"], arrays["found"].tolist(), arrays["unreadable"].tolist()
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None


def save(path: Path, numbers: np.ndarray, found: list[str], unreadable: list[int]) -> None:
    np.savez(file := io.BytesIO(), numbers=numbers, found=np.array(found, str), unreadable=np.array(unreadable, int))
    write_cached(path, file.getvalue())
