"""One pass over all mask files, which notes what is in each and checks its size."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks import orientation
from diptych.data.masks.files import COLOUR, NO_DATA, MaskFile, code_of, colour_of, read_mask_file
from diptych.data.masks.legend import describe_mismatch, distinct
from diptych.data.progress import progress_bar
from diptych.data.skipped import printable
from diptych.data.sources.layout.class_lists import ClassList
from diptych.data.sources.source import Source

T = TypeVar("T")
_MOST_KEPT = 300  # codes of one file, and its highest. More are no classes, but blends or the numbers of objects


@dataclass(slots=True)
class Entry:
    """One mask file."""

    source: Source
    index: int  # of its image
    position: int  # among that image's files
    shape: tuple[int, ...]
    codes: np.ndarray  # that it shows
    indexes: np.ndarray | None  # into its palette, which gives `codes` in the same order
    title: str
    number: int
    class_list: ClassList | None
    is_lossy: bool
    is_packed: bool
    turn: int = 1  # its image's EXIF orientation
    image_shape: tuple[int, ...] | None = None  # once upright, unless the image is unreadable

    @property
    def name(self) -> str:
        store, row = self.source.locate_masks(self.index)[self.position]
        return printable(store.index.name(row))

    def read(self) -> MaskFile:
        return read_mask_file(*self.source.locate_masks(self.index)[self.position])

    def colours(self, by_index: bool) -> dict[int, int]:
        """The code of each index's colour."""
        return dict(zip(self.indexes.tolist(), self.codes.tolist())) if by_index and self.indexes is not None else {}

    def values(self, by_index: bool) -> list[int]:
        codes = self.indexes if by_index and self.indexes is not None else self.codes
        return [code for code in codes.tolist() if code != NO_DATA]


@dataclass
class Census:
    images: list[list[Entry]] = field(default_factory=list)
    no_data: set[int] = field(default_factory=set)  # the values that tags call so
    has_gaps: bool = False  # pixels without any value

    @property
    def files(self) -> list[Entry]:
        return [entry for entries in self.images for entry in entries]

    def palette(self) -> list[int] | None:
        """If the masks are best read by index: no index has two colours, and any masks without a palette are grey
        with such numbers as indexes are."""
        colours: dict[int, int] = {}
        greys = set[int]()
        for entry in self.files:
            if entry.indexes is None:
                greys.update(entry.values(False))
            elif any(colours.setdefault(index, code) != code for index, code in entry.colours(True).items()):
                return None
        if colours.keys() == {0, 1} and colours[0] == 0 and colours[1] >= COLOUR:  # 0 and 1 beside 0 and 255
            greys.discard(255)
        if not colours or not all(0 <= code < 64 or code in colours for code in greys):
            return None
        return [byte for index in range(256) for byte in colour_of(colours.get(index, 0))]


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of them, from all over."""
    return items[:: 1 + (len(items) - 1) // count] if items else items


def take_census(sides: Sequence[Source]) -> Census:
    census = Census()
    images = [(source, index) for source in sides for index in np.flatnonzero(source.has_mask()).tolist()]
    with progress_bar("Reading masks", len(images)) as progress:
        for source, index in images:
            entries = []
            for position, place in enumerate(source.locate_masks(index)):
                with refusing_unreadable(source, index):
                    file = read_mask_file(*place)
                entries.append(_describe(source, index, position, file))
                census.no_data |= set() if file.no_data is None else {file.no_data}
            _check_sizes(entries)
            census.images.append(entries)
            census.has_gaps |= any(NO_DATA in entry.codes for entry in entries)
            progress.update()
    return census


@contextlib.contextmanager
def refusing_unreadable(source: Source, index: int) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise UserError(
            printable(f"Cannot use {source.name(index)} with {source.mask_name(index)}: {error}. ")
            + "Save the mask again as a PNG, or leave the image out with --exclude."
        ) from None


def _describe(source: Source, index: int, position: int, file: MaskFile) -> Entry:
    codes, indexes = distinct(file.codes(by_index=True)).astype(np.int64), None
    codes = np.delete(codes, slice(_MOST_KEPT, -1))
    if file.palette is not None:
        indexes = codes[codes != NO_DATA]
        codes = np.array([code_of(*colour) for colour in file.palette[indexes].tolist()], np.int64)
    about = file.title, file.number, file.class_list, file.is_lossy, file.is_packed
    return Entry(source, index, position, file.pixels.shape[:2], codes, indexes, *about)


def _check_sizes(entries: list[Entry]) -> None:
    """By the image's header. It is decoded only where that does not fit, or tells nothing."""
    source, index = entries[0].source, entries[0].index
    try:
        header = orientation.read_header(source, index)
        fits = all(entry.shape == header.shape for entry in entries)
        shape = header.shape if fits and header.shape else source.read(index).shape[:2]
    except Unreadable:  # the run skips it, and says so
        return
    for entry in entries:
        entry.turn, entry.image_shape = header.orientation, shape
        if entry.shape != shape and not (entry.shape == shape[::-1] and orientation.is_quarter_turn(entry.turn)):
            raise UserError(
                f"{printable(source.name(index))}: {describe_mismatch(entry.name, entry.shape, shape)}. "
                "Save each mask at its image's size, or leave the image out with --exclude."
            )
