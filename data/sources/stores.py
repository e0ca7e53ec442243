"""Where an index's images are kept, and how to get one."""

import os
import weakref
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from diptych.data import order
from diptych.data.decoding.decode import LARGE_FILE, decode, read_file
from diptych.data.decoding.formats import Unreadable, as_pixels
from diptych.data.decoding.readings import reading_for
from diptych.data.sources.containers.members import Member, read_member
from diptych.data.sources.containers.parquet import read_block
from diptych.data.sources.index import BAND, MASK, Index
from diptych.data.sources.tables.formats import import_pyarrow

OPEN_FILES = 64  # shards that a process keeps open; more than are streamed side by side


class Store:
    """Images as files under the index's root."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.root = index.meta["root"]
        self._folder = os.fsencode(os.path.join(self.root, ""))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process opens its own files, and starts with empty caches."""
        return type(self), (self.index,)

    @cached_property
    def masks(self) -> "Store | None":
        """The masks that belong to these images, which lie in the same kind of place."""
        index = self.index.attached(MASK)
        return None if index is None else open_store(index)

    @cached_property
    def bands(self) -> "Store | None":
        """The files of those images that have a file for each band."""
        index = self.index.attached(BAND)
        return None if index is None else open_store(index)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """See `Source.blocks`. Here each image is read alone, and is not kept."""
        return np.arange(len(self.index)), np.zeros(len(self.index), np.int64)

    def path(self, row: int) -> str | None:
        """The image's own file, if it has one."""
        return None if self.index.attached_rows(BAND, row) else os.path.join(self.root, self.index.name(row))

    def read(self, row: int, min_side: int | None) -> np.ndarray:
        if self.bands and (band_rows := self.index.attached_rows(BAND, row)):
            return _stack_bands([self.bands.read(band_row, min_side) for band_row in band_rows])
        return self._read_file(row, min_side)

    def head(self, row: int, count: int) -> bytes:
        """The first bytes of what is stored, undecoded. The files of an image's bands follow each other."""
        if self.bands and (band_rows := self.index.attached_rows(BAND, row)):
            return b"".join(self.bands.head(band_row, count) for band_row in band_rows)[:count]
        return self._head_of_file(row, count)

    def _read_file(self, row: int, min_side: int | None) -> np.ndarray:
        name = self.index.name_bytes(row)
        path = name if name[:1] == b"/" or (os.name == "nt" and os.path.isabs(name)) else self._folder + name
        return decode(read_file(path, self.index.arrays["sizes"].item(row)), min_side)

    def _head_of_file(self, row: int, count: int) -> bytes:
        path = os.path.join(self.root, self.index.name(row))
        return read_span(path, 0, min(count, self.index.arrays["sizes"][row]))


def _stack_bands(files_hwc: list[np.ndarray]) -> np.ndarray:
    """Coarse bands are enlarged to the finest. A band that was saved as RGB, in grey or in one tint, counts once."""
    height, width = max(file_hwc.shape[:2] for file_hwc in files_hwc)
    bands_hw = [np.asarray(reading_for(file_hwc, None)).max(axis=2) for file_hwc in files_hwc]
    return as_pixels(
        np.dstack([band if band.shape == (height, width) else cv2.resize(band, (width, height)) for band in bands_hw])
    )


class ShardStore(Store):
    """Images as spans of archives. Tars stay open, or the system would not read ahead while they are streamed."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._open: dict[str, int] = {}  # the least recently used first
        weakref.finalize(self, _close_all, self._open)

    def path(self, row: int) -> None:
        return None

    def _read_file(self, row: int, min_side: int | None) -> np.ndarray:
        return decode(self.head(row, self.index.arrays["sizes"].item(row)), min_side)

    def _head_of_file(self, row: int, count: int) -> bytes:
        arrays = self.index.arrays
        shard = self.index.meta["shards"][arrays["shards"].item(row)]
        offset, size = arrays["offsets"].item(row), min(count, arrays["sizes"].item(row))
        if "checksums" in arrays and arrays["checksums"].item(row) >= 0:
            columns = ("offsets", "sizes", "methods", "packed_sizes", "checksums")
            return _read_from_zip(shard, Member("", *(arrays[key].item(row) for key in columns)), size)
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


def _read_from_zip(path: str, member: Member, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return read_member(file, member, count)
    except OSError as error:
        raise Unreadable(f"{os.path.basename(path)}: {error.strerror}") from None
    except ValueError as error:
        raise Unreadable(f"cannot be unpacked from the zip: {error}") from None


class ParquetStore(Store):
    """Images in the row groups of Parquet files. A group can only be read whole, so the latest ones are kept."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._blocks: dict[int, Any] = {}  # the least recently used first
        self._cached_bytes = 0
        self._block_bytes = np.array([size for *_, size in index.meta["blocks"]], np.int64)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.index.arrays["blocks"], self._block_bytes

    def path(self, row: int) -> None:
        return None

    def _read_file(self, row: int, min_side: int | None) -> np.ndarray:
        return decode(self._content(row), min_side)

    def _head_of_file(self, row: int, count: int) -> bytes:
        return self._content(row)[:count]

    def _content(self, row: int) -> bytes:
        block = self.index.arrays["blocks"].item(row)
        number, group, column, _ = self.index.meta["blocks"][block]
        path = self.index.meta["shards"][number]
        try:
            value = self._block(block, path, group, column)[self.index.arrays["offsets"].item(row)].as_py()
        except (OSError, ValueError, IndexError, import_pyarrow().ArrowException) as error:
            raise Unreadable(f"{os.path.basename(path)}: {getattr(error, 'strerror', None) or error}") from None
        if isinstance(value, dict):
            if not value["bytes"] and value.get("path"):  # the table only points to the file
                return read_file(os.path.join(os.path.dirname(path), str(value["path"])))
            value = value["bytes"]
        if not value or not isinstance(value, bytes):
            raise Unreadable("the row has no image")
        return value

    def _block(self, block: int, path: str, group: int, column: str) -> Any:
        values = self._blocks.pop(block, None)
        if values is None:
            room = order.WINDOW_BYTES + self._block_bytes.max()  # for the groups that are shuffled together
            while self._blocks and self._cached_bytes + self._block_bytes[block] > room:
                oldest = next(iter(self._blocks))
                del self._blocks[oldest]
                self._cached_bytes -= self._block_bytes.item(oldest)
            values = read_block(path, group, column)
            self._cached_bytes += self._block_bytes.item(block)
        self._blocks[block] = values
        return values


class ArrayStore(Store):
    """Decoded images in one flat array of bytes: a packed copy's memory map, or memory."""

    DTYPES = ("uint8", "<u2", "<i2", "<f4")

    def __init__(self, index: Index, pixels: np.ndarray, file: str | None = None) -> None:
        super().__init__(index)
        self.pixels = pixels.view()
        self.pixels.flags.writeable = False
        self.file = file

    @classmethod
    def mapped(cls, index: Index, file: str) -> "ArrayStore":
        return cls(index, np.asarray(np.memmap(file, np.uint8, "r")), file)

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.mapped, (self.index, self.file)) if self.file else (type(self), (self.index, self.pixels))

    @cached_property
    def masks(self) -> "Store | None":
        """They lie among the images' pixels."""
        index = self.index.attached(MASK)
        return None if index is None else ArrayStore(index, self.pixels)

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


def open_store(index: Index) -> Store:
    """For an index that a scan made."""
    return {"files": Store, "shards": ShardStore, "parquet": ParquetStore}[index.meta["kind"]](index)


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
