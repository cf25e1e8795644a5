"""End-to-end tests of the graphicl command and the pytest plugin, run in subprocesses."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import graphicl
from graphicl.cli import measure_command
from graphicl.errors import SetupError
from graphicl.evaluation.cases import collect_cases
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.execution.distributed import choose_rank_device
from graphicl.execution.dry_run import DryRunRunner, run_dry, tabulate_usage
from graphicl.report.schema import Report
from tests.helpers.cli import GRAPHICL_COMMAND, run_cli
from tests.helpers.paths import ROOT
from tests.helpers.processes import ForkedProcess

# A random model learns nothing, so the paper's claims would fail their precondition. These claims have none.
CUSTOM_CLAIMS = """
import pytest
from graphicl.estimators.estimate import mean_estimate
from graphicl.plugin import claim
from graphicl.verdict import Between

@claim("custom.steering")
@pytest.mark.parametrize("alpha", [1, 2, 5])
def test_custom_steering(learning, steering, alpha, expect):
    expect(mean_estimate(steering[steering.alpha == alpha].groupby("pair").edited.mean(), "pairs"), Between(-99, 99))
"""


def read_report(directory):
    """Return the report of the only subject in the report directory `directory`."""
    (path,) = directory.glob("*/report.json")
    return Report.read(path)


def read_estimates(directory):
    """Return the estimates in the only report under `directory`."""
    return [result.estimate for result in read_report(directory).claims]


@pytest.fixture(scope="module")
def custom_claim_runs(tmp_path_factory, tiny_llama):
    """Return a function that starts pytest on `CUSTOM_CLAIMS`, and the report directory of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("custom")
    (directory / "test_custom.py").write_text(CUSTOM_CLAIMS)
    (directory / "long.toml").write_text('extends = "smoke"\n[steering]\npairs = 100\ntraining_contexts = 100')
    command = ["-m", "pytest", "-p", "graphicl.plugin", directory, f"--model={tiny_llama}", "--device=cpu"]

    def start_run(output_directory, *options, reports="reports", profile=directory / "long.toml", max_file_bytes=None):
        """Start pytest with its store and `reports` under `output_directory`, and return the process."""
        path_options = [f"--store={output_directory}/store", f"--report-dir={output_directory}/{reports}"]
        return ForkedProcess(
            *command, *path_options, f"--profile={profile}", *options, cwd=directory, max_file_bytes=max_file_bytes
        )

    assert start_run(directory).wait() == 0
    return start_run, directory / "reports"


def wait_for_chunks(process, store, chunk_count):
    """Block until `store` has `chunk_count` chunks. Fail if `process` exits first."""
    while len(list(store.rglob("*.safetensors"))) < chunk_count:
        assert process.poll() is None, process.stdout + process.stderr
        time.sleep(0.02)


def test_killed_and_interrupted_runs_resume_to_the_same_estimates(custom_claim_runs, tmp_path):
    start_run, uninterrupted_reports = custom_claim_runs
    for stop_signal, chunk_count, expected_status in (
        (signal.SIGKILL, 40, -9),
        (signal.SIGINT, 230, pytest.ExitCode.INTERRUPTED),
    ):
        process = start_run(tmp_path)
        wait_for_chunks(process, tmp_path / "store", chunk_count)
        os.kill(process.pid, stop_signal)
        assert process.wait() == expected_status
    assert start_run(tmp_path).wait() == 0
    assert read_estimates(tmp_path / "reports") == pytest.approx(read_estimates(uninterrupted_reports), abs=1e-4)
    assert 0 < read_report(tmp_path / "reports").cost.prompts <= 2 * (100 - 10)


def test_full_disk_prints_one_error_and_keeps_stored_chunks(custom_claim_runs, tmp_path):
    start_run, uninterrupted_reports = custom_claim_runs
    file_size_limit = max(path.stat().st_size for path in uninterrupted_reports.parent.rglob("*.safetensors")) - 1
    process = start_run(tmp_path, max_file_bytes=file_size_limit)
    process.wait()
    output = process.stdout + process.stderr
    assert (process.returncode, output.count("Make room there")) == (pytest.ExitCode.USAGE_ERROR, 1), output
    assert not list(tmp_path.rglob("*.partial"))
    assert start_run(tmp_path).wait() == 0
    assert read_estimates(tmp_path / "reports") == pytest.approx(read_estimates(uninterrupted_reports), abs=1e-4)
    assert 0 < read_report(tmp_path / "reports").cost.prompts < read_report(uninterrupted_reports).cost.prompts


def test_concurrent_runs_and_workers_share_a_store_without_duplicate_work(custom_claim_runs, tmp_path):
    start_run, uninterrupted_reports = custom_claim_runs
    processes = [start_run(tmp_path, reports="plain"), start_run(tmp_path, "-n", "2", reports="workers")]
    assert [process.wait() for process in processes] == [0, 0]
    for name in ("plain", "workers"):
        assert read_estimates(tmp_path / name) == pytest.approx(read_estimates(uninterrupted_reports), abs=1e-4)
    prompt_count = sum(read_report(tmp_path / name).cost.prompts for name in ("plain", "workers"))
    assert prompt_count == read_report(uninterrupted_reports).cost.prompts


def test_workers_print_a_usage_error_once(custom_claim_runs, tmp_path):
    start_run, _ = custom_claim_runs
    process = start_run(tmp_path, "-n", "2", profile="fast")
    process.wait()
    output = process.stdout + process.stderr
    assert (process.returncode, output.count("Cannot read the profile")) == (pytest.ExitCode.USAGE_ERROR, 1), output


def test_two_ranks_write_one_store_that_matches_a_single_process(tmp_path):
    options = ["--model=reference:believer", "--model=reference:geometer", "--profile=smoke", "--device=cpu"]
    # Every rank repeats each curve fit, so of the claims that fit curves, only `ring-first` is selected.
    options += ["-k", "not behaviour. or behaviour.learns-graph or behaviour.ring-first"]
    # Each rank gets a separate store, as on two machines. Only rank 0 may write to its store.
    launcher_command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={20000 + os.getpid() % 9999}",
        "--no-python",
    ]
    rank_command = ["sh", "-c", 'exec "$@" --store=store$RANK', "sh", *GRAPHICL_COMMAND, "measure", *options]
    process = subprocess.run(
        [*launcher_command, *rank_command],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "measured 0 prompts" not in process.stdout
    assert not (tmp_path / "store1").exists()
    for model, measure in (
        ("believer", lambda study: study.steering()["edited"]),
        ("geometer", lambda study: study.paths("grid").energies["linear"]),
    ):
        distributed_study, single_process_study = (
            graphicl.load(f"reference:{model}", profile="smoke", store=tmp_path / name) for name in ("store0", "alone")
        )
        np.testing.assert_allclose(measure(distributed_study), measure(single_process_study), atol=1e-5)
        assert distributed_study.runner.cost.prompts == 0


@pytest.mark.parametrize("model", ["tiny", "reference:geometer"])
def test_planned_usage_equals_actual_usage(model, tiny_llama, tmp_path):
    name, profile = (str(tiny_llama), "smoke") if model == "tiny" else (model, "quick")
    study = graphicl.load(name, profile=profile, device="cpu", store=tmp_path)
    paper = "graph_learning" if model == "tiny" else "manifold_steering"
    evaluator = ClaimEvaluator(study)
    cases = list(collect_cases(f"graphicl.claims.{paper}"))
    # Exclude the pullback: its optimiser may stop early, so its cost cannot be planned exactly.
    experiments = [experiment for case in cases for experiment in evaluator.list_all_experiments(case)]
    requests = [(name, parameters) for name, parameters in experiments if name != "pullback"]
    dry_run_study, dry_run_warnings = run_dry(DryRunRunner.from_runner(study.runner), requests)
    assert (dry_run_warnings, study.runner.cost.prompts, list(tmp_path.iterdir())) == ([], 0, [])
    evaluator.request_experiments(cases)
    for name, parameters in requests:
        study.run(name, **parameters)
    planned_usage = tabulate_usage(dry_run_study).drop(columns="model_seconds")
    actual_usage = tabulate_usage(study).drop(columns="model_seconds")
    assert planned_usage.equals(actual_usage)
    assert actual_usage.sum().to_dict().items() <= vars(study.runner.cost).items()
    assert len(tabulate_usage(study)) >= 6


def test_plan_and_measure_accept_a_claim_selection(tmp_path):
    options = ["--model=reference:believer", "--profile=smoke", "-k", "patching.rises"]
    plan_output = run_cli("plan", *options, cwd=tmp_path)
    assert re.findall(r"^(\w+) +\d+ ", plan_output, re.M) == ["learning", "patching", "total"]
    prompt_count, token_count, replay_count = re.search(r"total +(.*)", plan_output)[1].split()
    measure_output = run_cli("measure", *options, "--store=.", cwd=tmp_path)
    assert f"{prompt_count} prompts, {token_count} tokens and {replay_count} edits" in measure_output


def test_check_after_measure_runs_no_prompts(tmp_path):
    options = ["--model=reference:believer", "--profile=smoke", "--store=store"]
    run_cli("measure", *options, cwd=tmp_path, new_interpreter=True)  # The keys must not depend on the hash seed.
    measured_chunks = set(tmp_path.glob("store/format-1/*/*"))
    run_cli("check", *options, "--save-baseline", cwd=tmp_path)
    new_chunks = set(tmp_path.glob("store/format-1/*/*")) - measured_chunks
    assert len(new_chunks) == 1, "only the parameter count is new, and no control is measured"
    assert read_report(tmp_path / "reports/runs").cost.prompts == 0


def test_missing_report_prints_a_one_line_error(tmp_path):
    assert run_cli("compare", "nowhere", cwd=tmp_path, status=4).count("\n") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "nonsense",
        "plan --seed=1 --seed=2",
        "measure --model=",
        "witness --members=x",
        "store --prune",
        "report",
        "compare a b --color",
        "plan @absent.txt",
    ],
)
def test_usage_error_exits_4(arguments, tmp_path):
    assert "Traceback" not in run_cli(*arguments.split(), cwd=tmp_path, status=4)


def test_plan_reads_options_from_a_file_and_continues_after_a_missing_model(tmp_path):
    lines = ["--model=reference:absent", "--model=reference:believer", "", "--profile=smoke", "-k", "patching.rises"]
    (tmp_path / "args.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    output = run_cli("plan", "@args.txt", cwd=tmp_path, status=4)
    assert "reference:believer (cpu, float32, profile smoke)" in output
    assert "There is no learner 'reference:absent'" in output


def test_world_size_without_a_rank_is_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert not measure_command._is_distributed()
    monkeypatch.setenv("RANK", "5")
    with pytest.raises(SetupError, match="MASTER_ADDR is not"):
        measure_command._is_distributed()
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert choose_rank_device("cuda") == "cuda:1"


def test_help_imports_no_heavy_library():
    code = "import sys, graphicl.cli; sys.exit(bool({'numpy', 'pytest', 'torch', 'rich'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_installed_wheel_runs_claims_and_ignores_local_pytest_configuration(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={tmp_path}/site", source],
        check=True,
        capture_output=True,
    )
    installed_package = tmp_path / "site" / "graphicl"
    directory = tmp_path / "elsewhere"
    for source_path, installed_path in (("graphicl", ""), ("claims", "claims"), ("reports/baselines", "baselines")):
        files = [
            path.relative_to(source / source_path)
            for path in (source / source_path).rglob("*.*")
            if "__pycache__" not in path.parts
        ]
        assert [path for path in files if not (installed_package / installed_path / path).exists()] == []
    assert "pytest11" not in next(installed_package.parent.glob("*.dist-info/entry_points.txt")).read_text()
    directory.mkdir()
    (directory / "conftest.py").write_text("raise SystemExit(9)")
    (directory / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    shutil.copytree(ROOT / "examples/induction", directory / "induction")
    options = ["--model=reference:believer", "--model=reference:copier", "--profile=smoke", "--store=store"]
    command = [
        *GRAPHICL_COMMAND,
        "check",
        "induction",
        *options,
        "-k",
        "patching.late-layer or induction.",
        "--save-baseline",
    ]
    environment = os.environ | {"PYTHONPATH": str(installed_package.parent), "PYTEST_ADDOPTS": "--no-such-option"}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for learner, verdict in (("believer", "contradicted"), ("copier", "supported")):
        late_layer_result, custom_result = Report.read(
            directory / f"reports/runs/reference--{learner}/report.json"
        ).claims
        assert (late_layer_result.verdict, custom_result.verdict, custom_result.control.verdict) == (
            "supported",
            verdict,
            "supported",
        )
