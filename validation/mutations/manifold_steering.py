"""Mutations of the manifold-steering paper's estimators and experiments."""

from dataclasses import replace

import numpy as np

from graphicl.papers.manifold_steering.estimators.matched import Charts
from validation.mutations.mutation import Mutation, replace_target
from validation.mutations.wrappers import intercept_call, patch_collaborator, replace_body, transform_result

_PAPER = "graphicl.papers.manifold_steering"
_WITNESS_TESTS = "tests/integration/test_witnesses.py"
_MANIFOLD_TESTS = "tests/unit/papers/test_manifolds.py"


def _interpolate_shortest_arcs(charts, starts, ends, fractions):
    """Return each chart's shortest geodesics, even where those of opposite concepts go in different directions."""
    geodesics = []
    for chart in (charts.activation, charts.behaviour):
        offsets = chart.compute_offset(chart.coordinates[starts], chart.coordinates[ends])
        geodesics.append(chart.coordinates[starts, None] + fractions[:, None] * offsets[:, None])
    return tuple(geodesics)


def _convert_to_chord(polyline):
    """Return a function from a path's coordinates to the straight line between its endpoints on `polyline`."""
    return lambda coordinates: np.linspace(*polyline(coordinates)[[0, -1]], len(coordinates))


def _measure_drift_on_steered_axis(original, task_run, concepts):
    """Run `sweeps` with the steered axis's mean coordinate in place of that of either axis."""

    def compute_steered_coordinate(compute_mean_coordinate, probabilities, *_):
        # The first half of the sweeps steers axis 0, and the second half axis 1.
        axis_arguments = (np.split(probabilities, 2), concepts.layout.coordinates.T, concepts.layout.periods)
        return np.concatenate(list(map(compute_mean_coordinate, *axis_arguments)))

    target = f"{_PAPER}.experiments.steering:_compute_mean_coordinate"
    with replace_target(target, intercept_call(compute_steered_coordinate)):
        return original(task_run, concepts)


MUTATIONS = [
    Mutation(
        "manifold layer off by one",
        f"{_PAPER}.task_run:ConceptTaskRun.__init__",
        patch_collaborator(
            "graphicl.papers.layers:map_layer_to_block",
            intercept_call(lambda original, info, layer: original(info, layer - 1)),
        ),
        _MANIFOLD_TESTS,
        "states_are_read_at_layer_28",
    ),
    Mutation(
        "isometry of the activations with themselves",
        f"{_PAPER}.estimators.isometry:estimate_isometry",
        intercept_call(lambda original, distances: original(replace(distances, behaviour=distances.activation))),
        _WITNESS_TESTS,
        "manifold.isometry[months] and false:",
    ),
    Mutation(
        "one angle for both circles",
        f"{_PAPER}.estimators.concepts:Concepts.charts",
        replace_body(lambda concepts: Charts(concepts.chart, concepts.chart)),
        _WITNESS_TESTS,
        "manifold.isometry[months] and (false: or nearest:)",
    ),
    Mutation(
        "opposite concepts joined by each chart's shortest arc",
        f"{_PAPER}.estimators.matched:Charts.interpolate_geodesics",
        replace_body(_interpolate_shortest_arcs),
        _MANIFOLD_TESTS,
        "circle_is_isometric_in_either_orientation",
    ),
    Mutation(
        "real centroids in the random control",
        f"{_PAPER}.experiments.geodesics:with_random_centroids",
        replace_body(lambda study: study.override_experiments()),
        _MANIFOLD_TESTS,
        "random_centroids_pass",
    ),
    Mutation(
        "chord instead of the polyline",
        f"{_PAPER}.experiments.steering:paths",
        patch_collaborator(f"{_PAPER}.estimators.splines:fit_polyline", transform_result(_convert_to_chord)),
        _MANIFOLD_TESTS,
        "polyline_has_lower_energy",
    ),
    Mutation(
        "linear and manifold steering swapped",
        f"{_PAPER}.experiments.steering:list_path_methods",
        transform_result(lambda methods: [methods[1], methods[0], *methods[2:]]),
        _WITNESS_TESTS,
        "manifold.natural-steering[months] and true:",
    ),
    Mutation(
        "pullback targets reversed",
        f"{_PAPER}.experiments.pullback:pullback",
        patch_collaborator(
            f"{_PAPER}.estimators.concepts:Concepts.compute_behaviour_path",
            intercept_call(lambda original, concepts, start, end, count: original(concepts, end, start, count)),
        ),
        _WITNESS_TESTS,
        "manifold.pullback-recovers and fooled_by:",
    ),
    Mutation(
        "drift measured on the steered coordinate",
        f"{_PAPER}.experiments.steering:sweeps",
        intercept_call(_measure_drift_on_steered_axis),
        _WITNESS_TESTS,
        "manifold.factored-control[grid] and true:",
    ),
]
