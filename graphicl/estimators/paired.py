"""The difference between two estimates from the same sampling units, in which their shared error cancels."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from graphicl.errors import SetupError
from graphicl.estimators.estimate import Estimate, compute_t_interval, compute_t_quantile


def compute_paired_variance(standard_errors: ArrayLike, influences: ArrayLike) -> float:
    """Return the variance of a paired difference, |u₁ - u₂|² + max(s₁² - |u₁|², 0) + max(s₂² - |u₂|², 0).

    Any error that the influences do not account for is thus treated as independent.

    Args:
        standard_errors: The two estimates' standard errors, s.
        influences: [2, unit] Each unit's contribution to the error of each estimate, u.
    """
    influence_matrix = np.asarray(influences)
    paired_variance = ((influence_matrix[0] - influence_matrix[1]) ** 2).sum()
    residual_variances = np.maximum(np.square(standard_errors) - (influence_matrix**2).sum(axis=1), 0)
    return float(paired_variance + residual_variances.sum())


def estimate_paired_difference(first: Estimate, second: Estimate) -> Estimate:
    """Estimate `first` minus `second`, which must come from the same units in the same order.

    The interval is Student's, with the variance of `compute_paired_variance`. It is widened by any part of either
    interval that more units would not remove.

    Raises:
        SetupError: If the estimates have different units, or do not record each unit's influence.
    """
    if (first.units, first.unit) != (second.units, second.unit):
        raise SetupError(
            f"`first` is from {first.units} {first.unit} and `second` from {second.units} {second.unit}. Give "
            "estimates from the same units."
        )
    value = first.value - second.value
    no_verdict_reason = first.no_verdict_reason or second.no_verdict_reason
    if first.interval is None or second.interval is None:
        reason = first.no_interval_reason or second.no_interval_reason
        return Estimate(value, None, first.units, first.unit, no_interval_reason=reason).without_verdict(
            no_verdict_reason
        )
    if not len(first.influence) == len(second.influence) == first.units:
        raise SetupError(
            "`first` and `second` must each record the influence of every unit. Give results of `mean_estimate`, "
            "`ratio_estimate` or `of_means`."
        )
    half_widths = [
        np.abs(np.subtract(first.interval, first.asymptotic_interval)).max(),
        np.abs(np.subtract(second.interval, second.asymptotic_interval)).max(),
    ]
    standard_errors = np.divide(half_widths, compute_t_quantile(first.units - 1))
    variance = compute_paired_variance(standard_errors, [first.influence, second.influence])
    difference = compute_t_interval(value, np.sqrt(variance), first.units, first.unit)
    assert difference.interval is not None
    low, high = np.subtract(first.asymptotic_interval, second.asymptotic_interval[::-1]).tolist()
    half_width = difference.interval[1] - value
    difference = replace(difference, interval=(low - half_width, high + half_width), irreducible_interval=(low, high))
    return difference.with_influence(np.subtract(first.influence, second.influence)).without_verdict(no_verdict_reason)
