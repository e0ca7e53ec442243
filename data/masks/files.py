"""One mask file as an array of codes, before anything is known of what they mean.

A pixel's code is its palette index or its grey value. A colour's code is COLOUR plus its three bytes.
"""

import io
import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable, as_unreadable, check_size, identify
from diptych.data.decoding.readings import other_readings, reading_for
from diptych.data.sources.layout.class_lists import ClassEntry, ClassList
from diptych.data.sources.stores import ArrayStore, Store

COLOUR = 1 << 32
NO_DATA = -(1 << 31)  # the code of a pixel that has no value. It is always void


@dataclass
class MaskFile:
    name: str
    pixels: np.ndarray  # whole numbers or palette indexes (H, W), or colours (H, W, 3)
    palette: np.ndarray | None = None  # (256, 3)
    title: str = ""  # what its path adds to its image's, such as apple
    number: int = -1  # likewise
    class_list: ClassList | None = None
    no_data: int | None = None  # the value that its tag calls so
    is_lossy: bool = False
    is_packed: bool = False  # and so its values have been interpreted already

    @cached_property
    def shown(self) -> np.ndarray:
        """As a viewer shows it, so a palette gives its colours. Grey is (H, W), however it was saved."""
        pixels = self.pixels if self.palette is None else self.palette[self.pixels]
        is_grey = pixels.ndim == 3 and all(np.array_equal(pixels[..., 0], pixels[..., band]) for band in (1, 2))
        return np.ascontiguousarray(pixels[..., 0]) if is_grey else pixels

    def codes(self, by_index: bool) -> np.ndarray:
        if by_index and self.palette is not None:
            return self.pixels
        return self.shown if self.shown.ndim == 2 else codes_of(self.shown)


def colour_of(code: int) -> tuple[int, ...]:
    return tuple((code - COLOUR).to_bytes(3)) if code >= COLOUR else (code,) * 3


def code_of(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR + int.from_bytes([red, green, blue])


def codes_of(colours: np.ndarray) -> np.ndarray:
    """`code_of` along the last axis."""
    red, green, blue = np.moveaxis(colours.astype(np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def read_mask_file(store: Store, row: int, clear_is_zero: bool = True) -> MaskFile:
    """Unless `clear_is_zero`, transparency is shown on white, as in a picture. Raises Unreadable."""
    index = store.index
    if isinstance(store, ArrayStore):
        return _unpack(store, row)
    data = store.head(row, index.arrays["sizes"].item(row))
    kind = identify(data)
    if (paletted := _read_paletted(data, kind)) is not None:
        file = MaskFile(index.name(row), np.asarray(paletted), _as_palette(paletted.getpalette() or []))
    else:
        no_data = _no_data_value(data) if kind == "TIFF" else None
        pixels_hwc = decode(data) if data else store.read(row, None)  # which says why there are no bytes
        pixels = _whole_numbers(_without_alpha(pixels_hwc) if clear_is_zero else pixels_hwc, no_data)
        is_lossy = kind in ("JPEG", "HEIC") or (kind == "WEBP" and b"VP8L" not in data[:64])
        file = MaskFile(index.name(row), pixels, no_data=no_data, is_lossy=is_lossy)
    file.title = index.meta["mask_titles"][index.arrays["titles"].item(row)]
    file.number = index.arrays["numbers"].item(row)
    if (place := index.arrays["class_lists"].item(row)) >= 0:
        file.class_list = index.meta["class_lists"][place]
    return file


def _unpack(store: ArrayStore, row: int) -> MaskFile:
    """A packed copy holds class numbers, and the legend that they came from."""
    legend, classes_hw = store.index.meta["legend"], store.read(row, None)[..., 0]
    codes = np.full(256, NO_DATA)
    codes[: len(legend["codes"])] = legend["codes"]
    file = MaskFile(store.index.name(row), codes[classes_hw], is_packed=True)
    if legend["palette"]:
        file.palette = _as_palette(legend["palette"])
    if legend["class_names"]:
        entries = [
            ClassEntry(name=name, number=code, colour=list(colour_of(code)) if max(codes) >= COLOUR else None)
            for code, name in zip(legend["codes"], legend["class_names"])
        ]
        file.class_list = ClassList(file="the packed copy", entries=entries, is_numbered=True, problem="")
    file.shown = file.pixels  # they are codes already
    return file


def _as_palette(flat: list[int]) -> np.ndarray:
    return np.array((flat + [0] * 768)[:768], np.uint8).reshape(256, 3)


def _read_paletted(data: bytes, kind: str | None) -> Image.Image | None:
    if kind not in ("PNG", "GIF", "BMP", "TIFF") or (kind == "PNG" and data[25:26] != b"\x03"):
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


def _no_data_value(data: bytes) -> int | None:
    """That of a GeoTIFF, if it is a whole number."""
    import tifffile  # here, since few commands need it

    from diptych.data.decoding.tiff.colours import no_data_value

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            value = no_data_value(tiff.pages.first)
    except Exception:  # the decoder will give the reason
        return None
    return int(value) if value is not None and value.is_integer() and abs(value) < 1 << 24 else None


def _without_alpha(pixels_hwc: np.ndarray) -> np.ndarray:
    """What is painted on a clear sheet keeps its colour, and the sheet is 0. Paint that is all black becomes white."""
    bands = pixels_hwc.shape[2] + 1
    if pixels_hwc.dtype != np.uint8 or bands not in (2, 4) or bands not in other_readings(pixels_hwc):
        return pixels_hwc
    with_alpha_hwc = np.asarray(reading_for(pixels_hwc, bands))
    colour_hwc, alpha_hw1 = with_alpha_hwc[..., :-1], with_alpha_hwc[..., -1:]
    is_painted_hw1 = alpha_hw1 > alpha_hw1.max() // 2
    painted_hwc = colour_hwc * is_painted_hw1
    if not is_painted_hw1.all() and not painted_hwc.any():
        return is_painted_hw1 * np.uint8(255)
    return painted_hwc


def _whole_numbers(pixels_hwc: np.ndarray, no_data: int | None) -> np.ndarray:
    """The decoder gives NaN for the no-data value, which is put back here: it may be no more than the background."""
    pixels_hwc = np.asarray(pixels_hwc)
    if pixels_hwc.shape[2] == 3 and no_data is not None and np.nanmax(pixels_hwc, initial=0) <= 255:
        return np.nan_to_num(pixels_hwc, nan=no_data).astype(np.uint8)
    if pixels_hwc.shape[2] == 3 and pixels_hwc.dtype == np.uint8:
        return pixels_hwc
    if pixels_hwc.shape[2] != 1:
        raise Unreadable(f"its mask has {pixels_hwc.shape[2]} bands of {pixels_hwc.dtype}, and needs one, or 8-bit RGB")
    values_hw = pixels_hwc[..., 0]
    if values_hw.dtype.kind != "f":
        return values_hw
    values_hw = np.where(np.abs(values_hw) < 1 << 31, values_hw, NO_DATA if no_data is None else no_data)
    if not (values_hw == np.rint(values_hw)).all():
        raise Unreadable(
            "its mask has fractions, as after resizing with a smoothing filter, where classes need whole numbers"
        )
    return values_hw.astype(np.uint8 if 0 <= values_hw.min() <= values_hw.max() <= 255 else np.int32)
