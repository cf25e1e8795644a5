"""Goodness-of-fit checks that decide whether a fitted belief curve's parameters can be interpreted."""

import numpy as np

from graphicl.common.arrays import Bools, Floats
from graphicl.estimators.estimate import UPPER_QUANTILE
from graphicl.papers.graph_learning.estimators.sigmoids import Cells, Fit

MIN_RISE = 0.02  # In units of accuracy.
_NOISE_STANDARD_DEVIATIONS = 3


def is_rising(fit: Fit, cell_mask: Bools) -> bool:
    """Return whether the fitted accuracy rises by `MIN_RISE` over the cells in `cell_mask`, in 97.5% of the draws."""
    # The range equals the rise, because the paper's bound q ≥ p0 prevents a curve from falling.
    rises = np.ptp(fit.predict_accuracy()[:, cell_mask], axis=1)
    return bool(np.quantile(rises, 1 - UPPER_QUANTILE) >= MIN_RISE)


def compute_lack_of_fit(cells: Cells, predicted: Floats) -> float:
    """Return the part of the sample's squared error that sampling noise in the cell means cannot explain.

    With k non-empty cells and a within-cell variance s², noise adds s² k to Σ count × (mean - `predicted`)², with a
    standard deviation of s² √(2k). The result is the excess over three such standard deviations, and at least 0.

    Args:
        cells: The observations. Only row 0, the sample, is used.
        predicted: [cell], the fitted accuracy.
    """
    counts = cells.counts[0]
    cell_count = np.count_nonzero(counts)
    noise_variance = cells.within_cell_error[0] / max(counts.sum() - cell_count, 1)
    max_noise_error = noise_variance * (cell_count + _NOISE_STANDARD_DEVIATIONS * np.sqrt(2 * cell_count))
    return max(float(counts @ (cells.means[0] - predicted) ** 2 - max_noise_error), 0.0)


def compute_explained_share(fit: Fit) -> float:
    """Return the share of the systematic variation among the cell means that the fit explains.

    It is e / (e + m), where e is the fit's reduction of the squared error about the grand mean and m its lack of fit.
    It is 0 if e ≤ 0.
    """
    counts = fit.cells.counts[0]
    means = fit.cells.means[0]
    predicted = fit.predict_accuracy()[0]
    explained = counts @ ((means - np.average(means, weights=counts)) ** 2 - (means - predicted) ** 2)
    return float(explained / (explained + compute_lack_of_fit(fit.cells, predicted))) if explained > 0 else 0.0
