"""A transformation of the measurements that leaves a claim's truth unchanged leaves its estimate unchanged.

Each claim is called directly on its experiments' results, so only its estimator runs.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from graphicl.evaluation.evaluator import ExpectRecorder
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.class_means import ClassMeans
from graphicl.papers.manifold_steering import witnesses as manifold_witnesses
from graphicl.papers.mountain_car import witnesses as car_witnesses
from graphicl.registry import get_registry, get_required_parameters
from graphicl.store.memory import MemoryStore
from tests.helpers.claim_cases import CASES

# Each transformation takes an experiment's result, a seed and a positive scale. One seed gives one rotation.


def shuffle_rows(table, seed, scale):
    return table.sample(frac=1, random_state=seed)


def shuffle_behaviour_rows(fits, seed, scale):
    """Return new fits to the shuffled rows of the accuracy table of `fits`."""
    return BeliefFits(shuffle_rows(fits.table, seed, scale))


def shift_accuracy(table, seed, scale):
    """Add a constant to every condition's accuracy, which cancels in a difference of accuracies."""
    columns = table.columns.intersection(["accuracy", "chance", "none", "random", "induction", "previous_token"])
    return shuffle_rows(table.assign(**{name: table[name] + scale / 100 for name in columns}), seed, scale)


def rescale_contrasts(table, seed, scale):
    """Scale the contrasts, as a temperature would. The held-out contrast is a claim's unit, so it is not scaled."""
    columns = table.columns.intersection(["source", "target", "edited", "moved", "gap", "unseen", "seen"])
    scaled = table.assign(**{name: scale * table[name] for name in columns})
    if "squared_moved" in table:
        scaled["squared_moved"] *= scale**2
    return shuffle_rows(scaled, seed, scale)


def transform_states(states, seed, scale):
    """Rotate, scale and shift the states, and renumber the words, which are on axis -2."""
    width = states.shape[-1]
    rotation = ortho_group.rvs(width, random_state=seed)
    offset = np.random.default_rng(seed).normal(size=width)
    transformed = scale * states @ rotation + offset
    return transformed[..., get_word_permutation(seed), :]


def get_word_permutation(seed):
    return np.random.default_rng(seed).permutation(16)


def renumber_edges(edges, seed):
    """Permute both word axes of `edges` as `transform_states` permutes the words."""
    return edges[..., get_word_permutation(seed), :][..., get_word_permutation(seed)]


def transform_geometry(geometry, seed, scale):
    """Apply `transform_states` to all class means, and renumber the edges to match."""

    def transform_means(means):
        """Return `means` under `transform_states`, with their counts renumbered to match."""
        counts = means.counts[get_word_permutation(seed)]
        return ClassMeans(np.nan_to_num(transform_states(means.pooled, seed, scale)) * counts[:, None], counts)

    return [
        replace(
            labelling,
            edges={graph: renumber_edges(edges, seed) for graph, edges in labelling.edges.items()},
            walks={key: transform_means(means) for key, means in labelling.walks.items()},
            structureless=transform_means(labelling.structureless),
        )
        for labelling in geometry
    ]


def transform_ablations(ablations, seed, scale):
    """Apply `transform_geometry` to the class means under both ablations."""
    previous_token, random = (transform_geometry(g, seed, scale) for g in (ablations.previous_token, ablations.random))
    return replace(ablations, previous_token=previous_token, random=random)


def transform_crossings(crossings, seed, scale):
    """Apply `transform_states` to each crossing's means, and renumber its edges to match."""
    return [
        replace(
            crossing, edges=renumber_edges(crossing.edges, seed), means=transform_states(crossing.means, seed, scale)
        )
        for crossing in crossings
    ]


def rescale_concepts(concepts, seed, scale):
    """Multiply the centroids and their mean by `scale`."""
    return replace(concepts, full_centroids=scale * concepts.full_centroids, mean=scale * concepts.mean)


def rescale_distances(distances, seed, scale):
    """Multiply the geodesic and chord distances in activation space by `scale`."""
    return replace(distances, activation=scale * distances.activation, chord=scale * distances.chord)


def change_output_temperature(outputs, seed, scale):
    """Raise the probabilities to a power, which preserves every argmax, and permute the first axis."""
    return np.random.default_rng(seed).permutation(outputs.astype(float) ** min(scale, 2))


def rescale_paths(paths, seed, scale):
    """Permute the pairs and scale their energies, since E_BC is proportional to the number of waypoints."""
    order = np.random.default_rng(seed).permutation(len(paths.pairs))
    return replace(
        paths,
        pairs=paths.pairs[order],
        separations=paths.separations[order],
        prompt_energies={method: scale * energies[order] for method, energies in paths.prompt_energies.items()},
        outputs={method: outputs[order] ** min(scale, 2) for method, outputs in paths.outputs.items()},
    )


def rescale_sweeps(sweeps, seed, scale):
    """Multiply the drift and the movement by `scale`, and shuffle the rows."""
    return shuffle_rows(sweeps.assign(drift=scale * sweeps["drift"], movement=scale * sweeps["movement"]), seed, scale)


def shift_entropy(circles, seed, scale):
    """Add `scale` to the entropy, and shuffle the rows."""
    return shuffle_rows(circles.assign(entropy=circles["entropy"] + scale), seed, scale)


def rescale_car(car, seed, scale):
    """Change the units of the car's state, of its latents, and of the errors along both paths."""

    def rescale_columns(table, pattern):
        """Multiply the columns whose names match `pattern` by `scale`, and shuffle the rows."""
        return shuffle_rows(table.assign(**scale * table.filter(regex=pattern)), seed, scale)

    return SimpleNamespace(
        tabulate_probes=lambda: rescale_columns(car.tabulate_probes(), "position|velocity"),
        compute_geodesics=lambda temperature_scale: rescale_distances(
            car.compute_geodesics(temperature_scale), seed, scale
        ),
        tabulate_paths=lambda temperature_scale=1: rescale_columns(
            car.tabulate_paths(temperature_scale), "energy|error"
        ),
    )


NOISY_GEOMETER = manifold_witnesses.build_geometer(
    "noisy", uniform_share=0.1, uniform_share_step=0.05, prompt_bias=0.5, state_noise=0.01
)
SMALL_BEHAVIOUR_SIZES = {
    "behaviour": {"mixture_ratios": [0, 0.3, 0.7, 1], "lengths": [*range(50, 1001, 50)], "walks": 12}
}
BELIEVER = replace(
    graph_witnesses.build_believer("early", transitions=(400, 300), noise=0.03), sizes=SMALL_BEHAVIOUR_SIZES
)
# experiment -> (the subject that it is run on, its transformation)
TRANSFORMATIONS = {
    "learning": (BELIEVER, shift_accuracy),
    "belief_fits": (BELIEVER, shuffle_behaviour_rows),
    "own_counts": (BELIEVER, shift_accuracy),
    "unseen_edges": (graph_witnesses.ECHO, rescale_contrasts),
    "geometry": (BELIEVER, transform_geometry),
    "crossed": (BELIEVER, transform_crossings),
    "patching": (graph_witnesses.RESPONDER, rescale_contrasts),
    "unrelated_patching": (graph_witnesses.RESPONDER, rescale_contrasts),
    "steering": (graph_witnesses.RESPONDER, rescale_contrasts),
    "ablation": (graph_witnesses.GRADED_HEADS, shift_accuracy),
    "ablated_geometry": (graph_witnesses.GRADED_HEADS, transform_geometry),
    "geometry_ablations": (graph_witnesses.GRADED_HEADS, transform_ablations),
    "head_patching": (graph_witnesses.GRADED_HEADS, rescale_contrasts),
    "screening": (NOISY_GEOMETER, shuffle_rows),
    "cylinder_screening": (NOISY_GEOMETER, shuffle_rows),
    "concepts": (NOISY_GEOMETER, rescale_concepts),
    "centroid_outputs": (NOISY_GEOMETER, change_output_temperature),
    "geodesics": (NOISY_GEOMETER, rescale_distances),
    "paths": (NOISY_GEOMETER, rescale_paths),
    "pullback": (NOISY_GEOMETER, shuffle_rows),
    "sweeps": (NOISY_GEOMETER, rescale_sweeps),
    "circles": (NOISY_GEOMETER, shift_entropy),
    "car": (replace(car_witnesses.HELIX, sizes={"car": {"pairs": 4}}), rescale_car),
}
# One case of each claim, on a task of moderate size where it has several.
CASES_BY_ID = {
    case.initial_result.id: case
    for case in sorted(CASES, key=lambda case: case.params.get("task") in ("months", "grid"))
}


@cache
def open_study(witness):
    """Return the cached study of `witness` at seed 0."""
    return witness.open(0, MemoryStore())


@cache
def transform_result(witness, name, parameter_values, seed=None, scale=1):
    """Return an experiment's result, transformed unless `seed` is None."""
    result = open_study(witness).run(name, *parameter_values)
    return result if seed is None else TRANSFORMATIONS[name][1](result, seed, scale)


def compute_estimate(case, *transformation):
    """Return the claim's estimate, from results that are transformed if `transformation`, (seed, scale), is given."""
    experiment_names = [name for name in get_required_parameters(case.function) if name in get_registry().experiments]
    witness, _ = TRANSFORMATIONS[experiment_names[-1]]
    recorder = ExpectRecorder(case)
    results = {}
    for name in experiment_names:
        parameter_values = tuple(case.params[parameter] for parameter in get_registry().experiments[name].parameters)
        results[name] = transform_result(witness, name, parameter_values, *transformation)
    case.function(expect=recorder, **case.params, **results)
    return recorder.arguments[0].value


@pytest.mark.parametrize("claim_id", sorted(CASES_BY_ID))
@settings(max_examples=2)
@given(seed=st.integers(1, 1000), scale=st.sampled_from([0.1, 0.5, 3, 20]))
@pytest.mark.slow
def test_estimate_is_invariant(claim_id, seed, scale):
    expected = compute_estimate(CASES_BY_ID[claim_id])
    # The curve fits are iterative, and stop within this tolerance.
    tolerance = 1e-3 if "belief_fits" in get_required_parameters(CASES_BY_ID[claim_id].function) else 1e-6
    assert compute_estimate(CASES_BY_ID[claim_id], seed, scale) == pytest.approx(expected, rel=tolerance, abs=1e-9)
