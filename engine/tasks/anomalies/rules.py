"""How much of an image one input shows, and at what size."""

import contextlib
import logging

import numpy as np

from diptych.configs.sections import Size
from diptych.configs.settings import Values
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.source import Source
from diptych.engine.inference.predictor import none_readable
from diptych.models.backbones.description import Description

log = logging.getLogger("diptych")

LONGEST_SIDE = 512  # of the input
LONGEST_WHOLE_SIDE = 1024  # of the images that are shrunk to it. Larger ones are seen in tiles, at their own scale
LEAST_SIDE = 224  # smaller images are enlarged, up to the size that the backbone was trained at
MEASURED_IMAGES = 32


def typical_size(source: Source) -> Size:
    """Of the files themselves. `measure` reads a large JPEG at a reduced size."""
    shapes = []
    for index in np.random.default_rng(0).permutation(len(source)).tolist():
        with contextlib.suppress(Unreadable):
            shapes.append(source.read(index).shape[:2])
        if len(shapes) == MEASURED_IMAGES:
            break
    if not shapes:
        raise none_readable(source)
    height, width = np.median(shapes, axis=0)
    return int(height), int(width)


def choose_sizes(flags: Values, typical: Size, backbone: Description, trained_size: Size | None) -> tuple[Size, Size]:
    """The window, in the image's pixels, and the input's size. `typical` is the size of the good images."""
    window = typical
    if "tile" in flags or max(typical) > LONGEST_WHOLE_SIDE:
        side = flags.get("tile", LONGEST_SIDE)
        window = (min(typical[0], side), min(typical[1], side))
    least = min(LEAST_SIDE, max(trained_size or (LEAST_SIDE,)))
    scale, unit = min(max(max(window), least), LONGEST_SIDE) / max(window), backbone.stride
    height, width = (max(2, round(side * scale / unit)) * unit for side in window)
    size = flags.get("input_size", (height, width))
    log.info(
        f"The images are about {typical[0]}x{typical[1]}. An input of {size[0]}x{size[1]} shows "
        f"{window[0]}x{window[1]} of their pixels, and larger images are seen in tiles. For smaller defects, give a "
        "smaller --tile."
    )
    return window, size
