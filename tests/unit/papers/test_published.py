"""Estimates from the authors' published data. It is not bundled, so GRAPHICL_PUBLISHED must name a clone."""

import os

import pytest

import graphicl
from graphicl.errors import NotApplicable, SetupError
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.papers.graph_learning.estimators.blends import estimate_blend_interaction
from graphicl.papers.graph_learning.estimators.complexity_prior import (
    estimate_bounded_penalty,
    estimate_complexity_penalty,
)
from graphicl.papers.graph_learning.estimators.energy import compute_edge_gain, compute_normalised_energy
from graphicl.papers.graph_learning.estimators.transitions import estimate_transition_gap
from graphicl.papers.graph_learning.sources.published import CLONE_COMMAND
from graphicl.verdict import Above, Verdict, compute_verdict
from tests.helpers.claim_cases import CASES_BY_LABEL


@pytest.fixture(scope="module")
def published(shared_store):
    """Return the study of the authors' data in GRAPHICL_PUBLISHED, or skip the test if that is unset."""
    directory = os.environ.get("GRAPHICL_PUBLISHED")
    if not directory:
        pytest.skip(f"set GRAPHICL_PUBLISHED to the directory created by: {CLONE_COMMAND}")
    return graphicl.load(f"published:{directory}", store=shared_store)


@pytest.mark.parametrize(
    ("vocabulary", "model", "mse", "aic", "bic"),
    [
        ("disjoint", "per_graph", 0.016290, -1709.8, -1668.1),
        ("disjoint", "mixture_bias", 0.017506, -1618.7, -1592.6),
        ("overlap", "per_graph", 0.014264, -1889.0, -1847.4),
        ("overlap", "mixture_bias", 0.015349, -1796.1, -1770.1),
    ],
)
def test_fits_match_published_mse_aic_and_bic(published, vocabulary, model, mse, aic, bic):
    fit = getattr(published.belief_fits(vocabulary), model)
    assert fit.cells.counts[0].sum() == 1349
    assert fit.mse[0] == pytest.approx(mse, abs=1e-6)
    assert [fit.compute_criterion(name, 1349)[0] for name in ("AIC", "BIC")] == pytest.approx([aic, bic], abs=0.2)


@pytest.mark.parametrize(
    ("vocabulary", "criterion", "gap"),
    [("disjoint", "AIC", 91), ("overlap", "AIC", 93), ("disjoint", "BIC", 75), ("overlap", "BIC", 77)],
)
def test_per_graph_claim_matches_published_criterion_gaps(published, vocabulary, criterion, gap):
    result = ClaimEvaluator(published).evaluate(CASES_BY_LABEL[f"behaviour.per-graph-wins[{vocabulary},{criterion}]"])
    assert (result.estimate, result.paper) == (pytest.approx(gap, abs=0.6), gap)
    assert "neither model" not in (result.reason or "")


@pytest.mark.parametrize(("vocabulary", "transition_gap"), [("disjoint", 72), ("overlap", 75)])
def test_complexity_penalty_is_positive_and_inconclusive(published, vocabulary, transition_gap):
    estimate = estimate_complexity_penalty(published.belief_fits(vocabulary))
    assert estimate.value > 0
    assert compute_verdict(estimate, Above(0))[0] is Verdict.INCONCLUSIVE
    assert estimate_transition_gap(published.belief_fits(vocabulary)).value == pytest.approx(transition_gap, abs=1.5)


@pytest.mark.parametrize(
    ("ratio", "energies", "gains"),
    [
        (None, (1.043, 1.062), None),
        (0, (0.884, 0.992), (0.33, -0.37)),
        (0.5, (0.928, 0.910), (0.18, 0.09)),
        (1, (0.948, 0.842), (0.05, 0.28)),
    ],
)
def test_energies_and_edge_gains_match_expected_values(published, ratio, energies, gains):
    (labelling,) = published.geometry()
    grid, ring = labelling.edges.values()
    means = labelling.structureless if ratio is None else labelling.get_class_means(ratio)
    actual_energies = [compute_normalised_energy(means.pooled, edges) for edges in (grid, ring)]
    assert actual_energies == pytest.approx(energies, abs=0.001)
    if gains:
        actual_gains = [
            compute_edge_gain(labelling.compute_learned_means(ratio), *pair) for pair in ((grid, ring), (ring, grid))
        ]
        assert actual_gains == pytest.approx(gains, abs=0.005)


@pytest.mark.parametrize(("vocabulary", "penalty_at_chance"), [("disjoint", -0.02), ("overlap", 0.05)])
def test_bounded_penalty_is_positive_but_near_zero_with_p0_at_chance(published, vocabulary, penalty_at_chance):
    estimate = estimate_bounded_penalty(published.belief_fits(vocabulary))
    assert compute_verdict(estimate, Above(0))[0] is Verdict.SUPPORTED
    assert estimate.details["with p0 at chance"] == pytest.approx(penalty_at_chance, abs=0.015)


def test_blend_interaction_has_no_interval_and_crossed_is_not_applicable(published):
    blend = estimate_blend_interaction(published.geometry())
    assert (blend.value, blend.interval) == (pytest.approx(1.18, abs=0.005), None)
    with pytest.raises(NotApplicable, match="no data"):
        published.crossed()


def test_missing_data_error_suggests_git_clone(tmp_path):
    with pytest.raises(SetupError, match="git clone"):
        graphicl.load(f"published:{tmp_path}")
