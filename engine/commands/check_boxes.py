"""The part of the check command that is about boxes: their classes, their faults, and a sheet that shows them."""

import io
import logging
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.boxes.opening import open_with_boxes, problems_of
from diptych.data.boxes.pictures import draw_boxes
from diptych.data.boxes.stored import all_boxes, has_boxes, notes_on_boxes
from diptych.data.images import open_images
from diptych.data.masks.pictures import distinct_colour
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source, Splits
from diptych.engine.report.pictures import preview

log = logging.getLogger("diptych")

SHOWN_IMAGES, COLUMNS, SIDE = 12, 4, 400


def open_with_any_boxes(data: DataSettings) -> Splits:
    """Boxes that `detect` would refuse give only the reason."""
    try:
        return open_with_boxes(data)
    except UserError as error:
        splits = open_images(data)
        log.warning(f"detect would refuse these boxes. {error}")
        return splits


def check_boxes(source: Source, pixels: PixelFormat, seed: int) -> tuple[dict[str, Any], bytes | None]:
    """The entry for report.json, and the sheet as a PNG. The entry is empty if the images have no files of boxes."""
    if not notes_on_boxes(source):
        return {}, None
    problems = [{"file": own.file, "image": own.image, "problem": own.text} for own in problems_of(source)]
    source = source.subset(np.flatnonzero(has_boxes(source)))
    known = all_boxes(source)
    counts = Counter(name for boxes in known for name in boxes.names)
    images = Counter(name for boxes in known for name in set(boxes.names))
    examples = {name: index for index, boxes in enumerate(known) for name in boxes.names}
    rarest_first = [examples[name] for name in sorted(examples, key=images.__getitem__)]
    others = np.random.default_rng(seed).permutation(len(source))[:SHOWN_IMAGES].tolist()
    shown = sorted(list(dict.fromkeys(rarest_first[: SHOWN_IMAGES // 2] + others))[:SHOWN_IMAGES])
    entry = {
        "images": len(source),
        "images_without_objects": sum(not boxes.names for boxes in known),
        "classes": {name: {"boxes": counts[name], "images": images[name]} for name in sorted(counts)},
        "problems": problems,
        "shown": [source.name(index) for index in shown],
    }
    if not shown:
        return entry, None

    colours = {name: distinct_colour(number) for number, name in enumerate(sorted(counts))}
    sheet = Image.new("RGB", (min(len(shown), COLUMNS) * (SIDE + 2), -(-len(shown) // COLUMNS) * (SIDE + 2)), "white")
    for place, index in enumerate(shown):
        if (image_hw3 := preview(source, index, pixels, SIDE)) is not None:
            boxes = known[index]
            outlines = [(corners, colours[name], name) for corners, name in zip(boxes.corners_n4, boxes.names)]
            picture = draw_boxes(image_hw3, boxes.shape, outlines, SIDE)
            sheet.paste(picture, (place % COLUMNS * (SIDE + 2), place // COLUMNS * (SIDE + 2)))
    sheet.save(content := io.BytesIO(), "PNG")
    return entry, content.getvalue()
