"""Tests of the belief-curve fits and their estimators, on simulated accuracy with known parameters."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares
from scipy.special import expit

from graphicl.papers.graph_learning.estimators import sigmoids
from graphicl.papers.graph_learning.estimators.behaviour import (
    estimate_criterion_difference,
    estimate_gain_over_shared_curve,
    estimate_held_out_difference,
)
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.complexity_prior import estimate_complexity_penalty
from graphicl.papers.graph_learning.estimators.transitions import estimate_transition_gap, estimate_transition_shift
from graphicl.store.keys import compute_digest
from graphicl.verdict import Above, Verdict, compute_verdict
from tests.helpers.synthetic_data import EARLY, PAPER, QUICK, Beliefs

SEEDS = st.integers(0, 2**32)
SHARED_CURVE = Beliefs(penalty=0, transitions=(600, 600), p0=(0.2, 0.2), noise=0.05)
_FITS_BY_DIGEST = {}


def fit_with_cache(curves, cells):
    """Return a copy of `sigmoids.fit_draws(curves, cells)`, computing each distinct fit once."""
    key = compute_digest(curves, cells)
    if key not in _FITS_BY_DIGEST:
        _FITS_BY_DIGEST[key] = sigmoids.fit_draws(curves, cells)
    return {name: values.copy() for name, values in _FITS_BY_DIGEST[key].items()}


def simulate_fits(beliefs, seed=0, fitter=fit_with_cache):
    """Return the fits to a table of the paper's size that is simulated from `beliefs`."""
    return BeliefFits(beliefs.table(PAPER.behaviour, np.random.default_rng(seed)), fitter)


def compute_sign_verdict(estimate):
    """Return the verdict on the claim that `estimate` is positive."""
    verdict, _ = compute_verdict(estimate, Above(0))
    return verdict


@settings(max_examples=4)
@given(SEEDS, st.floats(0.05, 0.25))
@pytest.mark.slow
def test_fit_recovers_true_parameters(seed, penalty):
    fits = simulate_fits(Beliefs(penalty=penalty, b_ring=-10, noise=0.001), seed)
    curves = fits.per_graph.curves
    cell_parameters = curves.unpack_parameters(fits.per_graph.parameters)
    b, _, alpha, q = (curves.average_by_curve(values)[0] for values in cell_parameters)
    assert estimate_complexity_penalty(fits).value == pytest.approx(penalty, abs=0.02)
    assert b[1] == pytest.approx(-10, abs=0.5)
    assert alpha == pytest.approx(0.2, abs=0.05)
    assert q == pytest.approx(0.93, abs=0.005)
    assert estimate_transition_gap(fits).value == pytest.approx(200, abs=3)


def test_multithreaded_fit_matches_single_threaded_fit(monkeypatch):
    monkeypatch.setattr(sigmoids, "_VALUES_PER_BATCH", 2**30)
    single_threaded = simulate_fits(Beliefs(), fitter=sigmoids.fit_draws).per_graph
    monkeypatch.setattr(sigmoids, "_VALUES_PER_BATCH", 2**12)
    multithreaded = simulate_fits(Beliefs(), fitter=sigmoids.fit_draws).per_graph
    np.testing.assert_allclose(single_threaded.squared_error, multithreaded.squared_error, rtol=1e-6)
    np.testing.assert_allclose(single_threaded.predict_accuracy(), multithreaded.predict_accuracy(), atol=1e-4)


@pytest.mark.parametrize(
    ("beliefs", "expected_verdict"),
    [(Beliefs(), Verdict.SUPPORTED), (Beliefs(penalty=-0.06, b_ring=-9), Verdict.CONTRADICTED)],
)
def test_verdict_matches_sign_of_true_penalty(beliefs, expected_verdict):
    estimate = estimate_complexity_penalty(simulate_fits(replace(beliefs, noise=0.003)))
    assert estimate.value == pytest.approx(beliefs.penalty, abs=0.025)
    assert compute_sign_verdict(estimate) is expected_verdict


@settings(max_examples=4)
@given(SEEDS)
def test_zero_penalty_with_early_transition_is_not_supported(seed):
    estimate = estimate_complexity_penalty(simulate_fits(EARLY, seed))
    assert compute_sign_verdict(estimate) is not Verdict.SUPPORTED


def test_paper_bounds_bias_zero_penalty_upwards_and_are_reported():
    estimate = estimate_complexity_penalty(simulate_fits(replace(EARLY, noise=0.02)))
    assert estimate.value > 0.1
    assert estimate.interval[0] < 0
    assert estimate.details["at a bound"]


def test_flat_likelihood_gives_futility_reason():
    _, reason = compute_verdict(estimate_complexity_penalty(simulate_fits(EARLY)), Above(0))
    assert "more data is unlikely to decide it, as the likelihood is flat" in reason


@pytest.mark.parametrize("beliefs", [Beliefs(), EARLY])
def test_scipy_finds_no_better_fit(beliefs):
    table = beliefs.table(PAPER.behaviour, np.random.default_rng(1))
    fit = BeliefFits(table).per_graph
    rows = table[table["training"]]
    p0_by_ratio = rows[rows["length"] <= 100].groupby(["graph", "mixture_ratio"])["accuracy"].mean()
    p0_by_graph = p0_by_ratio.groupby("graph").mean()
    p0 = rows["graph"].map(p0_by_graph).to_numpy()
    graph_indices = (rows["graph"] == "ring").to_numpy().astype(int)
    evidence = np.where(graph_indices, rows["mixture_ratio"], 1 - rows["mixture_ratio"]) * rows["length"].to_numpy()

    def compute_residuals(parameters):
        """Return Eq. 4's prediction minus the accuracy for each training row, independently of `sigmoids`."""
        b = parameters[0] - parameters[1] * rows["complexity"].to_numpy()
        log_gamma, alpha, q = (parameters[offset + graph_indices] for offset in (2, 4, 6))
        log_odds = b + np.exp(log_gamma) * evidence ** (1 - alpha)
        return p0 + (q - p0) * expit(log_odds) - rows["accuracy"].to_numpy()

    assert (compute_residuals(fit.parameters[0]) ** 2).mean() == pytest.approx(fit.mse[0], rel=1e-9)
    lower = [-15, -2, -14, -14, 0, 0, *p0_by_graph]
    upper = [15, 2, np.log(50), np.log(50), 0.99, 0.99, 1, 1]
    for initial_parameters in (np.clip(fit.parameters[0], lower, upper), [-3, 0.05, -2, -2, 0.3, 0.3, 0.9, 0.9]):
        scipy_fit = least_squares(compute_residuals, initial_parameters, bounds=(lower, upper))
        assert fit.mse[0] <= (scipy_fit.fun**2).mean() * (1 + 1e-5)


def test_information_criteria_match_statsmodels():
    table = Beliefs().table(PAPER.behaviour, np.random.default_rng(0))
    fits = BeliefFits(table, fit_with_cache)
    for fit, parameter_count in [(fits.per_graph, 8), (fits.mixture_bias, 5)]:
        rows = table[table["training"]].merge(fits.cell_table.assign(predicted=fit.predict_accuracy()[0]))
        residuals = (rows["accuracy"] - rows["predicted"]).to_numpy()
        # Regressors that are orthogonal to the residuals leave them unchanged, but count as parameters.
        regressors = np.random.default_rng(0).normal(size=(len(rows), parameter_count))
        regressors -= np.outer(residuals, residuals @ regressors) / (residuals @ residuals)
        reference = sm.OLS(residuals, regressors).fit()
        criteria = [fit.compute_criterion(name, len(rows))[0] for name in ("AIC", "BIC")]
        assert criteria == pytest.approx([reference.aic, reference.bic])


@pytest.mark.parametrize("criterion", ["AIC", "BIC"])
def test_information_criteria_select_generating_model(criterion):
    per_graph_fits = simulate_fits(Beliefs())
    assert estimate_criterion_difference(per_graph_fits, criterion).interval[0] > 0
    assert estimate_held_out_difference(per_graph_fits).interval[0] > 0
    mixture_bias_fits = simulate_fits(replace(SHARED_CURVE, is_diluted=False))
    assert estimate_criterion_difference(mixture_bias_fits, criterion).interval[1] < 0
    assert estimate_held_out_difference(mixture_bias_fits).interval[1] < 0


def test_gain_over_shared_curve_is_positive_only_if_true_curves_differ():
    assert estimate_gain_over_shared_curve(simulate_fits(Beliefs())).interval[0] > 0
    low, high = estimate_gain_over_shared_curve(simulate_fits(SHARED_CURVE)).interval
    assert low < 0 <= high


def test_nested_fits_recover_each_graphs_p0_from_mirrored_ratios():
    sizes = PAPER.behaviour.model_copy(update={"mixture_ratios": [0, 0.2, 0.3, 0.7, 1]})
    fits = BeliefFits(replace(SHARED_CURVE, p0=(0.4, 0.1), noise=0.002).table(sizes, np.random.default_rng(0)))
    assert set(fits.mixture_ratios[fits.is_mirrored]) == {0, 0.3, 0.7, 1}
    for fit in fits.nested_fits:
        coefficients = fit.parameters[0, : fit.curves.coefficient_count]
        assert coefficients[-2:] == pytest.approx([0.4, 0.1], abs=0.002)


def test_dilution_shifts_transition_in_all_tokens_but_not_in_grid_tokens():
    beliefs = Beliefs(transitions=(300, 200), noise=0.03)
    diluted_fits = simulate_fits(beliefs)
    assert compute_sign_verdict(estimate_transition_shift(diluted_fits, "all tokens")) is Verdict.SUPPORTED
    assert compute_sign_verdict(estimate_transition_shift(diluted_fits, "grid tokens")) is not Verdict.SUPPORTED
    undiluted_fits = simulate_fits(replace(beliefs, is_diluted=False))
    assert estimate_transition_shift(undiluted_fits, "grid tokens").value == pytest.approx(-1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_transitions_beyond_measured_lengths_give_no_false_verdict(seed):
    """The true transitions are after the last length, so the fitted N* is noise and must not count as a trend."""
    fits = BeliefFits(Beliefs().table(QUICK.behaviour, np.random.default_rng(seed)), fit_with_cache)
    estimates = [
        estimate_transition_shift(fits, "all tokens"),
        estimate_transition_shift(fits, "grid tokens"),
        estimate_transition_gap(fits),
    ]
    verdicts = [compute_sign_verdict(estimate) for estimate in estimates]
    assert verdicts[1] is Verdict.INCONCLUSIVE
    assert Verdict.CONTRADICTED not in verdicts


@pytest.mark.slow
def test_dilution_with_censored_transitions_is_rarely_decided():
    """At ρ = 0.8 the true N* is 4,000, twice the last length."""
    estimates = [
        estimate_transition_shift(simulate_fits(Beliefs(noise=0.05), seed), "grid tokens") for seed in range(10)
    ]
    assert sum(compute_sign_verdict(estimate).is_decided for estimate in estimates) <= 1
    assert estimates[0].details["transitions reached"] in ("5 of 8", "6 of 8")


@pytest.mark.parametrize("seed", range(5))
def test_nearly_flat_grid_curve_does_not_contradict_transition_gap(seed):
    fits = simulate_fits(Beliefs(penalty=0, b_ring=-6, alpha=0.5, transitions=(5000, 1500), noise=0.05), seed)
    assert compute_sign_verdict(estimate_transition_gap(fits)) is not Verdict.CONTRADICTED
