"""Did the run help? The answer in plain words, from the rows of metrics.jsonl."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diptych.engine.evaluation.scores import accuracy_margin
from diptych.engine.report.comparison import Verdict
from diptych.engine.report.health import STUCK_STEPS, collapse_reason

Row = Mapping[str, Any]

# Rules of thumb. Adapting trained weights takes fewer images than learning from nothing.
FEW_IMAGES_FROM_RANDOM, FEW_IMAGES_FROM_TRAINED = 1000, 200
WAITING = 0.5  # share of the time spent waiting for the loader
WIDE_MARGIN = 4.0  # points


@dataclass(frozen=True)
class RunHistory:
    """What a verdict rests on. The counts are None if the run was killed before it could write them down."""

    training: Sequence[Row]
    scores: Sequence[Row]
    settings: Mapping[str, Any]
    images: int | None = None
    queries: int | None = None
    commonest_share: float | None = None  # what always guessing the commonest class scores, in percent

    @property
    def is_classifier(self) -> bool:
        return any("val_top1" in row for row in self.scores)

    @property
    def from_random(self) -> bool:
        return self.settings.get("init_weight") in (None, "", "random")

    @property
    def step(self) -> int:
        return max((row["step"] for row in [*self.training, *self.scores]), default=0)

    @property
    def ending(self) -> dict[str, float]:
        """Medians over the last tenth of the training rows, so that one odd batch decides nothing."""
        rows = self.training[-max(3, len(self.training) // 10) :]
        values = {key: column(rows, key) for key in ("loss", "chance_loss", "pos_cos", "neg_cos")}
        return {"step": self.step} | {key: statistics.median(found) for key, found in values.items() if found}


def column(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]


def judge(run: RunHistory) -> Verdict:
    last = run.scores[-1] if run.scores else {}
    scored = last.get("step", 0) > 0
    improved = last.get("gain", 0) > last.get("gain_margin", 0)
    reason = _collapse(run, last)
    if reason and not improved:
        verdict = _collapsed(run, reason)
    elif not scored:
        verdict = Verdict(
            "cannot tell",
            f"Too early to tell: the run stopped at step {run.step}, before its trained weights were scored.",
            advice=["Run the same command again to continue from the checkpoint."],
        )
    elif "knn_top1" in last and "gain" not in last:
        score = last.get("val_top1", last["knn_top1"])
        headline = f"The accuracy is {score:.1f}%, but the starting weights were not scored on the same images."
        verdict = Verdict("cannot tell", headline, advice=["Run knn on these weights and on the starting ones."])
    elif "gain" not in last:
        verdict = _unlabelled(run)
    else:
        verdict = _classifier(run, last) if run.is_classifier else _compared(run, last)
    if reason and improved:
        verdict.findings.append(f"Although the score rose, there is a sign of collapse: {reason}.")
    _add_shortages(verdict, run, scored)
    _add_caveats(verdict, run, last)
    return verdict


def _collapse(run: RunHistory, last: Row) -> str | None:
    if len(run.training) >= 3 and not column(run.training[-3:], "loss"):
        return "the loss is no longer a finite number"
    # A classifier of two classes may rightly squeeze its features onto a line.
    return collapse_reason(run.ending) or (None if run.is_classifier else collapse_reason(last))


def _collapsed(run: RunHistory, reason: str) -> Verdict:
    verdict = Verdict("collapsed", f"Collapsed: {reason}.", ["Do not use these weights."])
    if len(scores := column(run.scores, "knn_top1")) > 1:
        verdict.findings.append(f"kNN accuracy went from {scores[0]:.1f}% to {scores[-1]:.1f}%.")
    verdict.advice = [
        "Start again in a new folder with a tenth of --base_lr and a longer warm-up (--wp_ep).",
        "If you changed the weight decay, temperature or momentum, return to the defaults.",
        "Check in the sample views that the images are not blank or all alike.",
    ]
    return verdict


def _compared(run: RunHistory, last: Row) -> Verdict:
    gain, margin, now = last["gain"], last["gain_margin"], last["knn_top1"]
    change = f"kNN accuracy went from {now - gain:.1f}% to {now:.1f}% ({gain:+.1f} ± {margin:.1f} points)"
    if gain > margin:
        verdict = Verdict("better", f"Better than the starting weights: {change}.")
        verdict.advice.append("Train a classifier: finetune --init_weight with this folder. Compare it with random.")
        scores = column(run.scores, "knn_top1")
        if len(scores) > 2 and now - scores[len(scores) // 2] > margin / 2:
            verdict.advice.append("The score still rose in the second half, so a longer run should gain more.")
    elif gain < -margin:
        verdict = Verdict("worse", f"Worse than the starting weights: {change}.")
    else:
        verdict = Verdict("no better", f"No better than the starting weights: {change}, which is within the noise.")
    if not run.from_random:
        outcome = "beat" if gain > margin else "did not beat"
        verdict.findings.append(f"The run {outcome} the weights it started from, {run.settings['init_weight']}.")
    if gain <= margin and run.from_random:
        verdict.advice.append("Train for longer (--ep or --budget_minutes): a short run often dips before it gains.")
        verdict.advice.append("Check in the sample views that what tells your classes apart survives them.")
    elif gain <= margin:
        verdict.advice.append("Keep the starting weights and finetune those, or try again with a lower --base_lr.")
    return verdict


def _classifier(run: RunHistory, last: Row) -> Verdict:
    top1, gain, margin = last["val_top1"], last["gain"], last["gain_margin"]
    spread = accuracy_margin(top1, run.queries) if run.queries else 0.0
    score = f"{top1:.1f}% ± {spread:.1f} of {run.queries:,}" if run.queries else f"{top1:.1f}% of the"
    kind = "better" if gain > margin else "worse" if gain < -margin else "no better"
    verdict = Verdict(kind, f"The classifier labels {score} held-out images correctly.")
    if kind != "better":
        verdict.advice.append("Train for longer or at another --base_lr, or keep the starting weights and use linear.")
    verdict.findings.append(
        f"That is {kind} than the starting weights, whose nearest neighbours score {top1 - gain:.1f}% "
        f"({gain:+.1f} ± {margin:.1f} points)."
    )
    verdict.findings.append(f"With every class counted alike, the accuracy is {last['val_balanced']:.1f}%.")
    if run.commonest_share is not None and top1 - spread <= run.commonest_share:
        verdict.kind = "no better" if verdict.kind == "better" else verdict.kind
        verdict.findings.append(f"Always guessing the commonest class would score {run.commonest_share:.1f}%.")
    best = max(run.scores, key=lambda row: row.get("val_top1", 0))
    if best["val_top1"] > top1:
        verdict.findings.append(
            f"The best score was {best['val_top1']:.1f}%, at step {best['step']}. It was picked on these same images, "
            "so it is a little optimistic."
        )
    verdict.advice.append("Label new images: predict --init_weight with this folder.")
    return verdict


def _unlabelled(run: RunHistory) -> Verdict:
    headline = "No sign of collapse, but without labels this run cannot tell whether its features became more useful."
    verdict = Verdict("cannot tell", headline)
    if losses := column(run.training, "loss"):
        ending = run.ending
        chance = f"; guessing would give {ending['chance_loss']:.3g}" if "chance_loss" in ending else ""
        verdict.findings.append(f"The loss went from {losses[0]:.3g} to {ending.get('loss', losses[-1]):.3g}{chance}.")
        if "pos_cos" in ending and "neg_cos" in ending:
            verdict.findings.append(
                f"Two views of one image have a cosine of {ending['pos_cos']:.2f}, different images "
                f"{ending['neg_cos']:.2f}. The wider that gap, the better the model tells images apart."
            )
    ranks = column(run.scores, "effective_rank")
    verdict.findings.append(
        f"The effective rank went from {ranks[0]:.0f} to {ranks[-1]:.0f}. A fall is usual in a short run; "
        "only a rank near 1 means collapse."
    )
    verdict.findings.append("None of this shows that the model tells images apart by what matters to you.")
    verdict.advice = [
        "Look at the nearest neighbours below: are they more alike after training, in the way you care about?",
        "Label a few hundred images. Then run knn on these weights and on the starting ones, "
        "or give the next run --eval_path.",
    ]
    return verdict


def _add_shortages(verdict: Verdict, run: RunHistory, scored: bool) -> None:
    """Too few images or too slow a loader. It leads the verdict where nothing else explains a lack of progress."""
    shortages = []
    enough = FEW_IMAGES_FROM_RANDOM if run.from_random else FEW_IMAGES_FROM_TRAINED
    if not run.is_classifier and run.images is not None and run.images < enough:
        shortages.append(f"{run.images:,} images are few for pretraining, which seldom gains with under {enough:,}")
        public = ", or start from public weights (--init_weight timm:resnet18)" if run.from_random else ""
        verdict.advice.insert(0, f"Add images, which need no labels{public}.")
    waits = column(run.training[1:], "data_wait")  # the first row includes starting the workers
    if len(waits) >= 3 and (wait := statistics.median(waits)) > WAITING:
        shortages.append(f"the run spent {wait:.0%} of its time waiting for images")
        verdict.advice.insert(0, "Make a fast copy of the data with pack, or raise --dataloader_workers.")
    if not shortages:
        return
    sentence = ", and ".join(shortages)
    if scored and not run.is_classifier and verdict.kind in ("no better", "cannot tell"):
        verdict.findings.insert(0, verdict.headline)
        verdict.kind, verdict.headline = "starved of data", f"Starved of data: {sentence}."
    else:
        verdict.findings.append(f"{sentence[0].upper()}{sentence[1:]}.")


def _add_caveats(verdict: Verdict, run: RunHistory, last: Row) -> None:
    score, pixels = last.get("val_top1", last.get("knn_top1")), column(run.scores, "raw_pixel_knn_top1")
    if last.get("step") and score is not None and pixels and pixels[0] > score:
        verdict.findings.append(
            f"Raw pixels score higher, {pixels[0]:.1f}% by kNN on the same images: this model is not yet worth using."
        )
    if last.get("gain_margin", 0) > WIDE_MARGIN and verdict.kind in ("no better", "starved of data"):
        verdict.advice.append("Score more labelled images (--eval_images, --eval_path): a small gain would not show.")
    total = run.settings.get("max_steps")
    if total and run.step < total:
        verdict.findings.append(f"The run is unfinished, at step {run.step:,} of {total:,}.")
    if 0 < last.get("step", 0) < run.step:
        verdict.findings.append(f"The latest score is from step {last['step']:,}.")
    if last.get("step") and run.step < STUCK_STEPS and verdict.kind != "better":
        verdict.findings.append(f"{run.step} steps are too few to expect much.")
