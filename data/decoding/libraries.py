"""What the image libraries need changed in the whole process, and how threads can use them despite that."""

import contextlib
import functools
import logging
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2
from PIL import Image

from diptych.data.decoding.formats import MAX_PIXELS

T = TypeVar("T")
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


@functools.cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """libjpeg and libpng print their complaints to descriptor 2, without a file name, and have no switch for it."""
    console = os.dup(2)
    try:
        os.dup2(_nowhere(), 2)
        yield
    finally:
        os.dup2(console, 2)
        os.close(console)


@contextlib.contextmanager
def decoding_in_threads(load: Callable[[int], T], indices: Iterable[int], threads: int) -> Iterator[Iterator[T]]:
    """`map(load, indices)`, with the threads a few images ahead.

    Decoders silence stderr and warnings, and put back what they found. Threads would find each other's silence and make
    it last, so both are silenced here for the whole time.
    """
    if threads == 1:
        yield map(load, indices)
        return

    def results() -> Iterator[T]:
        ahead: deque[Future[T]] = deque()
        for index in indices:
            ahead.append(pool.submit(load, index))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)

    with silenced_stderr(), warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        yield results()
