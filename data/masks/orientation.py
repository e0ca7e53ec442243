"""Photographs that an EXIF tag turns. Some labelling tools show them upright, and others as they are stored."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image

from diptych.data.decoding.formats import upright
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ArrayStore

UPRIGHT, STORED = "upright", "stored"
_HEAD_BYTES = 1 << 18
_CLEARLY = 1.5  # times as steep an image along a mask's edges, in one reading as in the other
_JUDGED_SIDE = 256


@dataclass(frozen=True)
class Header:
    shape: tuple[int, int] | None = None  # once upright, if the header tells it
    orientation: int = 1  # EXIF's, from 1 to 8


def read_header(source: Source, index: int) -> Header:
    """Raises Unreadable."""
    store, row = source.locate(index)
    if isinstance(store, ArrayStore):
        return Header()
    head = store.head(row, _HEAD_BYTES)
    header = parse_header(head)
    if header.shape is None and len(head) == _HEAD_BYTES:  # it may lie at the file's end
        return parse_header(store.head(row, store.index.arrays["sizes"].item(row)))
    return header


def parse_header(data: bytes) -> Header:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "TIFF"))
            if image.format == "TIFF":  # whose size Pillow gives upright
                return Header((image.height, image.width), int(image.getexif().get(ExifTags.Base.Orientation, 1)))
            tags = Image.Exif()
            tags.load(image.info.get("exif", b""))
            orientation = int(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # another format, or damage of which the decoder will tell
        return Header()
    shape = (image.width, image.height) if is_quarter_turn(orientation) else (image.height, image.width)
    return Header(shape, orientation if 1 <= orientation <= 8 else 1)


def is_quarter_turn(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def turned(mask_hw: np.ndarray, orientation: int) -> np.ndarray:
    """A mask of the stored pixels, as it lies on the upright image."""
    return upright(mask_hw[..., None], orientation)[..., 0]


def judge(image_hwc: np.ndarray, mask_hw: np.ndarray, orientation: int) -> str | None:
    """The reading in which the mask's edges clearly follow the upright image's. Empty if that is unclear, and None if
    it makes no difference."""
    readings = {UPRIGHT: mask_hw, STORED: turned(mask_hw, orientation)}
    if np.array_equal(readings[UPRIGHT], readings[STORED]):
        return None
    scale = min(1, _JUDGED_SIDE / max(mask_hw.shape))
    size = [max(1, round(side * scale)) for side in mask_hw.shape[::-1]]
    picture_hwc: np.ndarray = np.nan_to_num(image_hwc[..., :3].astype(np.float32))
    picture_hwc = cv2.GaussianBlur(cv2.resize(picture_hwc, size, interpolation=cv2.INTER_AREA), (3, 3), 0)
    square = np.ones((3, 3), np.uint8)
    steepness_hw = np.atleast_3d(cv2.morphologyEx(picture_hwc, cv2.MORPH_GRADIENT, square)).sum(axis=2)
    scores = {}
    for name, reading_hw in readings.items():
        small_hw = cv2.resize(reading_hw, size, interpolation=cv2.INTER_NEAREST_EXACT)
        is_edge_hw = cv2.morphologyEx(small_hw, cv2.MORPH_GRADIENT, square) > 0
        scores[name] = steepness_hw[is_edge_hw].sum() / max(1, is_edge_hw.sum())
    worse, better = sorted(scores, key=scores.__getitem__)
    return better if scores[better] > _CLEARLY * scores[worse] else ""


def agree_on(verdicts: Sequence[str]) -> str | None:
    """The reading that a good share of the verdicts are for, and hardly any against."""
    votes = Counter(verdicts)
    worse, better = sorted((UPRIGHT, STORED), key=votes.__getitem__)
    return better if votes[better] >= 0.4 * len(verdicts) and votes[worse] <= 0.1 * votes[better] else None
