"""The linear command: a linear head on frozen features, its score, and its report. The targets choose the task."""

import dataclasses
import functools
import logging
from pathlib import Path

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags, to_plain
from diptych.data.skipped import printable
from diptych.data.targets import target_kind
from diptych.engine.commands import eval_results
from diptych.engine.evaluation.scores import describe, prefixed
from diptych.engine.evaluation.splits import data_settings
from diptych.engine.inference.building import PIXELS, load_frozen, open_weights, standalone
from diptych.engine.inference.model import Model
from diptych.engine.report import page
from diptych.engine.results import Scores
from diptych.engine.store.outputs import Output, never_replaced
from diptych.engine.store.run import config_file, search_file
from diptych.engine.store.weights import seeing_whole_images
from diptych.engine.store.weights.base import SETTINGS
from diptych.engine.store.weights.model_file import write_model
from diptych.engine.tasks import task_for_target
from diptych.engine.tasks.shared.linear_model import LinearModel
from diptych.engine.tasks.shared.model_task import ModelTask

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    model = [Output(Path(asked["out"]), never_replaced)] if "out" in asked else []
    return model + _report_pages(asked) + eval_results.outputs(asked)


def run(asked: UserFlags) -> Scores:
    weights = open_weights(asked["init_weight"])
    out = Path(asked["out"]) if "out" in asked else None
    if out and weights is PIXELS:
        raise UserError("Raw pixels are a baseline, with no network to save. Leave out --out, or give other weights.")
    data, seed = data_settings(asked), asked.or_default("seed")
    task = task_for_target(target_kind(data))
    task.open_splits(data, seed)
    split = task.splits
    flags = seeing_whole_images(asked, weights)
    if out:  # then the encoder that is scored is built from the very weights that are saved
        weights = standalone(flags, weights, split.train)
        flags = {name: value for name, value in flags.items() if name not in SETTINGS}
    model = load_frozen(flags, weights, split.train)
    linear = task.fit_linear(model, weights, asked.get("exp_dir"))
    log.info(f"The weight decay is {linear.decay:g}. It was chosen on the training images alone.")
    if out:
        dist.on_master(lambda: write_model(out, linear.weights))

    on_test = prefixed("test", task.score(task.with_head(model, linear.weights), split.test)) if split.test else {}
    model.release()
    metrics = model.predictor.finish("linear", linear.scores) | on_test | {"effective_rank": linear.effective_rank}
    verdict, score_name = linear.verdict, str(task.report.best_by).removeprefix("val_")
    if on_test:
        verdict.findings.append(f"On the test split, scored once: {describe(metrics, 'test', score_name, 'images')}.")
    verdict.advice.append(
        f"Use it on new images: give {out} to predict, export or load_model." if out else "Save it with --out."
    )
    for sentence in (verdict.headline, *verdict.findings):
        log.info(printable(sentence))
    pages = [output.path for output in _report_pages(asked)]
    for path in pages:
        dist.on_master(functools.partial(_write_report, path, asked, task, linear, model))
        log.info(f"Wrote {path}")
    if out:
        log.info(f"Wrote the {linear.noun} to {out}. Give it to predict, export or load_model.")

    details = {"train_images": linear.train_images, "val_images": linear.scores.get("images", 0)}
    choices = {"rate": linear.decay, "seed": seed, "labels_per_class": data.labels_per_class, "out": asked.get("out")}
    eval_results.record("linear", asked, metrics, details | {"cross_validated": bool(split.folds)} | choices)
    said = {"headline": verdict.headline, "outcome": verdict.kind, "findings": verdict.findings}
    files = {"path": out, "report": next(iter(pages), None)}
    return Scores.of("linear", metrics, score_name, recalls=linear.recalls, **files, **said)


def _report_pages(asked: UserFlags) -> list[Output]:
    """Beside the model, and in --exp_dir. A run or a search in that folder keeps its own report."""
    pages = []
    if "out" in asked:
        pages.append(Output(Path(asked["out"]).with_name(f"{Path(asked['out']).stem}_report.html"), page.is_own))
    if "exp_dir" in asked:
        is_taken = any(Path(asked["exp_dir"], file.FILE_NAME).exists() for file in (config_file, search_file))
        pages.append(Output(Path(asked["exp_dir"], "linear_" * is_taken + page.FILE_NAME), page.is_own, "--exp_dir"))
    return pages


def _write_report(path: Path, asked: UserFlags, task: ModelTask, linear: LinearModel, model: Model) -> None:
    facts = {"encoder": asked["init_weight"], "training images": f"{linear.train_images:,}"}
    page.write_page(
        path,
        "run.html",
        dataclasses.replace(linear.verdict, findings=linear.verdict.findings + task.splits.notes),
        task.report.folder,
        name=", ".join(asked["data_path"]),
        facts=facts | linear.facts | {"weight decay": f"{linear.decay:g}"},
        data=linear.report_data(),
        settings=to_plain({**vars(model.inputs), **asked}),
    )
