"""The classifier of the `linear` command, with its scores, its verdict and its part of the report."""

from typing import Any

import numpy as np
import torch

from diptych.engine.evaluation import scores
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import ScoringSplit, groups_of
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.inference.model import Model
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.classes import report
from diptych.engine.tasks.classes.linear import LinearClassifier
from diptych.engine.tasks.shared.linear_model import LinearModel


def judged(classifier: LinearClassifier, model: Model, weights: Weights, split: ScoringSplit) -> LinearModel:
    scored = (split.val or split.train).subset(classifier.scored_indices_n)
    logits_nc, labels_n = classifier.logits_nc, torch.from_numpy(scored.labels).long()
    found: Metrics = {}
    recalls: dict[str, float] = {}
    verdict = Verdict("cannot tell", split.no_score)
    if logits_nc is not None:
        ranked_nk = scores.top_classes(logits_nc)
        found = scores.classification_scores(ranked_nk, labels_n, groups_of(scored), split.val is None)
        recalls = scores.recalls(ranked_nk[:, 0], labels_n, scored.classes)
        verdict = report.judge_accuracy(scores.prefixed("linear", found), "linear", len(split.folds))
        verdict.findings.append(f"The weakest classes: {scores.describe_weakest(recalls, 'recall', 5)}.")
    verdict.findings += classifier.findings

    def report_data() -> dict[str, Any]:
        if logits_nc is None:
            return {}
        mistakes = report.surest_mistakes(logits_nc, labels_n, torch.arange(len(scored)))
        return report.report_data(scored, logits_nc.argmax(1).numpy(), mistakes, model.predictor.pixel_format)

    return LinearModel(
        weights=classifier.on(weights),
        noun="classifier",
        decay=classifier.decay,
        train_images=classifier.train_images,
        effective_rank=classifier.effective_rank,
        scores=found,
        verdict=verdict,
        facts={"classes": f"{len(np.unique(split.train.labels)):,}"},
        report_data=report_data,
        recalls=recalls,
        guesses_fn=classifier.guesses_fn,
    )
