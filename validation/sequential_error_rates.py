"""Measure the error rates of --decide's final verdict, and the success rate of its advice, on synthetic tables."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from graphicl.estimators.patching import patch_effect
from graphicl.evaluation.advice import SampleSizeAdvisor
from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.decorators import claim
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.evaluation.sequential_testing import SequentialTest
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.models.info import ModelInfo
from graphicl.papers.graph_learning.estimators.steering import estimate_steering_effect
from graphicl.store.memory import MemoryStore
from graphicl.verdict import LOOK_GROWTHS, Above, Verdict
from tests.helpers.synthetic_data import QUICK, simulate_patching, simulate_steering
from validation.estimator_calibration import MAX_FALSE_SUPPORT, MIN_COVERAGE

MIN_ADVICE_SUCCESS_RATE = 0.7
_SPREAD = 0.11
# The standard error of the patch effect at the first look. The factor 1.12 is for weighting pairs by their gaps.
_STANDARD_ERROR = _SPREAD * 1.12 / QUICK.patching.pairs**0.5


@claim("planted.patch", control=None)
def patch_is_over_half(patching, expect):
    expect(patch_effect(patching, 30), Above(0.5))


@claim("planted.steer", control=None)
def steering_is_over_half(steering, expect):
    expect(estimate_steering_effect(steering, 5), Above(0.5))


def create_synthetic_evaluator(truth, seed):
    """Return a ClaimEvaluator whose patching and steering tables are simulated with the effect `truth`.

    A larger run's patching pairs extend those of a smaller run. Each sample size draws a new steering vector.
    """

    def patching(study, sizes):
        max_pair_count = LOOK_GROWTHS[-1] * QUICK.patching.pairs
        table = simulate_patching({30: truth}, _SPREAD, max_pair_count, study.random())
        return table[: sizes.pairs]

    def steering(study, sizes):
        return simulate_steering(truth, sizes, study.random(sizes.pairs))

    runner = Runner(ModelInfo("planted", "", "planted", {}), QUICK, seed, MemoryStore())
    return ClaimEvaluator(Study(runner, {"patching": patching, "steering": steering}))


def run_sequential_test(function, truth, seed):
    """Return the final result of sequentially testing the claim `function`."""
    evaluator = create_synthetic_evaluator(truth, seed)
    case = ClaimCase(function, {})
    SequentialTest(evaluator, 0).run_looks([case])
    return evaluator.evaluate(case)


def simulate_boundary_truth(function, seed):
    """Return (whether the claim is falsely supported, whether the interval covers) with the truth at the threshold."""
    result = run_sequential_test(function, 0.5, seed)
    return result.verdict is Verdict.SUPPORTED, result.interval[0] < 0.5 < result.interval[1]


def check_advice(seed):
    """Return whether the advised sample size decides the claim, or None if no size is advised.

    The true effect is drawn uniformly within four standard errors of the threshold.
    """
    truth = 0.5 + np.random.default_rng(seed).uniform(-4, 4) * _STANDARD_ERROR
    case = ClaimCase(patch_is_over_half, {})
    evaluator = create_synthetic_evaluator(truth, seed)
    result = SampleSizeAdvisor(evaluator).attach_advice(case, evaluator.evaluate(case))
    if not result.advice:
        return None
    final_result = run_sequential_test(patch_is_over_half, truth, seed)
    return final_result.verdict.is_decided and final_result.growth <= int(result.reason.split()[0])


def main(seed_count=1000):
    seeds = range(int(seed_count))
    has_failed = False
    with ProcessPoolExecutor() as pool:
        for function in (patch_is_over_half, steering_is_over_half):
            supported, covered = np.mean(
                list(pool.map(partial(simulate_boundary_truth, function), seeds, chunksize=20)), axis=0
            )
            has_failed |= bool(supported > MAX_FALSE_SUPPORT or covered < MIN_COVERAGE)
            claim_id = ClaimCase(function, {}).initial_result.id
            print(f"{claim_id} on its edge: supported in {supported:.1%}, covered in {covered:.1%}")
        outcomes = pool.map(check_advice, range(2 * len(seeds)), chunksize=20)
        advice_outcomes = [outcome for outcome in outcomes if outcome is not None]
    print(f"The advised size decided the claim in {np.mean(advice_outcomes):.1%} of {len(advice_outcomes)} seeds")
    return has_failed or bool(np.mean(advice_outcomes) < MIN_ADVICE_SUCCESS_RATE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
