"""`make gpu-check`: the CUDA tests, and the benchmarks on random weights of Llama-3.1-8B's shape, with no network."""

import argparse
import json
import math
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest

# The tests come first, while GPU memory is free, followed by the benchmarks in order of priority.
TEST_FILES = ["tests/gpu/cuda_checks.py", "tests/unit/models/test_engines.py"]
TEST_FILES += [f"benchmarks/test_{name}.py" for name in ("whole_run", "sweep", "manifold")]
_START_DEADLINE_SECONDS = 8.5 * 60  # Tests that would start later are skipped, so that the run ends within ten minutes.
_TINY_PAIR_SIZES = {"pairs": 2, "length": 40, "window": 1}
_TINY_PROFILE = {
    "extends": "smoke",
    "behaviour": {"mixture_ratios": [0, 1]},
    "patching": _TINY_PAIR_SIZES,
    "steering": _TINY_PAIR_SIZES,
    "circuits": _TINY_PAIR_SIZES | {"walks": 2, "labellings": 1},
    "manifold": {"pairs": 2, "base_prompts": 1, "waypoints": 3},
    "pullback": {"pairs": 2, "base_prompts": 1, "steps": 1},
}


class ResultsWriter:
    """A pytest plugin that rewrites its JSON file after each test, so an interrupted run keeps its partial results."""

    def __init__(self, path, model_config, machine, deadline_seconds):
        self.path = path
        self.model_config = model_config
        self.deadline_seconds = deadline_seconds
        self.start_time = time.monotonic()
        self.results = {"format": 1, **machine, "tests": {}}

    def pytest_configure(self, config):
        from benchmarks.conftest import MODEL_CONFIG_KEY, TIMINGS_KEY

        config.stash[MODEL_CONFIG_KEY] = self.model_config
        self.results["benchmarks, as [seconds, share of the job that was timed]"] = config.stash.setdefault(
            TIMINGS_KEY, {}
        )

    def pytest_runtest_setup(self):
        if time.monotonic() - self.start_time > self.deadline_seconds:
            pytest.skip(f"the deadline for starting tests ({self.deadline_seconds:.0f} s) has passed")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            entry = {"outcome": report.outcome, "seconds": round(report.duration, 1), **dict(report.user_properties)}
            if not report.passed:
                entry["why"] = report.longreprtext
            self.results["tests"][report.nodeid] = entry
            self.results["seconds"] = round(time.monotonic() - self.start_time)
            self.path.write_text(json.dumps(self.results, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("reports/runs/gpu-check.json"))
    parser.add_argument("--pretend", action="store_true", help="use fake GPUs and a tiny model; timings are invalid")
    arguments, pytest_arguments = parser.parse_known_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Before huggingface_hub is imported.
    import torch

    from benchmarks.subjects import LLAMA_SHAPE
    from tests.helpers import fake_cuda
    from tests.helpers.models import SIZES

    model_config = LLAMA_SHAPE
    if arguments.pretend:
        fake_cuda.install_fake_cuda()
        model_config = type(model_config)(**SIZES | {"vocab_size": 512}, dtype="bfloat16")
        pytest_arguments = [f"--profile={json.dumps(_TINY_PROFILE)}", *pytest_arguments]
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. Check the driver, or try ARGS=--pretend.")
    machine = {
        "devices": [torch.cuda.get_device_name(device_index) for device_index in range(torch.cuda.device_count())],
        "versions": {name: version(name) for name in ("graphicl", "torch", "transformers")},
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    options = ["-q", "--tb=short", "--benchmark-columns=min,median,rounds"]
    if not any(argument.startswith("-k") for argument in pytest_arguments):
        options += ["-k", "cuda or not test_engines"]
    deadline_seconds = math.inf if arguments.pretend else _START_DEADLINE_SECONDS  # Only time on a real GPU is limited.
    results_writer = ResultsWriter(arguments.output, model_config, machine, deadline_seconds)
    exit_code = pytest.main([*TEST_FILES, *options, *pytest_arguments], plugins=[results_writer])
    print(f"results: {arguments.output}")
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
