"""The Estimate class, and methods that compute a 95% confidence interval over independent units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from graphicl.common.arrays import Floats, Ints
from graphicl.errors import NotApplicable

MIN_SAMPLE_SIZE = 3
CONFIDENCE_LEVEL = 0.95
UPPER_QUANTILE = 0.975
_BOOTSTRAP_DRAW_COUNT = 2000
_INFLUENCE_DRAW_COUNT = 200  # The number of bootstrap draws that `Estimate.influence` retains.


@dataclass(frozen=True)
class Estimate:
    """A statistic with its 95% confidence interval.

    Attributes:
        value: The point estimate.
        interval: The confidence interval, or None if it cannot be computed.
        units: The sample size, in independent units.
        unit: The plural name of the unit, such as "walks".
        details: Secondary values for the report, by name.
        no_interval_reason: Why `interval` is None, if the cause is not a sample size below `MIN_SAMPLE_SIZE`.
        futility_reason: Why a larger sample would not help, should the verdict be inconclusive.
        no_verdict_reason: Why the statistic is invalid for these data, regardless of its interval.
        irreducible_interval: The part that a larger sample would not remove. None stands for `value` alone.
        bounds: The range of values that the statistic can take.
        influence: The contribution of each unit or bootstrap draw to the error; the squares sum to a variance. Runs
            on the same prompts use the same order, so subtracting theirs gives the error of a paired difference.
    """

    value: float
    interval: tuple[float, float] | None
    units: int
    unit: str
    details: Mapping[str, float | str] = field(default_factory=dict)
    no_interval_reason: str | None = None
    futility_reason: str | None = None
    no_verdict_reason: str | None = None
    irreducible_interval: tuple[float, float] | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    influence: tuple[float, ...] = field(default=(), repr=False)

    def with_influence(self, values: ArrayLike, scale: float = 1) -> "Estimate":
        """Return a copy whose `influence` is scale × (values - mean(values))."""
        values = np.asarray(values, dtype=float)
        influence = scale * (values - values.mean())
        return replace(self, influence=tuple(influence.tolist()))

    def with_details(self, details: Mapping[str, float | str]) -> "Estimate":
        """Return a copy with `details` merged into its existing details."""
        return replace(self, details={**self.details, **details})

    @property
    def asymptotic_interval(self) -> tuple[float, float]:
        """The limit of the interval as the sample size grows."""
        return self.irreducible_interval or (self.value, self.value)

    def with_wider_interval(self, low: float, high: float, is_systematic: bool = True) -> "Estimate":
        """Return a copy whose interval is extended to cover [`low`, `high`].

        Args:
            low: The lower end of the range to cover.
            high: The upper end of the range to cover.
            is_systematic: Whether to extend the asymptotic interval too, because more units would not narrow it.
        """
        interval = self.interval and _compute_hull(self.interval, (low, high))
        limit_interval = (
            _compute_hull(self.asymptotic_interval, (low, high)) if is_systematic else self.irreducible_interval
        )
        return replace(self, interval=interval, irreducible_interval=limit_interval)

    def with_covering_interval(self, *others: "Estimate") -> "Estimate":
        """Return a copy whose interval also covers those of `others`, alternative estimates from the same data."""
        estimates = (self, *others)
        intervals = [estimate.interval for estimate in estimates if estimate.interval]
        limit_interval = _compute_hull(*(estimate.asymptotic_interval for estimate in estimates))
        return replace(self, interval=self.interval and _compute_hull(*intervals), irreducible_interval=limit_interval)

    def with_error(self, half_width: float, is_systematic: bool = False) -> "Estimate":
        """Return a copy with an independent source of error added in quadrature to each side of the interval.

        Args:
            half_width: The half-width of the interval that this source alone would give.
            is_systematic: Whether this error is systematic, so that more units would not reduce it.
        """
        if self.interval is None:
            return self
        lower_width, upper_width = (float(np.hypot(endpoint - self.value, half_width)) for endpoint in self.interval)
        widened = replace(self, interval=(self.value - lower_width, self.value + upper_width))
        if is_systematic:
            return widened.with_wider_interval(self.value - half_width, self.value + half_width)
        return widened

    def with_tolerance(self, tolerance: float) -> "Estimate":
        """Return a copy whose interval and asymptotic interval are `tolerance` wider on each side."""
        interval = self.interval and (self.interval[0] - tolerance, self.interval[1] + tolerance)
        limit_low, limit_high = self.asymptotic_interval
        return replace(self, interval=interval, irreducible_interval=(limit_low - tolerance, limit_high + tolerance))

    def without_verdict(self, reason: str | None) -> "Estimate":
        """Return a copy that is judged inconclusive for `reason`. None, or an earlier reason, leaves it unchanged."""
        return replace(self, no_verdict_reason=self.no_verdict_reason or reason)

    def with_bounds(self, low: float, high: float) -> "Estimate":
        """Return a copy whose intervals are clipped to [`low`, `high`], the statistic's range of possible values."""
        interval = self.interval and (max(self.interval[0], low), min(self.interval[1], high))
        limit_interval = self.irreducible_interval and (
            max(self.irreducible_interval[0], low),
            min(self.irreducible_interval[1], high),
        )
        return replace(self, interval=interval, irreducible_interval=limit_interval, bounds=(low, high))

    def with_level(self, level: float) -> "Estimate":
        """Return a copy whose 95% interval is converted to the confidence `level`.

        Each endpoint's distance from the asymptotic interval is scaled by the ratio of Student's t quantiles.
        """
        if self.interval is None or level == CONFIDENCE_LEVEL:
            return self
        degrees_of_freedom = max(self.units - 1, 1)
        scale = compute_t_quantile(degrees_of_freedom, level) / compute_t_quantile(degrees_of_freedom)
        limit_low, limit_high = self.asymptotic_interval
        low = limit_low + scale * (self.interval[0] - limit_low)
        high = limit_high + scale * (self.interval[1] - limit_high)
        return replace(self, interval=(low, high)).with_bounds(*self.bounds)


def _compute_hull(*intervals: tuple[float, float]) -> tuple[float, float]:
    """Return the smallest interval that contains all `intervals`."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def compute_t_quantile(degrees_of_freedom: int, level: float = CONFIDENCE_LEVEL) -> float:
    """Return the (1 + level) / 2 quantile of Student's t, the critical value of a two-sided interval."""
    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))


def compute_t_interval(value: float, standard_error: float, unit_count: int, unit: str) -> Estimate:
    """Return an estimate with the interval value ± t × standard_error, on `unit_count - 1` degrees of freedom.

    The estimate has no interval if `unit_count` is below `MIN_SAMPLE_SIZE`. `unit` is the unit's plural name.
    """
    if unit_count < MIN_SAMPLE_SIZE:
        return Estimate(float(value), None, unit_count, unit)
    half_width = compute_t_quantile(unit_count - 1) * standard_error
    return Estimate(float(value), (float(value - half_width), float(value + half_width)), unit_count, unit)


def mean_estimate(values: ArrayLike, unit: str) -> Estimate:
    """Estimate a mean, with Student's interval mean ± t × s / √n.

    Args:
        values: One value for each independent unit, [unit].
        unit: The plural name of the unit, such as "walks".
    """
    values = np.asarray(values, dtype=float)
    unit_count = len(values)
    degrees_of_freedom = max(unit_count - 1, 1)
    standard_error = values.std() / np.sqrt(degrees_of_freedom)
    estimate = compute_t_interval(values.mean(), standard_error, unit_count, unit)
    return estimate.with_influence(values, (unit_count * degrees_of_freedom) ** -0.5)


def estimate_stratified_mean(values: ArrayLike, strata: ArrayLike, unit: str) -> Estimate:
    """Estimate the mean of a sample with fixed stratum sizes, where differences between strata add no error.

    For n units in k strata, the standard error is √(Σr² / (n - k) / n), where r is a value minus its stratum's mean.
    With too few degrees of freedom, n - k, this falls back to `mean_estimate`.

    Args:
        values: One value for each independent unit, [unit].
        strata: The stratum label of each unit, [unit].
        unit: The plural name of the unit.
    """
    values = np.asarray(values, dtype=float)
    unit_count = len(values)
    stratum_indices = np.unique(np.asarray(strata), return_inverse=True)[1]
    stratum_means = np.bincount(stratum_indices, values) / np.bincount(stratum_indices)
    residuals = values - stratum_means[stratum_indices]
    degrees_of_freedom = unit_count - len(stratum_means)
    if degrees_of_freedom < MIN_SAMPLE_SIZE - 1:
        return mean_estimate(values, unit)
    standard_error = np.sqrt((residuals**2).sum() / degrees_of_freedom / unit_count)
    estimate = compute_t_interval(values.mean(), standard_error, degrees_of_freedom + 1, unit)
    return replace(estimate, units=unit_count).with_influence(residuals, (unit_count * degrees_of_freedom) ** -0.5)


def compute_jackknife_error(replicates: ArrayLike) -> float:
    """Return the jackknife standard error, std(replicates) × √(n - 1), from n leave-one-out values of a statistic."""
    replicates = np.asarray(replicates, dtype=float)
    return float(replicates.std() * np.sqrt(len(replicates) - 1))


def draw_bootstrap_weights(strata: Ints, draw_count: int, rng: np.random.Generator) -> Floats:
    """Draw unit weights for a stratified bootstrap.

    Each draw resamples n - 1 of a stratum's n units with replacement, and rescales their weights to sum to n.
    Resampling n units would understate the variance by a factor of (n - 1) / n.

    Args:
        strata: The stratum label of each unit, [unit].
        draw_count: The number of bootstrap draws.
        rng: The random number generator.

    Returns:
        The weights, [1 + draw_count, unit]. Row 0 is all ones, and represents the original sample.
    """
    weights = np.ones((1 + draw_count, len(strata)))
    for stratum in np.unique(strata):
        unit_indices = np.flatnonzero(strata == stratum)
        stratum_size = len(unit_indices)
        resample_size = max(stratum_size - 1, 1)
        counts = rng.multinomial(resample_size, np.full(stratum_size, 1 / stratum_size), draw_count)
        weights[1:, unit_indices] = counts * stratum_size / resample_size
    return weights


def compute_bootstrap_interval(
    values: Floats, unit_count: int, unit: str, degrees_of_freedom: int | None = None, acceleration: float = 0
) -> Estimate:
    """Return an estimate with the bootstrap percentile interval, widened by the ratio of the t and normal quantiles.

    To allow for biased draws, the interval covers both the one about their median and the same one about the estimate.

    Args:
        values: The statistic under each row of `draw_bootstrap_weights`, [1 + draw]. The first is the estimate.
        unit_count: The number of independent units.
        unit: The plural name of the unit.
        degrees_of_freedom: The degrees of freedom of the t quantile, by default `unit_count - 1`.
        acceleration: Efron's acceleration constant. For a skewed statistic it lengthens the side that would
            undercover, by a factor of up to 2.
    """
    value = float(values[0])
    if unit_count < MIN_SAMPLE_SIZE:
        return Estimate(value, None, unit_count, unit)
    low, median, high = np.quantile(values[1:], [1 - UPPER_QUANTILE, 0.5, UPPER_QUANTILE])
    t_quantile = compute_t_quantile(degrees_of_freedom or unit_count - 1)
    quantile_ratio = t_quantile / ndtri(UPPER_QUANTILE)
    lower_scale = quantile_ratio / np.clip(1 + acceleration * t_quantile, 0.5, 1)
    upper_scale = quantile_ratio / np.clip(1 - acceleration * t_quantile, 0.5, 1)
    interval = (
        float(min(value, median) - lower_scale * (median - low)),
        float(max(value, median) + upper_scale * (high - median)),
    )
    influence_draws = values[1 : 1 + _INFLUENCE_DRAW_COUNT]
    return Estimate(value, interval, unit_count, unit).with_influence(influence_draws, len(influence_draws) ** -0.5)


@lru_cache(maxsize=2)
def _draw_mean_weights(unit_count: int) -> Floats:
    """Return the read-only bootstrap weights of `of_means`, [1 + draw, unit]. Each row sums to 1."""
    weights = draw_bootstrap_weights(np.zeros(unit_count, dtype=int), _BOOTSTRAP_DRAW_COUNT, np.random.default_rng(0))
    weights /= unit_count
    weights.flags.writeable = False
    return weights


def of_means(statistic: Callable[[Floats], Floats], values: Floats, unit: str) -> Estimate:
    """Estimate statistic(mean(values)), with a bootstrap interval from a fixed seed.

    The acceleration is Σd³ / (6 (Σd²)^1.5), where d is the mean of the jackknife replicates minus each replicate.

    Args:
        statistic: A smooth function of the column means, vectorized over draws: [draw, ...] -> [draw].
        values: The measurements, [unit, ...]. The first axis is resampled.
        unit: The plural name of the unit.
    """
    unit_count = len(values)
    draws = statistic(np.tensordot(_draw_mean_weights(unit_count), values, axes=1))
    if unit_count < MIN_SAMPLE_SIZE:
        return Estimate(float(draws[0]), None, unit_count, unit)
    replicates = statistic((values.sum(axis=0) - values) / (unit_count - 1))
    influence = replicates.mean() - replicates
    acceleration = (influence**3).sum() / max(6 * (influence**2).sum() ** 1.5, 1e-300)
    estimate = compute_bootstrap_interval(draws, unit_count, unit, acceleration=float(acceleration))
    return estimate.with_influence(influence, (1 - 1 / unit_count) ** 0.5)


def ratio_estimate(numerators: ArrayLike, denominators: ArrayLike, unit: str, denominator: str) -> Estimate:
    """Estimate mean(numerators) / mean(denominators), with Fieller's interval, which allows for a noisy denominator.

    With x and y the two means, the interval holds each ratio r for which (x - r y)² ≤ t² Var(x - r y).

    Args:
        numerators: One value for each independent unit, [unit].
        denominators: One value for each of the same units, [unit].
        unit: The plural name of the unit.
        denominator: A noun phrase for the denominator, which is used in reasons.

    Returns:
        The estimate. It has no interval if there are too few units, or if the interval of y includes zero.

    Raises:
        NotApplicable: If the mean of `denominators` is not positive.
    """
    values = np.array([numerators, denominators], dtype=float)
    numerator_mean, denominator_mean = values.mean(axis=1)
    unit_count = values.shape[1]
    if denominator_mean <= 0:
        raise NotApplicable(f"{denominator} is not positive")
    ratio = numerator_mean / denominator_mean
    if unit_count < MIN_SAMPLE_SIZE:
        return Estimate(float(ratio), None, unit_count, unit)
    scaled_covariance = np.cov(values) * compute_t_quantile(unit_count - 1) ** 2 / unit_count
    # The endpoints are the roots of quadratic_coefficient r² - 2 cross_term r + constant_term = 0.
    quadratic_coefficient = denominator_mean**2 - scaled_covariance[1, 1]
    if quadratic_coefficient <= 0:
        return Estimate(float(ratio), None, unit_count, unit, no_interval_reason=f"{denominator} may be zero")
    cross_term = numerator_mean * denominator_mean - scaled_covariance[0, 1]
    constant_term = numerator_mean**2 - scaled_covariance[0, 0]
    discriminant_root = np.sqrt(max(cross_term**2 - quadratic_coefficient * constant_term, 0))
    interval = (
        float((cross_term - discriminant_root) / quadratic_coefficient),
        float((cross_term + discriminant_root) / quadratic_coefficient),
    )
    residuals = (values[0] - ratio * values[1]) / denominator_mean
    estimate = Estimate(float(ratio), interval, unit_count, unit)
    return estimate.with_influence(residuals, (unit_count * (unit_count - 1)) ** -0.5)
