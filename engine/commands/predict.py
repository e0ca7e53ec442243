"""The predict command: a finetuned classifier's label for each image, in a CSV file."""

import codecs
import csv
import logging
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Asked
from diptych.data.sources.source import Source
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.evaluator import Results, join
from diptych.engine.evaluation.frozen import load_frozen, open_weights
from diptych.engine.evaluation.passes import checked_run
from diptych.engine.images import open_images
from diptych.engine.outputs import Output, remember, was_edited
from diptych.engine.results import Predictions
from diptych.engine.run import eval_results
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

HEADER = ["path", "label", "confidence"]
CONFIDENCE = re.compile(r"[01]\.\d{6}")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # what a spreadsheet would run instead of showing
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def outputs(asked: Asked) -> list[Output]:
    table = [Output(Path(asked["out"]), _is_own)] if "out" in asked else []
    return table + eval_results.outputs(asked)


def run(asked: Asked) -> Predictions:
    weights = open_weights(asked["init_weight"])
    if not weights.head or not weights.classes:
        raise UserError(
            f"There is no classifier in {weights.origin}. Train one with finetune, and give that run's folder."
        )
    classes = weights.classes
    source = open_images(asked.section(DataSettings)).all
    encoder, evaluator = load_frozen(asked, weights, source, each_image_alone=True)
    head = {name: value.to(evaluator.device, evaluator.dtype) for name, value in weights.head.items()}

    def classify(features_bd: Tensor) -> Results:
        logits_bc = nn.functional.linear(features_bd, head["weight"], head.get("bias"))
        return {"ranked": scores.top_classes(logits_bc), "confidence": logits_bc.softmax(1).amax(1)}

    results = join(checked_run(evaluator, encoder, source, classify))
    evaluator.release(encoder)

    found = Predictions(
        paths=[source.name(index) for index in results["indices"].tolist()],
        labels=[classes[label] for label in results["ranked"][:, 0].tolist()],
        confidences=results["confidence"].numpy(),
        scores=evaluator.finish("predict", _score(results, source, classes)),
    )
    if "out" in asked:
        dist.on_master(lambda: _write(found, Path(asked["out"])))
        log.info(f"Wrote {len(found.paths):,} predictions to {asked['out']}")
    eval_results.record("predict", asked, found.scores, {"images": len(found.paths), "out": asked.get("out")})
    return found


def _write(found: Predictions, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"))
        writer.writerow(HEADER)
        for path, label, confidence in zip(found.paths, found.labels, found.confidences.tolist()):
            shown_label = label if NUMBER.fullmatch(label) else _as_text(label, "'")
            writer.writerow([_as_text(path, "./"), shown_label, f"{confidence:.6f}"])
    remember(out)


def _is_own(path: Path) -> bool:
    """Predictions that someone has corrected by hand are that person's labels."""
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = csv.reader(file)
        as_written = next(rows) == HEADER and all(len(row) == 3 and CONFIDENCE.fullmatch(row[2]) for row in rows)
    return as_written and not was_edited(path)


def _as_text(name: str, guard: str) -> str:
    return guard + name if FORMULA.match(name) else name


def _score(results: Results, source: Source, classes: list[str]) -> dict[str, float]:
    """On those images, if any, whose label is the name of one of the classifier's classes."""
    number = {name: label for label, name in enumerate(classes)}
    labels_n = torch.tensor([*(number.get(name, -1) for name in source.classes), -1])[results["labels"]]
    known_n = labels_n >= 0
    if not known_n.any():
        return {}
    log.info(f"Scoring the {known_n.sum():,} images that have a known label, including any it was trained on.")
    return scores.classification_scores(results["ranked"][known_n], labels_n[known_n])
