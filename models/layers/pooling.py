"""Average pooling to a given size, on every device."""

from typing import Any

from torch import Tensor, nn


def adaptive_average(x_bchw: Tensor, size: Any) -> Tensor:
    """Apple's GPU refuses sizes that do not divide the input's (pytorch/pytorch#96056), so there the CPU pools."""
    if x_bchw.is_mps:
        return nn.functional.adaptive_avg_pool2d(x_bchw.cpu(), size).to(x_bchw.device)
    return nn.functional.adaptive_avg_pool2d(x_bchw, size)


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """For the networks that pool to a grid, such as VGG and AlexNet."""

    def forward(self, x_bchw: Tensor) -> Tensor:
        return adaptive_average(x_bchw, self.output_size)
