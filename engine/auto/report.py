"""The report of a search by `auto`: is its encoder better than the best download, and what was tried?"""

import shlex
from datetime import timedelta
from pathlib import Path

import numpy as np

from diptych.engine.auto.model import SLOW_MODEL
from diptych.engine.auto.runs import plain_command
from diptych.engine.auto.selection import labels_per_class
from diptych.engine.evaluation.scores import describe_accuracy
from diptych.engine.evaluation.verdict import Verdict, images_needed, judge_difference
from diptych.engine.report import page
from diptych.engine.report.baselines import DOWNLOAD, LABELS_PLACEHOLDER
from diptych.engine.report.charts import draw_score_against_speed
from diptych.engine.results import BestEncoder
from diptych.engine.store.run.search_file import Search

# In the order in which they matter to a user who could take them instead.
BASELINES = {"download": "the best frozen download", "given": "the starting weights", "pixels": "raw pixels"}


def summarise_search(folder: Path, search: Search) -> BestEncoder:
    verdict = judge_search(folder, search)
    scores = dict(search.scores)
    if search.finished and search.models:
        model = search.models[-1]
        scores |= {name if name.startswith("test_") else f"val_{name}": value for name, value in model.scores.items()}
        scores["images_per_sec"] = model.images_per_sec
    return BestEncoder(folder, scores, verdict.headline, verdict.kind, list(search.chosen))


def write_search_report(folder: Path, search: Search) -> Verdict:
    """Call it on one rank."""
    verdict = judge_search(folder, search)
    parts = search.parts
    width = sum(search.chosen[part.name] * part.width for part in parts)
    facts = {"time": str(timedelta(seconds=round(search.seconds))), "budget": f"{search.given['budget_minutes']:g} min"}
    if search.finished and search.models:
        facts["images per second"] = f"{search.models[-1].images_per_sec:,.0f}"
    elif parts:
        facts["features"] = f"{width:,}"
        facts["images per second"] = f"{1 / sum(1 / part.images_per_sec for part in parts):,.1f}"
    if search.scores and not search.models:
        facts["labelled images"] = f"{len(search.probe['labels']):,}"
    page.write_page(
        folder / page.FILE_NAME,
        "search.html",
        verdict,
        name=search.given.get("exp_name") or folder.resolve().name,
        facts=facts,
        search=search,
        speed_chart=_speed_chart(search),
        shares={part.name: search.chosen[part.name] * part.width / width for part in parts},
        commands={name: plain_command(training.flags) for name, training in search.trainings.items()},
    )
    return verdict


def judge_search(folder: Path, search: Search) -> Verdict:
    if not search.finished:
        return Verdict("cannot tell", "The search is not finished.", advice=["Run the same command again to go on."])
    if search.models:
        verdict = _with_a_model(search)
    else:
        verdict = _with_labels(search) if search.scores else _without_labels(folder)
    encoder = "slow model's encoder" if len(search.models) > 1 else "encoder"
    verdict.findings.append(f"The {encoder} is made of: {'; '.join(part.title for part in search.parts)}.")
    if not any(candidate.kind == "download" for candidate in search.candidates):
        verdict.findings.append("No download was tried, so one may well be better.")
    uses = "predict, export or load_model" if search.models else "embed, linear or export"
    verdict.advice.append(f"Use it: give --init_weight {shlex.quote(str(folder))} to {uses}.")
    return verdict


def _with_a_model(search: Search) -> Verdict:
    *slower, model = search.models
    speed = f"It reads {model.images_per_sec:,.0f} images a second here"
    verdict = Verdict(model.outcome, f"{model.headline} {speed}.", list(model.findings))
    if model.images_per_sec < (wanted := search.given.get("min_speed", 0)):
        verdict.headline = f"{verdict.headline[:-1]}, which is short of the {wanted:g} that were asked for."
    for slow in slower:
        verdict.findings += [
            f"It is {model.title} that has learned from a slow model, and is "
            f"{model.images_per_sec / slow.images_per_sec:,.1f} times as fast.",
            f"The slow model is in {SLOW_MODEL}. {slow.headline}",
        ]
    return verdict


def _speed_chart(search: Search) -> str | None:
    models = [model for model in search.models if model.scores]
    if not models:
        return None
    ends = ("", "_low", "_high")
    points = [(model.images_per_sec, *(model.scores[model.score_name + end] for end in ends)) for model in models]
    tried = [(one.images_per_sec, one.score) for one in search.candidates if one.score and one.images_per_sec]
    return draw_score_against_speed(points, tried, search.given.get("min_speed"))


def _without_labels(folder: Path) -> Verdict:
    compare = ["diptych", "compare", "--data_path", LABELS_PLACEHOLDER, "--init_weight", str(folder), DOWNLOAD]
    return Verdict(
        "cannot tell",
        "Without labels the search could not check its result. It took the plan that is best on Diptych's benchmark.",
        advice=[f"Label 30 images a class, and then: {shlex.join([*compare, '--out', 'compare.html'])}"],
    )


def _with_labels(search: Search) -> Verdict:
    scores = search.scores
    count = len(search.probe["labels"])
    kinds = [kind for kind in BASELINES if f"{kind}_top1" in scores]
    outcomes = {kind: judge_difference(scores[f"{kind}_gain"], scores[f"{kind}_margin"], count) for kind in kinds}

    def beside(kind: str) -> str:
        gain, margin = scores[f"{kind}_gain"], scores[f"{kind}_margin"]
        return (
            f"{scores['few_label_top1']:.1f}% against {scores[f'{kind}_top1']:.1f}% ({gain:+.1f} ± {margin:.1f} points)"
        )

    rival = max(kinds, key=lambda kind: scores[f"{kind}_top1"])
    only_a_download = [part.kind for part in search.parts] == ["download"]
    if outcomes["pixels"] == "worse":
        verdict = Verdict("worse", f"Worse than raw pixels: {beside('pixels')}. Do not use this encoder.")
    elif only_a_download:
        verdict = Verdict("no better", f"Use the download: nothing beat {search.parts[0].title}, which this is.")
    elif outcomes[rival] == "too few labels":
        needed = images_needed(scores[f"{rival}_gain"], scores[f"{rival}_margin"], count)
        headline = f"Too few labels to tell it from {BASELINES[rival]}: {beside(rival)}."
        verdict = Verdict("too few labels", f"{headline} About {needed:,} labelled images would do.")
    else:
        use_it = " Use the download." if rival == "download" and outcomes[rival] != "better" else ""
        verdict = Verdict(
            outcomes[rival], f"{outcomes[rival].capitalize()} than {BASELINES[rival]}: {beside(rival)}.{use_it}"
        )
    if "few_label_constant_top1" in scores:
        verdict.findings.append(describe_accuracy(scores, "few_label", "images"))
    verdict.findings += [f"Beside {BASELINES[kind]}: {beside(kind)}." for kind in kinds]
    per_class = labels_per_class(np.array(search.probe["labels"]))
    verdict.findings.append(
        f"These are accuracies of a linear classifier on {per_class} labels a class. Each of the {count:,} images was "
        "scored by parts that were chosen without it."
    )
    return verdict
