"""MoCo v3: a predicted query picks its key out of the global batch."""

import math

import torch
from torch import Tensor

from diptych import dist
from diptych.models.losses import batch_infonce, cosines
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import PredictorMethod


class MoCoV3(PredictorMethod):
    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        pairs = self.pairs(encodings, inputs)
        # Twice the mean, which for two views is the paper's sum over both directions.
        loss = 2 * torch.stack([batch_infonce(query, key, self.temperature) for query, key in pairs]).mean()
        chance = 4 * self.temperature * math.log(len(pairs[0][0]) * dist.get_world_size())
        return loss, {**cosines(*pairs[0]), "chance_loss": chance}
