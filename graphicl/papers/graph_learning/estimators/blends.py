"""An estimator of whether a mixture is represented as two separate graphs or as one blended transition matrix.

If each graph has a separate representation, the squared distance between two words is additive: one term depends only
on their relation in the grid, and the other only on their relation in the ring. That holds for representations of any
shape and magnitude. A representation of the mixed transition matrix also contains paths with a step in each graph,
and these add an interaction that no additive model can fit.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import orth

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, of_means
from graphicl.papers.graph_learning.estimators.class_means import Labelling, find_present_words
from graphicl.papers.graph_learning.estimators.energy import compute_squared_distances
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.papers.graph_learning.estimators.planes import compute_transition_matrix

_RING_SHARES = np.linspace(0.1, 0.9, 33)  # The weights w of the blends (1 - w) P + w Q that are fitted.
# Two pairs of words are equivalent if their transition probabilities agree for paths of up to this many steps.
_MAX_PATH_LENGTH = 8
_MIN_INTERACTION_DIMENSIONS = 10


def estimate_blend_interaction(geometry: Geometry) -> Estimate:
    """Return the share of a blend's interaction that the learned means have at ρ = 0.5.

    It is 1 for a blend, and 0 for two separate representations. Let y be the squared distances between words, ŷ their
    least-squares fit by a representation that is quadratic in one blended transition matrix, and R the projection that
    removes every additive term. The statistic is ⟨Ry, Rŷ⟩ / ⟨Rŷ, Rŷ⟩. All labellings share one fit, and the interval
    resamples them.

    Raises:
        NotApplicable: Too few words occur in a mixture to identify the interaction.
    """
    moments, grams = (np.array(arrays) for arrays in zip(*map(_compute_moments, geometry), strict=True))
    blend_gram, interaction_gram = grams.mean(axis=0)
    inverse_gram = np.linalg.pinv(blend_gram, hermitian=True)

    def compute_share(mean_moments: Floats) -> Floats:
        """Return the statistic, [draw], at each draw's best-fitting ring share."""
        blend_moments, interaction_moments = mean_moments[:, 0], mean_moments[:, 1]  # [draw, ring share, term]
        coefficients = np.einsum("wst,dwt->dws", inverse_gram, blend_moments)
        observed = (coefficients * interaction_moments).sum(axis=-1)
        predicted = np.einsum("dws,wst,dwt->dw", coefficients, interaction_gram, coefficients)
        best_indices = (coefficients * blend_moments).sum(axis=-1).argmax(axis=1)
        shares: Floats = (observed / np.maximum(predicted, 1e-300))[np.arange(len(observed)), best_indices]
        return shares

    return of_means(compute_share, moments, "labellings")


def _compute_moments(labelling: Labelling) -> tuple[Floats, Floats]:
    """Return Xᵀy, [(X, RX), ring share, term], and XᵀX, [(X, RX), ring share, term, term], for the blends' terms X."""
    learned_means = labelling.compute_learned_means(0.5)
    words = np.flatnonzero(find_present_words(learned_means))
    first, second = np.triu_indices(len(words), 1)
    distances = compute_squared_distances(learned_means)[first, second]
    pairs = (words[first], words[second])
    grid, ring = labelling.edges["grid"], labelling.edges["ring"]
    # One term for each word absorbs the word's norm, which includes the sampling noise in its mean.
    word_terms = np.eye(len(words))[first] + np.eye(len(words))[second]
    additive_basis = orth(np.hstack([word_terms, _classify_pairs(grid, pairs), _classify_pairs(ring, pairs)]))
    if len(distances) - additive_basis.shape[1] < _MIN_INTERACTION_DIMENSIONS:
        raise NotApplicable(f"only {len(words)} words came up in a mixture. Raise geometry.window or geometry.walks")
    blended_matrices = [
        (1 - share) * compute_transition_matrix(grid) + share * compute_transition_matrix(ring)
        for share in _RING_SHARES
    ]
    terms = np.array([_build_quadratic_terms(matrix, pairs) for matrix in blended_matrices])  # [ring share, pair, term]
    designs = np.array([terms - basis @ (basis.T @ terms) for basis in (orth(word_terms), additive_basis)])
    return distances @ designs, designs.mT @ designs


def _build_quadratic_terms(transition_matrix: Floats, pairs: tuple[Ints, Ints]) -> Floats:
    """Return the terms, [pair, 5], of the Gram matrix of aI + bM + cM², where M is `transition_matrix`."""
    powers = [np.eye(len(transition_matrix)), transition_matrix, transition_matrix @ transition_matrix]
    products = [left @ right.T for left, right in combinations_with_replacement(powers, 2)]
    return np.column_stack([(product + product.T)[pairs] for product in products[1:]])


def _classify_pairs(edges: Bools, pairs: tuple[Ints, Ints]) -> Floats:
    """Return [pair, class] indicators. Pairs of one class have equal transition probabilities at every path length."""
    transition_matrix = compute_transition_matrix(edges)
    powers = [np.linalg.matrix_power(transition_matrix, length) for length in range(1, _MAX_PATH_LENGTH + 1)]
    signatures = np.hstack([np.sort(np.column_stack([power[pairs], power.T[pairs]])) for power in powers])
    class_indices = np.unique(signatures.round(9), axis=0, return_inverse=True)[1].ravel()
    indicators: Floats = np.eye(class_indices.max() + 1)[class_indices]
    return indicators
