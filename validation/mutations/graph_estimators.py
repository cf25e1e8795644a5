"""Mutations of the graph-learning paper's estimators."""

import copy
from dataclasses import replace
from operator import neg

from graphicl.estimators.patching import compute_shift_ratio
from validation.mutations.mutation import Mutation
from validation.mutations.wrappers import (
    combine_mutations,
    intercept_call,
    patch_collaborator,
    replace_body,
    skip_estimate_method,
    transform_result,
)

_ESTIMATORS = "graphicl.papers.graph_learning.estimators"
_WITNESS_TESTS = "tests/integration/test_witnesses.py"

_negate_pure_energy = patch_collaborator(f"{_ESTIMATORS}.geometry:compute_pure_energy", transform_result(neg))


def _swap_main_effects(original, crossing):
    """Swap the axes of the grid's and the ring's labellings, and keep the order of the edges."""
    return original(replace(crossing, means=crossing.means.swapaxes(1, 2)))


def _swap_compared_models(original, fits, criterion):
    swapped_fits = copy.copy(fits)
    swapped_fits.per_graph = fits.mixture_bias
    swapped_fits.mixture_bias = fits.per_graph
    return original(swapped_fits, criterion)


def _reflect_ratio(ratio):
    """Return 0.99 - ρ, so that the grid's share 1 - ρ becomes ρ + 0.01. The function is its own inverse."""
    return round(0.99 - ratio, 9)


def _fit_at_true_ratio(original, fits, graph, ratio, **options):
    """Undo `_reflect_ratio`, except for the pure grid, which the estimator requests with a literal 0."""
    return original(fits, graph, _reflect_ratio(ratio) if ratio else 0, **options)


def _negate_draws(original, fits, values, degrees_of_freedom):
    return original(fits, -values, degrees_of_freedom)


def _swap_directions(original, steering, alpha):
    directions = steering["towards"].map({"grid": "ring", "ring": "grid"})
    return original(steering.assign(towards=directions), alpha)


def _rank_across_blocks(original, values, axis):
    """Rank the [..., block, head] `values` over all heads of all blocks."""
    return original(values.reshape(*values.shape[:-2], -1), axis=axis).reshape(values.shape)


MUTATIONS = [
    Mutation(
        "sign of the energy decrease",
        f"{_ESTIMATORS}.geometry:estimate_energy_decrease",
        _negate_pure_energy,
        _WITNESS_TESTS,
        "geometry.energy-falls[grid] and true:",
    ),
    Mutation(
        "sign of the energy correlation",
        f"{_ESTIMATORS}.geometry:estimate_energy_correlation",
        _negate_pure_energy,
        _WITNESS_TESTS,
        "geometry.tracks-behaviour[grid] and true:",
    ),
    Mutation(
        "pure walks swapped",
        f"{_ESTIMATORS}.geometry:PURE_RATIO_BY_GRAPH",
        lambda ratios: {"grid": ratios["ring"], "ring": ratios["grid"]},
        _WITNESS_TESTS,
        "geometry.both-graphs and true:",
    ),
    Mutation(
        "edge gain with no baseline of zero",
        f"{_ESTIMATORS}.geometry:estimate_mixture_gain",
        skip_estimate_method("with_covering_interval"),
        _WITNESS_TESTS,
        "geometry.both-graphs[ring] and nearest:",
    ),
    Mutation(
        "main effects swapped",
        f"{_ESTIMATORS}.planes:compute_angles",
        intercept_call(_swap_main_effects),
        "tests/unit/papers/test_geometry_estimators.py",
        "angle_gives_expected_verdict and separate",
    ),
    Mutation(
        "sign of the complexity penalty",
        f"{_ESTIMATORS}.belief:_build_prior_design",
        intercept_call(lambda original, complexity: original(-complexity)),
        _WITNESS_TESTS,
        "behaviour.positive-lambda[disjoint] and true:",
    ),
    Mutation(
        "sign of the criterion difference",
        f"{_ESTIMATORS}.behaviour:estimate_criterion_difference",
        intercept_call(_swap_compared_models),
        _WITNESS_TESTS,
        "behaviour.per-graph-wins and disjoint and AIC and true:",
    ),
    Mutation(
        "grid tokens counted by the ring's share",
        f"{_ESTIMATORS}.transitions:estimate_transition_shift",
        combine_mutations(
            patch_collaborator(
                f"{_ESTIMATORS}.belief:BeliefFits.list_mixture_ratios",
                transform_result(lambda ratios: [_reflect_ratio(ratio) for ratio in ratios]),
            ),
            patch_collaborator(f"{_ESTIMATORS}.belief:BeliefFits.fit_single_curve", intercept_call(_fit_at_true_ratio)),
        ),
        _WITNESS_TESTS,
        "behaviour.transition-shifts and disjoint and grid and not true:",
    ),
    Mutation(
        "sign of the transition gap",
        f"{_ESTIMATORS}.transitions:estimate_transition_gap",
        patch_collaborator(f"{_ESTIMATORS}.belief:BeliefFits.estimate_from_draws", intercept_call(_negate_draws)),
        _WITNESS_TESTS,
        "behaviour.ring-first[disjoint] and true:",
    ),
    Mutation(
        "even part of the steering effect instead of the odd part",
        f"{_ESTIMATORS}.steering:_compute_odd_part",
        replace_body(lambda means: compute_shift_ratio(means).mean(axis=(1, 2))),
        _WITNESS_TESTS,
        "strict.steering-beats-damage and false:",
    ),
    Mutation(
        "steering directions swapped",
        f"{_ESTIMATORS}.steering:estimate_direction_asymmetry",
        intercept_call(_swap_directions),
        _WITNESS_TESTS,
        "steering.reverse-weaker and true:",
    ),
    Mutation(
        "heads ranked across blocks",
        f"{_ESTIMATORS}.circuits:estimate_patching_agreement",
        patch_collaborator(f"{_ESTIMATORS}.circuits:rankdata", intercept_call(_rank_across_blocks)),
        "tests/unit/papers/test_circuits.py",
        "shuffled_within_blocks",
    ),
    Mutation(
        "additive part of the blend not removed",
        f"{_ESTIMATORS}.blends:_compute_moments",
        # Index 0 of each array is for the design X, and index 1 for its residual RX.
        transform_result(lambda arrays: tuple(array[[0, 0]] for array in arrays)),
        _WITNESS_TESTS,
        "strict.not-a-blend and true:",
    ),
]
