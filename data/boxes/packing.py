"""Boxes on their way into a packed copy."""

import logging
from collections.abc import Sequence

from diptych.configs.errors import UserError
from diptych.data.boxes.stored import all_boxes, attach_boxes, boxes_of, category_ids, image_id, notes_on_boxes
from diptych.data.sources.index import Index
from diptych.data.sources.source import Source

log = logging.getLogger("diptych")


def size_for_boxes(source: Source, asked: int | None, tile: int | None) -> int | None:
    """The copy's short side, if the images have boxes. A detector learns how many pixels its objects span, and would
    see the originals of shrunk images in tiles."""
    if not (known := all_boxes(source)):
        return None
    if tile:
        raise UserError(
            "--tile would cut through the boxes. Leave it out, since detect cuts its own tiles, or pack the images "
            "alone with --exclude '*.json' '*.xml' '*.txt'"
        )
    if not asked:
        log.info("The images keep their size, since they have boxes. --pack_size shrinks both.")
    return asked or max(min(boxes.shape) for boxes in known)


def copy_boxes(source: Source, originals: Sequence[int], packed: Index) -> None:
    """`originals` has the index in `source` of each of the packed images."""
    if not (notes := notes_on_boxes(source)):
        return
    shapes = zip(packed.arrays["heights"].tolist(), packed.arrays["widths"].tolist())
    known = {row: (boxes_of(source, index), shape) for row, (index, shape) in enumerate(zip(originals, shapes))}
    ids = {packed.name(row): id_ for row, index in enumerate(originals) if (id_ := image_id(source, index)) is not None}
    formats = sorted({format for own in notes for format in own["formats"]})
    by_row = {row: boxes.at_shape(shape) for row, (boxes, shape) in known.items() if boxes}
    attach_boxes(packed, by_row, {"formats": formats, "category_ids": category_ids(source), "image_ids": ids})
