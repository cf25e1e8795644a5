"""Selects the claims that a session runs, the subjects that they run on, and the claims that --require names."""

from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pytest
from _pytest.mark import KeywordMatcher  # pytest has no public interface to the expressions of -k.
from _pytest.mark.expression import Expression

from graphicl.errors import SetupError, get_first_line
from graphicl.evaluation.cases import ClaimCase, is_claim, suggest_ids
from graphicl.profile.loader import load_profile, read_settings

_ID_CHARACTERS = set(".-[")  # An expression without these is not matched to ids: "patching" would select steering too.


def get_case(item: pytest.Item) -> ClaimCase | None:
    """Return the claim and parameters that `item` tests, or None if it is not a claim."""
    if not (isinstance(item, pytest.Function) and is_claim(item.function)):
        return None
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return ClaimCase(item.function, {name: value for name, value in params.items() if name != "subject"})


def _match_expression(expression: str, claims: dict[pytest.Item, ClaimCase]) -> set[pytest.Item]:
    """Return the `claims` that -k `expression` would select."""
    try:
        compiled_expression = Expression.compile(expression)
    except Exception as error:  # Its class depends on pytest's version.
        raise SetupError(f"--require='{expression}' is not a valid -k expression: {get_first_line(error)}.") from error
    matches = set()
    for item, case in claims.items():
        keywords = KeywordMatcher.from_item(item)._names - {case.keyword}
        if _ID_CHARACTERS & set(expression):
            keywords = keywords | {case.keyword}
        if compiled_expression.evaluate(KeywordMatcher(keywords)):
            matches.add(item)
    return matches


class ClaimSelection:
    """The collection hooks: they parametrize claims by profile and model, and apply --require.

    Attributes:
        models: The distinct values of --model. None is the default model.
        required_items: The tests that --require names.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.models: list[str | None] = list(dict.fromkeys(config.option.model or [None]))
        self.required_items: set[pytest.Item] = set()
        self._collected_claims: dict[pytest.Item, ClaimCase] = {}  # Includes those that -k and -m deselect.
        self._requirement_error: SetupError | None = None

    def get_model(self, item: pytest.Item) -> str | None:
        """Return the name of the subject that `item` is about. None is the default model."""
        if (case := get_case(item)) and case.source:
            return case.source
        model: str | None = item.callspec.params.get("subject") if hasattr(item, "callspec") else None
        return model or self.models[0]

    @cached_property
    def _profile_content(self) -> dict[str, Any]:
        """The profile's raw settings, or none if it cannot be read.

        They are not validated, since a user's sections are declared during collection. `group_by_model` reports errors.
        """
        with suppress(SetupError):
            return read_settings(self.config.option.profile) if self.config.option.profile else {}
        return {}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Parametrize a test by its `for_each` markers and, if there are several models, by `subject`."""
        for mark in metafunc.definition.iter_markers("for_each"):
            metafunc.parametrize(mark.kwargs["parameter"], mark.kwargs["values"](self._profile_content))
        if ClaimCase(metafunc.function, {}).source:
            return
        if len(self.models) > 1 and (is_claim(metafunc.function) or "subject" in metafunc.fixturenames):
            if "subject" not in metafunc.fixturenames:
                metafunc.fixturenames.append("subject")
            # The ids are numbers, so that -k does not match a model's name.
            ids = [f"#{number}" for number in range(1, len(self.models) + 1)]
            metafunc.parametrize("subject", self.models, indirect=True, scope="session", ids=ids)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Record a claim's test, and let -k match its claim id."""
        if case := get_case(item):
            self._collected_claims[item] = case
            if _ID_CHARACTERS & set(self.config.option.keyword):
                item.extra_keyword_matches.add(case.keyword)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """Select the claims that --require names, even where -k or -m deselects them."""
        collected_order = {item: index for index, item in enumerate(items)}
        yield
        try:
            self.required_items = self._find_required_items(items)
        except SetupError as error:
            self._requirement_error = error
        if added_items := self.required_items - set(items):
            model_order = {model: index for index, model in enumerate(self.models)}
            items += added_items
            items.sort(key=lambda item: (model_order.get(self.get_model(item), -1), collected_order.get(item, -1)))
            if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
                deselected_items = reporter.stats.get("deselected", [])
                deselected_items[:] = [item for item in deselected_items if item not in added_items]

    def _find_required_items(self, selected_items: list[pytest.Item]) -> set[pytest.Item]:
        """Return the claims about the selected subjects that some --require matches."""
        models = {self.get_model(item) for item in selected_items if item in self._collected_claims}
        candidates = {item: case for item, case in self._collected_claims.items() if self.get_model(item) in models}
        required_items: set[pytest.Item] = set()
        for expression in self.config.option.require or ():
            if not (matches := _match_expression(expression, candidates)):
                advice = suggest_ids(expression, candidates.values()) if candidates else "Select some claims."
                raise SetupError(f"--require='{expression}' matches no claim. {advice}")
            required_items |= matches
        return required_items

    def group_by_model(self, items: list[pytest.Item]) -> dict[str | None, list[ClaimCase]]:
        """Return each subject's claims among the selected `items`.

        Raises:
            SetupError: If the profile is invalid, nothing is selected, or the options do not suit the selection.
        """
        option = self.config.option
        if option.profile:
            load_profile(option.profile)
        if self._collected_claims and not items:
            selectors = [f"{flag} '{text}'" for flag, text in (("-k", option.keyword), ("-m", option.markexpr)) if text]
            advice = suggest_ids(option.keyword, self._collected_claims.values()) if option.keyword else ""
            raise SetupError(f"No claim matches {' and '.join(selectors) or 'the selection'}. {advice}".strip())
        if self._requirement_error:
            raise self._requirement_error
        cases_by_model: dict[str | None, list[ClaimCase]] = {}
        for item in items:
            if case := self._collected_claims.get(item) or get_case(item):
                cases_by_model.setdefault(self.get_model(item), []).append(case)
        for cases in cases_by_model.values():
            label, test_count = Counter(case.initial_result.label for case in cases).most_common(1)[0]
            if test_count > 1:
                raise SetupError(f"Two tests claim {label}. Give each claim its own id, and select it once.")
        if option.model and cases_by_model and not cases_by_model.keys() & set(self.models):
            raise SetupError(f"--model={self.models[0]} has no selected claim. Omit it, or change -k and -m.")
        if option.save_baseline and option.baseline and (option.baseline == "none" or len(cases_by_model) > 1):
            raise SetupError("--save-baseline needs one file for each subject. Omit --baseline.")
        return cases_by_model
