"""The runtest hooks, which convert each claim's test to a result, and each result to a pytest outcome."""

import gc
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import pytest
from rich.console import Console

from graphicl.errors import MeasurementError, NotApplicable, SetupError
from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ExpectRecorder, create_error_result
from graphicl.plugin.options import read_settings_options
from graphicl.plugin.runs import RunOutcome, SubjectRun
from graphicl.plugin.selection import ClaimSelection, get_case
from graphicl.results import Result
from graphicl.verdict import Verdict

CLAIMS_PLUGIN = pytest.StashKey["ClaimsPlugin"]()
RECORDER = pytest.StashKey[ExpectRecorder]()
_VERDICT_PROPERTY = "verdict"  # The key in a test's `user_properties`.


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in the context, and exclude all objects that exist at its end from later collections.

    Importing torch and transformers creates many long-lived objects, and scanning those slows a run from the store.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class ClaimsPlugin:
    """The hooks that activate each subject in turn, check preconditions, and record each claim's result.

    A subject is identified by its model's name, where None is the default model.

    Attributes:
        selection: The selected models and required claims.
        outcomes: The outcome of each finished run.
        fatal_error: The message of the error that ended the session, if any.
        errors_by_model: The error message of each subject that could not be run.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.selection = ClaimSelection(config)
        self.outcomes: list[RunOutcome] = []
        self.fatal_error: str | None = None
        self.errors_by_model: dict[str | None, str] = {}
        self._reported_failed_models: set[str | None] = set()
        self._cases_by_model: dict[str | None, list[ClaimCase]] = {}
        self._pending_runs: dict[str | None, SubjectRun] = {}
        self._active_model: str | None = None  # Meaningful only while there is an active run.
        self._active_run: SubjectRun | None = None
        self._start_time = time.perf_counter()
        # Duplicate stderr now, because pytest captures file descriptor 2 while a test runs.
        terminal = os.fdopen(os.dup(2), "w", encoding="utf-8")
        config.add_cleanup(terminal.close)
        # pytest-xdist workers share the terminal, so they log lines instead of drawing progress bars.
        is_worker = hasattr(config, "workerinput")
        self._console = Console(file=terminal, force_terminal=False if is_worker else None)

    def activate_run(self, model: str | None) -> SubjectRun:
        """Return the run of `model`, and make it the active one. None means the first selected model.

        The previous run is finished first, so that only one model is in memory.

        Raises:
            SetupError: If `model` cannot be run.
        """
        model = model or self.selection.models[0]
        if model in self.errors_by_model:
            raise SetupError(self.errors_by_model[model])
        if self._active_run is not None:
            if self._active_model == model:
                return self._active_run
            with self._catch_setup_error(self._active_model):
                self.finish_run()
        run = self._pending_runs.pop(model, None) or self._create_run(model)
        self._active_model = model
        self._active_run = run
        self._write_lines(run.format_header())
        run.session.prepare_claims()
        return run

    def finish_run(self) -> None:
        """Finish the active run, if there is one, and append its outcome to `outcomes`."""
        if (run := self._active_run) is not None:
            self._active_run = None
            self.outcomes.append(run.build_outcome(self._start_time))
            self._start_time = time.perf_counter()

    def _write_lines(self, lines: list[str]) -> None:
        """Write `lines` to pytest's terminal, starting on a new line."""
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.ensure_newline()
            is_mid_line = self.config.get_terminal_writer().width_of_current_line > 0
            prefix = "\n" if is_mid_line else ""
            reporter.write_line(prefix + "\n".join(lines))

    def _activate_item_run(self, item: pytest.Item) -> SubjectRun:
        """Activate and return the run of the subject that `item` tests."""
        return self.activate_run(self.selection.get_model(item))

    def _resolve_case(self, item: pytest.Item) -> ClaimCase | None:
        """Activate the subject of `item` and return its claim under that subject's profile, or None for other tests."""
        if (case := get_case(item)) is None:
            return None
        return case.with_profile(self._activate_item_run(item).study.profile)

    def _create_run(self, model: str | None) -> SubjectRun:
        """Return a new run of `model`, without loading its weights."""
        study = read_settings_options(self.config).open_study(model, self._console)
        return SubjectRun(study, self._cases_by_model.get(model, []), self.config)

    @contextmanager
    def _catch_setup_error(self, model: str | None) -> Iterator[None]:
        """End the run of `model` at a SetupError, and the session too if no other subject can run."""
        try:
            yield
        except SetupError as error:
            self.errors_by_model[model] = str(error)
            if self._active_run is not None and self._active_model == model:
                self._active_run.study.runner.unload()
                self._active_run = None
            if self._cases_by_model.keys() <= self.errors_by_model.keys():
                self.fatal_error = "\n".join(dict.fromkeys(self.errors_by_model.values()))
                pytest.exit(self.fatal_error)

    def _end_item_if_model_failed(self, item: pytest.Item) -> None:
        """If the subject of `item` has failed, report its first claim as an error and skip its other claims."""
        __tracebackhide__ = True
        if (model := self.selection.get_model(item)) not in self.errors_by_model:
            return
        if model in self._reported_failed_models:
            raise pytest.skip.Exception(f"{model} could not be run", _use_item_location=True)
        self._reported_failed_models.add(model)
        item.user_properties.append((_VERDICT_PROPERTY, Verdict.ERROR.value))
        pytest.fail(f"{model} could not be run. The error is at the end of the output.", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Open every subject before anything is measured, so that a setup error is reported immediately."""
        try:
            if not session.testsfailed:
                self._open_subjects(self.selection.group_by_model(session.items))
            return (yield)
        except SetupError as error:
            self.fatal_error = str(error)
        except pytest.exit.Exception:
            if self.fatal_error is None:
                raise
        raise pytest.UsageError(self.fatal_error)

    def _open_subjects(self, cases_by_model: dict[str | None, list[ClaimCase]]) -> None:
        """Create a pending run for each model, and print the errors of those that cannot be opened."""
        if self.config.option.collectonly or not cases_by_model:
            return
        self._cases_by_model = cases_by_model
        with _pause_garbage_collection():
            for model in cases_by_model:
                with self._catch_setup_error(model):
                    self._pending_runs[model] = self._create_run(model)
        if self.errors_by_model:
            self._write_lines([f"{model} cannot be run: {message}" for model, message in self.errors_by_model.items()])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        """Activate a claim's subject before its test starts."""
        if get_case(item):
            with self._catch_setup_error(self.selection.get_model(item)):
                self._activate_item_run(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """Create a claim's `expect` recorder, and convert an exception in its fixtures to its result."""
        if get_case(item):
            self._end_item_if_model_failed(item)
        if (case := self._resolve_case(item)) is None:
            return (yield)
        item.stash[RECORDER] = ExpectRecorder(case, self._activate_item_run(item).evaluator.level)
        with self._capture_result(item, case, is_final_phase=False):
            yield

    @pytest.hookimpl(specname="pytest_runtest_setup")
    def pytest_runtest_setup_preconditions(self, item: pytest.Item) -> None:
        """Check a claim's preconditions before its fixtures are set up, so an inapplicable claim measures nothing."""
        if (case := self._resolve_case(item)) is None:
            return
        if blocked_result := self._activate_item_run(item).evaluator.check_preconditions(case):
            item.stash[RECORDER].result = blocked_result
            self._finish_item(item, case)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None]:
        """Run a claim's test function, and convert its result to the test's outcome."""
        if (case := self._resolve_case(item)) is None:
            return (yield)
        with self._capture_result(item, case, is_final_phase=True):
            # Pass copies, because an earlier test may have modified the value of a session-scoped fixture.
            item.funcargs.update(self._activate_item_run(item).evaluator.copy_session_results(case))
            yield

    @contextmanager
    def _capture_result(self, item: pytest.Item, case: ClaimCase, is_final_phase: bool) -> Iterator[None]:
        """Wrap one phase of a claim's test. Finish the test if the phase raises an exception or `is_final_phase`."""
        with self._catch_setup_error(self.selection.get_model(item)):
            is_finished = is_final_phase
            try:
                yield
            except (SetupError, pytest.exit.Exception):
                raise
            except Exception as error:
                recorder = item.stash[RECORDER]
                recorder.result = create_error_result(case, error)
                recorder.arguments = None
                is_finished = True
                if not isinstance(error, NotApplicable | MeasurementError):
                    self._record_result(item, case)
                    raise  # An unexpected exception is a bug, so pytest shows its traceback.
            if is_finished:
                self._finish_item(item, case)
        self._end_item_if_model_failed(item)

    def _record_result(self, item: pytest.Item, case: ClaimCase) -> Result:
        """Add the result of `item` to its run and to its `user_properties`, and return it."""
        run = self._activate_item_run(item)
        result = run.session.record_result(case, item.stash[RECORDER])
        run.collection_indices[result.label] = item.session.items.index(item)
        item.user_properties.append((_VERDICT_PROPERTY, result.verdict.value))
        return result

    def _finish_item(self, item: pytest.Item, case: ClaimCase) -> None:
        """Record the result of `item`, and raise its pytest outcome unless it passes."""
        run = self._activate_item_run(item)
        result = self._record_result(item, case)
        run.raise_test_outcome(case, result, is_required=item in self.selection.required_items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Classify a failed claim as ERROR or FAILED by its verdict, where pytest would use the phase."""
        verdict = dict(getattr(report, "user_properties", ())).get(_VERDICT_PROPERTY)
        if not (verdict and report.failed) or report.when == "teardown":
            return None
        return ("error", "E", "ERROR") if verdict == Verdict.ERROR else ("failed", "F", "FAILED")
