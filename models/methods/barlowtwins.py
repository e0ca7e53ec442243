"""Barlow Twins: two views' projections should correlate feature by feature, and different features should not."""

from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.models.losses import cosines
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import JointEmbedding, JointSettings, in_order


def barlow_twins_loss(views: list[Tensor], redundancy_weight: float) -> Tensor:
    """The mean over all pairs of views. Each view holds this rank's rows; the correlations are the whole batch's."""
    whole_batch = [dist.concat_all_gather_with_grad(view) for view in views]
    standardised = [F.batch_norm(view, running_mean=None, running_var=None, training=True) for view in whole_batch]
    terms = []
    for first, second in combinations(standardised, 2):
        correlations = first.T @ second / len(first)
        same_feature = correlations.diagonal()
        invariance = (1 - same_feature).square().sum()
        redundancy = correlations.square().sum() - same_feature.square().sum()
        terms.append(invariance + redundancy_weight * redundancy)
    return torch.stack(terms).mean()


@dataclass(frozen=True)
class BarlowTwinsSettings(JointSettings):
    barlow_lambda: float


class BarlowTwins(JointEmbedding):
    settings_class = BarlowTwinsSettings

    def __init__(self, encoder: nn.Module, settings: BarlowTwinsSettings) -> None:
        super().__init__(encoder, settings)
        self.redundancy_weight = settings.barlow_lambda

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        views = list(in_order("z", encodings, inputs).values())
        return barlow_twins_loss(views, self.redundancy_weight), {**cosines(views[0], views[1])}
