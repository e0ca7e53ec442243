"""The verdict on an alarm, and its pictures."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from diptych.engine.evaluation.scores import describe
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.verdict import against_guessing

FOLDER = Path(__file__).parent
FAINT_FROM = 0.8  # of the threshold
WARM, HOT = (255, 210, 0), (255, 0, 0)  # the colours below the threshold, and above it
MOST_OPAQUE = 0.5


def overlay(image_hw3: np.ndarray, heat_hw: np.ndarray) -> np.ndarray:
    """Red where the alarm is raised, and yellow where it nearly is. The colours mean the same in every image."""
    opacity_hw1 = (MOST_OPAQUE * (heat_hw[..., None] - FAINT_FROM) / (1 - FAINT_FROM)).clip(0, MOST_OPAQUE)
    colours_hw3 = np.array([WARM, HOT], np.uint8)[(heat_hw > 1).view(np.uint8)]
    return np.rint((1 - opacity_hw1) * image_hw3 + opacity_hw1 * colours_hw3).astype(np.uint8)


def shrunk_overlay(image_hw3: np.ndarray, heat_hw: np.ndarray, side: int) -> np.ndarray:
    """Each of its pixels shows the hottest that it covers, so that a small defect stays in sight."""
    factor = -(-max(heat_hw.shape) // side)
    size = [-(-length // factor) for length in heat_hw.shape[::-1]]
    hottest_hw = cv2.dilate(heat_hw, np.ones((factor, factor), np.uint8), anchor=(0, 0))[::factor, ::factor]
    return overlay(cv2.resize(image_hw3, size, interpolation=cv2.INTER_AREA), hottest_hw)


def describe_scores(scores: Mapping[str, float], prefix: str) -> list[str]:
    """A sentence for each score that there is, the AUROC first."""
    defective = int(scores[f"{prefix}_defective_images"])
    good = int(scores[f"{prefix}_images"]) - defective
    sentences = []
    if f"{prefix}_auroc" in scores:
        sentences.append(f"The AUROC is {describe(scores, prefix, 'auroc', 'images')}. Guessing scores 50%.")
    uncounted = {name: value for name, value in scores.items() if name != f"{prefix}_images"}
    for name, sentence in (
        ("caught", f"The alarm catches {{}} of the {defective:,} defective images."),
        ("false_alarms", f"It is raised by {{}} of the {good:,} good images."),
        ("pixel_auroc", "The heat maps tell the defects' pixels from the others with an AUROC of {}."),
    ):
        if f"{prefix}_{name}" in scores:
            sentences.append(sentence.format(describe(uncounted, prefix, name)))
    return sentences


def judge(scores: Mapping[str, float], false_alarms: float) -> Verdict:
    sentences = describe_scores(scores, "val") if "val_images" in scores else []
    if "val_auroc" in scores:
        verdict = Verdict(against_guessing(scores, "val", "auroc"), sentences[0], sentences[1:])
    else:
        verdict = Verdict(
            "cannot tell", "No defective image was scored, so what the alarm catches is unknown.", sentences
        )
        verdict.advice.append("Give --eval_path with some good and some defective images, in a folder for each kind.")
    verdict.findings.append(
        f"The threshold is set so that at most {100 * false_alarms:g}% of new good images raise an alarm, on average."
    )
    if "val_auroc" in scores and "val_false_alarms" not in scores:
        verdict.findings.append(
            "The good images in the AUROC are those that it learned from, each scored by a memory without its group. "
            "To check the false alarms, give other good ones in --eval_path."
        )
    if scores.get("val_false_alarms_low", 0) > 100 * false_alarms:
        verdict.advice.append(
            "More good images raise an alarm than that. If they are of other parts, days or cameras, add such images "
            "to --data_path. If the training images show each part several times, name the parts with --group_column "
            "or --group_pattern."
        )
    if scores.get("val_caught", 100) < 90:
        verdict.advice.append(
            "To catch more, allow more --false_alarms, add good images, give a smaller --tile for small defects, or "
            "try another --init_weight."
        )
    if "test_images" in scores:
        verdict.findings.append(f"On the test split, scored once: {' '.join(describe_scores(scores, 'test'))}")
    return verdict
