"""Pixels from a file that leaves its meaning open: what was assumed, and the other ways to read it.

A decoder knows only the file, and the channel count is settled later for the whole data set. So the decoder returns
the likeliest reading with the others attached, and the pixels that the model gets follow from the file and
`--channels` alone.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np

from diptych.data.decoding.formats import as_unreadable

Readings = Mapping[int, Callable[[], np.ndarray]]  # by the channel count that asks for each


class _Interpreted(np.ndarray):
    """An ordinary array to all other code. Its slices and copies carry nothing."""

    notes: tuple[str, ...] = ()
    others: Readings = MappingProxyType({})
    has_8_bits = False  # it is in floats only to hold NaN


def interpreted(image_hwc: np.ndarray, note: str = "", others: Readings | None = None) -> np.ndarray:
    """The image with one more note, which completes the sentence "In 3 images, such as a.tif, ..."."""
    result = image_hwc.view(_Interpreted)
    result.notes = (*notes_of(image_hwc), note) if note else notes_of(image_hwc)
    result.others = {**other_readings(image_hwc), **(others or {})}
    result.has_8_bits = _has_8_bits(image_hwc)
    return result


def with_missing(image_hwc: np.ndarray, missing_hwc: np.ndarray) -> np.ndarray:
    """NaN where the file declares no data. `reading_for` gives an 8-bit image its depth back, with 0 there."""
    if not missing_hwc.any():
        return image_hwc
    result = np.where(missing_hwc, np.float32("nan"), image_hwc).view(_Interpreted)
    result.notes, result.has_8_bits = notes_of(image_hwc), image_hwc.dtype == np.uint8
    return result


def _has_8_bits(image_hwc: np.ndarray) -> bool:
    return isinstance(image_hwc, _Interpreted) and image_hwc.has_8_bits


def at_own_depth(image_hwc: np.ndarray) -> np.ndarray:
    if not _has_8_bits(image_hwc):
        return image_hwc
    result = np.fmax(image_hwc, 0).astype(np.uint8).view(_Interpreted)  # fmax passes over NaN
    result.notes, result.others = notes_of(image_hwc), other_readings(image_hwc)
    return result


def notes_of(image_hwc: np.ndarray) -> tuple[str, ...]:
    return image_hwc.notes if isinstance(image_hwc, _Interpreted) else ()


def other_readings(image_hwc: np.ndarray) -> Readings:
    return image_hwc.others if isinstance(image_hwc, _Interpreted) else {}


def reading_for(image_hwc: np.ndarray, channels: int | None) -> np.ndarray:
    """The reading that this channel count asks for, or else the likeliest one."""
    read = other_readings(image_hwc).get(channels) if channels else None
    if read is None or channels == image_hwc.shape[2]:
        return at_own_depth(image_hwc)
    try:
        with np.errstate(all="ignore"):
            return at_own_depth(read())
    except Exception as error:
        raise as_unreadable(error, "image") from None
