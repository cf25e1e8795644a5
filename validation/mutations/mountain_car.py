"""Mutations of the mountain car's estimators and experiments."""

import numpy as np

from validation.mutations.mutation import Mutation
from validation.mutations.wrappers import intercept_call, transform_result

_PAPER = "graphicl.papers.mountain_car"
_WITNESS_TESTS = "tests/integration/test_witnesses.py"


def _swap_columns(table, first, second):
    return table.rename(columns={first: second, second: first})


def _swap_manifold_and_chord(original, paths, measure):
    return original(_swap_columns(paths, f"manifold_{measure}", f"chord_{measure}"), measure)


def _use_previous_states(original, car_run):
    previous_states = np.concatenate([rollout.states[:-1] for rollout in car_run.rollouts.all_rollouts])
    return original(car_run) | {"states": previous_states}


MUTATIONS = [
    Mutation(
        "car's manifold and chord swapped",
        f"{_PAPER}.estimators:estimate_manifold_chord_ratio",
        intercept_call(_swap_manifold_and_chord),
        _WITNESS_TESTS,
        "strict.car-frames-follow and true:",
    ),
    Mutation(
        "car's probes swapped",
        f"{_PAPER}.run:CarRun.tabulate_probes",
        transform_result(lambda probes: _swap_columns(probes, "probed_position", "probed_velocity")),
        _WITNESS_TESTS,
        "car.probes[position] and true:",
    ),
    Mutation(
        "car's states one step early",
        f"{_PAPER}.run:CarRun.encodings",
        intercept_call(_use_previous_states),
        "tests/unit/papers/test_car.py",
        "state_of_its_own_step",
    ),
]
