"""Advice on the options that would probably decide an inconclusive result."""

import math

from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.evaluation.sequential_testing import can_add_samples
from graphicl.execution.dry_run import CostEstimator, DryRunRunner
from graphicl.results import Result
from graphicl.verdict import FUTILE_PREFIX, LOOK_GROWTHS, LOOK_LEVEL, Verdict, compute_verdict, estimate_required_growth

_GROWTH_WITHOUT_INTERVAL = 4  # Advised for an estimate that has too few units for an interval.
_BUDGET_MARGIN = 1.02


class SampleSizeAdvisor:
    """Computes the --decide budget that would probably decide an inconclusive result."""

    def __init__(self, evaluator: ClaimEvaluator) -> None:
        self._evaluator = evaluator
        self._doubling_costs: dict[str, int] = {}  # Tokens, by the repr of a case's experiment calls.

    def attach_advice(self, case: ClaimCase, result: Result) -> Result:
        """Return `result` with the options that would probably decide it as its `advice`.

        The budget covers `case` and all its preconditions. No advice is attached unless `result` is inconclusive and
        more data is likely to decide it. If the claim has no sample size to scale, its reason says so instead.
        """
        if result.verdict is not Verdict.INCONCLUSIVE:
            return result
        token_count = 0
        for required_case in case.resolve_preconditions():
            recorder = self._evaluator.recorders.get(required_case.key)
            if not (recorder and recorder.arguments):
                continue
            estimate, region = recorder.arguments
            growth = recorder.result.growth
            if not compute_verdict(estimate, region, LOOK_LEVEL)[0].is_decided:
                if estimate.interval or estimate.no_verdict_reason:
                    extra_growth = estimate_required_growth(estimate, region, LOOK_GROWTHS[-1] // growth)
                else:
                    extra_growth = _GROWTH_WITHOUT_INTERVAL
                if extra_growth is None:
                    return result
                if not can_add_samples(self._evaluator, required_case):
                    if required_case is not case:
                        return result
                    return result.with_verdict(result.verdict, f"{FUTILE_PREFIX}, as none of its sizes can grow")
                growth = min(growth * extra_growth, LOOK_GROWTHS[-1])
            if growth > 1:
                # Each look costs twice the one before, so the total is 1 + 2 + ... + growth / 2 first doublings.
                token_count += (growth - 1) * self._estimate_doubling_cost(required_case)
        options = [f"--decide={math.ceil(_BUDGET_MARGIN * token_count / 1000)}k", "-k", case.keyword]
        return result.model_copy(update={"advice": options})

    def _estimate_doubling_cost(self, case: ClaimCase) -> int:
        """Return the extra tokens that the experiments of `case` need at twice the profile's sample sizes."""
        calls = self._evaluator.list_direct_experiments(case)
        key = repr(calls)
        if key not in self._doubling_costs:
            first_look = CostEstimator(DryRunRunner.from_runner(self._evaluator.study.runner)).with_experiments(calls)
            self._doubling_costs[key] = first_look.with_experiments(calls, LOOK_GROWTHS[1]).tokens
        return self._doubling_costs[key]
