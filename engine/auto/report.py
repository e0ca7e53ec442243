"""The report of a search by `auto`: is its encoder better than the best download, and what was tried?"""

import shlex
from datetime import timedelta
from pathlib import Path

import numpy as np

from diptych.engine.auto.runs import plain_command
from diptych.engine.auto.selection import labels_per_class
from diptych.engine.evaluation.scores import describe_accuracy
from diptych.engine.evaluation.verdict import Verdict, images_needed, judge_difference
from diptych.engine.report import page
from diptych.engine.report.baselines import DOWNLOAD, LABELS_PLACEHOLDER
from diptych.engine.results import BestEncoder
from diptych.engine.store.run.search_file import Search

# In the order in which they matter to a user who could take them instead.
BASELINES = {"download": "the best frozen download", "given": "the starting weights", "pixels": "raw pixels"}


def summarise_search(folder: Path, search: Search) -> BestEncoder:
    verdict = judge_search(folder, search)
    return BestEncoder(folder, search.scores, verdict.headline, verdict.kind, list(search.chosen))


def write_search_report(folder: Path, search: Search) -> Verdict:
    """Call it on one rank."""
    verdict = judge_search(folder, search)
    parts = search.parts
    width = sum(search.chosen[part.name] * part.width for part in parts)
    facts = {"time": str(timedelta(seconds=round(search.seconds))), "budget": f"{search.given['budget_minutes']:g} min"}
    if parts:
        facts["features"] = f"{width:,}"
        facts["images per second"] = f"{1 / sum(1 / part.images_per_sec for part in parts):,.1f}"
    if search.scores:
        facts["labelled images"] = f"{len(search.probe['labels']):,}"
    page.write_page(
        folder / page.FILE_NAME,
        "search.html",
        verdict,
        name=search.given.get("exp_name") or folder.resolve().name,
        facts=facts,
        search=search,
        shares={part.name: search.chosen[part.name] * part.width / width for part in parts},
        commands={name: plain_command(training.flags) for name, training in search.trainings.items()},
    )
    return verdict


def judge_search(folder: Path, search: Search) -> Verdict:
    if not search.chosen:
        return Verdict("cannot tell", "The search is not finished.", advice=["Run the same command again to go on."])
    verdict = _with_labels(search) if search.scores else _without_labels(folder)
    verdict.findings.append(f"The encoder is made of: {'; '.join(part.title for part in search.parts)}.")
    if not any(candidate.kind == "download" for candidate in search.candidates):
        verdict.findings.append("No download was tried, so one may well be better.")
    verdict.advice.append(f"Use it: give --init_weight {shlex.quote(str(folder))} to embed, linear or export.")
    return verdict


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
