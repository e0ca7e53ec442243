"""Mask files: from their values to class numbers, and back.

A pixel's code is its palette index or its grey value. A colour's code is COLOUR plus its three bytes.
"""

import io
import warnings
from dataclasses import dataclass

import numpy as np
from PIL import Image

from diptych.data.decoding.formats import Unreadable, as_unreadable, check_size, identify
from diptych.data.sources.source import Source

COLOUR = 1 << 32
VOID = 255  # the class number of a pixel that is neither learned from nor scored


@dataclass(frozen=True)
class Legend:
    """How one data set's masks are read. A segmenter stores these fields."""

    codes: list[int]  # of the classes, ascending
    void: list[int]
    palette: list[int] | None = None  # if the codes are indexes: red, green and blue of each
    is_soft: bool = False  # black and white with compression noise or smooth edges, which are divided at half

    @property
    def names(self) -> list[str]:
        return [self.name_of(code) for code in self.codes]

    @property
    def is_coloured(self) -> bool:
        return max(self.codes + self.void) >= COLOUR

    def name_of(self, code: int) -> str:
        return "#{:02x}{:02x}{:02x}".format(*colour_of(code)) if self.is_coloured else str(code)

    def read(self, source: Source, index: int, shape: tuple[int, ...]) -> np.ndarray:
        """The class numbers of an image that has this `shape`, in uint8. Raises Unreadable."""
        paletted = read_paletted(source, index) if self.palette else None
        codes_hw = read_codes(source, index) if paletted is None else np.array(paletted)
        if codes_hw.shape != shape[:2]:
            raise Unreadable(describe_mismatch(source, index, codes_hw.shape, shape))
        if self.is_soft:
            return (codes_hw > 127).astype(np.uint8)
        known = np.array(sorted(self.codes + self.void))
        places_hw = np.searchsorted(known, codes_hw).clip(max=len(known) - 1)
        if (strangers := codes_hw[known[places_hw] != codes_hw]).size:
            raise Unreadable(f"its mask has the value {self.name_of(int(strangers[0]))}, which is no class of this run")
        return np.array([VOID if code in self.void else self.codes.index(code) for code in known], np.uint8)[places_hw]

    def to_image(self, classes_hw: np.ndarray) -> Image.Image:
        """A mask in the form of the training masks."""
        if self.is_coloured:
            return Image.fromarray(np.array([colour_of(code) for code in self.codes], np.uint8)[classes_hw])
        image = Image.fromarray(np.array(self.codes, np.uint8 if self.codes[-1] < 256 else np.uint16)[classes_hw])
        if self.palette:
            image.putpalette(self.palette)
        return image


def colour_of(code: int) -> tuple[int, ...]:
    return tuple((code - COLOUR).to_bytes(3)) if code >= COLOUR else (code,) * 3


def code_of(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR + int.from_bytes([red, green, blue])


def read_codes(source: Source, index: int) -> np.ndarray:
    """By what the mask shows, so a palette gives its colours. Raises Unreadable."""
    place = source.locate_mask(index)
    assert place is not None
    pixels_hwc = np.asarray(place[0].read(place[1], None))
    if pixels_hwc.dtype.kind == "f" and not (pixels_hwc == np.rint(pixels_hwc)).all():
        raise Unreadable("its mask has fractions, where classes need whole numbers")
    if pixels_hwc.shape[2] == 1:
        return pixels_hwc[..., 0].astype(np.int64)
    if pixels_hwc.shape[2] != 3 or pixels_hwc.dtype != np.uint8:
        raise Unreadable(f"its mask has {pixels_hwc.shape[2]} bands of {pixels_hwc.dtype}, and needs one, or 8-bit RGB")
    red, green, blue = np.moveaxis(pixels_hwc.astype(np.int64), 2, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def mask_format(source: Source, index: int) -> str | None:
    place = source.locate_mask(index)
    assert place is not None
    return identify(place[0].head(place[1], 256))


def read_paletted(source: Source, index: int) -> Image.Image | None:
    """The mask, if it has a palette. Raises Unreadable."""
    place = source.locate_mask(index)
    assert place is not None
    store, row = place
    data = store.head(row, store.index.arrays["sizes"].item(row))
    if (kind := identify(data)) not in ("PNG", "GIF", "BMP", "TIFF"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[kind])
            if image.mode != "P":
                return None
            check_size(image.height, image.width, file_size=len(data))
            image.load()
    except Image.UnidentifiedImageError:  # a kind of TIFF that only our own reader knows
        return None
    except Exception as error:
        raise as_unreadable(error, kind) from None
    return image


def describe_mismatch(source: Source, index: int, mask_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> str:
    sizes = [f"{shape[1]} x {shape[0]}" for shape in (image_shape, mask_shape)]
    return f"it is {sizes[0]} pixels, and its mask {source.mask_name(index)} is {sizes[1]}"
