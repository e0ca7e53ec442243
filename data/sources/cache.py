"""Scan once: the master builds an index or takes it from the user's cache, and every rank maps the same file."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from diptych import dist
from diptych.data.sources.index import FORMAT_VERSION, Index, stamp, strings

RULES_VERSION = 8  # raise it when a scan would read the same files otherwise, so that no cached index is used
CACHE_FROM = 1000  # images; fewer are scanned faster than a cache is checked
SIZES_CHECKED = 5000  # a file replaced in place leaves no trace on its folder, and asking for every file is a full scan
SETTLING_NS = 2 * 10**9  # a second change within one tick of a coarse clock would leave the stamps as they are


def cache_folder() -> Path:
    """All that is in it can be made again."""
    return platformdirs.user_cache_path("diptych")


def shared_index(key: object, scan: Callable[[], Index]) -> Index:
    """Collective. The index travels by broadcast, so nodes need no shared cache folder."""
    folder = cache_folder()
    path = folder / f"index-{hashlib.sha256(ascii((FORMAT_VERSION, RULES_VERSION, key)).encode()).hexdigest()[:24]}.bin"
    content = dist.on_master(lambda: _cached(path) or _scanned(scan))
    index = Index.from_buffer(content)
    if len(index) < CACHE_FROM:
        return index
    inside_data = Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(index.meta["root"]))
    if dist.is_local_master() and not inside_data and _mapped(path, content) is None:
        write_cached(path, content)
    dist.barrier()
    return _mapped(path, content) or index


def release_freed_memory() -> None:
    """glibc would keep what a scan or a score has freed, and every worker would inherit it."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _scanned(scan: Callable[[], Index]) -> bytes:
    started = time.time_ns()
    index = scan()
    index.meta["settled"] = bool((index.arrays["stamps"][2::3] < started - SETTLING_NS).all())
    return index.to_bytes()


def _cached(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
        index = Index.from_buffer(content)
    except (OSError, ValueError):
        return None
    stamps = [value for watched in strings(index.arrays["watched"]) for value in stamp(watched)]
    if not index.meta["settled"] or stamps != index.arrays["stamps"].tolist():
        return None
    if index.meta["kind"] == "files":
        for row in np.random.default_rng().choice(len(index), min(len(index), SIZES_CHECKED), replace=False):
            if stamp(os.path.join(index.meta["root"], index.name(row)))[0] != index.arrays["sizes"][row]:
                return None
    return content


def _mapped(path: Path, content: bytes) -> Index | None:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        if file.read(16) == content[:16]:  # the checksum is in there
            return Index.from_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return None


def write_cached(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:  # a read-only or full cache only costs time
        with contextlib.suppress(OSError):
            partial.unlink()
