"""The verdicts on a classifier and on a segmenter.

Each headline gives the last step's score, which chose nothing. A higher one that picked best.pth is marked as such.
"""

from diptych.engine.evaluation.scores import accuracy_margin, describe_weakest
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.baselines import START, Baseline, hardest, too_few_labels
from diptych.engine.report.history import Row, RunHistory

LEAD_OVER_CONSTANT = 5.0  # points of mIoU; a rule of thumb
WEAKEST = 5


def judge_classifier(run: RunHistory, last: Row, baselines: dict[str, Baseline]) -> Verdict:
    top1 = last["val_top1"]
    spread = accuracy_margin(top1, run.queries) if run.queries else 0.0
    score = f"{top1:.1f}% ± {spread:.1f} of {run.queries:,}" if run.queries else f"{top1:.1f}% of the"
    scored = (
        f"images correctly, cross-validated in {last['folds']} folds"
        if "folds" in last
        else "held-out images correctly"
    )
    labels = f"classifier labels {score} {scored}"
    deciding = hardest(baselines)
    rival = "a linear head" if run.has_linear_start and deciding is baselines.get(START) else deciding.name
    if deciding.outcome == "better":
        verdict = Verdict("better", f"The {labels}.")
    elif deciding.outcome != "too few labels":
        verdict = Verdict(deciding.outcome, f"{deciding.outcome.capitalize()} than {rival}: the {labels}.")
        verdict.advice.append("Train for longer or at another --base_lr, or keep the starting weights and use linear.")
    elif rival != deciding.name:
        verdict = Verdict(deciding.outcome, f"The {labels}. That is too close to tell from {rival}.")
    else:
        verdict = too_few_labels(deciding, f"the {labels}")
    verdict.findings.append(f"With every class counted alike, the accuracy is {last['val_balanced']:.1f}%.")
    if run.commonest_share is not None and top1 - spread <= run.commonest_share:
        verdict.kind = "no better" if verdict.kind == "better" else verdict.kind
        verdict.findings.append(f"Always guessing the commonest class would score {run.commonest_share:.1f}%.")
    verdict.findings += _about_the_best(run, last, "val_top1")
    verdict.advice.append("Label new images: predict --init_weight with this folder.")
    return verdict


def judge_segmenter(run: RunHistory, last: Row) -> Verdict:
    count = f"{run.queries:,}" if run.queries else "the"
    verdict = Verdict("better", f"The segmenter's mIoU is {last['val_miou']:.1f}% on {count} held-out images.")
    if last["val_miou"] < last["val_constant_miou"] + LEAD_OVER_CONSTANT:
        verdict.kind = "no better"
        verdict.advice.append("Train for longer, start from a download, and check that the masks fit their images.")
    ious = {name.removeprefix("val_iou_"): value for name, value in last.items() if name.startswith("val_iou_")}
    verdict.findings = [
        f"Giving every pixel the commonest class would score {last['val_constant_miou']:.1f}%.",
        f"{last['val_pixel_accuracy']:.1f}% of the pixels get the right class.",
        f"The IoU of the classes, the weakest first: {describe_weakest(ious, WEAKEST)}",
        *_about_the_best(run, last, "val_miou"),
    ]
    verdict.advice.append("Draw the masks of new images: predict --init_weight with this folder.")
    return verdict


def _about_the_best(run: RunHistory, last: Row, score: str) -> list[str]:
    candidates = [row for row in run.scores if score in row and (row["step"] or run.has_linear_start)]
    best = max(candidates, key=lambda row: row[score])
    if best["step"] == last["step"]:
        return []
    return [
        f"This folder stands for best.pth, from step {best['step']}, which scored {best[score]:.1f}%. It was picked on "
        "these same images, so that is a little optimistic. The score above is that of last.pth."
    ]
