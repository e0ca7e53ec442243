"""The knn command: label each held-out image by a weighted vote of its nearest training images."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.configs.settings import UserFlags
from diptych.data.targets import read_classes
from diptych.engine.commands import eval_results
from diptych.engine.evaluation import neighbours, scores
from diptych.engine.evaluation.features import effective_rank
from diptych.engine.evaluation.splits import data_settings, groups_of, split_for_scoring
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.inference.predictor import join
from diptych.engine.results import Scores

log = logging.getLogger("diptych")

outputs = eval_results.outputs


def run(asked: UserFlags) -> Scores:
    weights = open_weights(asked["init_weight"])
    data, seed = data_settings(asked), asked.or_default("seed")
    split = split_for_scoring(read_classes(data), data, seed)
    held_out, classes = split.held_out(), split.train.classes
    model = load_frozen(asked, weights, split.train)
    queries = join(model.features(held_out))
    labels: list[int] = []

    def bank() -> Iterator[Tensor]:
        """The bank's features pass by the queries once, and are never all in memory."""
        for results in model.features(split.train):
            labels.extend(results["labels"].tolist())
            yield results["features"]
        model.release()

    most = neighbours.neighbour_count(len(split.train), asked.get("knn_k"))
    similarity_qk, position_qk = neighbours.nearest_on_all_ranks(queries["features"], bank(), most)
    k = neighbours.neighbour_count(len(labels), asked.get("knn_k"))  # fewer, if some images were unreadable
    ranked_qk = neighbours.knn_vote(similarity_qk[:, :k], torch.tensor(labels)[position_qk[:, :k]], len(classes))

    found = scores.classification_scores(ranked_qk, queries["labels"], groups_of(held_out)[queries["indices"].numpy()])
    metrics = model.predictor.finish("knn", found) | {"effective_rank": effective_rank(queries["features"])}
    log.info(headline := scores.describe_accuracy(metrics, "knn"))
    details = {"train_images": len(labels), "val_images": len(ranked_qk), "k": k}
    eval_results.record("knn", asked, metrics, details | {"labels_per_class": data.labels_per_class, "seed": seed})
    recalls = scores.recalls(ranked_qk[:, 0], queries["labels"], classes)
    return Scores.of("knn", metrics, "top1", recalls=recalls, headline=headline)
