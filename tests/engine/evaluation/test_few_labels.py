"""The few-label score against scikit-learn, and what its intervals allow one to say."""

import numpy as np
import pytest
import torch
from scipy.stats import sem
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from diptych.engine.evaluation.few_labels import draw_labels, fit_and_predict, kernel, right_answers
from diptych.engine.evaluation.intervals import paired_difference
from diptych.engine.evaluation.verdict import images_needed, judge_difference


def clusters(labels_n, width, separation, rng):
    """Features that scatter around one centre a class, on uneven scales."""
    centres = np.eye(labels_n.max() + 1, width) * separation
    return torch.from_numpy((centres[labels_n] + rng.normal(size=(len(labels_n), width))) * rng.uniform(1, 9, width))


@pytest.mark.parametrize(
    ("sizes", "width", "per_class"),
    [([30] * 8, 400, 10), ([30, 30], 50, 10), ([40, 3, 0, 25], 6, 20), ([30] * 5, 64, 1)],
)
def test_probabilities_equal_those_of_scikit_learn(sizes, width, per_class):
    pool = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.concatenate([pool, pool])
    features = clusters(labels, width, 3.0, np.random.default_rng(0)).float()
    features[:, -1] = 0.3
    drawn = draw_labels(pool, per_class, draws=3, seed=0)
    kernel_nm = kernel(features, np.arange(len(pool)), columns=len(pool))
    found = [fit_and_predict(kernel_nm, labels, rows).softmax(1).numpy() for rows in drawn]
    standard = StandardScaler().fit(features[: len(pool)].double()).transform(features.double())
    for rows, probabilities in zip(drawn, found):
        reference = LogisticRegression(C=100 / width, class_weight="balanced", tol=1e-10, max_iter=10_000)
        reference.fit(standard[rows], labels[rows])
        np.testing.assert_allclose(probabilities[:, reference.classes_], reference.predict_proba(standard), atol=3e-3)


def test_the_kernel_of_a_join_is_the_mean_of_its_parts_by_width():
    a, b, rows = torch.randn(20, 3) + 5, torch.randn(20, 9) * 7, np.arange(12)
    torch.testing.assert_close(kernel(torch.cat([a, b], 1), rows), (3 * kernel(a, rows) + 9 * kernel(b, rows)) / 12)


def test_draws_differ_nest_and_take_what_a_small_class_has():
    labels = np.array([0] * 20 + [-1] * 5 + [2] * 3)
    few, more = draw_labels(labels, 2, draws=6, seed=1), draw_labels(labels, 5, draws=6, seed=1)
    assert all(labels[rows].tolist() == [0] * 5 + [2] * 3 and len(set(rows)) == 8 for rows in more)
    assert all(set(small) < set(large) for small, large in zip(few, more))
    assert len({frozenset(rows) for rows in more}) == 6


def test_a_draw_leaves_groups_to_score_on_and_is_never_scored_on_its_own():
    groups = np.repeat(np.arange(8), 5)
    labels = groups % 2
    drawn = draw_labels(labels, 10, draws=4, seed=0, groups_n=groups)
    right = right_answers(
        kernel(clusters(labels, 8, 3.0, np.random.default_rng(0)), slice(None)), labels, groups, drawn
    )
    for rows, right_n in zip(drawn, right):
        assert np.bincount(labels[rows]).tolist() == [10, 10]
        assert np.isnan(right_n).tolist() == np.isin(groups, groups[rows]).tolist() and np.isnan(right_n).sum() == 20


def cross_validated_outcome(separations, rng):
    labels = np.repeat(np.arange(4), 30)
    drawn = draw_labels(labels, 10, draws=10, seed=int(rng.integers(1 << 30)))
    kernels = [kernel(clusters(labels, 32, separation, rng), slice(None)) for separation in separations]
    right = [right_answers(one, labels, np.arange(120), drawn) for one in kernels]
    return judge_difference(*paired_difference(*right, np.arange(120)), len(labels))


def test_equal_encoders_are_seldom_told_apart_and_unequal_ones_are():
    rng = np.random.default_rng(0)
    equal = [cross_validated_outcome((2.0, 2.0), rng) for _ in range(60)]
    assert equal.count("better") + equal.count("worse") <= 5
    assert [cross_validated_outcome((3.5, 2.0), rng) for _ in range(10)].count("better") >= 9


def test_the_margin_covers_the_draws_as_well_as_the_images():
    rng = np.random.default_rng(0)
    steady = rng.random((10, 20_000)) < 0.5
    swinging = rng.random((10, 20_000)) < np.linspace(0.4, 0.6, 10)[:, None]
    student = 2.262 * np.linspace(40, 60, 10).std(ddof=1) / np.sqrt(10)
    assert paired_difference(swinging, steady, np.arange(20_000))[1] == pytest.approx(student, rel=0.05)
    same_in_every_draw = [np.tile(steady[i, :400], (10, 1)) for i in range(2)]
    standard_error = sem(steady[0, :400].astype(int) - steady[1, :400])
    assert paired_difference(*same_in_every_draw, np.arange(400))[1] == pytest.approx(196 * standard_error, rel=0.01)


@pytest.mark.parametrize(
    ("difference", "margin", "images", "outcome"),
    [
        (16.7, 23, 18, "too few labels"),
        (0.5, 2, 2000, "no better"),
        (1.5, 1, 5000, "better"),
        (-9, 5, 300, "worse"),
        (100, 40, 4, "too few labels"),
    ],
)
def test_outcomes(difference, margin, images, outcome):
    assert judge_difference(difference, margin, images) == outcome


@pytest.mark.parametrize("difference", [16.7, 2.0, 0.0, -5.0])
def test_the_images_asked_for_would_settle_it(difference):
    needed = images_needed(difference, 23, 18)
    assert judge_difference(difference, 23 * np.sqrt(18 / needed), needed) != "too few labels"
    assert judge_difference(difference, 23 * np.sqrt(18 * 3 / needed), needed // 3) == "too few labels"
