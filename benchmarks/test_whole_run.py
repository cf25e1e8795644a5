"""A full run of both papers, compared with the time that `graphicl plan` estimates."""

from dataclasses import replace

import pytest
import torch

from benchmarks.subjects import collect_benchmark_cases, run_all_claims
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.execution.dry_run import DryRunRunner, run_dry, tabulate_usage
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.profile import load_profile
from graphicl.store.disk import Store

MAX_MODEL_SECONDS = 210


def estimate_model_seconds(runner, operation_seconds):
    """Return the model time that a dry run predicts for both papers, given the measured `operation_seconds`."""
    evaluator = ClaimEvaluator(Study(runner))
    calls = (call for case in collect_benchmark_cases(runner.profile) for call in evaluator.list_all_experiments(case))
    dry_run_study = run_dry(DryRunRunner.from_runner(runner, operation_seconds), calls)[0]
    return dry_run_study.runner.cost.model_seconds


@pytest.mark.benchmark(group="both papers")
def test_whole_run(time_function, study, request, record_property, tmp_path):
    """Uses --profile, or by default the largest profile whose estimated model time is under MAX_MODEL_SECONDS."""
    engine = study.runner.loaded_engine
    requested_profile = request.config.option.profile
    operation_seconds = study.model.time_operations()
    info = replace(study.model, load=lambda _: engine)
    is_cuda = study.model.device.startswith("cuda")
    for profile_name in [requested_profile] if requested_profile else ["paper", "thorough", "quick", "smoke"]:
        runner = Runner(info, load_profile(profile_name), 0, Store(tmp_path))
        expected_seconds = estimate_model_seconds(runner, operation_seconds)
        record_property(f"seconds expected under {profile_name}", expected_seconds)
        if expected_seconds < MAX_MODEL_SECONDS:
            break
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    timed_study, results, _ = time_function(lambda: run_all_claims(runner), rounds=1)
    record_property("profile", profile_name)
    record_property("seconds in the model", runner.cost.model_seconds)
    record_property("by experiment", tabulate_usage(timed_study).round(1).to_dict("index"))
    record_property("GiB at most", torch.cuda.max_memory_allocated() / 2**30 if is_cuda else None)
    assert runner.engine_info[:2] == ("replay", None)
    assert not runner.engine_info.notes
    assert [result.reason for result in results if result.verdict == "error"] == []
    assert {"steering", "paths", "pullback"} <= set(tabulate_usage(timed_study).index)
