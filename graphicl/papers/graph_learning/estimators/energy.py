"""Measures of how close a graph's neighbours are in a matrix of class means.

Means have shape [word, width], and adjacency matrices [word, word]. Absent words, whose means are NaN, are excluded.
"""

import numpy as np

from graphicl.common.arrays import Bools, Floats
from graphicl.errors import NotApplicable
from graphicl.papers.graph_learning.estimators.class_means import centre_means, find_present_words


def compute_squared_distances(means: Floats) -> Floats:
    """Return the squared Euclidean distances between the rows of `means`, as [present word, present word]."""
    gram = centre_means(means) @ centre_means(means).T
    distances: Floats = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return distances


def compute_dirichlet_energy(means: Floats, edges: Bools) -> float:
    """Return the Dirichlet energy (Eq. 5): the sum of ‖hᵢ - hⱼ‖² over the undirected edges, where h is `means`."""
    return float(compute_squared_distances(means)[_restrict_to_present_words(edges, means)].sum() / 2)


def compute_normalised_energy(means: Floats, edges: Bools) -> float:
    """Return E_norm (Eq. 6), which is about 1 without structure, and lower when neighbours are close.

    It is the Dirichlet energy divided by Σ dᵢ ‖hᵢ - m‖², where h is `means`, d the degrees, and m the degree-weighted
    average of h.

    Raises:
        NotApplicable: No edge joins two present words.
    """
    degrees = _restrict_to_present_words(edges, means).sum(axis=1)
    if not degrees.any():
        raise NotApplicable("no two neighbours came up in the window. Raise geometry.window or geometry.walks")
    present_means = means[find_present_words(means)]
    deviations = present_means - np.average(present_means, axis=0, weights=degrees)
    weighted_sum_of_squares = degrees @ (deviations**2).sum(axis=1)
    return float(compute_dirichlet_energy(means, edges) / weighted_sum_of_squares)


def compute_edge_gain(learned_means: Floats, edges: Bools, other_edges: Bools) -> float:
    """Return the edge gain 1 - D_exclusive / D_unconnected of the graph `edges`.

    D_exclusive is the mean squared distance over the edges that are in `edges` but not in `other_edges`. D_unconnected
    is that over the pairs of words that are adjacent in neither graph.

    Raises:
        NotApplicable: Either set of pairs is empty.
    """
    distances = compute_squared_distances(learned_means)
    is_exclusive = _restrict_to_present_words(edges & ~other_edges, learned_means)
    is_unconnected = _restrict_to_present_words(~(edges | other_edges | np.eye(len(edges), dtype=bool)), learned_means)
    if not (is_exclusive.any() and is_unconnected.any()):
        raise NotApplicable("it needs edges that only this graph has, and pairs that neither graph joins")
    return float(1 - distances[is_exclusive].mean() / distances[is_unconnected].mean())


def _restrict_to_present_words(pair_mask: Bools, means: Floats) -> Bools:
    """Return the rows and columns of `pair_mask`, [word, word], for the words that are present in `means`."""
    is_present = find_present_words(means)
    return pair_mask[np.ix_(is_present, is_present)]
