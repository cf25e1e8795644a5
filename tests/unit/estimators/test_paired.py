"""The paired difference of two estimates, compared with statsmodels and with synthetic truth."""

import numpy as np
import pytest
from statsmodels.stats.weightstats import DescrStatsW

from graphicl.errors import SetupError
from graphicl.estimators.estimate import Estimate, mean_estimate, of_means, ratio_estimate
from graphicl.estimators.paired import estimate_paired_difference


def test_difference_of_means_equals_the_paired_t_interval():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=8) * 10 + rng.normal([[1], [0]], 1, (2, 8))
    difference = estimate_paired_difference(mean_estimate(first, "walks"), mean_estimate(second, "walks"))
    assert difference.interval == pytest.approx(DescrStatsW(first - second).tconfint_mean())
    assert difference.influence == pytest.approx(mean_estimate(first - second, "walks").influence)


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize(
    "estimate_ratio",
    [
        lambda values: ratio_estimate(*values.T, "walks", "the denominator"),
        lambda values: of_means(lambda means: means[..., 0] / means[..., 1], values, "walks"),
    ],
    ids=["ratio_estimate", "of_means"],
)
def test_interval_covers_the_true_difference_of_ratios(estimate_ratio, correlation):
    rng = np.random.default_rng(0)
    noise = correlation**0.5 * rng.normal(size=(200, 1, 10, 2)) + (1 - correlation) ** 0.5 * rng.normal(
        size=(200, 2, 10, 2)
    )
    samples = noise + np.array([[6, 4], [2, 4]])[:, None]
    intervals = np.array([estimate_paired_difference(*map(estimate_ratio, sample)).interval for sample in samples])
    assert ((intervals[:, 0] < 1) & (intervals[:, 1] > 1)).mean() >= 0.92


def test_systematic_error_does_not_cancel():
    estimate = mean_estimate([1, 2, 4], "walks")
    assert estimate_paired_difference(estimate.with_tolerance(0.5), estimate).interval == pytest.approx(
        (-0.5, 0.5), abs=1e-6
    )


def test_missing_interval_and_withheld_verdict_carry_over():
    estimate = mean_estimate([1, 2], "walks")
    difference = estimate_paired_difference(estimate, estimate.without_verdict("the fit failed"))
    assert (difference.interval, difference.no_verdict_reason) == (None, "the fit failed")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (mean_estimate([1, 2, 3, 4], "walks"), "same units"),
        (Estimate(1, (0, 2), 3, "walks"), "influence of every unit"),
    ],
)
def test_unpaired_estimates_are_rejected(second, message):
    with pytest.raises(SetupError, match=message):
        estimate_paired_difference(mean_estimate([1, 2, 4], "walks"), second)
