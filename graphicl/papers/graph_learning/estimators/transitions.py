"""Estimators based on the transition N* of Eq. 1, the context length at which an accuracy curve is halfway up.

A curve that has barely begun to rise is fitted equally well by a low ceiling and an early transition. So a fitted N*
is treated as exact only if the ceiling is known and N* is within the range of the measured lengths.
"""

import numpy as np
from scipy.special import ndtri

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import UPPER_QUANTILE, Estimate
from graphicl.papers.graph_learning.estimators.belief import MAX_P0_LENGTH, BeliefFits
from graphicl.papers.graph_learning.estimators.sigmoids import Fit

# Two transitions count as ordered only if their ratio exceeds this. Kendall's τ ignores the size of a difference, so
# on a subject with little noise it would otherwise rank the biases of the fits, which vary with ρ.
_MIN_TRANSITION_RATIO = 1.1


def estimate_transition_shift(fits: BeliefFits, counting: str) -> Estimate:
    """Return Kendall's τ between the mixture ratio ρ and the grid's transition N*.

    Every ρ is fitted with the same p0 and with the pure grid's ceiling, so that each N* refers to the same accuracy.

    The paper counts (1 - ρ) N grid tokens. But the grid is scored within a grid segment, so the context contains more
    than that. The interval covers both counts. Otherwise, a learner that is delayed only by dilution would appear to
    benefit from the ring.

    Args:
        fits: The fitted models.
        counting: The unit of N*, "all tokens" or "grid tokens".

    Raises:
        NotApplicable: The grid occurs at fewer than three mixture ratios.
    """
    ratios = np.array(fits.list_mixture_ratios("grid"))
    if len(ratios) < 3:
        raise NotApplicable("a trend needs the grid at three or more mixture ratios")
    pure_ceiling = fits.fit_single_curve("grid", 0, use_pooled_p0=True).parameters[:, -1]
    ratio_fits = [fits.fit_single_curve("grid", ratio, ceiling=pure_ceiling, use_pooled_p0=True) for ratio in ratios]
    earliest, latest = np.stack([_compute_censored_bounds(fit) for fit in ratio_fits], axis=-1)
    counted_shares = 1 - ratios if counting == "grid tokens" else np.ones(len(ratios))
    degrees_of_freedom = len(ratios) * (fits.training.walks_per_stratum - 1)

    def estimate_trend(current_segment_length: float) -> Estimate:
        """Return τ if the last `current_segment_length` words of the context all count as grid tokens."""
        lower, upper = (
            counted_shares * bounds + (1 - counted_shares) * np.minimum(bounds, current_segment_length)
            for bounds in (earliest, latest)
        )
        return fits.estimate_from_draws(_compute_censored_tau(lower, upper), degrees_of_freedom)

    estimate = estimate_trend(0).with_covering_interval(estimate_trend(fits.table["into_segment"].mean()))
    if not _is_significantly_above_p0(fits.fit_single_curve("grid", 0)):
        estimate = estimate.with_wider_interval(-1, 1, is_systematic=False)
    reached_count = np.isfinite(latest[0]).sum()
    return estimate.with_bounds(-1, 1).with_details({"transitions reached": f"{reached_count} of {len(ratios)}"})


def _compute_censored_bounds(fit: Fit) -> Floats:
    """Return the bounds on N*, [(lower, upper), draw]. An N* outside the measured lengths is censored."""
    lengths = fit.curves.evidence[fit.cells.counts[0] > 0]
    min_length, max_length = lengths.min(), lengths.max()
    transition = fit.transition
    lower = np.where(transition < min_length, 0, np.minimum(transition, max_length))
    upper = np.where(transition > max_length, np.inf, np.maximum(transition, min_length))
    return np.stack([lower, upper])


def _compute_censored_tau(lower: Floats, upper: Floats) -> Floats:
    """Return Kendall's τ, [draw], over the pairs of ρ whose order the bounds `lower` and `upper`, [draw, ρ], determine.

    Without such a pair, τ is 0 in the sample, and alternates between -1 and 1 in the bootstrap draws.
    """
    first, second = np.triu_indices(lower.shape[1], 1)
    is_concordant = lower[:, second] > _MIN_TRANSITION_RATIO * upper[:, first]
    is_discordant = _MIN_TRANSITION_RATIO * upper[:, second] < lower[:, first]
    signs = is_concordant.astype(float) - is_discordant
    ordered_counts = np.abs(signs).sum(axis=1)
    fallback = np.r_[0, np.resize([-1, 1], len(signs) - 1)]
    tau: Floats = np.where(ordered_counts > 0, signs.sum(axis=1) / np.maximum(ordered_counts, 1), fallback)
    return tau


def estimate_transition_gap(fits: BeliefFits) -> Estimate:
    """Return N* of the pure grid minus N* of the pure ring, in words.

    The interval also covers the difference with either N* at the latest value that the data allow.
    """
    grid, latest_grid = _compute_transition_draws(fits, "grid", 0)
    ring, latest_ring = _compute_transition_draws(fits, "ring", 1)
    estimate, *alternatives = (
        fits.estimate_from_draws(differences, fits.training.walks_per_stratum - 1)
        for differences in (grid - ring, latest_grid - ring, grid - latest_ring)
    )
    details = {"N* of the grid": grid[0], "N* of the ring": ring[0]}
    return estimate.with_covering_interval(*alternatives).with_details(details)


def _compute_transition_draws(fits: BeliefFits, graph: str, mixture_ratio: float) -> tuple[Floats, Floats]:
    """Return N*, [draw], twice: with a fitted ceiling, and with a ceiling of 1 unless that fits significantly worse.

    If accuracy does not rise significantly, the transition may be before the first length or long after the last. The
    fit still converges to some N*, which barely varies between draws. So the bootstrap draws are then replaced with
    log-uniform samples from that whole range.
    """
    free_fit = fits.fit_single_curve(graph, mixture_ratio)
    transition = free_fit.transition
    if not _is_significantly_above_p0(free_fit):
        lengths = free_fit.curves.evidence
        rng = np.random.default_rng([len(graph), round(1000 * mixture_ratio)])
        log_draws = rng.uniform(np.log(lengths.min() / 10), np.log(10 * lengths.max()), len(transition) - 1)
        transition[1:] = np.exp(log_draws)
        return transition, transition
    unit_ceiling_fit = fits.fit_single_curve(graph, mixture_ratio, ceiling=np.ones(len(transition)))
    log_error_ratios = np.log(unit_ceiling_fit.squared_error / free_fit.squared_error)
    min_deviance = free_fit.cells.counts[0].sum() * np.quantile(log_error_ratios, 1 - UPPER_QUANTILE)
    has_plateau = min_deviance > ndtri(UPPER_QUANTILE) ** 2
    return transition, transition if has_plateau else unit_ceiling_fit.transition


def _is_significantly_above_p0(fit: Fit) -> bool:
    """Return whether the mean accuracy at lengths over `MAX_P0_LENGTH` exceeds p0 in 97.5% of the draws."""
    is_late = fit.curves.evidence > MAX_P0_LENGTH
    excess = (fit.cells.counts * (fit.cells.means - fit.cells.p0))[:, is_late].sum(axis=1)
    return bool(np.quantile(excess, 1 - UPPER_QUANTILE) > 0)
