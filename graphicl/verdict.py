"""Verdicts, which compare the confidence interval of a claim's statistic to a region that is fixed in advance."""

import math
from dataclasses import dataclass
from enum import StrEnum

from scipy.special import stdtr

from graphicl.estimators.estimate import CONFIDENCE_LEVEL, MIN_SAMPLE_SIZE, Estimate, compute_t_quantile

ROUNDING_TOLERANCE = 1e-6  # Intervals are widened by this much, so that rounding error alone never decides a verdict.
LOOK_GROWTHS = (1, 2, 4, 8, 16)  # The sample sizes of the looks of --decide, as multiples of the profile's.
# A Bonferroni correction over the looks, which needs about 7% more data than Pocock's bound. Unlike that bound, it is
# valid under any dependence between looks, and a larger run changes the steering vector and the held-out walks.
LOOK_LEVEL = 1 - (1 - CONFIDENCE_LEVEL) / len(LOOK_GROWTHS)
FUTILE_PREFIX = "more data is unlikely to decide it"


class Verdict(StrEnum):
    """The outcome of comparing a claim's interval to its region, or the reason that there is no comparison."""

    SUPPORTED = "supported"
    CONTRADICTED = "contradicted"
    INCONCLUSIVE = "inconclusive"
    NOT_APPLICABLE = "not applicable"
    ERROR = "error"

    @property
    def is_decided(self) -> bool:
        """Whether the verdict is supported or contradicted."""
        return self in (Verdict.SUPPORTED, Verdict.CONTRADICTED)


@dataclass(frozen=True)
class Between:
    """The open region (`low`, `high`) in which a claim's statistic must lie. Either end may be infinite."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise ValueError(f"The region from {self.low} to {self.high} is empty: `low` must be less than `high`.")

    def __contains__(self, value: float) -> bool:
        return self.low < value < self.high

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"> {self.low:.3g}"
        if math.isinf(self.low):
            return f"< {self.high:.3g}"
        return f"{self.low:.3g} to {self.high:.3g}"

    @property
    def description(self) -> str:
        """The region as a phrase, such as "above 0.5" or "between 0 and 1"."""
        if math.isinf(self.high):
            return f"above {self.low:.3g}"
        if math.isinf(self.low):
            return f"below {self.high:.3g}"
        return f"between {self.low:.3g} and {self.high:.3g}"


def Above(low: float) -> Between:  # noqa: N802
    """Return the region of values greater than `low`."""
    return Between(low, math.inf)


def Below(high: float) -> Between:  # noqa: N802
    """Return the region of values less than `high`."""
    return Between(-math.inf, high)


def Replicating(published_value: float, standard_error: float, margin: float = 0) -> Between:  # noqa: N802
    """Return the region published_value ± max(margin, 4.4 × standard_error).

    An exact replication is then supported with probability 0.9. Its interval extends 2 standard errors from its
    estimate, and with that probability the two studies' estimates differ by less than 1.645 √2 standard errors. The sum
    is rounded up to 4.4, because the replication's standard error is itself estimated.

    Args:
        published_value: The value that the paper reports.
        standard_error: The standard error of that value.
        margin: The minimum half-width of the region.
    """
    half_width = max(margin, 4.4 * standard_error)
    return Between(published_value - half_width, published_value + half_width)


def compute_verdict(
    estimate: Estimate, region: Between, level: float = CONFIDENCE_LEVEL, max_growth: int = LOOK_GROWTHS[-1]
) -> tuple[Verdict, str | None]:
    """Judge a claim: supported if its interval is inside `region`, and contradicted if it is entirely outside.

    Args:
        estimate: The claim's statistic.
        region: The region in which the claim holds.
        level: The confidence level of the interval.
        max_growth: The largest factor by which the sample size can still grow. It affects only the reason.

    Returns:
        The verdict, and the reason if it is neither supported nor contradicted.
    """
    if not all(map(math.isfinite, (estimate.value, *(estimate.interval or ())))):
        return Verdict.ERROR, "the statistic is not a finite number"
    if estimate.no_verdict_reason:
        return Verdict.INCONCLUSIVE, f"{FUTILE_PREFIX}, as {estimate.no_verdict_reason}"
    if estimate.no_interval_reason:
        return Verdict.INCONCLUSIVE, f"{estimate.no_interval_reason}, so it needs more {estimate.unit}"
    interval = estimate.with_level(level).interval
    if interval is None:
        return Verdict.INCONCLUSIVE, f"an interval needs {MIN_SAMPLE_SIZE} or more {estimate.unit}"
    low = interval[0] - ROUNDING_TOLERANCE
    high = interval[1] + ROUNDING_TOLERANCE
    if low in region and high in region:
        return Verdict.SUPPORTED, None
    if high <= region.low or low >= region.high:
        return Verdict.CONTRADICTED, None
    return Verdict.INCONCLUSIVE, _explain_overlap(estimate, region, max_growth)


def _explain_overlap(estimate: Estimate, region: Between, max_growth: int) -> str:
    """Return the reason for an interval that overlaps a threshold: the growth that would decide it, if any."""
    if growth := estimate_required_growth(estimate, region, max_growth):
        return f"{growth} times as many {estimate.unit} would probably decide it"
    distance_or_reason = _compute_threshold_distance(estimate, region)
    if isinstance(distance_or_reason, str):
        return f"{FUTILE_PREFIX}, as {distance_or_reason}"
    return f"{FUTILE_PREFIX}, as the estimate is too near the region's edge for {LOOK_GROWTHS[-1]} times the size"


def estimate_required_growth(
    estimate: Estimate, region: Between, max_growth: int = LOOK_GROWTHS[-1], min_probability: float = 0.75
) -> int | None:
    """Return the smallest factor in `LOOK_GROWTHS` by which to grow the sample to decide the claim, or None.

    For growth g, the probability of a verdict that agrees with the point estimate is T((d √g - t) / √(g - 1)). Here T
    is Student's distribution function, d is the distance to the threshold in standard errors, and t is the look's
    critical value. This is a predictive probability, which treats the true value as being as uncertain as the interval
    indicates. Treating the estimate as the true value would greatly overstate it.

    Args:
        estimate: The claim's statistic at the current sample size.
        region: The region in which the claim holds.
        max_growth: The largest factor to consider.
        min_probability: The required probability of that verdict.
    """
    distance = _compute_threshold_distance(estimate, region)
    if isinstance(distance, str):
        return None
    for growth in LOOK_GROWTHS[1:]:
        if growth > max_growth:
            break
        critical_value = compute_t_quantile(growth * estimate.units - 1, LOOK_LEVEL)
        probability = stdtr(estimate.units - 1, (distance * growth**0.5 - critical_value) / (growth - 1) ** 0.5)
        if probability >= min_probability:
            return growth
    return None


def _compute_threshold_distance(estimate: Estimate, region: Between) -> float | str:
    """Return the distance from the asymptotic interval to the threshold that it must clear, in standard errors.

    If a larger sample would not help, return the reason instead.
    """
    if estimate.no_verdict_reason or estimate.futility_reason or estimate.interval is None:
        return estimate.no_verdict_reason or estimate.futility_reason or "it has no interval"
    limit_interval = estimate.asymptotic_interval
    thresholds = [threshold for threshold in (region.low, region.high) if math.isfinite(threshold)]
    if estimate.value not in region:
        thresholds = [min(thresholds, key=lambda threshold: abs(threshold - estimate.value))]
    distances = []
    for threshold in thresholds:
        side = int(threshold > estimate.value)  # The index of the endpoint that faces the threshold.
        if limit_interval[0] < threshold < limit_interval[1]:
            return "the interval covers readings on both sides of the region's edge"
        if estimate.interval[side] == estimate.bounds[side]:
            return "the data do not identify the statistic: its interval runs to its bound"
        standard_error = abs(estimate.interval[side] - limit_interval[side]) / compute_t_quantile(
            max(estimate.units - 1, 1)
        )
        distances.append(abs(threshold - limit_interval[side]) / max(standard_error, ROUNDING_TOLERANCE))
    return min(distances)
