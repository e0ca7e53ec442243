"""The header of a JPEG stream. It is walked by hand: opening a small file with Pillow costs more than decoding it."""

import struct
from typing import NamedTuple

from diptych.data.decoding.formats import Unreadable

_JPEG_LS = 0xF7
_FRAMES = {*range(0xC0, 0xD0), _JPEG_LS} - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN, _APP1 = 0xDA, 0xE1
_JPEG_2000 = b"\xff\x4f\xff\x51"


class Frame(NamedTuple):
    coding: int  # the frame's marker
    bits: int
    height: int
    width: int
    components: int


def read_header(data: bytes) -> tuple[Frame | None, bytes, int]:
    """The frame, the EXIF block, and where the walk ended: at the first scan, unless the header is damaged."""
    at, frame, exif = 2, None, b""
    while at + 10 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _START_OF_SCAN:
        if marker == 0xFF:  # padding
            at += 1
            continue
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _FRAMES and frame is None:
            frame = Frame(marker, *struct.unpack_from(">BHHB", data, at + 4))
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0", at + 4):
            exif = data[at + 4 : end]
        at = end
    return frame, exif, at


def check_embedded(stream: bytes, height: int, width: int) -> None:
    """A JPEG, JPEG-LS or JPEG 2000 stream inside TIFF or DICOM states a size of its own, which its decoder believes."""
    if stream.startswith(b"\xff\xd8") and (frame := read_header(stream)[0]):
        pixels = frame.height * frame.width
    elif 0 <= (at := stream.find(_JPEG_2000, 0, 4096)) <= len(stream) - 24:
        right, bottom, left, top = struct.unpack_from(">4I", stream, at + 8)
        pixels = (right - left) * (bottom - top)
    else:
        return
    if pixels > 4 * height * width + 2**16:  # writers round the sides up
        raise Unreadable(f"damaged: a compressed part declares {pixels:,} pixels where {width} x {height} are expected")
