"""Telling masks and bands from pictures by a look at a few, where the names leave it open."""

import math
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


def are_strokes_of(store: Store, pairs: Sequence[tuple[int, int]]) -> bool:
    """For the rows of two masks of one image: whether the second shows several classes where the first is blank."""
    verdicts = []
    for rows in pairs[:: max(1, len(pairs) // _LOOKS)][:_LOOKS]:
        try:
            first_hwc, second_hwc = (store.read(row, None) for row in rows)
        except Unreadable:
            continue
        if first_hwc.shape[:2] == second_hwc.shape[:2] and _is_flat(second_hwc):
            unmarked_nc = np.asarray(second_hwc)[~first_hwc.any(axis=2)]
            counts = np.unique(unmarked_nc @ 257.0 ** np.arange(unmarked_nc.shape[1]), return_counts=True)[1]
            others = len(unmarked_nc) - counts.max(initial=0)
            verdicts.append(len(counts) <= _FEW_VALUES and others > 0.01 * math.prod(first_hwc.shape[:2]))
    return 2 * sum(verdicts) > len(verdicts)


def are_bands(store: Store, rows: Sequence[int], may_be_tinted: bool) -> bool:
    """Whether each file holds one band, and all show the same field. Those that cannot be looked at do not count."""
    proportions = []
    for row in rows:
        try:
            if store.index.arrays["sizes"][row] > _MAX_BYTES:
                continue
            image_hwc = store.read(row, None)
        except Unreadable:
            continue
        is_brightest_c = (image_hwc == image_hwc.max(axis=2, keepdims=True)).all(axis=(0, 1))
        is_empty_c = ~image_hwc.any(axis=(0, 1))
        if image_hwc.shape[2] > 1 and not (is_brightest_c | (is_empty_c & may_be_tinted)).all():
            return False
        proportions.append(image_hwc.shape[0] / image_hwc.shape[1])
    return max(proportions, default=1) <= 1.05 * min(proportions, default=1)
