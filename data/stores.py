"""Where an index's images are kept, and how to get one."""

import os

import numpy as np

from data.decode import decode, read_file
from data.formats import Unreadable
from data.index import Index


class Store:
    """Images as files under the index's root."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.root = index.meta["root"]

    def path(self, row: int) -> str | None:
        """The image's own file, if it has one."""
        return os.path.join(self.root, self.index.name(row))

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        return decode(read_file(os.path.join(self.root, self.index.name(row))), min_side)

    def head(self, row: int, count: int) -> bytes:
        """The first bytes of what is stored, undecoded."""
        path = os.path.join(self.root, self.index.name(row))
        return read_span(path, 0, min(count, self.index.arrays["sizes"][row]))


class ShardStore(Store):
    """Images as spans of tar files."""

    def path(self, row: int) -> None:
        return None

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        return decode(self.head(row, self.index.arrays["sizes"][row]), min_side)

    def head(self, row: int, count: int) -> bytes:
        arrays = self.index.arrays
        shard = self.index.meta["shards"][arrays["shards"][row]]
        return read_span(shard, arrays["offsets"][row], min(count, arrays["sizes"][row]))


class ArrayStore(Store):
    """Decoded images in one flat array of bytes: a packed copy's memory map, or memory."""

    DTYPES = ("uint8", "<u2", "<i2", "<f4")

    def __init__(self, index: Index, pixels: np.ndarray) -> None:
        super().__init__(index)
        self.pixels = pixels

    def path(self, row: int) -> None:
        return None

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        arrays = self.index.arrays
        start = arrays["offsets"][row]
        values = self.pixels[start : start + arrays["sizes"][row]].copy().view(self.DTYPES[arrays["dtypes"][row]])
        return values.reshape(arrays["heights"][row], arrays["widths"][row], -1)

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
