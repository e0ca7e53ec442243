"""What `data/views/resizing.py` does to an image, as a module that ONNX can hold for images of any size.

Each way of resizing is a matrix for the rows and one for the columns, which the graph works out from the image's size.
ONNX's own Resize does not match ours closely enough.
"""

import torch
from torch import Tensor, nn

from diptych.data.views.params import LUMA
from diptych.data.views.resizing import BLURRING_RATIO, HALVING_RATIO
from diptych.engine.export.base import Exportable

MOST_HALVINGS = 12


class Preprocessing(nn.Module):
    """From (H, W, C) to a normalised batch of one. Grey, colour and transparency are read as a file's are.

    The image is uint8. For a model with a range it is float32, with the file's own values and NaN for no data.
    """

    low: Tensor
    high: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, model: Exportable) -> None:
        super().__init__()
        self.size = model.size
        self.channels = model.channels
        self.resize = model.resize
        self.crop_share = model.crop_share
        self.is_deep = model.pixel_range is not None
        for name, values in zip(("low", "high"), model.range_ends if self.is_deep else ([0.0], [255.0])):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.register_buffer("mean", torch.tensor(model.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(model.std).view(-1, 1, 1))

    def forward(self, image_hwc: Tensor) -> Tensor:
        if self.is_deep:
            image_hwc = torch.where(image_hwc.isnan(), self.low, image_hwc)
            image_hwc = 255 * ((image_hwc - self.low) / (self.high - self.low)).clamp(0, 1)
        image_chw = self._bands(image_hwc.permute(2, 0, 1)) if self.channels in (1, 3) else image_hwc.permute(2, 0, 1)
        rows, columns = (torch.arange(side, dtype=torch.float64) for side in image_hwc.shape[:2])
        rows_oh, columns_ow = (self._cropping if self.resize == "crop" else self._fitting)(rows, columns)
        resized_chw = rows_oh.float() @ image_chw.float() @ columns_ow.float().T
        if self.resize == "crop":  # which works on bytes
            resized_chw = self._rounded(resized_chw)
        return ((resized_chw / 255 - self.mean) / self.std)[None]

    def _bands(self, image_chw: Tensor) -> Tensor:
        last = torch.arange(image_chw.shape[0]).max()
        colour_3hw = image_chw.index_select(0, torch.arange(3) * (last >= 2)).float()
        alpha_1hw = torch.where((last == 1) | (last == 3), image_chw.index_select(0, last[None]).float() / 255, 1.0)
        colour_3hw = self._rounded(colour_3hw * alpha_1hw + 255 * (1 - alpha_1hw))
        if self.channels == 3:
            return colour_3hw
        return self._rounded((colour_3hw * torch.tensor(LUMA).view(3, 1, 1)).sum(0, keepdim=True))

    def _rounded(self, values: Tensor) -> Tensor:
        return values if self.is_deep else values.round()

    def _fitting(self, *pixels: Tensor) -> list[Tensor]:
        """`squash` and `pad`. `pixels` number the image's rows, and its columns."""
        sides = [numbers[-1] + 1 for numbers in pixels]
        scale = torch.minimum(self.size[0] / sides[0], self.size[1] / sides[1])
        matrices = []
        for numbers, side, wanted in zip(pixels, sides, self.size):
            filled = (side * scale).round().clamp(min=1) if self.resize == "pad" else torch.full_like(side, wanted)
            places_o1 = torch.arange(wanted, dtype=torch.float64)[:, None] - ((wanted - filled) / 2).floor()
            distances_oi = (numbers + 0.5 - (places_o1 + 0.5) * side / filled).abs()
            weights_oi = (1 - distances_oi / (side / filled).clamp(min=1)).clamp(min=0)
            weights_oi = weights_oi / weights_oi.sum(1, keepdim=True).clamp(min=1e-12)
            matrices.append(weights_oi * ((places_o1 >= 0) & (places_o1 < filled)))
        return matrices

    def _cropping(self, *pixels: Tensor) -> list[Tensor]:
        """The centre, then the halvings, the blur and the bilinear step of `resizing.resize`."""
        sides = [numbers[-1] + 1 for numbers in pixels]
        scale = self.crop_share * torch.minimum(sides[0] / self.size[0], sides[1] / self.size[1])
        cropped = [(wanted * scale).round().clamp(min=1) for wanted in self.size]
        factors_k = torch.tensor([2.0**count for count in range(MOST_HALVINGS)], dtype=torch.float64)
        ratios_k = torch.minimum(*((kept / factors_k).floor() / wanted for kept, wanted in zip(cropped, self.size)))
        factor = 1 + (factors_k * (ratios_k >= HALVING_RATIO)).sum()
        halved = [(kept / factor).floor() for kept in cropped]
        shrinkage = halved[0] * halved[1] / (self.size[0] * self.size[1])
        outer = ((shrinkage - 1) / 10).clamp(max=0.3) * (shrinkage > BLURRING_RATIO)
        matrices = []
        for numbers, side, kept, length, wanted in zip(pixels, sides, cropped, halved, self.size):
            cells_i = ((numbers - ((side - kept) / 2).floor()) / factor).floor()
            places_o1 = (torch.arange(wanted, dtype=torch.float64)[:, None] + 0.5) * length / wanted - 0.5
            weights_oi = torch.zeros((), dtype=torch.float64)
            for near_o1 in (places_o1.floor(), places_o1.floor() + 1):
                share_o1 = 1 - (places_o1 - near_o1).abs()
                for shift, tap in ((-1, outer), (0, 1 - 2 * outer), (1, outer)):
                    cells_o1 = _within(_within(near_o1, length) + shift, length)
                    weights_oi = weights_oi + share_o1 * tap * (cells_i == cells_o1)
            matrices.append(weights_oi / factor)
        return matrices


def _within(places: Tensor, length: Tensor) -> Tensor:
    return torch.minimum(places.clamp(min=0), length - 1)
