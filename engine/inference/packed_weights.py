"""Weights in the layout that oneDNN computes with, for a frozen network on a CPU.

Otherwise torch reorders every layer's weights at each call, which takes a quarter of one image's time, and leaves the
linear layers to MKL, which is half as fast on AMD's processors. The operators are those that torch.compile uses for a
frozen model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.models.backbones.vit import FixedGridViT
from diptych.models.layers.convolutions import Conv2d

_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")


def pack_weights(network: nn.Module) -> None:
    """The plain weights stay, for `state_dict` and for other devices."""
    if not torch.backends.mkldnn.is_available():
        return
    layer: Any
    for layer in network.modules():
        kind = type(layer)  # a subclass may compute something else
        if kind is nn.Linear:
            layer.forward = _PackedLayer(layer).linear
        elif kind in (nn.Conv2d, Conv2d) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            layer.forward = _PackedLayer(layer).convolve
        elif kind is FixedGridViT:
            layer.positions = _PackedLayer(layer).positions


class _PackedLayer:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.packed: Tensor | None = None  # made at the first call
        self.grid: tuple[int, int] | None = None  # for which a ViT's positions are in `packed`

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.layer, "packed": None, "grid": None}  # torch cannot copy such a tensor

    def linear(self, x: Tensor) -> Tensor:
        if not _suits(x):
            return F.linear(x, self.layer.weight, self.layer.bias)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.layer.weight)
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.packed, self.layer.bias, *_NO_ACTIVATION)

    def convolve(self, x_bchw: Tensor) -> Tensor:
        layer = self.layer
        if not _suits(x_bchw):
            return type(layer).forward(layer, x_bchw)
        geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(layer.weight, *geometry, x_bchw.shape)
        return torch.ops.mkldnn._convolution_pointwise(x_bchw, self.packed, layer.bias, *geometry, *_NO_ACTIVATION)

    def positions(self, rows: int, columns: int) -> Tensor:
        if not _suits(self.layer.pos_embed):
            return FixedGridViT.positions(self.layer, rows, columns)
        if self.packed is None or self.grid != (rows, columns):
            self.packed, self.grid = FixedGridViT.positions(self.layer, rows, columns), (rows, columns)
        return self.packed


def _suits(x: Tensor) -> bool:
    """Only the model's own calls do, so that whoever takes its encoder for other work gets the plain layers."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and torch.is_inference_mode_enabled()
