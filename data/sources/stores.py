"""Where an index's images are kept, and how to get one."""

import os
import weakref

import numpy as np

from diptych.data.decoding.decode import LARGE_FILE, decode, read_file
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.index import Index

OPEN_FILES = 64  # shards that a process keeps open; more than are streamed side by side


class Store:
    """Images as files under the index's root."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.root = index.meta["root"]
        self._folder = os.fsencode(os.path.join(self.root, ""))

    def path(self, row: int) -> str | None:
        """The image's own file, if it has one."""
        return os.path.join(self.root, self.index.name(row))

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        name = self.index.name_bytes(row)
        path = name if name[:1] == b"/" or (os.name == "nt" and os.path.isabs(name)) else self._folder + name
        return decode(read_file(path, self.index.arrays["sizes"].item(row)), min_side)

    def head(self, row: int, count: int) -> bytes:
        """The first bytes of what is stored, undecoded."""
        path = os.path.join(self.root, self.index.name(row))
        return read_span(path, 0, min(count, self.index.arrays["sizes"][row]))


class ShardStore(Store):
    """Images as spans of tar files. These stay open, or the system would not read ahead while they are streamed."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._open: dict[str, int] = {}  # the least recently used first
        weakref.finalize(self, _close_all, self._open)

    def path(self, row: int) -> None:
        return None

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        return decode(self.head(row, self.index.arrays["sizes"].item(row)), min_side)

    def head(self, row: int, count: int) -> bytes:
        arrays = self.index.arrays
        shard = self.index.meta["shards"][arrays["shards"].item(row)]
        offset, size = arrays["offsets"].item(row), min(count, arrays["sizes"].item(row))
        if size < LARGE_FILE and hasattr(os, "pread"):  # forked workers share a descriptor's position
            try:
                descriptor = self._open.pop(shard) if shard in self._open else os.open(shard, os.O_RDONLY)
                self._open[shard] = descriptor
                if len(self._open) > OPEN_FILES:
                    os.close(self._open.pop(next(iter(self._open))))
                if len(data := os.pread(descriptor, size, offset)) == size:
                    return data
            except OSError:  # perhaps a stale handle on a network share: a fresh one works, or gives the reason
                _close_all(self._open)
        return read_span(shard, offset, size)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class ArrayStore(Store):
    """Decoded images in one flat array of bytes: a packed copy's memory map, or memory."""

    DTYPES = ("uint8", "<u2", "<i2", "<f4")

    def __init__(self, index: Index, pixels: np.ndarray) -> None:
        super().__init__(index)
        self.pixels = pixels.view()
        self.pixels.flags.writeable = False

    def path(self, row: int) -> None:
        return None

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        """A read-only view, so that a crop touches only its own pixels."""
        arrays = self.index.arrays
        start = arrays["offsets"].item(row)
        values = self.pixels[start : start + arrays["sizes"].item(row)]
        if dtype := arrays["dtypes"].item(row):
            values = np.require(values.view(self.DTYPES[dtype]), requirements="A")  # it may follow an odd-sized image
        return values.reshape(arrays["heights"].item(row), arrays["widths"].item(row), -1)

    def head(self, row: int, count: int) -> bytes:
        start = self.index.arrays["offsets"][row]
        return self.pixels[start : start + min(count, self.index.arrays["sizes"][row])].tobytes()


def read_span(path: str, offset: int, size: int) -> bytes:
    if size <= 0:
        return b""
    try:
        with open(path, "rb") as file:
            if offset + size > os.fstat(file.fileno()).st_size:
                raise Unreadable("truncated: the archive ends inside this image")
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise Unreadable(f"{os.path.basename(path)}: {error.strerror}") from None
