from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import graphicl
from graphicl.common.arrays import HOST_TRANSFER, ArrayTransfer
from graphicl.edits import Replace, Sweep
from graphicl.errors import NotApplicable
from graphicl.estimators.jackknife import jackknife_concepts
from graphicl.estimators.trends import compute_pearson
from graphicl.measuring import Prompt
from graphicl.models import resolve_model_info
from graphicl.papers.manifold_steering.estimators import concepts, isometry, paths, splines
from graphicl.papers.manifold_steering.estimators.lbfgs import minimize_lbfgs
from graphicl.papers.manifold_steering.estimators.matched import Charts
from graphicl.papers.manifold_steering.estimators.pullback import WAYPOINTS, optimise_pullback
from graphicl.papers.manifold_steering.estimators.splines import Chart
from graphicl.papers.manifold_steering.experiments.geodesics import RANDOM_CENTROIDS
from graphicl.papers.manifold_steering.interventions import StateEditor
from graphicl.papers.manifold_steering.prompts import Bins
from graphicl.papers.manifold_steering.tasks import build_tasks, sample_non_backtracking_walk
from graphicl.papers.manifold_steering.witnesses import WRONG_ANSWERS
from graphicl.store.disk import Store
from graphicl.verdict import Above, Below, Verdict, compute_verdict
from tests.helpers.batches import create_batch
from tests.helpers.forward_passes import TOKENS, compute_stock_logits, get_last_states, load_eager_model
from tests.helpers.models import build_word_tokenizer, save_tiny_model

SEEDS = st.integers(0, 2**32)
CHARTS = {name: Chart(task.space.coordinates, task.space.periods) for name, task in build_tasks().items()}
LETTER_ADJACENCY = np.abs(np.arange(24)[:, None] - np.arange(24)) == 1


@pytest.fixture(scope="module")
def curved_study(shared_store):
    return graphicl.load("reference:geometer", profile="quick", store=shared_store)


def test_built_in_tasks_match_the_paper():
    tasks = build_tasks()
    sizes = {
        name: (len(tasks[name].prompts), len(tasks[name].concepts))
        for name in ("weekdays", "months", "letters", "ages")
    }
    assert sizes == {"weekdays": (49, 7), "months": (84, 12), "letters": (48, 24), "ages": (909, 91)}
    answers = {text: task.concepts[answer] for task in tasks.values() for text, answer in task.prompts}
    assert answers["Q: What day is three days after Friday?\nA:"] == "Monday"
    assert answers["Q: What month is seven months after July?\nA:"] == "February"
    assert (
        answers["Consider letters in the alphabet. Starting at letter A, we increment by two. The result is letter"]
        == "C"
    )
    assert answers["Alice is 7 years old. Bob is 4 years older than Alice. Q: How old is Bob?\nA: Bob is "] == "11"
    assert answers["The month after December is"] == "January"
    edge_counts = [tasks[name].space.valid_answers.sum() // 2 for name in ("grid", "cylinder")]
    assert edge_counts == [40, 153]


@given(SEEDS, st.integers(0, 80))
def test_walk_follows_edges_and_never_backtracks(seed, final_node):
    adjacency = build_tasks()["cylinder"].space.valid_answers
    walk = sample_non_backtracking_walk(adjacency, final_node, 200, np.random.default_rng(seed))
    assert walk[-1] == final_node
    assert adjacency[walk[:-1], walk[1:]].all()
    assert (walk[2:] != walk[:-2]).all()


@given(SEEDS)
def test_exp_map_inverts_log_map(seed):
    roots = np.sqrt(np.random.default_rng(seed).dirichlet(np.ones(6), 5))
    tangents = splines.apply_log_map(roots[0], roots)
    np.testing.assert_allclose(splines.apply_exp_map(roots[0], tangents), roots, atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm(tangents[1:], axis=1), np.arccos(roots[1:] @ roots[0]))
    np.testing.assert_allclose(tangents @ roots[0], 0, atol=1e-9)


@given(SEEDS, st.sampled_from(["weekdays", "letters", "grid", "cylinder"]))
def test_behaviour_manifold_has_unit_norm_and_interpolates_centroids(seed, task):
    chart = CHARTS[task]
    distributions = np.random.default_rng(seed).dirichlet(np.full(8, 0.3), len(chart.coordinates))
    decode = splines.fit_behaviour_manifold(distributions, partial(splines.fit_spline, chart))
    np.testing.assert_allclose(np.linalg.norm(decode(chart.build_dense_grid()[::7]), axis=-1), 1)
    np.testing.assert_allclose(decode(chart.coordinates) ** 2, distributions, atol=1e-7)
    np.testing.assert_allclose(decode(chart.coordinates + chart.periods) ** 2, distributions, atol=1e-7)


def test_arc_lengths_match_analytic_values_on_circle():
    angles = 2 * np.pi * np.arange(12) / 12
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 2)))[0].T
    points = 3 * np.column_stack([np.cos(angles), np.sin(angles)]) @ basis
    chart = splines.fit_circle_chart(points)
    starts = chart.coordinates[[0, 0, 11]]
    ends = chart.coordinates[[1, 9, 3]]
    spline_lengths = splines.compute_arc_lengths(chart, splines.fit_spline(chart, points), starts, ends)
    assert spline_lengths == pytest.approx(3 * angles[[1, 3, 4]], rel=1e-3)
    polyline_lengths = splines.compute_arc_lengths(chart, splines.fit_polyline(chart, points), starts, ends)
    assert polyline_lengths[0] == pytest.approx(6 * np.sin(np.pi / 12))


def test_arc_lengths_match_analytic_values_on_cylinder():
    chart = CHARTS["cylinder"]
    heights, columns = chart.coordinates.T
    angles = 2 * np.pi * columns / 9
    points = np.column_stack([heights, 2 * np.cos(angles), 2 * np.sin(angles)])
    starts = np.array([[4.0, 0], [0, 3], [2, 7]])
    ends = np.array([[4.0, 8], [8, 3], [5, 1]])
    column_spacing = 2 * 2 * np.pi / 9
    lengths = splines.compute_arc_lengths(chart, splines.fit_spline(chart, points), starts, ends)
    assert lengths == pytest.approx([column_spacing, 8, np.hypot(3, 3 * column_spacing)], rel=0.01)


def test_distances_exclude_vertices_on_the_same_geodesic():
    chart = CHARTS["weekdays"]
    decode = splines.fit_spline(chart, np.random.default_rng(0).normal(size=(7, 4)))
    distances = isometry.compute_distances(Charts(chart, chart), decode, decode, interior_count=4)
    vertex_count = 7 + 21 * 4
    assert len(distances.activation) == vertex_count * (vertex_count - 1) // 2 - 21 * (6 + 8)
    assert distances.is_centroid_pair.sum() == 21
    assert [isometry.count_interior_points(count) for count in (7, 12, 24, 25, 81, 91)] == [4, 1, 1, 1, 0, 0]


@given(SEEDS)
def test_bhattacharyya_distance_is_consistent_with_hellinger_distance(seed):
    distribution, *manifold_points = np.random.default_rng(seed).dirichlet(np.ones(5), 4)
    min_hellinger = paths.compute_hellinger(distribution, np.array(manifold_points)).min()
    bhattacharyya = paths.compute_nearest_bhattacharyya(np.sqrt(manifold_points), distribution)
    assert bhattacharyya == pytest.approx(-np.log(1 - min_hellinger**2))


def test_ordered_fraction_counts_only_concepts_in_order():
    intermediate_concepts = np.array([5, 6, 0, 1])
    fractions = [
        paths.compute_ordered_fraction(np.array(answers), intermediate_concepts)
        for answers in ([4, 5, 5, 6, 0, 1, 2], [4, 2], [1, 0, 6, 5], [5, 1, 6, 0])
    ]
    assert fractions == [1, 0, 0.25, 0.75]


def test_order_advantage_accepts_both_directions_and_excludes_adjacent_and_opposite_pairs():
    pairs = np.array([[0, 3], [0, 3], [7, 0], [1, 5]])
    top_answers = {
        "manifold": [[0, 1, 1, 2, 2, 3], [0, 7, 6, 5, 4, 3], [7] * 6, [1] * 6],
        "linear": [[0, 0, 0, 3, 3, 3]] * 4,
    }
    outputs = {method: np.eye(9)[answers] for method, answers in top_answers.items()}
    steering_paths = paths.Paths(pairs, np.array([3, 3, 1, 4]), {}, outputs)
    assert paths.estimate_order_advantage(steering_paths, concept_count=8, is_circle=True).value == 1


def test_concept_jackknife_has_nominal_coverage_when_pairs_share_concept_effects():
    rng = np.random.default_rng(0)
    pairs = np.column_stack(np.triu_indices(12, 1))

    def sample_interval():
        values = rng.normal(size=12)[pairs].sum(axis=1)
        return jackknife_concepts(lambda rows: values[rows].mean(), pairs).interval

    intervals = np.array([sample_interval() for _ in range(300)])
    assert ((intervals[:, 0] < 0) & (intervals[:, 1] > 0)).mean() > 0.92


@pytest.mark.parametrize("transfer", [HOST_TRANSFER, ArrayTransfer(torch.tensor, np.asarray)], ids=["numpy", "torch"])
def test_batched_lbfgs_matches_scipy_and_is_independent_of_batch(transfer):
    rng = np.random.default_rng(0)
    initial_points = rng.normal(0, 0.3, (5, 6))
    shifts = rng.normal(0, 0.3, (5, 6))

    def compute_rosenbrock(point, problem_index):
        return optimize.rosen(point + shifts[problem_index]), optimize.rosen_der(point + shifts[problem_index])

    def build_loss(problem_indices):
        def compute_loss(points):
            losses, gradients = zip(*map(compute_rosenbrock, np.asarray(points), problem_indices), strict=True)
            return transfer.to_device(np.array(losses)[:, None]), transfer.to_device(np.array(gradients))

        return compute_loss

    expected = [
        optimize.minimize(compute_rosenbrock, point, (problem_index,), "L-BFGS-B", jac=True).x
        for problem_index, point in enumerate(initial_points)
    ]
    np.testing.assert_allclose(minimize_lbfgs(build_loss, initial_points, 50, transfer), expected, atol=2e-3)
    unbatched = minimize_lbfgs(lambda _: build_loss([3]), initial_points[[3]], 2, transfer)
    np.testing.assert_allclose(minimize_lbfgs(build_loss, initial_points, 2, transfer)[[3]], unbatched, atol=1e-9)


def test_pullback_recovers_known_path():
    angles = np.linspace(0, 0.8 * np.pi, WAYPOINTS)
    true_path = 50 * np.column_stack([np.cos(angles), np.sin(angles), angles / 4])
    readout = torch.tensor(np.random.default_rng(0).normal(size=(3, 9)) / 50)

    def run_forward(path):
        path = torch.tensor(path, requires_grad=True)
        roots = (path @ readout).softmax(-1).sqrt()

        def backpropagate(root_gradient):
            return torch.autograd.grad(roots, path, torch.tensor(root_gradient))[0].numpy()

        return roots.detach().numpy(), backpropagate

    targets, _ = run_forward(true_path[None])
    (fitted_path,) = optimise_pullback(
        lambda _: run_forward, np.array([0]), true_path[None, [0, -1]], targets, steps=50
    )
    np.testing.assert_allclose(fitted_path, true_path, atol=0.5)
    assert paths.compute_path_recovery(fitted_path, true_path) > 0.999
    chord = np.linspace(true_path[0], true_path[-1], 20)
    assert paths.compute_path_recovery(chord, true_path) < 0.5


@pytest.mark.slow
def test_manifold_outperforms_chord_on_curved_code_but_not_on_straight_code(curved_study, shared_store):
    straight_study = graphicl.load("reference:straight-geometer", profile="quick", store=shared_store)
    for task, baseline in (("letters", "linear"), ("ages", "chord")):
        assert paths.estimate_energy_ratio(curved_study.paths(task), baseline).interval[1] < 0.2
        straight_ratio = paths.estimate_energy_ratio(straight_study.paths(task), baseline)
        assert straight_ratio.interval == pytest.approx((0.98, 1.02), abs=0.02)
    with pytest.raises(NotApplicable, match="its chord is linear steering"):
        paths.estimate_energy_ratio(curved_study.paths("letters"), "chord")
    assert paths.estimate_order_advantage(curved_study.paths("letters"), 24, is_circle=False).interval[0] > 0
    straight_advantage = paths.estimate_order_advantage(straight_study.paths("letters"), 24, is_circle=False)
    assert straight_advantage.value == pytest.approx(0, abs=0.02)
    assert isometry.estimate_gain_over_chords(curved_study.geodesics("letters")).value > 0.2
    assert isometry.estimate_gain_over_chords(straight_study.geodesics("letters")).value == pytest.approx(0, abs=0.01)
    assert paths.estimate_recovery_advantage(curved_study.pullback("letters")).interval[0] > 0.3


@pytest.mark.parametrize("task", ["months", "letters", "grid"])
def test_random_centroids_pass_isometry_test(curved_study, task):
    control_distances = curved_study.create_control(RANDOM_CENTROIDS).geodesics(task)
    assert isometry.estimate_isometry(control_distances).interval[0] > 0.8
    assert isometry.estimate_gain_over_chords(control_distances).interval[0] > 0
    subject_distances = curved_study.geodesics(task)
    correlation = compute_pearson(
        control_distances.chord[control_distances.is_centroid_pair],
        subject_distances.chord[subject_distances.is_centroid_pair],
    )
    assert abs(correlation) < 0.4, "the control's centroids must be independent of the subject's"


@pytest.mark.slow
def test_energy_ratio_has_low_false_positive_rate_on_straight_code(shared_store):
    """The true ratio equals the threshold, so any single seed can be decided by chance."""
    verdicts = []
    for seed in range(30):
        study = graphicl.load("reference:straight-geometer", profile="quick", seed=seed, store=shared_store)
        estimate = paths.estimate_energy_ratio(study.paths("letters"), "linear")
        verdicts.append(compute_verdict(estimate, Below(1))[0])
    assert verdicts.count(Verdict.SUPPORTED) <= 3


@pytest.mark.parametrize("task", ["letters", "grid", "cylinder"])
def test_gap_correlation_has_low_false_positive_rate_on_independent_gaps(task):
    """On a surface, a displaced centroid changes all of its gaps together, so the gaps are correlated."""
    rng = np.random.default_rng(0)
    adjacency = LETTER_ADJACENCY if task == "letters" else build_tasks()[task].space.valid_answers
    concept_count = len(adjacency)
    first, second = np.argwhere(np.triu(adjacency)).T

    def sample_estimate():
        points = rng.normal(size=(2, concept_count, 30)) * rng.lognormal(0, 0.5, (2, concept_count, 1))
        gaps = np.linalg.norm(points[:, first] - points[:, second], axis=-1)
        distances = isometry.Distances(np.c_[first, first, second, second], *gaps, *gaps)
        return isometry.estimate_gap_correlation(distances, adjacency)

    assert np.mean([sample_estimate().interval[0] > 0 for _ in range(200)]) <= 0.05


def estimate_circle_isometry(activation_order, rng):
    """Return the isometry of 12 concepts with outputs in the true order and activations in `activation_order`."""
    angles = 2 * np.pi * np.arange(12) / 12
    centroids = np.c_[np.cos(angles[activation_order]), np.sin(angles[activation_order]), np.zeros(12)]
    centroids += rng.normal(0, 0.01, (12, 3))
    outputs = np.exp(3 * np.cos(angles[:, None] - angles) + rng.normal(0, 0.02, (12, 12)))
    circle = concepts.Concepts(
        names=(),
        layout=CHARTS["months"],
        valid_answers=np.eye(12),
        accuracy=1,
        full_centroids=centroids,
        mean=np.zeros(3),
        axes=np.eye(3),
        distributions=outputs / outputs.sum(1)[:, None],
    )
    distances = isometry.compute_distances(circle.charts, circle.activation, circle.behaviour, interior_count=1)
    return isometry.estimate_isometry(distances)


@pytest.mark.parametrize("seed", range(8))
def test_circle_is_isometric_in_either_orientation_but_not_when_permuted(seed):
    rng = np.random.default_rng(seed)
    direction = (-1) ** seed
    assert estimate_circle_isometry(np.arange(12)[::direction], rng).interval[0] > 0.99
    permuted_estimate = estimate_circle_isometry(rng.permutation(12), rng)
    assert compute_verdict(permuted_estimate, Above(0.8))[0] is Verdict.CONTRADICTED


@pytest.mark.parametrize("guess_unit", ["prompt", "concept"])
def test_accuracy_over_chance_has_low_false_positive_rate_on_random_guesses(guess_unit):
    rng = np.random.default_rng(0)
    answers = np.arange(49) % 7

    def sample_estimate():
        guesses = rng.integers(7, size=49)
        if guess_unit == "concept":
            guesses = guesses[answers]
        screening = pd.DataFrame({"answer": answers, "accuracy": 1.0 * (guesses == answers), "chance": 1 / 7})
        return concepts.estimate_accuracy_over_chance(screening)

    assert np.mean([sample_estimate().interval[0] > 0 for _ in range(200)]) <= 0.05


def test_short_walk_cannot_contradict_cylinder_accuracy():
    def compute_accuracy_verdict(accuracy, node_count):
        screening = pd.DataFrame({"final": accuracy + np.array([-0.01, 0, 0.01]), "nodes": node_count})
        return compute_verdict(concepts.estimate_neighbour_accuracy(screening, 2048), Above(0.8))[0].value

    assert compute_accuracy_verdict(0.75, 1024) == "inconclusive"
    assert compute_accuracy_verdict(0.9, 1024) == "supported"
    assert compute_accuracy_verdict(0.75, 2048) == "contradicted"


def test_states_are_read_at_layer_28(tmp_path):
    words = sorted({word for text, _ in build_tasks()["next-weekday"].prompts for word in text.split()})
    tokenizer = build_word_tokenizer(extra=words)
    model_directory = save_tiny_model("llama", tmp_path / "model", tokenizer, num_hidden_layers=32)
    study = graphicl.load(str(model_directory), profile="smoke", device="cpu", store=tmp_path)
    task_run = study.task_run("next-weekday")
    input_ids = torch.tensor(task_run.prompts[0].ids)[None]
    hidden_states = load_eager_model(model_directory)(input_ids, output_hidden_states=True).hidden_states
    expected = hidden_states[1 + 28][0, -1].detach()
    np.testing.assert_allclose(task_run.readings[0]["states"][0], expected, rtol=1e-3, atol=1e-2)


def test_polyline_has_lower_energy_than_chord_and_differs_from_spline(curved_study):
    energies = curved_study.paths("months").energies
    assert energies["polyline"].mean() < energies["chord"].mean() / 5
    assert not np.allclose(energies["polyline"], energies["manifold"], rtol=0.01)


def test_gap_correlation_is_one_for_identical_gaps():
    chart = CHARTS["letters"]
    gaps = np.random.default_rng(0).uniform(0.5, 2, 24)
    decode = splines.fit_spline(chart, gaps.cumsum()[:, None])
    distances = isometry.compute_distances(Charts(chart, chart), decode, decode, interior_count=1)
    estimate = isometry.estimate_gap_correlation(distances, LETTER_ADJACENCY)
    assert (estimate.value, estimate.units) == (pytest.approx(1), 23)


@pytest.mark.parametrize("task", ["grid", "cylinder"])
def test_geometer_has_factored_control_on_surfaces(curved_study, task):
    assert concepts.estimate_answered_share(curved_study.concepts(task), curved_study.centroid_outputs(task)).value == 1
    assert concepts.estimate_drift_ratio(curved_study.sweeps(task)).interval[1] < 0.1
    assert curved_study.sweeps(task)["movement"].min() > 2.5


def test_entropy_slope_recovers_known_slope_and_requires_preserved_order(curved_study):
    circles = curved_study.circles()
    sloped_circles = circles.assign(entropy=circles["entropy"] + 0.1 * circles["group"])
    assert concepts.estimate_entropy_slope(sloped_circles).value == pytest.approx(0.1, abs=0.005)
    with pytest.raises(NotApplicable, match="order"):
        concepts.estimate_entropy_slope(circles.assign(order_kept=circles["group"] < 4))


def test_experiments_share_one_forward_pass_per_prompt(tmp_path):
    study = graphicl.load("reference:geometer", profile="smoke", store=tmp_path)
    for experiment in (study.written_in, study.paths, study.pullback):
        experiment("letters")
    assert study.cost.prompts == 48


def test_task_below_chance_accuracy_runs_only_screening(tmp_path):
    study = WRONG_ANSWERS.open(0, Store(tmp_path))
    with pytest.raises(NotApplicable, match=r"accuracy 0, and chance is 0\.143"):
        study.pullback("weekdays")
    assert (study.cost.prompts, study.cost.replays) == (49, 0)


def test_pullback_gradient_matches_finite_differences(curved_study):
    task_run = curved_study.task_run("months")
    month_concepts = curved_study.concepts("months")
    batch = create_batch(curved_study.runner.loaded_engine, task_run.prompts[:2], curved_study.model)
    editor = StateEditor(batch.cache([task_run.block]), batch.transfer, task_run.block, task_run.bins, month_concepts)
    run_forward = editor.compute_roots_with_gradient
    path, direction = np.random.default_rng(0).normal(0, 0.2, (2, 3, 8))
    roots, backpropagate = run_forward(path)
    weights = np.random.default_rng(1).normal(size=roots.shape) * (roots > 0.01)
    derivative = (run_forward(path + 0.01 * direction)[0] - run_forward(path - 0.01 * direction)[0]) / 0.02
    assert (backpropagate(weights) * direction).sum() == pytest.approx((weights * derivative).sum(), rel=0.02)


@pytest.mark.parametrize("engine_name", ["replay", "full-passes"])
@pytest.mark.parametrize("architecture", ["mistral", "gpt2"])
def test_batched_edits_of_different_length_prompts_match_reference_outputs_and_gradients(
    architecture, engine_name, tmp_path
):
    rng = np.random.default_rng(0)
    model_directory = save_tiny_model(architecture, tmp_path)
    engine = resolve_model_info(str(model_directory), engine_name, "cpu").load(40)
    reference_model = load_eager_model(model_directory)
    prompts = [Prompt(ids) for length in (9, 40) for ids in rng.integers(3, 40, (2, length))]
    batch = create_batch(engine, prompts)
    for indices in ([0, 1], [2, 3]):
        batch.select_trials(indices).read(tokens=TOKENS, blocks=[1], keep=[1])
    prompt_count = engine.usage.prompts
    prompt_cache = batch.select_trials([1, 3]).get_kept_cache([1])
    assert engine.usage.prompts == prompt_count
    offsets, direction = rng.normal(size=(2, 2, 3, 32))
    states = get_last_states(prompt_cache, 1)[:, None] + offsets

    def compute_expected(states):
        """Return the [prompt, edit, token] log-probabilities of stock passes, with `states` as block 1's output."""
        rows = []
        for prompt, prompt_states in zip(prompts[1::2], states, strict=True):
            logits = [compute_stock_logits(reference_model, [prompt], 1, state)[0, -1] for state in prompt_states]
            rows.append([row_logits.log_softmax(-1)[TOKENS] for row_logits in logits])
        return np.array(rows)

    sweep = Sweep(Replace(1, states))
    weights = rng.normal(size=(2, 3, len(TOKENS)))
    log_probabilities, backpropagate = prompt_cache.differentiate(sweep, TOKENS)
    for actual in (log_probabilities, prompt_cache.edited([sweep], TOKENS)):
        np.testing.assert_allclose(actual[:, :, 0], compute_expected(states), atol=1e-4)
    derivative = (compute_expected(states + 0.01 * direction) - compute_expected(states - 0.01 * direction)) / 0.02
    gradient = backpropagate(weights).numpy()
    assert (gradient * direction).sum() == pytest.approx((weights * derivative).sum(), rel=0.02)


def test_state_editor_replaces_output_of_specified_block(curved_study, tmp_path):
    """This needs a transformer, because the geometer's results do not reveal an off-by-one block index."""
    rng = np.random.default_rng(0)
    model_directory = save_tiny_model("llama", tmp_path)
    engine = resolve_model_info(str(model_directory), "replay", "cpu").load(40)
    reference_model = load_eager_model(model_directory)
    prompts = [Prompt(ids) for ids in rng.integers(3, 40, (2, 9))]
    prompt_cache = create_batch(engine, prompts).cache([0, 1, 2])
    one_hot = np.eye(len(TOKENS) + 1)
    bins = Bins(tuple(map(str, TOKENS)), TOKENS, one_hot[:-1] - one_hot[-1])
    axis_aligned_concepts = replace(curved_study.concepts("months"), mean=np.zeros(32), axes=np.eye(32)[:4])
    editor = StateEditor(prompt_cache, engine.transfer, 1, bins, axis_aligned_concepts)
    states = get_last_states(prompt_cache, 1).copy()
    point = rng.normal(size=(1, 3)) * states.std()
    states[:, :3] = point
    expected = [
        compute_stock_logits(reference_model, [prompt], 1, state)[0, -1].softmax(-1)[TOKENS]
        for prompt, state in zip(prompts, states, strict=True)
    ]
    outputs = editor.compute_outputs(editor.replace_components(point))
    np.testing.assert_allclose(outputs[:, 0, :-1], expected, rtol=1e-3)
    roots, _ = editor.compute_roots_with_gradient(point)
    np.testing.assert_allclose(roots[:, 0, :-1] ** 2, expected, rtol=1e-3)
