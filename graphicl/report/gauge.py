"""The coordinates of the small plot beside each result in the HTML report."""

import math
from dataclasses import dataclass

from graphicl.results import Result

_MARGIN_PERCENT = 8


@dataclass(frozen=True)
class Gauge:
    """The horizontal positions of one result's values, in percent of the plot's width.

    Attributes:
        region: The bounds of the claim's region. An infinite bound is at 0 or 100.
        interval: The bounds of the confidence interval, both at the estimate if there is no interval.
        estimate: The point estimate.
        paper: The paper's value, or None if there is none.
    """

    region: tuple[float, float]
    interval: tuple[float, float]
    estimate: float
    paper: float | None

    @classmethod
    def from_result(cls, result: Result) -> "Gauge | None":
        """Return the gauge of `result`, scaled to fit all its finite values, or None without an estimate or region."""
        if result.estimate is None or (region := result.bounds) is None:
            return None
        interval = result.interval or (result.estimate, result.estimate)
        values = (region.low, region.high, *interval, result.paper)
        finite_values = [value for value in values if value is not None and math.isfinite(value)]
        min_value = min(finite_values, default=0)
        value_range = max(finite_values) - min_value

        def convert_to_percent(value: float) -> float:
            """Return the position of `value` as a percentage of the gauge's width, clipped to [0, 100]."""
            percent = _MARGIN_PERCENT + (100 - 2 * _MARGIN_PERCENT) * (value - min_value) / (value_range or 1)
            return round(min(max(percent, 0), 100), 1)

        return cls(
            region=(convert_to_percent(region.low), convert_to_percent(region.high)),
            interval=(convert_to_percent(interval[0]), convert_to_percent(interval[1])),
            estimate=convert_to_percent(result.estimate),
            paper=None if result.paper is None else convert_to_percent(result.paper),
        )
