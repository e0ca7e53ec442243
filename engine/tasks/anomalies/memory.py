"""What good patches look like: a fixed number of prototypes. A patch scores its distance to the nearest one.

That is PatchCore's score (Roth and others, 2022). The prototypes are means of clusters instead of single patches, so
fewer are enough, and a defect in one of the good images is averaged away instead of being kept.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.models.backbones.features import feature_maps, map_widths

SAMPLED_PATCHES = 65_536
MOST_PROTOTYPES = 4096
PROTOTYPES_PER_PLACE = 16  # of a tile's grid of patches
CLUSTERING_ROUNDS = 2


class PatchFeatures(nn.Module):
    """From normalised images to (B, D, h, w) unit vectors. The last layer is left out, as it is about whole objects."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        if not map_widths(encoder):
            raise UserError(f"{encoder.description.name} has no feature maps to compare. Use a ResNet or a ViT.")
        self.encoder = encoder
        self.depths = 1 if encoder.description.family == "vit" else 2
        self.training = encoder.training

    def forward(self, images_bchw: Tensor) -> Tensor:
        _, maps = feature_maps(self.encoder, images_bchw)
        *finer, coarse_bchw = (maps[:-1] or maps)[-self.depths :]
        grid = coarse_bchw.shape[2:]
        maps = [*(F.interpolate(F.avg_pool2d(x, 2, ceil_mode=True), grid) for x in finer), coarse_bchw]
        return torch.cat([F.normalize(map_bchw, dim=1) for map_bchw in maps], dim=1) / len(maps) ** 0.5


class Memory(nn.Module):
    """From `PatchFeatures` to (B, 1, h, w) distances, as multiples of the threshold."""

    prototypes: Tensor
    threshold: Tensor
    offsets: Tensor

    def __init__(self, prototypes: Tensor, threshold: Tensor | float = 1.0) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)
        self.register_buffer("threshold", torch.as_tensor(threshold, dtype=prototypes.dtype))
        self.register_buffer("offsets", -prototypes.square().sum(1) / 2, persistent=False)

    def forward(self, features_bdhw: Tensor) -> Tensor:
        """The product only finds the nearest prototype. A small distance would be lost in its rounding."""
        closeness_bmhw = F.conv2d(features_bdhw, self.prototypes[..., None, None], self.offsets)
        nearest_bhwd = self.prototypes[closeness_bmhw.movedim(1, -1).argmax(-1)]
        return (features_bdhw.movedim(1, -1) - nearest_bhwd).norm(dim=-1)[:, None] / self.threshold


def count_prototypes(places: int) -> int:
    """For tiles with this many patches. It does not depend on the number of images."""
    return min(MOST_PROTOTYPES, PROTOTYPES_PER_PLACE * places)


def cluster(patches_nd: Tensor, count: int, seed: int) -> Tensor:
    """Each patch's cluster, by a few rounds of k-means."""
    from sklearn.cluster import KMeans  # here, because using a model should not wait for its import

    if len(patches_nd) <= count:
        return torch.arange(len(patches_nd))
    start_md = patches_nd[np.random.default_rng(seed).permutation(len(patches_nd))[:count]].numpy()
    with warnings.catch_warnings(action="ignore"):  # of identical patches
        found = KMeans(count, init=start_md, n_init=1, max_iter=CLUSTERING_ROUNDS).fit(patches_nd.numpy())
    return torch.from_numpy(found.labels_).long()


def cluster_means(patches_nd: Tensor, clusters_n: Tensor, count: int) -> Tensor:
    """(count, D). The places of clusters that have no patch are filled with the others."""
    sizes_m = torch.bincount(clusters_n, minlength=count)
    sums_md = patches_nd.new_zeros(count, patches_nd.shape[1]).index_add_(0, clusters_n, patches_nd)
    means_kd = sums_md[sizes_m > 0] / sizes_m[sizes_m > 0, None]
    return means_kd[torch.arange(count) % len(means_kd)]
