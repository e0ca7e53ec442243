"""Masks as pictures: a colour for each class, laid over the image."""

import numpy as np
from PIL import ImageColor

from diptych.data.masks.files import colour_of
from diptych.data.masks.legend import VOID, Legend

_TINT = 0.45


def distinct_colour(number: int) -> tuple[int, ...]:
    """Neighbouring numbers get far-apart hues."""
    return ImageColor.getrgb(f"hsl({(210 + 137.5 * number) % 360:.0f}, 90%, {(50, 65, 35)[number // 4 % 3]}%)")


def class_colours(legend: Legend) -> np.ndarray:
    """By class number, up to VOID, which is black. Coloured masks keep their own colours."""
    colours_c3 = np.zeros((VOID + 1, 3), np.uint8)
    for number, code in enumerate(legend.codes):
        colours_c3[number] = colour_of(code) if legend.is_coloured else distinct_colour(number)
    return colours_c3


def tint(image_hw3: np.ndarray, classes_hw: np.ndarray, colours_c3: np.ndarray) -> np.ndarray:
    return np.rint((1 - _TINT) * image_hw3 + _TINT * colours_c3[classes_hw]).astype(np.uint8)
