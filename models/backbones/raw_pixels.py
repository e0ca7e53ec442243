"""The baseline that every encoder must beat."""

from torch import Tensor, nn

from diptych.models.layers.pooling import adaptive_average


class RawPixels(nn.Module):
    """An encoder that has learned nothing: the normalised image itself, averaged down to at most `side` pixels."""

    def __init__(self, side: int = 32) -> None:
        super().__init__()
        self.side = side

    def forward(self, images_bchw: Tensor) -> Tensor:
        height, width = (min(self.side, extent) for extent in images_bchw.shape[2:])
        return adaptive_average(images_bchw, (height, width)).flatten(1)
