"""One channel count and one scale for a whole data set, measured on a sample."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import MissingLibrary, Unreadable
from diptych.data.decoding.readings import notes_of, other_readings, reading_for
from diptych.data.ranges import FILL_VALUE, ValueSample, find_own_range, find_range, sample_values
from diptych.data.skipped import MAX_SHARE, printable
from diptych.data.sources.source import Source

SAMPLE_IMAGES = (64, 1024)  # at least and at most; in between, until SAMPLE_PIXELS have been decoded
SAMPLE_PIXELS = 40_000_000
KEPT_VALUES = 4096  # of each sampled image
LARGE_PERCENTILE = 95


@dataclass(frozen=True)
class PixelFormat:
    channels: int
    # The values of deep files that become 0 and 1: low and high, once or for each channel. None: each file's own.
    value_range: tuple[float, ...] | None

    def __post_init__(self) -> None:
        if self.value_range and len(self.value_range) not in (2, 2 * self.channels):
            raise UserError(
                f"--pixel_range has {len(self.value_range) // 2} pairs of low and high, and the input has "
                f"{self.channels} channels. Give one pair, or one for each channel."
            )

    def convert(self, raw_hwc: np.ndarray) -> np.ndarray:
        """`channels` deep; uint8 for 8-bit files, else float32 in 0-1 with missing values at 0."""
        raw_hwc = np.asarray(reading_for(raw_hwc, self.channels))
        bands = raw_hwc.shape[2]
        check_bands(bands, self.channels)
        image_hwc = raw_hwc if raw_hwc.dtype == np.uint8 else self._scale(raw_hwc)
        if image_hwc.shape[2] == self.channels:
            return image_hwc
        if bands == 1:
            return cv2.cvtColor(image_hwc, cv2.COLOR_GRAY2RGB)
        return cv2.cvtColor(image_hwc, cv2.COLOR_RGB2GRAY)[..., None]

    def _scale(self, raw_hwc: np.ndarray) -> np.ndarray:
        low_c, high_c = np.array(self.value_range or find_own_range(raw_hwc), np.float32).reshape(-1, 2).T
        image_hwc = np.repeat(raw_hwc, len(low_c), axis=2) if raw_hwc.shape[2] < len(low_c) else raw_hwc
        image_hwc = image_hwc.astype(np.float32)
        if raw_hwc.dtype.kind == "f":
            missing = ~(np.abs(image_hwc) < FILL_VALUE)
            image_hwc[missing] = 0
            # Alone, or among files that count in hundreds, a float file within 0-1 has been scaled already.
            may_be_scaled = self.value_range is None or (high_c - low_c).min() >= 255
            if may_be_scaled and image_hwc.min() >= 0 and image_hwc.max() <= 1:
                return image_hwc
            np.copyto(image_hwc, low_c, where=missing)
        np.clip(image_hwc, low_c, high_c, out=image_hwc)
        image_hwc -= low_c
        image_hwc /= high_c - low_c
        return image_hwc


def check_bands(bands: int, channels: int) -> None:
    if not _fits(bands, channels):
        raise Unreadable(f"has {bands} band{'s' * (bands > 1)} where {channels} are expected")


def _fits(bands: int, channels: int) -> bool:
    return bands == channels or {bands, channels} == {1, 3}


@dataclass(frozen=True)
class DataStats:
    channels: int
    value_range: tuple[float, ...] | None  # None if every sampled file has 8 bits
    mean: tuple[float, ...]
    std: tuple[float, ...]
    height: int  # medians; a JPEG whose short side is over 1,024 counts at the reduced size it was read at
    width: int
    grey: bool
    large_sides: tuple[int, int]  # the short side and the long side that all but the largest few images stay within
    sampled: int = 0
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what had to be assumed about the files, in sentences for the user


@dataclass(frozen=True)
class _Sample:
    """What `measure` keeps of one image."""

    name: str
    size: tuple[int, int]
    values_1nc: np.ndarray
    notes: tuple[str, ...]
    other_counts: frozenset[int]  # the channel counts for which the file is read in another way
    for_range: ValueSample | None  # of a deep image, if the range is yet to be found


def measure(
    source: Source, seed: int, *, channels: int | None = None, value_range: tuple[float, ...] | None = None
) -> DataStats:
    """Not collective, but the same on every rank. Give `channels` or `value_range` if they are already decided."""
    samples, failures = _draw_samples(source, seed, channels, needs_range=not value_range)
    if channels is None:
        channels = _choose_channels(samples)
        if any(channels in sample.other_counts and channels != sample.values_1nc.shape[2] for sample in samples):
            samples, failures = _draw_samples(source, seed, channels, needs_range=not value_range)
    sampled = len(samples) + len(failures)
    notes = describe_notes(((sample.name, note) for sample in samples for note in sample.notes), sampled, "sampled ")
    notes += _describe_missing_libraries(failures, sampled)
    unreadable = [(name, str(error)) for name, error in failures]

    deep = [sample.for_range for sample in samples if sample.for_range and _fits(sample.values_1nc.shape[2], channels)]
    pixel_format = PixelFormat(channels, value_range or (find_range(deep, channels) if deep else None))
    moments, grey = [], True
    for sample in samples:
        try:
            values_cn = pixel_format.convert(sample.values_1nc)[0].T.astype(np.float64, order="C")
        except Unreadable as error:
            unreadable.append((sample.name, str(error)))
            continue
        values_cn /= 255 if sample.values_1nc.dtype == np.uint8 else 1
        moments.append((values_cn.mean(1), np.square(values_cn).mean(1)))
        grey = grey and channels in (1, 3) and bool((values_cn == values_cn[0]).all())
    if not moments:
        example = printable("; for example {}: {}".format(*unreadable[0])) if unreadable else ""
        raise UserError(f"None of the {sampled:,} images tried is readable{example}.")
    mean, square = np.mean(moments, axis=0)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    std[std < 1e-5] = 1  # a constant band
    height, width = (int(side) for side in np.median([sample.size for sample in samples], axis=0))
    means, stds = (tuple(values.round(6).tolist()) for values in (mean, std))
    short, long = np.percentile([sorted(sample.size) for sample in samples], LARGE_PERCENTILE, axis=0, method="lower")
    sizes: dict[str, Any] = {"height": height, "width": width, "large_sides": (int(short), int(long))}
    return DataStats(
        channels,
        pixel_format.value_range,
        means,
        stds,
        **sizes,
        grey=grey,
        sampled=sampled,
        unreadable=unreadable,
        notes=notes,
    )


def find_channels(source: Source) -> int:
    """The count that `measure` would choose, or 3 if no sampled image is readable."""
    return _choose_channels(_draw_samples(source, 0, None, needs_range=False)[0])


def describe_notes(named_notes: Iterable[tuple[str, str]], total: int, which: str = "") -> list[str]:
    """A sentence for each different note of the decoders, from pairs of an image's name and a note."""
    counts, examples = Counter[str](), dict[str, str]()
    for name, note in named_notes:
        counts[note] += 1
        examples[note] = min(name, examples.get(note, name))
    return [
        f"In {count:,} of {total:,} {which}images, such as {printable(examples[note])}, {note}."
        for note, count in counts.most_common()
    ]


def _draw_samples(
    source: Source, seed: int, channels: int | None, needs_range: bool
) -> tuple[list[_Sample], list[tuple[str, Unreadable]]]:
    rng = np.random.default_rng([seed % 2**64, 1])
    samples, failures, pixels = list[_Sample](), list[tuple[str, Unreadable]](), 0
    drawn = rng.choice(len(source), min(len(source), SAMPLE_IMAGES[1]), replace=False)
    certain, spare = drawn[: SAMPLE_IMAGES[0]], drawn[SAMPLE_IMAGES[0] :]
    for index in [*source.in_reading_order(certain).tolist(), *source.in_reading_order(spare).tolist()]:
        if len(samples) + len(failures) >= SAMPLE_IMAGES[0] and pixels > SAMPLE_PIXELS:
            break
        try:
            raw_hwc = reading_for(source.read(index, min_side=512), channels)
        except Unreadable as error:
            failures.append((source.name(index), error.with_traceback(None)))  # which would hold the file's bytes
            error.__context__ = None
            continue
        height, width, bands = raw_hwc.shape
        pixels += height * width
        chosen = rng.integers(height * width, size=max(256, KEPT_VALUES // bands))
        values_1nc = np.asarray(raw_hwc).reshape(1, -1, bands)
        values_1nc = values_1nc[:, chosen] if height * width > len(chosen) else values_1nc.copy()
        other_counts = frozenset(other_readings(raw_hwc))
        step = math.isqrt(max(1, height * width // len(chosen)))
        for_range = sample_values(raw_hwc, step, step) if needs_range and raw_hwc.dtype != np.uint8 else None
        notes = notes_of(raw_hwc)
        samples.append(_Sample(source.name(index), (height, width), values_1nc, notes, other_counts, for_range))
    return samples, failures


def _choose_channels(samples: list[_Sample]) -> int:
    """That of most images. If too many could not be read so, a count that fits more of them: stacks whose depths
    differ are not bands, and their first planes fit."""
    votes = Counter(3 if sample.values_1nc.shape[2] == 1 else sample.values_1nc.shape[2] for sample in samples)

    def served(channels: int) -> int:
        return sum(_fits(sample.values_1nc.shape[2], channels) or channels in sample.other_counts for sample in samples)

    commonest = max(sorted(votes), key=votes.__getitem__, default=3)
    if served(commonest) >= (1 - MAX_SHARE) * len(samples):
        return commonest
    return max([commonest, *sorted(votes), 3], key=served)


def _describe_missing_libraries(failures: list[tuple[str, Unreadable]], sampled: int) -> list[str]:
    """A few such files are skipped like any unreadable one. With many, nothing but installing the library helps."""
    lacking = [(name, str(error)) for name, error in failures if isinstance(error, MissingLibrary)]
    sentences = describe_notes(lacking, sampled, "sampled ")
    if len(lacking) > MAX_SHARE * sampled:
        raise UserError(" ".join(sentences))
    return [f"{sentence} Until then they are skipped." for sentence in sentences]


def to_preview(image_hwc: np.ndarray) -> np.ndarray:
    """uint8 RGB from a converted image. Of many bands, three spread over the spectrum are shown."""
    bands = image_hwc.shape[2]
    shown = {1: [0, 0, 0], 2: [0, 1, 0], 3: [0, 1, 2], 4: [0, 1, 2]}.get(bands, [bands * k // 4 for k in (3, 2, 1)])
    image_hwc = image_hwc[..., shown]
    if image_hwc.dtype != np.uint8:
        image_hwc = np.rint(np.clip(np.nan_to_num(image_hwc), 0, 1) * 255)
    return np.ascontiguousarray(image_hwc, np.uint8)
