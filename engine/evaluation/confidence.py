"""How far to trust a classifier: calibrated probabilities, and a distance from the images that it has learned from."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.evaluation.neighbours import nearest
from diptych.engine.evaluation.sampling import stratified_sample

TEMPERATURES = torch.logspace(-3, 1.5, 91).tolist()
MOST_FOR_CALIBRATING = 5000  # images
REFERENCE_IMAGES = 1024
USUAL_SHARE = 0.99  # of the held-out images, which get a distance of 1 or less


def class_weights(labels_n: Tensor) -> Tensor:
    """For each image. Their mean is 1, and every class gets the same sum."""
    counts_c = torch.bincount(labels_n)
    return len(labels_n) / (counts_c.count_nonzero() * counts_c[labels_n].double())


def calibrate(logits_nc: Tensor, labels_n: Tensor, balanced: bool = False) -> tuple[float, float]:
    """The temperature that gives these held-out images the lowest loss (Guo and others, 2017), and that loss.

    One wrong label more is assumed (Platt, 1999), or a few images that are all right would make it certain.
    """
    if not len(labels_n):
        return 1.0, float("nan")
    rows = stratified_sample(labels_n.numpy(), MOST_FOR_CALIBRATING)
    logits_nc, labels_n = logits_nc[rows].nan_to_num(0.0, 0.0, 0.0), labels_n[rows].long()
    weights_n = class_weights(labels_n) if balanced else torch.ones(len(labels_n))
    doubt = 1 / (len(labels_n) + 2)
    rivals_n = logits_nc.scatter(1, labels_n[:, None], -torch.inf).argmax(1)  # the likeliest other class

    def loss(temperature: float) -> float:
        own_n, rival_n = (F.cross_entropy(logits_nc / temperature, n, reduction="none") for n in (labels_n, rivals_n))
        return float((weights_n * own_n.lerp(rival_n, doubt)).mean())

    lowest, temperature = min((loss(temperature), temperature) for temperature in TEMPERATURES)
    return temperature, lowest


def make_reference(train_nd: Tensor, labels_n: Tensor, held_out_nd: Tensor | None) -> dict[str, Any]:
    """What `distances` needs. Without held-out images, each training image is measured against the others."""
    vectors_nd = F.normalize(train_nd[stratified_sample(labels_n.numpy(), REFERENCE_IMAGES)].float(), dim=1)
    if held_out_nd is None:
        similarity_n = nearest(vectors_nd, [vectors_nd], 2)[0][:, -1]
    else:
        similarity_n = nearest(held_out_nd.float(), [vectors_nd], 1)[0][:, 0]
    usual = _chord(similarity_n).quantile(USUAL_SHARE, interpolation="higher")
    return {"vectors": vectors_nd.half(), "usual_distance": max(float(usual), 0.01)}  # half precision blurs less


def distances(features_nd: Tensor, reference: dict[str, Any]) -> Tensor:
    """To the nearest training image, between unit vectors (Sun and others, 2022). Above 1 is unusual."""
    return _chord(nearest(features_nd, [reference["vectors"]], 1)[0][:, 0]) / reference["usual_distance"]


def _chord(cosine_n: Tensor) -> Tensor:
    return (2 - 2 * cosine_n).clamp(min=0).sqrt()
