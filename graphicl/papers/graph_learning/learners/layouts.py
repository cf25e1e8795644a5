"""Layouts, which embed a graph's words in a learner's state as a [word, dimension] array of Frobenius norm √2."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import expm

from graphicl.common.arrays import Bools, Floats
from graphicl.papers.graph_learning.estimators.planes import compute_lowest_modes, compute_transition_matrix


def normalise_layout(layout: Floats) -> Floats:
    """Return the [word, dimension] `layout` centred over the words, and scaled to a Frobenius norm of √2."""
    centred: Floats = layout - layout.mean(axis=0)
    return centred * 2**0.5 / np.linalg.norm(centred)


def _compute_spectral_layout(edges: Bools, spectral_filter: Callable[[Floats], Floats]) -> Floats:
    """Return the layout that applies `spectral_filter` to the eigenvalues of the graph's Laplacian."""
    laplacian = np.diag(edges.sum(axis=1)) - edges
    eigenvalues, eigenvectors = np.linalg.eigh(laplacian)
    return normalise_layout((eigenvectors * spectral_filter(eigenvalues)) @ eigenvectors.T)


def _compute_two_step_layout(edges: Bools) -> Floats:
    """Return the layout T + T², where T is the graph's transition matrix."""
    transitions = compute_transition_matrix(edges)
    return normalise_layout(transitions + transitions @ transitions)


# Each maps one graph's [word, word] adjacency matrix to its layout.
LAYOUTS: dict[str, Callable[[Bools], Floats]] = {
    "plane": lambda edges: compute_lowest_modes(edges, allow_tie=True),
    # The other layouts have one dimension for each word, as when word embeddings are mixed.
    "two modes": lambda edges: normalise_layout(compute_lowest_modes(edges) @ compute_lowest_modes(edges).T),
    "heat kernel": lambda edges: _compute_spectral_layout(edges, lambda eigenvalues: np.exp(-eigenvalues)),
    "narrow heat kernel": lambda edges: _compute_spectral_layout(edges, lambda eigenvalues: np.exp(-eigenvalues / 2)),
    "one step": lambda edges: normalise_layout(compute_transition_matrix(edges)),
    "two steps": _compute_two_step_layout,
    "highest modes": lambda edges: _compute_spectral_layout(edges, np.square),
}


def _project_on_slow_modes(transitions: Floats) -> Floats:
    """Return the projector on the four slowest modes of the symmetrised `transitions`, after the stationary one."""
    _, eigenvectors = np.linalg.eigh(transitions + transitions.T)
    modes = eigenvectors[:, -5:-1]
    projector: Floats = modes @ modes.T
    return projector


# Each maps the [word, word] transition matrix of a mixed walk to a layout that is not yet normalised.
BLENDS: dict[str, Callable[[Floats], Floats]] = {
    "blend": lambda transitions: transitions + 2 * transitions @ transitions,
    "blend of one step": lambda transitions: transitions,
    "blend's heat kernel": lambda transitions: np.asarray(expm(3 * transitions)),
    "blend's slow modes": _project_on_slow_modes,
}


def compute_blended_layout(edges: Bools, mixture_ratio: float, layout: str = "blend") -> Floats:
    """Return a single [word, dimension] layout of the two graphs' mixed transition matrix.

    Args:
        edges: The [graph, word, word] adjacency matrices of the grid and the ring.
        mixture_ratio: The weight of the ring's transition matrix.
        layout: A key of `BLENDS`.
    """
    grid_transitions = compute_transition_matrix(edges[0])
    ring_transitions = compute_transition_matrix(edges[1])
    mixed_transitions = (1 - mixture_ratio) * grid_transitions + mixture_ratio * ring_transitions
    return normalise_layout(BLENDS[layout](mixed_transitions))
