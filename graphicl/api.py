"""Implements `graphicl.check`, which evaluates claims from Python without a pytest session."""

import html
import pkgutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pandas as pd

from graphicl.errors import SetupError
from graphicl.evaluation.cases import ClaimCase, collect_cases, suggest_ids
from graphicl.execution.study import Study
from graphicl.registry import get_registry
from graphicl.report.csv_export import tabulate_claims
from graphicl.report.output_directory import SavedTables, render_run_files, save_run
from graphicl.report.schema import Report
from graphicl.report.terminal import format_summary
from graphicl.session import ClaimSession
from graphicl.session.command import build_rerun_command

ClaimSelector = str | Callable[..., None]
_IFRAME_ATTRIBUTES = 'sandbox="allow-scripts allow-downloads" title="graphicl report" width="100%" height="640"'


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The verdicts on one subject. It prints as the terminal summary, and a notebook displays it as the HTML report.

    Attributes:
        report: The results and their provenance.
        saved: The tables and the user's figures that are saved with the report.
    """

    report: Report
    saved: SavedTables

    @property
    def table(self) -> pd.DataFrame:
        """A table with one row for each result, indexed by the result's label."""
        return tabulate_claims(self.report).set_index("claim")

    def save(self, reports: str | Path = "reports/runs") -> Path:
        """Write the run to a subdirectory of `reports`, as `graphicl check` does, and return that subdirectory."""
        return save_run(Path(reports).expanduser(), self.report, self.saved)[0]

    def __repr__(self) -> str:
        return format_summary(self.report)

    def _repr_html_(self) -> str:
        """Return the HTML report in an iframe, which isolates its styles from the notebook's."""
        page = render_run_files(self.report, self.saved)[0]["report.html"].decode()
        page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)  # Keeps fragment links in the iframe.
        return f'<iframe {_IFRAME_ATTRIBUTES} srcdoc="{html.escape(page)}"></iframe>'


def check_claims(
    study: Study, claims: ClaimSelector | Sequence[ClaimSelector] | None, decide: str | int | None
) -> CheckResult:
    """Evaluate `claims` on `study`. This implements `graphicl.check`, which documents the arguments."""
    start_time = time.perf_counter()
    if not isinstance(study, Study):
        raise SetupError(f"`study` is a {type(study).__name__}. Give what graphicl.load returns.")
    cases = _select_cases(study, claims)
    with ClaimSession(study, cases, decide=decide) as session:
        session.evaluate_claims()
        command = _build_command(study, claims, cases, decide)
        return CheckResult(*session.build_report(Path.cwd(), start_time, command))


def _build_command(study: Study, claims: object, cases: Sequence[ClaimCase], decide: object) -> list[str]:
    """Return the command that repeats the run, or [] if it needs a model in memory or a user-defined claim."""
    if study.model.is_in_memory or not all(case.function.__module__.startswith("graphicl.claims.") for case in cases):
        return []
    if claims == "headline":
        return build_rerun_command(study.runner, ["-m", "headline"], decide)
    selection = []
    if marker := get_registry().find_marker(study.model.name):
        selection += ["-m", marker]
    if claims is not None:
        selection += ["-k", _build_keyword_expression(study, cases)]
    return build_rerun_command(study.runner, selection, decide)


def _build_keyword_expression(study: Study, cases: Sequence[ClaimCase]) -> str:
    """Return a -k expression for `cases`. A claim is named by its id alone if all of its cases are included."""
    keywords = []
    for case in cases:
        has_all_cases = all(sibling in cases for sibling in ClaimCase.expand_parameters(case.function, study.profile))
        keywords.append(case.initial_result.id if has_all_cases else case.keyword)
    return " or ".join(dict.fromkeys(keywords))


def _collect_built_in_cases(study: Study) -> list[ClaimCase]:
    """Return the built-in cases about the study's source if it has any, or else those about a language model."""
    packages = pkgutil.iter_modules(import_module("graphicl.claims").__path__, "graphicl.claims.")
    cases = [case for package in packages if package.ispkg for case in collect_cases(package.name, study.profile)]
    source = study.model.name if any(case.source == study.model.name for case in cases) else None
    return [case for case in cases if case.source == source]


def _select_cases(study: Study, claims: ClaimSelector | Sequence[ClaimSelector] | None) -> list[ClaimCase]:
    """Return the cases that `claims` selects, without duplicates, or raise SetupError if a selector is invalid."""
    built_in_cases = _collect_built_in_cases(study)
    selectors = list(claims) if isinstance(claims, Iterable) and not isinstance(claims, str) else [claims or ""]
    if not selectors or not all(isinstance(selector, str) or callable(selector) for selector in selectors):
        raise SetupError(f"`claims` is {claims!r}. Give an id prefix, 'headline', a claim, or a list of those.")
    selected_cases = []
    for selector in selectors:
        if callable(selector):
            selected_cases += ClaimCase.expand_parameters(selector, study.profile)
            continue
        matching_cases = [
            case
            for case in built_in_cases
            if case.initial_result.label.startswith(selector) or (selector == "headline" and case.is_headline)
        ]
        if not matching_cases:
            raise SetupError(f"No claim's id starts with '{selector}'. {suggest_ids(selector, built_in_cases)}")
        selected_cases += matching_cases
    return list({case.key: case for case in selected_cases}.values())
