"""Interval methods, and the estimators of patching and steering effects, on simulated data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from graphicl.errors import NotApplicable
from graphicl.estimators import patching
from graphicl.estimators.estimate import mean_estimate, of_means
from graphicl.estimators.trends import compute_slope, compute_spearman
from graphicl.papers.graph_learning.estimators import steering
from graphicl.papers.graph_learning.estimators.contrasts import compute_contrast
from graphicl.verdict import Below, Replicating, Verdict, compute_verdict
from tests.helpers.synthetic_data import PAPER, QUICK, simulate_patching, simulate_steering

SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.integers(3, 40))
def test_intervals_and_trends_agree_with_scipy(seed, sample_size):
    x, y = np.random.default_rng(seed).normal(size=(2, sample_size))
    assert mean_estimate(x, "walks").interval == pytest.approx(tuple(stats.ttest_1samp(x, 0).confidence_interval()))
    assert compute_spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert compute_slope(y, on=x) == pytest.approx(stats.linregress(x, y).slope)


def test_bootstrap_interval_matches_t_interval_width_on_a_small_sample():
    values = np.random.default_rng(0).normal(size=8)
    bootstrap_width = np.ptp(of_means(lambda means: means, values, "").interval)
    t_interval_width = np.ptp(mean_estimate(values, "").interval)
    assert bootstrap_width == pytest.approx(t_interval_width, rel=0.1)
    assert of_means(lambda means: means, values[:2], "").interval is None


def test_contrast_is_a_difference_of_mean_logits():
    positive_mask, negative_mask = np.array([[1, 1, 0, 0], [0, 1, 1, 0]], dtype=bool)
    assert compute_contrast(np.array([5.0, 3, 1, 100]), positive_mask, negative_mask) == 2


def test_simulated_patch_effects_are_recovered():
    table = simulate_patching({14: 0.3, 30: 0.9}, 0.05, 200, np.random.default_rng(0)).sample(frac=1, random_state=0)
    assert patching.patch_effect(table, 30).value == pytest.approx(0.9, abs=0.01)
    assert patching.estimate_patch_increase(table, 14, 30).value == pytest.approx(0.6, abs=0.02)
    assert patching.estimate_held_out_contrast(table, 14).value == pytest.approx(-0.8, abs=0.2)
    with pytest.raises(NotApplicable, match="layer 26"):
        patching.patch_effect(table, 26)


def test_small_denominator_distorts_only_the_mean_of_ratios():
    table = simulate_patching({30: 0.9}, 0.05, 200, np.random.default_rng(0))
    table.loc[0, "target"] = table.loc[0, "source"] + 1e-3
    assert patching.patch_effect(table, 30).value == pytest.approx(0.9, abs=0.02)
    assert patching.estimate_mean_patch_ratio(table, 30).value > 2


def test_simulated_steering_effects_are_recovered():
    def simulate_rows(effect, **condition):
        """Return low-noise steering rows of the paper's size, with the true `effect` under `condition`."""
        return simulate_steering(
            effect, PAPER.steering, np.random.default_rng(0), spread=0.01, vector_spread=0.01, **condition
        )

    table = pd.concat(
        [
            simulate_rows(0.4 + 0.02 * np.arange(-4, 5)),
            simulate_rows(0.1, alpha=1.0),
            simulate_rows(0.15, alpha=2.0),
            simulate_rows(-0.2, alpha=-5.0),
            simulate_rows(0.25, towards="ring"),
            simulate_rows(0.05, alpha=-5.0, towards="ring"),
            simulate_rows(0.03, vector="random"),
            simulate_rows(0.9, alpha=1.0, vector="patch"),
        ]
    )
    shift = table["edited"] - table["source"]
    gap = table["target"] - table["source"]
    table = table.assign(standardised_moved=shift, standardised_gap=gap, grid_only_moved=shift / 2, grid_only_gap=gap)
    assert steering.estimate_directed_effect(table, 5).interval[0] == pytest.approx(0.15, abs=0.005)
    table = table.assign(squared_moved=(0.1 * gap.mean()) ** 2, norm=1.0)
    assert steering.estimate_control_ratio(table, 5).value == pytest.approx(0.1 / 0.4, abs=0.003)
    estimates = [
        steering.estimate_steering_effect(table, 5),
        steering.estimate_mean_steering_ratio(table, 5),
        steering.estimate_steering_effect(table, 5, "random"),
        steering.estimate_min_increase(table, [1, 2, 5]),
        steering.estimate_layer_slope(table, 5),
        steering.estimate_direction_asymmetry(table, 5),
        steering.estimate_directed_effect(table, 5),
        steering.estimate_patching_advantage(table, 5),
        steering.estimate_held_out_advantage(table, 5),
    ]
    assert [estimate.value for estimate in estimates] == pytest.approx(
        [0.4, 0.4, 0.03, 0.05, 0.02, 0.2, 0.3, 0.5, 0.5], abs=0.003
    )


def test_interval_includes_the_sampling_error_of_the_steering_vector():
    def compute_interval_width(vector_spread):
        """Return the width of the steering effect's interval when the vector's noise is `vector_spread`."""
        table = simulate_steering(
            0.4, QUICK.steering, np.random.default_rng(0), spread=0.01, vector_spread=vector_spread
        )
        return np.ptp(steering.estimate_steering_effect(table, 5).interval)

    assert compute_interval_width(1) > 20 * compute_interval_width(0)


def test_exact_replication_of_table_1_is_supported_with_probability_90_percent():
    """The published value is itself a noisy estimate, with the paper's standard error at layer 16."""
    sample_pairs = np.random.default_rng(0).normal(0.598, 0.013 * 200**0.5, (2000, 2, 200))
    verdicts = [
        compute_verdict(mean_estimate(replication, ""), Replicating(original.mean(), 0.013, 0.04))[0]
        for original, replication in sample_pairs
    ]
    assert 0.9 <= verdicts.count(Verdict.SUPPORTED) / 2000 < 0.93


def test_zero_norm_random_vector_is_inconclusive():
    rng = np.random.default_rng(0)
    table = pd.concat(
        [
            simulate_steering(0.4, QUICK.steering, rng),
            simulate_steering(0, QUICK.steering, rng, vector="random"),
        ]
    )
    table = table.assign(squared_moved=0.0, norm=np.where((table["layer"] == 22) & (table["fold"] == -1), 0.0, 1.0))
    for estimate in (steering.estimate_control_ratio(table, 5), steering.estimate_steering_effect(table, 5, "random")):
        verdict, reason = compute_verdict(estimate, Below(0.5))
        assert verdict is Verdict.INCONCLUSIVE
        assert "the real vector at layer 22 is only sampling noise" in reason
