"""Projectors and predictors."""

from torch import nn

from diptych.models.layers.convolutions import Linear

NORMS = {"bn": nn.BatchNorm1d, "ln": nn.LayerNorm}


class MLP(nn.Sequential):
    """0 layers is the identity and 1 a linear map; more add hidden layers. The output layer is always plain."""

    def __init__(
        self, width: int, hidden: int, out: int, layers: int = 2, norm: str = "none", standardize: bool = False
    ) -> None:
        super().__init__()
        for _ in range(layers - 1):
            self.append((Linear if standardize else nn.Linear)(width, hidden, bias=norm != "bn"))
            if norm != "none":
                self.append(NORMS[norm](hidden))
            self.append(nn.ReLU(inplace=True))
            width = hidden
        if layers:
            self.append(nn.Linear(width, out))
        self.out_width = out if layers else width
