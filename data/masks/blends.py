"""Masks whose values were mixed: by JPEG, by a soft brush, or by resizing with anything but nearest neighbour.

The classes are then the *levels*, the values that fill whole areas. Every other value is a blend of two of them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from diptych.data.masks.files import MaskFile, code_of, codes_of, colour_of

NOISE = 24  # how far compression may move a value from its level. Colours suffer twice as much
_FEWEST_PIXELS = 6  # that make an area
_COMMONEST = 5000  # values, of the many that blends have
_REACH = 7  # the side of the square in which a blended pixel's own level is looked for


def _extremes(pixels: np.ndarray, side: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most around each pixel."""
    square = np.ones((side, side), np.uint8)
    return cv2.erode(pixels, square), cv2.dilate(pixels, square)


def _any_band(truths: np.ndarray) -> np.ndarray:
    return truths if truths.ndim == 2 else truths[..., 0] | truths[..., 1] | truths[..., 2]


def _is_on_slope(pixels: np.ndarray, margin: int = 0) -> np.ndarray:
    """Where a pixel has both a darker and a brighter neighbour, as a blend has, and a thin line has not."""
    least, most = _extremes(pixels)
    return _any_band((pixels - least > margin) & (most - pixels > margin))


def _count(pixels: np.ndarray, where_hw: np.ndarray) -> dict[int, int]:
    chosen = pixels[where_hw]
    if pixels.ndim == 2:
        return {code: count for code, count in enumerate(np.bincount(chosen).tolist()) if count}
    codes, counts = np.unique(codes_of(chosen), return_counts=True)
    return dict(zip(codes.tolist(), counts.tolist()))


def count_codes(file: MaskFile) -> dict[int, int]:
    return _count(file.shown, np.ones(file.shown.shape[:2], bool))


def distance(code: int, other: int) -> int:
    return max(abs(one - two) for one, two in zip(colour_of(code), colour_of(other)))


def is_blended(file: MaskFile) -> bool:
    """Whether most of its values fill no area, and these either lie on slopes or are too many to be thin classes."""
    if file.is_lossy:
        return True
    pixels = file.shown
    if pixels.dtype != np.uint8:
        return False
    least, most = _extremes(pixels)
    counts, inside = count_codes(file), _count(pixels, ~_any_band(least != most))
    fleeting = [code for code, count in counts.items() if inside.get(code, 0) < 0.05 * count]
    if len(fleeting) < max(3, len(counts) / 2):
        return False
    on_slopes = _count(pixels, _is_on_slope(pixels))
    mostly_on_slopes = sum(on_slopes.get(code, 0) for code in fleeting) > 0.8 * sum(map(counts.__getitem__, fleeting))
    return (mostly_on_slopes and max(counts) > len(counts)) or len(fleeting) >= 32 or _has_noise(fleeting, counts)


def _has_noise(fleeting: list[int], counts: dict[int, int]) -> bool:
    """As a JPEG has that was saved again as PNG: several values just below white."""
    return 255 in counts and sum(224 <= code < 255 for code in fleeting) >= 3


def share_of_false_rims(masks: Sequence[np.ndarray]) -> float:
    """Resizing classes numbered 0, 1 and 2 leaves no new value, but a rim of 1 around each 2. This is the share of
    the steep edges that have such a rim, of a class that fills areas elsewhere."""
    rims, inside, steep, edges = Counter[int](), Counter[int](), 0, 0
    for mask_hw in masks:
        least, most = _extremes(mask_hw)
        rims.update(_count(mask_hw, _is_on_slope(mask_hw)))
        inside.update(_count(mask_hw, least == most))
        steep += int(np.count_nonzero(most - least > 1))
        edges += int(np.count_nonzero(most != least))
    return sum(count for code, count in rims.items() if inside[code] > count / 2) / max(1, steep, edges / 3)


def has_close_levels(file: MaskFile) -> bool:
    """Whether values so close that noise would drown them each fill an area. The closer, the wider it must be."""
    least, most = _extremes(file.shown, 7)
    inside = _count(file.shown, ~_any_band(least != most))
    wide = [code for code, count in inside.items() if count >= 0.01 * math.prod(least.shape[:2])]
    if any((1 if max(pair) < 128 else 6) <= distance(*pair) <= NOISE for pair in itertools.combinations(wide, 2)):
        return True
    if file.shown.ndim == 3 or 0 not in wide:
        return False
    least, most = _extremes(file.shown, 5)
    return int(np.count_nonzero((least >= 5) & (most <= NOISE) & (most - least <= 3))) >= _FEWEST_PIXELS


def is_feathered(file: MaskFile) -> bool:
    """Whether it is black and white, however wide the slopes between them: no other value fills any area."""
    if file.shown.ndim == 3 or file.shown.dtype != np.uint8:
        return False
    least, most = _extremes(file.shown, 7)
    inside = _count(file.shown, least == most)
    return all(code in (0, 254, 255) or count < _FEWEST_PIXELS for code, count in inside.items())


def find_levels(file: MaskFile, noise: int) -> dict[int, int]:
    """By code, how many pixels lie inside its areas. Values within `noise` of a commoner one count for that."""
    pixels = file.shown
    calm = cv2.medianBlur(pixels, 3) if noise else pixels
    least, most = _extremes(calm)
    inside = _count(calm, ~_any_band(most - least > noise * 2 // 3))
    levels = merge_levels(inside, noise)
    found = {}
    for code, count in levels.items():
        # A wide, gentle slope has calm pixels too, but they are few among those of its values.
        if count >= _FEWEST_PIXELS and count >= 0.1 * np.count_nonzero(_is_near(calm, code, noise)):
            found[code] = count
    return found


def merge_levels(counts: dict[int, int], noise: int) -> dict[int, int]:
    if not counts or not noise:
        return counts
    codes = sorted(counts, key=lambda code: -counts[code])
    colours_n3, counts_n = np.array([colour_of(code) for code in codes]), np.array([counts[code] for code in codes])
    levels, is_left_n = {}, np.ones(len(codes), bool)
    while is_left_n.any():
        first = int(is_left_n.argmax())
        are_grey_n = (np.ptp(colours_n3, axis=1) == 0) & (np.ptp(colours_n3[first]) == 0)
        is_near_n = np.abs(colours_n3 - colours_n3[first]).max(axis=1) <= np.where(are_grey_n, noise, 2 * noise)
        levels[codes[first]] = int(counts_n[is_near_n & is_left_n].sum())
        is_left_n &= ~is_near_n
    return levels


def tidy(code: int) -> int:
    """Compression leaves 254 of 255, and a tinge in grey."""
    colour = [0 if byte < 8 else 255 if byte > 247 else byte for byte in colour_of(code)]
    return sorted(colour)[1] if max(colour) - min(colour) < 6 else code_of(*colour)


def _is_near(pixels: np.ndarray, code: int, reach: int) -> np.ndarray:
    colour = np.array(colour_of(code)[: 1 if pixels.ndim == 2 else 3], np.float64)
    return cv2.inRange(pixels, tuple(colour - reach), tuple(colour + reach)) > 0


def _distance_from_blends(codes: Sequence[int], levels: Sequence[int]) -> np.ndarray:
    """How far each code is from the levels, and from the straight lines between them."""
    colours_n3, ends_k3 = (np.array([colour_of(code) for code in some], np.float32) for some in (codes, levels))
    distances_n = np.full(len(codes), np.inf)
    for start_3, end_3 in itertools.combinations_with_replacement(ends_k3, 2):
        along_n = ((colours_n3 - start_3) @ (end_3 - start_3) / max(1, np.sum((end_3 - start_3) ** 2))).clip(0, 1)
        nearest_n3 = start_3 + along_n[:, None] * (end_3 - start_3)
        distances_n = np.minimum(distances_n, np.abs(colours_n3 - nearest_n3).max(axis=1))
    return distances_n


def is_blend_of(code: int, levels: Sequence[int]) -> bool:
    return bool(levels) and _distance_from_blends([code], levels).item() <= NOISE


def unexplained_share(counts: Counter[int], levels: Sequence[int]) -> float:
    """Of the pixels that are at no level, the share that is no blend of two either, as a thin line's colour is not."""
    others = {code: count for code, count in counts.most_common(_COMMONEST) if code not in levels}
    is_far_n = _distance_from_blends([*others], levels) > 3 * NOISE if others else np.zeros(0, bool)
    return float(np.array([*others.values()])[is_far_n].sum() / max(1, sum(others.values())))


@lru_cache(maxsize=8)
def _costs_of_absence(levels: tuple[int, ...]) -> list[int]:
    """What is added to the squared distance from a level that lies nowhere near a pixel. One that others can blend
    into is ruled out. Any other is only doubted, since a thin line never quite reaches its level."""
    are_blends = (is_blend_of(code, [other for other in levels if other != code]) for code in levels)
    return [1 << 20 if is_blend else (4 * NOISE) ** 2 for is_blend in are_blends]


def sharpen(file: MaskFile, levels: Sequence[int]) -> np.ndarray:
    """For each pixel, the position of its level. A blend goes to the nearest of the levels that lie around it, so that
    the edge between 0 and 255 does not become a line of the class 128."""
    pixels = file.shown
    if pixels.ndim == 2 and any(len(set(colour_of(code))) > 1 for code in levels):
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    levels_kc = np.array([colour_of(code)[: 1 if pixels.ndim == 2 else 3] for code in levels], np.int32)
    gaps_kk = np.abs(levels_kc[:, None] - levels_kc).max(axis=2) + 255 * np.eye(len(levels), dtype=np.int32)
    reach = min(NOISE, int(gaps_kk.min()) // 4)
    is_flat_hw = ~_is_on_slope(pixels, reach)

    positions_hw = np.full(pixels.shape[:2], len(levels), np.uint8)
    for position, code in enumerate(levels):
        positions_hw[_is_near(pixels, code, reach) & is_flat_hw] = position
    unsure = np.nonzero(positions_hw == len(levels))
    values_nc = pixels[unsure].reshape(-1, levels_kc.shape[1]).astype(np.int32)
    costs_kn = ((values_nc - levels_kc[:, None]) ** 2).sum(axis=2)
    square = np.ones((_REACH, _REACH), np.uint8)
    for position, (costs_n, cost) in enumerate(zip(costs_kn, _costs_of_absence(tuple(levels)))):
        costs_n[cv2.dilate((positions_hw == position).view(np.uint8), square)[unsure] == 0] += cost
    positions_hw[unsure] = costs_kn.argmin(axis=0)
    return positions_hw
