"""Tests GPU and multi-rank behaviour without a GPU, using fake CUDA devices and local processes."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from graphicl.errors import SetupError
from graphicl.models.runtime import precision
from tests.helpers.paths import ROOT

requires_no_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is available")
RANK_SCRIPT = """
import os, sys
from pathlib import Path
from graphicl.execution.distributed import DistributedStore, join_process_group

try:
    with join_process_group() as group:
        store = DistributedStore(Path(sys.argv[1]), group)
        import torch.distributed.nn
        eval(sys.argv[2])
except Exception as error:
    print(type(error).__name__, error)
print("threads:", *(thread.read_text() for thread in Path("/proc/self/task").glob("*/comm")))
"""


@requires_no_cuda
def test_gpu_check_passes_on_fake_gpus(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--pretend", f"--output={tmp_path}/results.json"]
    test_filter = "(not test_engines or (cuda and llama)) and (not over_a_batch or 81)"
    command += ["-k", test_filter, "-p", "no:cacheprovider"]
    # pytest-benchmark times nothing if it detects xdist.
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    passed_files = {name.partition("::")[0] for name, test in results["tests"].items() if test["outcome"] == "passed"}
    assert passed_files == set(gpu_check.TEST_FILES)
    assert results["devices"] == ["Pretend GPU"]
    assert "pullback" in results["tests"]["benchmarks/test_whole_run.py::test_whole_run"]["by experiment"]


@requires_no_cuda
def test_process_with_fake_gpus_exits_cleanly_after_a_progress_bar():
    script = "import tqdm; from tests.helpers import fake_cuda; fake_cuda.install_fake_cuda(); list(tqdm.trange(2))"
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@requires_no_cuda
def test_unusable_gpu_raises_unless_the_cpu_is_requested_or_the_gpu_is_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_DEVICE_FILE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia0").touch()
    with pytest.raises(SetupError, match="Update the driver"):
        precision.choose_device(None)
    assert precision.choose_device("cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert precision.choose_device(None) == "cpu"


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        (
            "list(group.gather((1 // (group.rank - step), []) for step in (-1, 1, 5)))",
            "Rank 1 raised ZeroDivisionError",
        ),
        ("1 // (1 - group.rank), store.get('aa')", "Rank 1 raised ZeroDivisionError"),
        ("store.get(f'a{group.rank}')", "The ranks ask for different measurements"),
        ("group.rank and os._exit(9)", "Another rank was killed"),
    ],
    ids=["in a batch", "between batches", "mismatched requests", "killed"],
)
def test_error_in_one_rank_stops_the_others_with_a_message(expression, expected_message, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, "-c", RANK_SCRIPT, tmp_path, expression]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment | {"RANK": str(rank)})
        for rank in range(2)
    ]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert f"SetupError {expected_message}" in outputs[0]
    assert "gloo" not in outputs[0].partition("threads:")[2]
