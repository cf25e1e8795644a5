"""Collects the claims that `graphicl check` would run, for the other subcommands."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from graphicl.cli.pytest_runner import run_claims
from graphicl.errors import MeasurementError, SetupError
from graphicl.evaluation.cases import ClaimCase
from graphicl.plugin.selection import get_case


@dataclass(eq=False)
class Selection:
    """The claims that `graphicl check` would run. It is also the pytest plugin that collects them.

    Attributes:
        cases: The selected claims.
        collected_cases: All collected claims, including the deselected ones.
        plugins: pytest's plugins, in which a user's fixtures are looked up.
    """

    cases: list[ClaimCase] = field(default_factory=list)
    collected_cases: list[ClaimCase] = field(default_factory=list)
    plugins: list[object] = field(default_factory=list)

    @classmethod
    def collect(cls, paths: Sequence[Path] | None, keyword: str, marker: str, profile: str | None) -> "Selection":
        """Run pytest's collection and return the selection. This also declares the user's experiments.

        Args:
            paths: The user's claim files or directories, to collect in addition to the built-in claims.
            keyword: The expression for -k.
            marker: The expression for -m.
            profile: The value of --profile.

        Raises:
            SetupError: If an option is invalid or a file cannot be collected. The message is from pytest's output.
        """
        arguments = [*map(str, paths or ()), "--collect-only", "-k", keyword, "-m", marker]
        if profile:
            arguments.append(f"--profile={profile}")
        selection = cls()
        with redirect_stdout(io.StringIO()) as output_buffer, redirect_stderr(output_buffer):
            exit_status = run_claims(arguments, selection)
        output = output_buffer.getvalue()
        if exit_status == pytest.ExitCode.USAGE_ERROR and "= ERRORS =" not in output:
            last_error = output.rpartition("ERROR: ")[2].strip()
            raise SetupError(last_error.partition("\n\n")[0])
        if exit_status != pytest.ExitCode.OK:
            errors = output.rpartition("= ERRORS =")[2].lstrip("=").strip().removeprefix("ERROR: ")
            raise SetupError(f"The claims cannot be collected:\n{errors}")
        return selection

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Record each claim before any is deselected."""
        if case := get_case(item):
            self.collected_cases.append(case)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Record the selected claims and the registered plugins."""
        self.cases += filter(None, map(get_case, session.items))
        self.plugins += session.config.pluginmanager.get_plugins()

    def run_on_subjects(
        self, models: Sequence[str | None], action: Callable[[str | None, list[ClaimCase]], None]
    ) -> None:
        """Call `action` with each subject and its claims. Any errors are raised together, after the last subject."""
        errors: list[Exception] = []
        for model, cases in self.group_by_subject(models).items():
            try:
                action(model, cases)
            except (SetupError, MeasurementError) as error:
                errors.append(error.with_traceback(None))
        if errors:
            is_setup_error = any(isinstance(error, SetupError) for error in errors)
            error_class = SetupError if is_setup_error else MeasurementError
            raise error_class("\n".join(dict.fromkeys(map(str, errors))))

    def group_by_subject(self, models: Sequence[str | None]) -> dict[str | None, list[ClaimCase]]:
        """Return each subject's selected claims. A claim with a fixed source runs on that, and others on all `models`.

        Raises:
            SetupError: If --model is given, and no selected claim runs on it.
        """
        cases_by_model: dict[str | None, list[ClaimCase]] = {}
        for case in self.cases:
            case_models = [case.source] if case.source else dict.fromkeys(models)
            for model in case_models:
                cases_by_model.setdefault(model, []).append(case)
        if models[0] and models[0] not in cases_by_model:
            raise SetupError(f"--model={models[0]} has no selected claim. Omit it, or change -k and -m.")
        return cases_by_model
