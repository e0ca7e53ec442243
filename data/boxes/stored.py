"""The boxes of a source's images. They lie in its indexes, so they reach the workers and go into a packed copy."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diptych.data.sources.index import BOX, Index
from diptych.data.sources.source import Source

# A DIFFICULT object is learned from, and counts neither as a hit nor as a miss. A CROWD is a region of many objects,
# in which nothing is learned or counted.
PLAIN, DIFFICULT, CROWD = range(3)
STEPS = 100  # in a pixel. An index holds whole numbers, and no format's rounding is coarser than this


class Boxes(NamedTuple):
    """Those of one image."""

    corners_n4: np.ndarray  # x1, y1, x2, y2 in the upright image's pixels, from 0
    names: list[str]  # each one's class
    kinds_n: np.ndarray
    shape: tuple[int, int]  # the image's height and width

    def at_shape(self, shape: Sequence[int]) -> "Boxes":
        """For the image at another size."""
        scale = np.tile([shape[1] / self.shape[1], shape[0] / self.shape[0]], 2)
        return self._replace(corners_n4=self.corners_n4 * scale, shape=(shape[0], shape[1]))

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Positions in `classes`, and -1 for a box of any other class."""
        numbers = {name: number for number, name in enumerate(classes)}
        return np.array([numbers.get(name, -1) for name in self.names], np.int64)


def has_boxes(source: Source) -> np.ndarray:
    """For each image, whether its objects are known. It may have none."""
    indexes = [store.index for store in source.stores]
    heights = [index.arrays.get(f"{BOX}_heights", np.zeros(len(index), np.int32)) for index in indexes]
    return np.concatenate(heights)[source.rows] > 0


def boxes_of(source: Source, index: int) -> Boxes | None:
    """None if the image's objects are not known."""
    store, row = source.locate(index)
    arrays = store.index.arrays
    if f"{BOX}_heights" not in arrays or not arrays[f"{BOX}_heights"][row]:
        return None
    rows = store.index.attached_rows(BOX, row)
    values_n6 = arrays[f"{BOX}.values"].reshape(-1, 6)[rows.start : rows.stop]
    classes = store.index.meta[BOX]["classes"]
    shape = arrays[f"{BOX}_heights"].item(row), arrays[f"{BOX}_widths"].item(row)
    return Boxes(values_n6[:, :4] / STEPS, [classes[label] for label in values_n6[:, 4]], values_n6[:, 5], shape)


def all_boxes(source: Source) -> list[Boxes]:
    """Of the images whose objects are known."""
    return [boxes for index in range(len(source)) if (boxes := boxes_of(source, index)) is not None]


def notes_on_boxes(source: Source) -> list[dict[str, Any]]:
    """For each of its stores that has boxes: their `classes`, and what `reading.py` noted."""
    return [store.index.meta[BOX] for store in source.stores if BOX in store.index.meta]


def category_ids(source: Source) -> dict[str, Any]:
    """By class, where a COCO file gave it one."""
    return {name: id_ for notes in notes_on_boxes(source) for name, id_ in notes.get("category_ids", {}).items()}


def image_id(source: Source, index: int) -> int | str | None:
    """The one that a COCO file gave it."""
    store, row = source.locate(index)
    return store.index.meta.get(BOX, {}).get("image_ids", {}).get(store.index.name(row))


def attach_boxes(index: Index, by_row: Mapping[int, Boxes], notes: Mapping[str, Any]) -> None:
    classes = sorted({name for boxes in by_row.values() for name in boxes.names})
    columns = {key: np.zeros(len(index), np.int64) for key in ("counts", "heights", "widths", "checksums")}
    tables = [np.zeros((0, 6), np.int64)]
    for row, boxes in sorted(by_row.items()):
        steps_n4 = np.rint(boxes.corners_n4 * STEPS).astype(np.int64)
        tables.append(np.column_stack([steps_n4, boxes.labels(classes), boxes.kinds_n]).astype(np.int64))
        columns["counts"][row] = len(steps_n4)
        columns["heights"][row], columns["widths"][row] = boxes.shape
        columns["checksums"][row] = zlib.crc32(ascii([steps_n4.tolist(), boxes.names, boxes.kinds_n.tolist()]).encode())
    columns["starts"] = np.cumsum(columns["counts"]) - columns["counts"]
    index.arrays |= {f"{BOX}_{key}": values for key, values in columns.items()}
    index.arrays[f"{BOX}.values"] = np.concatenate(tables).ravel()
    index.meta[BOX] = {**notes, "classes": classes}
