"""Tests of the Dirichlet energy, edge gain and subspace angle, on class means with a known geometry."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.stats import ortho_group

from graphicl.errors import NotApplicable
from graphicl.papers.graph_learning.estimators.energy import (
    compute_dirichlet_energy,
    compute_edge_gain,
    compute_normalised_energy,
)
from graphicl.papers.graph_learning.estimators.geometry import (
    estimate_alignment_slope,
    estimate_graph_recovery,
    estimate_mixture_gain,
)
from graphicl.papers.graph_learning.estimators.planes import (
    Crossing,
    compute_lowest_modes,
    compute_transition_matrix,
    estimate_subspace_angle,
)
from graphicl.papers.graph_learning.learners.layouts import compute_blended_layout
from graphicl.verdict import Above, Verdict, compute_verdict
from tests.helpers.synthetic_data import (
    CLOSED,
    GRID_EDGES,
    PAPER,
    RING_EDGES,
    simulate_crossings,
    simulate_planes,
    simulate_two_codes,
)

SEEDS = st.integers(0, 2**32 - 1)
ADJACENCY_MATRICES = st.sampled_from([GRID_EDGES, RING_EDGES])


@given(SEEDS, ADJACENCY_MATRICES, st.floats(0.01, 100))
def test_energy_is_invariant_to_rotation_scale_and_translation(seed, edges, scale):
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(16, 8))
    transformed = scale * means @ ortho_group.rvs(8, random_state=seed) + 50 * rng.normal(size=8)
    assert compute_normalised_energy(transformed, edges) == pytest.approx(compute_normalised_energy(means, edges))
    laplacian = nx.laplacian_matrix(nx.from_numpy_array(edges.astype(int))).toarray()
    assert compute_dirichlet_energy(means, edges) == pytest.approx(np.trace(means.T @ laplacian @ means))


@given(ADJACENCY_MATRICES, st.integers(1, 15))
def test_energy_of_eigenvector_equals_its_eigenvalue(edges, index):
    laplacian = nx.normalized_laplacian_matrix(nx.from_numpy_array(edges.astype(int))).toarray()
    eigenvalues, eigenvectors = np.linalg.eigh(laplacian)
    means = (eigenvectors[:, index] / np.sqrt(edges.sum(axis=1)))[:, None]
    assert compute_normalised_energy(means, edges) == pytest.approx(eigenvalues[index])


def test_energy_excludes_absent_word():
    means = np.random.default_rng(0).normal(size=(16, 8))
    means[0] = np.nan
    expected = compute_normalised_energy(means[1:], GRID_EDGES[1:, 1:])
    assert compute_normalised_energy(means, GRID_EDGES) == pytest.approx(expected)


def test_edge_gain_is_positive_only_for_represented_graph():
    assert compute_edge_gain(compute_lowest_modes(GRID_EDGES), GRID_EDGES, RING_EDGES) > 0.5
    assert compute_edge_gain(compute_lowest_modes(GRID_EDGES), RING_EDGES, GRID_EDGES) < 0
    assert compute_edge_gain(np.eye(16), GRID_EDGES, RING_EDGES) == pytest.approx(0)


@given(SEEDS)
def test_angle_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    grid_plane, ring_plane = rng.normal(size=(2, 2, 6))
    edges = np.stack([CLOSED.with_random_labelling(rng).edges for _ in range(2)], axis=1)
    means = [
        [compute_lowest_modes(grid) @ grid_plane + compute_lowest_modes(ring) @ ring_plane for ring in edges[1]]
        for grid in edges[0]
    ]
    crossing = Crossing(edges, np.array([means, means]))
    expected = np.degrees(subspace_angles(grid_plane.T, ring_plane.T).min())
    assert estimate_subspace_angle([crossing]).value == pytest.approx(expected)


LAYOUT_NAMES = ["two modes", "one step", "two steps", "heat kernel", "narrow heat kernel"]
# Each representation's `encode` function, and the expected verdict on the claim that its angle is above 70°.
REPRESENTATIONS = {
    **{f"separate, {name}": (simulate_two_codes(name, 0)[0], Verdict.SUPPORTED) for name in ["plane", *LAYOUT_NAMES]},
    **{f"one space, {name}": (simulate_two_codes(name, 1)[0], Verdict.CONTRADICTED) for name in LAYOUT_NAMES},
    "blend": (lambda *edges: compute_blended_layout(edges, 0.5), Verdict.CONTRADICTED),
    "blend of one step": (
        lambda grid, ring: compute_transition_matrix(grid) + compute_transition_matrix(ring),
        Verdict.CONTRADICTED,
    ),
}


@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_angle_gives_expected_verdict_for_each_representation(name):
    encode, expected_verdict = REPRESENTATIONS[name]
    estimates = [
        estimate_subspace_angle(simulate_crossings(encode, PAPER.crossed, np.random.default_rng(seed)))
        for seed in range(8)
    ]
    verdicts = [compute_verdict(estimate, Above(70))[0] for estimate in estimates]
    assert set(verdicts) <= {expected_verdict, Verdict.INCONCLUSIVE}
    assert verdicts.count(expected_verdict) >= 7


def test_angle_excludes_absent_word_and_rejects_large_mode_angle():
    encode, _ = simulate_two_codes("heat kernel", 0)
    crossings = simulate_crossings(encode, PAPER.crossed, np.random.default_rng(0))
    crossings[0].means[0, 1, 0, 3] = np.nan
    assert estimate_subspace_angle(crossings).interval[0] > 80
    edges = np.stack([CLOSED.edges] * 2, axis=1)
    edges[1] = CLOSED.with_permutation(7 * np.arange(16) % 16).edges[1]
    with pytest.raises(NotApplicable, match="one blend of them would look like two planes"):
        estimate_subspace_angle([Crossing(edges, crossings[0].means)])


@pytest.mark.parametrize("graph", ["grid", "ring"])
def test_geometry_estimates_are_positive_only_with_planted_layouts(graph):
    with_layouts = simulate_planes(90, PAPER.geometry, np.random.default_rng(0), strength=0.53)
    without_layouts = simulate_planes(90, PAPER.geometry, np.random.default_rng(0), strength=0)
    for estimator in (
        partial(estimate_graph_recovery, graph=graph),
        partial(estimate_mixture_gain, graph=graph),
        estimate_alignment_slope,
    ):
        assert estimator(with_layouts).interval[0] > 0
        assert abs(estimator(without_layouts).value) < estimator(with_layouts).value / 4
