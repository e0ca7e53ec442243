"""Learning from the pool, on made-up features whose classes are known."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from diptych.engine.evaluation import pool as pooling
from diptych.engine.evaluation.pool import Pool, fit_discriminant
from diptych.engine.evaluation.probe import Examples
from diptych.engine.evaluation.with_pool import PooledProbe
from diptych.engine.labelling.learner import Learner, Progress


def clusters(sizes, seed=0, width=24, distance=1.1):
    """Much of what varies within a class is shared by all, as the light or the background is."""
    rng = np.random.default_rng(seed)
    labels_n = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    nuisance_nd = rng.normal(size=(len(labels_n), 3)) @ rng.normal(size=(3, width))
    centres_nd = distance * rng.normal(size=(len(sizes), width))[labels_n]
    return (centres_nd + nuisance_nd + rng.normal(size=centres_nd.shape)).astype(np.float32), labels_n


def first_of_each(labels_n, count):
    known_n = np.full(len(labels_n), -1)
    for label in np.unique(labels_n):
        known_n[np.flatnonzero(labels_n == label)[:count]] = label
    return known_n


def pooled_probe(features_nd, known_n, groups_n=None):
    groups_n = np.arange(len(known_n)) if groups_n is None else groups_n
    labelled = Examples(features_nd, known_n, groups_n, known_n.max() + 1, np.flatnonzero(known_n >= 0))
    return PooledProbe(labelled, Pool(features_nd))


def accuracy(head, features_nd, labels_n):
    return np.mean(head.logits(Examples.of(features_nd, labels_n, labels_n, 0)).argmax(1).numpy() == labels_n)


def test_the_discriminant_is_scikit_learns_and_a_weight_is_a_repeat(monkeypatch):
    monkeypatch.setattr(pooling, "SHRINKAGE", 1e-9)
    points_mk, labels_m = clusters([30, 90, 60], width=6)
    weights_m = np.random.default_rng(0).integers(1, 4, len(labels_m))
    head = fit_discriminant(points_mk, labels_m, weights_m, 3)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", priors=[1 / 3] * 3)
    theirs.fit(points_mk.repeat(weights_m, 0), labels_m.repeat(weights_m))
    found_mc = (torch.from_numpy(points_mk).double() @ head.weight_cd.T + head.bias_c).softmax(1)
    np.testing.assert_allclose(found_mc, theirs.predict_proba(points_mk), atol=1e-3)


def test_where_classes_are_clusters_the_pool_helps_on_new_images():
    features_nd, labels_n = clusters([250] * 4, distance=0.8)
    probe = pooled_probe(features_nd[:700], first_of_each(labels_n[:700], 4))
    alone, mixed = (accuracy(fit.head, features_nd[700:], labels_n[700:]) for fit in (probe.alone, probe.fit()))
    assert probe.uses_pool and mixed > max(alone + 0.05, 0.9) and "are used" in probe.describe()


def test_where_they_cut_across_the_clusters_it_costs_nothing():
    features_nd, _ = clusters([150] * 8, distance=4)
    labels_n = (np.random.default_rng(1).random(1200) < 0.5).astype(int)
    features_nd[:, 0] = labels_n + 0.3 * np.random.default_rng(2).normal(size=1200)
    features_nd = np.concatenate([features_nd, features_nd[:, 1:], features_nd[:, 1:]], axis=1)
    probe = pooled_probe(features_nd[:700], first_of_each(labels_n[:700], 40))
    alone, mixed = (accuracy(fit.head, features_nd[700:], labels_n[700:]) for fit in (probe.alone, probe.fit()))
    assert alone > 0.8 and mixed >= alone - 0.01


def test_with_one_label_a_class_nothing_can_be_checked_so_the_pool_is_left_out():
    features_nd, labels_n = clusters([40] * 3)
    probe = pooled_probe(features_nd, first_of_each(labels_n, 1))
    assert probe.fit() is probe.alone and "too few to check" in probe.describe()


def test_a_folds_answers_do_not_depend_on_its_own_labels_and_its_groups_get_no_guess():
    features_nd, labels_n = clusters([60] * 3)
    known_n, groups_n = first_of_each(labels_n, 8), np.arange(180) % 60
    probe = pooled_probe(features_nd, known_n, groups_n)
    fold, rows = probe.folds[0], probe.labelled.rows
    changed_n = known_n.copy()
    changed_n[rows[fold]] = (known_n[rows[fold]] + 1) % 3
    other = pooled_probe(features_nd, changed_n, groups_n)
    other.mixture, other.alone = probe.mixture, probe.alone
    other._probes.clear()
    assert probe.uses_pool
    torch.testing.assert_close(*(one.logits_without(fold, rows[fold]) for one in (probe, other)))
    assert np.array_equal(probe.guesses([fold])[1] < 0, np.isin(groups_n, groups_n[rows[fold]]))


@pytest.mark.parametrize("seed", range(3))
def test_rounds_draw_a_fifth_at_random_repeat_nothing_and_find_a_rare_class(seed):
    features_nd, labels_n = clusters([500, 300, 190, 10], seed, distance=2)
    learner, progress = Learner(features_nd, np.arange(1000), seed), Progress()
    is_taken_n, is_picked_n = np.zeros((2, 1000), bool)
    for _ in range(2):
        for row, at_random in learner.choose(15, progress, is_taken_n, is_picked_n):
            is_taken_n[row], is_picked_n[row] = True, not at_random
        progress = learner.learn(np.where(is_taken_n, labels_n, -1), is_picked_n, list("abcd"))
    assert (is_taken_n.sum(), is_picked_n.sum()) == (30, 24) and 3 in labels_n[is_taken_n]
    true_score = 100 * np.mean(progress.probabilities_nc.argmax(1) == labels_n)
    assert progress.scores["images"] == 6 and progress.scores["top1_low"] <= true_score
    assert "Another 30 labels are likely to add" in progress.sentences[-1]


def test_copies_are_chosen_once_until_nothing_else_is_left():
    features_nd, _ = clusters([10] * 3)
    learner = Learner(features_nd.repeat(4, 0), np.arange(30).repeat(4))
    nothing = np.zeros(120, bool)
    assert len({row // 4 for row, _ in learner.choose(15, Progress(), nothing, nothing)}) == 15
    assert len({row for row, _ in learner.choose(500, Progress(), nothing, nothing)}) == 120


def test_wrong_labels_are_doubted_first():
    features_nd, labels_n = clusters([100] * 4)
    known_n = first_of_each(labels_n, 20)
    flipped = np.flatnonzero(known_n >= 0)[::10]
    known_n[flipped] = (known_n[flipped] + 1) % 4
    doubts = Learner(features_nd, np.arange(400)).learn(known_n, np.zeros(400, bool), list("abcd")).doubts
    assert len(doubts) == 80 and {doubt.row for doubt in doubts[:12]} >= set(flipped)
    assert all(doubt.likelier == labels_n[doubt.row] for doubt in doubts if doubt.row in flipped)
