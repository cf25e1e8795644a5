"""Estimators of the complexity penalty λ in the prior b = b0 - λ × complexity (Eq. 2)."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import UPPER_QUANTILE, Estimate, compute_bootstrap_interval
from graphicl.papers.graph_learning.estimators.belief import (
    LAMBDA_INDEX,
    PER_GRAPH_PARAMETERS,
    WIDE_GAMMA_LIMIT,
    WIDE_PRIOR_LIMIT,
    BeliefFits,
)
from graphicl.papers.graph_learning.estimators.fit_checks import MIN_RISE, compute_lack_of_fit, is_rising
from graphicl.papers.graph_learning.estimators.sigmoids import Curves, Fit, find_best_fit, fit_levenberg_marquardt

_FLAT_INTERVAL_WIDTH = 2  # A profile interval this wide covers half of λ's permitted range, -2 to 2.
# Starting points along the loss's ridge: values of -b for the graph whose b is nearer to 0.
_INITIAL_NEGATIVE_B = np.array([1.5, 5, 15, 50, 150])


def estimate_bounded_penalty(fits: BeliefFits) -> Estimate:
    """Return the least-squares λ̂, fitted by the paper's procedure and within its bounds, with a bootstrap interval.

    Raises:
        NotApplicable: The two graphs have equal complexity.
    """
    if fits.cell_table["complexity"].nunique() < 2:
        raise NotApplicable("the two graphs are equally complex (Eq. 3), so λ has no effect to measure")
    fit = fits.per_graph
    training = fits.training
    estimate = compute_bootstrap_interval(
        fit.parameters[:, LAMBDA_INDEX], training.walk_count, "training walks", training.degrees_of_freedom
    )
    if training.walks_per_stratum < 2:
        estimate = replace(estimate, interval=None)
    if names_at_bounds := [PER_GRAPH_PARAMETERS[index] for index in fit.find_parameters_at_bounds()]:
        estimate = estimate.with_details({"at a bound": ", ".join(names_at_bounds)})
    estimate = estimate.with_bounds(-2, 2)
    estimate = estimate.with_details({"with p0 at chance": fits.from_chance.parameters[0, LAMBDA_INDEX]})
    return estimate.without_verdict(_explain_unidentified_penalty(fits))


def _explain_unidentified_penalty(fits: BeliefFits) -> str | None:
    """Return why the data do not identify λ, or None. λ compares the onsets of two curves, so both must rise."""
    if not (is_rising(fits.per_graph, fits.is_ring) and is_rising(fits.per_graph, ~fits.is_ring)):
        return f"a graph's fitted accuracy rises by under {MIN_RISE} over the lengths that were read"
    if LAMBDA_INDEX in fits.per_graph.find_parameters_at_bounds():
        return f"the fitted λ is at its bound of {fits.per_graph.parameters[0, LAMBDA_INDEX]:g}"
    return None


def estimate_complexity_penalty(fits: BeliefFits) -> Estimate:
    """Estimate λ, the prior's penalty in log-odds per bit of a graph, with an interval that no bound narrows.

    The interval is the convex hull of the bootstrap and the profile-likelihood intervals (see docs/verdicts.md).

    Raises:
        NotApplicable: The two graphs have equal complexity.
    """
    estimate = estimate_bounded_penalty(fits)
    fit = fits.per_graph
    effective_count = fit.cells.counts[0].sum() / fits.training.compute_design_effect(fit.predict_accuracy())
    low, high = compute_profile_interval(fit, effective_count)
    if high - low >= _FLAT_INTERVAL_WIDTH:
        reason = "the likelihood is flat in λ, as a curve's prior trades against its rate"
        estimate = replace(estimate, futility_reason=reason)
    return estimate.with_wider_interval(low, high, is_systematic=False).with_bounds(-2, 2)


def compute_profile_interval(fit: Fit, observation_count: float) -> tuple[float, float]:
    """Return the 95% profile-likelihood interval of λ, under relaxed bounds on b0 and γ.

    It contains each λ whose deviance n log(SSE(λ) / min SSE) is at most the 95% quantile of χ² with one degree of
    freedom. SSE(λ) is the sum of squared errors after all other parameters are refitted.

    If Eq. 4 is misspecified for the subject, the fit can use λ to correct the curve's shape. So the interval also
    contains each λ that adds less squared error than the best fit's lack of fit.

    Args:
        fit: The per-graph fit.
        observation_count: n, the effective number of independent observations.
    """
    curves = replace(fit.curves, coefficient_limits=(WIDE_PRIOR_LIMIT, 2), max_gamma=WIDE_GAMMA_LIMIT)
    restarted, restarted_error = find_best_fit(curves, fit.cells)
    warm_started, warm_started_errors = fit_levenberg_marquardt(
        curves, fit.cells.repeat_first_row(1), fit.parameters[:1]
    )
    best_parameters = restarted if restarted_error < warm_started_errors[0] else warm_started

    offsets = np.geomspace(0.002, 4, 14)
    penalties = np.unique(np.clip(best_parameters[0, LAMBDA_INDEX] + np.r_[-offsets, 0, offsets], -2, 2))
    initial_parameters = _build_ridge_starting_points(curves, best_parameters, penalties)
    _, errors = fit_levenberg_marquardt(
        curves, fit.cells.repeat_first_row(len(initial_parameters)), initial_parameters, fixed_index=LAMBDA_INDEX
    )
    profile_errors = errors.reshape(len(penalties), -1).min(axis=1)

    predicted = curves.predict_accuracy(best_parameters, fit.cells.p0[:1])[0]
    if lack_of_fit := compute_lack_of_fit(fit.cells, predicted):
        max_count = ndtri(UPPER_QUANTILE) ** 2 / np.log1p(lack_of_fit / profile_errors.min())
        observation_count = min(observation_count, max_count)
    root_deviance = np.sqrt(observation_count * np.log(profile_errors / profile_errors.min()))
    low = _interpolate_endpoint(penalties, root_deviance)
    high = _interpolate_endpoint(penalties[::-1], root_deviance[::-1])
    return low, high


def _build_ridge_starting_points(curves: Curves, best_parameters: Floats, penalties: Floats) -> Floats:
    """Return initial parameters, [penalty × prior, parameter], for each λ in `penalties` and several priors b.

    All have the transitions and slopes of `best_parameters`. The last prior is that of `best_parameters`.
    """
    best_b, *_ = curves.unpack_parameters(best_parameters)
    negative_b = np.r_[_INITIAL_NEGATIVE_B, -best_b.max()]
    prior_count = len(negative_b)
    repeated_penalties = penalties.repeat(prior_count)
    max_penalty_terms = (repeated_penalties[:, None] * curves.design[:, LAMBDA_INDEX]).max(axis=1)
    b0 = -np.tile(negative_b, len(penalties)) - max_penalty_terms
    coefficients = np.column_stack([np.clip(b0, -WIDE_PRIOR_LIMIT, WIDE_PRIOR_LIMIT), repeated_penalties])
    initial_parameters = curves.build_restart_parameters(best_parameters, coefficients)
    # At the best λ and prior, start from the best fit itself. The slice is a view.
    rows_with_best_prior = initial_parameters[prior_count - 1 :: prior_count]
    rows_with_best_prior[penalties == best_parameters[0, LAMBDA_INDEX]] = best_parameters
    return initial_parameters


def _interpolate_endpoint(penalties: Floats, root_deviance: Floats) -> float:
    """Return the λ at which `root_deviance`, which is nearly linear in λ, first falls to the critical value."""
    critical_value = ndtri(UPPER_QUANTILE)
    first_inside_index = int(np.argmax(root_deviance <= critical_value))
    bracket = [first_inside_index, max(first_inside_index - 1, 0)]
    return float(np.interp(critical_value, root_deviance[bracket], penalties[bracket]))
