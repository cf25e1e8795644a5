"""Token efficiency on the first paper: the number of decided results, and the width of each headline interval."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from graphicl.evaluation.cases import collect_cases
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.execution.dry_run import CostEstimator, DryRunRunner
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.profile import load_profile
from graphicl.report import formatting
from graphicl.store.disk import Store

DESIGNS = {
    "last positions": (str(Path(__file__).with_name("last_positions.toml")), 1),
    "quick": ("quick", 1),
    "twice quick": ("quick", 2),
}
CASES = list(collect_cases("graphicl.claims.graph_learning"))
REPORTED_CLAIM_IDS = {"patching.held-out-edges", "steering.moves-prediction"} | {
    case.initial_result.id for case in CASES if case.is_headline
}


@pytest.mark.benchmark(group="the first paper, by design")
@pytest.mark.parametrize("design", DESIGNS)
def test_decided_results_by_design(time_function, study, design, request, capsys):
    """The token count is that of a cold run, so --store may name a store that is already populated."""
    profile, growth = DESIGNS[design]
    runner = study.runner
    options = request.config.option
    info = replace(runner.info, load=lambda _: runner.loaded_engine)
    store = Store(options.store or runner.store.directory)
    evaluator = ClaimEvaluator(
        Study(Runner(info, load_profile(profile), options.seed, store)).scale_sample_sizes(growth)
    )
    evaluator.request_experiments(CASES)
    all_results = time_function(lambda: list(map(evaluator.evaluate, CASES)), rounds=1)
    results = [result for result in all_results if result.estimate is not None]
    experiment_calls = [
        (experiment.name, dict(zip(experiment.parameters, values, strict=True)))
        for experiment, values in evaluator.study.results
    ]
    token_count = (
        CostEstimator(DryRunRunner.from_runner(evaluator.study.runner)).with_experiments(experiment_calls).tokens
    )
    decided_count = sum(result.verdict.is_decided for result in results)
    assert decided_count > 0
    with capsys.disabled():
        print(f"\n{design}: {decided_count} of {len(results)} decided, from {token_count:,} tokens")
        for result in results:
            if result.id in REPORTED_CLAIM_IDS and result.interval:
                half_width = np.ptp(result.interval) / 2
                estimate = formatting.format_number(result.estimate)
                print(f"  {result.label:52}{estimate:>8} ± {half_width:<8.2g}{result.verdict}")
