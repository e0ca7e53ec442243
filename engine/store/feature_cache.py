"""Features in the user's cache folder, so that all commands share one pass of a network over an image.

A network has one SQLite file, named after its weights. An image is found by the pixels that the network gets, never by
a path or a time. A cache that is read-only, full, busy or damaged only costs time.
"""

import contextlib
import hashlib
import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from diptych.data.sources.cache import cache_folder

FORMAT_VERSION = 2
CACHE_BYTES = 4 << 30  # beyond this, the files that were used longest ago are deleted
PAGE_BYTES = 1 << 14
BUSY_SECONDS = 1.0


class FeatureCache:
    """`settings` are whatever else sets the features, such as the normalisation. Each rank opens its own."""

    def __init__(self, network: nn.Module, settings: object) -> None:
        self.path = cache_folder() / "features" / f"{_digest(network, settings)}.sqlite"
        self.connection: sqlite3.Connection | None = None
        with self._tolerating_faults():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS)
            self.connection.executescript(
                f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA max_page_count = {CACHE_BYTES // PAGE_BYTES};"
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER);"
            )
            self.path.touch()

    def get(self, key: bytes) -> bytes | None:
        with self._tolerating_faults():
            query = "SELECT value, checksum FROM entries WHERE key = ?"
            row = self.connection.execute(query, (key,)).fetchone() if self.connection else None
            if row and isinstance(row[0], bytes) and zlib.crc32(key + row[0]) == row[1]:
                return row[0]
        return None

    def put(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        if self.connection and entries:
            rows = [(key, value, zlib.crc32(key + value)) for key, value in entries]
            with self._tolerating_faults(), self.connection:
                self.connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def get_number(self, name: str) -> float | None:
        value = self.get(name.encode())
        return None if value is None else struct.unpack("d", value)[0]

    def put_number(self, name: str, number: float) -> None:
        self.put([(name.encode(), struct.pack("d", number))])

    def discard(self) -> None:
        """Delete what is stored, and go on without a cache."""
        if self.connection:
            self.connection.close()
        self.connection = None
        with contextlib.suppress(OSError):
            self.path.unlink()

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        with contextlib.suppress(OSError):
            _delete_oldest(self.path.parent)

    @contextlib.contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, sqlite3.OperationalError):
            pass
        except sqlite3.DatabaseError:  # the file is damaged
            self.discard()


def key_of(pixels_hwc: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{pixels_hwc.dtype}{pixels_hwc.shape}".encode())
    digest.update(np.ascontiguousarray(pixels_hwc).data)
    return digest.digest()[:16]


def _digest(network: nn.Module, settings: object) -> str:
    names = [module.description.name for module in network.modules() if hasattr(module, "description")]  # type: ignore[union-attr]
    digest = hashlib.sha256(ascii((FORMAT_VERSION, settings, names, network)).encode())
    for tensor in network.state_dict().values():
        digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
    return digest.hexdigest()[:32]


def _delete_oldest(folder: Path) -> None:
    kept_bytes = 0
    for number, path in enumerate(sorted(folder.iterdir(), key=os.path.getmtime, reverse=True)):
        kept_bytes += path.stat().st_size
        if number and kept_bytes > CACHE_BYTES:
            path.unlink()
