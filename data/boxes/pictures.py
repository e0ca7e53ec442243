"""Boxes drawn on their image."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

Outline = tuple[Iterable[float], tuple[int, ...], str]  # corners in the image's own pixels, a colour and a caption


def draw_boxes(image_hw3: np.ndarray, shape: tuple[int, int], outlines: Iterable[Outline], side: int) -> Image.Image:
    """A picture whose longer side is `side`. `shape` is the image's own, since it may have been decoded smaller."""
    scale = side / max(shape)
    picture = Image.fromarray(image_hw3).resize([max(1, round(length * scale)) for length in shape[::-1]])
    draw = ImageDraw.Draw(picture)
    for corners, colour, caption in outlines:
        x1, y1, x2, y2 = (scale * value for value in corners)
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=2)
        text = caption[:24].encode(errors="replace").decode()
        draw.text((x1 + 1, max(0, y1 - 11)), text, "white", stroke_width=1, stroke_fill="black")
    return picture
