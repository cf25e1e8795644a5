"""Check that no result has opposite verdicts under `quick`, `thorough` and `paper`, on the reference subjects.

Run it as `python -m validation.profile_agreement [SUBJECT ...]`.
It uses the default store, so a rerun measures nothing.
"""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import graphicl
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.report.formatting import format_result
from graphicl.verdict import Verdict
from tests.helpers.claim_cases import CASES

PROFILES = ("paper", "thorough", "quick")
# Reference model -> the claims package that it is evaluated on. It fails the other package's first precondition.
PACKAGES = {
    "induction": "graph_learning",
    "geometer": "manifold_steering",
    "copier": "graph_learning",
    "believer": "graph_learning",
}


def evaluate_subject(subject, profile, store=None, pattern=""):
    evaluator = ClaimEvaluator(graphicl.load(f"reference:{subject}", profile=profile, device="cpu", store=store))
    cases = (case for case in CASES if PACKAGES[subject] in case.function.__module__)
    return [evaluator.evaluate(case) for case in cases if re.match(pattern, case.initial_result.id)]


def list_disagreements(runs):
    """Return the results, one from each of `runs`, of each claim that has an error or opposite verdicts."""
    disagreements = []
    for results in zip(*runs, strict=True):
        verdicts = {result.verdict for result in results}
        if Verdict.ERROR in verdicts or {Verdict.SUPPORTED, Verdict.CONTRADICTED} <= verdicts:
            disagreements.append(results)
    return disagreements


def main(*subjects):
    subjects = subjects or tuple(PACKAGES)
    disagreement_count = 0
    with ProcessPoolExecutor() as pool:
        futures = {job: pool.submit(evaluate_subject, *job) for job in product(subjects, PROFILES)}
        for subject in subjects:
            runs = [futures[subject, profile].result() for profile in PROFILES]
            disagreements = list_disagreements(runs)
            decided_counts = [
                sum(result.verdict.is_decided for result in results) for results in zip(*runs, strict=True)
            ]
            print(
                f"reference:{subject}: {len(disagreements)} disagreements among the "
                f"{sum(count > 1 for count in decided_counts)} results that two or more profiles decide",
                flush=True,
            )
            for results in disagreements:
                for profile, result in zip(PROFILES, results, strict=True):
                    print(f"  {profile}: {format_result(result)}")
            disagreement_count += len(disagreements)
    return bool(disagreement_count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
