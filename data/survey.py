"""One pass over every image of a source, on all cores: what each one is, and which are the same."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from diptych.data.decoding.decode import jpeg_size
from diptych.data.decoding.formats import Unreadable, identify
from diptych.data.decoding.readings import notes_of, reading_for
from diptych.data.pixels import check_bands, describe_notes
from diptych.data.progress import progress_bar
from diptych.data.sketches import blank_sketches, sketch
from diptych.data.sources.source import Source
from diptych.data.workers import CAN_FORK, Workers

T = TypeVar("T")
WHOLE_SIDE = 4096  # only a JPEG with twice this short side, beyond 100 megapixels or so, is read at reduced scale
JOB_IMAGES, JOB_BYTES = 256, 4 << 20
FACTS = np.dtype([("height", "i4"), ("width", "i4"), ("bands", "i4"), ("depth", "S7"), ("digest", "S16")])


def for_each_image(
    function: Callable[[int], T], source: Source, workers: int, title: str
) -> Generator[T | Unreadable, None, None]:
    """`function(index)` for each image, in order, or the reason why it could not be read."""

    def attempt(index: int) -> T | Unreadable:
        try:
            return function(index)
        except Unreadable as error:
            return Unreadable(str(error))  # without the traceback, which holds the file's bytes

    step = int(np.clip(JOB_BYTES / max(1, source.column("sizes").mean()), 1, JOB_IMAGES))
    jobs = [range(start, min(start + step, len(source))) for start in range(0, len(source), step)]
    count = min(workers, len(jobs)) if len(jobs) > 1 and CAN_FORK else 0  # `function` cannot be sent to a new Python
    pool = Workers(lambda job: [attempt(index) for index in job], count)
    with contextlib.closing(pool), progress_bar(title, len(source)) as progress:
        for results in pool.map(jobs):
            yield from results
            progress.update(len(results))


@dataclass(frozen=True)
class Survey:
    facts: np.ndarray  # a row of FACTS for each image
    sketches: np.ndarray  # blank where the image is unreadable
    reasons: dict[int, str]  # why an image is unreadable, or does not fit the channels
    notes: list[str]  # what had to be assumed about the files, in sentences for the user


def survey(source: Source, channels: int, workers: int) -> Survey:
    facts, reasons, noted = np.zeros(len(source), FACTS), {}, defaultdict[str, list[int]](list)
    sketches = blank_sketches(len(source))
    for index, result in enumerate(for_each_image(partial(_inspect, source, channels), source, workers, "Reading")):
        if isinstance(result, Unreadable):
            reasons[index] = str(result)
            continue
        facts[index], sketches[index], notes = result
        for note in notes:
            noted[note].append(index)
    named_notes = ((source.name(index), note) for note, indices in noted.items() for index in indices)
    return Survey(facts, sketches, reasons, describe_notes(named_notes, len(source)))


def _inspect(source: Source, channels: int, index: int) -> tuple[tuple, np.ndarray, tuple[str, ...]]:
    """A row of FACTS, the sketch, and the decoder's notes."""
    reading_hwc = reading_for(source.read(index, WHOLE_SIDE), channels)
    raw_hwc = np.ascontiguousarray(reading_hwc)
    height, width, bands = raw_hwc.shape
    check_bands(bands, channels)
    store, row = source.locate(index)
    if min(height, width) >= WHOLE_SIDE and identify(store.head(row, 4)) == "JPEG":
        with contextlib.suppress(OSError):  # Pillow does not open a 12-bit JPEG, which is never reduced
            height, width = jpeg_size(store.head(row, 2**31))
    return (height, width, bands, raw_hwc.dtype.name, digest_pixels(raw_hwc)), sketch(raw_hwc), notes_of(reading_hwc)


def digest_pixels(raw_hwc: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{raw_hwc.shape}{raw_hwc.dtype.str}".encode())
    digest.update(np.ascontiguousarray(raw_hwc).data)
    return digest.digest()[:16]


def find_duplicates(digests: np.ndarray) -> list[np.ndarray]:
    """The positions of each set of images with the same pixels, in the order of their first."""
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[kinds] > 1)
    repeated = repeated[np.argsort(kinds[repeated], kind="stable")]
    sets = np.split(repeated, np.flatnonzero(np.diff(kinds[repeated])) + 1) if len(repeated) else []
    return sorted(sets, key=lambda members: members[0])
