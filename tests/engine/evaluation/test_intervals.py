"""The intervals, against SciPy and against simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from diptych.engine.evaluation.intervals import jackknife_interval, paired_difference, share_interval


@pytest.mark.parametrize("right", [0, 1, 700, 999, 1000])
def test_without_groups_a_share_has_wilsons_interval(right):
    expected = stats.binomtest(right, 1000).proportion_ci(method="wilson")
    found = share_interval(np.arange(1000) < right, np.arange(1000))
    assert found == pytest.approx((right / 10, 100 * expected.low, 100 * expected.high), abs=0.01)


@pytest.mark.parametrize("right", [20, 30])
def test_copies_of_an_image_count_once(right):
    once = np.arange(30) < right
    copies = share_interval(np.repeat(once, 6), np.repeat(np.arange(30), 6))
    assert copies == pytest.approx(share_interval(once, np.arange(30)))


@pytest.mark.parametrize(("groups", "largest"), [(30, 1), (500, 1), (12, 10), (60, 10)])
def test_the_intervals_cover_the_truth_nineteen_times_in_twenty(groups, largest):
    rng, gains, levels = np.random.default_rng(0), [], []
    for _ in range(600):  # wrong both times, lost, won, right both times: 65% before and 75% after
        groups_n = np.repeat(np.arange(groups), rng.integers(1, largest + 1, groups))
        of_group, of_image = (rng.choice(4, count, p=[0.2, 0.05, 0.15, 0.6]) for count in (groups, len(groups_n)))
        outcome_n = np.where(rng.random(len(groups_n)) < 0.8, of_group[groups_n], of_image)
        gain, margin = paired_difference(outcome_n >= 2, outcome_n % 2 == 1, groups_n)
        _, low, high = share_interval(outcome_n >= 2, groups_n)
        gains.append(abs(gain - 10) <= margin)
        levels.append(low <= 75 <= high)
    assert 0.93 < np.mean(levels) < 0.99 and 0.93 < np.mean(gains) < (0.99 if groups > 12 else 1)


def test_three_images_that_all_improve_prove_nothing_more_than_they_can():
    gain, margin = paired_difference(np.ones(3), np.zeros(3), np.arange(3))
    assert gain == 100 and margin >= gain


def test_the_jackknife_of_a_mean_is_students_interval_over_the_groups():
    values_g = np.random.default_rng(0).uniform(30, 60, 9)
    counts_n2 = np.repeat(np.c_[values_g, np.ones(9)], 4, axis=0)
    _, *ends = jackknife_interval(lambda sums: sums[:, 0] / sums[:, 1], counts_n2, np.repeat(np.arange(9), 4))
    assert ends == pytest.approx(stats.t.interval(0.95, 8, values_g.mean(), stats.sem(values_g)))
