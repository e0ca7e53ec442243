"""The linear command: a linear classifier on frozen features that are computed once."""

import logging
import tempfile

import numpy as np
import torch

from diptych import dist
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Asked
from diptych.data.sources.source import Source
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.frozen import load_frozen, open_weights
from diptych.engine.evaluation.passes import checked_run, store_features
from diptych.engine.evaluation.probe import DEFAULT_RATE, RATES, Examples, best_rate, fit_probes
from diptych.engine.evaluation.splits import held_out_side, hold_out, open_labelled
from diptych.engine.results import Scores
from diptych.engine.run import eval_results
from diptych.utils.files import writable_folder

log = logging.getLogger("diptych")

TRIAL_SHARE, TRIAL_IMAGES = 0.2, 20_000  # of the training side, set aside to choose the rate

outputs = eval_results.outputs


def run(asked: Asked) -> Scores:
    weights = open_weights(asked["init_weight"])
    seed = asked.or_default("seed")
    splits = open_labelled(asked.section(DataSettings), seed)
    encoder, evaluator = load_frozen(asked, weights, splits.train)
    folder = dist.on_master(lambda: writable_folder(asked.get("exp_dir") or tempfile.gettempdir()))
    train_nd, train_n = store_features(checked_run(evaluator, encoder, splits.train), folder)
    val_nd, val_n = store_features(checked_run(evaluator, encoder, held_out_side(splits)), folder)
    evaluator.release(encoder)
    train = splits.train.subset(train_n)
    val = held_out_side(splits).subset(val_n)

    def fit_and_score() -> tuple[float, dict[str, float]]:
        rate = _choose_rate(train_nd, train, seed)
        everything = Examples(train_nd, train.labels, np.arange(len(train)))
        probe = fit_probes(everything, len(train.classes), [rate], seed, dist.get_device())
        batches = Examples(val_nd, val.labels, np.arange(len(val))).batches(scores.BLOCK)
        ranked_nk = torch.cat([scores.top_classes(probe.logits_nrc(features)[:, 0]).cpu() for features, _ in batches])
        return rate, scores.classification_scores(ranked_nk, torch.tensor(val.labels))

    rate, found = dist.on_master(fit_and_score)
    metrics = evaluator.finish("linear", found)
    metrics["effective_rank"] = dist.on_master(
        lambda: scores.effective_rank(torch.tensor(val_nd[:: 1 + len(val) // 50_000]))
    )
    details = {"train_images": len(train), "val_images": len(val), "rate": rate, "seed": seed}
    eval_results.record("linear", asked, metrics, details | {"labels_per_class": asked.get("labels_per_class")})
    return Scores(**found, scores=metrics)


def _choose_rate(features_nd: np.ndarray, train: Source, seed: int) -> float:
    """On a part of the training side, so that the held-out side is looked at only once."""
    trial = hold_out(train.labels, train.groups, min(TRIAL_SHARE, TRIAL_IMAGES / len(train)))
    if not trial.any():
        log.info(f"There are too few labels to compare learning rates, so it is {DEFAULT_RATE}.")
        return DEFAULT_RATE
    rest, aside = (Examples(features_nd, train.labels, np.flatnonzero(mask)) for mask in (~trial, trial))
    rate = best_rate(fit_probes(rest, len(train.classes), RATES, seed, dist.get_device()), RATES, aside)
    log.info(f"Of {len(RATES)} learning rates, {rate} did best on {trial.sum():,} training images set aside.")
    return rate
