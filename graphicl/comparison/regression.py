"""Detection of results that have changed since a baseline.

The check compares estimates, allowing for the sampling error of both runs. It does not compare verdicts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from graphicl.comparison.difference import FALSE_POSITIVE_RATE, Difference
from graphicl.report import formatting
from graphicl.report.schema import Report
from graphicl.results import Result
from graphicl.verdict import Verdict


class BaselineMode(StrEnum):
    """Which differences from the baseline fail a run: any change, or only a change for the worse."""

    CHANGE = "change"
    REGRESSION = "regression"


@dataclass(frozen=True)
class RegressionChecker:
    """Compares the results of one run with a baseline.

    Attributes:
        baseline: The saved report to compare with.
        run: The current run's subject, seed and settings. Its results are not read.
        mode: Which differences count as a change.
    """

    baseline: Report
    run: Report
    mode: BaselineMode = BaselineMode.CHANGE

    @cached_property
    def _baseline_results(self) -> dict[str, Result]:
        """The baseline's results by label."""
        return self.baseline.results_by_label

    def explain_not_compared(self, result: Result) -> str | None:
        """Return the reason why `result` cannot be compared with the baseline, or None if it can."""
        if result.label not in self._baseline_results:
            return "the baseline lacks them"
        baseline_result, result = self._pair_with_baseline(result)
        if baseline_result.revision != result.revision:
            return "the baseline has another revision of their definition"
        if result.estimate is None or baseline_result.estimate is None:
            return None
        if (result.interval and baseline_result.interval) or not _is_same_region(result, baseline_result):
            return None
        if not self._has_same_samples(baseline_result, result):
            return "they have no interval, and the run differs from the baseline's in more than the model"
        if self.run.subject.dtype in {"bfloat16", "float16"}:  # Rounding alone can flip the sign of such an estimate.
            return "they have no interval, and half precision rounds otherwise from one machine or batch to the next"
        return None

    def excuses_contradiction(self, result: Result) -> bool:
        """Return whether an unchanged, contradicted `result` is an expected failure.

        It is if the baseline has a comparable result that is not supported.
        """
        return self.explain_not_compared(result) is None and not self.records_support(result)

    def records_support(self, result: Result) -> bool:
        """Return whether the baseline has this result as supported."""
        baseline_result = self._baseline_results.get(result.label)
        return baseline_result is not None and baseline_result.verdict is Verdict.SUPPORTED

    def describe_change(self, result: Result, get_current_result: Callable[[str], Result | None]) -> str | None:
        """Return a message on how `result` differs from the baseline, or None if it is unchanged or not comparable.

        Args:
            result: A result of the current run.
            get_current_result: Returns the current run's result for the label of a precondition, or None.
        """
        if self.explain_not_compared(result):
            return None
        baseline_result, result = self._pair_with_baseline(result)
        if result.estimate is None and baseline_result.estimate is None:
            return None
        if result.estimate is None or baseline_result.estimate is None:
            return self._describe_applicability_change(result, baseline_result, get_current_result)
        if not _is_same_region(result, baseline_result):
            return f"Its region has changed from {baseline_result.bounds} to {result.bounds}"
        if self.mode is BaselineMode.REGRESSION and _compute_margin(result) >= _compute_margin(baseline_result):
            return None
        error_rate = self._compute_error_rate(baseline_result, result)
        difference = Difference.from_results(baseline_result, result)
        if not difference.is_significant(error_rate):
            return None
        return (
            f"{result.label} has changed from {formatting.format_estimate(baseline_result)} to "
            f"{formatting.format_estimate(result)}: a difference of {formatting.format_number(difference.value)}, "
            f"with the {100 * (1 - error_rate):.4g}% interval {difference.format_interval(error_rate)}"
        )

    def _describe_applicability_change(
        self, result: Result, baseline_result: Result, get_current_result: Callable[[str], Result | None]
    ) -> str | None:
        """Describe the change in a result that has an estimate in only one of the two runs, or return None.

        If a precondition blocked it, the change is that of the precondition. A precondition whose verdict flips within
        sampling error is therefore not a change.
        """
        if self.mode is BaselineMode.REGRESSION and baseline_result.estimate is None:
            return None
        precondition_label = result.blocked_by or baseline_result.blocked_by
        if precondition_label in self._baseline_results and (precondition := get_current_result(precondition_label)):
            return self.describe_change(precondition, get_current_result)
        if not precondition_label and not (result.interval or baseline_result.interval):
            # A ratio whose denominator is indistinguishable from zero has a value at some seeds, and none at others.
            return None
        return f"The baseline has {formatting.format_result(baseline_result)}"

    def _pair_with_baseline(self, result: Result) -> tuple[Result, Result]:
        """Return (the baseline's result, `result`), both at the first look if only --decide made the samples differ."""
        baseline_result = self._baseline_results[result.label]
        first_looks = baseline_result.with_first_look_estimate(), result.with_first_look_estimate()
        if baseline_result.growth != result.growth and self._has_same_samples(*first_looks):
            return first_looks
        return baseline_result, result

    def _has_same_samples(self, baseline_result: Result, result: Result) -> bool:
        """Return whether seed, dtype, settings and growth are equal, so that only the model or the code can differ."""
        origin = self.baseline.get_origin(result.label)
        baseline_conditions = (origin.seed, origin.dtype, self.baseline.settings, baseline_result.growth)
        run_conditions = (self.run.seed, self.run.subject.dtype, self.run.settings, result.growth)
        return baseline_conditions == run_conditions

    def _compute_error_rate(self, baseline_result: Result, result: Result) -> float:
        """Return the false positive rate for one result.

        With different samples it is Bonferroni-corrected over the baseline's estimates. With the same samples the
        difference has no sampling error, so it needs no correction.
        """
        if self._has_same_samples(baseline_result, result):
            return FALSE_POSITIVE_RATE
        return FALSE_POSITIVE_RATE / self._estimate_count

    @cached_property
    def _estimate_count(self) -> int:
        """The number of the baseline's results that have an estimate."""
        return sum(result.estimate is not None for result in self.baseline.claims)


def _compute_margin(result: Result) -> float:
    """Return the distance from the estimate to the nearer bound of its region. It is negative outside the region."""
    assert result.estimate is not None
    assert result.bounds is not None
    return min(result.estimate - result.bounds.low, result.bounds.high - result.estimate)


def _is_same_region(first: Result, second: Result) -> bool:
    """Return whether the regions have approximately equal bounds. A missing region matches any region."""
    return all(map(_is_same_bound, first.region or (), second.region or ()))


def _is_same_bound(first: float | None, second: float | None) -> bool:
    """Return whether two bounds are approximately equal. None means unbounded."""
    if first is None or second is None:
        return first == second
    return math.isclose(first, second)
