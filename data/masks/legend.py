"""How the mask files of one data set become class numbers, and class numbers become mask files again."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np
from PIL import Image

from diptych.data.decoding.formats import Unreadable
from diptych.data.masks import orientation
from diptych.data.masks.blends import sharpen
from diptych.data.masks.class_lists import is_void_name, names_by_code
from diptych.data.masks.files import COLOUR, NO_DATA, MaskFile, code_of, read_mask_file
from diptych.data.masks.files import colour_of as colour_of
from diptych.data.sources.layout.class_lists import is_background
from diptych.data.sources.source import Source
from diptych.data.sources.stores import Store

VOID = 255  # the class number of a pixel that is neither learned from nor scored
_STRANGER = -1


@dataclass(frozen=True)
class Legend:
    """A segmenter stores these fields. Their defaults read masks as the release that lacked them did."""

    codes: list[int]  # of the classes, ascending: see files.py
    void: list[int]
    palette: list[int] | None = None  # if the codes are indexes: red, green and blue of each
    is_soft: bool = False  # black and white with compression noise or smooth edges, which are divided at half
    is_blended: bool = False  # likewise, but with other levels than black and white
    is_binary: bool = False  # every value but 0 and void is the second class, as the numbers of objects are
    has_class_files: bool = False  # a file's title, perhaps with its number, is its class
    class_names: list[str] = field(default_factory=list)  # if the data gives any
    void_names: list[str] = field(default_factory=list)
    drawn_on: str = orientation.UPRIGHT  # for images with an EXIF rotation: upright, or as stored
    clear_is_zero: bool = False

    @property
    def names(self) -> list[str]:
        return self.class_names or [self.name_of(code) for code in self.codes]

    @property
    def is_coloured(self) -> bool:
        return max(self.codes + self.void) >= COLOUR

    @property
    def unmarked(self) -> int:
        """The class number of what no file marks, where an image has several."""
        return 0 if self.codes[0] == 0 else VOID

    def name_of(self, code: int) -> str:
        """The value itself, as --void takes it."""
        return "#{:02x}{:02x}{:02x}".format(*colour_of(code)) if self.is_coloured or code >= COLOUR else str(code)

    def read(self, source: Source, index: int, shape: tuple[int, ...]) -> np.ndarray:
        """The class numbers of an image that has this `shape`, in uint8. Raises Unreadable."""
        places = source.locate_masks(index)
        layers = (self._read_layer(source, index, shape, *place) for place in places)
        return next(layers) if len(places) == 1 else _join(layers, shape[:2], self.unmarked)

    def _read_layer(self, source: Source, index: int, shape: tuple[int, ...], store: Store, row: int) -> np.ndarray:
        file = read_mask_file(store, row, self.clear_is_zero)
        classes_hw = self.classes_of(file)
        # A mask that fits only the stored pixels was drawn on them, whatever the others were.
        if self.drawn_on == orientation.STORED or classes_hw.shape != shape[:2]:
            turn = orientation.read_header(source, index).orientation
            fits_only_upright = orientation.is_quarter_turn(turn) and classes_hw.shape != shape[1::-1]
            if turn != 1 and not fits_only_upright and not has_own_turn(store, row):
                classes_hw = orientation.turned(classes_hw, turn)
        if classes_hw.shape != shape[:2]:
            raise Unreadable(describe_mismatch(file.name, file.pixels.shape, shape))
        return classes_hw

    def classes_of(self, file: MaskFile) -> np.ndarray:
        """As the file lies. Raises Unreadable."""
        is_mixed = (self.is_soft or self.is_blended) and not file.is_packed and file.shown.dtype == np.uint8
        if self.has_class_files and (file.title or file.number >= 0):
            return self._fill(file, is_mixed)
        if self.is_soft and not file.is_packed:
            grey_hw = file.shown if file.shown.ndim == 2 else file.shown.mean(axis=2)
            return (grey_hw > (0 if grey_hw.max() == 1 and not file.is_lossy else 127)).astype(np.uint8)
        if is_mixed and not self.has_class_files:
            levels = self.codes + [code for code in self.void if code >= 0]
            return self._look_up(levels, file).astype(np.uint8)[sharpen(file, levels)]
        codes_hw = file.codes(by_index=bool(self.palette))
        if self.is_binary:
            return np.where(self._is_void(codes_hw), np.uint8(VOID), codes_hw != 0)
        return self._translate(codes_hw, file)

    def _is_void(self, codes_hw: np.ndarray) -> np.ndarray:
        return np.isin(codes_hw, [*self.void, NO_DATA], kind="sort")  # a few comparisons, for so short a list

    def _fill(self, file: MaskFile, is_mixed: bool) -> np.ndarray:
        """A file that marks the class of its title."""
        title = f"{file.title}{file.number}" if f"{file.title}{file.number}" in self.class_names else file.title
        if (number := self._number_of(title)) == _STRANGER:
            raise Unreadable(f"its mask {file.name} marks '{title or file.number}', which is no class of this run")
        classes = np.array([self.unmarked, number], np.uint8)
        if is_mixed:
            brightness_hw = file.shown if file.shown.ndim == 2 else file.shown.max(axis=2)
            return classes[(brightness_hw > brightness_hw.max() // 2).view(np.uint8)]
        codes_hw = file.codes(
            by_index=file.palette is not None and bool(file.codes(False).all())
        )  # if it shows no black
        return np.where(self._is_void(codes_hw), np.uint8(VOID), classes[(codes_hw != 0).view(np.uint8)])

    def _number_of(self, name: str) -> int:
        known = [known.casefold() for known in self.class_names]
        if name.casefold() in known:
            return known.index(name.casefold())
        if is_void_name(name) or name.casefold() in map(str.casefold, self.void_names):
            return VOID
        return 0 if is_background(name) and is_background(known[0]) else _STRANGER

    def _translate(self, codes_hw: np.ndarray, file: MaskFile) -> np.ndarray:
        codes = distinct(codes_hw)
        if codes_hw.dtype == np.uint8:
            table = np.zeros(256, np.uint8)
            table[codes] = self._look_up(codes.tolist(), file)
            return cv2.LUT(codes_hw, table)
        return self._look_up(codes.tolist(), file).astype(np.uint8)[np.searchsorted(codes, codes_hw)]

    def _look_up(self, codes: list[int], file: MaskFile) -> np.ndarray:
        """Where both the file and the run name their classes, the names count, and else the values."""
        names = {}
        if self.class_names and file.class_list:
            valued = [code for code in codes if code != NO_DATA and code not in self.void]
            palette = file.palette if self.palette else None
            colours = {} if palette is None else {code: code_of(*palette[code].tolist()) for code in valued}
            names = names_by_code(file.class_list, colours, self.is_coloured or max(codes) >= COLOUR, valued)
        numbers = []
        for code in codes:
            if code in self.void or code == NO_DATA:
                number = VOID
            elif code in names:
                number = self._number_of(names[code])
            else:
                number = self.codes.index(code) if code in self.codes else VOID if code == file.no_data else _STRANGER
            if number == _STRANGER:
                what = f"the class '{names[code]}'" if code in names else f"the value {self.name_of(code)}"
                raise Unreadable(f"its mask has {what}, which is no class of this run")
            numbers.append(number)
        return np.array(numbers)

    def to_image(self, classes_hw: np.ndarray) -> Image.Image:
        """A mask in the form of the training masks."""
        if self.is_coloured:
            return Image.fromarray(np.array([colour_of(code) for code in self.codes], np.uint8)[classes_hw])
        image = Image.fromarray(np.array(self.codes, np.uint8 if self.codes[-1] < 256 else np.uint16)[classes_hw])
        if self.palette:
            image.putpalette(self.palette)
        return image

    def to_class_list(self) -> str:
        """A classes.csv that names the values of `to_image`. Beside such masks, it is read again with them."""
        text = io.StringIO()
        values = [self.name_of(code) for code in self.codes]
        csv.writer(text, lineterminator="\n").writerows([("value", "name"), *zip(values, self.names)])
        return text.getvalue()


def distinct(codes_hw: np.ndarray) -> np.ndarray:
    """`np.unique`, which is quick on only those pixels that differ from the one before."""
    codes_n = codes_hw.ravel()
    return np.unique(np.append(codes_n[1:][codes_n[1:] != codes_n[:-1]], codes_n[0]))


def has_own_turn(store: Store, row: int) -> bool:
    """Whether a mask file has a rotation tag itself, which the decoder has then followed."""
    return orientation.parse_header(store.head(row, store.index.arrays["sizes"].item(row))).orientation != 1


def _join(layers: Iterable[np.ndarray], shape: tuple[int, ...], unmarked: int) -> np.ndarray:
    """A smaller thing covers a larger, as a nucleus does its cell. Any class covers void, and void the background."""
    joined_hw, things = np.full(shape, unmarked, np.uint8), []
    for layer_hw in layers:  # there may be hundreds, so only what they mark is kept
        joined_hw[layer_hw == VOID] = VOID
        places_n = np.flatnonzero((layer_hw != unmarked) & (layer_hw != VOID))
        things.append((places_n, layer_hw.take(places_n)))
    for places_n, classes_n in sorted(things, key=lambda thing: -len(thing[0])):
        joined_hw.put(places_n, classes_n)
    return joined_hw


def describe_mismatch(mask_name: str, mask_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> str:
    sizes = [f"{shape[1]} x {shape[0]}" for shape in (image_shape, mask_shape)]
    return f"it is {sizes[0]} pixels, and its mask {mask_name} is {sizes[1]}"
