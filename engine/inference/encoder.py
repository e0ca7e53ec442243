"""A trained encoder for use in Python, with its preprocessing."""

from typing import Any

import torch
from torch import Tensor, nn

from diptych.configs.sections import InputSettings
from diptych.data.views.maker import EvalTransform, normalize
from diptych.engine.inference.model import read_image
from diptych.engine.resolve.inputs import pixel_format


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
        transform = EvalTransform.from_settings(self.inputs, quick_decoding=True)
        (images_bhwc,) = transform([read_image(image, pixel_format(self.inputs), transform.min_side)])
        return normalize(torch.from_numpy(images_bhwc), self.inputs.mean, self.inputs.std, torch.float32)[0]
