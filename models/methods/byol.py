"""BYOL: predict the momentum network's embedding of another view. It needs no negatives."""

import torch
from torch import Tensor

from diptych.models.losses import cosine_loss, cosines
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import PredictorMethod


class BYOL(PredictorMethod):
    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        pairs = self.pairs(encodings, inputs)
        loss = torch.stack([cosine_loss(prediction, key) for prediction, key in pairs]).mean()
        return loss, {**cosines(*pairs[0]), "chance_loss": 2.0}
