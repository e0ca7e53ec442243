"""For each sketch, the others that look most like it, in a time that grows about as their number does."""

import numpy as np

from diptych.data.progress import progress_bar
from diptych.data.sketches import FREQUENCIES

LOOK_ALIKES = 64  # kept for each image
MOST_COMPARED = 8192  # more images are divided into cells, and each is compared only with those in its nearest cells
CELL_SIZE, CELLS_SEARCHED = 512, 12
EDGES_WEIGHT = 0.7  # beside the shading
BLOCK = 512  # rows of one matrix product
# Vectors hold whole numbers, so that their products are exact whatever the threads and the order of summing.
VECTOR_LENGTH = 400
_NO_SIMILARITY = -(2**22)
LEAST_TURNED, TURNED_GAIN = 0.75, 0.1  # the cosine of two shadings once one is turned, and how much turning adds to it


def find_look_alikes(queries: np.ndarray, originals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each query, about the LOOK_ALIKES most similar originals and their similarities, the most similar first.

    Both are arrays of sketches; if they are the same array, no image is its own look-alike. Rows are filled up with -1.
    """
    asking, usable = np.flatnonzero(queries["side"]), np.flatnonzero(originals["side"])
    sampled = usable[:: 1 + len(usable) // MOST_COMPARED]
    sample = {part: originals[part][sampled].astype(np.float32) for part in ("shading", "edges")}
    originals_nd = _vectors(originals, sample)
    queries_nd = originals_nd if queries is originals else _vectors(queries, sample)
    return _find_closest(queries_nd, asking, originals_nd, usable, LOOK_ALIKES)


def find_turned_look_alikes(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images that look like an earlier one once they are mirrored or turned, that one, and the `turn`."""
    usable = np.flatnonzero(sketches["side"])
    vectors_nd = np.concatenate([_as_integers(_upright(block)) for block in _blocks(sketches["shading"], BLOCK)])
    closest_nk, similarities_nk = _find_closest(vectors_nd, usable, vectors_nd, usable, 7)
    is_earlier_nk = closest_nk < np.arange(len(sketches))[:, None]
    earliest = np.where(is_earlier_nk & (similarities_nk >= LEAST_TURNED * VECTOR_LENGTH**2), closest_nk, len(sketches))
    images = np.flatnonzero(earliest.min(axis=1) < len(sketches))
    others = earliest.min(axis=1)[images]
    cosines_n8 = np.zeros((len(images), 8), np.float32)
    for rows in _blocks(np.arange(len(images)), BLOCK):
        turned_n8d = _all_turns(sketches["shading"][images[rows]])
        cosines_n8[rows] = (turned_n8d * sketches["shading"][others[rows], None]).sum(axis=2)
    gains = cosines_n8.max(axis=1) - cosines_n8[:, 0] >= TURNED_GAIN
    return images[gains], others[gains], cosines_n8.argmax(axis=1)[gains]


def _all_turns(shadings_nd: np.ndarray) -> np.ndarray:
    """The shading of each `turn_square`. A flip changes the sign of every other cosine."""
    signs, ones = np.resize(np.array([1, -1], np.float32), FREQUENCIES), np.ones(FREQUENCIES, np.float32)
    signs_4hw = np.array([np.outer(rows, columns) for rows in (ones, signs) for columns in (ones, signs)])
    flipped_n4hw = shadings_nd.astype(np.float32).reshape(-1, 1, FREQUENCIES, FREQUENCIES) * signs_4hw
    return np.concatenate([flipped_n4hw, flipped_n4hw.swapaxes(2, 3)], axis=1).reshape(-1, 8, FREQUENCIES**2)


def _upright(shadings_nd: np.ndarray) -> np.ndarray:
    """Of its 8 turns, each picture takes the one that best fits an arbitrary pattern. So turned copies become equal."""
    turned_n8d = _all_turns(shadings_nd)
    pattern_d = (
        np.sin(np.arange(FREQUENCIES**2) ** 2) / (1 + np.hypot(*np.mgrid[:FREQUENCIES, :FREQUENCIES]).ravel()) ** 2
    )
    return turned_n8d[np.arange(len(turned_n8d)), np.einsum("ntd,d->nt", turned_n8d, pattern_d).argmax(axis=1)]


def _find_closest(
    queries_nd: np.ndarray, asking: np.ndarray, originals_nd: np.ndarray, usable: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Only the rows `asking` of the queries and `usable` of the originals take part."""
    closest_nk = np.full((len(queries_nd), count), -1, np.int32)
    similarities_nk = np.full(closest_nk.shape, _NO_SIMILARITY, np.float32)
    cells = _divide(queries_nd, asking, originals_nd, usable)
    with progress_bar("Finding look-alikes", len(asking)) as progress:
        share = len(asking) / max(1, sum(len(rows) for rows, _ in cells))  # of a query's work, in one cell
        for cell_rows, columns in cells:
            columns_dm = originals_nd[columns].astype(np.float32).T
            for rows in _blocks(cell_rows, BLOCK):
                products_nm = queries_nd[rows].astype(np.float32) @ columns_dm
                if queries_nd is originals_nd:
                    products_nm[rows[:, None] == columns] = _NO_SIMILARITY - 1
                products_nm = np.hstack([similarities_nk[rows], products_nm])  # the best so far compete with them
                best_nk = _largest(products_nm, count)
                kept_nk = np.take_along_axis(closest_nk[rows], best_nk.clip(max=count - 1), 1)
                closest_nk[rows] = np.where(best_nk < count, kept_nk, columns[(best_nk - count).clip(min=0)])
                similarities_nk[rows] = np.take_along_axis(products_nm, best_nk, 1)
                progress.update(int(len(rows) * share))
    for rows in _blocks(asking, MOST_COMPARED):
        order_nk = np.lexsort([closest_nk[rows], -similarities_nk[rows]])
        closest_nk[rows] = np.take_along_axis(closest_nk[rows], order_nk, 1)
        similarities_nk[rows] = np.take_along_axis(similarities_nk[rows], order_nk, 1)
    return closest_nk, similarities_nk


def _vectors(sketches: np.ndarray, sample: dict[str, np.ndarray]) -> np.ndarray:
    """Without what the sample shares, such as a round field of view or a centred object."""
    scales = {}
    for part, values_nd in sample.items():
        count = len(values_nd) + 1  # so that something is left of a single image
        mean_d = values_nd.sum(axis=0) / count
        scales[part] = mean_d, 1 / (np.sqrt(np.square(values_nd - mean_d).sum(axis=0) / count) + 1e-3)
    blocks = []
    for block in _blocks(sketches, MOST_COMPARED):
        shading_nd, edges_nd = (_unit((block[part] - mean_d) * scale_d) for part, (mean_d, scale_d) in scales.items())
        blocks.append(_as_integers(np.hstack([shading_nd, EDGES_WEIGHT * edges_nd])))
    return np.concatenate(blocks)


def _as_integers(vectors_nd: np.ndarray) -> np.ndarray:
    return np.rint(_unit(vectors_nd) * VECTOR_LENGTH).astype(np.int16)


def _divide(
    queries_nd: np.ndarray, asking: np.ndarray, originals_nd: np.ndarray, usable: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Which queries to compare with which originals."""
    if len(usable) <= MOST_COMPARED or len(asking) <= BLOCK:
        return [(asking, columns) for columns in _blocks(usable, MOST_COMPARED)]
    centres_dc = originals_nd[usable[::CELL_SIZE]].astype(np.float32).T

    def members(vectors_nd: np.ndarray, rows: np.ndarray, count: int) -> list[np.ndarray]:
        products = (vectors_nd[block].astype(np.float32) @ centres_dc for block in _blocks(rows, BLOCK))
        cells = np.concatenate([_largest(products_nc, count).flatten() for products_nc in products])
        sizes = np.bincount(cells, minlength=centres_dc.shape[1])
        return np.split(rows[np.argsort(cells, kind="stable") // count], np.cumsum(sizes)[:-1])

    cells = zip(members(queries_nd, asking, CELLS_SEARCHED), members(originals_nd, usable, 1))
    return [(rows, columns) for rows, cell in cells for columns in _blocks(cell, MOST_COMPARED)]


def _largest(values_nm: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's largest values, in no order."""
    count = min(count, values_nm.shape[1])
    return np.argpartition(values_nm, -count, axis=1)[:, -count:]


def _blocks(values: np.ndarray, size: int) -> list[np.ndarray]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _unit(vectors_nd: np.ndarray) -> np.ndarray:
    return vectors_nd / np.linalg.norm(vectors_nd, axis=1, keepdims=True).clip(min=1e-6)
