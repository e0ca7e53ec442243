"""Arrays of several planes whose file does not say what the planes are: bands, or steps in depth or time."""

from collections.abc import Callable

import numpy as np

from diptych.data.decoding.formats import MAX_BANDS, as_pixels
from diptych.data.decoding.readings import interpreted

Finish = Callable[[np.ndarray], np.ndarray]  # what else the format does to an (H, W, C) array
FIRST_FRAME = "only the first of several frames, pages or planes is used"
_AS_BANDS = "the planes along an unnamed axis are taken as bands. For a stack in depth or time, give --channels 1"
_FIRST_PLANE = (
    "only the first plane along an unnamed axis is used. If the planes are bands, give their number as --channels"
)


def from_unnamed_axes(array: np.ndarray, finish: Finish = lambda image_hwc: image_hwc) -> np.ndarray:
    """An array as numpy holds it, with the bands or planes along its first or its last axis."""
    if array.ndim > 3:
        array = array.squeeze()
    if array.ndim > 3:
        return interpreted(from_unnamed_axes(array[(0,) * (array.ndim - 3)], finish), FIRST_FRAME)
    if array.ndim < 3:
        return finish(as_pixels(np.atleast_2d(array)[..., None]))
    first, middle, last = array.shape
    if last in (1, 3, 4):
        return finish(as_pixels(array))
    # Most images are square. Otherwise the bands are the shorter end axis.
    is_first = middle == last if (first == middle) != (middle == last) else first < last
    is_first = first in (1, 3) or is_first
    likely_hwc, other_hwc = (array.transpose(1, 2, 0), array)[:: 1 if is_first else -1]
    note = f"the {'last' if is_first else 'first'} axis is taken as bands, since its length is that of --channels"
    other_end = {other_hwc.shape[2]: lambda: interpreted(finish(as_pixels(other_hwc)), note)}
    return interpreted(from_planes(likely_hwc, finish), others=other_end)


def from_planes(planes_hwn: np.ndarray, finish: Finish) -> np.ndarray:
    """The planes as bands. For a grey or colour model that they do not fit, the first plane."""
    count = planes_hwn.shape[2]
    if count == 1:
        return finish(as_pixels(planes_hwn))

    def first_plane() -> np.ndarray:
        return interpreted(finish(as_pixels(planes_hwn[..., :1])), _FIRST_PLANE)

    if count > MAX_BANDS:
        return first_plane()
    return interpreted(finish(as_pixels(planes_hwn)), _AS_BANDS, {1: first_plane, 3: first_plane})
