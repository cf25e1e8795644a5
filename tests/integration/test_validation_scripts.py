"""Quick checks of the scripts in validation/, whose full runs are too slow for `make test`."""

import numpy as np
import pytest

from validation.estimator_calibration import SCENARIOS, SIZES
from validation.mutation_testing import ROOT
from validation.mutations.catalogue import MUTATIONS, MUTATIONS_BY_NAME
from validation.mutations.mutation import replace_target, resolve_target


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_a_slice_of_the_calibration(scenario, size):
    seeds = 12 if "λ" in scenario.name else 25
    supported, covered = np.mean([scenario.trial(size, seed) for seed in range(seeds)], axis=0)
    assert scenario.misses(size, supported, covered, slack=2 / seeds) == []


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_mutation_target_resolves_and_test_file_exists(mutation):
    original = resolve_target(mutation.target)
    with replace_target(mutation.target, mutation.mutate):
        assert resolve_target(mutation.target) is not original
    assert resolve_target(mutation.target) is original
    assert (ROOT / mutation.test_file).is_file()


def test_mutation_names_are_unique():
    assert len(MUTATIONS_BY_NAME) == len(MUTATIONS)
