"""The knn command: label each held-out image by a weighted vote of its nearest training images."""

from collections.abc import Iterator

import torch
from torch import Tensor

from diptych.configs.sections import DataSettings
from diptych.configs.settings import Asked
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.evaluator import join
from diptych.engine.evaluation.frozen import load_frozen, open_weights
from diptych.engine.evaluation.passes import checked_run
from diptych.engine.evaluation.splits import held_out_side, open_labelled
from diptych.engine.results import Scores
from diptych.engine.run import eval_results

outputs = eval_results.outputs


def run(asked: Asked) -> Scores:
    weights = open_weights(asked["init_weight"])
    seed = asked.or_default("seed")
    splits = open_labelled(asked.section(DataSettings), seed)
    encoder, evaluator = load_frozen(asked, weights, splits.train)
    queries = join(checked_run(evaluator, encoder, held_out_side(splits)))
    labels: list[int] = []

    def bank() -> Iterator[Tensor]:
        """The bank's features pass by the queries once and are never stored."""
        for results in checked_run(evaluator, encoder, splits.train):
            labels.extend(results["labels"].tolist())
            yield results["features"]
        evaluator.release(encoder)

    most = scores.neighbour_count(len(splits.train), asked.get("knn_k"))
    similarity_qk, position_qk = evaluator.neighbours(queries["features"], bank(), most)
    k = scores.neighbour_count(len(labels), asked.get("knn_k"))  # fewer, if some images were unreadable
    ranked_qk = scores.knn_vote(
        similarity_qk[:, :k], torch.tensor(labels)[position_qk[:, :k]], len(splits.train.classes)
    )

    found = scores.classification_scores(ranked_qk, queries["labels"])
    metrics = evaluator.finish("knn", found) | {"effective_rank": scores.effective_rank(queries["features"])}
    details = {"train_images": len(labels), "val_images": len(ranked_qk), "k": k}
    eval_results.record(
        "knn", asked, metrics, details | {"labels_per_class": asked.get("labels_per_class"), "seed": seed}
    )
    recalls = scores.recalls(ranked_qk[:, 0], queries["labels"], splits.train.classes)
    return Scores(found["top1"], found["top5"], found["balanced"], scores=metrics, recalls=recalls)
