"""VICReg: views agree, while each dimension keeps its variance and stays apart from the others."""

from torch import Tensor

from diptych.models.losses import cosines, vicreg_loss
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import JointEmbedding, in_order


class VICReg(JointEmbedding):
    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        views = list(in_order("z", encodings, inputs).values())
        return vicreg_loss(views), {**cosines(views[0], views[1])}
