"""Reading a TIFF that is too large to hold whole, some rows at a time."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile

from diptych.data.decoding.formats import as_pixels, check_size
from diptych.data.decoding.tiff.checks import check_segments, check_streams, segment_size
from diptych.data.decoding.tiff.colours import interpret, no_data_value


def first_page_shape(path: str) -> tuple[int, int, int]:
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        return page.imagelength, page.imagewidth, page.samplesperpixel


def read_bands(path: str, rows: int) -> Iterator[np.ndarray]:
    """The first page, as stored, `rows` rows at a time: a slide never has to fit in memory."""
    with tifffile.TiffFile(path) as tiff:
        page: Any = tiff.pages.first
        planes, _, height, width, samples = page.shaped
        check_segments(page)
        check_streams(page)
        check_size(rows + (0 if page.is_memmappable else segment_size(page)[0]), width, planes * samples)
        rows = min(rows, height)
        judged_hwc = _read_rows(path, page, (height - rows) // 2, rows) if page.extrasamples or samples == 4 else None
        for top in range(0, height, rows):
            top = min(top, height - rows)  # the last band overlaps the one before, to be full
            yield interpret(_read_rows(path, page, top, rows), page, judged_hwc)


def _read_rows(path: str, page: Any, top: int, rows: int) -> np.ndarray:
    planes, _, height, width, samples = page.shaped
    if page.is_memmappable:
        whole = np.memmap(path, page.parent.byteorder + page.dtype.char, "r", page.dataoffsets[0], page.shaped)
        band = whole[:, 0, top : top + rows]
    else:
        handle = page.parent.filehandle
        step_y, step_x = segment_size(page)
        down, across = math.ceil(height / step_y), math.ceil(width / step_x)
        first, last = top // step_y, math.ceil((top + rows) / step_y)
        shape = (planes, (last - first) * step_y, across * step_x, samples)
        band = np.full(shape, no_data_value(page) or 0, page.dtype)  # a sparse file leaves out its empty tiles
        for plane, y, x in np.ndindex(planes, last - first, across):
            number = (plane * down + first + y) * across + x
            if page.databytecounts[number]:
                handle.seek(page.dataoffsets[number])
                data = handle.read(page.databytecounts[number])
                piece = page.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]
                band[plane, y * step_y :, x * step_x :][: piece.shape[0], : piece.shape[1]] = piece
        band = band[:, top - first * step_y :, :width][:, :rows]
    return as_pixels(band.transpose(1, 2, 0, 3).reshape(rows, width, -1))
