"""A saved classifier's head, its answers, and the table that `predict` writes."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.targets import renumbered
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.confidence import distances
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import data_settings, groups_of, with_groups
from diptych.engine.inference.heads import FeatureHead
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results, join
from diptych.engine.results import ClassAnswer, Predictions
from diptych.engine.store.outputs import Output, check_outputs
from diptych.engine.store.weights import Weights
from diptych.utils import spreadsheet

log = logging.getLogger("diptych")

HIGHEST_WRITTEN = 0.999999  # so that the digits of the table's seal never lift a probability above 1


class ClassHead(FeatureHead):
    derived_outputs = ("probabilities",)

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        assert weights.head and weights.classes
        self.origin = weights.origin
        self.classes = weights.classes
        self.reference: dict[str, Any] | None = weights.extras.get("reference")
        weight_cd = weights.head["weight"].flatten(1)
        self.linear = nn.Linear(weight_cd.shape[1], len(weight_cd), bias="bias" in weights.head, device="meta")
        self.linear.load_state_dict(weights.head | {"weight": weight_cd}, assign=True)

    def forward(self, features_bd: Tensor) -> Results:
        logits_bc = self.linear(features_bd)
        return {"logits": logits_bc, "probabilities": logits_bc.softmax(1)}

    def as_linear(self) -> nn.Linear:
        return self.linear

    def answer(self, outputs: Results) -> ClassAnswer:
        probabilities = dict(zip(self.classes, outputs["probabilities"].tolist()))
        label = self.classes[int(outputs["logits"].argmax())]
        return ClassAnswer(label, probabilities[label], probabilities)


def classify(model: Model, source: Source, probabilities: bool = False, distance: bool = False) -> Results:
    """For each readable image, its `ranked` classes, its `confidences`, and what else is asked for. Collective."""
    head = model.head
    assert isinstance(head, ClassHead)
    if distance and head.reference is None:
        raise UserError(
            f"{head.origin} holds no training images to measure --distance from. Give the file of linear --out, or "
            "the folder of a new finetune run."
        )

    def step(features_bd: Tensor) -> Results:
        outputs = head(features_bd)
        results = {"ranked": scores.top_classes(outputs["logits"]), "confidences": outputs["probabilities"].amax(1)}
        if probabilities:
            results["probabilities"] = outputs["probabilities"]
        if distance and head.reference:
            results["distances"] = distances(features_bd, head.reference)
        return results

    return join(model.features(source, step))


def score_classes(results: Results, source: Source) -> Metrics:
    """`source` has the results' images, with their groups, and with labels that are numbered as the model's."""
    return scores.classification_scores(
        results["ranked"], results["ranked"].new_tensor(source.labels), groups_of(source)
    )


def predict(model: Model, source: Source, asked: UserFlags) -> Predictions:
    if "out" in asked and dist.on_master(Path(asked["out"]).is_dir):
        check_outputs([Output(Path(asked["out"]), spreadsheet.is_sealed)], asked)
    results = classify(model, source, asked.or_default("probabilities"), asked.or_default("distance"))
    model.release()
    found = Predictions(
        paths=[source.name(index) for index in results["indices"].tolist()],
        labels=[model.classes[label] for label in results["ranked"][:, 0].tolist()],
        scores=model.predictor.finish("predict", _score_known(results, source, model.classes, asked)),
        classes=model.classes,
        **{name: results[name].numpy() for name in ("confidences", "probabilities", "distances") if name in results},
    )
    if found.distances is not None:
        log.info(f"{np.count_nonzero(found.distances > 1):,} images are unlike those that the classifier learned from.")
    if "out" in asked:
        dist.on_master(lambda: _write(found, Path(asked["out"])))
        log.info(f"Wrote {len(found.paths):,} predictions to {asked['out']}")
    return found


def _score_known(results: Results, source: Source, classes: list[str], asked: UserFlags) -> Metrics:
    """On those images, if any, whose label is the name of one of the classifier's classes."""
    source = renumbered(source.subset(results["indices"].numpy()), classes)
    if not len(known := np.flatnonzero(source.labels >= 0)):
        return {}
    [source], _ = with_groups([source.subset(known)], data_settings(asked))
    found = score_classes({"ranked": results["ranked"][known]}, source)
    images = "images with a known label, including any that it learned from"
    log.info(printable(scores.describe_accuracy(scores.prefixed("predict", found), "predict", images)))
    return found


def _write(found: Predictions, out: Path) -> None:
    def cell(probability: float) -> str:
        return f"{min(probability, HIGHEST_WRITTEN):.6f}"

    def row(number: int) -> list[str]:
        cells = [spreadsheet.path_cell(found.paths[number]), spreadsheet.text_cell(found.labels[number])]
        cells.append(cell(found.confidences[number]))
        if found.distances is not None:
            cells += [f"{found.distances[number]:.4f}", "yes" if found.distances[number] > 1 else "no"]
        if found.probabilities is not None:
            cells += map(cell, found.probabilities[number])
        return cells

    header = ["path", "label", "confidence"] + ["distance", "unlike"] * (found.distances is not None)
    header += [f"p_{name}" for name in found.classes] * (found.probabilities is not None)
    spreadsheet.write_csv(out, spreadsheet.sealed(itertools.chain([header], map(row, range(len(found.paths))))))
