"""The graph experiments and estimators on scripted learners, whose true parameters are known."""

import numpy as np
import pytest

import graphicl
from graphicl.common.rng import create_rng
from graphicl.estimators.estimate import mean_estimate
from graphicl.estimators.patching import patch_effect
from graphicl.papers.graph_learning.estimators import strict
from graphicl.papers.graph_learning.estimators.behaviour import estimate_criterion_difference
from graphicl.papers.graph_learning.estimators.blends import estimate_blend_interaction
from graphicl.papers.graph_learning.estimators.complexity_prior import estimate_complexity_penalty
from graphicl.papers.graph_learning.estimators.geometry import estimate_energy_correlation
from graphicl.papers.graph_learning.estimators.planes import estimate_subspace_angle
from graphicl.papers.graph_learning.estimators.steering import estimate_steering_effect
from graphicl.papers.graph_learning.estimators.transitions import estimate_transition_gap
from graphicl.papers.graph_learning.experiments.patching import build_pair_trials
from graphicl.papers.graph_learning.experiments.strict import count_successors
from graphicl.papers.graph_learning.sources.learners import LEARNERS
from graphicl.papers.graph_learning.tasks.unseen import list_edge_cuts, sample_walk_avoiding
from graphicl.papers.graph_learning.tasks.walks import Walk
from graphicl.verdict import Above, Below, Verdict, compute_verdict
from tests.helpers.synthetic_data import CLOSED, GRID_EDGES


@pytest.fixture
def load_learner(shared_store):
    """Return a function that loads the study of reference:`name`, on the shared store."""
    return lambda name, profile="paper": graphicl.load(f"reference:{name}", profile=profile, store=shared_store)


@pytest.mark.parametrize("name", ["believer", *(name for name in LEARNERS if name.endswith("copier"))])
@pytest.mark.slow
def test_strict_claims_support_believer_and_contradict_copiers(load_learner, name):
    """Calls the estimators directly, so that no precondition can exempt a copier."""
    study = load_learner(name)
    verdicts = [
        compute_verdict(strict.estimate_matched_count_difference(study.own_counts()), Above(0.02))[0],
        compute_verdict(strict.estimate_unseen_share(study.unseen_edges()), Above(0.2))[0],
        compute_verdict(estimate_blend_interaction(study.geometry()), Below(0.5))[0],
    ]
    assert verdicts == [Verdict.SUPPORTED if name == "believer" else Verdict.CONTRADICTED] * 3


def test_copier_has_positive_penalty_and_aic_gap(load_learner):
    fits = load_learner("copier").belief_fits("disjoint")
    assert estimate_complexity_penalty(fits).value > 0
    assert estimate_criterion_difference(fits, "AIC").value > 0


@pytest.mark.slow
def test_experiments_recover_believer_parameters(load_learner):
    study = load_learner("believer")
    low, high = estimate_complexity_penalty(study.belief_fits("overlap")).interval
    assert 0 < low < 0.2 < high
    assert estimate_transition_gap(study.belief_fits("overlap")).value == pytest.approx(200, abs=10)
    assert estimate_subspace_angle(study.crossed()).value > 85
    patch_effects = [patch_effect(study.patching(), layer).value for layer in (16, 26, 30)]
    assert patch_effects == pytest.approx([0.6, 0.86, 0.987], abs=1e-3)
    assert estimate_steering_effect(load_learner("believer", "quick").steering(), 5).interval[0] > 0.05


def test_copier_counts_bigrams_and_ignores_prompt_metadata(load_learner):
    study = load_learner("copier")
    probabilities = np.exp(study.outputs([1, 2, 1, 2, 1, 3, 1], [1, 2, 3], [2, -1])[0])
    expected = np.array([[0.05, 1.05, 0], [0.05, 2.05, 1.05]]) / [[1.1], [3.15]]
    assert probabilities == pytest.approx(expected, abs=0.08)

    prompts = build_pair_trials(study, 1, 100, 1)[0].prompts
    ids = [prompt.ids for prompt in prompts]
    np.testing.assert_array_equal(study.outputs(prompts, [1, 2, 3], [2, -1]), study.outputs(ids, [1, 2, 3], [2, -1]))
    np.testing.assert_array_equal(study.states(prompts, 25), study.states(ids, 25))


def test_cut_edge_is_never_crossed_and_controls_are_not_neighbours():
    candidate_cuts = list_edge_cuts(GRID_EDGES)
    assert len(candidate_cuts) == 32
    for seed, candidate_cut in enumerate(candidate_cuts):
        walk, cut = sample_walk_avoiding(CLOSED, candidate_cut, 2000, create_rng(seed))
        edges = walk.labelled.edges[0]
        assert walk.words[-1] == cut.start
        assert edges[walk.words[:-1], walk.words[1:]].all()
        assert np.flatnonzero(edges[cut.start] & ~walk.find_seen_neighbours()).tolist() == [cut.end]
        assert not edges[cut.start, list(cut.controls)].any()
        assert (edges[list(cut.controls)].sum(axis=1) == edges[cut.end].sum() - 1).all()


def test_successor_counts_exclude_later_positions():
    walk = Walk(CLOSED, np.array([0, 1, 0, 1, 0, 4, 0]), np.zeros(7, dtype=int), 0)
    assert count_successors(walk, np.array([0, 2, 4, 6])).tolist() == [[0, 0], [0, 1], [0, 2], [1, 2]]


def test_identical_rank_correlations_give_nonzero_interval_width(load_learner):
    estimate = estimate_energy_correlation(load_learner("believer", "quick").geometry(), "ring")
    assert (estimate.value, *estimate.interval) == pytest.approx((1, 1 - 3 / 8 * 12 / (6**3 - 6), 1))


@pytest.mark.parametrize("name", ["believer", "copier"])
@pytest.mark.slow
def test_windowed_and_single_position_intervals_overlap(load_learner, name, tmp_path):
    """Uses the paper's walk length. A window's sites precede the walk's end, which matters while learning is fast."""
    intervals = []
    for base_profile, lengths, pair_count in (("thorough", [100, 600, 620], 8), ("paper", [90, 590, 610], 48)):
        profile_path = tmp_path / f"{base_profile}.toml"
        profile_path.write_text(
            f'extends = "{base_profile}"\n'
            f"patching.pairs = {pair_count}\n"
            f"steering = {{pairs = {pair_count}, training_contexts = {2 * pair_count}}}\n"
            f"behaviour = {{lengths = {lengths}, mixture_ratios = [0, 1]}}"
        )
        study = load_learner(name, str(profile_path))
        accuracy = study.behaviour("disjoint").query("mixture_ratio == 1 and length == 590")["accuracy"]
        estimates = [
            mean_estimate(accuracy, "walks"),
            patch_effect(study.patching(), 26),
            estimate_steering_effect(study.steering(), 5),
        ]
        intervals.append([estimate.interval for estimate in estimates])
    lower_bounds, upper_bounds = np.transpose(intervals, (2, 0, 1))
    assert (lower_bounds.max(axis=0) <= upper_bounds.min(axis=0) + 1e-5).all(), intervals
