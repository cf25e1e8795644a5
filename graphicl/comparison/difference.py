"""The difference between two runs' estimates of the same result, with its confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from graphicl.estimators.estimate import compute_t_quantile
from graphicl.estimators.paired import compute_paired_variance
from graphicl.report import formatting
from graphicl.results import Result
from graphicl.verdict import ROUNDING_TOLERANCE

# Family-wise: the maximum probability that a whole run, or a whole comparison, reports a change when only the seed
# differs.
FALSE_POSITIVE_RATE = 0.05
# Another dtype or device can change an estimate by this fraction of its value.
_MIN_RELATIVE_CHANGE = 0.01


def _infer_standard_error(result: Result) -> tuple[float, int]:
    """Return (standard error, degrees of freedom), inferred from the interval and unit count of `result`.

    The longer side of the interval is used, because the other may be clipped.
    """
    assert result.estimate is not None
    unit_count = (result.units or "").partition(" ")[0]
    degrees_of_freedom = max(int(unit_count) - 1, 1) if unit_count.isdecimal() else 1000
    half_width = max(abs(bound - result.estimate) for bound in result.interval or [result.estimate])
    return half_width / compute_t_quantile(degrees_of_freedom, result.level), degrees_of_freedom


@dataclass(frozen=True)
class Difference:
    """The difference between two estimates, with its sampling error.

    Attributes:
        value: The later estimate minus the earlier estimate.
        standard_error: The standard error of `value`.
        degrees_of_freedom: The degrees of freedom of the t distribution of `value`.
        min_half_width: The largest difference that floating-point rounding alone can cause.
        is_paired: Whether the standard error accounts for prompts that both runs share.
    """

    value: float
    standard_error: float
    degrees_of_freedom: float
    min_half_width: float
    is_paired: bool

    @classmethod
    def from_results(
        cls, earlier: Result, later: Result, influences: Sequence[Sequence[float]] | None = None
    ) -> "Difference":
        """Return the estimate of `later` minus the estimate of `earlier`.

        With standard errors s1 and s2, the unpaired variance is s1^2 + s2^2, with Welch's degrees of freedom. With
        influences it is that of `compute_paired_variance`, with the smaller of the two degrees of freedom.

        Args:
            earlier: A result with an estimate.
            later: A result with an estimate.
            influences: Each sampling unit's influence on each of the two estimates, with shape (2, unit_count), if
                both come from the same prompts. None gives an unpaired difference.
        """
        assert earlier.estimate is not None
        assert later.estimate is not None
        standard_errors, run_degrees = np.array([_infer_standard_error(earlier), _infer_standard_error(later)]).T
        if influences is None:
            variance = (standard_errors**2).sum()
            degrees_of_freedom = variance**2 / max((standard_errors**4 / run_degrees).sum(), 1e-300)
        else:
            variance = compute_paired_variance(standard_errors, influences)
            degrees_of_freedom = run_degrees.min()
        return cls(
            value=later.estimate - earlier.estimate,
            standard_error=math.sqrt(variance),
            degrees_of_freedom=max(degrees_of_freedom, 1),
            min_half_width=max(_MIN_RELATIVE_CHANGE * abs(earlier.estimate), ROUNDING_TOLERANCE),
            is_paired=influences is not None,
        )

    def compute_half_width(self, error_rate: float) -> float:
        """Return the half-width of the two-sided t interval at level 1 - `error_rate`, at least `min_half_width`."""
        t_quantile = float(stdtrit(self.degrees_of_freedom, 1 - error_rate / 2))
        return max(t_quantile * self.standard_error, self.min_half_width)

    def is_significant(self, error_rate: float) -> bool:
        """Return whether the interval at level 1 - `error_rate` excludes zero."""
        return abs(self.value) > self.compute_half_width(error_rate)

    def format_interval(self, error_rate: float = FALSE_POSITIVE_RATE) -> str:
        """Return the interval at level 1 - `error_rate` as "[low, high]"."""
        half_width = self.compute_half_width(error_rate)
        low = formatting.format_number(self.value - half_width)
        high = formatting.format_number(self.value + half_width)
        return f"[{low}, {high}]"
