"""The joint-embedding losses, each a small function of embeddings.

A loss over the global batch returns this rank's term: the mean over ranks is the loss, which is also the mean that DDP
takes of the gradients.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych import dist

SIGREG_KNOTS, SIGREG_LAST_KNOT = 17, 3.0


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


def soft_cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """Along the last axis, which holds probabilities in `targets`."""
    return -(targets * logits.log_softmax(-1)).sum(-1)


def dino_loss(targets: list[Tensor], students: list[Tensor], temperature: float) -> Tensor:
    """The teacher's probabilities for each of the first views, against the student's logits for each other view."""
    all_targets_bk = torch.stack(targets).sum(0)  # the loss is linear in them, so one term serves a student's view
    total = all_targets_bk.new_zeros(())
    for view, logits_bk in enumerate(students):
        others_bk = all_targets_bk - targets[view] if view < len(targets) else all_targets_bk
        total = total + soft_cross_entropy(others_bk, logits_bk / temperature).mean()
    return total / (len(targets) * (len(students) - 1))


def koleo_loss(features_bd: Tensor) -> Tensor:
    """Pushes each unit vector away from its nearest neighbour in the global batch."""
    own_bd = F.normalize(features_bd, dim=1)
    all_nd = dist.concat_all_gather_with_grad(own_bd)
    with torch.no_grad():
        nearest_b = (own_bd @ all_nd.T).scatter(1, _global_rows(own_bd)[:, None], -math.inf).argmax(1)
    return -(F.pairwise_distance(own_bd, all_nd[nearest_b], eps=1e-8) + 1e-8).log().mean()


def sigreg_loss(z_bvd: Tensor, directions_dm: Tensor) -> Tensor:
    """How far the global batch is from a standard Gaussian along each direction: 1.05 if it is drawn from one.

    This is the Epps-Pulley test, which compares characteristic functions.
    """
    knots_k = torch.linspace(0, SIGREG_LAST_KNOT, SIGREG_KNOTS, dtype=z_bvd.dtype, device=z_bvd.device)
    gaussian_k = (-knots_k.square() / 2).exp()
    angles_bvmk = (z_bvd @ directions_dm)[..., None] * knots_k
    own_means = torch.stack([angles_bvmk.cos().mean(0), angles_bvmk.sin().mean(0)])
    cos_vmk, sin_vmk = dist.concat_all_gather_with_grad(own_means[None]).mean(0)
    errors_vmk = ((cos_vmk - gaussian_k).square() + sin_vmk.square()) * gaussian_k
    return len(z_bvd) * dist.get_world_size() * 2 * torch.trapezoid(errors_vmk, knots_k).mean()


def lejepa_loss(
    views: list[Tensor], large_views: int, directions_dm: Tensor, sigreg_share: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and its two terms. Every view is drawn to the mean of the first `large_views`."""
    z_bvd = torch.stack(views, 1)
    invariance = (z_bvd - z_bvd[:, :large_views].mean(1, keepdim=True)).square().mean()
    sigreg = sigreg_loss(z_bvd, directions_dm)
    return invariance.lerp(sigreg, sigreg_share), {"invariance": invariance.detach(), "sigreg": sigreg.detach()}


def similarity_loss(student_bd: Tensor, teacher_bd: Tensor, queue_kd: Tensor, temperature: float) -> Tensor:
    """Distillation: the KL divergence between how alike the two sides find an image and each unit vector of a queue."""
    student_bk, teacher_bk = (
        (F.normalize(side_bd, dim=1) @ queue_kd.T / temperature).log_softmax(1) for side_bd in (student_bd, teacher_bd)
    )
    return F.kl_div(student_bk, teacher_bk, reduction="batchmean", log_target=True)


@torch.no_grad()
def cosines(first_bd: Tensor, second_bd: Tensor) -> dict[str, Tensor]:
    """The mean cosine between two views of one image, and between views of different images."""
    first_bd, second_bd = F.normalize(first_bd, dim=1), F.normalize(second_bd, dim=1)
    positive = (first_bd * second_bd).sum(1).mean()
    with_all = first_bd.mean(0) @ dist.allreduce(second_bd.sum(0))
    return {"pos_cos": positive, "neg_cos": (with_all - positive) / (len(first_bd) * dist.get_world_size() - 1)}


def _global_rows(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device) + dist.get_rank() * len(rows)
