"""What finetuning trains: a linear head on the encoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych.engine.tasks.shared.values.readout import Readout
from diptych.models.backbones.features import with_features
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.supervised import Supervised


@dataclass(frozen=True)
class ValueSettings:
    ema: float
    max_steps: int
    features: str


class ValueNetwork(Supervised):
    """The loader's label of an image is its row in `truth_nk`."""

    settings_class = ValueSettings

    truth_nk: Tensor

    def __init__(
        self, encoder: nn.Module, settings: ValueSettings, names: list[str], truth_nk: np.ndarray, readout: Readout
    ) -> None:
        extractor: Any = with_features(encoder, settings.features)
        head = nn.Linear(extractor.feature_width, len(names))
        nn.init.normal_(head.weight, std=0.01)
        nn.init.zeros_(head.bias)
        super().__init__(encoder, head, names, settings.ema, settings.max_steps)
        self.features = settings.features
        self.readout = readout
        self.register_buffer("truth_nk", torch.tensor(truth_nk), persistent=False)

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        return Inputs([views[0], self.truth_nk[labels]])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        features_bd = with_features(self.encoder, self.features)(tensors[0])
        with torch.autocast(features_bd.device.type, enabled=False):  # half precision would round a number coarsely
            return {"outputs": self.head(features_bd.to(self.head.weight.dtype))}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        return self.readout.loss(encodings["outputs"], inputs.tensors[1]), {}
