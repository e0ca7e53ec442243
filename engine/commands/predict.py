"""The predict command: a classifier's label for each image, in a CSV file, or a segmenter's masks, in a folder."""

import itertools
import logging
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_images
from diptych.data.sources.source import Source
from diptych.engine.commands import eval_results
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.confidence import distances
from diptych.engine.evaluation.features import checked_run
from diptych.engine.inference.building import load_frozen, open_weights, refuse_other_features, to_predict_with
from diptych.engine.inference.predictor import Results, join
from diptych.engine.results import PredictedMasks, Predictions
from diptych.engine.store.outputs import Output, check_outputs, remember, was_edited
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.masks.saved import is_segmenter
from diptych.engine.tasks.masks.writing import write_masks
from diptych.utils import spreadsheet

log = logging.getLogger("diptych")

HEADER = ["path", "label", "confidence"]
CONFIDENCE = re.compile(r"[01]\.\d{6}")


def outputs(asked: UserFlags) -> list[Output]:
    """Only the weights tell whether --out may be a folder, so one is checked when they have been read."""
    is_table = "out" in asked and not Path(asked["out"]).is_dir()
    table = [Output(Path(asked["out"]), _is_own)] if is_table else []
    return table + eval_results.outputs(asked)


def run(asked: UserFlags) -> Predictions | PredictedMasks:
    weights = open_weights(asked["init_weight"])
    if not weights.head or not weights.classes:
        raise UserError(
            f"There is no classifier in {weights.origin}. Make one with linear --out or finetune, or a segmenter with "
            "segment, and give that."
        )
    refuse_other_features(weights, asked)
    source = open_images(asked.section(DataSettings)).all
    found = (write_masks if is_segmenter(weights) else _classify)(to_predict_with(asked), weights, source)
    eval_results.record("predict", asked, found.scores, {"images": len(found.paths), "out": asked.get("out")})
    return found


def _classify(asked: UserFlags, weights: Weights, source: Source) -> Predictions:
    assert weights.head and weights.classes
    classes = weights.classes
    if "out" in asked and dist.on_master(Path(asked["out"]).is_dir):
        check_outputs([Output(Path(asked["out"]), _is_own)], asked)
    if asked.get("distance") and "reference" not in weights.extras:
        raise UserError(
            f"{weights.origin} holds no training images to measure --distance from. Give the file of linear --out, or "
            "the best.pth of a new finetune run."
        )
    if asked.get("probabilities") and "reference" not in weights.extras:
        log.warning(f"{weights.origin} does not say that it was calibrated, so its probabilities may be too sure.")
    encoder, predictor = load_frozen(asked, weights, source, each_image_alone=True)
    head = {name: value.to(predictor.device, predictor.dtype) for name, value in weights.head.items()}

    def classify(features_bd: Tensor) -> Results:
        logits_bc = nn.functional.linear(features_bd, head["weight"], head.get("bias"))
        results = {"ranked": scores.top_classes(logits_bc), "confidence": logits_bc.softmax(1).amax(1)}
        if asked.get("probabilities"):
            results["probabilities"] = logits_bc.softmax(1)
        if asked.get("distance"):
            results["distances"] = distances(features_bd, weights.extras["reference"])
        return results

    results = join(checked_run(predictor, encoder, source, classify))
    predictor.release(encoder)

    found = Predictions(
        paths=[source.name(index) for index in results["indices"].tolist()],
        labels=[classes[label] for label in results["ranked"][:, 0].tolist()],
        confidences=results["confidence"].numpy(),
        scores=predictor.finish("predict", _score(results, source, classes)),
        classes=classes,
        **{name: results[name].numpy() for name in ("probabilities", "distances") if name in results},
    )
    if found.distances is not None:
        log.info(f"{np.count_nonzero(found.distances > 1):,} images are unlike those that the classifier learned from.")
    if "out" in asked:
        dist.on_master(lambda: _write(found, Path(asked["out"])))
        log.info(f"Wrote {len(found.paths):,} predictions to {asked['out']}")
    return found


def _write(found: Predictions, out: Path) -> None:
    def row(number: int) -> list[str]:
        cells = [spreadsheet.path_cell(found.paths[number]), spreadsheet.text_cell(found.labels[number])]
        cells.append(f"{found.confidences[number]:.6f}")
        if found.distances is not None:
            cells += [f"{found.distances[number]:.4f}", "yes" if found.distances[number] > 1 else "no"]
        if found.probabilities is not None:
            cells += [f"{probability:.6f}" for probability in found.probabilities[number]]
        return cells

    header = HEADER + ["distance", "unlike"] * (found.distances is not None)
    header += [f"p_{name}" for name in found.classes] * (found.probabilities is not None)
    spreadsheet.write_csv(out, itertools.chain([header], map(row, range(len(found.paths)))))
    remember(out)


def _is_own(path: Path) -> bool:
    """Predictions that someone has corrected by hand are that person's labels."""
    header, *rows = spreadsheet.read_csv(path)
    own_columns = header[:3] == HEADER and all(re.match("distance$|unlike$|p_", name) for name in header[3:])
    own_rows = all(len(row) == len(header) and CONFIDENCE.fullmatch(row[2]) for row in rows)
    return own_columns and own_rows and not was_edited(path)


def _score(results: Results, source: Source, classes: list[str]) -> dict[str, float]:
    """On those images, if any, whose label is the name of one of the classifier's classes."""
    number = {name: label for label, name in enumerate(classes)}
    labels_n = torch.tensor([*(number.get(name, -1) for name in source.classes), -1])[results["labels"]]
    known_n = labels_n >= 0
    if not known_n.any():
        return {}
    log.info(f"Scoring the {known_n.sum():,} images that have a known label, including any it was trained on.")
    return scores.classification_scores(results["ranked"][known_n], labels_n[known_n])
