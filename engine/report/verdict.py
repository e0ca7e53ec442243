"""What the verdicts of all runs share: collapse, a run that is not scored yet, and what to know beside the score."""

import statistics
from collections.abc import Callable

from diptych.engine.evaluation.scores import describe
from diptych.engine.evaluation.verdict import GAIN_THAT_MATTERS, Verdict
from diptych.engine.report.health import STUCK_STEPS, collapse_reason
from diptych.engine.report.history import Row, RunHistory, column

WAITING = 0.5  # share of the time spent waiting for the loader
PACK_ADVICE = "Make a fast copy of the data with pack, or raise --dataloader_workers."


def judge_model(run: RunHistory, name: str, judge_scores: Callable[[Row], Verdict]) -> Verdict:
    """For a run that learns from labels. `judge_scores` gets those of the weights that the folder stands for."""
    last, shipped = run.last_scores, run.headline_row(f"val_{name}")
    if run.no_score and last.get("step"):
        verdict = Verdict("cannot tell", run.no_score)
    elif last.get("step") and f"val_{name}" in last:
        verdict = judge_scores({"val_images": run.queries, **shipped})
    else:
        verdict = too_early(run)
    if reason := training_collapse(run):
        if verdict.kind == "better" or shipped.get("step") != last.get("step"):
            verdict.findings.append(f"The last steps show a sign of collapse: {reason}.")
        else:
            verdict = collapsed(run, reason)
    if "best_step" not in last and shipped.get("step") != last.get("step"):
        verdict.findings.append(
            f"That is the score of best.pth, from step {shipped['step']}. It was picked on these same images, so it is "
            "a little optimistic."
        )
    if f"test_{name}" in last:
        verdict.findings.append(f"On the test split, scored once: {describe(last, 'test', name, 'images')}.")
    if waiting := describe_waiting(run):
        verdict.findings.append(f"{waiting.capitalize()}.")
        verdict.advice.insert(0, PACK_ADVICE)
    verdict.advice.append("Use it on new images: give this folder to predict, export or load_model.")
    add_caveats(verdict, run)
    return verdict


def against_guessing(scores: Row, prefix: str, name: str) -> str:
    """The outcome of a score beside that of the simplest guess."""
    key, guess = f"{prefix}_{name}", scores[f"{prefix}_constant_{name}"]
    if scores.get(f"{key}_low", scores[key] - GAIN_THAT_MATTERS) > guess:
        return "better"
    return "no better" if scores.get(f"{key}_high", guess) < guess + GAIN_THAT_MATTERS else "too few labels"


def too_early(run: RunHistory) -> Verdict:
    return Verdict(
        "cannot tell",
        f"Too early to tell: the run stopped at step {run.step}, before its trained weights were scored.",
        advice=["Run the same command again to continue from the checkpoint."],
    )


def training_collapse(run: RunHistory) -> str | None:
    """Why the last training rows show collapse, as a clause."""
    if len(run.training) >= 3 and not column(run.training[-3:], "loss"):
        return "the loss is no longer a finite number"
    return collapse_reason(run.ending)


def collapsed(run: RunHistory, reason: str) -> Verdict:
    verdict = Verdict("collapsed", f"Collapsed: {reason}.", ["Do not use these weights."])
    if len(scores := column(run.scores, "knn_top1")) > 1:
        verdict.findings.append(f"kNN accuracy went from {scores[0]:.1f}% to {scores[-1]:.1f}%.")
    verdict.advice = [
        "Start again in a new folder with a tenth of --base_lr and a longer warm-up (--wp_ep).",
        "If you changed the weight decay, temperature or momentum, return to the defaults.",
        "Check in the sample views that the images are not blank or all alike.",
    ]
    return verdict


def describe_waiting(run: RunHistory) -> str | None:
    """A clause, if the loader was too slow."""
    waits = column(run.training[1:], "data_wait")  # the first row includes starting the workers
    if len(waits) >= 3 and (wait := statistics.median(waits)) > WAITING:
        return f"the run spent {wait:.0%} of its time waiting for images"
    return None


def add_caveats(verdict: Verdict, run: RunHistory) -> None:
    last = run.last_scores
    verdict.findings += run.notes
    total = run.settings.get("max_steps")
    if total and run.step < total:
        verdict.findings.append(f"The run is unfinished, at step {run.step:,} of {total:,}.")
    if 0 < last.get("step", 0) < run.step:
        verdict.findings.append(f"The latest score is from step {last['step']:,}.")
    if last.get("step") and run.step < STUCK_STEPS and verdict.kind != "better":
        verdict.findings.append(f"{run.step} steps are too few to expect much.")
