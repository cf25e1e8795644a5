"""The decorators that declare a claim."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import pytest

from graphicl.estimators.estimate import Estimate
from graphicl.models import INDUCTION
from graphicl.profile import Profile
from graphicl.results import Result
from graphicl.verdict import Between
from graphicl.witness import Family, Witness

ClaimFunction = Callable[..., None]
Expect = Callable[[Estimate, Between], None]
PaperValue = float | Mapping[Any, float] | None
_Test = TypeVar("_Test", bound=ClaimFunction)


def claim(
    id: str,
    *,
    source: str = "",
    paper: PaperValue = None,
    control: str | None = INDUCTION,
    marker: str = "gpu",
    revision: int = 1,
    headline: bool = False,
    quoted_details: Sequence[str] = (),
    adapted: Callable[[Result, Profile], Result] | None = None,
) -> Callable[[_Test], _Test]:
    """Return a decorator that declares a test function as a claim.

    The function must call `expect` once. The first paragraph of its docstring states the claim, and the rest says what
    passing does not show.

    Args:
        id: The claim's name in reports and in -k expressions.
        source: Where the paper makes the claim.
        paper: The paper's value, or a mapping to it from the parameter's value (a tuple for several parameters).
        control: The subject whose result on the same claim is reported beside it, or None for no control.
        marker: "gpu" for a claim about the language model, or else the marker of the source that it is about.
        revision: Increase it when the statistic or its protocol changes, so that older results are not compared.
        headline: Whether `-m headline` selects the claim.
        quoted_details: The names of the estimate's details to quote when it fails as another claim's precondition.
        adapted: A function that changes the result's name and statement for a profile.
    """
    marks = [
        pytest.mark.claim(
            id=id,
            source=source,
            paper=paper,
            control=control,
            revision=revision,
            adapted=adapted,
            quoted_details=quoted_details,
        ),
        getattr(pytest.mark, marker),
    ]
    if headline:
        marks.append(pytest.mark.headline)

    def apply_marks(test: _Test) -> _Test:
        """Return `test` with each of `marks` applied."""
        for mark in marks:
            test = mark(test)
        return test

    return apply_marks


def witnesses(
    *,
    true: Sequence[Witness | Family],
    false: Sequence[Witness | Family],
    nearest: Sequence[Witness | Family] = (),
    fooled_by: Mapping[Any, str] | None = None,
) -> pytest.MarkDecorator:
    """Return a mark that declares the witnesses of a claim: subjects with a known truth, on which it is itself tested.

    A family's members may lie too near the threshold to be decided, so their requirements are weaker. A member of a
    `true` family must not be contradicted, and one of a `false` or `nearest` family must not be supported. A member of
    a `fooled_by` family may get any verdict, and must not pass the stricter claim.

    Args:
        true: Witnesses on which the claim must be supported.
        false: Witnesses on which it must be contradicted.
        nearest: The nearest alternative explanations, which are false but might give the same estimate. The claim
            must not be supported on them.
        fooled_by: Alternative explanations that do pass by the paper's own definition, each mapped to the id of the
            stricter claim that it does not pass.
    """
    return pytest.mark.witnesses(true=true, false=false, nearest=nearest, fooled_by=dict(fooled_by or {}))


def requires(
    precondition: ClaimFunction, *, same: Sequence[str] = (), at: Mapping[str, Any] | None = None, meaning: str = ""
) -> pytest.MarkDecorator:
    """Return a mark that gives a claim a precondition, which is evaluated whether or not it is selected.

    The claim applies only if the precondition's estimate is in its region, and is decided only if the precondition is
    supported. That must hold at every value of the precondition's parameters that `same` and `at` allow.

    Args:
        precondition: Another claim, or a plain function of fixtures that fails by raising NotApplicable.
        same: The names of the precondition's parameters that must equal this claim's.
        at: Fixed values for the precondition's parameters, by name.
        meaning: What follows if the precondition does not hold, for the result's reason.
    """
    return pytest.mark.requires(precondition=precondition, same=tuple(same), at=dict(at or {}), meaning=meaning)


def for_each(parameter: str, values: Callable[[Mapping[str, Any]], Sequence[Any]]) -> pytest.MarkDecorator:
    """Return a mark like `pytest.mark.parametrize`, whose values are `values(content)` for the profile's content."""
    return pytest.mark.for_each(parameter=parameter, values=values)
