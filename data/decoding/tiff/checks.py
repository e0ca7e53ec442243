"""Refusing a TIFF from its tags, before any memory is taken for its pixels."""

import math
import re
import warnings
from typing import Any, BinaryIO

import tifffile

from diptych.data.decoding.formats import Unreadable, check_bytes, check_size
from diptych.data.decoding.jpeg import check_embedded
from diptych.data.decoding.tiff.colours import JPEG_COMPRESSIONS

MAX_PLANES = 1_000_000  # that OME metadata may declare; tifffile makes a list of them
JPEG_2000_COMPRESSIONS = (33003, 33004, 33005, 34712)


def check_tiff(file: BinaryIO) -> None:
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(file, name="image.tif") as tiff:
        check_page(tiff.pages.first)


def segment_size(page: Any) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def check_page(page: Any) -> None:
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise Unreadable(f"TIFF samples of type {page.dtype} are not supported")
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
    if layout.compression in (*JPEG_COMPRESSIONS, *JPEG_2000_COMPRESSIONS):
        height, width = segment_size(layout)
        for start, size in segments:
            handle.seek(start)
            check_embedded(handle.read(min(size, 4096)), height, width)
