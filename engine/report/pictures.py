"""A page's pictures, as small JPEGs in base64."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import PixelFormat, to_preview
from diptych.data.sources.source import Source

THUMBNAIL = 96  # pixels
LARGE_THUMBNAIL = 192


def preview(source: Source, index: int, pixel_format: PixelFormat, side: int) -> np.ndarray | None:
    try:
        return to_preview(pixel_format.convert(source.read(index, side)))
    except Unreadable:
        return None


def picture_rows(batches: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Each batch is (B, H, W, C), in 0-1."""
    return {name: [thumbnail(to_preview(image)) for image in batch.numpy()] for name, batch in batches.items()}


def thumbnail(image_hw3: np.ndarray) -> str:
    """A small square picture in base64. Tiny images keep their own pixels, and the browser enlarges them."""
    side = min(THUMBNAIL, *image_hw3.shape[:2])
    return as_base64(ImageOps.fit(Image.fromarray(image_hw3), (side, side)))


def whole_thumbnail(image_hw3: np.ndarray) -> str:
    """A larger one in the image's own proportions, for where a label is to be judged."""
    image = Image.fromarray(image_hw3)
    image.thumbnail((LARGE_THUMBNAIL, LARGE_THUMBNAIL))
    return as_base64(image)


def as_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
