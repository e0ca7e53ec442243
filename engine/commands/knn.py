"""The knn command: label each held-out image by a weighted vote of its nearest training images."""

from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.engine.commands import eval_results
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.features import checked_run
from diptych.engine.evaluation.splits import held_out_side, open_labelled
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.inference.predictor import join
from diptych.engine.results import Scores

outputs = eval_results.outputs


def run(asked: UserFlags) -> Scores:
    weights = open_weights(asked["init_weight"])
    seed = asked.or_default("seed")
    splits = open_labelled(asked.section(DataSettings), seed)
    encoder, predictor = load_frozen(asked, weights, splits.train)
    queries = join(checked_run(predictor, encoder, held_out_side(splits)))
    labels: list[int] = []

    def bank() -> Iterator[Tensor]:
        """The bank's features pass by the queries once and are never stored."""
        for results in checked_run(predictor, encoder, splits.train):
            labels.extend(results["labels"].tolist())
            yield results["features"]
        predictor.release(encoder)

    most = scores.neighbour_count(len(splits.train), asked.get("knn_k"))
    similarity_qk, position_qk = predictor.neighbours(queries["features"], bank(), most)
    k = scores.neighbour_count(len(labels), asked.get("knn_k"))  # fewer, if some images were unreadable
    ranked_qk = scores.knn_vote(
        similarity_qk[:, :k], torch.tensor(labels)[position_qk[:, :k]], len(splits.train.classes)
    )

    found = scores.classification_scores(ranked_qk, queries["labels"])
    metrics = predictor.finish("knn", found) | {"effective_rank": scores.effective_rank(queries["features"])}
    details = {"train_images": len(labels), "val_images": len(ranked_qk), "k": k}
    eval_results.record(
        "knn", asked, metrics, details | {"labels_per_class": asked.get("labels_per_class"), "seed": seed}
    )
    recalls = scores.recalls(ranked_qk[:, 0], queries["labels"], splits.train.classes)
    return Scores(found["top1"], found["top5"], found["balanced"], scores=metrics, recalls=recalls)
