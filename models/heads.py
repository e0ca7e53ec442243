"""Projectors and predictors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.models.layers.convolutions import Linear

NORMS = {"bn": nn.BatchNorm1d, "ln": nn.LayerNorm}


class MLP(nn.Sequential):
    """0 layers is the identity and 1 a linear map; more add hidden layers. The output layer is always plain."""

    def __init__(
        self,
        width: int,
        hidden: int,
        out: int,
        layers: int = 2,
        norm: str = "none",
        standardize: bool = False,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        for _ in range(layers - 1):
            self.append((Linear if standardize else nn.Linear)(width, hidden, bias=norm != "bn"))
            if norm != "none":
                self.append(NORMS[norm](hidden))
            self.append(nn.ReLU(inplace=True) if activation is nn.ReLU else activation())
            width = hidden
        if layers:
            self.append(nn.Linear(width, out))
        self.out_width = out if layers else width


class PrototypeHead(nn.Module):
    """DINO's head: the cosines between an MLP's output and learned prototypes."""

    def __init__(self, mlp: MLP, count: int) -> None:
        super().__init__()
        self.mlp = mlp
        self.prototypes = nn.Parameter(F.normalize(torch.randn(count, mlp.out_width), dim=1))

    def forward(self, features_bd: Tensor, prototypes_learn: Tensor | None = None) -> Tensor:
        prototypes_kd = F.normalize(self.prototypes, dim=1)
        if prototypes_learn is not None:  # a tensor, so that the host need not wait for the device
            prototypes_kd = torch.where(prototypes_learn, prototypes_kd, prototypes_kd.detach())
        embeddings_bd = F.normalize(self.mlp(features_bd).to(prototypes_kd.dtype), dim=1)
        with torch.autocast(features_bd.device.type, enabled=False):  # the temperature would magnify its rounding
            return embeddings_bd @ prototypes_kd.T
