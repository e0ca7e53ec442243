"""The verdict on a segmenter, and its part of the report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from diptych.data.masks.legend import Legend
from diptych.data.masks.pictures import class_colours, tint
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.engine.evaluation.scores import describe, describe_weakest
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.charts import Curves
from diptych.engine.report.history import Row, RunHistory
from diptych.engine.report.pictures import LARGE_THUMBNAIL, preview, whole_thumbnail
from diptych.engine.report.run_page import TaskReport
from diptych.engine.report.verdict import against_guessing, judge_model

WEAKEST = 5
MIOU = Curves(
    "mIoU (%)",
    "The mean over the classes of how well the predicted pixels and the true ones overlap, on held-out images.",
    {"val_miou": "mIoU"},
    {"val_constant_miou": "the commonest class"},
)


def judge(run: RunHistory) -> Verdict:
    return judge_model(run, "miou", _judge_scores)


REPORT = TaskReport(judge, [MIOU], "val_miou", Path(__file__).parent)


def _judge_scores(scores: Row) -> Verdict:
    guess = f"Giving every pixel the commonest class would score {scores['val_constant_miou']:.1f}%."
    headline = f"The segmenter's mIoU is {describe(scores, 'val', 'miou')}. {guess}"
    verdict = Verdict(against_guessing(scores, "val", "miou"), headline)
    if verdict.kind != "better":
        verdict.advice.append("Train for longer, start from a download, and check that the masks fit their images.")
    ious = {name.removeprefix("val_iou_"): value for name, value in scores.items() if name.startswith("val_iou_")}
    verdict.findings = [
        f"{scores['val_pixel_accuracy']:.1f}% of the pixels get the right class.",
        f"The weakest classes: {describe_weakest(ious, 'IoU', WEAKEST)}.",
    ]
    return verdict


def overlays(source: Source, masks: Mapping[int, Tensor], legend: Legend, pixel_format: PixelFormat) -> dict[str, Any]:
    """Some images, with their true masks and their predicted ones laid over them. `masks` has both, by index."""
    colours_c3 = class_colours(legend)
    rows: dict[str, list[str]] = {"image": [], "mask": [], "predicted": []}
    for index, masks_2hw in masks.items():
        if (image_hw3 := preview(source, index, pixel_format, LARGE_THUMBNAIL)) is None:
            continue
        image_hw3 = np.asarray(Image.fromarray(image_hw3).resize((masks_2hw.shape[2], masks_2hw.shape[1])))
        tinted = [tint(image_hw3, mask_hw, colours_c3) for mask_hw in masks_2hw.numpy()]
        for row, picture_hw3 in zip(rows.values(), [image_hw3, *tinted]):
            row.append(whole_thumbnail(picture_hw3))
    colours = {name: "#" + bytes(colour).hex() for name, colour in zip(legend.names, colours_c3)}
    return {"overlays": rows if rows["image"] else {}, "colours": colours}
