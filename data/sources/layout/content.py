"""Telling masks from pictures by a look at a few, where the names leave it open."""

from collections.abc import Sequence

import numpy as np

from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.stores import Store

_LOOKS = 5  # files of each kind
_MAX_BYTES = 64 << 20  # a larger file is a slide or a scene, and too slow to look at
_MAX_LINES = 128  # of an image's rows
_FEW_VALUES = 32
_FLAT_SHARE = 0.85


def are_masks_of(store: Store, pairs: Sequence[tuple[int, int]]) -> bool:
    """For (mask, image) rows: whether the former look like masks, and the latter do not."""
    chosen = [pairs[at] for at in np.unique(np.linspace(0, len(pairs) - 1, _LOOKS).astype(int))]
    return look_like_masks(store, [mask for mask, _ in chosen]) and not look_like_masks(store, [i for _, i in chosen])


def look_like_masks(store: Store, rows: Sequence[int]) -> bool:
    verdicts = []
    for row in rows[:: max(1, len(rows) // _LOOKS)][:_LOOKS]:
        try:
            if store.index.arrays["sizes"][row] <= _MAX_BYTES:
                verdicts.append(_is_flat(store.read(row, 256)))
        except Unreadable:
            continue
    return 2 * sum(verdicts) > len(verdicts)


def _is_flat(image_hwc: np.ndarray) -> bool:
    """A mask has few values, or wide areas of one. One that was saved as JPEG still keeps near black and white."""
    image_hwc = image_hwc[:: 1 + len(image_hwc) // _MAX_LINES, :, :4]
    values_hw = np.nan_to_num(image_hwc.astype(np.float64)) @ 257.0 ** np.arange(image_hwc.shape[2])
    if len(np.unique(values_hw)) <= min(_FEW_VALUES, max(2, values_hw.size // 8)):
        return True
    if values_hw.shape[1] > 1 and np.mean(values_hw[:, 1:] == values_hw[:, :-1]) >= _FLAT_SHARE:
        return True
    dark, bright = np.mean(image_hwc < 20), np.mean(image_hwc > 235)
    return image_hwc.dtype == np.uint8 and bool(1 - dark - bright <= min(0.03, bright))
