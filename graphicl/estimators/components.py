"""Principal component analysis."""

import numpy as np

from graphicl.common.arrays import Floats


def compute_principal_axes(points: Floats, max_component_count: int) -> tuple[Floats, Floats]:
    """Return the mean and the leading principal axes of `points`.

    With X the centred points, each eigenpair (λ, u) of the Gram matrix X Xᵀ gives the unit axis Xᵀu / √λ.

    Args:
        points: [point, width].
        max_component_count: The maximum number of axes. There are also at most `len(points) - 1`, and an axis is
            dropped if its λ is at most 1e-12 of the largest.

    Returns:
        The mean, [width], and the axes in order of decreasing variance, [component, width].
    """
    mean = points.mean(axis=0, dtype=float)
    eigenvalues, eigenvectors = np.linalg.eigh((points - mean) @ (points - mean).T)
    component_count = min(max_component_count, len(points) - 1)
    indices = np.flatnonzero(eigenvalues > 1e-12 * eigenvalues[-1])[::-1][:component_count]
    return mean, (eigenvectors[:, indices] / np.sqrt(eigenvalues[indices])).T @ (points - mean)
