"""Estimators of each graph's plane in the learned means, and of the angle between the two planes.

A graph's modes are its Laplacian eigenvectors. Its plane is the subspace of the hidden states that is spanned by their
regression coefficients on its two lowest non-constant modes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import subspace_angles

from graphicl.common.arrays import Bools, Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, mean_estimate
from graphicl.papers.graph_learning.estimators.class_means import centre_means, find_present_words

# In degrees. A blend's estimated angle is about the angle between the graphs' modes, which is 33° for the paper's.
_MAX_MODE_ANGLE = 50
# The degrees that normalising the state adds to an angle of 70°, because the norm of a sum of two representations
# varies with their overlap.
_NORMALISATION_BIAS = 2


def compute_transition_matrix(edges: Bools) -> Floats:
    """Return a random walk's transition probabilities, [word, next word], for the adjacency matrix `edges`."""
    probabilities: Floats = edges / np.maximum(edges.sum(axis=1, keepdims=True), 1)
    return probabilities


def compute_lowest_modes(edges: Bools, allow_tie: bool = False) -> Floats:
    """Return the graph's two lowest non-constant Laplacian eigenvectors, as [word, 2].

    Args:
        edges: [word, word], the adjacency matrix. A word without edges gets a row of zeros.
        allow_tie: Whether to accept equal second and third non-zero eigenvalues, which make the result arbitrary.

    Raises:
        NotApplicable: Those eigenvalues are equal, and `allow_tie` is False.
    """
    is_node = edges.any(axis=1)
    adjacency = edges[np.ix_(is_node, is_node)]
    eigenvalues, eigenvectors = np.linalg.eigh(np.diag(adjacency.sum(axis=1)) - adjacency)
    if not allow_tie and np.isclose(eigenvalues[2], eigenvalues[3]):
        raise NotApplicable("a graph's second and third Laplacian modes tie, so it has no one plane")
    modes = np.zeros((len(edges), 2))
    modes[is_node] = eigenvectors[:, 1:3]
    return modes


def compute_variance_share(learned_means: Floats, edges: Bools) -> float:
    """Return ‖UᵀH‖² / ‖H‖², the share of the learned variance that lies on the graph's two lowest modes.

    Args:
        learned_means: [word, width]. H is its centred rows for the present words.
        edges: [word, word], the adjacency matrix. U is an orthonormal basis of its two modes over the present words.
    """
    basis = np.linalg.qr(compute_lowest_modes(edges)[find_present_words(learned_means)])[0]
    centred = centre_means(learned_means)
    return float(((basis.T @ centred) ** 2).sum() / (centred**2).sum())


@dataclass(frozen=True)
class Crossing:
    """A 2 × 2 crossed design of mixtures at ρ = 0.5: the grid under labelling a or b, with the ring under a or b.

    Attributes:
        edges: [graph, labelling, word, word], the adjacency matrices.
        means: [half, grid labelling, ring labelling, word, width], the class means in two independent halves of the
            walks. The row of an absent word is NaN.
    """

    edges: Bools
    means: Floats


def compute_mode_angle(crossing: Crossing) -> float:
    """Return the smallest principal angle between the two graphs' lowest modes, in degrees.

    This is approximately what `estimate_subspace_angle` gives for a blend of the two graphs.
    """
    grid_modes, ring_modes = (compute_lowest_modes(edges[0]) for edges in crossing.edges)
    return float(np.degrees(subspace_angles(grid_modes, ring_modes).min()))


def estimate_subspace_angle(crossings: Sequence[Crossing]) -> Estimate:
    """Return the mean of the smallest principal angle between the two graphs' planes, in degrees.

    The interval covers two t intervals over the crossings: one for the downward-biased estimate of `compute_angles`,
    and one for its upward-biased estimate.

    Raises:
        NotApplicable: The graphs' modes are over `_MAX_MODE_ANGLE` degrees apart, or noise makes every angle undefined.
    """
    mode_angle = compute_mode_angle(crossings[0])
    if mode_angle > _MAX_MODE_ANGLE:
        raise NotApplicable(
            f"the two graphs' own modes are {mode_angle:.0f}° apart, so one blend of them would look like two planes"
        )
    angles = np.array([compute_angles(crossing) for crossing in crossings])  # [crossing, labelling, (value, low, high)]
    if np.isnan(angles[..., 0]).all():
        raise NotApplicable("the planes are lost in sampling noise. Raise crossed.walks or crossed.window")
    value = float(np.nanmean(angles[..., 0]))
    low_estimate = mean_estimate(angles[..., 1].mean(axis=1), "crossings")
    high_estimate = mean_estimate(angles[..., 2].mean(axis=1), "crossings")
    estimate = replace(low_estimate.with_covering_interval(high_estimate), value=value, influence=())
    return estimate.with_wider_interval(value, value).with_bounds(0, 90)


def compute_angles(crossing: Crossing) -> list[tuple[float, float, float]]:
    """Return the smallest principal angle between the graphs' planes under labelling a and under labelling b.

    A graph's plane is estimated from its main effect (a minus b), which cancels the words' identity and the other
    graph's representation. Every inner product is between the two halves of the walks, so sampling noise cancels too.

    Returns:
        For each labelling, in degrees: the angle, a downward-biased estimate and an upward-biased estimate. They are
        NaN, 0 and 90 if noise makes a plane degenerate.
    """
    is_present = ~np.isnan(crossing.means[..., 0]).any(axis=(0, 1, 2))
    means = crossing.means[..., is_present, :]
    grid_effect = (means[:, 0] - means[:, 1]).mean(axis=1)
    ring_effect = (means[:, :, 0] - means[:, :, 1]).mean(axis=1)
    grid_edges, ring_edges = crossing.edges
    grid_modes = [compute_lowest_modes(edges)[is_present] for edges in grid_edges]
    ring_modes = [compute_lowest_modes(edges)[is_present] for edges in ring_edges]
    grid_coefficients, grid_leakage = _regress_on_modes(grid_effect, grid_modes)
    ring_coefficients, ring_leakage = _regress_on_modes(ring_effect, ring_modes)
    angles = []
    for modes in (slice(2), slice(2, 4)):  # Those of labelling a, then those of b.
        coefficients = np.concatenate([grid_coefficients[:, modes], ring_coefficients[:, modes]], axis=1)
        leakage = np.array([grid_leakage[modes, modes].trace(), ring_leakage[modes, modes].trace()])
        angles.append(_compute_angle_with_bounds(coefficients, leakage))
    return angles


def _compute_angle_with_bounds(coefficients: Floats, leakage: Floats) -> tuple[float, float, float]:
    """Return one labelling's result for `compute_angles`.

    Args:
        coefficients: [half, 4, width], the two axes of the grid's plane and then those of the ring's.
        leakage: [graph], the expected squared norm that higher modes add to the plane's axes.
    """
    first_half, second_half = coefficients
    # The symmetric part of the products estimates the Gram matrix. The antisymmetric part is pure noise.
    gram, noise = ((first_half @ second_half.T + sign * second_half @ first_half.T) / 2 for sign in (1, -1))
    cosine = _compute_largest_cosine(gram, gram)
    squared_norms = gram.diagonal().reshape(2, 2).sum(axis=1)
    signal_shares = 1 - leakage / np.maximum(squared_norms, leakage + 1e-300)
    cosine_without_leakage = cosine / max(np.sqrt(signal_shares.prod()), 1e-6)
    # The larger of two noisy cosines is biased upwards, by at most the norm of the noise (Weyl's inequality).
    cosine_without_noise = cosine - _compute_largest_cosine(noise, gram)
    value, low, high = np.degrees(np.arccos(np.clip([cosine, cosine_without_leakage, cosine_without_noise], -1, 1)))
    return value, np.nan_to_num(low - _NORMALISATION_BIAS, nan=0), np.nan_to_num(high, nan=90)


def _regress_on_modes(main_effect: Floats, modes: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Regress a graph's main effect on its lowest modes under both labellings.

    One labelling's higher modes are not orthogonal to the other's lowest modes, so they leak into the coefficients.
    They lengthen the planes' axes in random directions, which increases the angle: by 7° at 70° if the representation
    is the transition matrix itself.

    Args:
        main_effect: [half, word, width], the class means under labelling a minus those under b.
        modes: The lowest modes, [word, 2], under a and under b.

    Returns:
        The coefficients, [half, 4, width], for a's modes and then b's, and the leakage, [4, 4]: the expected
        contribution of the higher modes to the coefficients' Gram matrix.
    """
    design = np.hstack([modes[0], -modes[1]])
    design -= design.mean(axis=0)
    word_count = len(design)
    pseudoinverse = np.linalg.pinv(design)
    centred = main_effect - main_effect.mean(axis=1, keepdims=True)
    first_residuals, second_residuals = centred - design @ pseudoinverse @ centred
    variance_per_mode = max((first_residuals * second_residuals).sum(), 0) / (2 * max(word_count - 5, 1))
    leakage = variance_per_mode * pseudoinverse @ (2 * np.eye(word_count) - design @ design.T) @ pseudoinverse.T
    return pseudoinverse @ centred, leakage


def _compute_largest_cosine(products: Floats, gram: Floats) -> float:
    """Return the spectral norm of the off-diagonal block of `products`, in bases that are orthonormal under `gram`.

    Both matrices are [4, 4]. The result is NaN if either plane's block of `gram` is not positive definite.
    """
    plane_grams = [gram[axes, axes] for axes in (slice(2), slice(2, 4))]
    if min(np.linalg.eigvalsh(plane_gram)[0] for plane_gram in plane_grams) <= 1e-12 * np.abs(gram).max():
        return np.nan
    grid_whitening, ring_whitening = (np.linalg.inv(np.linalg.cholesky(plane_gram)) for plane_gram in plane_grams)
    return float(np.linalg.norm(grid_whitening @ products[:2, 2:] @ ring_whitening.T, ord=2))
