"""What `predict` writes for a detector: a row for each box or COCO's results, and each image's counts."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.boxes.opening import find_boxes
from diptych.data.boxes.stored import category_ids, has_boxes, image_id
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.evaluation.scores import Metrics, prefixed
from diptych.engine.evaluation.splits import data_settings, groups_of, with_groups
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import none_readable, not_finite
from diptych.engine.results import BoxAnswer, PredictedBoxes
from diptych.engine.store import written_tables
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.tasks.boxes.answers import Findings
from diptych.engine.tasks.boxes.report import describe_ap, describe_outcomes
from diptych.utils import spreadsheet
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

COLUMNS = ("path", "label", "confidence", "x1", "y1", "x2", "y2")


def write_boxes(model: Model, source: Source, asked: UserFlags) -> PredictedBoxes:
    """Collective."""
    for name in ("probabilities", "distance"):
        if asked.get(name):
            raise UserError(f"--{name} is for classifiers, and {asked['init_weight']} is a detector. Leave it out.")
    if asked.get("overlays"):
        raise UserError(f"--overlays is not for a detector, as {asked['init_weight']} is. Leave it out.")
    out = Path(asked["out"]) if "out" in asked else None
    counts_path = out and out.with_name(f"{out.stem}_counts.csv")
    as_coco = out is not None and out.suffix.lower() == ".json"
    if out and counts_path:
        check_outputs([Output(counts_path, written_tables.is_own)], asked)
    try:
        find_boxes(source, data_settings(asked))
    except UserError as error:
        log.warning(f"The answers are not scored. {error}")

    findings = Findings.of(model, source, with_doubtful=as_coco or bool(has_boxes(source).any()))
    if findings.not_finite:
        raise not_finite(source.name(findings.not_finite[0]))
    if not findings.found:
        raise none_readable(source)
    paths = [source.name(index) for index in findings.found]
    answers = [findings.head.answer_for(found) for found in findings.found.values()]
    _tell_of_tiles(findings)
    if out and counts_path:
        least = asked.get("min_confidence", 0.0)
        dist.on_master(lambda: _write_coco(out, findings, least) if as_coco else _write_rows(out, paths, answers))
        dist.on_master(lambda: _write_counts(counts_path, paths, answers))
    model.predictor.samples = len(paths)
    scores = model.predictor.finish("predict", _score_known(findings, asked))
    boxes = sum(len(answer.labels) for answer in answers)
    log.info(f"{boxes:,} boxes in {len(paths):,} images have a confidence above {findings.head.min_confidence:g}.")
    if out:
        log.info(f"Wrote {out}, and each image's counts into {counts_path}")
    return PredictedBoxes(paths, answers, findings.head.classes, scores, out, counts_path)


def _tell_of_tiles(findings: Findings) -> None:
    if findings.tiled:
        example = printable(findings.source.name(findings.tiled[0]))
        log.info(
            "{:,} images such as {} are seen in tiles of {}x{}, as if their objects were as many pixels across as in "
            "training. If they show the same scenes at a higher resolution, give --tile with their longer "
            "side.".format(len(findings.tiled), example, *findings.head.framing.window)
        )


def _score_known(findings: Findings, asked: UserFlags) -> Metrics:
    source = findings.source
    if not (is_known_n := has_boxes(source)).any():
        return {}
    [known], _ = with_groups([source.subset(np.flatnonzero(is_known_n))], data_settings(asked))
    groups_n = np.full(len(source), -1)
    groups_n[is_known_n] = groups_of(known)
    if scores := findings.score(groups_n)[0]:
        named = prefixed("predict", scores)
        log.info(describe_ap(named, "predict", "images with boxes, including any that it learned from"))
        log.info(describe_outcomes(named, "predict"))
    return scores


def _write_rows(path: Path, names: Sequence[str], answers: Sequence[BoxAnswer]) -> None:
    rows = [list(COLUMNS)]
    for name, answer in zip(map(spreadsheet.path_cell, names), answers):
        for label, confidence, corners in zip(answer.labels, answer.confidences, answer.boxes):
            rows.append([name, spreadsheet.text_cell(label), f"{confidence:.4f}", *(f"{at:.2f}" for at in corners)])
        if not answer.labels:
            rows.append([name, *[""] * (len(COLUMNS) - 1)])
    written_tables.write(path, rows, ends_in_decimal=bool(answers[-1].labels))


def _write_counts(path: Path, names: Sequence[str], answers: Sequence[BoxAnswer]) -> None:
    rows = [["path", *map(spreadsheet.text_cell, answers[0].counts)]]
    for name, answer in zip(map(spreadsheet.path_cell, names), answers):
        rows.append([name, *map(str, answer.counts.values())])
    written_tables.write(path, rows, ends_in_decimal=False)


def _write_coco(path: Path, findings: Findings, least: float) -> None:
    """The ids are those of the images' own COCO file. Without one, classes keep those of training or count from 1,
    and images count from 1."""
    source, classes = findings.source, findings.head.classes
    categories = _ids(classes, category_ids(source) or findings.head.category_ids)
    images = _ids(list(findings.found), {index: image_id(source, index) for index in findings.found})
    results = [
        {
            "image_id": images[index],
            "category_id": categories[classes[label]],
            "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(confidence, 7),
            "file_name": source.name(index),
            "category_name": classes[label],
        }
        for index, found in findings.found.items()
        for (x1, y1, x2, y2), label, confidence in zip(*(values.tolist() for values in found.above(least)))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps(results).encode())
    written_tables.note_as_own(path)


def _ids(keys: Sequence[Any], stated: dict[Any, Any]) -> dict[Any, Any]:
    """Those that have none get the next free numbers."""
    first = 1 + max((id_ for id_ in stated.values() if isinstance(id_, int)), default=0)
    lacking = [key for key in keys if stated.get(key) is None]
    return stated | {key: number for number, key in enumerate(lacking, first)}
