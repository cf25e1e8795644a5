"""The hooks that end a session: they write reports and baselines, print the summary, and set the exit status."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from graphicl.comparison.baselines import save_baseline, suggest_capable_model
from graphicl.errors import SetupError
from graphicl.plugin.hooks import ClaimsPlugin
from graphicl.plugin.options import is_verbose
from graphicl.plugin.runs import RunOutcome
from graphicl.report.output_directory import save_run
from graphicl.report.terminal import TERMINAL_WIDTH, format_summary
from graphicl.verdict import Verdict


class SessionReporter:
    """Writes each subject's report and baseline when the session ends, and prints its summary table."""

    def __init__(self, config: pytest.Config, claims_plugin: ClaimsPlugin) -> None:
        self.config = config
        self._claims_plugin = claims_plugin
        self._errors: list[str] = []  # Printed at the end. pytest itself prints a fatal error of this process.
        self._summaries: list[tuple[RunOutcome, list[str]]] = []  # Each outcome, with the lines below its table.

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Receive a pytest-xdist worker's outcomes and errors on the controller."""
        worker_output = getattr(node, "workeroutput", {})
        self._claims_plugin.outcomes += map(RunOutcome.model_validate_json, worker_output.get("outcomes", ()))
        self._errors += worker_output.get("errors", ())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Finish the active run, write all subjects' files and set the exit status. A worker sends its outcomes."""
        plugin = self._claims_plugin
        # After Ctrl-C or a fatal error, write no report for the active subject, so its last complete one is kept.
        is_aborted = plugin.fatal_error is not None or exitstatus == pytest.ExitCode.INTERRUPTED
        if not is_aborted:
            with self._collect_errors():  # This runs the controls, which also use the store.
                plugin.finish_run()
        if plugin.fatal_error is None:
            self._errors += (f"{model}: {message}" for model, message in plugin.errors_by_model.items())
        if (worker_output := getattr(self.config, "workeroutput", None)) is not None:
            serialized_outcomes = [outcome.model_dump_json() for outcome in plugin.outcomes]
            worker_output.update(outcomes=serialized_outcomes, errors=self._errors)
            return
        for outcome in _merge_by_subject(plugin.outcomes):
            if not outcome.report.claims:
                continue
            lines = [*_format_notes(outcome), *self._write_files(outcome)]
            self._summaries.append((outcome, lines))
            if not _has_decided_result(outcome) and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _write_files(self, outcome: RunOutcome) -> list[str]:
        """Write the subject's baseline, if requested, and its report. Return the lines to print about them."""
        lines = []
        if baseline_path := outcome.baseline_save_path:
            with self._collect_errors():
                if reason := _explain_invalid_baseline(outcome):
                    lines.append(f"The baseline was not saved, because {reason}.")
                else:
                    save_baseline(outcome.report, baseline_path)
                    lines.append(f"baseline saved: {self._shorten_path(baseline_path)}")
        report_directory = self.config.option.report_dir or self.config.rootpath / "reports" / "runs"
        with self._collect_errors():
            output_directory, notes = save_run(report_directory.expanduser(), outcome.report, outcome.saved_tables)
            lines += [*notes, f"report: {self._shorten_path(output_directory / 'report.html')}"]
        return lines

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        """Catch a SetupError, and keep its message to print at the end."""
        try:
            yield
        except SetupError as error:
            self._errors.append(str(error))

    def _shorten_path(self, path: Path) -> Path:
        """Return `path` relative to the directory that pytest was invoked in, if it is inside that directory."""
        working_directory = self.config.invocation_params.dir
        return path.relative_to(working_directory) if path.is_relative_to(working_directory) else path

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print each subject's summary table and notes, and then all errors."""
        for outcome, lines in self._summaries:
            terminalreporter.write_sep("=", f"claims on {outcome.report.subject.title}")
            failed_labels = outcome.changed_labels + outcome.unmet_labels
            table = format_summary(outcome.report, terminalreporter.hasmarkup, is_verbose(self.config), failed_labels)
            for line in (table, *lines):
                terminalreporter.write_line(line)
        for message in dict.fromkeys(self._errors):
            terminalreporter.write_line(f"ERROR: {message}", red=True)


def _merge_by_subject(outcomes: list[RunOutcome]) -> list[RunOutcome]:
    """Return one merged outcome for each subject, in order of first appearance."""
    merged_outcomes: dict[str, RunOutcome] = {}
    for outcome in outcomes:
        name = outcome.report.subject.name
        merged_outcomes[name] = merged_outcomes[name].merge(outcome) if name in merged_outcomes else outcome
    return list(merged_outcomes.values())


def _has_decided_result(outcome: RunOutcome) -> bool:
    """Return whether any claim is supported or contradicted."""
    return any(verdict.is_decided for verdict in outcome.report.verdict_counts)


def _explain_invalid_baseline(outcome: RunOutcome) -> str | None:
    """Return the reason why the run cannot serve as a baseline, or None if it can."""
    if not _has_decided_result(outcome):
        return "nothing was decided"
    if Verdict.ERROR in outcome.report.verdict_counts:
        return "a measurement broke"
    return "a required result is not supported" if outcome.unmet_labels else None


def _format_notes(outcome: RunOutcome) -> list[str]:
    """Return the lines about the baseline comparison, a more capable model, and any reasons why the run fails."""
    lines = []
    if not outcome.baseline_save_path:
        lines += [outcome.baseline_header, *_format_not_compared(outcome.not_compared_reasons)]
    lines += _wrap_text(suggest_capable_model(outcome.report) or "")
    if not _has_decided_result(outcome):
        lines.append("Nothing was decided, so the run fails. Select more claims, or a larger profile.")
    if outcome.unmet_labels:
        lines += _wrap_text(f"Required, and not supported: {', '.join(outcome.unmet_labels)}")
    return lines


def _format_not_compared(reasons_by_label: dict[str, str]) -> Iterator[str]:
    """Yield one paragraph for each distinct reason, with the ids of the claims that it applies to."""
    for reason in dict.fromkeys(reasons_by_label.values()):
        labels = [label for label, label_reason in reasons_by_label.items() if label_reason == reason]
        claim_ids = ", ".join(dict.fromkeys(label.partition("[")[0] for label in labels))
        yield "\n".join(_wrap_text(f"Not compared, because {reason}: {claim_ids}"))


def _wrap_text(text: str) -> list[str]:
    """Return `text` wrapped to the terminal's width, without breaking claim ids at their hyphens."""
    return textwrap.wrap(text, TERMINAL_WIDTH, break_on_hyphens=False)
