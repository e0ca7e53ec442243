"""The verdict on a classifier, and its part of the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.baselines import (
    PIXELS,
    START,
    compare_command,
    describe_baseline,
    find_baselines,
    hardest,
    too_few_labels,
)
from diptych.engine.report.charts import ACCURACY
from diptych.engine.report.history import Row, RunHistory
from diptych.engine.report.pictures import LARGE_THUMBNAIL, preview, whole_thumbnail
from diptych.engine.report.run_page import TaskReport
from diptych.engine.report.verdict import against_guessing, judge_model

SHOWN_CLASSES = 20
SHOWN_MISTAKES = 16


def judge(run: RunHistory) -> Verdict:
    verdict = judge_model(run, "top1", lambda shipped: _judge_finetuning(run, shipped))
    if verdict.kind not in ("collapsed", "cannot tell"):
        verdict.commands = compare_command(run, learns_from_labels=True)
    return verdict


REPORT = TaskReport(judge, [ACCURACY], "val_top1", Path(__file__).parent)


def judge_accuracy(found: Row, prefix: str, folds: int) -> Verdict:
    """Beside the simplest guess alone."""
    headline = f"The classifier's {_accuracy(found, prefix, folds)}."
    verdict = Verdict("better", headline)
    if f"{prefix}_constant_top1" in found:
        verdict.kind = against_guessing(found, prefix, "top1")
        guess = f"Always guessing the commonest class would score {found[f'{prefix}_constant_top1']:.1f}%."
        verdict.headline += f" {guess}"
    balanced = {name: value for name, value in found.items() if name != f"{prefix}_images"}
    verdict.findings.append(f"With every class counted alike, it is {scores.describe(balanced, prefix, 'balanced')}.")
    if verdict.kind != "better":
        verdict.advice.append("Label more images, of other patients, parts or scenes, or try another encoder.")
    return verdict


def _accuracy(found: Row, prefix: str, folds: int) -> str:
    if folds:
        return f"accuracy is {scores.describe(found, prefix, 'top1', 'images')}, cross-validated in {folds} folds"
    return f"accuracy is {scores.describe(found, prefix, 'top1')}"


def _judge_finetuning(run: RunHistory, shipped: Row) -> Verdict:
    last, folds = run.last_scores, shipped.get("folds", 0)
    if run.commonest_share is not None:
        shipped = {"val_constant_top1": run.commonest_share, **shipped}
    verdict = judge_accuracy(shipped, "val", folds)
    baselines = find_baselines(run, last)
    linear = "the classifier that linear makes" if run.scores[0].get("joined") else "a linear head"
    if shipped["step"] == 0:
        verdict.headline += f" That is {linear}, which this folder stands for, since training did not beat it."
        verdict.findings.append(f"The trained network, in last.pth, scores {last['val_top1']:.1f}%.")
        verdict.advice.append("Train for longer or at another --base_lr, or label more images.")
        verdict.kind = baselines[START].outcome if START in baselines else "no better"
        return verdict
    verdict.findings += map(describe_baseline, baselines.values())
    if not baselines or (deciding := hardest(baselines)).outcome == "better":
        return verdict
    rival = linear if run.has_linear_start and deciding.name != PIXELS else deciding.name
    if deciding.outcome != "too few labels":
        verdict.headline = f"{deciding.outcome.capitalize()} than {rival}: t{verdict.headline[1:]}"
        verdict.advice.append("Train for longer or at another --base_lr, or keep the starting weights and use linear.")
    elif rival == linear:
        verdict.headline += f" That is too close to tell from {rival}."
    else:
        undecided = too_few_labels(deciding, f"the classifier's {_accuracy(shipped, 'val', folds)}")
        verdict.headline, verdict.advice = undecided.headline, undecided.advice
    verdict.kind = deciding.outcome
    return verdict


def surest_mistakes(logits_nc: Tensor, labels_n: Tensor, indices_n: Tensor) -> dict[int, float]:
    """By the image's index, the confidence in its wrong class."""
    confidence_n = logits_nc.softmax(1).amax(1).nan_to_num(0.0)
    wrong = torch.where(logits_nc.argmax(1) != labels_n)[0]
    worst = wrong[confidence_n[wrong].argsort(descending=True, stable=True)[:SHOWN_MISTAKES]]
    return dict(zip(indices_n[worst].tolist(), confidence_n[worst].tolist()))


def report_data(
    source: Source, predicted_n: np.ndarray, mistakes: Mapping[int, float], pixel_format: PixelFormat
) -> dict[str, Any]:
    """What report.html shows. `predicted_n` is -1 for an image that was not scored."""

    def mistake(index: int, confidence: float) -> dict[str, Any]:
        image_hw3 = preview(source, index, pixel_format, LARGE_THUMBNAIL)
        return {
            "name": source.name(index),
            "label": source.classes[source.labels[index]],
            "predicted": source.classes[predicted_n[index]],
            "confidence": confidence,
            "image": None if image_hw3 is None else whole_thumbnail(image_hw3),
        }

    found_n, labels_n = predicted_n[predicted_n >= 0], source.labels[predicted_n >= 0]
    return {
        "confusion": confusion_table(found_n, labels_n, source.classes),
        "recalls": scores.recalls(torch.from_numpy(found_n), torch.from_numpy(labels_n), source.classes),
        "mistakes": [mistake(*pair) for pair in mistakes.items()],
    }


def confusion_table(predicted_n: np.ndarray, labels_n: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Counts by true class (rows) and prediction. Of many classes, those with fewer errors share one column."""
    errors_c = np.bincount(labels_n[predicted_n != labels_n], minlength=len(classes))
    shown = np.sort(np.argsort(-errors_c, kind="stable")[:SHOWN_CLASSES])
    place_c = np.full(len(classes), len(shown))
    place_c[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=np.int64)
    np.add.at(counts, (place_c[labels_n], place_c[predicted_n]), 1)
    hidden = len(classes) - len(shown)
    return {
        "classes": [classes[label] for label in shown],
        "counts": counts[:-1, : None if hidden else -1].tolist(),
        "hidden": hidden,
    }
