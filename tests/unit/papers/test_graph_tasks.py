"""Tests of the labelled graphs, the random walks on them, and word substitution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphicl.common.rng import create_rng
from graphicl.errors import SetupError
from graphicl.papers.graph_learning.tasks.graphs import GRID, RING, LabelledGraphs, compute_complexity
from graphicl.papers.graph_learning.tasks.pairs import sample_matched_pairs
from graphicl.papers.graph_learning.tasks.walks import (
    Walk,
    sample_segmented_walk,
    sample_stepwise_walk,
    sample_structureless_walk,
)
from graphicl.papers.nouns import find_substitutions
from tests.helpers.synthetic_data import CLOSED, GRID_EDGES, PAPER, RING_EDGES

SEEDS = st.integers(0, 2**32)
MIXTURE_RATIOS = st.floats(0, 1)
OVERLAP = LabelledGraphs.from_adjacency([GRID_EDGES, RING_EDGES], [PAPER.words.grid, PAPER.words.overlap])


def find_valid_steps(walk):
    """Return a mask of the steps that follow an edge of the graph that the walk is on."""
    return walk.labelled.edges[walk.graphs[:-1], walk.words[:-1], walk.words[1:]]


def test_graphs_match_paper():
    assert (compute_complexity(GRID_EDGES), compute_complexity(RING_EDGES)) == (96, 64)
    assert (GRID_EDGES & RING_EDGES).sum() // 2 == 12
    assert [CLOSED.words[word] for word in np.flatnonzero(GRID_EDGES[5])] == ["bird", "house", "plane", "sand"]
    assert len(OVERLAP.words) == 29
    assert [compute_complexity(edges) for edges in OVERLAP.edges] == [96, 64]


@given(SEEDS, MIXTURE_RATIOS)
def test_stepwise_walk_follows_edges(seed, ratio):
    walk = sample_stepwise_walk(CLOSED.with_random_labelling(create_rng(seed)), ratio, 2000, create_rng(seed, "walk"))
    assert find_valid_steps(walk).all()
    assert (walk.graphs == RING).mean() == pytest.approx(ratio, abs=0.05)


@given(SEEDS, MIXTURE_RATIOS)
def test_segmented_walk_follows_edges_within_segments(seed, ratio):
    walk = sample_segmented_walk(
        OVERLAP.with_shuffled_graph(GRID, create_rng(seed)), ratio, 3995, 10, create_rng(seed, "walk")
    )
    assert len(walk.words) == 3995
    assert find_valid_steps(walk)[np.arange(3994) % 10 != 9].all()
    assert not find_valid_steps(walk).all()
    assert (np.flatnonzero(np.diff(walk.graphs)) % 10 == 9).all()
    assert (walk.graphs == RING).mean() == pytest.approx(ratio, abs=0.1)


def test_walk_visits_words_in_proportion_to_degree():
    walk = sample_stepwise_walk(CLOSED, 0, 100_000, create_rng(0))
    assert np.bincount(walk.words) / 100_000 == pytest.approx(GRID_EDGES.sum(axis=1) / 48, abs=0.004)


def test_shuffling_grid_leaves_ring_unchanged():
    shuffled = OVERLAP.with_shuffled_graph(GRID, create_rng(0))
    assert (shuffled.edges[RING] == OVERLAP.edges[RING]).all()
    assert (shuffled.edges[GRID] != OVERLAP.edges[GRID]).any()
    assert shuffled.list_nodes(GRID) == OVERLAP.list_nodes(GRID)


def test_structureless_walk_has_uniform_bigrams():
    words = sample_structureless_walk(CLOSED, 100_000, create_rng(0)).words
    assert np.bincount(16 * words[:-1] + words[1:]) / 100_000 == pytest.approx(1 / 256, rel=0.25)


@given(SEEDS)
def test_matched_pairs_have_equal_and_balanced_final_words(seed):
    pairs = sample_matched_pairs(CLOSED, 32, 50, seed, "pairs")
    for clean, corrupt in pairs:
        assert clean.words[-1] == corrupt.words[-1]
        assert GRID_EDGES[clean.words[:-1], clean.words[1:]].all()
        assert RING_EDGES[corrupt.words[:-1], corrupt.words[1:]].all()
    assert (np.bincount([clean.words[-1] for clean, _ in pairs]) == 2).all()


def test_matched_pairs_depend_on_purpose_but_not_on_pair_count():
    def sample_clean_words(pair_count, purpose):
        """Return the [pair, position] words of the clean walks of `pair_count` matched pairs."""
        return np.array([clean.words for clean, _ in sample_matched_pairs(CLOSED, pair_count, 50, 0, purpose)])

    words = sample_clean_words(3, "a")
    assert (words == sample_clean_words(20, "a")[:3]).all()
    assert not (words == sample_clean_words(3, "b")).all(axis=1).any()


def test_edge_counts_as_seen_in_either_direction():
    walk = Walk(CLOSED, np.array([5, 1, 2, 6, 10, 9, 5]), np.zeros(7, dtype=int), 0)
    assert np.flatnonzero(walk.find_seen_neighbours()).tolist() == [1, 9]


def test_substitution_preserves_overlaps_and_adds_none():
    token_ids = {"rock": None, "table": 1, "sand": 2, "Sand": 2, "chair": 3, "river": 4}
    substitutions = find_substitutions(["rock", "sand", "table", "rock", "Sand"], token_ids.get)
    assert substitutions == {"rock": "chair", "Sand": "river"}
    with pytest.raises(SetupError, match="not single tokens"):
        find_substitutions(["a", "b", "c", "d"], token_ids.get)
