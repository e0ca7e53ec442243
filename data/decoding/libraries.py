"""Process-wide settings of the image libraries, which hold only while a command runs."""

import contextlib
import logging
from collections.abc import Iterator

import cv2
from PIL import Image

from diptych.data.decoding.formats import MAX_PIXELS

# What matters of their messages becomes the file's reason.
_TALKATIVE = ("tifffile", "imagecodecs", "pydicom", "pydicom.pixels.decoders.base")


@contextlib.contextmanager
def configured_for_decoding() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _TALKATIVE]
    were_disabled = [logger.disabled for logger in loggers]
    threads = cv2.getNumThreads()
    pixel_limit = Image.MAX_IMAGE_PIXELS
    cv2.setNumThreads(0)  # the loader's processes are the parallelism
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice this, and only it sees the size of a GIF's frame
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        cv2.setNumThreads(threads)
        Image.MAX_IMAGE_PIXELS = pixel_limit
        for logger, disabled in zip(loggers, were_disabled):
            logger.disabled = disabled
