"""The linear command: a linear classifier on frozen features, its score, and its report."""

import dataclasses
import functools
import logging
from pathlib import Path

import numpy as np
import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags, to_plain
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.targets import read_classes
from diptych.engine.commands import eval_results
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import ScoringSplit, data_settings, groups_of, split_for_scoring
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.inference.building import PIXELS, load_frozen, open_weights, standalone
from diptych.engine.inference.model import Model
from diptych.engine.report import page
from diptych.engine.results import Scores
from diptych.engine.store.outputs import Output, never_replaced
from diptych.engine.store.run import config_file, search_file
from diptych.engine.store.weights import seeing_whole_images
from diptych.engine.store.weights.base import SETTINGS
from diptych.engine.store.weights.model_file import write_model
from diptych.engine.tasks import task_of
from diptych.engine.tasks.classes import report
from diptych.engine.tasks.classes.linear import LinearClassifier, fit_linear

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    classifier = [Output(Path(asked["out"]), never_replaced)] if "out" in asked else []
    return classifier + _report_pages(asked) + eval_results.outputs(asked)


def run(asked: UserFlags) -> Scores:
    weights = open_weights(asked["init_weight"])
    out = Path(asked["out"]) if "out" in asked else None
    if out and weights is PIXELS:
        raise UserError("Raw pixels are a baseline, with no network to save. Leave out --out, or give other weights.")
    data, seed = data_settings(asked), asked.or_default("seed")
    split = split_for_scoring(read_classes(data), data, seed, may_cross_validate=True)
    flags = seeing_whole_images(asked, weights)
    if out:  # then the encoder that is scored is built from the very weights that are saved
        weights = standalone(flags, weights, split.train)
        flags = {name: value for name, value in flags.items() if name not in SETTINGS}
    model = load_frozen(flags, weights, split.train)
    classifier = fit_linear(model, split, asked.get("exp_dir"))
    log.info(f"The weight decay is {classifier.decay:g}. It was chosen on the training images alone.")
    weights = classifier.on(weights)
    if out:
        dist.on_master(lambda: write_model(out, weights))

    scored = (split.val or split.train).subset(classifier.scored_indices_n)
    found, recalls = _score(classifier, scored, cross_validated=split.val is None)
    task = task_of(weights)
    on_test = scores.prefixed("test", task.score(task.with_head(model, weights), split.test)) if split.test else {}
    model.release()
    metrics = model.predictor.finish("linear", found) | on_test | {"effective_rank": classifier.effective_rank}
    verdict = _judge(metrics, recalls, split, out)
    verdict.findings += classifier.findings
    for sentence in (verdict.headline, *verdict.findings):
        log.info(printable(sentence))
    pages = [output.path for output in _report_pages(asked)]
    for path in pages:
        dist.on_master(functools.partial(_write_report, path, asked, verdict, split, classifier, scored, model))
        log.info(f"Wrote {path}")
    if out:
        log.info(f"Wrote the classifier to {out}. Give it to predict, export or load_model.")

    details = {"train_images": classifier.train_images, "val_images": found.get("images", 0)}
    choices = {
        "rate": classifier.decay,
        "seed": seed,
        "labels_per_class": data.labels_per_class,
        "out": asked.get("out"),
    }
    eval_results.record("linear", asked, metrics, details | {"cross_validated": bool(split.folds)} | choices)
    return Scores.of("linear", metrics, recalls=recalls, path=out, report=next(iter(pages), None))


def _report_pages(asked: UserFlags) -> list[Output]:
    """Beside the classifier, and in --exp_dir. A run or a search in that folder keeps its own report."""
    pages = []
    if "out" in asked:
        pages.append(Output(Path(asked["out"]).with_name(f"{Path(asked['out']).stem}_report.html"), page.is_own))
    if "exp_dir" in asked:
        is_taken = any(Path(asked["exp_dir"], file.FILE_NAME).exists() for file in (config_file, search_file))
        pages.append(Output(Path(asked["exp_dir"], "linear_" * is_taken + page.FILE_NAME), page.is_own, "--exp_dir"))
    return pages


def _score(classifier: LinearClassifier, scored: Source, cross_validated: bool) -> tuple[Metrics, dict[str, float]]:
    """The scores, and each class's recall."""
    if classifier.logits_nc is None:
        return {}, {}
    ranked_nk, labels_n = scores.top_classes(classifier.logits_nc), torch.from_numpy(scored.labels).long()
    found = scores.classification_scores(ranked_nk, labels_n, groups_of(scored), cross_validated)
    return found, scores.recalls(ranked_nk[:, 0], labels_n, scored.classes)


def _judge(metrics: Metrics, recalls: dict[str, float], split: ScoringSplit, out: Path | None) -> Verdict:
    if split.no_score:
        verdict = Verdict("cannot tell", split.no_score)
    else:
        verdict = report.judge_accuracy(metrics, "linear", len(split.folds))
        verdict.findings.append(f"The weakest classes: {scores.describe_weakest(recalls, 'recall', 5)}.")
    if split.test:
        verdict.findings.append(
            f"On the test split, scored once: {scores.describe(metrics, 'test', 'top1', 'images')}."
        )
    verdict.advice.append(
        f"Use it on new images: give {out} to predict, export or load_model." if out else "Save it with --out."
    )
    return verdict


def _write_report(
    path: Path,
    asked: UserFlags,
    verdict: Verdict,
    split: ScoringSplit,
    classifier: LinearClassifier,
    scored: Source,
    model: Model,
) -> None:
    data = {}
    if (logits_nc := classifier.logits_nc) is not None:
        mistakes = report.surest_mistakes(logits_nc, torch.from_numpy(scored.labels), torch.arange(len(scored)))
        data = report.report_data(scored, logits_nc.argmax(1).numpy(), mistakes, model.predictor.pixel_format)
    facts = {
        "encoder": asked["init_weight"],
        "training images": f"{classifier.train_images:,}",
        "classes": f"{len(np.unique(split.train.labels)):,}",
        "weight decay": f"{classifier.decay:g}",
    }
    page.write_page(
        path,
        "run.html",
        dataclasses.replace(verdict, findings=verdict.findings + split.notes),
        report.REPORT.folder,
        name=", ".join(asked["data_path"]),
        facts=facts,
        data=data,
        settings=to_plain({**vars(model.inputs), **asked}),
    )
