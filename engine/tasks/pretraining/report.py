"""Did pretraining help? The answer in plain words, from the rows of metrics.jsonl."""

from diptych.engine.evaluation.scores import describe
from diptych.engine.evaluation.verdict import Verdict, is_download
from diptych.engine.report import verdict as shared
from diptych.engine.report.baselines import (
    PIXELS,
    START,
    Baseline,
    compare_command,
    describe_baseline,
    find_baselines,
    hardest,
    too_few_labels,
)
from diptych.engine.report.charts import ACCURACY
from diptych.engine.report.health import best_row, collapse_reason
from diptych.engine.report.history import Row, RunHistory, column
from diptych.engine.report.run_page import TaskReport
from diptych.engine.store.run.checkpoint import BEST_ENCODER

# Rules of thumb. Adapting trained weights takes fewer images than learning from nothing.
FEW_IMAGES_FROM_RANDOM, FEW_IMAGES_FROM_TRAINED = 1000, 200


def judge(run: RunHistory) -> Verdict:
    last = run.last_scores
    scored = last.get("step", 0) > 0
    baselines = find_baselines(run, last)
    outcomes = {name: baseline.outcome for name, baseline in baselines.items()}
    improved = outcomes.get(START) == "better" and outcomes.get(PIXELS) != "worse"
    reason = shared.training_collapse(run) or collapse_reason(last)
    if reason and not improved:
        verdict = shared.collapsed(run, reason)
        verdict.headline += " Worse than raw pixels." * (outcomes.get(PIXELS) == "worse")
    elif not scored:
        verdict = shared.too_early(run)
    elif "knn_top1" not in last:
        verdict = _unlabelled(run)
    elif START not in baselines and outcomes.get(PIXELS) != "worse":
        headline = (
            f"The accuracy is {last['knn_top1']:.1f}%, but the starting weights were not scored on the same images."
        )
        verdict = Verdict("cannot tell", headline, advice=["Run compare on these weights and the starting ones."])
    else:
        verdict = _beside_baselines(run, last, baselines)
    if scored and "knn_constant_top1" in last:
        verdict.findings.append(
            f"kNN accuracy is {describe(last, 'knn', 'top1')}. Always guessing the commonest class scores "
            f"{last['knn_constant_top1']:.1f}%."
        )
    verdict.findings += map(describe_baseline, baselines.values())
    if reason and improved:
        verdict.findings.append(f"Although the score rose, there is a sign of collapse: {reason}.")
    _add_shortages(verdict, run, scored)
    _prefer_the_start(verdict, run, outcomes.get(START))
    _point_to_the_best(verdict, run, last)
    shared.add_caveats(verdict, run)
    if scored and verdict.kind != "collapsed":
        verdict.commands = compare_command(run, learns_from_labels=False)
    return verdict


REPORT = TaskReport(judge, [ACCURACY])


def _beside_baselines(run: RunHistory, last: Row, baselines: dict[str, Baseline]) -> Verdict:
    now = last["knn_top1"]
    deciding = hardest(baselines)
    shown = list(baselines.values()) if deciding.outcome == "better" else [deciding]
    figures = f"kNN accuracy is {now:.1f}%, against {' and '.join(baseline.figures for baseline in shown)}"
    if deciding.outcome == "too few labels":
        return too_few_labels(deciding, figures)
    names = " and ".join(baseline.name for baseline in shown)
    verdict = Verdict(deciding.outcome, f"{deciding.outcome.capitalize()} than {names}: {figures}.")
    if deciding.outcome == "better":
        verdict.advice.append("Train a classifier: linear or finetune, with this folder as --init_weight.")
        scores = column(run.scores, "knn_top1")
        if len(scores) > 2 and now - scores[len(scores) // 2] > deciding.margin / 2:
            verdict.advice.append("The score still rose in the second half, so a longer run should gain more.")
    elif run.from_random or deciding.name == PIXELS:
        verdict.advice.append("Train for longer (--ep or --budget_minutes): a short run often dips before it gains.")
        verdict.advice.append("Check in the sample views that what tells your classes apart survives them.")
    else:
        verdict.advice.append("Finetune the starting weights, or try again with a lower --base_lr.")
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
        "Label a few hundred images. Then run compare, as below, or give the next run --eval_path.",
    ]
    return verdict


def _add_shortages(verdict: Verdict, run: RunHistory, scored: bool) -> None:
    """Too few images or too slow a loader. It leads the verdict where nothing else explains a lack of progress."""
    shortages = []
    enough = FEW_IMAGES_FROM_RANDOM if run.from_random else FEW_IMAGES_FROM_TRAINED
    if run.images is not None and run.images < enough:
        shortages.append(f"{run.images:,} images are few for pretraining, which seldom gains with under {enough:,}")
        public = ", or start from public weights (--init_weight timm:resnet18)" if run.from_random else ""
        verdict.advice.insert(0, f"Add images, which need no labels{public}.")
    if waiting := shared.describe_waiting(run):
        shortages.append(waiting)
        verdict.advice.insert(0, shared.PACK_ADVICE)
    if not shortages:
        return
    sentence = ", and ".join(shortages)
    if scored and verdict.kind in ("no better", "cannot tell"):
        verdict.findings.insert(0, verdict.headline)
        verdict.kind, verdict.headline = "starved of data", f"Starved of data: {sentence}."
    else:
        verdict.findings.append(f"{sentence[0].upper()}{sentence[1:]}.")


def _prefer_the_start(verdict: Verdict, run: RunHistory, outcome: str | None) -> None:
    """Trained weights that the run did not beat are the ones to use, and the headline says so."""
    if run.from_random or outcome == "better" or (outcome is None and verdict.kind != "collapsed"):
        return
    start = run.settings["init_weight"]
    choice = f"use the download, {start}" if is_download(start) else f"keep the starting weights, {start}"
    if verdict.kind != "too few labels":
        verdict.headline = f"{choice[0].upper()}{choice[1:]}. {verdict.headline}"
    else:
        verdict.headline += f" Until then, {choice}."


def _point_to_the_best(verdict: Verdict, run: RunHistory, last: Row) -> None:
    if run.from_random or not run.folder or not (run.folder / BEST_ENCODER).exists():
        return
    if 0 < (best := best_row(run.scores))["step"] < last["step"]:
        verdict.advice.append(
            f"Step {best['step']:,} scored best, {best['knn_top1']:.1f}%. That is a little optimistic, since it was "
            f"picked on these images. To use it, give --init_weight {run.folder / BEST_ENCODER}"
        )
