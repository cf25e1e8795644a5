"""The group-sequential test behind --decide, which evaluates inconclusive claims again on larger samples.

Rerunning with more data until a verdict appears is optional stopping, which invalidates the 95% confidence level. Here
a claim gets at most five looks (interim analyses), at sample sizes that are fixed in advance and that share the error
rate equally. It keeps the first verdict that it gets.
"""

import re
from collections.abc import Iterable, Sequence

from graphicl.errors import SetupError
from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ClaimEvaluator, ExpectRecorder
from graphicl.execution.dry_run import CostEstimator, DryRunRunner, ExperimentCall
from graphicl.execution.study import Study
from graphicl.profile.schema import MAX_TOKENS
from graphicl.registry import get_registry
from graphicl.results import FirstLook, Look
from graphicl.verdict import LOOK_GROWTHS, LOOK_LEVEL, Verdict, estimate_required_growth

_PendingLook = tuple[ClaimCase, int]  # A case, and its next sample size as a multiple of the profile's.
_LookKey = tuple[str, int]  # The repr of a case's experiment calls, and the growth. Equal keys have equal costs.

_SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
_MIN_VERDICT_PROBABILITY = 0.5  # Tokens are spent on a claim only if a verdict by the last look is this probable.


def parse_token_budget(text: str) -> int:
    """Return the token count in a value of --decide, such as "20,000", "500k" or "1.5M".

    Raises:
        SetupError: If `text` has another form, or the count exceeds `MAX_TOKENS`.
    """
    if match := re.fullmatch(r"(\d+(?:[,_]\d{3})*(?:\.\d+)?)([km]?)", text.strip().lower()):
        token_count = float(match[1].replace(",", "")) * _SUFFIX_MULTIPLIERS[match[2]]
        if token_count <= MAX_TOKENS:
            return round(token_count)
    raise SetupError(f"--decide={text} is not a token count of at most {MAX_TOKENS:,}. Write it as 500k or 2M.")


def can_add_samples(evaluator: ClaimEvaluator, case: ClaimCase) -> bool:
    """Return whether the subject is a language model, and `case` depends on a sample size that --decide can scale."""
    experiments = get_registry().experiments
    calls = evaluator.list_direct_experiments(case)
    scalable_sections = {experiment.section for experiment in experiments.values() if experiment.grows}
    return not evaluator.study.unsupported_reason and any(
        dependency.section in scalable_sections
        for name, _ in calls
        for dependency in experiments[name].resolve_dependencies()
    )


def _format_call_key(call: ExperimentCall, growth: int) -> str:
    """Return a hashable key for an experiment call at `growth` times the profile's sample sizes."""
    return repr((call, growth))


class SequentialTest:
    """Spends a token budget on larger samples for the inconclusive claims that more data can decide.

    Attributes:
        budget: The maximum number of tokens to spend beyond the cost of the profile's own sample sizes.
        looks: The looks that have been taken at larger sample sizes, in order.
    """

    def __init__(self, evaluator: ClaimEvaluator, budget: int) -> None:
        """Create a test whose first look uses `evaluator`, and raise that evaluator's `level` to `LOOK_LEVEL`."""
        self.budget = budget
        self.looks: list[Look] = []
        self._base_evaluator = evaluator
        self._evaluators_by_growth = {1: evaluator}
        self._last_costs: dict[_LookKey, tuple[int, int]] = {}  # The tokens and replays, as last estimated.
        evaluator.level = LOOK_LEVEL

    @property
    def studies(self) -> list[Study]:
        """The study at each sample size that has been used, from the smallest to the largest."""
        return [evaluator.study for _, evaluator in sorted(self._evaluators_by_growth.items())]

    def run_looks(self, selected_cases: Iterable[ClaimCase]) -> None:
        """Take looks at `selected_cases` and their preconditions, until none is both affordable and likely to decide.

        Looks that need no new measurement go first, and then the cheapest. Each result replaces the claim's previous
        one in the evaluator that was passed to the constructor.
        """
        evaluator = self._base_evaluator
        cases = self._add_preconditions(selected_cases)
        cost_estimator = CostEstimator(DryRunRunner.from_runner(evaluator.study.runner))
        counted_keys: set[str] = set()  # The experiment calls that `cost_estimator` has counted.
        while pending_looks := self._list_pending_looks(cases):
            # The last look may have made a claim applicable. Its first look is not charged to the budget.
            if first_look_calls := self._list_uncounted_first_look_calls(cases, counted_keys):
                cost_estimator = cost_estimator.with_experiments(first_look_calls)
                counted_keys |= {_format_call_key(call, 1) for call in first_look_calls}

            if free_looks := [look for look in pending_looks if self._is_counted(look, counted_keys)]:
                _, growth = free_looks[0]
                self._take_look([case for case, next_growth in free_looks if next_growth == growth], growth, 0)
                continue

            candidate_looks = [(case, growth) for case, growth in pending_looks if self._is_likely_decidable(case)]
            cheapest_look = self._find_cheapest_look(candidate_looks, cost_estimator)
            if cheapest_look is None:
                break
            cheapest_case, growth, cost_estimator = cheapest_look
            calls = evaluator.list_direct_experiments(cheapest_case)
            counted_keys |= {_format_call_key(call, growth) for call in calls}
            cases_with_same_calls = [
                case
                for case, next_growth in pending_looks
                if next_growth == growth and evaluator.list_direct_experiments(case) == calls
            ]
            self._take_look(cases_with_same_calls, growth, cost_estimator.tokens)
        evaluator.results.clear()

    def _add_preconditions(self, cases: Iterable[ClaimCase]) -> list[ClaimCase]:
        """Return `cases`, each after its transitive preconditions, without duplicates."""
        profile = self._base_evaluator.study.profile
        cases_by_key = {
            required_case.key: required_case
            for case in cases
            for required_case in case.with_profile(profile).resolve_preconditions()
        }
        return list(cases_by_key.values())

    def _list_pending_looks(self, cases: Sequence[ClaimCase]) -> list[_PendingLook]:
        """Evaluate `cases` again, and return the next look of each applicable, inconclusive one that has a next."""
        evaluator = self._base_evaluator
        evaluator.results.clear()
        applicable_cases = [case for case in cases if evaluator.evaluate(case).estimate is not None]
        pending_looks = []
        for case in applicable_cases:
            if not can_add_samples(evaluator, case):
                continue
            result = evaluator.recorders[case.key].result
            if result.verdict is Verdict.INCONCLUSIVE and result.growth < LOOK_GROWTHS[-1]:
                pending_looks.append((case, LOOK_GROWTHS[LOOK_GROWTHS.index(result.growth) + 1]))
        return pending_looks

    def _list_uncounted_first_look_calls(
        self, cases: Sequence[ClaimCase], counted_keys: set[str]
    ) -> list[ExperimentCall]:
        """Return the experiment calls of the `cases` that have been run, unless they are counted at growth 1."""
        return [
            call
            for case in cases
            if case.key in self._base_evaluator.recorders
            for call in self._base_evaluator.list_direct_experiments(case)
            if _format_call_key(call, 1) not in counted_keys
        ]

    def _is_counted(self, look: _PendingLook, counted_keys: set[str]) -> bool:
        """Return whether all experiment calls of `look` are in `counted_keys`, so that it costs nothing more."""
        case, growth = look
        calls = self._base_evaluator.list_direct_experiments(case)
        return all(_format_call_key(call, growth) in counted_keys for call in calls)

    def _is_likely_decidable(self, case: ClaimCase) -> bool:
        """Return whether the remaining looks will probably decide `case` and all its inconclusive preconditions.

        Stopping for futility adds no wrong verdict, so this may depend on the data.
        """
        for required_case in case.resolve_preconditions():
            recorder = self._base_evaluator.recorders[required_case.key]
            if not recorder.arguments or recorder.result.verdict is not Verdict.INCONCLUSIVE:
                continue
            is_scalable = can_add_samples(self._base_evaluator, required_case)
            max_growth = LOOK_GROWTHS[-1] // recorder.result.growth if is_scalable else 0
            estimate, region = recorder.arguments
            if estimate.interval is None and not estimate.futility_reason and max_growth > 1:
                continue  # It has too few units for an interval, and a larger sample may have enough.
            if not estimate_required_growth(estimate, region, max_growth, _MIN_VERDICT_PROBABILITY):
                return False
        return True

    def _find_cheapest_look(
        self, looks: Sequence[_PendingLook], cost_estimator: CostEstimator
    ) -> tuple[ClaimCase, int, CostEstimator] | None:
        """Return the cheapest of `looks` whose token cost fits the remaining `budget`, or None.

        A cost can only fall as more is measured, so the last estimates set the order, and are updated only on demand.

        Returns:
            The look's case and growth, and `cost_estimator` with that look counted.
        """
        list_calls = self._base_evaluator.list_direct_experiments
        cases_by_key = {(repr(list_calls(case)), growth): case for case, growth in looks}
        current_costs: dict[_LookKey, CostEstimator] = {}

        def estimate_cost(key: _LookKey) -> CostEstimator:
            """Return the cost with the look `key` added. It is cached, and recorded in `_last_costs`."""
            if key not in current_costs:
                _, growth = key
                cost = cost_estimator.with_experiments(list_calls(cases_by_key[key]), growth)
                current_costs[key] = cost
                self._last_costs[key] = (cost.tokens, cost.replays)
            return current_costs[key]

        for key in cases_by_key.keys() - self._last_costs.keys():
            estimate_cost(key)
        remaining_budget = self.budget - sum(look.tokens for look in self.looks)
        for key in sorted(cases_by_key, key=self._last_costs.__getitem__):
            cost = estimate_cost(key)
            if cost.tokens <= remaining_budget:
                _, growth = key
                return cases_by_key[key], growth, cost
        return None

    def _take_look(self, cases: Sequence[ClaimCase], growth: int, token_count: int) -> None:
        """Evaluate `cases` at `growth` times the profile's sample sizes, and charge `token_count` to the budget."""
        base_evaluator = self._base_evaluator
        if growth not in self._evaluators_by_growth:
            study = base_evaluator.study.scale_sample_sizes(growth)
            self._evaluators_by_growth[growth] = ClaimEvaluator(study, base_evaluator.plugins)
        for case in cases:
            recorder = self._evaluators_by_growth[growth].call_claim(case, ExpectRecorder(case, LOOK_LEVEL, growth))
            first_look = FirstLook(**dict(base_evaluator.recorders[case.key].result.with_first_look_estimate()))
            recorder.result = recorder.result.model_copy(update={"growth": growth, "first_look": first_look})
            base_evaluator.recorders[case.key] = recorder
        self.looks.append(Look(growth, token_count, [case.initial_result.label for case in cases]))
