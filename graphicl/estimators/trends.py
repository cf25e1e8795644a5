"""Correlations and regression slopes along the last axis, vectorized over leading axes such as bootstrap draws."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from graphicl.common.arrays import Floats


def _subtract_mean(values: ArrayLike) -> Floats:
    """Return `values` as floats, centred along the last axis."""
    values = np.asarray(values, dtype=float)
    centred: Floats = values - values.mean(axis=-1, keepdims=True)
    return centred


def compute_pearson(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return Pearson's correlation Σxy / √(Σx² Σy²) of the centred inputs, [..., sample] -> [...].

    The result is 0 where either input is constant, since that is no evidence of a trend.
    """
    x = _subtract_mean(first)
    y = _subtract_mean(second)
    correlation: Floats = (x * y).sum(-1) / np.maximum(np.sqrt((x * x).sum(-1) * (y * y).sum(-1)), 1e-300)
    return correlation


def compute_spearman(first: ArrayLike, second: ArrayLike) -> Floats:
    """Return Spearman's correlation, which is Pearson's correlation of the ranks, [..., sample] -> [...]."""
    return compute_pearson(rankdata(np.asarray(first), axis=-1), rankdata(np.asarray(second), axis=-1))


def compute_slope(values: ArrayLike, on: ArrayLike) -> Floats:
    """Return the least-squares slope Σxy / Σx², [..., sample] -> [...], with y = `values` and x = `on` centred."""
    x = _subtract_mean(on)
    slope: Floats = (_subtract_mean(values) * x).sum(-1) / (x * x).sum(-1)
    return slope
