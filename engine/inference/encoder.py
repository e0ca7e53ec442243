"""A trained encoder for use in Python, with its preprocessing."""

import os
import threading
from typing import Any

import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings, InputSettings
from diptych.configs.settings import UserFlags
from diptych.data.decoding.decode import decode, read_file
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.data.images import open_images
from diptych.data.sources.arrays import to_pixels
from diptych.data.views.maker import EvalTransform, normalize
from diptych.engine.inference.building import PIXELS, build_frozen
from diptych.engine.resolve.inputs import pixel_format
from diptych.engine.store.weights import read_weights
from diptych.utils.console import attached_console
from diptych.utils.modes import keeping_random_state

# Decoding changes settings of the whole process and puts them back, which two threads must not do at once.
_DECODING = threading.Lock()


class Encoder(nn.Module):
    """Maps a batch of preprocessed images, (B, C, H, W), to their features, (B, width).

    `network` is the module that does so, and `inputs` has its size, channels and normalisation.
    """

    def __init__(self, network: nn.Module, inputs: InputSettings) -> None:
        super().__init__()
        self.network = network
        self.inputs = inputs

    def forward(self, images_bchw: Tensor) -> Tensor:
        return self.network(images_bchw)

    def preprocess(self, image: Any) -> Tensor:
        """What `embed` feeds the model for this image: (C, H, W), in float32, on the CPU.

        The image is a path, a PIL image, or an array of shape (H, W) or (H, W, C).
        """
        transform = EvalTransform.from_settings(self.inputs)
        is_path = isinstance(image, str | os.PathLike)
        try:
            with _DECODING, configured_for_decoding():
                raw_hwc = decode(read_file(os.fspath(image)), transform.min_side) if is_path else to_pixels(image)
                (images_bhwc,) = transform([pixel_format(self.inputs).convert(raw_hwc)])
        except Unreadable as error:
            raise UserError(f"{image if is_path else 'This image'} cannot be used: {error}.") from None
        return normalize(torch.from_numpy(images_bhwc), self.inputs.mean, self.inputs.std, torch.float32)[0]


def load_encoder(asked: UserFlags) -> Encoder:
    """Without `data_path` this is not collective, so one rank may call it alone."""
    with attached_console(), keeping_random_state(torch.device("cpu")), configured_for_decoding():
        weights = PIXELS if asked["init_weight"] == "pixels" else read_weights(asked["init_weight"])
        source = open_images(asked.section(DataSettings)).all if "data_path" in asked else None
        return Encoder(*build_frozen(asked, weights, source, torch.float32, each_image_alone=True)).eval()
