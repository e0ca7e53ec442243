"""Which images show the same patient, part or scene, and so belong on one side of every split."""

import bisect
import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data import groups_cache
from diptych.data.decoding.formats import Unreadable
from diptych.data.dicom_groups import dicom_groups
from diptych.data.near_copies import link_near_copies
from diptych.data.sketches import SIDE, blank_sketches, sketch
from diptych.data.skipped import printable
from diptych.data.sources.group_ids import NO_GROUP, group_id
from diptych.data.sources.options import Options, compile_path_pattern
from diptych.data.sources.source import Source
from diptych.data.survey import digest_pixels, for_each_image

READING_SIDE = 4 * SIDE  # a JPEG with twice this short side or more is decoded at a reduced scale


@dataclass(frozen=True)
class Groups:
    numbers: list[np.ndarray]  # for each source, each image's group: from 0, in the order in which they first occur
    found: list[str]  # a sentence for each way in which images were joined; empty if every image stands alone


def find_groups(sources: Sequence[Source], data: DataSettings, workers: int = 0) -> Groups:
    """Images of different sources get the same number if they are in one group. Collective.

    The master reads every image, in `workers` processes.
    """
    numbers, found = dist.on_master(lambda: _cached_or_found(sources, data, workers))
    ends = list(itertools.accumulate(map(len, sources)))
    return Groups([numbers[end - len(source) : end] for source, end in zip(sources, ends)], found)


def _cached_or_found(sources: Sequence[Source], data: DataSettings, workers: int) -> tuple[np.ndarray, list[str]]:
    sources = [source for source in sources if len(source)]
    if not sources:
        return np.zeros(0, np.int64), []
    images = _JoinedImages(sources)
    path = groups_cache.cache_path(sources, (data.group_column, data.group_pattern))
    if path and (cached := groups_cache.load(path)):
        numbers, found, unreadable = cached
        if not any(map(images.is_readable, unreadable)):  # a missing library may have been installed since
            return numbers, found
    is_stated = _join_stated(images, data, workers)
    wants_near_copies = not Options(group_column=data.group_column).groups_are_off
    unreadable = _join_copies(images, is_stated, wants_near_copies, workers)
    if path:
        groups_cache.save(path, images.numbers, images.found, unreadable)
    return images.numbers, images.found


class _JoinedImages:
    """The images of all sources in one row, with their groups so far."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        *self.starts, self.count = itertools.accumulate(map(len, sources), initial=0)
        self.numbers = np.arange(self.count)
        self.found: list[str] = []

    def locate(self, image: int) -> tuple[Source, int]:
        number = bisect.bisect_right(self.starts, image) - 1
        return self.sources[number], int(image) - self.starts[number]

    def name(self, image: int) -> str:
        source, index = self.locate(image)
        return source.name(index)

    def is_readable(self, image: int) -> bool:
        source, index = self.locate(image)
        try:
            source.read(index, READING_SIDE)
        except Unreadable:
            return False
        return True

    def join(self, pairs_n2: np.ndarray, way: str, remark: str = "") -> None:
        """Adds a sentence to `found`, unless each of these pairs was in one group already."""
        groups_n2 = self.numbers[pairs_n2]
        new_n2 = pairs_n2[groups_n2[:, 0] != groups_n2[:, 1]]
        if not len(new_n2):
            return
        self.numbers = _components(groups_n2, self.count)[self.numbers]
        sizes = np.bincount(_components(pairs_n2, self.count))
        sizes = sizes[sizes > 1]
        groups = "one group" if len(sizes) == 1 else f"{len(sizes):,} groups of up to {sizes.max():,}"
        first, second = map(self.name, sorted(new_n2[0]))
        example = f"{first} and {second}" if first != second else f"{first}, which is there twice"
        self.found.append(printable(f"{sizes.sum():,} images form {groups} {way}, such as {example}.{remark}"))


def _components(pairs_n2: np.ndarray, count: int) -> np.ndarray:
    """Numbered in the order in which they first occur."""
    graph = coo_array((np.ones(len(pairs_n2), bool), tuple(pairs_n2.T)), shape=(count, count))
    _, first, inverse = np.unique(
        connected_components(graph, directed=False)[1], return_index=True, return_inverse=True
    )
    return np.argsort(np.argsort(first))[inverse]


def _pairs_with_one_key(keys: np.ndarray, has_key: np.ndarray) -> np.ndarray:
    """The first image with each key, paired with each later one."""
    images = np.flatnonzero(has_key)
    _, first, inverse = np.unique(keys[images], return_index=True, return_inverse=True)
    pairs_n2 = np.stack([images[first[inverse]], images], axis=1)
    return pairs_n2[pairs_n2[:, 0] != pairs_n2[:, 1]]


def _join_stated(images: _JoinedImages, data: DataSettings, workers: int) -> np.ndarray:
    """By columns, paths and DICOM headers. Returns for each image whether one of them gives its group."""
    sources = images.sources
    columns = [np.full(len(source), NO_GROUP) if source.groups is None else source.groups for source in sources]
    origins = dict.fromkeys(
        source.groups_from or "the stated groups" for source in sources if source.groups is not None
    )
    ways = [(np.concatenate(columns), " and ".join(origins), "")]
    if data.group_pattern:
        ids, remark = _ids_from_paths(images, data.group_pattern)
        ways.append((ids, "--group_pattern", remark))
    ways.append((*dicom_groups(sources, data.group_column, workers), ""))

    known = np.full(images.count, NO_GROUP, np.int64)
    for ids, origin, remark in ways:
        # A patient may be named by a column in one source, and by a path or a header in another. Where an image has
        # both, the two may count differently, so names are compared across ways only for images that had none yet.
        is_new = (known == NO_GROUP) & (ids != NO_GROUP)
        shared = np.where(is_new, ids, known)
        pairs = [_pairs_with_one_key(ids, ids != NO_GROUP), _pairs_with_one_key(shared, np.isin(shared, ids[is_new]))]
        images.join(np.concatenate(pairs), f"by {origin}", remark)
        known = shared
    return known != NO_GROUP


def _ids_from_paths(images: _JoinedImages, pattern: str) -> tuple[np.ndarray, str]:
    """And a sentence on the paths that do not match."""
    compiled, group = compile_path_pattern(pattern, "group")
    matches = (compiled.search(unicodedata.normalize("NFC", images.name(image))) for image in range(images.count))
    ids = np.array([group_id(match[group]) if match else NO_GROUP for match in matches], np.int64)
    missed = np.flatnonzero(ids == NO_GROUP)
    if len(missed) == len(ids):
        raise UserError(printable(f"--group_pattern '{pattern}' matches no path. Paths look like {images.name(0)}."))
    return ids, f" It gives no group to {len(missed):,}, such as {images.name(missed[0])}." if len(missed) else ""


def _join_copies(images: _JoinedImages, is_stated: np.ndarray, wants_near_copies: bool, workers: int) -> list[int]:
    """Returns the images that could not be read."""
    digests, is_blank = np.zeros(images.count, "S16"), np.zeros(images.count, bool)
    sketches, unreadable = blank_sketches(images.count * wants_near_copies), []
    for source, start in zip(images.sources, images.starts):
        results = for_each_image(partial(_look_at, source, wants_near_copies), source, workers, "Looking for copies")
        for image, result in enumerate(results, start):
            if isinstance(result, Unreadable):
                unreadable.append(image)
                continue
            digests[image], is_blank[image], own_sketch = result
            if wants_near_copies:
                sketches[image] = own_sketch

    # Many patients' scans end in an empty slice, which does not make them one patient.
    copies_n2 = _pairs_with_one_key(digests, (digests != b"") & ~(is_blank & is_stated))
    images.join(copies_n2, "as exact copies")
    if wants_near_copies:
        sketches["side"][copies_n2[:, 1]] = 0  # the first of its kind stands for it
        stated = np.where(np.isin(images.numbers, images.numbers[is_stated]), images.numbers, NO_GROUP)
        pairs = [(copy.query, copy.original) for copy in link_near_copies(sketches, stated)]
        images.join(np.array(pairs, np.int64).reshape(-1, 2), "as near-copies")
    return unreadable


def _look_at(source: Source, wants_sketch: bool, index: int) -> tuple[bytes, bool, np.ndarray | None]:
    """The digest of an image's pixels, whether they are all alike, and its sketch."""
    raw_hwc = np.asarray(source.read(index, READING_SIDE))
    is_blank = np.array_equal(raw_hwc[0], raw_hwc[-1], equal_nan=True) and _is_one_colour(raw_hwc)
    return digest_pixels(raw_hwc), is_blank, sketch(raw_hwc) if wants_sketch else None


def _is_one_colour(raw_hwc: np.ndarray) -> bool:
    return bool(((raw_hwc == raw_hwc[0, 0]) | np.isnan(raw_hwc)).all())
