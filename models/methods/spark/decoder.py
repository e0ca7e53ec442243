"""SparK's decoder: from a pyramid of feature maps back to pixels."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class UpBlock(nn.Module):
    """Twice the resolution and half the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up_sample = nn.ConvTranspose2d(width, width, 4, 2, 1)
        self.conv = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU6(inplace=True),
            nn.Conv2d(width, width // 2, 3, padding=1, bias=False),
            nn.BatchNorm2d(width // 2),
        )

    def forward(self, x_bchw: Tensor) -> Tensor:
        return self.conv(self.up_sample(x_bchw))


class Decoder(nn.Module):
    """As many blocks as it takes to undo `stride`. The attributes' names are those in SparK's checkpoints."""

    def __init__(self, width: int, stride: int, channels: int, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        self.dec = nn.ModuleList(UpBlock(width >> i) for i in range(stride.bit_length() - 1))
        self.proj = nn.Conv2d(width // stride, channels, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):  # small, so that the first guess is near zero and the loss near 1
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Level i, counted from the deepest, joins the input of block i."""
        x = levels[0]
        for i, block in enumerate(self.dec):
            if 0 < i < len(levels):
                x = x + levels[i]
            x = checkpoint(block, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else block(x)
        return self.proj(x)
