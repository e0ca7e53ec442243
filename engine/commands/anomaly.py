"""The anomaly command: an alarm that is learned from good images alone, its scores, and its report."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags, to_plain
from diptych.data.masks.legend import Legend
from diptych.data.masks.survey import MASK_FLAGS, survey_masks
from diptych.data.pixels import to_preview
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.commands import eval_results
from diptych.engine.evaluation.scores import prefixed
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.building import PIXELS, open_weights
from diptych.engine.inference.model import Model
from diptych.engine.report import page
from diptych.engine.report.pictures import LARGE_THUMBNAIL, whole_thumbnail
from diptych.engine.results import AlarmScores, AnomalyAnswer
from diptych.engine.store.outputs import Output, never_replaced
from diptych.engine.store.weights.model_file import write_model
from diptych.engine.tasks import task_of
from diptych.engine.tasks.anomalies import answers, report
from diptych.engine.tasks.anomalies.fitting import Fitted, PatchReader, fit
from diptych.engine.tasks.anomalies.targets import GoodAndDefective, is_defective, read_good_images
from diptych.engine.tasks.anomalies.task import ScoredSide, load_backbone, score_side
from diptych.engine.tasks.anomalies.threshold import require_enough

log = logging.getLogger("diptych")

SHOWN = 6  # images in each row of the report
NAMED_SUSPECTS = 10


def outputs(asked: UserFlags) -> list[Output]:
    if "out" not in asked:
        return eval_results.outputs(asked)
    out = Path(asked["out"])
    return [Output(out, never_replaced), Output(_report_path(out), page.is_own), *eval_results.outputs(asked)]


def run(asked: UserFlags) -> AlarmScores:
    weights, false_alarms = open_weights(asked["init_weight"]), asked.or_default("false_alarms")
    if weights is PIXELS:
        raise UserError(
            "Raw pixels have no patch features to compare. Give other weights, such as hf:facebook/dinov2-small."
        )
    images = read_good_images(asked.section(DataSettings), asked.or_default("good_class"))
    good = images.good
    require_enough(groups_of(good), false_alarms)
    legend = _read_masks(images, asked)

    model, weights, window = load_backbone(asked, weights, good)
    seed = asked.or_default("seed")
    fitted = fit(PatchReader(model, good, window), np.arange(len(good)), groups_of(good), false_alarms, seed)
    model.predictor.samples += len(fitted.scores)
    weights = dataclasses.replace(
        weights,
        task="anomalies",
        head={name: tensor.cpu() for name, tensor in fitted.memory.state_dict().items()},
        extras=answers.to_extras(window, images.good_classes, false_alarms),
    )
    out = Path(asked["out"]) if "out" in asked else None
    if out:
        dist.on_master(lambda: write_model(out, weights))

    model = task_of(weights).with_head(model, weights)
    learned = (good.subset([*fitted.scores]), np.array([*fitted.scores.values()]))
    val, test = (score_side(model, side, legend, learned) if side else None for side in (images.val, images.test))
    scores = model.predictor.finish("val", val.found if val else {}) | prefixed("test", test.found if test else {})
    verdict, suspects = report.judge(scores, false_alarms), [good.name(index) for index in fitted.suspects]
    if suspects:
        verdict.findings.append(
            f"{len(suspects):,} of the good images are far from all the others, and were left out. Check them: "
            f"{', '.join(suspects[:NAMED_SUSPECTS])}{', ...' * (len(suspects) > NAMED_SUSPECTS)}. If they are good, "
            "add more like them, since such images raise an alarm."
        )
    for sentence in (verdict.headline, *verdict.findings, *verdict.advice):
        log.info(printable(sentence))
    if out:
        verdict.advice.append(f"Use it on new images: give {out} to predict, export or load_model.")
        facts = {"encoder": asked["init_weight"], "good images": f"{len(fitted.scores):,}"}
        write_page = functools.partial(
            page.write_page,
            _report_path(out),
            "run.html",
            dataclasses.replace(verdict, findings=verdict.findings + images.notes),
            report.FOLDER,
            name=", ".join(asked["data_path"]),
            facts=facts | {"groups": f"{len(np.unique(groups_of(good))):,}", "window": "{}x{}".format(*window)},
            data={"sheets": _sheets(model, good, fitted, val)},
            settings=to_plain({**vars(model.inputs), **asked}),
        )
        dist.on_master(write_page)
        log.info(f"Wrote the model to {out}, and {_report_path(out)}. Give the model to predict, export or load_model.")
    details = {"train_images": len(fitted.scores), "false_alarms": false_alarms, "seed": seed, "out": asked.get("out")}
    eval_results.record("anomaly", asked, scores, details)
    return AlarmScores(out, out and _report_path(out), scores, verdict.headline, verdict.kind, suspects)


def _report_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}_report.html")


def _read_masks(images: GoodAndDefective, asked: UserFlags) -> Legend | None:
    """Of the defects, if any have one. Collective."""
    sides = [side for side in (images.val, images.test) if side]
    if not any((side.has_mask() & is_defective(side, images.good_classes)).any() for side in sides):
        return None
    return dist.on_master(lambda: survey_masks(sides, *map(asked.get, MASK_FLAGS))[0])


def _sheets(model: Model, good: Source, fitted: Fitted, val: ScoredSide | None) -> list[dict[str, Any]]:
    """The report's rows of pictures. Collective."""
    rows: list[tuple[str, str, Source, Any]] = []
    if val:
        order_n = np.argsort(-val.scores_n)
        defective_n, good_n = order_n[val.is_defective_n[order_n]], order_n[~val.is_defective_n[order_n]]
        caught_n = np.random.default_rng(0).permutation(defective_n[val.scores_n[defective_n] > 1])
        missed_n = defective_n[val.scores_n[defective_n] <= 1][::-1]
        rows.append(("Caught", "Defective images that raise the alarm, drawn at random.", val.source, caught_n))
        rows.append(("Missed", "The defective images with the lowest scores.", val.source, missed_n))
        rows.append(("The most unusual good images", "Of those that were held out.", val.source, good_n))
    highest = sorted(fitted.scores, key=lambda index: -fitted.scores[index])
    note = "Those that were least like the other groups. Any that is defective should be taken out."
    rows.append(("The most unusual training images", note, good, highest))
    return [
        {"title": title, "note": note, "pictures": _pictures(model, source, [int(index) for index in order[:SHOWN]])}
        for title, note, source, order in rows
    ]


def _pictures(model: Model, source: Source, indices: list[int]) -> list[dict[str, Any]]:
    def draw(index: int, image_hwc: np.ndarray, answer: AnomalyAnswer) -> dict[str, Any]:
        image_hw3 = to_preview(image_hwc)
        heat = whole_thumbnail(report.shrunk_overlay(image_hw3, answer.heat_map, LARGE_THUMBNAIL))
        return {
            "name": source.name(index),
            "score": answer.score,
            "image": whole_thumbnail(image_hw3),
            "heat map": heat,
        }

    drawn = answers.answer_each(model, source, draw, indices) if indices else {}
    return [drawn[index] for index in indices if index in drawn]
