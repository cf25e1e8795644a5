"""The part of a pytest session that runs one subject: its study, its baseline and its results."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pytest
from pydantic import BaseModel

from graphicl.evaluation.cases import ClaimCase
from graphicl.execution.study import Study
from graphicl.plugin.baselines import choose_baseline
from graphicl.plugin.options import build_selection_arguments
from graphicl.report import formatting
from graphicl.report.output_directory import SavedTables
from graphicl.report.schema import CostRecord, Report
from graphicl.results import Result
from graphicl.session import ClaimSession
from graphicl.session.command import build_rerun_command
from graphicl.session.provenance import create_report
from graphicl.verdict import Verdict


class RunOutcome(BaseModel):
    """A finished run, in a form that a pytest-xdist worker can serialize for the controller.

    Attributes:
        report: The run's report.
        saved_tables: The tables that the report's figures are drawn from.
        collection_indices: The index of each result's test among the collected tests, by label.
        baseline_header: The header line that names the baseline.
        baseline_save_path: The file to save the run to as a baseline, under --save-baseline.
        not_compared_reasons: The reason why a result was not compared with the baseline, by label.
        changed_labels: The results that differ from the baseline.
        unmet_labels: The results that --require names, and that are not supported.
    """

    report: Report
    saved_tables: SavedTables
    collection_indices: dict[str, int]
    baseline_header: str
    baseline_save_path: Path | None
    not_compared_reasons: dict[str, str]
    changed_labels: list[str]
    unmet_labels: list[str]

    def merge(self, other: "RunOutcome") -> "RunOutcome":
        """Return the union of this outcome and `other`, which has other claims about the same subject."""
        collection_indices = self.collection_indices | other.collection_indices
        return self.model_copy(
            update={
                "report": _merge_reports(self.report, other.report, collection_indices),
                "saved_tables": _merge_saved_tables(self.saved_tables, other.saved_tables),
                "collection_indices": collection_indices,
                "not_compared_reasons": self.not_compared_reasons | other.not_compared_reasons,
                "changed_labels": self.changed_labels + other.changed_labels,
                "unmet_labels": self.unmet_labels + other.unmet_labels,
            }
        )


def _merge_reports(first: Report, second: Report, collection_indices: dict[str, int]) -> Report:
    """Return a report with the results of both in collection order. Costs are summed, except for the wall time."""
    claims = sorted(first.claims + second.claims, key=lambda result: collection_indices[result.label])
    cost = CostRecord(**{name: value + getattr(second.cost, name) for name, value in first.cost})
    cost.total_seconds = max(first.cost.total_seconds, second.cost.total_seconds)
    changes = list(dict.fromkeys(first.changes + second.changes))
    substituted_words = first.substituted_words | second.substituted_words
    return first.model_copy(
        update={"claims": claims, "cost": cost, "changes": changes, "substituted_words": substituted_words}
    )


def _merge_saved_tables(first: SavedTables, second: SavedTables) -> SavedTables:
    """Return the union of both. Where a name is in both, `second` takes precedence."""
    pictures_by_name = {picture.name: picture for picture in (*first.pictures, *second.pictures)}
    return SavedTables(
        tables=first.tables | second.tables,
        pictures=list(pictures_by_name.values()),
        influence=first.influence | second.influence,
    )


class SubjectRun:
    """Converts one subject's results to pytest outcomes, and builds its report at the end.

    Attributes:
        session: The session that evaluates the subject's claims.
        study: The subject.
        evaluator: The session's evaluator.
        collection_indices: The index of each result's test among the collected tests, by label.
        baseline: The baseline that the run is compared with or saved as.
    """

    def __init__(self, study: Study, cases: Sequence[ClaimCase], config: pytest.Config) -> None:
        self.session = ClaimSession(study, cases, config.pluginmanager.get_plugins(), config.option.decide)
        self.study = study
        self.evaluator = self.session.evaluator
        self.collection_indices: dict[str, int] = {}
        selection_arguments = build_selection_arguments(config, study.model.name)
        self._rerun_command = build_rerun_command(study.runner, selection_arguments, config.option.decide)
        self._root = config.rootpath
        self._changed_labels: list[str] = []
        self._unmet_labels: list[str] = []
        self._empty_report = create_report(study.runner, self._root, [], 0)
        self.baseline = choose_baseline(config, self._empty_report)

    def format_header(self) -> list[str]:
        """Return the lines that name the model, its run conditions, any engine fallback and the baseline."""
        report = self._empty_report
        engine = self.study.runner.engine_info
        subject = report.subject.model_copy(update={"engine": engine.name})
        lines = [f"model: {subject.name} ({formatting.format_conditions(subject, report.profile_name, report.seed)})"]
        if engine.fallback:
            lines.append(f"the engine is {engine.name}, because {engine.fallback}")
        return [*lines, self.baseline.header]

    def raise_test_outcome(self, case: ClaimCase, result: Result, is_required: bool) -> None:
        """Fail, xfail or skip the current test according to its verdict and the baseline. Return if it passes.

        Args:
            case: The claim that the test evaluates.
            result: Its result.
            is_required: Whether --require names it, in which case it fails unless it is supported.
        """
        __tracebackhide__ = True
        message = formatting.format_result(result)
        checker = self.baseline.checker
        if is_required and result.verdict is not Verdict.SUPPORTED:
            self._unmet_labels.append(result.label)
            pytest.fail(f"{message}\n--require names this result, so it must be supported.", pytrace=False)
        if result.verdict is Verdict.ERROR:
            pytest.fail(message, pytrace=False)
        if checker and (change := checker.describe_change(result, partial(self._evaluate_precondition, case))):
            self._changed_labels.append(result.label)
            pytest.fail(f"{message}\n{change}. If that is as it should be, run with --save-baseline.", pytrace=False)
        if result.verdict is Verdict.CONTRADICTED:
            if self.baseline.save_path or (checker and checker.excuses_contradiction(result)):
                pytest.xfail(message)
            if checker and checker.records_support(result):
                message += "\nThe baseline records it as supported."
            pytest.fail(message, pytrace=False)
        if result.verdict is not Verdict.SUPPORTED:
            raise pytest.skip.Exception(message, _use_item_location=True)

    def build_outcome(self, start_time: float) -> RunOutcome:
        """Unload the model, run the controls, close the session, and return the outcome.

        Args:
            start_time: When the run began, by `time.perf_counter`.
        """
        self.study.runner.unload()
        report, saved_tables = self.session.build_report(self._root, start_time, self._rerun_command)
        self.session.close()
        not_compared_reasons = {}
        if checker := self.baseline.checker:
            for result in report.claims:
                if reason := checker.explain_not_compared(result):
                    not_compared_reasons[result.label] = reason
        return RunOutcome(
            report=report,
            saved_tables=saved_tables,
            collection_indices=self.collection_indices,
            changed_labels=self._changed_labels,
            unmet_labels=self._unmet_labels,
            baseline_header=self.baseline.header,
            baseline_save_path=self.baseline.save_path,
            not_compared_reasons=not_compared_reasons,
        )

    def _evaluate_precondition(self, case: ClaimCase, label: str) -> Result | None:
        """Return the result of the precondition `label` of `case`, or None if it has no such precondition."""
        for precondition in case.resolve_preconditions():
            if precondition.initial_result.label == label:
                return self.evaluator.evaluate(precondition)
        return None
