"""Measure the verdicts' error rates on synthetic data. `make error-rates` runs every seed, and the tests a subset."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphicl.estimators.patching import patch_effect
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.complexity_prior import (
    estimate_bounded_penalty,
    estimate_complexity_penalty,
)
from graphicl.papers.graph_learning.estimators.planes import estimate_subspace_angle
from graphicl.papers.graph_learning.estimators.steering import estimate_steering_effect
from graphicl.verdict import Above, Between, Verdict, compute_verdict
from tests.helpers.synthetic_data import (
    EARLY,
    PAPER,
    QUICK,
    Beliefs,
    simulate_crossings,
    simulate_patching,
    simulate_steering,
    simulate_two_codes,
)

SIZES = {"quick": QUICK, "paper": PAPER}
MAX_FALSE_SUPPORT = 0.05
MIN_COVERAGE = 0.9
MIN_POWER = 0.9


def simulate_penalty_estimate(beliefs, _, profile, rng):
    return estimate_complexity_penalty(BeliefFits(beliefs.table(profile.behaviour, rng)))


def simulate_bootstrap_penalty_estimate(_, profile, rng):
    return estimate_bounded_penalty(BeliefFits(Beliefs(penalty=0).table(profile.behaviour, rng)))


def simulate_angle_estimate(layout, truth, profile, rng):
    shared = np.cos(np.radians(truth)) / np.cos(np.radians(simulate_two_codes(layout, 1)[1]))
    code = simulate_two_codes(layout, shared)[0]
    return estimate_subspace_angle(simulate_crossings(code, profile.crossed, rng))


def simulate_patch_estimate(spread, truth, profile, rng):
    return patch_effect(simulate_patching({30: truth}, spread, profile.patching.pairs, rng), 30)


def simulate_steering_estimate(truth, profile, rng):
    return estimate_steering_effect(simulate_steering(truth, profile.steering, rng), 5)


@dataclass(frozen=True)
class Scenario:
    """A known true value, the region claimed for it, and `simulate_estimate(truth, profile, rng)`."""

    name: str
    simulate_estimate: Callable
    truth: float
    region: Between
    needs_power: bool = False

    @property
    def seed_count(self):
        """The number of seeds to run. It is lower for λ scenarios, where each curve fit takes about a second."""
        return 60 if "λ" in self.name else 400

    def trial(self, size, seed):
        """Return (whether the claim is supported, whether the interval covers `truth`) for one seed."""
        estimate = self.simulate_estimate(self.truth, SIZES[size], np.random.default_rng([seed, len(self.name)]))
        low, high = estimate.interval
        return compute_verdict(estimate, self.region)[0] is Verdict.SUPPORTED, low <= self.truth <= high

    def misses(self, size, supported, covered, slack=0):
        """Return the names of the limits that the rates `supported` and `covered` violate by more than `slack`."""
        limits = {
            "false support": self.truth not in self.region and supported > MAX_FALSE_SUPPORT + slack,
            "coverage": covered < MIN_COVERAGE - slack,
            "power": self.needs_power and size == "paper" and supported < MIN_POWER - slack,
        }
        return [name for name, is_violated in limits.items() if is_violated]


# The spreads are the standard errors of the paper's Tables 1 and 2, times the square root of their sample sizes.
SCENARIOS = [
    Scenario("λ = 0", partial(simulate_penalty_estimate, Beliefs(penalty=0)), 0, Above(0)),
    Scenario("λ = 0, early transition", partial(simulate_penalty_estimate, EARLY), 0, Above(0)),
    Scenario("λ = 0, bootstrap alone", simulate_bootstrap_penalty_estimate, 0, Above(0)),
    Scenario("λ = 0.2", partial(simulate_penalty_estimate, Beliefs()), 0.2, Above(0), needs_power=True),
    *(
        Scenario(
            f"angle {truth}°, {layout}",
            partial(simulate_angle_estimate, layout),
            truth,
            Above(70),
            needs_power=truth == 90,
        )
        for layout in ("heat kernel", "one step")
        for truth in (65, 70, 90)
    ),
    Scenario("patch effect 0.9", partial(simulate_patch_estimate, 0.11), 0.9, Between(0.9, 1.1)),
    Scenario("patch effect 1.1", partial(simulate_patch_estimate, 0.11), 1.1, Between(0.9, 1.1)),
    Scenario("patch effect 0.987", partial(simulate_patch_estimate, 0.014), 0.987, Between(0.9, 1.1), needs_power=True),
    Scenario("steering effect 0.05", simulate_steering_estimate, 0.05, Above(0.05)),
    Scenario("steering effect 0.449", simulate_steering_estimate, 0.449, Above(0.05), needs_power=True),
]


def main(name_filter=""):
    print("| Planted truth | Size | Seeds | Supported | Covered | Limits |\n|---|---|--:|--:|--:|---|")
    has_failed = False
    with ProcessPoolExecutor() as pool:
        for scenario in (scenario for scenario in SCENARIOS if name_filter in scenario.name):
            for size in SIZES:
                outcomes = pool.map(partial(scenario.trial, size), range(scenario.seed_count), chunksize=10)
                supported, covered = np.mean(list(outcomes), axis=0)
                violations = scenario.misses(size, supported, covered, slack=1 / scenario.seed_count**0.5 / 2)
                has_failed |= bool(violations)
                limits = f"missed: {', '.join(violations)}" if violations else "met"
                rate_cells = f"{supported:.1%} | {covered:.1%}"
                print(f"| {scenario.name} | `{size}` | {scenario.seed_count} | {rate_cells} | {limits} |", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
