"""The range of deep images: the values that become 0 and 1.

It spans the whole scene, with its rare bright or dark objects. It leaves out what is no part of the scene: missing
values, a fill that no tag declares, and hot or dead pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

FILL_VALUE = 1e30  # floats beyond this stand for "no data"
CLIPPED_PERCENT = 0.01  # at each end, unless objects lie there
FAR = 0.25  # of the range: an object or a fill lies at least this far outside it
LONE_PIXEL_RATIO = 3  # a hot pixel exceeds its neighbours by this many times as much as they differ
LEAST_POINTS = 4  # lone bright pixels that differ in place and value are objects, if there are this many
KEPT_POINTS = 16  # the brightest lone pixels of each part of an image
KEPT_EXTREMES = 3  # different values at each end, since the outermost may turn out to be fills
USUAL_FILLS = np.array([-32768, -32767, -9999, -999, 9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1, 1e20], np.float32)
USUAL_FILL_GAP = 0.02  # of the range; for those values this is far enough
FILL_SHARE = 0.05  # of the pixels; another high value is a fill only if it covers this much
NARROW_BAND = 0.25  # if a band spans less than this share of the common range, each band gets its own
VALUES_AT_ONCE = 2**18  # so that a large image needs no large copies
_NEIGHBOURS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)

Range = tuple[float, float]


@dataclass(frozen=True)
class ValueSample:
    """What is kept of one image, by band. NaN stands for no value."""

    values_cn: np.ndarray  # evenly spread
    extremes_cn: np.ndarray  # the lowest and highest of all its pixels but the lone ones
    limits_c2: np.ndarray  # the lowest and highest of all
    points_n3: np.ndarray  # the band, place and value of lone pixels


def sample_values(image_hwc: np.ndarray, row_step: int, column_step: int) -> ValueSample:
    _, width, bands = image_hwc.shape
    rows_at_once = row_step * -(-max(16, VALUES_AT_ONCE // (width * bands)) // row_step)
    values, extremes, limits, points = [], [], [], []
    for top in range(0, len(image_hwc), rows_at_once):
        rows_chw = np.array(image_hwc[top : top + rows_at_once].transpose(2, 0, 1), np.float32, order="C")
        if image_hwc.dtype.kind == "f":
            rows_chw[np.abs(rows_chw) >= FILL_VALUE] = np.nan
        limits += [end.reduce(rows_chw, axis=(1, 2)) for end in (np.fmin, np.fmax)]
        lone_n = np.flatnonzero(_lone_pixels(rows_chw))
        kept_n = lone_n[np.argsort(rows_chw.flat[lone_n])[-KEPT_POINTS * bands :]]
        bands_n, places_n = np.divmod(kept_n, rows_chw[0].size)
        points.append(np.column_stack([bands_n, top * width + places_n, rows_chw.flat[kept_n]]))
        rows_chw.flat[lone_n] = np.nan
        values.append(rows_chw[:, ::row_step, ::column_step].reshape(bands, -1).copy())
        rows_cn = rows_chw.reshape(bands, -1)
        for _ in range(KEPT_EXTREMES):
            lowest_c, highest_c = np.fmin.reduce(rows_cn, axis=1), np.fmax.reduce(rows_cn, axis=1)
            extremes += [lowest_c, highest_c]
            rows_cn[(rows_cn == lowest_c[:, None]) | (rows_cn == highest_c[:, None])] = np.nan
    limits_c2 = np.stack([np.fmin.reduce(limits), np.fmax.reduce(limits)], axis=1)
    return ValueSample(np.concatenate(values, axis=1), np.stack(extremes, axis=1), limits_c2, np.concatenate(points))


def find_range(samples: Sequence[ValueSample], channels: int) -> tuple[float, ...]:
    """Low and high for all channels, or one such pair for each, in a row, if one range would leave a band flat."""
    if channels == 1:
        return _common_range(samples)
    ranges = [_range_of([_band(sample, channel) for sample in samples]) for channel in range(channels)]
    varying = [pair for pair in ranges if pair]
    if not varying:
        return _common_range(samples)
    lowest, highest = min(low for low, _ in varying), max(high for _, high in varying)
    if all(high - low >= NARROW_BAND * (highest - lowest) for low, high in varying):
        return lowest, highest
    return tuple(end for pair in ranges for end in pair or (lowest, highest))


def find_own_range(image_hwc: np.ndarray) -> Range:
    """One for all bands: in a single image, what tells the bands apart is its colour."""
    sample = sample_values(image_hwc, 1 + len(image_hwc) // 256, 1)
    return _common_range([replace(sample, points_n3=np.zeros((0, 3)))])  # one image cannot tell them from hot pixels


def _lone_pixels(rows_chw: np.ndarray) -> np.ndarray:
    """Those far above or below all of their neighbours. The light of a star or a bead spreads over several."""
    plane = rows_chw.reshape(-1, rows_chw.shape[2])  # the bands below each other, for one call of OpenCV
    brightest = cv2.dilate(np.fmax(plane, -FILL_VALUE), _NEIGHBOURS)  # fmax and fmin pass over NaN
    darkest = cv2.erode(np.fmin(plane, FILL_VALUE), _NEIGHBOURS)
    with np.errstate(over="ignore", invalid="ignore"):
        margin = LONE_PIXEL_RATIO * (brightest - darkest)
        return ((plane > brightest + margin) | (plane < darkest - margin)).reshape(rows_chw.shape)


def _band(sample: ValueSample, channel: int) -> ValueSample:
    band = channel if len(sample.values_cn) > 1 else 0  # a grey image fills every channel
    points_n3 = sample.points_n3[sample.points_n3[:, 0] == band]
    values_1n, extremes_1n = sample.values_cn[band, None], sample.extremes_cn[band, None]
    return ValueSample(values_1n, extremes_1n, sample.limits_c2[band, None], points_n3)


def _common_range(samples: Sequence[ValueSample]) -> Range:
    if found := _range_of(samples):
        return found
    limits = _pooled([sample.limits_c2 for sample in samples])  # the images are blank, but for single pixels
    low, high = float(limits.min(initial=0)), float(limits.max(initial=0))
    return (low, high) if high > low else (0.0, 1.0)


def _range_of(samples: Sequence[ValueSample]) -> Range | None:
    """None if the scene has one value or none."""
    values = _pooled([sample.values_cn for sample in samples])
    levels = np.unique(np.concatenate([values, _pooled([sample.extremes_cn for sample in samples])]))
    levels = _without_fills(levels, values)
    if len(levels) < 2:
        return None
    darkest, brightest = float(levels[0]), float(levels[-1])
    values = values[(values >= darkest) & (values <= brightest)]
    if not values.size:
        return darkest, brightest
    low, high = np.percentile(values, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT], method="nearest").tolist()
    reach = FAR * (high - low)
    brightest = max(brightest, _brightest_point(samples, above=brightest + reach))
    return darkest if darkest < low - reach else low, brightest if brightest > high + reach else high


def _brightest_point(samples: Sequence[ValueSample], above: float) -> float:
    """Of objects as small as a pixel. A sensor's hot pixels are few, or return at one place, or have one value."""
    _, places, values = np.concatenate([sample.points_n3 for sample in samples]).T
    is_bright = (values > above) & ~np.isin(values, USUAL_FILLS)
    places, values = places[is_bright], values[is_bright]
    _, place_numbers, counts = np.unique(places, return_inverse=True, return_counts=True)
    levels = np.unique(values[counts[place_numbers] == 1])
    if len(levels) < LEAST_POINTS:
        return -np.inf
    has_hot_pixel_too = levels[-1] - above > LONE_PIXEL_RATIO * (levels[-2] - above)
    return float(levels[-2 if has_hot_pixel_too else -1])


def _without_fills(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A fill is one exact value, far from all others. `levels` are the different values, in rising order."""

    def is_far(level: float, others: np.ndarray) -> bool:
        gap = min(abs(level - others[0]), abs(level - others[-1]))
        share = USUAL_FILL_GAP if level in USUAL_FILLS else FAR
        return gap > (others[-1] - others[0]) * max(share, 8 / len(others))  # among few levels, wide gaps are usual

    def may_be_high_fill(level: float) -> bool:
        """A bright object may have one exact value too."""
        return level in USUAL_FILLS or bool(np.count_nonzero(values == level) >= FILL_SHARE * values.size)

    # Files from several tools have several fills, and one may hide how far another lies. So most are tried first.
    counts = [(low, high) for low in range(KEPT_EXTREMES) for high in range(KEPT_EXTREMES)]
    for low, high in sorted(counts, key=sum, reverse=True):
        rest, high_fills = levels[low : len(levels) - high], levels[len(levels) - high :]
        are_far = len(levels) - low - high >= 2 and all(is_far(level, rest) for level in (*levels[:low], *high_fills))
        if are_far and all(map(may_be_high_fill, high_fills)):
            return rest
    return levels


def _pooled(arrays: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate([array.ravel() for array in arrays])
    return values[~np.isnan(values)]
