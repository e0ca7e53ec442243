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


def interpreted(image_hwc: np.ndarray, note: str = "", others: Readings | None = None) -> np.ndarray:
    """The image with one more note, which completes the sentence "In 3 images, such as a.tif, ..."."""
    result = image_hwc.view(_Interpreted)
    result.notes = (*notes_of(image_hwc), note) if note else notes_of(image_hwc)
    result.others = {**other_readings(image_hwc), **(others or {})}
    return result


def notes_of(image_hwc: np.ndarray) -> tuple[str, ...]:
    return image_hwc.notes if isinstance(image_hwc, _Interpreted) else ()


def other_readings(image_hwc: np.ndarray) -> Readings:
    return image_hwc.others if isinstance(image_hwc, _Interpreted) else {}


def reading_for(image_hwc: np.ndarray, channels: int | None) -> np.ndarray:
    """The reading that this channel count asks for, or else the likeliest one."""
    read = other_readings(image_hwc).get(channels) if channels else None
    if read is None or channels == image_hwc.shape[2]:
        return image_hwc
    try:
        with np.errstate(all="ignore"):
            return read()
    except Exception as error:
        raise as_unreadable(error, "image") from None
