"""The verdict on a detector, and its part of the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diptych.data.boxes.pictures import draw_boxes
from diptych.data.boxes.stored import boxes_of
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.engine.evaluation.sampling import SPLIT_SEED
from diptych.engine.evaluation.scores import describe, describe_weakest
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.charts import Curves
from diptych.engine.report.history import Row, RunHistory
from diptych.engine.report.pictures import as_base64, preview
from diptych.engine.report.run_page import TaskReport
from diptych.engine.report.verdict import against_guessing, judge_model
from diptych.engine.tasks.boxes.scoring import FALSE, HIT, Matches

WEAKEST = 5
SHOWN_IMAGES, SHOWN_SIDE = 6, 480  # of each kind
COLOURS = {"hit": (34, 197, 94), "miss": (250, 204, 21), "false box": (239, 68, 68)}
AP = Curves(
    "Average precision (%)",
    "On held-out images. For AP50 a box must overlap its object by half. AP asks for ever more, up to 95%.",
    {"val_ap50": "AP50", "val_ap": "AP"},
    {"val_constant_ap50": "baseline's AP50"},
)


def judge(run: RunHistory) -> Verdict:
    return judge_model(run, "ap", _judge_scores)


REPORT = TaskReport(judge, [AP], "val_ap", Path(__file__).parent)


def describe_ap(scores: Row, prefix: str, images: str = "held-out images") -> str:
    ap50 = describe({name: value for name, value in scores.items() if "ap50" in name}, prefix, "ap50")
    return (
        f"The detector's AP is {describe(scores, prefix, 'ap', images)}, and its AP50 {ap50}. Boxes at the commonest "
        f"places would score {scores[f'{prefix}_constant_ap']:.1f}% and {scores[f'{prefix}_constant_ap50']:.1f}%."
    )


def describe_outcomes(scores: Row, prefix: str) -> str:
    hits, misses, false_boxes = (scores[f"{prefix}_{name}"] for name in ("hits", "misses", "false_boxes"))
    usual_count = (hits + misses) / scores[f"{prefix}_images"]
    return (
        f"Above a confidence of {scores[f'{prefix}_min_confidence']:g} it finds {hits:,} of {hits + misses:,} objects, "
        f"misses {misses:,}, and gives {false_boxes:,} false boxes. An image's counts are off by "
        f"{scores[f'{prefix}_count_error']:.1f} on average, at {usual_count:.1f} objects."
    )


def _judge_scores(scores: Row) -> Verdict:
    verdict = Verdict(against_guessing(scores, "val", "ap50"), describe_ap(scores, "val"))
    if verdict.kind != "better":
        verdict.advice.append("Train for longer, start from a download, and see with check that the boxes fit.")
    by_class = {name.removeprefix("val_class_ap50_"): ap for name, ap in scores.items() if "val_class_ap50_" in name}
    verdict.findings = [
        f"{describe_outcomes(scores, 'val')} That threshold was fitted on these images, which flatters these counts "
        "a little, but not AP.",
        f"The weakest classes: {describe_weakest(by_class, 'AP50', WEAKEST)}.",
    ]
    return verdict


def summarise(matches: Mapping[int, Matches], classes: Sequence[str], threshold: float) -> dict[str, Any]:
    """What the report will show, as plain values: each class's outcomes, and some images' outlines by index."""
    outlines = {index: _outlines(image, classes, threshold) for index, image in matches.items()}
    by_class: dict[str, dict[str, int]] = {}
    for _, outcome, name in (outline for own in outlines.values() for outline in own):
        by_class.setdefault(name, dict.fromkeys(COLOURS, 0))[outcome] += 1
    drawn = np.random.default_rng(SPLIT_SEED).permutation(list(outlines))[:SHOWN_IMAGES].tolist()
    errors = {index: sum(outcome != "hit" for _, outcome, _ in own) for index, own in outlines.items()}
    worst = sorted((index for index in outlines if errors[index] and index not in drawn), key=lambda at: -errors[at])
    shown = {"Drawn at random": drawn, "With the most errors": worst[:SHOWN_IMAGES]}
    return {
        "by_class": dict(sorted(by_class.items())),
        "outlines": {title: {index: outlines[index] for index in own} for title, own in shown.items() if own},
    }


def pictures(source: Source, summary: Mapping[str, Any], pixel_format: PixelFormat) -> dict[str, Any]:
    sheets: dict[str, list[dict[str, str]]] = {}
    for title, images in summary.get("outlines", {}).items():
        for index, outlines in images.items():
            true = boxes_of(source, index) if index < len(source) else None
            if true is not None and (image_hw3 := preview(source, index, pixel_format, SHOWN_SIDE)) is not None:
                drawn = [(corners, COLOURS[outcome], name * (outcome != "hit")) for corners, outcome, name in outlines]
                picture = as_base64(draw_boxes(image_hw3, true.shape, drawn, SHOWN_SIDE))
                sheets.setdefault(title, []).append({"name": source.name(index), "image": picture})
    colours = {outcome: "#" + bytes(colour).hex() for outcome, colour in COLOURS.items()}
    return {"sheets": sheets, "by_class": summary.get("by_class", {}), "colours": colours}


def _outlines(image: Matches, classes: Sequence[str], threshold: float) -> list[tuple[list[float], str, str]]:
    """Corners, outcome and class."""
    is_shown_n, is_missed_m = (
        image.found.confidences_n > np.float32(threshold),
        image.found_with_m <= np.float32(threshold),
    )
    parts = {
        "hit": (image.found.corners_n4, image.found.labels_n, is_shown_n & (image.outcomes_tn[0] == HIT)),
        "false box": (image.found.corners_n4, image.found.labels_n, is_shown_n & (image.outcomes_tn[0] == FALSE)),
        "miss": (image.true_corners_m4, image.true_labels_m, is_missed_m),
    }
    return [
        (corners, outcome, classes[label])
        for outcome, (corners_n4, labels_n, is_one_n) in parts.items()
        for corners, label in zip(corners_n4[is_one_n].tolist(), labels_n[is_one_n])
    ]
