"""The first paper's four experiments, against stock forward passes over the same prompts."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.subjects import copy_to_numpy, load_stock_model
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.profile import load_profile

pytestmark = pytest.mark.benchmark(group="the first paper's four experiments")
_prompts_by_length = {}


def test_graphicl(time_function, study, request, monkeypatch, benchmark, capsys):
    """Uses --profile, or `quick` by default. The time includes building tables and writing the store."""
    runner = study.runner
    profile = load_profile(request.config.option.profile or "quick")
    timed_study = Study(Runner(replace(runner.info, load=lambda _: runner.loaded_engine), profile, 0, runner.store))
    original_upload_ids = runner.loaded_engine.upload_ids

    def record_and_upload_ids(prompts, length=None):
        for prompt in prompts:
            _prompts_by_length.setdefault(len(prompt.ids), []).append(prompt.ids)
        return original_upload_ids(prompts, length)

    def run_workload():
        return [
            timed_study.behaviour("disjoint"),
            timed_study.behaviour("overlap"),
            timed_study.geometry(),
            timed_study.steering(),
            timed_study.patching(),
        ]

    monkeypatch.setattr(runner.loaded_engine, "upload_ids", record_and_upload_ids)
    assert all(map(len, time_function(run_workload, rounds=1)))
    cost = timed_study.cost
    seconds = benchmark.stats.stats.min
    with capsys.disabled():
        print(f"\n{cost.tokens:,} tokens and {cost.replays:,} replays, {cost.model_seconds / seconds:.0%} in the model")


def test_stock_passes_over_the_same_prompts(time_function, study):
    """Time a sample with the same distribution of prompt lengths, with logits for the last position only."""
    if not _prompts_by_length:
        pytest.skip("needs the prompts recorded by test_graphicl")
    model = load_stock_model(study.runner.info)
    max_prompt_count = max(map(len, _prompts_by_length.values()))
    sample = []
    for prompts in _prompts_by_length.values():
        sample_size = max(1, round(16 * len(prompts) / max_prompt_count))
        sample.extend(prompts[:sample_size])
    token_fraction = sum(map(len, sample)) / sum(
        length * len(prompts) for length, prompts in _prompts_by_length.items()
    )
    batch_size = 2 if model.device.type == "cpu" else 8
    batches = [
        np.stack([ids for ids in sample if len(ids) == length][start : start + batch_size])
        for length, prompt_count in Counter(map(len, sample)).items()
        for start in range(0, prompt_count, batch_size)
    ]

    @torch.no_grad()
    def run_workload():
        return [
            copy_to_numpy(model(torch.tensor(batch).long().to(model.device), use_cache=False, logits_to_keep=1).logits)
            for batch in batches
        ]

    assert all(np.isfinite(logits).all() for logits in time_function(run_workload, token_fraction, rounds=2))
