"""The linear head, its folds and its confidence, against scikit-learn and against known answers."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from test_scores import blobs

from diptych.engine.evaluation import confidence, probe
from diptych.engine.evaluation.probe import Examples, cross_validated_logits, fit_head, fit_path
from diptych.engine.evaluation.sampling import fold_masks


@pytest.mark.parametrize(("count", "width", "in_memory"), [(600, 12, True), (90, 200, True), (3000, 12, False)])
def test_it_equals_scikit_learn_with_balanced_classes(count, width, in_memory, monkeypatch):
    monkeypatch.setattr(probe, "MOST_IN_MEMORY", 2**28 * in_memory)
    features, labels = blobs(count, width=width)
    features, labels = (features * np.geomspace(10, 100, width) + 500).astype(np.float32), labels.clip(max=3)
    examples, standard = (
        Examples.of(features, labels, np.arange(count), 4),
        StandardScaler().fit_transform(features.astype(float)),
    )
    for decay, head in zip((1, 0.01), fit_path(examples, (1, 0.01))):
        theirs = LogisticRegression(C=1 / (decay * width), class_weight="balanced", tol=1e-8, max_iter=2000)
        expected = theirs.fit(standard, labels).predict_proba(standard)
        np.testing.assert_allclose(head.logits(examples).softmax(1), expected, atol=5e-3)


def test_dead_features_and_a_class_without_images_do_no_harm():
    features, labels = blobs(60, classes=2)
    for features_nd in (np.c_[features, np.ones(60)], np.zeros((60, 3))):
        examples = Examples.of(features_nd.astype(np.float32), 2 * labels, np.arange(60), 3)
        logits = fit_head(examples).head.logits(examples)
        assert logits.isfinite().all() and 1 not in logits.argmax(1)


def test_cross_validation_is_not_fooled_by_labels_that_mean_nothing():
    rng = np.random.default_rng(0)
    examples = Examples.of(rng.normal(size=(120, 300)).astype(np.float32), np.arange(120) % 2, np.arange(120), 2)
    assert (fit_head(examples).head.logits(examples).argmax(1) == examples.labels).float().mean() > 0.9
    folds = fold_masks(examples.labels_n, examples.groups_n)
    assert (cross_validated_logits(examples, folds).argmax(1) == examples.labels).float().mean() < 0.65


@pytest.mark.parametrize("seed", range(5))
def test_folds_score_each_image_once_and_keep_groups_whole(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(3, size=50), rng.integers(12, size=50)
    for kept_whole in (np.arange(50), groups):
        assert (np.sum(fold_masks(labels, kept_whole), axis=0) == 1).all()
    assert not any(set(groups[fold]) & set(groups[~fold]) for fold in fold_masks(labels, groups))
    assert (
        np.ptp([np.bincount(labels[fold], minlength=3) for fold in fold_masks(labels, np.arange(50))], axis=0).max()
        <= 1
    )


def test_calibration_finds_the_temperature_that_made_the_labels():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert confidence.calibrate(3 * logits, labels)[0] == pytest.approx(3, rel=0.1)
    temperature, _ = confidence.calibrate(20 * torch.eye(2).repeat(4, 1), torch.arange(8) % 2)
    assert torch.sigmoid(torch.tensor(20 / temperature)) == pytest.approx(9 / 10, abs=0.02)  # eight right of eight
