"""The result of a claim, in the form that report.json stores."""

import math
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from graphicl.estimators.estimate import CONFIDENCE_LEVEL, Estimate
from graphicl.verdict import LOOK_GROWTHS, Between, Verdict, compute_verdict

Parameters = dict[str, int | float | str]


def format_label(claim_id: str, params: Parameters) -> str:
    """Return a result's label: "claim_id[value,value]", or just `claim_id` if `params` is empty."""
    values = ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in params.values())
    return f"{claim_id}[{values}]" if params else claim_id


class ControlResult(BaseModel):
    """The result of a claim on its control, a subject that should not pass it.

    `subject` describes the control. The other fields have the same meaning as in `Result`.
    """

    subject: str
    verdict: Verdict
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    point_holds: bool | None = None
    reason: str | None = None


class FirstLook(BaseModel):
    """A result's values at the profile's sample sizes, before --decide added samples."""

    estimate: float | None
    interval: tuple[float, float] | None
    level: float
    units: str | None


class Result(BaseModel):
    """The result of one claim for one combination of its parameters.

    Attributes:
        id: The claim's id.
        params: The values of the claim's parameters, by name.
        revision: The revision of the claim's definition. Results of different revisions are not comparable.
        verdict: The outcome.
        estimate: The point estimate.
        interval: The confidence interval at `level`.
        level: The confidence level. With several looks it is higher for each, so that their joint level is 95%.
        growth: The sample size of the look that gave this result, as a multiple of the profile's.
        first_look: The values of the first look. Set only if `growth` is above 1.
        region: The ends of the region in which the claim holds, with None for an infinite end.
        point_holds: Whether the point estimate is inside the region.
        paper: The value that the paper reports.
        reason: Why the verdict is neither supported nor contradicted.
        advice: Command-line options that would probably decide the claim.
        statement: The claim as a sentence.
        caveat: What a supported verdict does not show.
        source: The claim's origin, such as a section of the paper.
        units: The sample size with its unit, such as "8 walks".
        details: Secondary values, by name.
        blocked_by: The label of the precondition that made the claim not applicable.
        control: The result on the claim's control.
        figures: The figure names of the experiments that the claim depends on, direct dependencies first.
        sections: The profile sections that those experiments read. Empty if they are unknown.
        influence: The estimate's `influence`, which is saved in tables.json instead of report.json.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    id: str
    params: Parameters = {}
    revision: int = 1
    verdict: Verdict
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    level: float = CONFIDENCE_LEVEL
    growth: int = 1
    first_look: FirstLook | None = None
    region: tuple[float | None, float | None] | None = None
    point_holds: bool | None = None
    paper: float | None = None
    reason: str | None = None
    advice: list[str] = []
    statement: str = ""
    caveat: str = ""
    source: str = ""
    units: str | None = None
    details: dict[str, float | str] = {}
    blocked_by: str | None = None
    control: ControlResult | None = None
    figures: list[str] = []
    sections: list[str] = []
    influence: tuple[float, ...] = Field(default=(), exclude=True, repr=False)

    @property
    def label(self) -> str:
        """The claim's id with its parameter values, which identifies the result within a report."""
        return format_label(self.id, self.params)

    @property
    def bounds(self) -> Between | None:
        """`region` as a `Between`, or None if the result has no region."""
        if self.region is None:
            return None
        low, high = self.region
        return Between(-math.inf if low is None else low, math.inf if high is None else high)

    def with_first_look_estimate(self) -> Self:
        """Return a copy with the estimate of the first look, if that is recorded. The verdict is unchanged."""
        return self.model_copy(update={**dict(self.first_look), "growth": 1}) if self.first_look else self

    def with_verdict(self, verdict: Verdict, reason: str, blocked_by: str | None = None) -> Self:
        """Return a copy with `verdict`, `reason` and `blocked_by` replaced."""
        return self.model_copy(update={"verdict": verdict, "reason": reason, "blocked_by": blocked_by})

    def with_inconclusive_precondition(self, precondition: "Result") -> Self:
        """Return a copy in which a decided verdict is inconclusive because `precondition` is. The estimate remains."""
        if not self.verdict.is_decided:
            return self
        reason = f"it would be {self.verdict}, but its precondition {precondition.label} is inconclusive"
        return self.with_verdict(Verdict.INCONCLUSIVE, reason)

    def with_control(self, subject: str, control_result: "Result") -> Self:
        """Return a copy that records `control_result`, the claim's result on the control that `subject` describes."""
        shared_fields = control_result.model_dump(include=set(ControlResult.model_fields))
        return self.model_copy(update={"control": ControlResult(subject=subject, **shared_fields)})

    def with_estimate(
        self, estimate: Estimate, region: Between, level: float = CONFIDENCE_LEVEL, growth: int = 1
    ) -> Self:
        """Return a copy with the values of `estimate` and its verdict. Non-finite details are dropped.

        Args:
            estimate: The claim's statistic.
            region: The region in which the claim holds.
            level: The confidence level at which to judge it.
            growth: The sample size of this look, as a multiple of the profile's.
        """
        verdict, reason = compute_verdict(estimate, region, level, max_growth=LOOK_GROWTHS[-1] // growth)
        if verdict is Verdict.ERROR:
            return self.with_verdict(verdict, reason or "")
        finite_details = {
            name: value for name, value in estimate.details.items() if isinstance(value, str) or math.isfinite(value)
        }
        updates = {
            "verdict": verdict,
            "reason": reason,
            "estimate": estimate.value,
            "interval": estimate.with_level(level).interval,
            "influence": estimate.influence if all(map(math.isfinite, estimate.influence)) else (),
            "level": level,
            "growth": growth,
            "region": [endpoint if math.isfinite(endpoint) else None for endpoint in (region.low, region.high)],
            "point_holds": estimate.value in region,
            "units": f"{estimate.units} {estimate.unit}",
            "details": finite_details,
        }
        return self.model_validate({**dict(self), **updates})


@dataclass(frozen=True)
class Look:
    """One step of the sequential test, which evaluates some claims again on a larger sample.

    Attributes:
        growth: The sample size, as a multiple of the profile's.
        tokens: The number of tokens that the look adds to a run with an empty store.
        claims: The labels of the claims that it evaluates.
    """

    growth: int
    tokens: int
    claims: list[str]
