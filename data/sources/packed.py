"""The packed copy: decoded, shrunk images and their masks in one file that is read through a memory map."""

import os

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.index import BOX, MASK, Index, read_index
from diptych.data.sources.stores import ArrayStore

INDEX_FILE, PIXELS_FILE = "index.diptych", "pixels.diptych"
PACKED_COLUMNS = ("offsets", "heights", "widths", "dtypes")


def open_packed(folder: str) -> ArrayStore:
    index = read_index(os.path.join(folder, INDEX_FILE), f"the packed copy {folder}")
    path = os.path.join(folder, PIXELS_FILE)
    if not (_describes_pixels(index) and _describes_boxes(index)):
        raise UserError(f"Cannot read the packed copy {folder}: its index is malformed. Pack it again.")
    expected = int(_column(index, "sizes").sum())
    if not os.path.isfile(path) or os.path.getsize(path) != expected:
        raise UserError(
            f"The packed copy {folder} is incomplete: {PIXELS_FILE} should have {expected:,} bytes. "
            "Copy or pack it again."
        )
    return ArrayStore.mapped(index, os.fspath(path))


def _column(index: Index, key: str) -> np.ndarray:
    """Of the images, then of the masks."""
    return np.concatenate([part.arrays[key].astype(np.int64) for part in (index, index.attached(MASK)) if part])


def _describes_pixels(index: Index) -> bool:
    """Whether the images and masks follow each other, and each is a whole number of bands of its stated size."""
    if not len(index) or not all(key in index.arrays for key in PACKED_COLUMNS) or not _describes_masks(index):
        return False
    order = np.argsort(_column(index, "offsets"), kind="stable")
    offsets, heights, widths, dtypes, sizes = (_column(index, key)[order] for key in (*PACKED_COLUMNS, "sizes"))
    if min(heights.min(), widths.min(), sizes.min()) < 1 or not np.isin(dtypes, range(len(ArrayStore.DTYPES))).all():
        return False
    if max(heights.max(), widths.max()) >= 1 << 30 or sizes.max() >= 1 << 40:
        return False
    band_bytes = heights * widths * np.array([np.dtype(name).itemsize for name in ArrayStore.DTYPES])[dtypes]
    return not (sizes % band_bytes).any() and np.array_equal(offsets, np.cumsum(sizes) - sizes)


def _describes_masks(index: Index) -> bool:
    """Whether there are none, or the images' masks are all there, with the legend that says what their values mean."""
    if {key.partition(".")[0] for key in index.arrays if "." in key} - {MASK, BOX}:
        return False
    starts, counts = (index.arrays.get(f"{MASK}_{key}") for key in ("starts", "counts"))
    if (masks := index.attached(MASK)) is None or starts is None or counts is None:
        return masks is None and starts is None and counts is None
    return (
        isinstance(index.meta.get("legend"), dict)
        and {*PACKED_COLUMNS, "names", "ends", "sizes"} <= masks.arrays.keys()
        and all(len(masks.arrays[key]) == counts.sum() for key in (*PACKED_COLUMNS, "ends", "sizes"))
        and np.isin(counts, (0, 1)).all().item()
        and np.array_equal(starts, np.cumsum(counts) - counts)
    )


def _describes_boxes(index: Index) -> bool:
    """Whether there are none, or each image's are there, with names for their classes."""
    keys = {f"{BOX}{key}" for key in ("_starts", "_counts", "_heights", "_widths", "_checksums", ".values")}
    notes = index.meta.get(BOX)
    if not isinstance(notes, dict) or not keys <= index.arrays.keys():
        return notes is None and keys.isdisjoint(index.arrays)
    counts, values, classes = index.arrays[f"{BOX}_counts"], index.arrays[f"{BOX}.values"], notes.get("classes")
    return (
        isinstance(classes, list)
        and counts.min() >= 0
        and len(values) == 6 * counts.sum()
        and np.array_equal(index.arrays[f"{BOX}_starts"], np.cumsum(counts) - counts)
        and np.isin(values[4::6], range(len(classes))).all().item()
    )
