"""A band that is tagged as alpha: transparency, or a measurement such as near infrared that a writer mislabelled."""

import numpy as np

from diptych.data.decoding.readings import interpreted

JUDGED_SIDE = 128  # about this many rows and columns of the band are looked at
ROWS_AT_ONCE = 256  # of compositing, so that a large image needs no large copy in floats
_COMPOSITED = "a band tagged as alpha is taken as transparency. If it is a measurement, --channels {} keeps it"
_KEPT = "a band tagged as alpha does not look like a mask, so it is kept as a band. --channels {} leaves it out"
_LEFT_OUT = "a band tagged as alpha does not look like a mask, and is left out. --channels {} keeps it"


def opaque_level(alpha_hw: np.ndarray, white: float) -> float | None:
    """The value that stands for opaque, if the band looks like transparency; None if it looks like a measurement."""
    top = float(alpha_hw.max())
    sample_hw = alpha_hw[:: 1 + len(alpha_hw) // JUDGED_SIDE, :: 1 + alpha_hw.shape[1] // JUDGED_SIDE]
    if alpha_hw.dtype == np.uint8 and top == alpha_hw.min():
        return 255
    if top not in (white, 255, 65535):  # GDAL's users write masks of 255 into files of any depth
        return None
    visible_hw = sample_hw > 0
    if np.count_nonzero(sample_hw == top) >= np.count_nonzero(visible_hw) / 2:
        return top
    # A drawn fade repeats its values along rows or columns, which a sensor's noise does not.
    repeats = max(
        np.count_nonzero((sample_hw[1:] == sample_hw[:-1]) & visible_hw[1:]) / max(1, visible_hw[1:].sum()),
        np.count_nonzero((sample_hw[:, 1:] == sample_hw[:, :-1]) & visible_hw[:, 1:]) / max(1, visible_hw[:, 1:].sum()),
    )
    return top if repeats > 0.9 else None


def as_transparency(
    image_hwc: np.ndarray, band: int, opaque: float, *, premultiplied: bool = False, doubtful: bool = False
) -> np.ndarray:
    """The other bands on a background. A channel count that has room for `band` gets all bands as they are."""
    bands = image_hwc.shape[2]
    result_hwc = _composite(np.delete(image_hwc, band, axis=2), image_hwc[..., band, None], opaque, premultiplied)
    note = _COMPOSITED.format(bands) if doubtful else ""
    return interpreted(result_hwc, note, {bands: lambda: image_hwc})


def as_measurement(image_hwc: np.ndarray, band: int) -> np.ndarray:
    """All bands. A channel count without room for `band` gets the others, not faded by it."""
    bands = image_hwc.shape[2]

    def leave_out() -> np.ndarray:
        return interpreted(np.delete(image_hwc, band, axis=2), _LEFT_OUT.format(bands))

    counts = (1, 3) if bands in (2, 4) else (bands - 1,)
    return interpreted(image_hwc, _KEPT.format(bands - 1), dict.fromkeys(counts, leave_out))


def flatten(image_hwc: np.ndarray) -> np.ndarray:
    """For formats such as PNG, in which the last of two or four bands can only be declared as transparency."""
    white = np.iinfo(image_hwc.dtype).max
    return as_transparency(image_hwc, -1, white, doubtful=opaque_level(image_hwc[..., -1], white) is None)


def _composite(colour_hwc: np.ndarray, alpha_hw1: np.ndarray, opaque: float, premultiplied: bool) -> np.ndarray:
    """8-bit images go on white. Deep ones go on zero: their white would stretch the range of 12-bit data."""
    result_hwc = np.ascontiguousarray(colour_hwc)
    background = 255 if result_hwc.dtype == np.uint8 else 0
    for top in range(0, len(result_hwc), ROWS_AT_ONCE):
        rows_hwc, rows_alpha_hw1 = result_hwc[top : top + ROWS_AT_ONCE], alpha_hw1[top : top + ROWS_AT_ONCE]
        clear_hw = rows_alpha_hw1[..., 0] < opaque
        alpha_n1 = np.maximum(rows_alpha_hw1[clear_hw], 0).astype(np.float32) / opaque
        mixed_nc = rows_hwc[clear_hw] * (1 if premultiplied else alpha_n1) + (1 - alpha_n1) * background
        if result_hwc.dtype.kind != "f":
            mixed_nc = np.minimum(np.rint(mixed_nc), np.iinfo(result_hwc.dtype).max)
        rows_hwc[clear_hw] = mixed_nc
    return result_hwc
