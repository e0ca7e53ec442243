"""The predict command: a finetuned classifier's label for each image, in a CSV file."""

import codecs
import csv
import logging
import re

import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config
from diptych.data.sources.source import Source
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.evaluator import Results, join
from diptych.engine.evaluation.frozen import checked_run, load_frozen, open_all, open_weights, output_file, record
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # what a spreadsheet would run instead of showing
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def run(config: Config) -> None:
    out, weights = output_file(config, "predictions.csv"), open_weights(config)
    if not weights.head or not weights.classes:
        raise UserError(
            f"There is no classifier in {weights.origin}. Train one with finetune, and give that run's folder."
        )
    source, classes = open_all(config), weights.classes
    encoder, evaluator = load_frozen(config, weights, source)
    head = {name: value.to(evaluator.device, evaluator.dtype) for name, value in weights.head.items()}

    def classify(features_bd: Tensor) -> Results:
        logits_bc = nn.functional.linear(features_bd, head["weight"], head.get("bias"))
        return {"ranked": scores.top_classes(logits_bc), "confidence": logits_bc.softmax(1).amax(1)}

    results = join(checked_run(evaluator, encoder, source, classify))
    evaluator.release(encoder)

    def write() -> None:
        labels = [name if NUMBER.fullmatch(name) else _as_text(name, "'") for name in classes]
        columns = (results["indices"], results["ranked"][:, 0], results["confidence"])
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"))
            writer.writerow(["path", "label", "confidence"])
            for index, label, confidence in zip(*(column.tolist() for column in columns)):
                writer.writerow([_as_text(source.name(index), "./"), labels[label], f"{confidence:.6f}"])

    dist.on_master(write)
    metrics = evaluator.finish("predict", _score(results, source, classes))
    record("predict", config, metrics, {"images": len(results["indices"]), "out": str(out)})
    log.info(f"Wrote {len(results['indices']):,} predictions to {out}")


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
