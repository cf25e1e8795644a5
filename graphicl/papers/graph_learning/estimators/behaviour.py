"""Estimators based on the accuracy curves and their fits (section 4)."""

import numpy as np
import pandas as pd

from graphicl.estimators.estimate import Estimate, compute_bootstrap_interval, mean_estimate
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.fit_checks import MIN_RISE, compute_explained_share, is_rising
from graphicl.papers.graph_learning.estimators.sigmoids import Cells, Fit

_MIN_EXPLAINED_SHARE = 0.5


def estimate_gain_over_chance(learning: pd.DataFrame, graph: str) -> Estimate:
    """Return the mean over pure walks of the late accuracy minus that of a uniform guess among the graph's words.

    Args:
        learning: The result of the experiment `learning`.
        graph: "grid" or "ring".
    """
    walks = learning[learning["graph"] == graph]
    estimate = mean_estimate(walks["accuracy"] - walks["chance"], "walks")
    return estimate.with_details({"accuracy": walks["accuracy"].mean()})


def estimate_criterion_difference(fits: BeliefFits, criterion: str) -> Estimate:
    """Return the information criterion (Eq. 13) of the mixture-bias model minus that of the per-graph model.

    The rows of one walk are correlated, so n is the number of rows divided by the design effect. The penalty for
    parameters matters less as n grows, so a small run could contradict what a large run supports. The interval
    therefore also covers the difference without the penalty.

    Args:
        fits: The fitted models.
        criterion: "AIC" or "BIC".
    """
    mixture_bias = fits.mixture_bias
    per_graph = fits.per_graph
    better_fit = min(mixture_bias, per_graph, key=lambda fit: fit.mse[0])
    row_count = per_graph.cells.counts[0].sum()
    effective_count = row_count / fits.training.compute_design_effect(better_fit.predict_accuracy())
    degrees_of_freedom = fits.training.degrees_of_freedom
    differences = mixture_bias.compute_criterion(criterion, effective_count) - per_graph.compute_criterion(
        criterion, effective_count
    )
    estimate = fits.estimate_from_draws(differences, degrees_of_freedom)
    unpenalised_differences = effective_count * np.log(mixture_bias.mse / per_graph.mse)
    unpenalised = fits.estimate_from_draws(unpenalised_differences, degrees_of_freedom)
    if unpenalised.interval:
        estimate = estimate.with_wider_interval(*unpenalised.interval, is_systematic=False)
    details = {"training rows": row_count, "effective number of rows": effective_count}
    return estimate.with_details(details).without_verdict(_explain_misfit(fits))


def estimate_held_out_difference(fits: BeliefFits) -> Estimate:
    """Return the mixture-bias model's mean squared error minus the per-graph model's, on the held-out walks."""
    estimate = _estimate_mse_difference(fits, fits.held_out.cells, fits.mixture_bias, fits.per_graph)
    return estimate.without_verdict(_explain_misfit(fits))


def estimate_gain_over_shared_curve(fits: BeliefFits) -> Estimate:
    """Return the held-out mean squared error of one shared curve minus that of one curve for each graph.

    The first model is nested in the second, so the true difference is never negative. A negative estimate shows only
    that the extra parameters fitted noise, so its interval is extended to 0.
    """
    shared_curve, per_graph = fits.nested_fits
    estimate = _estimate_mse_difference(fits, fits.held_out.select_cells(fits.is_mirrored), shared_curve, per_graph)
    clipped_value = max(estimate.value, 0)
    return estimate.with_wider_interval(clipped_value, clipped_value, is_systematic=False)


def _estimate_mse_difference(fits: BeliefFits, cells: Cells, baseline: Fit, per_graph: Fit) -> Estimate:
    """Return the MSE of `baseline` minus that of `per_graph` on the held-out `cells`. Both splits are resampled."""
    baseline_error = cells.compute_squared_error(baseline.predict_accuracy())
    per_graph_error = cells.compute_squared_error(per_graph.predict_accuracy())
    differences = (baseline_error - per_graph_error) / cells.counts.sum(axis=1)
    walk_count = fits.held_out.walk_count if fits.held_out.walks_per_stratum > 1 else 1
    return compute_bootstrap_interval(differences, walk_count, "held-out walks", fits.held_out.degrees_of_freedom)


def _explain_misfit(fits: BeliefFits) -> str | None:
    """Return why the paper's two models cannot be compared on these data, or None if either fits the data."""
    is_pure_ring = fits.is_ring & (fits.mixture_ratios == 1)
    is_pure_grid = ~fits.is_ring & (fits.mixture_ratios == 0)
    rising_fits = [
        fit
        for fit in (fits.per_graph, fits.mixture_bias)
        if is_rising(fit, is_pure_ring) or is_rising(fit, is_pure_grid)
    ]
    if not rising_fits:
        return f"neither model's fitted accuracy rises by {MIN_RISE} over the lengths that were read"
    share = max(map(compute_explained_share, rising_fits))
    if share < _MIN_EXPLAINED_SHARE:
        return f"neither model follows the accuracy curves: the better one explains {share:.0%} of their variation"
    return None
