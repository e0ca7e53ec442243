"""Refusing a TIFF from its tags, before any memory is taken for its pixels."""

import math
import os
import re
import warnings
from typing import Any, BinaryIO, Literal

import imagecodecs
import tifffile

from diptych.data.decoding.formats import Unreadable, check_bytes, check_size
from diptych.data.decoding.jpeg import check_embedded
from diptych.data.decoding.tiff.colours import JPEG_COMPRESSIONS
from diptych.data.decoding.tiff.lzw import check_lzw

MAX_PLANES = 1_000_000  # that OME metadata may declare; tifffile makes a list of them
JPEG_2000_COMPRESSIONS = (33003, 33004, 33005, 34712)


def check_chain(file: BinaryIO) -> bool:
    """Whether the chain of pages ends within the file. tifffile would follow a long loop for ever."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(4)
    order: Literal["little", "big"] = "little" if head.startswith(b"II") else "big"
    count_bytes, tag_bytes, offset_bytes = (8, 20, 8) if b"+" in head else (2, 12, 4)  # BigTIFF, or classic

    def number_at(place: int, size: int) -> int:
        file.seek(min(place, file_size))
        return int.from_bytes(file.read(size), order)

    seen: set[int] = set()
    offset = number_at(offset_bytes, offset_bytes)
    while 0 < offset < file_size:
        if offset in seen:
            if len(seen) < 99:  # tifffile ends such a loop by itself
                break
            raise Unreadable("damaged TIFF: its pages form a loop")
        seen.add(offset)
        offset = number_at(offset + count_bytes + tag_bytes * number_at(offset, count_bytes), offset_bytes)
    file.seek(0)
    return offset < file_size


def check_tiff(file: BinaryIO) -> None:
    check_chain(file)
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(file, name="image.tif") as tiff:
        check_page(tiff.pages.first)


def segment_size(page: Any) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def check_page(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "biuf":
        kind = (
            f"{page.bitspersample} bits in format {page.sampleformat}" if page.dtype is None else f"type {page.dtype}"
        )
        raise Unreadable(f"TIFF samples of {kind} are not supported; convert them to 16 bits or to floats")
    limits = {"sample_bytes": page.dtype.itemsize, "file_size": page.parent.filehandle.size}
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel, **limits)
    check_bytes(page.nbytes, limits["file_size"], f"a volume of shape {page.shape}")
    if page.is_tiled:
        check_size(page.tilelength, page.tilewidth, page.samplesperpixel * page.tiledepth, **limits)
    check_segments(page)


def check_declared_planes(tiff: Any) -> None:
    text = (tiff.is_ome and tiff.ome_metadata) or ""
    counts = re.findall(r"""(?:PlaneCount|NumPlanes)\s*=\s*["'](\d+)""", text)
    planes = sum(
        math.prod(map(int, re.findall(r"""\bSize[ZCT]\s*=\s*["'](\d+)""", pixels)))
        for pixels in re.findall(r"Pixels\s[^<>]*", text)
    )
    if max(planes, sum(map(int, counts))) > max(MAX_PLANES, tiff.filehandle.size):
        raise Unreadable(f"damaged TIFF: its OME metadata declares over {MAX_PLANES:,} planes")


def check_segments(page: Any) -> None:
    """Of a page, or of a frame, which shares its keyframe's layout."""
    layout, handle = page.keyframe, page.parent.filehandle
    segments = list(zip(page.dataoffsets, page.databytecounts))
    if len(segments) == 1 and layout.is_final:  # some writers overstate the length of an uncompressed strip
        segments = [(page.dataoffsets[0], layout.nbytes)]
    if len(segments) < math.prod(layout.chunked) or any(start + size > handle.size for start, size in segments):
        raise Unreadable("truncated TIFF")


def check_streams(page: Any) -> None:
    """Of a page that is about to be decoded: what the decoders of its compressed parts would take on trust."""
    layout, handle = page.keyframe, page.parent.filehandle
    is_lzw = layout.compression == tifffile.COMPRESSION.LZW
    if not is_lzw and layout.compression not in (*JPEG_COMPRESSIONS, *JPEG_2000_COMPRESSIONS):
        return
    for start, size in set(zip(page.dataoffsets, page.databytecounts)):
        handle.seek(start)
        if is_lzw:
            stream = handle.read(size)
            check_lzw(bytes(imagecodecs.bitorder_decode(stream)) if layout.fillorder == 2 else stream)
        else:
            check_embedded(handle.read(min(size, 4096)), *segment_size(layout))
