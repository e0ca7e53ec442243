"""SimCLR: each view picks the other views of its image out of the global batch."""

import math

from torch import Tensor

from diptych import dist
from diptych.models.losses import cosines, nt_xent
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import JointEmbedding, in_order


class SimCLR(JointEmbedding):
    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        views = list(in_order("z", encodings, inputs).values())
        chance = math.log(len(views) * len(views[0]) * dist.get_world_size() - 1)
        return nt_xent(views, self.temperature), {**cosines(views[0], views[1]), "chance_loss": chance}
