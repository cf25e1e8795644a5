"""Experiments that patch centroids, and paths between them, into the base prompts (A.6, C.1 and C.2)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from scipy.special import entr

from graphicl.common.arrays import Arrays, Floats
from graphicl.measuring import Study, Trial
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.paths import Paths, compute_nearest_bhattacharyya
from graphicl.papers.manifold_steering.estimators.splines import fit_polyline, fit_spline
from graphicl.papers.manifold_steering.figures import draw_paths, tabulate_paths
from graphicl.papers.manifold_steering.interventions import StateEditor
from graphicl.papers.manifold_steering.task_run import ConceptTaskRun
from graphicl.papers.manifold_steering.tasks import INCREMENTS_PER_GROUP
from graphicl.registry.decorator import experiment

_WAYPOINTS_PER_ARC = 8  # In `circles`, from one day to the next.


def _build_trial(task_run: ConceptTaskRun, **parameters: object) -> Trial:
    """Return a trial of all base prompts with the given `parameters`."""
    return Trial(tuple(task_run.base_prompts), parameters)


@experiment
def centroid_outputs(task_run: ConceptTaskRun, concepts: Concepts) -> Floats:
    """The output distribution when each centroid replaces the full state, as a [base prompt, concept, bin] array."""

    def patch_centroids(editor: StateEditor, _: Sequence[Trial]) -> list[Arrays]:
        """Return one chunk with the "outputs" of every base prompt under every centroid."""
        outputs = editor.compute_outputs(editor.broadcast_states(concepts.full_centroids))
        return [{"outputs": editor.transfer.to_host(outputs)}]

    trials = [_build_trial(task_run)]
    chunks = task_run.measure_edits(
        "centroids", concepts, patch_centroids, trials, rows_per_prompt=len(concepts.full_centroids)
    )
    return next(chunks)["outputs"]


@experiment
def written_in(centroid_outputs: Floats) -> Floats:
    """The mean of `centroid_outputs` over the base prompts, as a [concept, bin] array."""
    mean_outputs: Floats = centroid_outputs.mean(axis=0)
    return mean_outputs


def list_path_methods(task_run: ConceptTaskRun) -> list[str]:
    """Return the names of the steering methods that apply to the task.

    "chord" is omitted if the principal subspace spans the states of all base prompts, where it equals "linear".
    "polyline" applies only to a line or a circle.
    """
    methods = ["linear", "manifold"]
    if not task_run.subspace_spans_prompts:
        methods.append("chord")
    if len(task_run.task.space.periods) == 1:
        methods.append("polyline")
    return methods


@experiment(table=tabulate_paths, figure=draw_paths)
def paths(task_run: ConceptTaskRun, concepts: Concepts) -> Paths:
    """Output distributions and their energies along the path of each steering method, between pairs of concepts.

    Linear steering replaces the full state. The manifold, chord and polyline methods replace its principal components.
    """
    sizes = task_run.study.profile.manifold
    methods = list_path_methods(task_run)
    behaviour_points = concepts.behaviour(concepts.charts.behaviour.build_dense_grid())
    bin_count = behaviour_points.shape[1]

    def build_subspace_paths(start: int, end: int) -> Floats:
        """Return the [method × waypoint, component] points of every method except "linear"."""
        coordinates = concepts.chart.compute_path(start, end, sizes.waypoints)
        points = [concepts.activation(coordinates)]
        if "chord" in methods:
            points.append(concepts.compute_chord(start, end, sizes.waypoints))
        if "polyline" in methods:
            points.append(fit_polyline(concepts.chart, concepts.centroids)(coordinates))
        return np.vstack(points)

    def steer_pairs(editor: StateEditor, batch: Sequence[Trial]) -> list[Arrays]:
        """Return a chunk for each pair of concepts, with each method's "energies" and mean "outputs"."""
        to_device, to_host = editor.transfer
        fractions = np.linspace(0, 1, sizes.waypoints)
        manifold = to_device(behaviour_points)
        interpolation_weights = to_device(np.column_stack([1 - fractions, fractions]))
        xp = array_namespace(manifold)
        device_results = []
        for trial in batch:
            pair = trial.parameters["pair"]
            linear_states = editor.broadcast_states(interpolation_weights @ to_device(concepts.full_centroids[pair]))
            subspace_states = editor.replace_components(build_subspace_paths(*pair))
            outputs = editor.compute_outputs(xp.concat([linear_states, subspace_states], axis=1))
            outputs = outputs.reshape(-1, len(methods), sizes.waypoints, bin_count)
            energies = compute_nearest_bhattacharyya(manifold, outputs).sum(-1).T  # [method, base prompt]
            device_results.append((energies, outputs.mean(0)))
        return [{"energies": to_host(energies), "outputs": to_host(outputs)} for energies, outputs in device_results]

    pairs = task_run.sample_pairs(sizes.pairs)
    chunks = list(
        task_run.measure_edits(
            "steering",
            concepts,
            steer_pairs,
            [_build_trial(task_run, pair=pair) for pair in pairs],
            rows_per_prompt=len(methods) * sizes.waypoints,
            waypoints=sizes.waypoints,
            methods=methods,
        )
    )

    def stack_by_method(name: str) -> dict[str, Floats]:
        """Return the chunks' array `name` for each steering method, stacked over the pairs."""
        stacked = np.stack([chunk[name] for chunk in chunks], axis=1).astype(float)  # [method, pair, ...]
        return dict(zip(methods, stacked, strict=True))

    return Paths(pairs, concepts.count_steps(pairs), stack_by_method("energies"), stack_by_method("outputs"))


def _measure_path_outputs(task_run: ConceptTaskRun, concepts: Concepts, label: str, path_points: Floats) -> Floats:
    """Return the [path, base prompt, waypoint, bin] outputs along `path_points`, [path, waypoint, component]."""

    def steer_paths(editor: StateEditor, batch: Sequence[Trial]) -> list[Arrays]:
        """Return a chunk for each trial's path, with its [base prompt, waypoint, bin] "outputs"."""
        points = np.vstack([path_points[trial.parameters["path"]] for trial in batch])
        outputs = editor.transfer.to_host(editor.compute_outputs(editor.replace_components(points)))
        return [{"outputs": path_outputs} for path_outputs in np.split(outputs, len(batch), axis=1)]

    trials = [_build_trial(task_run, path=index) for index in range(len(path_points))]
    chunks = task_run.measure_edits(
        label, concepts, steer_paths, trials, rows_per_prompt=path_points.shape[1], sweep=(label, path_points.shape)
    )
    return np.stack([chunk["outputs"] for chunk in chunks]).astype(float)


def _compute_mean_coordinate(probabilities: Floats, coordinates: Floats, period: float) -> Floats:
    """Return the mean of `coordinates`, [concept], under `probabilities`, [..., waypoint, concept].

    If `period` is not 0, this is the circular mean, unwrapped along the waypoints.
    """
    if not period:
        return probabilities @ coordinates
    angles = np.angle(probabilities @ np.exp(2j * np.pi * coordinates / period))
    return np.unwrap(angles) * period / (2 * np.pi)


@experiment
def sweeps(task_run: ConceptTaskRun, concepts: Concepts) -> pd.DataFrame:
    """The output's movement along, and drift away from, each steered row and column of a surface.

    There is one row for each sweep and `base_prompt`. `steered` is the index of the steered coordinate, and `held_at`
    is the value of the fixed coordinate. `movement` is the change in the output's mean steered coordinate, and `drift`
    is the range of its mean fixed coordinate.
    """
    layout = concepts.layout
    side_length = int(layout.coordinates.max()) + 1
    waypoint_count = task_run.study.profile.manifold.waypoints
    sweep_specs = [(steered_axis, fixed_value) for steered_axis in (0, 1) for fixed_value in range(side_length)]
    sweep_coordinates = []
    for steered_axis, fixed_value in sweep_specs:
        along_first_axis = np.linspace([0, fixed_value], [side_length - 1, fixed_value], waypoint_count)
        sweep_coordinates.append(np.roll(along_first_axis, steered_axis, axis=1))

    path_points = concepts.activation(np.array(sweep_coordinates))
    outputs = _measure_path_outputs(task_run, concepts, "factored control", path_points)[..., :-1]
    probabilities = outputs / outputs.sum(axis=-1, keepdims=True)
    mean_coordinates = [  # For each axis, [sweep, base prompt, waypoint].
        _compute_mean_coordinate(probabilities, coordinates, period)
        for coordinates, period in zip(layout.coordinates.T, layout.periods, strict=True)
    ]

    rows = []
    for sweep_index, (steered_axis, fixed_value) in enumerate(sweep_specs):
        for prompt_index in range(outputs.shape[1]):
            steered_trajectory = mean_coordinates[steered_axis][sweep_index, prompt_index]
            fixed_trajectory = mean_coordinates[1 - steered_axis][sweep_index, prompt_index]
            rows.append(
                {
                    "steered": steered_axis,
                    "held_at": fixed_value,
                    "base_prompt": prompt_index,
                    "movement": steered_trajectory[-1] - steered_trajectory[0],
                    "drift": np.ptp(fixed_trajectory),
                }
            )
    return pd.DataFrame(rows)


@experiment(reads=["manifold"])
def circles(study: Study) -> pd.DataFrame:
    """Output entropy when steering around the circle of weekdays that is fitted to each group of increments.

    There is one row for each `group`, `base_prompt` and `day`. `entropy` is the mean along the arc to the next day, and
    `order_kept` is whether `day` is the top answer at the start of that arc.
    """
    task_run = study.task_run("weekdays-by-increment")
    concepts = study.concepts("weekdays-by-increment")
    day_count = len(concepts.names)
    arc_coordinates = np.stack(
        [
            concepts.chart.compute_path(day, (day + 1) % day_count, _WAYPOINTS_PER_ARC + 1)[:-1]
            for day in range(day_count)
        ]
    )

    prompts_per_group = INCREMENTS_PER_GROUP * day_count
    group_paths = []
    for group_start in range(0, len(task_run.readings), prompts_per_group):
        group_concepts = task_run.pool_readings(task_run.readings[group_start : group_start + prompts_per_group])
        group_centroids = (group_concepts.full_centroids - concepts.mean) @ concepts.axes.T
        group_paths.append(fit_spline(concepts.chart, group_centroids)(arc_coordinates))
    group_count = len(group_paths)
    path_points = np.stack(group_paths).reshape(group_count, day_count * _WAYPOINTS_PER_ARC, -1)

    outputs = _measure_path_outputs(task_run, concepts, "circles", path_points)
    outputs = outputs.reshape(group_count, len(task_run.base_prompts), day_count, _WAYPOINTS_PER_ARC, -1)
    group_indices, prompt_indices, days = np.indices(outputs.shape[:3]).reshape(3, -1)
    top_answers = outputs[..., 0, :day_count].argmax(axis=-1).ravel()
    return pd.DataFrame(
        {
            "group": group_indices + 1,
            "base_prompt": prompt_indices,
            "day": days,
            "entropy": entr(outputs).sum(axis=-1).mean(axis=-1).ravel(),
            "order_kept": top_answers == days,
        }
    )
