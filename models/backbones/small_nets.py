"""Small backbones for small images and CPUs."""

from typing import Any

import torch.nn.functional as F
from timm.layers import DropPath
from timm.models.resnet import BasicBlock, downsample_conv
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class MiniResNet(nn.Module):
    """Three stages of one block each behind a 3x3 stem. Cheap, and SparK can mask it."""

    def __init__(self, width: int, channels: int, stem: str, drop_path: float) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 3, 1 if stem == "small" else 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.act1 = nn.ReLU(inplace=True)

        def stage(before: int, after: int) -> nn.Sequential:
            stride = after // before
            shortcut = downsample_conv(before, after, 1, stride) if stride > 1 else None
            drop: Any = DropPath(drop_path) if drop_path else None
            return nn.Sequential(BasicBlock(before, after, stride, shortcut, drop_path=drop))

        self.layer1, self.layer2, self.layer3 = (
            stage(width, width),
            stage(width, 2 * width),
            stage(2 * width, 4 * width),
        )
        self.grad_checkpointing = False

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """The layers, as timm's layer decay asks for them."""
        return {"stem": r"^conv1|^bn1", "blocks": r"^layer(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def forward(self, images_bchw: Tensor) -> Tensor:
        x = self.act1(self.bn1(self.conv1(images_bchw)))
        for layer in (self.layer1, self.layer2, self.layer3):
            x = checkpoint(layer, x, use_reentrant=False) if self.grad_checkpointing else layer(x)
        return x.mean((2, 3))


class QuickNet(nn.Module):
    """Three 3x3 convolutions, each max-pooled, and a wide 1x1: the most accuracy a minute of the networks tried.

    Pooling comes before the norm, which then has a quarter of the work.
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        widths = (channels, width, 2 * width, 4 * width, 16 * width)
        for n in (1, 2, 3, 4):
            self.add_module(
                f"conv{n}", nn.Conv2d(widths[n - 1], widths[n], 3 if n < 4 else 1, 1, int(n < 4), bias=False)
            )
            self.add_module(f"bn{n}", nn.BatchNorm2d(widths[n]))

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        return {"blocks": r"^(?:conv|bn)(\d)"}

    def feature_maps(self, x_bchw: Tensor) -> list[Tensor]:
        """The output of each of the four layers."""
        maps = []
        for n in (1, 2, 3, 4):
            x_bchw = getattr(self, f"conv{n}")(x_bchw)
            x_bchw = getattr(self, f"bn{n}")(F.max_pool2d(x_bchw, 2, ceil_mode=True) if n < 4 else x_bchw).relu_()
            maps.append(x_bchw)
        return maps

    def forward(self, images_bchw: Tensor) -> Tensor:
        return self.feature_maps(images_bchw)[-1].mean((2, 3))
