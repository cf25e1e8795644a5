"""Measure each claim's interval coverage through its real experiment, on models with correlated noise within a walk.

The true value is taken to be the median of a result's estimates over the seeds. An interval entirely on one side of it
would give a false verdict if the threshold were there. This tests whether intervals account for the sampling design.
Bias in an estimate is tested separately, by the synthetic tables and the witnesses.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import binom

from graphicl.evaluation.evaluator import UnconditionalEvaluator
from graphicl.models.reference import describe_scripted_model
from graphicl.papers.graph_learning import witnesses as graphs
from graphicl.papers.graph_learning.learners.believer import Beliefs, Believer, GraphCode
from graphicl.papers.manifold_steering import witnesses as manifolds
from graphicl.papers.manifold_steering.sources import describe_geometer
from graphicl.papers.mountain_car import witnesses as cars
from graphicl.profile import load_profile
from graphicl.store.memory import MemoryStore
from graphicl.verdict import ROUNDING_TOLERANCE
from graphicl.witness import Witness
from tests.helpers.claim_cases import CASES
from validation.estimator_calibration import MAX_FALSE_SUPPORT, MIN_COVERAGE

# About as noisy as SmolLM2-135M, and with its early transitions.
_BELIEFS = Beliefs(transitions=(200, 150), noise=0.15, walk_noise=0.05)
_CODE = GraphCode(layout="heat kernel", strength=4, shared=0.7, walk_noise=0.3)
NOISY_BELIEVER = Witness.of(
    "a believer with noise that a whole walk shares",
    lambda profile, _: describe_scripted_model(
        "noisy", profile.vocabulary, partial(Believer, beliefs=_BELIEFS, code=_CODE)
    ),
)
# A task's concepts are the full population, so the code is fixed across seeds; only prompts and pairs are resampled.
FIXED_RANDOM_CODE = Witness.of(
    "one random code, with a bias in each prompt",
    lambda profile, _: describe_geometer("random", profile, code="random", sharpness=100, uneven=0.25, prompt_bias=0.5),
)
_WALK_CLAIM_PATTERN = "geometry|patching\\.|steering\\.|strict\\.(steering|beyond|unseen|not-a)"
# name -> (witness, regex of result labels, seed count, True for the `quick` profile or False for the witness's sizes)
SUBJECTS = {
    "noisy believer": (NOISY_BELIEVER, f"^(behaviour|{_WALK_CLAIM_PATTERN})(?!.*overlap)", 40, True),
    "bigram counter": (graphs.COPIER, f"^(behaviour.learns|{_WALK_CLAIM_PATTERN})", 40, True),
    "graded heads": (graphs.GRADED_HEADS, "^circuits", 20, True),
    "replica": (graphs.REPLICA, "^replication", 30, False),
    "random code": (FIXED_RANDOM_CODE, r"^(manifold|strict).*\[(letters|grid)]|cylinder-learned", 30, True),
    "doubting geometer": (manifolds.DOUBTING, "uncertainty", 30, True),
    "helix": (cars.HELIX, "car[.-]", 12, False),
}


def compute_intervals(name, seed):
    """Return a row (subject, id, label, estimate, low, high) for each result of SUBJECTS[name] with an interval."""
    witness, label_pattern, _, uses_quick_profile = SUBJECTS[name]
    store = MemoryStore()
    study = (
        witness.study_factory(load_profile("quick"), seed, store) if uses_quick_profile else witness.open(seed, store)
    )
    evaluator = UnconditionalEvaluator(study)
    results = (evaluator.evaluate(case) for case in CASES if re.search(label_pattern, case.initial_result.label))
    return [(name, result.id, result.label, result.estimate, *result.interval) for result in results if result.interval]


def count_coverage_errors(rows):
    """Return, per result, the number of seeds and of intervals entirely above and entirely below the true value."""
    table = pd.DataFrame(rows, columns=["subject", "id", "label", "estimate", "low", "high"])
    truth = table.groupby(["subject", "label"])["estimate"].transform("median")
    table = table.assign(
        seeds=1, above=table["low"] > truth + ROUNDING_TOLERANCE, below=table["high"] < truth - ROUNDING_TOLERANCE
    )
    return table.groupby(["subject", "id", "label"], sort=False)[["seeds", "above", "below"]].sum().reset_index()


def flag_excess_errors(table):
    """Return a mask of the results whose error counts exceed the 99.9% binomial quantile at the allowed rates."""
    false_support = np.maximum(table["above"], table["below"]) > binom.ppf(0.999, table["seeds"], MAX_FALSE_SUPPORT)
    return false_support | (table["above"] + table["below"] > binom.ppf(0.999, table["seeds"], 1 - MIN_COVERAGE))


def main(name_filter=""):
    with ProcessPoolExecutor() as pool:
        jobs = [
            (name, seed)
            for name, (_, _, seed_count, _) in SUBJECTS.items()
            if name_filter in name
            for seed in range(seed_count)
        ]
        rows_by_job = pool.map(compute_intervals, *zip(*jobs, strict=True))
        table = count_coverage_errors([row for rows in rows_by_job for row in rows])
    table["worse"] = np.maximum(table["above"], table["below"]) / table["seeds"]
    print(
        "| Subject | Results | Seeds | Above | Below | Covered | The worst on one side |\n|---|--:|--:|--:|--:|--:|---|"
    )
    for name, rows in table.groupby("subject", sort=False):
        above, below = rows[["above", "below"]].sum() / rows["seeds"].sum()
        worst = rows.loc[rows["worse"].idxmax()]
        rate_cells = f"{above:.1%} | {below:.1%} | {1 - above - below:.1%} | {worst['worse']:.0%}, `{worst['label']}`"
        print(f"| {name} | {len(rows)} | {rows['seeds'].max()} | {rate_cells} |")
    ids_without_interval = [] if name_filter else sorted({case.initial_result.id for case in CASES} - set(table["id"]))
    print(f"Claims that got no interval: {', '.join(ids_without_interval) or 'none'}")
    print(
        table[flag_excess_errors(table) | (table["worse"] > 2 * MAX_FALSE_SUPPORT)]
        .drop(columns="id")
        .to_string(index=False)
    )
    return bool(ids_without_interval or flag_excess_errors(table).any())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
