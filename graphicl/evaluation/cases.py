"""ClaimCase: a claim at one value of its parameters, with the metadata that its pytest marks declare."""

import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from importlib import import_module
from typing import Any

import pytest

from graphicl.evaluation.decorators import ClaimFunction
from graphicl.profile import Profile
from graphicl.registry import get_registry
from graphicl.results import Parameters, Result
from graphicl.verdict import Verdict


def _get_marks(function: ClaimFunction, name: str) -> list[pytest.Mark]:
    """Return the marks called `name`: the module's if `function` is a claim, then its own from the top decorator."""
    module_marks = getattr(sys.modules.get(function.__module__), "pytestmark", []) if is_claim(function) else []
    if not isinstance(module_marks, list):
        module_marks = [module_marks]
    marks = [*module_marks, *reversed(getattr(function, "pytestmark", []))]
    return [getattr(mark, "mark", mark) for mark in marks if mark.name == name]


def _expand_for_each_mark(mark: pytest.Mark, profile: Profile | None) -> list[dict[str, Any]]:
    """Return a {parameter: value} dict for each value that a `for_each` mark takes from `profile`."""
    values = mark.kwargs["values"](profile.to_content() if profile else {})
    return [{mark.kwargs["parameter"]: value} for value in values]


def _expand_parametrize_mark(mark: pytest.Mark) -> list[dict[str, Any]]:
    """Return a {parameter: value} dict for each row of a `parametrize` mark."""
    names, rows = mark.args[:2]
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
    assignments = []
    for row in rows:
        values = getattr(row, "values", row if len(names) > 1 else [row])  # A `pytest.param` has `values`.
        assignments.append(dict(zip(names, values, strict=True)))
    return assignments


def is_claim(function: ClaimFunction) -> bool:
    """Return whether `function` is decorated with `@claim`."""
    return any(mark.name == "claim" for mark in getattr(function, "pytestmark", []))


@dataclass(frozen=True)
class ClaimCase:
    """A claim, or a plain precondition, at one value of its parameters.

    Attributes:
        function: The test function.
        params: The value of each of its parameters.
        profile: The profile that it is run under, or None if that is not yet known.
    """

    function: ClaimFunction
    params: Mapping[str, Any]
    profile: Profile | None = None

    @classmethod
    def expand_parameters(cls, function: ClaimFunction, profile: Profile | None = None) -> list["ClaimCase"]:
        """Return a case for each combination of the values in the `for_each` and `parametrize` marks of `function`."""
        axes = [_expand_for_each_mark(mark, profile) for mark in _get_marks(function, "for_each")]
        axes += [_expand_parametrize_mark(mark) for mark in _get_marks(function, "parametrize")]
        cases = []
        for assignments in itertools.product(*axes):
            params = {name: value for assignment in assignments for name, value in assignment.items()}
            cases.append(cls(function, params, profile))
        return cases

    def with_profile(self, profile: Profile) -> "ClaimCase":
        """Return this case under `profile`."""
        return self if self.profile is profile else replace(self, profile=profile)

    @property
    def key(self) -> object:
        """A hashable key of the function and its parameters. Unlike a label, it is unique to the case."""
        return self.function, repr(sorted(self.params.items()))

    @cached_property
    def initial_result(self) -> Result:
        """The result before the claim is run: its metadata, and an error verdict for not having called `expect`."""
        marks = _get_marks(self.function, "claim")
        declaration: Mapping[str, Any] = marks[0].kwargs if marks else {"id": self.function.__name__}
        params = self._serialize_params()
        paper_value = declaration.get("paper")
        if isinstance(paper_value, Mapping):
            values = tuple(params.values())
            paper_value = paper_value.get(values[0] if len(values) == 1 else values)
        statement, _, caveat = (inspect.getdoc(self.function) or "").partition("\n\n")
        result = Result(
            id=declaration["id"],
            params=params,
            revision=declaration.get("revision", 1),
            verdict=Verdict.ERROR,
            reason="the claim did not call expect",
            paper=paper_value,
            statement=" ".join(statement.split()),
            caveat=" ".join(caveat.split()),
            source=declaration.get("source", ""),
        )
        adapt_result = declaration.get("adapted")
        return adapt_result(result, self.profile) if adapt_result and self.profile else result

    def _serialize_params(self) -> Parameters:
        """Return `params` as numbers and strings, in the order of the function's signature and then any others."""
        signature_names = list(inspect.signature(self.function).parameters)

        def get_parameter_order(name: str) -> int:
            """Return the index of `name` in the claim's signature. A parameter that only a fixture takes sorts last."""
            return signature_names.index(name) if name in signature_names else len(signature_names)

        return {
            name: value if isinstance(value, int | float | str) else str(value)
            for name, value in sorted(self.params.items(), key=lambda item: get_parameter_order(item[0]))
        }

    @property
    def source(self) -> str | None:
        """The name of the registered source that the claim is about, or None if it is about the model under test."""
        for source in get_registry().sources:
            if source.marker and _get_marks(self.function, source.marker):
                return source.name
        return None

    @property
    def is_headline(self) -> bool:
        """Whether `-m headline` selects the claim."""
        return bool(_get_marks(self.function, "headline"))

    @property
    def control(self) -> str | None:
        """The name of the claim's control subject, or None if it has none."""
        return next((mark.kwargs["control"] for mark in _get_marks(self.function, "claim")), None)

    @property
    def quoted_details(self) -> Sequence[str]:
        """The names of the estimate's details to quote when the claim fails as a precondition."""
        return next((mark.kwargs["quoted_details"] for mark in _get_marks(self.function, "claim")), ())

    @property
    def witnesses(self) -> Mapping[str, Any]:
        """The arguments of the claim's `@witnesses` decorator, or an empty mapping if it has none."""
        return next((mark.kwargs for mark in _get_marks(self.function, "witnesses")), {})

    def get_precondition_meaning(self, precondition: "ClaimCase") -> str:
        """Return the `meaning` that `@requires` declares for `precondition`: what follows if it does not hold."""
        marks = _get_marks(self.function, "requires")
        return next(
            str(mark.kwargs["meaning"]) for mark in marks if mark.kwargs["precondition"] is precondition.function
        )

    def list_preconditions(self) -> list["ClaimCase"]:
        """Return the cases of the direct preconditions that match the `same` and `at` arguments of `@requires`."""
        return [
            case
            for mark in _get_marks(self.function, "requires")
            for case in ClaimCase.expand_parameters(mark.kwargs["precondition"], self.profile)
            if all(case.params[name] == self.params[name] for name in mark.kwargs["same"])
            and mark.kwargs["at"].items() <= case.params.items()
        ]

    def resolve_preconditions(self) -> list["ClaimCase"]:
        """Return all transitive preconditions in topological order, followed by this case."""
        cases_by_key = {
            case.key: case
            for precondition in self.list_preconditions()
            for case in precondition.resolve_preconditions()
        }
        return [*cases_by_key.values(), self]

    @property
    def keyword(self) -> str:
        """The -k expression that selects only this case. Characters that -k rejects, such as commas, become "_"."""
        unadapted_result = ClaimCase(self.function, self.params).initial_result
        values = "-".join(re.sub(r"[^\w.+-]", "_", str(value)) for value in unadapted_result.params.values())
        return f"{unadapted_result.id}[{values}]" if values else unadapted_result.id


def collect_cases(package: str, profile: Profile | None = None) -> Iterator[ClaimCase]:
    """Yield every claim that is defined in the modules of `package`, at each value of its parameters."""
    for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
        for name, function in vars(import_module(module.name)).items():
            if name.startswith("test_") and is_claim(function) and function.__module__ == module.name:
                yield from ClaimCase.expand_parameters(function, profile)


def suggest_ids(expression: str, cases: Iterable[ClaimCase]) -> str:
    """Return a sentence with the three ids among `cases` that are most similar to a word of `expression`."""
    words = set(re.findall(r"[\w.-]+", expression.lower())) - {"and", "or", "not"}

    def compute_similarity(claim_id: str) -> float:
        """Return the highest match ratio between any of `words` and `claim_id` or either of its parts."""
        names = (claim_id, *claim_id.split(".", 1))
        return max((SequenceMatcher(None, word, name).ratio() for word in words for name in names), default=0)

    claim_ids = dict.fromkeys(case.initial_result.id for case in cases)
    nearest_ids = sorted(claim_ids, key=compute_similarity, reverse=True)[:3]
    return f"The nearest ids are {', '.join(nearest_ids)}."
