"""The joint-embedding losses, each a small function of embeddings.

A loss over the global batch returns this rank's term: the mean over ranks is the loss, which is also the mean that DDP
takes of the gradients.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych import dist


def log_softmax_with_factors(logits: Tensor, log_factor: float = 1.0, neg_factor: float = 1.0) -> Tensor:
    """`x_i - log_factor * log(exp x_i + neg_factor * sum of the other exp x_j)` on the last axis, without overflow."""
    if neg_factor == 0 or logits.shape[-1] == 1:
        return logits * (1 - log_factor)
    # Taking a term back out of the total is safe for all but the largest, which gets a sum of its own.
    largest = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, logits.argmax(-1, keepdim=True), True)
    total, lesser = logits.logsumexp(-1, keepdim=True), logits.masked_fill(largest, -math.inf)
    others = torch.where(largest, lesser.logsumexp(-1, keepdim=True), total + (-(lesser - total).exp()).log1p())
    return logits - log_factor * torch.logaddexp(logits, others + math.log(neg_factor))


def queue_loss(
    query_bd: Tensor,
    key_bd: Tensor,
    queue_kd: Tensor,
    temperature: float,
    neg_factor: float = 1.0,
    batch_negatives: bool = False,
) -> Tensor:
    """MoCo v2: pick the key out of a queue of unit vectors. EqCo weights the negatives by `neg_factor`."""
    query_bd = F.normalize(query_bd, dim=1) / temperature
    positive = (query_bd * F.normalize(key_bd, dim=1)).sum(1)
    negatives = (query_bd @ queue_kd.T).logsumexp(1)
    if batch_negatives:  # the keys of the global batch's other images
        logits = query_bd @ dist.concat_all_gather(F.normalize(key_bd, dim=1)).T
        others = logits.scatter(1, _global_rows(query_bd)[:, None], -math.inf)
        negatives = torch.logaddexp(negatives, others.logsumexp(1))
    return -log_softmax_with_factors(torch.stack([positive, negatives], 1), neg_factor=neg_factor)[:, 0].mean()


def batch_infonce(query_bd: Tensor, key_bd: Tensor, temperature: float) -> Tensor:
    """MoCo v3: pick the key out of the global batch's keys."""
    logits = F.normalize(query_bd, dim=1) @ dist.concat_all_gather(F.normalize(key_bd, dim=1)).T / temperature
    return 2 * temperature * F.cross_entropy(logits, _global_rows(query_bd))


def cosine_loss(prediction_bd: Tensor, key_bd: Tensor) -> Tensor:
    """BYOL."""
    return 2 - 2 * (F.normalize(prediction_bd, dim=1) * F.normalize(key_bd, dim=1)).sum(1).mean()


def nt_xent(views: list[Tensor], temperature: float) -> Tensor:
    """SimCLR. With more than two views, all the others of an image are positives and their terms are averaged."""
    z_bvd = F.normalize(torch.stack(views, 1), dim=2)
    z_nd, count = z_bvd.flatten(0, 1), len(views)
    logits = (z_nd / temperature) @ dist.concat_all_gather_with_grad(z_nd).T
    logits = logits.scatter(1, _global_rows(z_nd)[:, None], -math.inf)
    positives = (z_bvd * (z_bvd.sum(1, keepdim=True) - z_bvd)).sum(2) / ((count - 1) * temperature)
    return logits.logsumexp(1).mean() - positives.mean()


def vicreg_loss(views: list[Tensor]) -> Tensor:
    """25 invariance + 25 variance + covariance, over the global batch; for more views, the mean over their pairs."""
    z_vbd = dist.concat_all_gather_with_grad(torch.stack(views, 1)).transpose(0, 1)
    count, batch, width = z_vbd.shape
    invariance = 2 * (z_vbd - z_vbd.mean(0)).square().mean() * count / (count - 1)
    centred = (z_vbd - z_vbd.mean(1, keepdim=True)) / math.sqrt(batch - 1)
    var_vd = centred.square().sum(1)
    variance = F.relu(1 - (var_vd + 1e-4).sqrt()).mean()
    # The covariance matrix and the Gram matrix have the same norm, so take the smaller.
    product = centred @ centred.mT if batch < width else centred.mT @ centred
    covariance = 2 * (product.square().sum() - var_vd.square().sum()) / (count * width)
    return 25 * invariance + 25 * variance + covariance


@torch.no_grad()
def cosines(first_bd: Tensor, second_bd: Tensor) -> dict[str, Tensor]:
    """The mean cosine between two views of one image, and between views of different images."""
    first_bd, second_bd = F.normalize(first_bd, dim=1), F.normalize(second_bd, dim=1)
    positive = (first_bd * second_bd).sum(1).mean()
    with_all = first_bd.mean(0) @ dist.allreduce(second_bd.sum(0))
    return {"pos_cos": positive, "neg_cos": (with_all - positive) / (len(first_bd) * dist.get_world_size() - 1)}


def _global_rows(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device) + dist.get_rank() * len(rows)
