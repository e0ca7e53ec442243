"""Finding images that are re-encoded, resized or brightened copies of others, in time that grows with their number.

Each image is reduced to a sketch of its coarse structure. Two sketches that point the same way are the same picture.
"""

from typing import NamedTuple

import cv2
import numpy as np

from diptych.data.pixels import FILL_VALUE

THUMBNAIL_SIDE = 32
FREQUENCIES = 12  # along each side; finer detail does not survive resizing
SKETCH_LENGTH = FREQUENCIES**2
MIN_SIMILARITY = 0.93
ORDERINGS = 32  # each is another chance for a pair to meet
NEIGHBOURS = 3  # compared on each side, in each ordering
# Unrelated pictures often share their broadest shading, so a frequency counts in proportion to how fine it is.
_WEIGHTS = np.hypot(*np.mgrid[:FREQUENCIES, :FREQUENCIES]).astype(np.float32)


class NearCopy(NamedTuple):
    query: int
    original: int
    similarity: float


def sketch(raw_hwc: np.ndarray) -> np.ndarray:
    """int8 cosine coefficients, unaffected by size, depth, brightness and contrast. All zero for a blank image."""
    if raw_hwc.shape[2] > 4:  # OpenCV's most
        raw_hwc = raw_hwc[..., :: 1 + raw_hwc.shape[2] // 4]
    if raw_hwc.dtype.kind == "f":
        raw_hwc = np.where(np.abs(raw_hwc) < FILL_VALUE, raw_hwc, 0)
    small_hwc = np.atleast_3d(cv2.resize(raw_hwc, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA))
    coefficients = cv2.dct(small_hwc @ np.ones(small_hwc.shape[2], np.float32))
    structure = (coefficients[:FREQUENCIES, :FREQUENCIES] * _WEIGHTS).ravel()
    largest = np.abs(structure).max()
    if largest <= 1e-4 * abs(coefficients[0, 0]):  # only rounding
        return np.zeros(SKETCH_LENGTH, np.int8)
    return np.rint(structure * (127 / largest)).astype(np.int8)


def find_near_copies(queries_ns: np.ndarray, originals_ns: np.ndarray) -> list[NearCopy]:
    """For each query that has one, its closest near-copy among the originals. Both are arrays of sketches.

    Sorting by the signs of random projections puts similar sketches side by side, so only neighbours are compared.
    """
    if not len(queries_ns) or not len(originals_ns):
        return []
    queries_ns, originals_ns = np.split(
        _distinctive_parts(np.concatenate([queries_ns, originals_ns])), [len(queries_ns)]
    )
    best, partners = np.zeros(len(queries_ns), np.float32), np.zeros(len(queries_ns), np.int64)
    rng = np.random.default_rng(0)
    for _ in range(ORDERINGS):
        directions_sb = rng.standard_normal((SKETCH_LENGTH, 32), np.float32)
        keys = _sign_bits(originals_ns, directions_sb)
        order = np.argsort(keys)
        places = np.searchsorted(keys[order], _sign_bits(queries_ns, directions_sb))
        for offset in range(-NEIGHBOURS, NEIGHBOURS):
            candidates = order[np.clip(places + offset, 0, len(order) - 1)]
            similarities = np.einsum("ns,ns->n", queries_ns, originals_ns[candidates])
            closer = similarities > best
            best[closer], partners[closer] = similarities[closer], candidates[closer]
    found = np.flatnonzero(best >= MIN_SIMILARITY).tolist()
    return [NearCopy(query, int(partners[query]), min(1.0, float(best[query]))) for query in found]


def _distinctive_parts(sketches_ns: np.ndarray) -> np.ndarray:
    """Unit vectors, without what the whole data set shares, such as a round field of view or a centred object."""
    vectors_ns = sketches_ns.astype(np.float32)
    blank = ~sketches_ns.any(axis=1)
    _normalise(vectors_ns)
    vectors_ns -= vectors_ns.sum(axis=0) / (len(vectors_ns) + 10)  # a few images say little about what is shared
    vectors_ns[blank] = 0
    _normalise(vectors_ns)
    return vectors_ns


def _normalise(vectors_ns: np.ndarray) -> None:
    vectors_ns /= np.sqrt(np.einsum("ns,ns->n", vectors_ns, vectors_ns)).clip(min=1e-6)[:, None]


def _sign_bits(vectors_ns: np.ndarray, directions_sb: np.ndarray) -> np.ndarray:
    return np.packbits(vectors_ns @ directions_sb > 0, axis=1).view(">u4")[:, 0].astype(np.uint32)
