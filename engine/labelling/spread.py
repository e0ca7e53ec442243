"""Typical images from every part of the features: the middle of each cluster (Hacohen and others, 2022).

The images farthest from each other would spread wider, but they are the odd ones, and teach a few labels less.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor

from diptych.engine.evaluation.features import BLOCK, mean_and_scale, principal_axes

AXES = 32
AXES_IMAGES = 4096  # on which they are found
ITERATIONS = 20
MOST_RESTARTS, PAIRS_FOR_RESTARTS = 10, 5_000_000  # of an image and a centre; one start may miss a small cluster
TRIES = 30  # in a cluster, for an image that is no copy
SAME_FEATURES = 0.995  # a cosine


def main_directions(features_nd: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Unit vectors on the main axes of the standardised features."""
    sample_md = features_nd[np.sort(rng.permutation(len(features_nd))[:AXES_IMAGES])]
    mean_d, scale_d = mean_and_scale(lambda: [sample_md])

    def standardised(block_bd: np.ndarray) -> Tensor:
        return torch.from_numpy((block_bd - mean_d) / scale_d).float()

    axes_kd, strengths_k = principal_axes(standardised(sample_md), AXES)
    if not len(axes_kd):
        return torch.ones(len(features_nd), 1)
    axes_dk = axes_kd.T / strengths_k.sqrt()  # so that the first do not decide alone
    blocks = (features_nd[start : start + BLOCK] for start in range(0, len(features_nd), BLOCK))
    return torch.cat([F.normalize(standardised(block_bd) @ axes_dk, dim=1) for block_bd in blocks])


def choose(
    pool_nk: Tensor, labelled_mk: Tensor, count: int, rng: np.random.Generator, accept: Callable[[int], bool]
) -> list[int]:
    """Up to `count` rows of the pool, from the largest cluster on. `accept` may turn a row down, as a copy.

    There is one more cluster for each labelled image, and those that hold one are passed over.
    """
    centres_ck = _centres(torch.cat([pool_nk, labelled_mk]), count + len(labelled_mk), int(rng.integers(2**31)))
    similarity_n, cluster_n = _closest(pool_nk, centres_ck)
    covered_n, _ = _closest(pool_nk, labelled_mk)  # the cosine to the nearest image that has a label or will get one
    chosen: list[int] = []

    def take(row: int) -> bool:
        taken = bool(covered_n[row] < SAME_FEATURES) and accept(row)
        if taken:
            chosen.append(row)
            torch.maximum(covered_n, pool_nk @ pool_nk[row], out=covered_n)
        covered_n[row] = 1
        return taken

    sizes_c = torch.bincount(cluster_n, minlength=len(centres_ck))
    sizes_c[_closest(labelled_mk, centres_ck)[1]] = -1
    for cluster in sizes_c.argsort(descending=True, stable=True)[:count].tolist():
        members = torch.where(cluster_n == cluster)[0]
        any(take(row) for row in members[similarity_n[members].argsort(descending=True, stable=True)][:TRIES].tolist())
    while len(chosen) < count and covered_n.min() < SAME_FEATURES:  # for the clusters that had only copies
        take(int(covered_n.argmin()))
    return chosen


def _centres(points_nk: Tensor, count: int, seed: int) -> Tensor:
    restarts = int(np.clip(PAIRS_FOR_RESTARTS // (len(points_nk) * count), 1, MOST_RESTARTS))
    with warnings.catch_warnings(action="ignore"):  # copies leave some clusters empty
        clustering = KMeans(count, n_init=restarts, max_iter=ITERATIONS, random_state=seed).fit(points_nk.numpy())
    return F.normalize(torch.from_numpy(clustering.cluster_centers_), dim=1)


def _closest(pool_nk: Tensor, centres_ck: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest cosine, and the centre that has it. Without centres, the cosine is -1."""
    if not len(centres_ck):
        return torch.full((len(pool_nk),), -1.0), torch.zeros(len(pool_nk), dtype=torch.long)
    cosines, centres = zip(*((block_bk @ centres_ck.T).max(1) for block_bk in pool_nk.split(BLOCK)))
    return torch.cat(cosines), torch.cat(centres)
