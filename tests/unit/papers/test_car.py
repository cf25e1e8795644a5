import importlib.util
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import make_smoothing_spline

import graphicl
from graphicl.errors import MeasurementError
from graphicl.estimators.estimate import Estimate
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.papers.manifold_steering.estimators.paths import compute_nearest_bhattacharyya
from graphicl.papers.mountain_car import tasks as mountain_car
from graphicl.papers.mountain_car import training
from graphicl.papers.mountain_car.estimators import (
    Track,
    average_in_bins,
    estimate_over_temperatures,
    estimate_probe_fit,
    find_nearest_frame,
    predict_ridge,
)
from graphicl.papers.mountain_car.experiments import UNTRAINED
from graphicl.papers.mountain_car.synthetic_world_model import LatentDesign
from graphicl.papers.mountain_car.witnesses import HELIX
from graphicl.papers.mountain_car.world_model import Car
from graphicl.report.schema import Report
from graphicl.store.disk import Store
from tests.helpers.claim_cases import CASES
from tests.helpers.cli import run_cli


def load_car_study(store):
    """Return a smoke study of the mountain car on the CPU."""
    return graphicl.load("mountain-car", profile="smoke", device="cpu", store=store)


def test_rollout_obeys_the_dynamics_and_frames_show_the_position():
    with mountain_car.create_environment() as environment:
        rollout = mountain_car.sample_rollout(environment, np.random.default_rng(2))
    position, velocity = rollout.states.T
    is_off_the_wall = position[1:] > -1.19
    expected_velocity = velocity[:-1] + 0.001 * (rollout.actions[:-1] - 1) - 0.0025 * np.cos(3 * position[:-1])
    np.testing.assert_allclose(velocity[1:][is_off_the_wall], expected_velocity[is_off_the_wall], atol=1e-6)
    foreground = (rollout.frames.max(axis=0) - rollout.frames).sum(axis=1)
    assert np.corrcoef(foreground @ np.arange(mountain_car.WIDTH) / foreground.sum(axis=1), position)[0, 1] > 0.99


@pytest.mark.slow
def test_undertrained_model_fails_its_probes_and_blocks_the_other_claims(tmp_path, shared_store):
    run_cli("check", "-m", "vision", "--profile=smoke", f"--store={shared_store}", "--save-baseline", cwd=tmp_path)
    report = Report.read(tmp_path / "reports/runs/mountain-car/report.json")
    assert len(report.claims) == 6
    probes, others = report.claims[:2], report.claims[2:]
    assert all(result.estimate != result.control.estimate for result in probes)
    assert all(result.reason.endswith("so our model differs from the authors'") for result in others)
    assert {path.stem for path in tmp_path.glob("reports/runs/*/figures/*")} == {"car-latents", "car-frames"}


@pytest.mark.slow
def test_training_resumes_where_it_was_killed(tmp_path, shared_store, monkeypatch):
    monkeypatch.setattr(training, "_STEPS_BETWEEN_SAVES", 20)
    uninterrupted, train, steps = load_car_study(shared_store).car(), Car.train, []

    def train_until_interrupted(car, *arguments):
        """Train as `Car.train` does, recording each step, and raise KeyboardInterrupt at the 50th."""
        for _ in train(car, *arguments):
            steps.append(car.step)
            if len(steps) == 50:
                raise KeyboardInterrupt
            yield

    monkeypatch.setattr(Car, "train", train_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        load_car_study(tmp_path / "killed").car()
    np.testing.assert_allclose(
        load_car_study(tmp_path / "killed").car().track.latents, uninterrupted.track.latents, atol=1e-4
    )
    assert steps[50:] == list(range(41, 61))


def test_missing_vision_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "find_spec", lambda name: name != "gymnasium" and importlib.util.find_spec(name))
    with pytest.raises(MeasurementError, match=r"pip install '\.\[vision\]'"):
        load_car_study(tmp_path).car()


def test_synthetic_helix_is_recovered_and_eq_10_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    positions = rng.uniform(-1, 1, 5000)

    def compute_helix(position):
        """Return the [point, 3] points of a helix of radius 5 at `position`."""
        return 5 * np.column_stack([np.cos(3 * position), np.sin(3 * position), position])

    track = Track(compute_helix(positions) + rng.normal(0, 0.1, (5000, 3)), positions)
    np.testing.assert_allclose(
        track.activation(track.chart.coordinates), compute_helix(2 * track.chart.coordinates[:, 0] - 1), atol=0.1
    )
    assert track.compute_distributions(compute_helix(np.array([0.5]))).argmax() == pytest.approx(0.75 * 127, abs=1)
    (latents, direction), weights = rng.normal(0, 3, (2, 4, 3)), rng.normal(size=(4, 128))
    change = (
        np.sqrt(track.compute_distributions(latents + 1e-5 * direction))
        - np.sqrt(track.compute_distributions(latents - 1e-5 * direction))
    ) / 2e-5
    assert (track.backpropagate(latents, weights) * direction).sum() == pytest.approx(
        (weights * change).sum(), rel=1e-4
    )


def test_the_splines_follow_a_code_that_turns_within_a_few_bins():
    positions = np.random.default_rng(0).uniform(0, 1, 8000)
    track = Track(4 * np.exp(-(((positions[:, None] - np.linspace(0, 1, 30)) / 0.03) ** 2)), positions)
    track = replace(track, temperature_scale=0.5 / track.temperature)
    outputs = track.compute_distributions(track.activation(track.chart.compute_path(0, 23, 50)))
    assert compute_nearest_bhattacharyya(track.behaviour(track.chart.build_dense_grid()), outputs).mean() < 0.05


def test_splines_match_scipy_and_tau_is_the_residual_scatter():
    rng = np.random.default_rng(0)
    positions = rng.uniform(0, 1, 3000)
    track = Track(np.sin(positions[:, None] * [5, 40]) + rng.normal(0, 0.3, (3000, 2)), positions)
    centres, means, counts = average_in_bins(track.coordinates, track.latents, 100)
    expected = make_smoothing_spline(100 * centres, means, np.sqrt(counts))(100 * track.chart.coordinates[:, 0])
    np.testing.assert_allclose(track.activation(track.chart.coordinates), expected, atol=0.03)
    assert [track.temperature, replace(track, temperature_scale=2).temperature] == pytest.approx([0.42, 0.85], rel=0.03)


def test_a_verdict_that_flips_with_tau_is_inconclusive():
    estimate = estimate_over_temperatures(
        lambda temperature_scale: Estimate(
            0.7 * temperature_scale, (0.6 * temperature_scale, 0.8 * temperature_scale), 24, "end points"
        )
    )
    assert (estimate.value, estimate.interval) == (0.7, (0.3, 1.6))


@pytest.mark.slow
def test_the_untrained_encoder_is_measured_though_it_fails_its_probes(shared_store):
    case = next(case for case in CASES if case.initial_result.id == "car.isometry")
    measured_result = case.initial_result.model_copy(update={"estimate": 1.0})
    control = ClaimEvaluator(load_car_study(shared_store)).attach_control_result(case, measured_result).control
    assert control.subject == UNTRAINED
    assert control.estimate > 0


@pytest.mark.slow
def test_each_latent_is_paired_with_the_state_of_its_own_step(tmp_path):
    encodings = HELIX.open(0, Store(tmp_path)).car().encodings
    expected = LatentDesign().compute_code((encodings["states"][:, 0] + 1.2) / 1.8)
    assert (encodings["latents"][:, :3] - expected).std() == pytest.approx(LatentDesign.noise, rel=0.05)


def test_probe_recovers_a_known_share_of_variance():
    rng = np.random.default_rng(0)
    latents = rng.normal(3, 1, (8000, 5))
    target = 2 * latents[:, 0] + rng.normal(size=8000)
    probed = predict_ridge(latents[:4000], target[:4000], latents[4000:])
    table = pd.DataFrame({"rollout": np.arange(4000) // 100, "position": target[4000:], "probed_position": probed})
    assert estimate_probe_fit(table, "position").value == pytest.approx(0.8, abs=0.02)


def test_blended_frame_matches_a_component_and_not_the_midpoint():
    assert find_nearest_frame(np.array([[0.6, 0, 0, 0, 0.4]]), np.eye(5)).tolist() == [0]
