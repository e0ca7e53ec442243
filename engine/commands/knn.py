"""The knn command: label each held-out image by a weighted vote of its nearest training images."""

from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.configs.schema import Config, need
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.evaluator import join
from diptych.engine.evaluation.frozen import checked_run, load_frozen, open_weights, record
from diptych.engine.evaluation.splits import open_labelled


def run(config: Config) -> None:
    weights = open_weights(config)
    splits = open_labelled(config)
    encoder, evaluator = load_frozen(config, weights, splits.train)
    queries = join(checked_run(evaluator, encoder, need(splits.val)))
    labels: list[int] = []

    def bank() -> Iterator[Tensor]:
        """The bank's features pass by the queries once and are never stored."""
        for results in checked_run(evaluator, encoder, splits.train):
            labels.extend(results["labels"].tolist())
            yield results["features"]
        evaluator.release(encoder)

    most = scores.neighbour_count(len(splits.train), config.knn_k)
    similarity_qk, position_qk = evaluator.neighbours(queries["features"], bank(), most)
    k = scores.neighbour_count(len(labels), config.knn_k)  # fewer, if some images were unreadable
    ranked_qk = scores.knn_vote(
        similarity_qk[:, :k], torch.tensor(labels)[position_qk[:, :k]], len(splits.train.classes)
    )

    metrics = evaluator.finish("knn", scores.classification_scores(ranked_qk, queries["labels"]))
    metrics["effective_rank"] = scores.effective_rank(queries["features"])
    sizes = {"train_images": len(labels), "val_images": len(ranked_qk)}
    record("knn", config, metrics, sizes | {"k": k, "labels_per_class": config.labels_per_class, "seed": config.seed})
