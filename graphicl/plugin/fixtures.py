"""The fixtures that claims use: the subject, `expect`, and one for each declared experiment."""

import inspect
from types import ModuleType
from typing import Any

import pytest

from graphicl.errors import SetupError
from graphicl.evaluation.decorators import Expect
from graphicl.execution.study import Study
from graphicl.plugin.hooks import CLAIMS_PLUGIN, RECORDER
from graphicl.registry import Experiment, get_registry


@pytest.fixture(scope="session")
def subject(request: pytest.FixtureRequest) -> Study:
    """Return the model under test, with its profile and store."""
    return request.config.stash[CLAIMS_PLUGIN].activate_run(getattr(request, "param", None)).study


@pytest.fixture
def expect(request: pytest.FixtureRequest) -> Expect:
    """Return the function with which a claim compares its estimate with a region."""
    if RECORDER not in request.node.stash:
        pytest.fail("Only a claim can use expect. Put @claim(...) above this test.", pytrace=False)
    recorder: Expect = request.node.stash[RECORDER]
    return recorder


def _create_experiment_fixture(experiment: Experiment) -> object:
    """Return a pytest fixture that gives the result of `experiment`.

    The study runs an experiment once per session. The fixture has function scope only if it takes parameters.
    """
    source = next((dependency.source for dependency in experiment.resolve_dependencies() if dependency.source), None)

    def run_experiment(request: pytest.FixtureRequest, subject: Study | None = None, **parameters: Any) -> Any:
        """Return the experiment's result on `subject`, or on the study of its `source` if `subject` is None."""
        study = subject or request.config.stash[CLAIMS_PLUGIN].activate_run(source).study
        return study.run(experiment.name, **parameters)

    # pytest reads a fixture's dependencies from its signature. An experiment with a fixed source needs no `subject`.
    fixture_names = ["request"] if source else ["request", "subject"]
    run_experiment.__dict__["__signature__"] = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in (*fixture_names, *experiment.parameters)]
    )
    run_experiment.__doc__ = experiment.function.__doc__
    return pytest.fixture(
        run_experiment, name=experiment.name, scope="function" if experiment.parameters else "session"
    )


class ExperimentFixtures:
    """Registers a fixture for each experiment, including those that a user's files declare during collection."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._registered_experiments: set[Experiment] = set()
        self._has_invalid_declaration = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self) -> None:
        """Register the fixtures of all experiments that were declared since the last call."""
        experiments = get_registry().experiments.values()
        new_experiments = [experiment for experiment in experiments if experiment not in self._registered_experiments]
        if not new_experiments:
            return
        plugin_module = ModuleType(f"{__name__}.from_{len(self._registered_experiments)}")
        self._registered_experiments.update(new_experiments)
        for experiment in new_experiments:
            setattr(plugin_module, f"{experiment.name}_fixture", _create_experiment_fixture(experiment))
        self._config.pluginmanager.register(plugin_module)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.CollectReport) -> None:
        """Report an invalid declaration, which raises SetupError during collection, without a traceback."""
        if call.when == "collect" and call.excinfo and isinstance(call.excinfo.value, SetupError):
            report.longrepr = str(call.excinfo.value)
            self._has_invalid_declaration = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Set the exit status to a usage error if a declaration was invalid."""
        if self._has_invalid_declaration:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
