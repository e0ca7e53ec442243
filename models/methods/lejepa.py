"""LeJEPA: the views of an image agree, and the batch's embeddings look like a standard Gaussian from every side."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.models.losses import cosines, lejepa_loss
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import MULTI_CROP, JointEmbedding, JointSettings, in_order


@dataclass(frozen=True)
class LeJEPASettings(JointSettings):
    sigreg: float
    sigreg_directions: int
    large_views: int


class LeJEPA(JointEmbedding):
    """Where there are no large views, the mean of all views is the target."""

    settings_class = LeJEPASettings
    view_defaults = MULTI_CROP
    resnet18_recipe = "lejepa_resnet18"

    def __init__(self, encoder: nn.Module, settings: LeJEPASettings) -> None:
        super().__init__(encoder, settings)
        self.settings = settings
        self.directions_dm = torch.empty(0)  # this step's, alike on all ranks

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        draws_dm = rng.standard_normal((self.projector.out_width, self.settings.sigreg_directions))
        directions_dm = F.normalize(torch.from_numpy(draws_dm), dim=0).to(views[0].dtype)
        self.directions_dm = dist.send_to(directions_dm, views[0].device)
        return super().prepare(views, labels, rng)

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        views = list(in_order("z", encodings, inputs).values())
        large_views = self.settings.large_views or len(views)
        loss, terms = lejepa_loss(views, large_views, self.directions_dm, self.settings.sigreg)
        return loss, {**terms, **cosines(views[0], views[1])}
