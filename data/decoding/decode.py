"""Bytes to pixels. The format is told by content, and the result is what a viewer shows, at the file's own depth."""

import io
import math
import os
import stat
import struct
import warnings
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from diptych.data.decoding.alpha import flatten
from diptych.data.decoding.dicom import decode_dicom
from diptych.data.decoding.formats import (
    SUPPORTED,
    Unreadable,
    as_pixels,
    as_unreadable,
    check_bytes,
    check_size,
    identify,
    upright,
)
from diptych.data.decoding.heic import decode_heic
from diptych.data.decoding.jpeg import read_header
from diptych.data.decoding.libraries import silenced_stderr
from diptych.data.decoding.readings import interpreted
from diptych.data.decoding.stacks import FIRST_FRAME, from_unnamed_axes

LARGE_FILE = 32 << 20  # from here on, look at the header before reading the rest
_JPEG_SCALES = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: cv2.IMREAD_GRAYSCALE,
}
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM")
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)  # a FIFO must not block


def read_file(path: str | bytes, expected: int = -1) -> bytes:
    """A file that still has its `expected` size is read without asking for that size again."""
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            if 0 <= expected < LARGE_FILE and len(data := os.read(descriptor, expected + 1)) == expected:
                return data
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not a regular file")
        with open(path, "rb") as file:
            if status.st_size >= LARGE_FILE:
                _check_header(file, status.st_size)
                file.seek(0)
            return file.read()
    except MemoryError:
        raise Unreadable("not enough memory to read it") from None
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def decode(data: bytes, min_side: int | None = None) -> np.ndarray:
    """An upright, opaque (H, W, C) array of uint8, uint16, int16 or float32. A JPEG may come at 1/2, 1/4 or 1/8 of its
    size, as long as its short side stays at least `min_side`. Pixels that the file declares missing are NaN. What had
    to be assumed is attached: see readings.py."""
    kind = identify(data)
    if kind is None:
        if data.startswith(b"\x1f\x8b"):
            raise Unreadable("compressed with gzip; decompress it first")
        raise Unreadable("not an image" if data else "empty file")
    if kind not in SUPPORTED:
        raise Unreadable(f"{kind} is not supported; convert it to PNG or TIFF")
    try:
        if kind == "JPEG":
            return _decode_jpeg(data, min_side)
        if kind == "PNG":
            return _decode_png(data)
        with np.errstate(all="ignore"):  # files may hold NaN and infinity
            return _decode_other(data, kind)
    except Exception as error:
        raise as_unreadable(error, kind) from None


def _decode_other(data: bytes, kind: str) -> np.ndarray:
    if kind == "TIFF":
        from diptych.data.decoding.tiff.pages import decode_tiff

        return decode_tiff(data)
    if kind == "NPY":
        _check_npy(io.BytesIO(data), len(data))
        with warnings.catch_warnings(action="ignore"):
            return from_unnamed_axes(np.load(io.BytesIO(data), allow_pickle=False))
    if kind == "DICOM":
        return decode_dicom(data)
    if kind == "HEIC":
        return decode_heic(data)
    return _decode_with_pillow(data)


def jpeg_size(data: bytes) -> tuple[int, int]:
    """The upright height and width of a readable JPEG at full scale."""
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
        turned = _orientation(image.info.get("exif", b"")) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def _check_header(file: BinaryIO, file_size: int) -> None:
    kind = identify(file.read(256))
    file.seek(0)
    if kind is None:
        raise Unreadable("not an image")
    try:
        if kind == "TIFF":
            from diptych.data.decoding.tiff.checks import check_tiff

            check_tiff(file)
        elif kind == "NPY":
            _check_npy(file, file_size)
        elif kind.upper() in (*_PILLOW_FORMATS, "PNM"):
            with warnings.catch_warnings(action="ignore"):
                check_size(*Image.open(file, formats=_PILLOW_FORMATS).size[::-1])
    except Exception as error:
        raise as_unreadable(error, kind) from None


def _check_npy(file: BinaryIO, file_size: int) -> None:
    old = np.lib.format.read_magic(file) == (1, 0)
    with warnings.catch_warnings(action="ignore"):
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    sides = sorted(side for side in shape if side != 1)
    if dtype.kind not in "biuf" or len(shape) < 2 or len(sides) > 3:
        raise Unreadable(f"an array of {dtype} with shape {shape} is not an image")
    bands, height, width = [1, 1, 1, *sides][-3:]
    check_size(height, width, bands)
    check_bytes(math.prod(shape) * dtype.itemsize, file_size, f"an array of shape {shape}")


def _decode_with_opencv(data: bytes, flags: int) -> np.ndarray | None:
    with silenced_stderr():
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def _orientation(exif: bytes) -> int:
    """Malformed EXIF means: as stored."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tags = Image.Exif()
            tags.load(exif)
            return int(tags.get(0x0112, 1))
    except Exception:
        return 1


def _decode_jpeg(data: bytes, min_side: int | None) -> np.ndarray:
    frame, exif, at = read_header(data)
    # OpenCV may fill a cut file with grey. Pillow tells it from one that only lacks the end marker.
    if frame is None or not data.startswith(b"\xff\xda", at) or data.rfind(b"\xff\xd9", at) < 0:
        return _decode_with_pillow(data, min_side)
    coding, bits, height, width, components = frame
    check_size(height, width, file_size=len(data))
    if coding < 0xC8 and height * width > 8 * 64 * len(data):  # Huffman coding spends a bit or more on each block
        raise Unreadable(f"damaged JPEG: {len(data):,} bytes cannot hold {width} x {height} pixels")
    image: np.ndarray | None
    if bits > 8:
        import imagecodecs

        image = imagecodecs.jpeg8_decode(data)
    elif components in (1, 3):
        scale = next((s for s in _JPEG_SCALES if min_side and min(height, width) >= s * min_side), 1)
        colour = cv2.IMREAD_COLOR_RGB if components == 3 else 0
        image = _decode_with_opencv(data, _JPEG_SCALES[scale] | colour | cv2.IMREAD_IGNORE_ORIENTATION)
    else:
        image = None
    if image is None:
        return _decode_with_pillow(data, min_side)
    image_hwc = image if image.ndim == 3 else image[..., None]
    return upright(image_hwc, _orientation(exif)) if exif else image_hwc


def _decode_png(data: bytes) -> np.ndarray:
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    check_size(height, width, file_size=len(data))
    chunks, at = {}, 8
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        chunks[name] = slice(at + 8, at + 8 + length)
        at += 12 + length
    if bits < 16 and (b"tRNS" in chunks or b"acTL" in chunks):
        return _decode_with_pillow(data)
    image = _decode_with_opencv(data, cv2.IMREAD_UNCHANGED)  # Pillow would cut 16-bit colour to 8
    if image is None:
        raise Unreadable("damaged PNG" if b"IEND" in chunks else "truncated PNG")
    if image.ndim == 2:
        image = image[..., None]
    elif colour_type == 4:  # grey and alpha, which OpenCV gives as four bands
        image = image[..., 2:]
    else:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    if b"eXIf" in chunks:
        image = upright(image, _orientation(data[chunks[b"eXIf"]]))
    return flatten(image) if image.shape[2] in (2, 4) else image


def _decode_with_pillow(data: bytes, min_side: int | None = None) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
        check_size(image.height, image.width, file_size=len(data))
        if image.format == "PPM" and image.mode in ("I", "RGB"):  # Pillow rescales deep PNM, and colour to 8 bits
            deep = _decode_with_opencv(data, cv2.IMREAD_UNCHANGED)
            if deep is not None and deep.dtype == np.uint16:
                return np.ascontiguousarray(np.atleast_3d(deep)[..., ::-1])
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        if image.mode[0] in "IF":
            pixels = as_pixels(np.array(image))
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            pixels = np.array(image.convert(mode + "A" if image.has_transparency_data else mode))
        pixels = np.atleast_3d(pixels)
        if "exif" in image.info:
            pixels = upright(pixels, _orientation(image.info["exif"]))
        if pixels.shape[2] in (2, 4):
            pixels = flatten(pixels)
        return interpreted(pixels, FIRST_FRAME) if _is_animated(image) else pixels


def _is_animated(image: Image.Image) -> bool:
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)  # MPO is a photograph with its preview
    except Exception:  # damage after the first frame does not matter
        return False
