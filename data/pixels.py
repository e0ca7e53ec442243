"""One channel count and one scale for a whole data set, measured on a sample."""

from collections import Counter
from dataclasses import dataclass, field

import cv2
import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.source import Source

SAMPLE_IMAGES = (64, 1024)  # at least and at most; in between, until SAMPLE_PIXELS have been decoded
SAMPLE_PIXELS = 40_000_000
KEPT_VALUES = 4096  # of each sampled image
CLIPPED_PERCENT = 0.01  # at each end, so that a hot pixel does not set the scale
FILL_VALUE = 1e30  # floats beyond this stand for "no data"


@dataclass(frozen=True)
class PixelFormat:
    channels: int
    value_range: tuple[float, float] | None  # of deep files: these values become 0 and 1

    def convert(self, raw_hwc: np.ndarray) -> np.ndarray:
        """`channels` deep; uint8 for 8-bit files, else float32 in 0-1 with missing values at 0."""
        image_hwc = raw_hwc if raw_hwc.dtype == np.uint8 else self._scale(raw_hwc)
        bands = image_hwc.shape[2]
        if bands == self.channels:
            return image_hwc
        if (bands, self.channels) == (1, 3):
            return cv2.cvtColor(image_hwc, cv2.COLOR_GRAY2RGB)
        if (bands, self.channels) == (3, 1):
            return cv2.cvtColor(image_hwc, cv2.COLOR_RGB2GRAY)[..., None]
        raise Unreadable(f"has {bands} band{'s' * (bands > 1)} where {self.channels} are expected")

    def _scale(self, raw_hwc: np.ndarray) -> np.ndarray:
        # Without a range this is a stray deep file among 8-bit ones, and its own range keeps its contrast.
        low, high = self.value_range or _find_range([raw_hwc[:: 1 + len(raw_hwc) // 256]])
        image_hwc = raw_hwc.astype(np.float32)
        if raw_hwc.dtype.kind == "f":
            missing = ~(np.abs(image_hwc) < FILL_VALUE)
            image_hwc[missing] = 0
            if high - low >= 255 and _is_unit_float(image_hwc):
                return image_hwc
            image_hwc[missing] = low
        np.clip(image_hwc, low, high, out=image_hwc)
        image_hwc -= low
        image_hwc /= np.float32(high) - np.float32(low)
        return image_hwc


@dataclass(frozen=True)
class DataStats:
    channels: int
    value_range: tuple[float, float] | None  # None if every sampled file has 8 bits
    mean: tuple[float, ...]
    std: tuple[float, ...]
    height: int  # medians; a JPEG whose short side is over 1,024 counts at the reduced size it was read at
    width: int
    grey: bool
    sampled: int = 0
    unreadable: list[tuple[str, str]] = field(default_factory=list)


def measure(
    source: Source, seed: int, *, channels: int | None = None, value_range: tuple[float, float] | None = None
) -> DataStats:
    """Not collective, but the same on every rank. Give `channels` or `value_range` if they are already decided."""
    rng = np.random.default_rng([seed % 2**64, 1])
    samples, sizes, unreadable, sampled, pixels = {}, [], [], 0, 0
    for index in rng.choice(len(source), min(len(source), SAMPLE_IMAGES[1]), replace=False).tolist():
        if sampled >= SAMPLE_IMAGES[0] and pixels > SAMPLE_PIXELS:
            break
        sampled += 1
        try:
            raw_hwc = source.read(index, min_side=512)
        except Unreadable as error:
            unreadable.append((source.name(index), str(error)))
            continue
        height, width, bands = raw_hwc.shape
        sizes.append((height, width))
        pixels += height * width
        chosen = rng.integers(height * width, size=max(256, KEPT_VALUES // bands))
        raw_1nc = raw_hwc.reshape(1, -1, bands)
        samples[index] = raw_1nc[:, chosen] if height * width > len(chosen) else raw_1nc

    counts = Counter(3 if raw.shape[2] == 1 else raw.shape[2] for raw in samples.values())
    channels = channels or max(sorted(counts), key=counts.__getitem__, default=3)
    deep = [raw for raw in samples.values() if raw.dtype != np.uint8]
    pixel_format = PixelFormat(channels, value_range or (_find_range(deep) if deep else None))
    moments, grey = [], True
    for index, raw in samples.items():
        try:
            values_cn = pixel_format.convert(raw)[0].T.astype(np.float64, order="C")
        except Unreadable as error:
            unreadable.append((source.name(index), str(error)))
            continue
        values_cn /= 255 if raw.dtype == np.uint8 else 1
        moments.append((values_cn.mean(1), np.square(values_cn).mean(1)))
        grey = grey and channels in (1, 3) and bool((values_cn == values_cn[0]).all())
    if not moments:
        example = "; for example {}: {}".format(*unreadable[0]) if unreadable else ""
        raise UserError(f"None of the {sampled:,} images tried is readable{example}.")
    mean, square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    std[std < 1e-5] = 1  # a constant band
    height, width = (int(side) for side in np.median(sizes, axis=0))
    means, stds = (tuple(values.round(6).tolist()) for values in (mean, std))
    return DataStats(channels, pixel_format.value_range, means, stds, height, width, grey, sampled, unreadable)


def to_preview(image_hwc: np.ndarray) -> np.ndarray:
    """uint8 RGB from a converted image. Of many bands, three spread over the spectrum are shown."""
    bands = image_hwc.shape[2]
    shown = {1: [0, 0, 0], 2: [0, 1, 0], 3: [0, 1, 2], 4: [0, 1, 2]}.get(bands, [bands * k // 4 for k in (3, 2, 1)])
    image_hwc = image_hwc[..., shown]
    if image_hwc.dtype != np.uint8:
        image_hwc = np.rint(np.clip(np.nan_to_num(image_hwc), 0, 1) * 255)
    return np.ascontiguousarray(image_hwc, np.uint8)


def _is_unit_float(image: np.ndarray) -> bool:
    """Among files that count in hundreds or thousands, a float file within 0-1 has been scaled already."""
    return bool(image.dtype.kind == "f" and image.size and image.min() >= 0 and image.max() <= 1)


def _find_range(images: list[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([image.ravel() for image in images], dtype=np.float32)
    values = values[np.abs(values) < FILL_VALUE]
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT], method="nearest").tolist()
    if low == high:  # nearly empty images, such as a few stars
        low, high = min(0.0, float(values.min())), max(0.0, float(values.max()))
    return (low, high) if high > low else (0.0, 1.0)
