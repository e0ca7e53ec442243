"""HEIC, through pillow-heif. Its plugin for Pillow is not registered, since that would change the whole process."""

import io

import numpy as np

from diptych.data.decoding.alpha import as_transparency
from diptych.data.decoding.formats import MissingLibrary, check_size
from diptych.data.decoding.readings import interpreted
from diptych.data.decoding.stacks import FIRST_FRAME


def decode_heic(data: bytes) -> np.ndarray:
    """The primary image, which libheif turns upright. Photographs of 10 or 12 bits come in 8, like the rest."""
    try:
        import pillow_heif
    except ImportError:
        raise MissingLibrary("HEIC", "pillow-heif") from None

    images = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=True)
    width, height = images.size
    check_size(height, width, file_size=len(data))
    image_hwc = np.atleast_3d(np.array(images))
    if images.has_alpha:
        image_hwc = as_transparency(image_hwc, -1, 255, premultiplied=images.premultiplied_alpha)
    return interpreted(image_hwc, FIRST_FRAME) if len(images) > 1 else image_hwc
