"""Bytes to pixels. The format is told by content, and the result is what a viewer shows, at the file's own depth."""

import io
import os
import stat
import struct
import warnings
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from diptych.data.decoding.formats import Unreadable, check_size, composite, identify, to_hwc, upright

LARGE_FILE = 32 << 20  # from here on, look at the header before reading the rest
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCALES = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: cv2.IMREAD_GRAYSCALE,
}
_NOWHERE = os.open(os.devnull, os.O_WRONLY)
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
                _check_header(file)
                file.seek(0)
            return file.read()
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def decode(data: bytes, min_side: int | None = None) -> np.ndarray:
    """An upright, opaque (H, W, C) array of uint8, uint16, int16 or float32. A JPEG may come at 1/2, 1/4 or 1/8 of its
    size, as long as its short side stays at least `min_side`."""
    kind = identify(data)
    try:
        if kind == "JPEG":
            return _decode_jpeg(data, min_side)
        if kind == "PNG":
            return _decode_png(data)
        if kind == "TIFF":
            from diptych.data.decoding.tiff import decode_tiff

            image_hwc = decode_tiff(io.BytesIO(data))
            return _decode_with_pillow(data) if image_hwc is None else image_hwc
        if kind == "NPY":
            _check_npy(io.BytesIO(data))
            return to_hwc(np.load(io.BytesIO(data), allow_pickle=False))
        if kind in ("WebP", "BMP", "GIF", "PNM"):
            return _decode_with_pillow(data)
    except Unreadable:
        raise
    except Exception as error:  # on a damaged file, the libraries raise nearly every type there is
        detail = "bad header" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise Unreadable(f"damaged {kind}: {' '.join(detail.split())[:120] or type(error).__name__}") from None
    if kind:
        raise Unreadable(f"{kind} is not supported; convert it to PNG or TIFF")
    raise Unreadable("not an image" if data else "empty file")


def jpeg_size(data: bytes) -> tuple[int, int]:
    """The upright height and width of a readable JPEG at full scale."""
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
        turned = _orientation(image.info.get("exif", b"")) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def _check_header(file: BinaryIO) -> None:
    kind = identify(file.read(256))
    file.seek(0)
    try:
        if kind == "TIFF":
            from diptych.data.decoding.tiff import check_tiff

            check_tiff(file)
        elif kind == "NPY":
            _check_npy(file)
        else:
            with warnings.catch_warnings(action="ignore"):
                check_size(*Image.open(file).size[::-1])
    except Unreadable:
        raise
    except Exception:
        raise Unreadable(f"{kind} with a header that cannot be read" if kind else "not an image") from None


def _check_npy(file: BinaryIO) -> None:
    old = np.lib.format.read_magic(file) == (1, 0)
    with warnings.catch_warnings(action="ignore"):
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    sides = sorted(side for side in shape if side != 1)
    if dtype.kind not in "biuf" or len(shape) < 2 or len(sides) > 3:
        raise Unreadable(f"an array of {dtype} with shape {shape} is not an image")
    bands, height, width = [1, 1, 1, *sides][-3:]
    check_size(height, width, bands)


def _decode_with_opencv(data: bytes, flags: int) -> np.ndarray | None:
    """libjpeg and libpng print their complaints to descriptor 2, without a file name, and have no switch for it."""
    console = os.dup(2)
    try:
        os.dup2(_NOWHERE, 2)
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    finally:
        os.dup2(console, 2)
        os.close(console)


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
    """Walks the header by hand, because opening a small file with Pillow costs more than decoding it."""
    at, frame, exif = 2, None, b""
    while at + 10 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) not in (0xDA, 0xFF):
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _JPEG_FRAMES:
            frame = marker, *struct.unpack_from(">BHHB", data, at + 4)
        elif marker == 0xE1 and not exif and data.startswith(b"Exif\0", at + 4):
            exif = data[at + 4 : end]
        at = end
    # OpenCV may fill a cut file with grey. Pillow tells it from one that only lacks the end marker.
    if frame is None or not data.startswith(b"\xff\xda", at) or data.rfind(b"\xff\xd9", at) < 0:
        return _decode_with_pillow(data, min_side)
    coding, bits, height, width, components = frame
    check_size(height, width)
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
    check_size(height, width)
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
    elif image.shape[2] == 3:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    else:
        image = composite(image[..., :1] if colour_type == 4 else image[..., 2::-1], image[..., 3:])
    return upright(image, _orientation(data[chunks[b"eXIf"]])) if b"eXIf" in chunks else image


def _decode_with_pillow(data: bytes, min_side: int | None = None) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
        check_size(image.height, image.width)
        if image.format == "PPM" and image.mode in ("I", "RGB"):  # Pillow rescales deep PNM, and colour to 8 bits
            deep = _decode_with_opencv(data, cv2.IMREAD_UNCHANGED)
            if deep is not None and deep.dtype == np.uint16:
                return np.ascontiguousarray(np.atleast_3d(deep)[..., ::-1])
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        if image.mode[0] in "IF":
            pixels = to_hwc(np.array(image))
        elif image.has_transparency_data:
            rgba = np.asarray(image.convert("RGBA"))
            pixels = composite(rgba[..., : 1 if image.mode in ("1", "L", "LA") else 3], rgba[..., 3:])
        else:
            pixels = np.atleast_3d(np.array(image.convert("L" if image.mode in ("1", "L") else "RGB")))
        return upright(pixels, _orientation(image.info["exif"])) if "exif" in image.info else pixels
