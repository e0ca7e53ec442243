"""The part of the check command that is about masks: their classes, and a sheet that shows them on their images."""

import contextlib
import io
import logging
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.legend import VOID, Legend
from diptych.data.masks.pictures import class_colours, tint
from diptych.data.masks.survey import MASK_FLAGS, count_pixels, survey_masks
from diptych.data.pixels import PixelFormat, to_preview
from diptych.data.sources.source import Source
from diptych.data.survey import for_each_image

log = logging.getLogger("diptych")

SHOWN_IMAGES, COLUMNS, SIDE, LINE = 12, 6, 224, 18


def check_masks(
    asked: UserFlags, source: Source, pixels: PixelFormat, workers: int
) -> tuple[dict[str, Any], bytes | None]:
    """The entry for report.json, and the sheet as a PNG. Masks that `segment` would refuse give only the reason."""
    source = source.subset(np.flatnonzero(source.has_mask()))
    try:
        legend, _ = survey_masks([source], *map(asked.get, MASK_FLAGS))
    except UserError as error:
        log.warning(f"segment would refuse these masks. {error}")
        return {"images": len(source), "problem": str(error)}, None

    pixels_c, images_c = np.zeros((2, VOID + 1), np.int64)
    examples: dict[int, int] = {}  # for each class, an image that has it
    for index, counts_c in enumerate(for_each_image(partial(_count, legend, source), source, workers, "Counting")):
        if not isinstance(counts_c, Unreadable):
            pixels_c += counts_c
            images_c += counts_c > 0
            examples |= dict.fromkeys(np.flatnonzero(counts_c).tolist(), index)
    colours_c3, shares_c = class_colours(legend), (pixels_c / max(1, pixels_c.sum())).tolist()
    classes = {
        name: {
            "value": legend.name_of(code),
            "share": round(shares_c[number], 6),
            "images": int(images_c[number]),
            "colour": "#" + colours_c3[number].tobytes().hex(),
        }
        for number, (name, code) in enumerate(zip(legend.names, legend.codes))
    }
    rarest_first = [examples[number] for number in sorted(examples, key=images_c.__getitem__)]
    others = np.random.default_rng(asked.or_default("seed")).permutation(len(source))[:SHOWN_IMAGES].tolist()
    shown = sorted(list(dict.fromkeys(rarest_first[: SHOWN_IMAGES // 2] + others))[:SHOWN_IMAGES])
    entry = {"images": len(source), "classes": classes, "void_share": round(shares_c[VOID], 6)}
    entry["shown"] = [source.name(index) for index in shown]
    return entry, _sheet(legend, source, pixels, shown, has_void=bool(pixels_c[VOID]))


def _count(legend: Legend, source: Source, index: int) -> np.ndarray:
    return count_pixels(legend.read(source, index, source.read(index).shape))


def _sheet(legend: Legend, source: Source, pixels: PixelFormat, shown: list[int], has_void: bool) -> bytes:
    """Each image above itself with its mask, and the classes' colours below them all."""
    colours_c3, cell = class_colours(legend), SIDE + 2
    keys = [*enumerate(legend.names), *[(VOID, "void")] * has_void]
    keys_top = 2 * cell * -(-len(shown) // COLUMNS)
    sheet = Image.new("RGB", (COLUMNS * cell, keys_top + LINE * -(-len(keys) // COLUMNS) + 4), "white")
    for place, index in enumerate(shown):
        with contextlib.suppress(Unreadable):
            image_hwc = pixels.convert(source.read(index))
            height, width = image_hwc.shape[:2]
            size = max(1, SIDE * width // max(height, width)), max(1, SIDE * height // max(height, width))
            picture = Image.fromarray(to_preview(image_hwc)).resize(size)
            mask = Image.fromarray(legend.read(source, index, image_hwc.shape)).resize(size, Image.Resampling.NEAREST)
            left, top = place % COLUMNS * cell, place // COLUMNS * 2 * cell
            sheet.paste(picture, (left, top))
            sheet.paste(
                Image.fromarray(tint(np.asarray(picture), np.asarray(mask), colours_c3)), (left, top + size[1] + 2)
            )
    draw = ImageDraw.Draw(sheet)
    for place, (number, name) in enumerate(keys):
        left, top = place % COLUMNS * cell + 2, keys_top + place // COLUMNS * LINE + 2
        draw.rectangle((left, top, left + 12, top + 12), tuple(colours_c3[number].tolist()), "grey")
        draw.text((left + LINE, top), name[:32].encode(errors="replace").decode(), "black")
    sheet.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
