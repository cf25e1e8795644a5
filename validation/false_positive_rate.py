"""Measure the false positive rate and the power of baseline checks, and the false positive rate of comparisons.

Run it as `python -m validation.false_positive_rate [SEEDS [LEARNER ...]]`.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations
from pathlib import Path

import numpy as np

from graphicl.comparison.difference import FALSE_POSITIVE_RATE
from graphicl.comparison.regression import RegressionChecker
from graphicl.comparison.run_comparison import Comparison
from graphicl.comparison.saved_runs import SavedRun
from graphicl.evaluation.cases import collect_cases
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.evaluation.sequential_testing import SequentialTest
from graphicl.execution.settings import Settings
from graphicl.report.output_directory import SavedTables
from graphicl.report.schema import Report
from graphicl.session.provenance import create_report
from graphicl.store.memory import MemoryStore
from graphicl.verdict import Verdict

CASES = list(collect_cases("graphicl.claims.graph_learning"))
LEARNING_CASES = [case for case in CASES if case.initial_result.id == "behaviour.learns-graph"]
DECIDE_TOKENS = 100_000


@dataclass(frozen=True)
class SeedRuns:
    """One seed's reports: without --decide, with it, and of `behaviour.learns-graph` on a weakened learner."""

    plain: Report
    decided: Report
    weakened: Report


def build_report(study, cases, decide_tokens=None):
    evaluator = ClaimEvaluator(study)
    if decide_tokens:
        SequentialTest(evaluator, decide_tokens).run_looks(cases)
    return create_report(study.runner, Path(), list(map(evaluator.evaluate, cases)), 0)


def weaken_learner(study):
    """Return the study with its mean accuracy above chance reduced by a third, and the same noise."""
    table = study.learning()
    margin_over_chance = (table["accuracy"] - table["chance"]).groupby(table["graph"]).transform("mean")
    return study.override_experiments(
        learning=lambda: table.assign(accuracy=table["accuracy"] - margin_over_chance / 3)
    )


def run_seed(learner, profile, seed, decide_tokens=DECIDE_TOKENS):
    study = Settings(profile, seed=seed).open_study(f"reference:{learner}", store=MemoryStore())
    reports = build_report(study, CASES), build_report(study, CASES, decide_tokens)
    return SeedRuns(*reports, build_report(weaken_learner(study), LEARNING_CASES))


def list_failures(baseline, run):
    """Return the labels that would fail, as the plugin decides it."""
    checker = RegressionChecker(baseline, run)

    def has_failed(result):
        is_unexpected = result.verdict is Verdict.CONTRADICTED and not checker.excuses_contradiction(result)
        return (
            result.verdict is Verdict.ERROR
            or is_unexpected
            or checker.describe_change(result, run.results_by_label.get)
        )

    return [result.label for result in run.claims if has_failed(result)]


def compute_failure_rate(pairs, baseline_kind, run_kind):
    """Return the fraction of `pairs` of SeedRuns in which the second's `run_kind` fails the first's `baseline_kind`."""
    return np.mean(
        [bool(list_failures(getattr(first, baseline_kind), getattr(second, run_kind))) for first, second in pairs]
    )


def compute_real_change_rate(seed_runs):
    """Return the fraction of seed pairs for which `graphicl compare` reports a significant change."""
    runs = [SavedRun(runs.plain, SavedTables()) for runs in seed_runs]
    return np.mean([bool(Comparison(list(pair)).significant_differences) for pair in combinations(runs, 2)])


def main(seed_count=100, *learners):
    has_failed = False
    with ProcessPoolExecutor() as pool:
        for learner in learners or ("copier", "believer"):
            seed_runs = list(pool.map(partial(run_seed, learner, "quick"), range(int(seed_count))))
            pairings = {
                "same seed": [(runs, runs) for runs in seed_runs],
                "other seed": list(permutations(seed_runs, 2)),
            }
            for name, pairs in pairings.items():
                for kinds in (("plain", "plain"), ("decided", "plain"), ("plain", "decided"), ("decided", "decided")):
                    rate = compute_failure_rate(pairs, *kinds)
                    has_failed |= bool(rate > FALSE_POSITIVE_RATE)
                    print(f"reference:{learner}, {name}, {kinds[0]} baseline, {kinds[1]} run: {rate:.1%} fail")
            power = compute_failure_rate(pairings["other seed"], "plain", "weakened")
            change_rate = compute_real_change_rate(seed_runs)
            has_failed |= bool(change_rate > FALSE_POSITIVE_RATE or power < 0.95)
            print(f"reference:{learner}: {power:.1%} of weakened runs fail; {change_rate:.1%} real changes", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
