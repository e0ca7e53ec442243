"""From a TIFF's stored samples to what they stand for: depth, colour space, alpha and missing values."""

import re
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from diptych.data.decoding import alpha
from diptych.data.decoding.formats import Unreadable, stretch_to_8_bits
from diptych.data.decoding.readings import at_own_depth, interpreted, with_missing

JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
_COLOUR_SAMPLES = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.SEPARATED: 4} | dict.fromkeys(_LAB, 3)
_PHOTOMETRIC, _INK_SET, _PHOTOSHOP, _GEO_KEYS, _GDAL_NODATA = 262, 332, 34377, 34735, 42113
_PAINT_PROGRAMS = re.compile(r"photoshop|gimp|magick|paint|krita|affinity|pixelmator", re.IGNORECASE)
_ONLY_RGB = "the bands beyond red, green and blue are left out. To keep them, give the number of all as --channels"
_MOSAIC = "the samples are a camera's colour mosaic, and are taken as grey. Develop the files to get their colours"


def interpret(samples_hwc: np.ndarray, page: Any, judged_hwc: np.ndarray | None = None) -> np.ndarray:
    """For a part of a page, `judged_hwc` is the part that decides what extra bands mean, so that all parts agree."""
    if samples_hwc.shape[2] != page.samplesperpixel:  # several pages, each a channel
        return _mark_missing(_invert(_stretch(samples_hwc, page), page), samples_hwc, page)
    judged_hwc = samples_hwc if judged_hwc is None else judged_hwc
    if (band := _find_alpha(page)) is not None:
        return _with_alpha(samples_hwc, page, band, _stretch(judged_hwc[..., band, None], page)[..., 0])
    image_hwc = _mark_missing(_to_colours(samples_hwc, page), samples_hwc, page)
    if page.photometric != PHOTOMETRIC.RGB or page.samplesperpixel <= 3:
        return image_hwc
    image_hwc = at_own_depth(image_hwc)
    if (judged_hwc[..., 3:] == _white(page)).all():  # padding
        return interpreted(image_hwc[..., :3].copy(), others={page.samplesperpixel: lambda: image_hwc})
    return interpreted(image_hwc, others={3: lambda: interpreted(image_hwc[..., :3].copy(), _ONLY_RGB)})


def _with_alpha(samples_hwc: np.ndarray, page: Any, band: int, judged_hw: np.ndarray) -> np.ndarray:
    opaque = alpha.opaque_level(judged_hw, _white(page))
    doubtful = opaque is None
    if doubtful and _is_picture(page):
        opaque = _white(page)
    stored_hwc = np.delete(samples_hwc, band, axis=2)
    colour_hwc = _to_colours(stored_hwc, page)
    alpha_hw = _stretch(samples_hwc[..., band, None], page)[..., 0]
    if colour_hwc.shape[2] != page.samplesperpixel - 1:  # a palette or inks became RGB
        band = colour_hwc.shape[2]
    if colour_hwc.dtype != alpha_hw.dtype:  # a palette or Lab gave 8 bits
        alpha_hw, opaque = np.rint(alpha_hw * (255 / (opaque or _white(page)))), 255
    image_hwc = np.insert(colour_hwc, band, alpha_hw, axis=2)
    if opaque is None:
        return alpha.as_measurement(at_own_depth(_mark_missing(image_hwc, samples_hwc, page)), band)
    image_hwc = np.insert(at_own_depth(_mark_missing(colour_hwc, stored_hwc, page)), band, alpha_hw, axis=2)
    premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    return alpha.as_transparency(image_hwc, band, opaque, premultiplied=premultiplied, doubtful=doubtful)


def _find_alpha(page: Any) -> int | None:
    """The first band that is tagged so."""
    kinds = page.extrasamples
    first_extra = page.samplesperpixel - len(kinds)
    tagged = [at for at, kind in enumerate(kinds, first_extra) if kind != EXTRASAMPLE.UNSPECIFIED and at > 0]
    if not kinds and (page.photometric, page.samplesperpixel) == (PHOTOMETRIC.RGB, 4):
        return 3  # as libtiff takes it
    return tagged[0] if tagged else None


def _is_picture(page: Any) -> bool:
    """Whether the file was made to be looked at, so that its alpha is what it claims to be."""
    if page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, *_LAB):
        return True
    painted = _PHOTOSHOP in page.tags or _PAINT_PROGRAMS.search(page.software)
    return bool(painted) and _GEO_KEYS not in page.tags


def _white(page: Any) -> int:
    """After `_stretch`."""
    if page.dtype.kind == "f":
        return 1
    if page.dtype.kind == "i":
        return 2 ** (page.bitspersample - 1) - 1
    return 255 if page.dtype.itemsize == 1 else 2**page.bitspersample - 1


def _stretch(samples_hwc: np.ndarray, page: Any) -> np.ndarray:
    """Samples of 2 to 7 bits fill the 8-bit range. One bit and mixed depths such as 5-6-5 already do."""
    if page.bitspersample == 24 and page.dtype.kind == "u":
        return _order_three_bytes(samples_hwc, page)
    is_shallow = samples_hwc.dtype == np.uint8 and page.bitspersample in range(2, 8)
    return stretch_to_8_bits(samples_hwc, page.bitspersample) if is_shallow else samples_hwc


def _order_three_bytes(big_hwc: np.ndarray, page: Any) -> np.ndarray:
    """tifffile reads 24-bit samples as big-endian. Not all writers follow the header, but the wrong order is noise."""
    little_hwc = (big_hwc.astype(np.uint32).byteswap() >> 8).astype(np.float32)
    stated_hwc, other_hwc = (little_hwc, big_hwc) if page.parent.byteorder == "<" else (big_hwc, little_hwc)

    def roughness(image_hwc: np.ndarray) -> float:
        return float(np.abs(np.diff(image_hwc, axis=1)).sum() / max(1, np.ptp(image_hwc)))

    return other_hwc if 2 * roughness(other_hwc) < roughness(stated_hwc) else stated_hwc


def _invert(image_hwc: np.ndarray, page: Any) -> np.ndarray:
    # Without the tag, tifffile reports white-is-zero. That is right only for faxes.
    if page.photometric != PHOTOMETRIC.MINISWHITE or (_PHOTOMETRIC not in page.tags and page.bitspersample != 1):
        return image_hwc
    return (-1 if page.dtype.kind == "i" else _white(page)) - image_hwc


def _to_colours(samples_hwc: np.ndarray, page: Any) -> np.ndarray:
    """Grey, RGB or bands, from all samples but alpha."""
    space, bands = page.photometric, samples_hwc.shape[2]
    if space == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours_n3 = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        indexes_hw = samples_hwc[..., 0] // (255 if page.bitspersample == 1 else 1)
        return colours_n3.astype(np.uint8)[indexes_hw]
    image_hwc = _stretch(samples_hwc, page)
    if space == PHOTOMETRIC.CFA:
        return interpreted(image_hwc, _MOSAIC)
    if bands < _COLOUR_SAMPLES.get(space, 1):
        return image_hwc
    if space == PHOTOMETRIC.SEPARATED and page.tags.valueof(_INK_SET, 1) == 1:
        paper_hwc = _white(page) - image_hwc[..., :4].astype(np.float32)
        rgb_hwc = paper_hwc[..., :3] * paper_hwc[..., 3:] / _white(page)
        return (rgb_hwc if page.dtype.kind == "f" else np.rint(rgb_hwc)).astype(image_hwc.dtype)
    if space in _LAB:
        return _lab_to_rgb(image_hwc[..., :3], page)
    if space == PHOTOMETRIC.ITULAB:
        raise Unreadable("TIFF in the colour space of faxes (ITU Lab) is not supported; convert it to RGB")
    # A JPEG's decoder has converted the colours already, unless each has a plane of its own.
    if space == PHOTOMETRIC.YCBCR and (page.compression not in JPEG_COMPRESSIONS or page.shaped[0] > 1):
        return _ycbcr_to_rgb(image_hwc[..., :3], _white(page))
    return _invert(image_hwc, page)


def _lab_to_rgb(lab_hwc: np.ndarray, page: Any) -> np.ndarray:
    """Through Pillow, which takes 8 bits, with a and b signed."""
    if page.dtype.kind == "f":
        lab_hwc = np.rint(np.nan_to_num(lab_hwc) * (2.55, 1, 1)).clip((0, -128, -128), (255, 127, 127)).astype(np.int16)
    elif page.bitspersample > 8:
        lab_hwc = lab_hwc.astype(np.int64) >> (page.bitspersample - 8)
    bytes_hwc = lab_hwc.astype(np.int64).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.ICCLAB:  # a and b are offset by 128
        bytes_hwc[..., 1:] ^= 128
    return np.array(Image.frombytes("LAB", lab_hwc.shape[1::-1], bytes_hwc.tobytes()).convert("RGB"))


def _ycbcr_to_rgb(ycbcr_hwc: np.ndarray, white: int) -> np.ndarray:
    """For what libtiff does not convert: deep files, and slides that are read in parts."""
    middle = 0.5 if white == 1 else (white + 1) // 2
    matrix_33 = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
    rgb_hwc = ((ycbcr_hwc - np.array([0, middle, middle], np.float32)) @ matrix_33).clip(0, white)
    return (rgb_hwc if ycbcr_hwc.dtype.kind == "f" else np.rint(rgb_hwc)).astype(ycbcr_hwc.dtype)


def no_data_value(page: Any) -> float | None:
    """GDAL's tag, if the samples can hold its value. tifffile's `page.nodata` is 0 for many valid tags."""
    try:
        value = float(str(page.tags.valueof(_GDAL_NODATA)).replace(",", "."))
    except ValueError:
        return None
    if page.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(page.dtype.type(value))
    fits = page.dtype.kind in "iu" and np.iinfo(page.dtype).min <= value <= np.iinfo(page.dtype).max
    return value if fits and value.is_integer() else None


def _mark_missing(image_hwc: np.ndarray, samples_hwc: np.ndarray, page: Any) -> np.ndarray:
    """The tag speaks of the stored samples, before a palette or an inversion."""
    if (value := no_data_value(page)) is None:
        return image_hwc
    with np.errstate(over="ignore"):
        missing_hwc = samples_hwc == samples_hwc.dtype.type(value)
    # In 8 bits a real colour often has one band at 0 or 255, so there all bands must have the value.
    if image_hwc.dtype == np.uint8 or image_hwc.shape != samples_hwc.shape:
        missing_hwc = missing_hwc.all(axis=2, keepdims=True)
    return with_missing(image_hwc, missing_hwc)
