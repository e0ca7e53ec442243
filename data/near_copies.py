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
# In some data, such as centred product photographs, many images are that similar. So a copy must also stand out: it is
# this many times closer than the last of the CROWD closest images, unless it is as similar as only a copy can be.
CROWD, STANDS_OUT, SURE_SIMILARITY = 5, 4, 0.99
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
    """For each query that has one, its closest near-copy among the originals. Both are arrays of sketches."""
    if not len(queries_ns) or not len(originals_ns):
        return []
    vectors_ns = _distinctive_parts(np.concatenate([queries_ns, originals_ns]))
    closest_nk, similarities_nk = _find_closest(vectors_ns[: len(queries_ns)], vectors_ns[len(queries_ns) :])
    best, crowd = similarities_nk[:, 0].clip(max=1), similarities_nk[:, -1]
    stands_out = (1 - best) * STANDS_OUT <= 1 - crowd
    found = np.flatnonzero((best >= SURE_SIMILARITY) | ((best >= MIN_SIMILARITY) & stands_out)).tolist()
    return [NearCopy(query, int(closest_nk[query, 0]), float(best[query])) for query in found]


def _find_closest(queries_ns: np.ndarray, originals_ns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """About the CROWD closest originals of each query, and their cosines, the closest first.

    Sorting by the signs of random projections puts similar vectors side by side, so only neighbours are compared.
    """
    closest_nk = np.full((len(queries_ns), CROWD), -1)
    similarities_nk = np.zeros(closest_nk.shape, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(ORDERINGS):
        directions_sb = rng.standard_normal((SKETCH_LENGTH, 32), np.float32)
        keys = _sign_bits(originals_ns, directions_sb)
        order = np.argsort(keys)
        places = np.searchsorted(keys[order], _sign_bits(queries_ns, directions_sb))
        for offset in range(-NEIGHBOURS, NEIGHBOURS):
            candidates = order[np.clip(places + offset, 0, len(order) - 1)]
            similarities = np.einsum("ns,ns->n", queries_ns, originals_ns[candidates])
            farthest = similarities_nk.argmin(axis=1)
            is_new = (closest_nk != candidates[:, None]).all(axis=1)
            rows = np.flatnonzero(is_new & (similarities > similarities_nk.min(axis=1)))
            closest_nk[rows, farthest[rows]] = candidates[rows]
            similarities_nk[rows, farthest[rows]] = similarities[rows]
    ranks_nk = np.argsort(-similarities_nk, axis=1)
    return np.take_along_axis(closest_nk, ranks_nk, 1), np.take_along_axis(similarities_nk, ranks_nk, 1)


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
