"""Several networks as one encoder. Each sees the image at its own size and normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.sections import InputSettings
from diptych.models.backbones.features import JoinedLayers
from diptych.models.backbones.sharing import one_forward_pass


class Adapter(nn.Module):
    """From images that were prepared by one set of input settings to those of another.

    Resizing is two matrix products, which ONNX reproduces exactly, as it does not an antialiased resize.
    """

    rows: Tensor
    columns: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, given: InputSettings, wanted: InputSettings) -> None:
        super().__init__()
        self.size = wanted.input_size
        self.resizes = given.input_size != wanted.input_size
        self.register_buffer("rows", _resize_matrix(given.input_size[0], wanted.input_size[0]).T.contiguous())
        self.register_buffer("columns", _resize_matrix(given.input_size[1], wanted.input_size[1]))
        given_mean, given_std, wanted_mean, wanted_std = (
            torch.tensor(values).view(-1, 1, 1) for values in (given.mean, given.std, wanted.mean, wanted.std)
        )
        self.register_buffer("gain", given_std / wanted_std)
        self.register_buffer("shift", (given_mean - wanted_mean) / wanted_std)

    def forward(self, images_bchw: Tensor) -> Tensor:
        images_bchw = images_bchw * self.gain + self.shift
        return self.rows @ images_bchw @ self.columns if self.resizes else images_bchw


class LayersAndLast(nn.Module):
    """The joined layers, then the last layer's vector repeated to half their width.

    Training improves the last layer most, and among the joined layers it would have a tenth of the say.
    """

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.layers = JoinedLayers(encoder)
        self.last_width = encoder.feature_width
        self.repeats = max(1, round(self.layers.feature_width / 2 / self.last_width))

    def forward(self, images_bchw: Tensor) -> Tensor:
        last_bd, layers_bd = self.layers.forward_both(images_bchw)
        return torch.cat([layers_bd, last_bd.repeat(1, self.repeats)], dim=1)


class Standardize(nn.Module):
    """Puts a network's features on the scale of the others'.

    A linear classifier standardises every feature anyway, so a part's say in it is its share of the features, and not
    their scale. A narrow part that deserves more is therefore repeated.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean_d: Tensor, scale_d: Tensor, repeats: int) -> None:
        super().__init__()
        self.register_buffer("mean", mean_d)
        self.register_buffer("scale", scale_d)
        self.repeats = repeats

    def forward(self, features_bd: Tensor) -> Tensor:
        return ((features_bd - self.mean) / self.scale).repeat(1, self.repeats)


class JoinedEncoder(nn.Module):
    """Each part maps the same normalised images to features, and those are put side by side."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, images_bchw: Tensor) -> Tensor:
        with one_forward_pass():
            return torch.cat([part(images_bchw) for part in self.parts], dim=1)


def _resize_matrix(before: int, after: int) -> Tensor:
    """(before, after): what bilinear resizing with antialiasing makes of each single pixel of a line."""
    identity = torch.eye(before)[None, None]
    return F.interpolate(identity, (before, after), mode="bilinear", antialias=True)[0, 0]
