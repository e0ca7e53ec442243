"""The one model: its preprocessing, an encoder, and perhaps a head."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from diptych.configs.errors import UserError
from diptych.configs.sections import InputSettings
from diptych.data.decoding.decode import decode, read_file
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.data.pixels import PixelFormat
from diptych.data.sources.arrays import to_pixels
from diptych.data.sources.source import Source
from diptych.engine.inference.heads import Head
from diptych.engine.inference.predictor import Predictor, Results, Step, keep_features
from diptych.engine.store.feature_cache import FeatureCache
from diptych.utils import hardware

# Decoding changes settings of the whole process and puts them back, which two threads must not do at once.
_DECODING = threading.Lock()


@dataclass(frozen=True, repr=False)
class Model:
    """Call it with a path, a PIL image or an array for the answer that `predict` gives, or with a list for a list."""

    encoder: nn.Module  # one network, or several joined
    predictor: Predictor  # prepares images as `inputs` says, and runs a network on them
    head: Head | None = None
    task: str | None = None

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, list | tuple):
            return self([image])[0]
        assert self.head is not None
        answers: list[Any] = []
        size = self.predictor.batch_size
        for start in range(0, len(image), size):
            batch = [self.read(one) for one in image[start : start + size]]
            with hardware.without_tf32:
                answers += map(self.head.answer, self.head.infer_each(self.encoder, self.predictor, batch))
        return answers

    def __repr__(self) -> str:
        return f"Model(task={self.task!r}, classes={self.classes}, input_size={self.inputs.input_size})"

    @property
    def inputs(self) -> InputSettings:
        """The input's size, channels and normalisation."""
        return self.predictor.inputs

    @property
    def classes(self) -> list[str]:
        return self.head.classes if self.head is not None else []

    def read(self, image: Any) -> np.ndarray:
        return read_image(image, self.predictor.pixel_format, self.predictor.transform.min_side)

    def features(self, source: Source, step: Step = keep_features) -> Iterator[Results]:
        """Batch by batch, what `step` makes of the features. Those that any command has computed are reused."""
        with self.open_cache() as cache:
            yield from self.predictor.checked_run(self.encoder, source, step, cache)

    def open_cache(self) -> contextlib.closing[FeatureCache]:
        settings = (self.inputs.mean, self.inputs.std, self.predictor.precision, self.predictor.device.type)
        return contextlib.closing(FeatureCache(self.encoder, settings))

    def release(self) -> None:
        """Make room on the accelerator for what comes after the forward passes."""
        self.predictor.release(self.encoder)


def read_image(image: Any, pixel_format: PixelFormat, min_side: int | None) -> np.ndarray:
    """A path, a PIL image, or an array of shape (H, W) or (H, W, C), as a command would read it."""
    is_path = isinstance(image, str | os.PathLike)
    try:
        with _DECODING, configured_for_decoding():
            return pixel_format.convert(decode(read_file(os.fspath(image)), min_side) if is_path else to_pixels(image))
    except Unreadable as error:
        raise UserError(f"{image if is_path else 'This image'} cannot be used: {error}.") from None
