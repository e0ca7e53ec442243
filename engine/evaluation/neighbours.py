"""Nearest neighbours by cosine similarity, and their vote."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych import dist
from diptych.engine.evaluation.features import BLOCK
from diptych.engine.evaluation.scores import top_classes

KNN_TEMPERATURE = 0.1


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


def nearest_on_all_ranks(queries_qd: Tensor, bank: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """`nearest`, with the queries shared out among the ranks. Collective."""
    mine_qd = queries_qd.tensor_split(dist.get_world_size())[dist.get_rank()]
    similarity_qk, position_qk = nearest(mine_qd.to(dist.get_device()), bank, k)
    return dist.gather_for_metrics(similarity_qk), dist.gather_for_metrics(position_qk)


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
