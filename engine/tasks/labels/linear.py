"""A logistic head for each label, fitted on the images of which that label is known."""

import dataclasses
import math
import statistics

import numpy as np
import torch

from diptych.data.progress import with_progress
from diptych.engine.evaluation import probe
from diptych.engine.evaluation.probe import ABSENT, USUAL_DECAY, Examples, LinearHead
from diptych.engine.tasks.labels.readout import LabelReadout, calibrate
from diptych.engine.tasks.shared.values.linear import FittedHead


def fit_labels(examples: Examples, truth_nk: np.ndarray) -> FittedHead:
    """The head's logits are calibrated. Each label has its own weight decay, and their median is stated."""
    labels = truth_nk.shape[1]
    weight_kd = torch.zeros(labels, examples.features_nd.shape[1], dtype=torch.float64)
    bias_k = torch.zeros(labels, dtype=torch.float64)
    thresholds, decays = [0.0] * labels, []
    for label, truth_n in enumerate(with_progress(truth_nk.T, "Fitting heads", "labels")):
        known = examples.subset(~np.isnan(truth_n[examples.rows]))
        known = dataclasses.replace(known, labels_n=(truth_n == 1).astype(np.int64), classes=2)
        positives = int(known.labels.sum())
        if positives in (0, len(known.rows)):  # as a fold may leave it
            bias_k[label] = -ABSENT if positives else ABSENT
            continue
        fit = probe.fit_head(known)
        unseen_n = fit.unseen_logits_nc.diff(dim=1)[:, 0].numpy()
        prior = math.log(positives / (len(known.rows) - positives))  # which the probe, being balanced, has not learned
        scale, shift, thresholds[label] = calibrate(unseen_n, fit.unseen_labels_n.numpy() == 1) or (1.0, prior, 0.0)
        weight_kd[label] = scale * fit.head.weight_cd.diff(dim=0)[0]
        bias_k[label] = scale * fit.head.bias_c.diff()[0] + shift
        decays.append(fit.decay)
    readout = dataclasses.replace(LabelReadout.for_targets(truth_nk), thresholds=thresholds)
    return FittedHead(LinearHead(weight_kd, bias_k), readout, statistics.median_low(decays or [USUAL_DECAY]))
