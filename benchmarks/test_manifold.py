"""The second paper's steering and pullback on 16 base prompts, with the replay engine and with full forward passes."""

import numpy as np
import pytest

import graphicl
from benchmarks.subjects import copy_to_numpy, has_random_weights, load_stock_model
from graphicl.edits import Replace, Sweep
from graphicl.errors import NotApplicable
from graphicl.models.engines import selection
from graphicl.papers.manifold_steering.task_run import ConceptTaskRun
from tests.helpers.batches import create_batch

ENGINES = pytest.mark.parametrize("engine", ["replay", "full-passes"])


@pytest.fixture
def caches(study, engine):
    """The task run, the prompt cache of the engine under test, and that of the replay engine."""
    try:
        task_run = ConceptTaskRun(study, "letters")
    except NotApplicable as reason:
        pytest.skip(str(reason))
    prompts = task_run.prompts[:16]
    replay_engine = study.runner.loaded_engine
    if engine == "replay":
        timed_engine = replay_engine
    else:
        length = max(len(prompt.ids) for prompt in prompts)
        timed_engine = selection.start_engine(load_stock_model(study.model), None, engine, length)
    timed_cache = create_batch(timed_engine, prompts).cache([task_run.block])
    return task_run, timed_cache, create_batch(replay_engine, prompts).cache([task_run.block])


def build_linear_sweep(task_run, prompt_cache, waypoint_count):
    """Return a sweep that interpolates each prompt's state linearly to that of the prompt at the reversed index."""
    states = copy_to_numpy(prompt_cache.get_states(task_run.block))[:, 0]
    return Sweep(Replace(task_run.block, np.linspace(states, states[::-1], waypoint_count, axis=1)))


@pytest.mark.benchmark(group="steering 50 waypoints × 16 prompts")
@ENGINES
def test_steering(time_function, caches, engine):
    task_run, timed_cache, replay_cache = caches
    waypoint_count = 50 if engine == "replay" else 10
    sweep = build_linear_sweep(task_run, replay_cache, waypoint_count)

    def compute_outputs(prompt_cache):
        return copy_to_numpy(prompt_cache.edited([sweep], task_run.bins.tokens))

    actual = time_function(lambda: compute_outputs(timed_cache), waypoint_count / 50, rounds=2)
    assert np.std(actual - compute_outputs(replay_cache)) < 0.1 * np.std(actual)


@pytest.mark.benchmark(group="one pullback step, 20 waypoints × 16 prompts")
@ENGINES
def test_pullback_step(time_function, caches, engine):
    task_run, timed_cache, replay_cache = caches
    waypoint_count = 20 if engine == "replay" else 5
    sweep = build_linear_sweep(task_run, replay_cache, waypoint_count)

    def compute_gradient(prompt_cache):
        log_probabilities, backward = prompt_cache.differentiate(sweep, task_run.bins.tokens)
        return copy_to_numpy(backward(log_probabilities.exp()))

    gradient = time_function(lambda: compute_gradient(timed_cache), waypoint_count / 20, rounds=2)
    assert np.corrcoef(gradient.ravel(), compute_gradient(replay_cache).ravel())[0, 1] > 0.95


@pytest.mark.parametrize(("steps", "pairs"), [(3, 10), (50, 6)])
def test_pullback_agrees_in_float32_and_bfloat16(study, steps, pairs, record_property, tmp_path):
    """Compare the pullback's R² on real weights, untimed. Medians are used because a single pair can diverge."""
    if has_random_weights(study.model):
        pytest.skip("needs real weights")
    profile = {"extends": "quick", "pullback": {"steps": steps, "pairs": pairs}}
    studies = [
        graphicl.load(study.model.name, profile=profile, dtype=dtype, store=tmp_path)
        for dtype in ("float32", "bfloat16")
    ]
    for task in ("next-month", "next-weekday"):
        float32_r_squared, bfloat16_r_squared = (dtype_study.pullback(task)["pullback"] for dtype_study in studies)
        record_property(
            f"mean R², {task}, {steps} steps, float32 and bfloat16",
            [round(float(r_squared.mean()), 2) for r_squared in (float32_r_squared, bfloat16_r_squared)],
        )
        record_property("  the largest gap for a pair", round((float32_r_squared - bfloat16_r_squared).abs().max(), 2))
        assert bfloat16_r_squared.median() == pytest.approx(float32_r_squared.median(), abs=0.3, rel=0.5)
