"""A saved alarm's head, its answers, and the table and overlays that `predict` writes."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.configs.settings import UserFlags
from diptych.data.pixels import to_preview
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.evaluation.scores import Metrics, prefixed
from diptych.engine.evaluation.splits import data_settings, groups_of, with_groups
from diptych.engine.inference.heads import HeatHead
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results, none_readable
from diptych.engine.results import AnomalyAnswer, PredictedAlarms
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.base import check_version
from diptych.engine.tasks.anomalies import report
from diptych.engine.tasks.anomalies.fitting import each_image
from diptych.engine.tasks.anomalies.memory import Memory, PatchFeatures
from diptych.engine.tasks.anomalies.scoring import image_scores
from diptych.engine.tasks.anomalies.targets import is_defective, plainly_good
from diptych.engine.tasks.shared.pictures import overlays_folder, plan_pictures, write_picture
from diptych.utils import spreadsheet

log = logging.getLogger("diptych")
T = TypeVar("T")

FORMAT_VERSION = 1  # of the head and its extras, and so also of what `PatchFeatures` computes


class AlarmHead(HeatHead):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        assert weights.head
        check_version(Path(weights.origin), weights.extras.get("format_version"), FORMAT_VERSION)
        self.classes, self.values = [], []
        self.window = tuple(weights.extras["window"])
        self.good_classes: list[str] = weights.extras["good_classes"]
        self.memory = Memory(**weights.head)

    def network(self, encoder: nn.Module) -> nn.Module:
        return nn.Sequential(PatchFeatures(encoder), self.memory)

    def answer(self, outputs: Results) -> AnomalyAnswer:
        heat_hw = outputs["heat_map"].to(torch.float32).numpy()
        score = float(heat_hw.max())
        return AnomalyAnswer(score, score > 1, heat_hw)


def to_extras(window: Size, good_classes: list[str], false_alarms: float) -> dict[str, Any]:
    """What the model's file holds beside its weights."""
    about = {"window": list(window), "good_classes": good_classes, "false_alarms": false_alarms}
    return {"format_version": FORMAT_VERSION, **about}


def answer_each(
    model: Model, source: Source, keep: Callable[[int, np.ndarray, AnomalyAnswer], T], indices: Sequence[int] = ()
) -> dict[int, T]:
    """What `keep` makes of each readable image's index, pixels and answer, since heat maps are large. Collective."""
    head, predictor = model.head, model.predictor
    assert isinstance(head, AlarmHead)

    def work(index: int) -> T:
        image_hwc = predictor.pixel_format.convert(source.read(index))
        return keep(index, image_hwc, head.answer(head.infer(model.encoder, predictor, image_hwc)))

    if not (found := each_image(work, indices or range(len(source)), source, predictor)):
        raise none_readable(source)
    predictor.samples += len(found)
    return found


def predict(model: Model, source: Source, asked: UserFlags) -> PredictedAlarms:
    """Collective."""
    for name in ("probabilities", "distance"):
        if asked.get(name):
            raise UserError(f"--{name} is for classifiers, and {asked['init_weight']} is an alarm. Leave it out.")
    out = Path(asked["out"]) if "out" in asked else None
    if out and dist.on_master(out.is_dir):
        check_outputs([Output(out, spreadsheet.is_sealed)], asked)
    overlays: list[Path] = []
    if asked.get("overlays"):
        if out is None:
            raise UserError("--overlays are written beside the table. Name that with --out.")
        folder = overlays_folder(out)
        overlays = plan_pictures(folder, source, asked)

    def keep(index: int, image_hwc: np.ndarray, answer: AnomalyAnswer) -> float:
        if overlays:
            write_picture(Image.fromarray(report.overlay(to_preview(image_hwc), answer.heat_map)), overlays[index])
        return answer.score

    scores = answer_each(model, source, keep)
    scores_n = np.array(list(scores.values()))
    found = PredictedAlarms(
        paths=[source.name(index) for index in scores],
        anomaly_scores=scores_n,
        alarms=scores_n > 1,
        scores=model.predictor.finish("predict", _score_known(model, source.subset(list(scores)), scores_n, asked)),
        overlays=[overlays[index] for index in scores if overlays],
    )
    log.info(f"{found.alarms.sum():,} of {len(scores):,} images raise an alarm.")
    if out:
        dist.on_master(lambda: _write(found, out))
        log.info(f"Wrote {out}" + (f", and the overlays into {folder}" if overlays else ""))
    return found


def _score_known(model: Model, source: Source, scores_n: np.ndarray, asked: UserFlags) -> Metrics:
    """On the images that have a class, if one of the classes is known to be good."""
    assert isinstance(model.head, AlarmHead)
    good_classes = model.head.good_classes + plainly_good(source.classes)
    known = np.flatnonzero(source.labels >= 0)
    if is_defective(source, good_classes)[known].all():
        return {}
    [source], _ = with_groups([source.subset(known)], data_settings(asked))
    found = image_scores(scores_n[known], is_defective(source, good_classes), groups_of(source))
    sentences = " ".join(report.describe_scores(prefixed("predict", found), "predict"))
    log.info(printable(f"Of the images with a known class, including any that it learned from: {sentences}"))
    return found


def _write(found: PredictedAlarms, out: Path) -> None:
    rows = [
        (spreadsheet.path_cell(path), f"{score:.6f}", "yes" if alarm else "no")
        for path, score, alarm in zip(found.paths, found.anomaly_scores, found.alarms)
    ]
    spreadsheet.write_csv(out, spreadsheet.sealed([("path", "score", "alarm"), *rows]))
