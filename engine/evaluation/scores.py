"""Held-out scores, in percent. A score NAME comes with NAME_low and NAME_high, the ends of its 95% interval.

Beside it stand the `images` and `groups` that it rests on, and `constant_NAME`, what the simplest guess gets.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from diptych.engine.evaluation.intervals import CROSS_VALIDATED_VARIANCE, share_interval

Metrics = dict[str, float]
NOT_IN_PERCENT = ("mae", "r2", "kappa")


def with_interval(name: str, score_low_high: tuple[float, float, float]) -> Metrics:
    return dict(zip((name, f"{name}_low", f"{name}_high"), score_low_high))


def counted(groups_n: np.ndarray) -> Metrics:
    return {"images": len(groups_n), "groups": len(np.unique(groups_n))}


def prefixed(prefix: str, scores: Mapping[str, float]) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in scores.items()}


def figure(name: str, value: float) -> str:
    """A score's value as it is shown. `name` may have a prefix."""
    if not name.endswith(NOT_IN_PERCENT):
        return f"{value:.1f}"
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def describe(scores: Mapping[str, float], prefix: str, name: str, images: str = "held-out images") -> str:
    """A score in words, with its interval and its count as far as they are stored."""
    key = f"{prefix}_{name}"
    text = figure(name, scores[key]) + "%" * (name not in NOT_IN_PERCENT)
    if f"{key}_low" in scores:
        text += f" (95% interval {figure(name, scores[f'{key}_low'])} to {figure(name, scores[f'{key}_high'])})"
    if (count := scores.get(f"{prefix}_images")) is None:
        return text
    groups = scores.get(f"{prefix}_groups", count)
    return f"{text} on {count:,} {images}" + f" in {groups:,} groups" * (groups < count)


def describe_accuracy(scores: Mapping[str, float], prefix: str, images: str = "held-out images") -> str:
    guess = f"Always guessing the commonest class scores {scores[f'{prefix}_constant_top1']:.1f}%."
    return f"The accuracy is {describe(scores, prefix, 'top1', images)}. {guess}"


def describe_weakest(by_class: Mapping[str, float], measure: str, most: int = 20) -> str:
    ranked = sorted(by_class, key=lambda name: by_class[name])
    shown = "; ".join(f"{name}: {measure} {by_class[name]:.1f}%" for name in ranked[:most])
    return shown + f"; and {len(ranked) - most:,} better ones" * (len(ranked) > most)


def calculate_accuracy(scores_nc: Tensor, labels_n: Tensor, topk: Sequence[int] = (1,)) -> list[float]:
    """For each k, how often the label is among the k highest scores."""
    ranked_nk = top_classes(scores_nc, max(topk))
    return [100 * int(_is_among(ranked_nk[:, :k], labels_n).sum()) / max(len(labels_n), 1) for k in topk]


def top_classes(scores_nc: Tensor, k: int = 5) -> Tensor:
    """The k likeliest classes, best first. Ties go to the lower class, as with argmax; topk leaves them to chance."""
    return scores_nc.argsort(dim=1, descending=True, stable=True)[:, :k].clone()


def accuracy(right_n: np.ndarray, labels_n: np.ndarray, groups_n: np.ndarray, cross_validated: bool = False) -> Metrics:
    """`right_n` is 1 for an image that got its class, or the share of several classifiers that gave it that."""
    interval = share_interval(right_n, groups_n, None, CROSS_VALIDATED_VARIANCE if cross_validated else 1.0)
    constant = 100 * int(np.bincount(labels_n).max()) / len(labels_n)
    return with_interval("top1", interval) | counted(groups_n) | {"constant_top1": constant}


def classification_scores(
    ranked_nk: Tensor, labels_n: Tensor, groups_n: np.ndarray, cross_validated: bool = False
) -> Metrics:
    """What every command reports, from `top_classes`: a large set needs no more than five numbers an image.

    `balanced` is the mean recall of the classes that occur, so that a rare class counts as much as a common one.
    """
    factor = CROSS_VALIDATED_VARIANCE if cross_validated else 1.0
    first_n, among_five_n = (_is_among(ranked_nk[:, :k], labels_n) for k in (1, 5))
    by_class_n = 1 / np.bincount(labels_n.numpy())[labels_n.numpy()]
    return (
        accuracy(first_n, labels_n.numpy(), groups_n, cross_validated)
        | with_interval("top5", share_interval(among_five_n, groups_n, None, factor))
        | with_interval("balanced", share_interval(first_n, groups_n, by_class_n, factor))
    )


def recalls(predicted_n: Tensor, labels_n: Tensor, classes: Sequence[str]) -> dict[str, float]:
    """For each class that occurs, the share of its images that were recognised."""
    totals_c = torch.bincount(labels_n, minlength=len(classes)).tolist()
    hits_c = torch.bincount(labels_n[predicted_n == labels_n], minlength=len(classes)).tolist()
    return {name: 100 * hits / total for name, hits, total in zip(classes, hits_c, totals_c) if total}


def _is_among(ranked_nk: Tensor, labels_n: Tensor) -> np.ndarray:
    return (ranked_nk == labels_n[:, None]).any(1).double().numpy()
