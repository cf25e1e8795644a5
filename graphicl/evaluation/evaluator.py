"""Evaluates claims on a study without pytest, so that preconditions and controls need not be selected tests."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from graphicl.errors import MeasurementError, NotApplicable, SetupError
from graphicl.estimators.estimate import CONFIDENCE_LEVEL, Estimate
from graphicl.evaluation.cases import ClaimCase, is_claim
from graphicl.evaluation.fixture_resolver import Fixture, find_fixture
from graphicl.execution.dry_run import ExperimentCall
from graphicl.execution.study import Study
from graphicl.registry import get_registry, get_required_parameters
from graphicl.results import Result
from graphicl.verdict import Between, Verdict


class ExpectRecorder:
    """The `expect` fixture, which computes the verdict on one estimate and records it.

    Attributes:
        result: The claim's result, which is the case's `initial_result` until `expect` is called.
        arguments: The estimate and the region that the claim passed, or None if it has not called `expect`.
    """

    def __init__(self, case: ClaimCase, level: float = CONFIDENCE_LEVEL, growth: int = 1) -> None:
        """Create a recorder for a verdict at the confidence `level`, on `growth` times the profile's sample sizes."""
        self.result = case.initial_result
        self.arguments: tuple[Estimate, Between] | None = None
        self._level = level
        self._growth = growth

    def __call__(self, estimate: Estimate, region: Between) -> None:
        """Record the verdict on whether `estimate` lies in `region`. A second call raises TypeError."""
        if self.arguments:
            raise TypeError("A claim calls expect once. Parametrize it, or write a second claim.")
        self.result = self.result.with_estimate(estimate, region, self._level, self._growth)
        self.arguments = (estimate, region)


def create_error_result(case: ClaimCase, error: BaseException) -> Result:
    """Return the result of a claim that raised `error`: not applicable for NotApplicable or a skip, or else error."""
    if isinstance(error, NotApplicable | pytest.skip.Exception):
        return case.initial_result.with_verdict(Verdict.NOT_APPLICABLE, str(error))
    reason = str(error) if isinstance(error, MeasurementError) else f"{type(error).__name__}: {error}"
    return case.initial_result.with_verdict(Verdict.ERROR, reason)


class ClaimEvaluator:
    """Evaluates claims on one study, with their preconditions and controls, and caches each result.

    Attributes:
        study: The subject.
        plugins: pytest's plugins, in which a user's fixtures are looked up.
        results: The final result of each evaluated case, by `ClaimCase.key`.
        recorders: The recorder of each called claim, by `ClaimCase.key`. Its result ignores the preconditions.
        level: The confidence level of the verdicts.
    """

    def __init__(self, study: Study, plugins: Collection[object] = ()) -> None:
        self.study = study
        self.plugins = plugins
        self.results: dict[object, Result] = {}
        self.recorders: dict[object, ExpectRecorder] = {}
        self.level = CONFIDENCE_LEVEL
        self._control_evaluators: dict[str, ClaimEvaluator] = {}
        self._fixture_cache: dict[object, tuple[Any, object]] = {}  # Each value, with the arguments that it came from.

    def evaluate(self, case: ClaimCase) -> Result:
        """Return the result of `case`, given its preconditions. Its control is not run."""
        if case.key not in self.results:
            case = case.with_profile(self.study.profile)
            result = self.check_preconditions(case)
            if result is None:
                result = self.apply_inconclusive_preconditions(case, self._evaluate_without_preconditions(case))
            self.results[case.key] = result
        return self.results[case.key]

    def attach_control_result(self, case: ClaimCase, result: Result) -> Result:
        """Return `result` with the result of the same claim on its control, if it has a control and an estimate."""
        if not case.control or result.estimate is None:
            return result
        if case.control not in self._control_evaluators:
            spec = get_registry().controls.get(case.control)
            evaluator_class = UnconditionalEvaluator if spec and spec.waives_preconditions else ClaimEvaluator
            control_study = self.study.create_control(case.control)
            self._control_evaluators[case.control] = evaluator_class(control_study, self.plugins)
        return result.with_control(case.control, self._control_evaluators[case.control].evaluate(case))

    def check_preconditions(self, case: ClaimCase) -> Result | None:
        """Return the claim's final result if a precondition fails or its control cannot be run, and otherwise None."""
        if case.control and (problem := self._find_control_problem(case)):
            remedy = "Declare it as an experiment with @graphicl.experiment, or give the claim control=None"
            return case.initial_result.with_verdict(Verdict.ERROR, f"{problem}, so the control cannot be run. {remedy}")
        for precondition in self._list_preconditions(case):
            result = self.evaluate(precondition)
            if result.estimate is None and result.verdict is not Verdict.SUPPORTED:
                return case.initial_result.with_verdict(result.verdict, result.reason or "", result.blocked_by)
            if result.point_holds is False and result.bounds:
                details = "".join(
                    f", {name} {value:.3g}"
                    for name, value in result.details.items()
                    if name in precondition.quoted_details
                )
                comparison = f"{result.estimate:.3g} is not {result.bounds.description}"
                reason = f"{result.label} does not hold ({comparison}{details})"
                if meaning := case.get_precondition_meaning(precondition):
                    reason += f", so {meaning}"
                return case.initial_result.with_verdict(Verdict.NOT_APPLICABLE, reason, result.label)
        return None

    def apply_inconclusive_preconditions(self, case: ClaimCase, result: Result) -> Result:
        """Return `result`, made inconclusive if it is decided while a precondition of `case` is inconclusive."""
        if not result.verdict.is_decided:
            return result
        for precondition in self._list_preconditions(case):
            precondition_result = self.evaluate(precondition)
            if precondition_result.verdict is Verdict.INCONCLUSIVE:
                return result.with_inconclusive_precondition(precondition_result)
        return result

    def _list_preconditions(self, case: ClaimCase) -> list[ClaimCase]:
        """Return the direct preconditions of `case` that this evaluator enforces."""
        return case.list_preconditions()

    def _evaluate_without_preconditions(self, case: ClaimCase) -> Result:
        """Return the claim's own result, and call the claim only if it has no recorder yet."""
        if case.key not in self.recorders:
            self.recorders[case.key] = self.call_claim(case, ExpectRecorder(case, self.level))
        return self.recorders[case.key].result

    def record_result(self, case: ClaimCase, recorder: ExpectRecorder) -> Result:
        """Store the `recorder` of a claim that pytest has called, and return the claim's final result.

        If the claim called `expect`, and a sequential test has evaluated it on larger samples, that result is kept.
        """
        previous_recorder = self.recorders.get(case.key)
        has_later_look = previous_recorder is not None and previous_recorder.result.growth > 1
        if not (recorder.arguments and has_later_look):
            self.recorders[case.key] = recorder
        self.results[case.key] = self.apply_inconclusive_preconditions(case, self.recorders[case.key].result)
        return self.results[case.key]

    def call_claim(self, case: ClaimCase, recorder: ExpectRecorder) -> ExpectRecorder:
        """Call the claim's function with `recorder` as `expect`, regardless of its preconditions.

        Returns:
            `recorder`. An error in the claim becomes its result, except for SetupError and `pytest.exit`, which
            propagate. A plain precondition that returns without calling `expect` is supported.
        """
        argument_names = get_required_parameters(case.function)
        try:
            if problem := self._find_fixture_problem(case):
                raise MeasurementError(
                    f"{problem}, so {case.initial_result.label} cannot be a precondition. Declare it as an experiment "
                    "with @graphicl.experiment"
                )
            with ExitStack() as teardown:
                arguments = {
                    name: recorder if name == "expect" else self._resolve_argument(name, case, teardown)
                    for name in argument_names
                }
                case.function(**arguments)
        except (SetupError, pytest.exit.Exception):
            raise
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            recorder.result = create_error_result(case, error)
            recorder.arguments = None
        else:
            if not (is_claim(case.function) or recorder.arguments):
                recorder.result = case.initial_result.with_verdict(Verdict.SUPPORTED, "")
        return recorder

    def copy_session_results(self, case: ClaimCase) -> dict[str, Any]:
        """Return new copies of the results of the parameterless experiments that the claim takes, by name."""
        experiments = get_registry().experiments
        return {
            name: self.study.run(name)
            for name in get_required_parameters(case.function)
            if name in experiments
            and not (experiments[name].parameters or name in case.params)
            and not find_fixture(name, case.function, self.plugins)
        }

    def list_all_experiments(self, case: ClaimCase) -> list[ExperimentCall]:
        """Return the direct experiments of all preconditions of `case`, followed by its own."""
        return [
            call
            for required_case in case.with_profile(self.study.profile).resolve_preconditions()
            for call in self.list_direct_experiments(required_case)
        ]

    def list_direct_experiments(self, case: ClaimCase) -> list[ExperimentCall]:
        """Return the experiments that the claim or its user-defined fixtures take as arguments."""
        experiments = get_registry().experiments
        calls: list[ExperimentCall] = []
        for name in self._list_leaf_fixtures(get_required_parameters(case.function), case):
            if experiment := experiments.get(name):
                parameters = {parameter: case.params.get(parameter) for parameter in experiment.parameters}
                calls.append((experiment.name, parameters))
        return calls

    def request_experiments(self, cases: Iterable[ClaimCase]) -> None:
        """Tell the study which experiments `cases` will run, so that experiments can share forward passes."""
        names = {name for case in cases for name, _ in self.list_all_experiments(case)}
        self.study.requested_experiments |= {
            dependency.name for name in names for dependency in get_registry().experiments[name].resolve_dependencies()
        }

    def _list_leaf_fixtures(self, names: Iterable[str], case: ClaimCase, parent: str = "") -> Iterator[str]:
        """Yield `names`, with each user-defined fixture replaced recursively by the fixtures that it takes.

        `expect` and the case's parameters are skipped. An argument that has the name of its fixture, `parent`, refers
        to the fixture that `parent` overrides.
        """
        for name in names:
            if name == "expect" or name in case.params:
                continue
            user_fixture = None if name == parent else find_fixture(name, case.function, self.plugins)
            if user_fixture:
                yield from self._list_leaf_fixtures(get_required_parameters(user_fixture), case, name)
            else:
                yield name

    def _find_fixture_problem(self, case: ClaimCase) -> str | None:
        """Return the reason why the claim's fixtures cannot be set up outside pytest, or None if they can."""
        for fixture_name in _list_fixture_names(case):
            for leaf_name in self._list_leaf_fixtures([fixture_name], case):
                if leaf_name != "subject" and leaf_name not in get_registry().experiments:
                    dependent_clause = f", which '{fixture_name}' takes" if leaf_name != fixture_name else ""
                    return f"only pytest can set up the fixture '{leaf_name}'{dependent_clause}"
        return None

    def _find_control_problem(self, case: ClaimCase) -> str | None:
        """Return the reason why the claim's fixtures cannot be set up for another subject, or None if they can."""
        if problem := self._find_fixture_problem(case):
            return problem
        fixture_names = _list_fixture_names(case)
        if fixture_names and not any(self._list_leaf_fixtures(fixture_names, case)):
            return f"the fixture '{fixture_names[0]}' takes neither `subject` nor an experiment"
        return None

    def _resolve_argument(self, name: str, case: ClaimCase, teardown: ExitStack, parent: str | None = None) -> Any:
        """Return the fixture `name`, for the claim or for the user's fixture `parent`, which may override it."""
        if name in case.params:
            return case.params[name]
        if name != parent and (user_fixture := find_fixture(name, case.function, self.plugins)):
            return self._call_user_fixture(name, user_fixture, case, teardown)
        if name == "subject":
            return self.study
        parameter_names = get_registry().experiments[name].parameters
        values = tuple(self._resolve_experiment_parameter(parameter, case, teardown) for parameter in parameter_names)
        if parent is None:
            return self.study.run(name, *values)
        if (name, values) not in self._fixture_cache:  # The user's fixtures share one copy, as they do under pytest.
            self._fixture_cache[name, values] = self.study.run(name, *values), None
        return self._fixture_cache[name, values][0]

    def _call_user_fixture(self, name: str, fixture: Fixture, case: ClaimCase, teardown: ExitStack) -> Any:
        """Return a user-defined fixture's value. A generator is finalized by `teardown`, and any other is cached."""
        arguments = {
            argument_name: self._resolve_argument(argument_name, case, teardown, parent=name)
            for argument_name in get_required_parameters(fixture)
        }
        if inspect.isgeneratorfunction(fixture):
            return teardown.enter_context(contextmanager(fixture)(**arguments))
        argument_keys = [
            repr(value) if argument_name in case.params else id(value) for argument_name, value in arguments.items()
        ]
        key = (fixture, *argument_keys)
        if key not in self._fixture_cache:
            # Keep the arguments alive, so that no other object reuses an id in the key.
            self._fixture_cache[key] = fixture(**arguments), arguments
        return self._fixture_cache[key][0]

    def _resolve_experiment_parameter(self, name: str, case: ClaimCase, teardown: ExitStack) -> Any:
        """Return the value of an experiment's parameter, from the case's parameters or a user-defined fixture."""
        if name not in case.params and not find_fixture(name, case.function, self.plugins):
            raise MeasurementError(f"its experiment needs a value for `{name}`. Parametrize the claim with that")
        return self._resolve_argument(name, case, teardown)


class UnconditionalEvaluator(ClaimEvaluator):
    """Evaluates every claim as if it had no preconditions."""

    def _list_preconditions(self, case: ClaimCase) -> list[ClaimCase]:
        """Return an empty list, which waives every precondition of `case`."""
        return []


def _list_fixture_names(case: ClaimCase) -> list[str]:
    """Return the names of the claim's required arguments, other than `expect` and the case's parameters."""
    return [name for name in get_required_parameters(case.function) if name != "expect" and name not in case.params]
