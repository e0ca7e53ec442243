"""Typical images from every part of the features: the middle of each cluster (Hacohen and others, 2022).

The images farthest from each other would spread wider, but they are the odd ones, and teach a few labels less.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.evaluation.scores import BLOCK

AXES = 32
AXES_IMAGES = 4096  # on which they are found
ITERATIONS = 20
TRIALS = 5  # for each new centre, of which the one that brings the images closest is kept
TRIES = 30  # in a cluster, for an image that is no copy
SAME_FEATURES = 0.995  # a cosine


def main_directions(features_nd: Tensor, generator: torch.Generator) -> Tensor:
    """Unit vectors on the main axes of the standardised features."""
    sample_md = features_nd[torch.randperm(len(features_nd), generator=generator)[:AXES_IMAGES]].float()
    mean_d, std_d = sample_md.mean(0), sample_md.std(0, correction=0)
    scale_d = std_d.clamp(min=0.05 * std_d.mean().item() + 1e-12)
    standard_md = (sample_md - mean_d) / scale_d
    axes_dk = torch.randn(len(mean_d), min(2 * AXES, *standard_md.shape), generator=generator)
    for _ in range(4):  # power iterations, from this generator and not the global one that torch.pca_lowrank uses
        axes_dk = torch.linalg.qr(standard_md.T @ (standard_md @ axes_dk)).Q
    _, strengths_k, turn_kk = torch.linalg.svd(standard_md @ axes_dk, full_matrices=False)
    axes_dk = axes_dk @ turn_kk[:AXES].T / strengths_k[:AXES].clamp(min=1e-6).sqrt()  # so the first do not decide alone
    return torch.cat(
        [F.normalize((block.float() - mean_d) / scale_d @ axes_dk, dim=1) for block in features_nd.split(BLOCK)]
    )


def choose(
    pool_nk: Tensor, labelled_mk: Tensor, count: int, generator: torch.Generator, accept: Callable[[int], bool]
) -> list[int]:
    """Up to `count` rows of the pool, from the largest cluster on. `accept` may turn a row down, as a copy.

    Each labelled image holds a cluster in place, so the new ones lie where there is no label yet.
    """
    centres_ck = _first_centres(pool_nk, labelled_mk, count, generator)
    for _ in range(ITERATIONS):
        _, cluster_n = _closest(pool_nk, torch.cat([centres_ck, labelled_mk]))
        free_n = cluster_n < count
        sums_ck = (1e-6 * centres_ck).index_add(0, cluster_n[free_n], pool_nk[free_n])
        centres_ck = F.normalize(sums_ck, dim=1)
    similarity_n, cluster_n = _closest(pool_nk, torch.cat([centres_ck, labelled_mk]))
    covered_n, _ = _closest(pool_nk, labelled_mk)  # the cosine to the nearest image that has a label or will get one
    chosen: list[int] = []

    def take(row: int) -> bool:
        taken = bool(covered_n[row] < SAME_FEATURES) and accept(row)
        if taken:
            chosen.append(row)
            torch.maximum(covered_n, pool_nk @ pool_nk[row], out=covered_n)
        covered_n[row] = 1
        return taken

    sizes_c = torch.bincount(cluster_n, minlength=count)[:count]
    for cluster in sizes_c.argsort(descending=True, stable=True).tolist():
        members = torch.where(cluster_n == cluster)[0]
        any(take(row) for row in members[similarity_n[members].argsort(descending=True, stable=True)][:TRIES].tolist())
    while len(chosen) < count and covered_n.min() < SAME_FEATURES:  # for the clusters that had only copies
        take(int(covered_n.argmin()))
    return chosen


def _first_centres(pool_nk: Tensor, labelled_mk: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    gaps_n = (1 - _closest(pool_nk, labelled_mk)[0]).clamp(min=0)
    rows = []
    for _ in range(count):
        trials = torch.multinomial(gaps_n + 1e-12, TRIALS, replacement=True, generator=generator)
        gaps_tn = torch.minimum(gaps_n, (1 - pool_nk[trials] @ pool_nk.T).clamp(min=0))
        best = gaps_tn.sum(1).argmin()
        gaps_n = gaps_tn[best]
        rows.append(int(trials[best]))
    return pool_nk[rows]


def _closest(pool_nk: Tensor, centres_ck: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest cosine, and the centre that has it. Without centres, the cosine is -1."""
    if not len(centres_ck):
        return torch.full((len(pool_nk),), -1.0), torch.zeros(len(pool_nk), dtype=torch.long)
    cosines, centres = zip(*((block_bk @ centres_ck.T).max(1) for block_bk in pool_nk.split(BLOCK)))
    return torch.cat(cosines), torch.cat(centres)
