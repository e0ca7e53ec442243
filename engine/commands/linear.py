"""The linear command: a linear classifier on frozen features that are computed once."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.commands import eval_results
from diptych.engine.evaluation import confidence, scores
from diptych.engine.evaluation.features import checked_run, store_features
from diptych.engine.evaluation.probe import Examples, Fit, cross_validated_logits, fit_head
from diptych.engine.evaluation.splits import FOLDS, data_settings, open_labelled, stratified_sample
from diptych.engine.inference.building import PIXELS, load_frozen, open_weights, suited_to_flags, to_predict_with
from diptych.engine.results import Scores
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import seeing_whole_images
from diptych.engine.tasks.classes.saving import is_saved_classifier, save_classifier
from diptych.utils.files import writable_folder

log = logging.getLogger("diptych")

RANK_IMAGES = 50_000


def outputs(asked: UserFlags) -> list[Output]:
    classifier = [Output(Path(asked["out"]), is_saved_classifier)] if "out" in asked else []
    return classifier + eval_results.outputs(asked)


def run(asked: UserFlags) -> Scores:
    weights = open_weights(asked["init_weight"])
    out = Path(asked["out"]) if "out" in asked else None
    if out and weights is PIXELS:
        raise UserError("Raw pixels are a baseline, with no network to save. Leave out --out, or give other weights.")
    flags = UserFlags(seeing_whole_images(to_predict_with(asked) if out else asked, weights))
    weights = suited_to_flags(weights, flags)
    seed = asked.or_default("seed")
    splits = open_labelled(data_settings(asked), seed, may_cross_validate=True)
    classes = splits.train.classes
    network, predictor = load_frozen(flags, weights, splits.train)
    folder = dist.on_master(lambda: writable_folder(asked.get("exp_dir") or tempfile.gettempdir()))

    def examples_of(side: Source) -> Examples:
        features_nd, readable_n = store_features(checked_run(predictor, network, side), folder)
        side = side.subset(readable_n)
        return Examples.of(features_nd, side.labels, side.groups, len(classes))

    train = examples_of(splits.train)
    val = examples_of(splits.val) if splits.val else None
    scored = val or train
    predictor.release(network)

    def fit_and_save() -> tuple[float, Tensor]:
        """The decay, and the likeliest classes of the scored images."""
        fit = fit_head(train)
        logits_nc = fit.head.logits(val) if val else cross_validated_logits(train, asked.get("folds") or FOLDS)
        if out:
            head = fit.head.state_dict(_temperature(fit, val, logits_nc))
            save_classifier(out, flags, weights, network, predictor.inputs, classes, head, _extras(train, val))
        return fit.decay, scores.top_classes(logits_nc)

    decay, ranked_nk = dist.on_master(fit_and_save)
    log.info(f"The weight decay is {decay:g}. It was chosen on the training images alone.")
    recalls = scores.recalls(ranked_nk[:, 0], scored.labels, classes)
    log.info(printable(f"Recall, the weakest first: {scores.describe_weakest(recalls)}"))
    found = scores.classification_scores(ranked_nk, scored.labels)
    metrics = predictor.finish("linear", found)
    metrics["effective_rank"] = dist.on_master(
        lambda: scores.effective_rank(torch.tensor(scored.features_nd[:: 1 + len(scored.rows) // RANK_IMAGES]))
    )
    if out:
        log.info(f"Wrote the classifier to {out}. Give it to predict or export as --init_weight.")
    details = {"train_images": len(train.rows), "val_images": len(scored.rows), "cross_validated": val is None}
    choices = {"rate": decay, "seed": seed, "labels_per_class": asked.get("labels_per_class"), "out": asked.get("out")}
    eval_results.record("linear", asked, metrics, details | choices)
    return Scores(**found, scores=metrics, recalls=recalls, path=out)


def _temperature(fit: Fit, val: Examples | None, val_logits_nc: Tensor) -> float:
    """From all images that a head has not seen. It changes no label, so the held-out side's score stays unbiased."""
    if val is None:
        return fit.temperature
    known_n = torch.from_numpy(np.isin(val.labels, fit.unseen_labels_n))
    logits_nc = torch.cat([fit.unseen_logits_nc, val_logits_nc[known_n]])
    return confidence.calibrate(logits_nc, torch.cat([fit.unseen_labels_n, val.labels[known_n]]))[0]


def _extras(train: Examples, val: Examples | None) -> dict[str, Any]:
    def sample(side: Examples) -> tuple[Tensor, Tensor]:
        some = side.subset(stratified_sample(side.labels.numpy(), confidence.REFERENCE_IMAGES))
        return torch.cat(list(some.blocks())), some.labels

    return {"reference": confidence.make_reference(*sample(train), sample(val)[0] if val else None)}
