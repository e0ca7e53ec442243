"""The numbers that judge features and classifiers. Accuracies are in percent."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

KNN_TEMPERATURE = 0.1
BLOCK = 2048  # rows worked on at once, so that no step holds more than BLOCK x BLOCK similarities
Z_95 = 1.96


def calculate_accuracy(scores_nc: Tensor, labels_n: Tensor, topk: Sequence[int] = (1,)) -> list[float]:
    """For each k, how often the label is among the k highest scores."""
    ranked_nk = top_classes(scores_nc, max(topk))
    return [ranked_accuracy(ranked_nk[:, :k], labels_n) for k in topk]


def top_classes(scores_nc: Tensor, k: int = 5) -> Tensor:
    """The k likeliest classes, best first. Ties go to the lower class, as with argmax; topk leaves them to chance."""
    return scores_nc.argsort(dim=1, descending=True, stable=True)[:, :k].clone()


def ranked_accuracy(ranked_nk: Tensor, labels_n: Tensor) -> float:
    return 100 * int((ranked_nk == labels_n[:, None]).any(1).sum()) / max(len(labels_n), 1)


def balanced_accuracy(predicted_n: Tensor, labels_n: Tensor) -> float:
    """The mean recall of the classes that occur, so that a rare class counts as much as a common one."""
    if not len(labels_n):
        return 0.0
    return statistics.fmean(recalls(predicted_n, labels_n, list(map(str, range(labels_n.max() + 1)))).values())


def recalls(predicted_n: Tensor, labels_n: Tensor, classes: Sequence[str]) -> dict[str, float]:
    """For each class that occurs, the share of its images that were recognised."""
    totals_c = torch.bincount(labels_n, minlength=len(classes)).tolist()
    hits_c = torch.bincount(labels_n[predicted_n == labels_n], minlength=len(classes)).tolist()
    return {name: 100 * hits / total for name, hits, total in zip(classes, hits_c, totals_c) if total}


def describe_weakest(by_class: Mapping[str, float], most: int = 20) -> str:
    ranked = sorted(by_class, key=lambda name: by_class[name])
    return ", ".join(f"{name} {by_class[name]:.1f}" for name in ranked[:most]) + ", ..." * (len(ranked) > most)


def classification_scores(ranked_nk: Tensor, labels_n: Tensor) -> dict[str, float]:
    """What every command reports, from `top_classes`: a large set needs no more than five numbers an image."""
    return {
        "top1": ranked_accuracy(ranked_nk[:, :1], labels_n),
        "top5": ranked_accuracy(ranked_nk[:, :5], labels_n),
        "balanced": balanced_accuracy(ranked_nk[:, 0], labels_n),
    }


def paired_gain(right_before_n: Tensor, right_after_n: Tensor) -> tuple[float, float]:
    """The change in accuracy on the same images, and the half-width of its 95% interval, in points.

    Only images whose outcome changed carry information. Half a count is added to each of the four outcomes (Agresti
    and Min, 2005), or a handful of images that all flip the same way would look like certainty.
    """
    won, lost = int((right_after_n & ~right_before_n).sum()), int((right_before_n & ~right_after_n).sum())
    padded = len(right_after_n) + 2
    error = math.sqrt(won + lost + 1 - (won - lost) ** 2 / padded) / padded
    return 100 * (won - lost) / max(len(right_after_n), 1), 100 * Z_95 * error


def accuracy_margin(percent: float, count: int) -> float:
    """The half-width of a 95% interval around an accuracy (Agresti and Coull), in points."""
    share = (percent / 100 * count + 2) / (count + 4)
    return 100 * Z_95 * math.sqrt(share * (1 - share) / (count + 4))


def neighbour_count(bank_size: int, requested: int | None = None) -> int:
    return max(1, min(requested or min(200, bank_size // 10), bank_size))


def nearest(queries_qd: Tensor, bank: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Cosine similarities and positions of each query's k nearest bank vectors, nearest first.

    The bank comes in pieces and only the best k so far are kept, so memory does not grow with its size.
    """
    queries_qd = F.normalize(queries_qd.to(torch.promote_types(queries_qd.dtype, torch.float32)), dim=1)
    similarity_qk = queries_qd.new_full((len(queries_qd), k), -math.inf)
    position_qk = torch.zeros_like(similarity_qk, dtype=torch.long)
    seen = 0
    for block_bd in _in_blocks(bank):
        block_bd = F.normalize(block_bd.to(queries_qd), dim=1)
        for start in range(0, len(queries_qd), BLOCK):
            rows = slice(start, start + BLOCK)
            best, column = torch.cat([similarity_qk[rows], queries_qd[rows] @ block_bd.T], dim=1).topk(k, dim=1)
            kept = position_qk[rows].gather(1, column.clamp(max=k - 1))
            similarity_qk[rows], position_qk[rows] = best, torch.where(column < k, kept, column - k + seen)
        seen += len(block_bd)
    return similarity_qk[:, :seen].cpu(), position_qk[:, :seen].cpu()


def _in_blocks(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same rows in blocks of one size, so that the result does not depend on how they were batched."""
    waiting: list[Tensor] = []
    for piece in pieces:
        for part in piece.split(BLOCK):
            waiting.append(part)
            if sum(map(len, waiting)) >= BLOCK:
                rows = torch.cat(waiting)
                yield rows[:BLOCK]
                waiting = [rows[BLOCK:]]
    if sum(map(len, waiting)):
        yield torch.cat(waiting)


def knn_vote(similarity_qk: Tensor, neighbour_labels_qk: Tensor, classes: int) -> Tensor:
    """Each query's five likeliest classes, when a neighbour's vote weighs exp(similarity / temperature)."""
    ranked = []
    for similarity, labels in zip(similarity_qk.split(BLOCK), neighbour_labels_qk.split(BLOCK)):
        weights = (similarity.double() / KNN_TEMPERATURE).exp()
        ranked.append(top_classes(weights.new_zeros(len(labels), classes).scatter_add_(1, labels, weights)))
    return torch.cat(ranked)


def effective_rank(features_nd: Tensor) -> float:
    """RankMe: the exponential of the entropy of the normalised singular values. It is 1 when all rows are alike."""
    tall = features_nd if len(features_nd) >= features_nd.shape[1] else features_nd.T
    # The Gram matrix is far cheaper than an SVD, and double precision makes up for the squaring.
    gram = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    for block in tall.split(BLOCK):
        gram.addmm_(block.double().T, block.double())
    if not gram.isfinite().all() or not gram.any():
        return 0.0
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return torch.special.entr(singular / singular.sum()).sum().exp().item()
