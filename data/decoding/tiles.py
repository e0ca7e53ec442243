"""Cutting scenes into tiles, and shrinking images, at their own depth."""

import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from diptych.data.decoding.formats import as_unreadable, identify
from diptych.data.decoding.readings import reading_for

WHOLE_VALUES = 200_000_000  # a TIFF with more samples than this is cut without being held whole
Tile = tuple[str, np.ndarray]  # (what its name adds to the scene's, pixels)


def shrink(image_hwc: np.ndarray, short_side: int) -> np.ndarray:
    """Average down to this short side. A smaller image stays as it is."""
    height, width, bands = image_hwc.shape
    if min(height, width) <= short_side:
        return np.ascontiguousarray(image_hwc)
    height, width = (round(side * short_side / min(height, width)) for side in (height, width))
    parts = [np.ascontiguousarray(image_hwc[..., band : band + 4]) for band in range(0, bands, 4)]  # OpenCV's most
    return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA) for part in parts])


def cut(image_hwc: np.ndarray, side: int) -> Iterator[Tile]:
    if max(image_hwc.shape[:2]) <= side:
        return iter([("", image_hwc)])
    return _cut_bands(((top, image_hwc[top : top + side]) for top in _starts(len(image_hwc), side)), side)


def is_slide(path: str | None) -> bool:
    """Whether this is a TIFF for `cut_slide`. If its header is damaged, the ordinary decoder will give the reason."""
    from diptych.data.decoding.tiff.slides import first_page_shape

    if path is None:
        return False
    try:
        with open(path, "rb") as file:
            return identify(file.read(256)) == "TIFF" and math.prod(first_page_shape(path)) > WHOLE_VALUES
    except Exception:
        return False


def cut_slide(path: str, side: int, channels: int | None = None) -> Iterator[Tile]:
    """One row of tiles is in memory at a time, so the pixel limit does not apply."""
    from diptych.data.decoding.tiff.slides import first_page_shape, read_bands

    try:
        bands = (reading_for(band_hwc, channels) for band_hwc in read_bands(path, side))
        yield from _cut_bands(zip(_starts(first_page_shape(path)[0], side), bands), side)
    except Exception as error:
        raise as_unreadable(error, "TIFF") from None


def _cut_bands(bands: Iterable[tuple[int, np.ndarray]], side: int) -> Iterator[Tile]:
    for top, band_hwc in bands:
        for left in _starts(band_hwc.shape[1], side):
            yield f"/y{top}_x{left}", band_hwc[:, left : left + side]


def _starts(length: int, side: int) -> list[int]:
    """The last tile overlaps the one before, so that it is full and no edge is lost."""
    return [max(0, min(start, length - side)) for start in range(0, length, side)]
