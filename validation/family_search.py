"""Search the main claims' witness families for their worst members, and measure those on fresh seeds.

Run it as `python -m validation.family_search [REGEX]`, where REGEX selects claim ids and defaults to the main claims.
"""

import re
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import hypothesis
import numpy as np
from hypothesis import strategies
from scipy.stats import binom

from graphicl.evaluation.witness_runner import (
    EXPECTED_VERDICTS,
    WitnessRunner,
    build_member,
    format_member,
    group_by_family,
)
from graphicl.verdict import Verdict
from tests.helpers.claim_cases import CASES, FAMILY_ROWS
from validation.estimator_calibration import MAX_FALSE_SUPPORT, MIN_POWER

MAIN_CLAIMS = "|".join(
    [
        *dict.fromkeys(case.initial_result.id for case in CASES if case.is_headline),
        r"strict\.",
        r"manifold\.(knows-task|isometry|natural-steering|pullback-recovers)",
    ]
)
SEARCH_SEED = 0  # The measurements use seeds from 1.
SEARCH_DRAWS = 20  # Hypothesis draws the first half at random, and then hill-climbs from the highest score.
SEARCH_SECONDS = 40  # CPU time per family, after which its search uses only the cheapest profile.
# profile -> (the minimum seed count, the CPU seconds after which no more are started). A slow machine runs fewer seeds.
BUDGETS = {"quick": (10, 15), "thorough": (8, 20), "paper": (1, 8), "witness": (8, 40)}
MAX_SEED_COUNT = 200
CONFIDENCE = 0.99  # A rate fails only if chance would give it less often than 1 - CONFIDENCE.
_NO_VERDICT_SCORE = -100


@dataclass(frozen=True)
class Candidate:
    """A member of the family of FAMILY_ROWS[row_index], and its score from `compute_score`."""

    score: float
    row_index: int
    member: dict

    @property
    def row(self):
        return FAMILY_ROWS[self.row_index]


def compute_score(result, is_true):
    """Return how far the estimate lies towards a wrong verdict, in units of its interval. Above 1, it is wrong.

    A verdict that was withheld scores under 1 however far the estimate lies.
    """
    if result.interval is None:
        return _NO_VERDICT_SCORE
    region = result.bounds
    value = result.estimate
    threshold = min((region.low, region.high), key=lambda threshold: abs(threshold - value))
    half_width = abs(result.interval[int(threshold > value)] - value)
    score = abs(value - threshold) / max(half_width, 1e-6) * (1 if (value in region) != is_true else -1)
    if result.verdict is Verdict.INCONCLUSIVE and abs(score) > 1:
        return 0.0
    return float(np.clip(score, _NO_VERDICT_SCORE + 1, -_NO_VERDICT_SCORE))


def search_family(row_indices):
    """Return a candidate for each member that was tried, on each of these rows of one family."""
    family = FAMILY_ROWS[row_indices[0]].family
    candidates = []
    cached_scores = {}
    start_time = time.process_time()

    def evaluate_member(member, profile):
        if time.process_time() - start_time > SEARCH_SECONDS:
            profile = family.profiles[0]
        key = (format_member(member), profile)
        if key not in cached_scores:
            witness = build_member(family, member)
            witness_runner = WitnessRunner()
            scores = {}
            for index in row_indices:
                row = FAMILY_ROWS[index]
                score = compute_score(
                    witness_runner.evaluate(row.with_member(witness, profile), SEARCH_SEED), row.is_true
                )
                candidates.append(Candidate(score, index, dict(member)))
                claim_id = row.case.initial_result.id
                scores[claim_id] = max(score, scores.get(claim_id, score))
            cached_scores[key] = scores
        return cached_scores[key]

    # A small profile shows an interval that is too narrow, and a large one a biased estimate.
    @hypothesis.seed(SEARCH_SEED)
    @hypothesis.settings(
        max_examples=SEARCH_DRAWS,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(family.members, strategies.sampled_from(family.profiles[:2]))
    def try_member(member, profile):
        for claim_id, score in evaluate_member(member, profile).items():
            hypothesis.target(score, label=claim_id)

    for example in family.examples:
        evaluate_member(example, family.profiles[0])
    try_member()
    return candidates


def count_verdicts(candidate, profile):
    """Return a Counter of the candidate's verdicts under `profile`, on as many fresh seeds as BUDGETS allows."""
    min_seed_count, budget_seconds = BUDGETS[profile]
    start_time = time.process_time()
    verdicts = Counter()
    row = candidate.row.with_member(build_member(candidate.row.family, candidate.member), profile)
    for seed in range(SEARCH_SEED + 1, SEARCH_SEED + 1 + MAX_SEED_COUNT):
        if verdicts.total() >= min_seed_count and time.process_time() - start_time > budget_seconds:
            break
        verdicts[WitnessRunner().evaluate(row, seed).verdict] += 1
    return verdicts


def count_wrong_verdicts(verdicts, is_true):
    expected = EXPECTED_VERDICTS["true member" if is_true else "false member"]
    return sum(count for verdict, count in verdicts.items() if verdict not in expected)


def list_failures(verdicts_by_profile, is_true):
    """Return the limits that these verdicts violate, allowing for the number of seeds."""
    failures = []
    for profile, verdicts in {**verdicts_by_profile, "all": sum(verdicts_by_profile.values(), Counter())}.items():
        seed_count = verdicts.total()
        max_wrong_count = binom.ppf(CONFIDENCE, seed_count, MAX_FALSE_SUPPORT)
        if verdicts[Verdict.ERROR] or count_wrong_verdicts(verdicts, is_true) > max_wrong_count:
            failures.append(f"wrong verdicts under {profile}")
        min_supported_count = binom.ppf(1 - CONFIDENCE, seed_count, MIN_POWER)
        if is_true and profile in ("thorough", "witness") and verdicts[Verdict.SUPPORTED] < min_supported_count:
            failures.append(f"power under {profile}")
    return failures


def format_row(candidate, verdicts_by_profile):
    row = candidate.row
    wrong_counts = ", ".join(
        f"{count_wrong_verdicts(verdicts, row.is_true)}/{verdicts.total()}" for verdicts in verdicts_by_profile.values()
    )
    power_verdicts = verdicts_by_profile[row.family.profiles[:2][-1]]
    power = f"{power_verdicts[Verdict.SUPPORTED]}/{power_verdicts.total()}" if row.is_true else ""
    member = f"{row.family.description}: {format_member(candidate.member)}"
    limits = "; ".join(list_failures(verdicts_by_profile, row.is_true)) or "met"
    label = row.case.initial_result.label
    return f"| `{label}` | {str(row.is_true).lower()} | {member} | {wrong_counts} | {power} | {limits} |"


def main(pattern=MAIN_CLAIMS):
    rows = [row for row in FAMILY_ROWS if re.match(pattern, row.case.initial_result.id)]
    indices = {id(row): index for index, row in enumerate(FAMILY_ROWS)}
    groups = [[indices[id(row)] for row in group] for group in group_by_family(rows)]
    print("| Claim | Truth | Worst member | Wrong, by profile | Supported | Limits |\n|---|---|---|---|--:|---|")
    has_failed = False
    with ProcessPoolExecutor() as pool:
        candidates = sorted(
            (candidate for family_candidates in pool.map(search_family, groups) for candidate in family_candidates),
            key=lambda candidate: candidate.score,
        )
        worst_candidates = {
            (candidate.row.case.initial_result.id, candidate.row.is_true): candidate for candidate in candidates
        }
        pending = []
        for candidate in sorted(worst_candidates.values(), key=lambda candidate: candidate.row_index):
            profiles = candidate.row.family.profiles
            futures = {profile: pool.submit(count_verdicts, candidate, profile) for profile in profiles}
            pending.append((candidate, futures))
        for candidate, futures in pending:
            verdicts_by_profile = {profile: future.result() for profile, future in futures.items()}
            has_failed |= bool(list_failures(verdicts_by_profile, candidate.row.is_true))
            print(format_row(candidate, verdicts_by_profile), flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
