"""ClaimSession: runs claims on one study, for pytest, the command and `graphicl.check` alike."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from graphicl.evaluation.advice import SampleSizeAdvisor
from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ClaimEvaluator, ExpectRecorder
from graphicl.evaluation.sequential_testing import SequentialTest, parse_token_budget
from graphicl.execution.study import Study
from graphicl.registry import get_figure_name, get_registry, get_required_parameters
from graphicl.report import formatting
from graphicl.report.figure_rendering import render_figures
from graphicl.report.output_directory import SavedTables
from graphicl.report.schema import Report
from graphicl.report.tables import serialize_table
from graphicl.results import Result
from graphicl.session.provenance import create_report
from graphicl.session.tables import build_tables


class ClaimSession:
    """Prepares and evaluates claims on one study, runs their controls, and builds the report.

    The session is one top-level call of the study, from its construction until `close`.

    Attributes:
        study: The subject.
        evaluator: Gives any claim's result, selected or not.
        results: The selected claims that have been evaluated so far, each with its result.
    """

    def __init__(
        self,
        study: Study,
        cases: Sequence[ClaimCase],
        plugins: Collection[object] = (),
        decide: str | int | None = None,
    ) -> None:
        """Open a session. Nothing is measured yet.

        Args:
            study: The subject.
            cases: The selected claims.
            plugins: pytest's plugins, in which a user's fixtures are looked up.
            decide: The value of --decide.
        """
        token_budget = None if decide is None else parse_token_budget(str(decide))
        self._scope = ExitStack()
        self._scope.enter_context(study.call_scope())
        self.study = study
        self.evaluator = ClaimEvaluator(study, plugins)
        self._cases = cases
        self.results: list[tuple[ClaimCase, Result]] = []
        self._sequential_test = None if token_budget is None else SequentialTest(self.evaluator, token_budget)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Exit the study's call scope."""
        self._scope.close()

    def prepare_claims(self) -> None:
        """Tell the study which experiments will be run, and take all looks of --decide, which share one budget."""
        self.evaluator.request_experiments(self._cases)
        if self._sequential_test:
            self._sequential_test.run_looks(self._cases)

    def evaluate_claims(self) -> None:
        """Prepare and evaluate all selected claims, without pytest."""
        self.prepare_claims()
        self.results = [(case, self.evaluator.evaluate(case)) for case in self._cases]

    def record_result(self, case: ClaimCase, recorder: ExpectRecorder) -> Result:
        """Record what pytest's test of `case` gave to `recorder`, and return the claim's final result."""
        result = self.evaluator.record_result(case, recorder)
        self.results.append((case, result))
        return result

    def run_controls(self) -> None:
        """Attach its control's result to each of `results`."""
        self.results = [(case, self.evaluator.attach_control_result(case, result)) for case, result in self.results]

    def build_report(self, root: Path, start_time: float, command: Sequence[str]) -> tuple[Report, SavedTables]:
        """Run the controls, and return the report with the tables that its figures are drawn from.

        Args:
            root: The project's root, to which a local model's directory is made relative.
            start_time: When the run began, by `time.perf_counter`.
            command: The command that repeats the run.
        """
        sequential_test = self._sequential_test
        tables, table_errors = build_tables(sequential_test.studies if sequential_test else [self.study])
        user_figures, figure_errors = render_figures(tables, built_in=False)
        self.run_controls()
        advisor = SampleSizeAdvisor(self.evaluator)
        results = [self._attach_sources(case, advisor.attach_advice(case, result)) for case, result in self.results]
        report = create_report(self.study.runner, root, results, time.perf_counter() - start_time, command)
        if sequential_test:
            report.looks = sequential_test.looks
            report.changes.append(formatting.format_looks(sequential_test.looks, sequential_test.budget))
        report.changes += [*table_errors, *(f"A figure of your own was not drawn: {error}" for error in figure_errors)]
        influence = {
            result.label: [float(f"{value:.6g}") for value in result.influence]
            for result in results
            if result.influence
        }
        columns = {name: serialize_table(table) for name, table in tables.items()}
        return report, SavedTables(tables=columns, pictures=user_figures, influence=influence)

    def _attach_sources(self, case: ClaimCase, result: Result) -> Result:
        """Return `result` with the figures and the profile's sections of the experiments that it depends on."""
        requested = (get_registry().experiments[name] for name, _ in self.evaluator.list_direct_experiments(case))
        experiments = [
            dependency for experiment in requested for dependency in reversed(experiment.resolve_dependencies())
        ]
        figures = dict.fromkeys(get_figure_name(draw) for experiment in experiments for draw in experiment.figures)
        sections = {name for experiment in experiments for name in (experiment.section, *experiment.reads) if name}
        if "subject" in get_required_parameters(case.function):  # The claim can then read any section.
            sections = set()
        return result.model_copy(update={"figures": list(figures), "sections": sorted(sections)})
