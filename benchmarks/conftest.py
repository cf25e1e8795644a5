"""Fixtures that time graphicl and its baselines in one run, on the same model, dtype and prompts."""

import pytest

from benchmarks.subjects import LLAMA_SHAPE, open_study

TIMINGS_KEY = pytest.StashKey[dict]()  # group -> benchmark name -> (seconds for the full workload, fraction timed)
MODEL_CONFIG_KEY = pytest.StashKey[object]()


@pytest.fixture(scope="session")
def study(request, tmp_path_factory):
    """A study of the first --model. The default is a random Llama-3.1-8B with CUDA, and SmolLM2-135M without."""
    return open_study(
        request.config.option, tmp_path_factory.mktemp("store"), request.config.stash.get(MODEL_CONFIG_KEY, LLAMA_SHAPE)
    )


@pytest.fixture
def time_function(benchmark, request):
    """A callable that times `function`, which runs `fraction` of the full workload, and returns its result."""

    def run_benchmark(function, fraction=1.0, rounds=5):
        result = benchmark.pedantic(function, rounds=rounds, warmup_rounds=int(rounds > 1))
        benchmark.extra_info["share of the job"] = fraction
        group_timings = request.config.stash.setdefault(TIMINGS_KEY, {}).setdefault(benchmark.group, {})
        group_timings[benchmark.name] = (benchmark.stats.stats.min / fraction, fraction)
        return result

    return run_benchmark


def pytest_terminal_summary(terminalreporter, config):
    for group, timings in config.stash.get(TIMINGS_KEY, {}).items():
        terminalreporter.write_sep("-", f"{group}: the best round, and its ratio to the first")
        reference_seconds = next(iter(timings.values()))[0]
        for name, (seconds, fraction) in timings.items():
            scaling_note = f"  (scaled up from {fraction:.1%} of the job)" if fraction < 1 else ""
            terminalreporter.write_line(f"{name:56}{seconds:10.3f} s {seconds / reference_seconds:9.2f}{scaling_note}")
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{name}: {value}")
