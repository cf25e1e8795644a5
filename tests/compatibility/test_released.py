"""Tests that each release's saved files still load and its documented examples still run. The data is in released/."""

import json
import runpy
import shutil
import tomllib

import pytest

from graphicl.comparison.run_comparison import Comparison
from graphicl.execution.settings import SMALL_MODEL
from graphicl.profile import load_profile
from graphicl.report.output_directory import read_run, redraw_run, write_run_directory
from graphicl.report.schema import Report
from graphicl.store.disk import Store
from tests.helpers.cli import run_cli
from tests.helpers.paths import RELEASED, ROOT, SECOND_RELEASE


def is_superset(current, released):
    """Return True if `current` recursively contains every key and value of `released`. Extra dict keys are allowed."""
    if isinstance(released, dict):
        return all(key in current and is_superset(current[key], value) for key, value in released.items())
    if isinstance(released, list):
        return all(map(is_superset, current, released)) and len(current) == len(released)
    return current == released


@pytest.mark.parametrize("release", [RELEASED, SECOND_RELEASE], ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["report.json", "baseline.json"])
def test_released_report_loads_without_data_loss(name, release):
    assert is_superset(json.loads(Report.read(release / name).to_json()), json.loads((release / name).read_bytes()))


def test_second_release_run_is_drawn_with_all_its_tables(tmp_path):
    directory = shutil.copytree(SECOND_RELEASE, tmp_path / "run")
    saved_tables = json.loads((directory / "tables.json").read_bytes())
    assert is_superset(json.loads(read_run(directory)[1].model_dump_json()), saved_tables)
    assert redraw_run(directory) == directory
    assert {path.stem for path in directory.glob("tables/*.csv")} == {"claims", *saved_tables["tables"]}
    comparison = Comparison.from_paths([directory, directory / "baseline.json", RELEASED])
    assert "behaviour.learns-graph[grid]" in comparison.render_page()


@pytest.mark.network
def test_second_release_programs_run(monkeypatch, shared_store):
    monkeypatch.setattr("graphicl.store.disk.user_cache_path", lambda _: shared_store)
    variables = runpy.run_path(str(SECOND_RELEASE / "edits.py"))
    logit_difference = variables["paris"] - variables["rome"]
    assert logit_difference[0] > 1 > -1 > logit_difference[-1]
    assert runpy.run_path(str(SECOND_RELEASE / "in_memory.py"))["checked"].table["estimate"].min() > 0.05


def test_second_release_claim_task_and_baseline_run(tmp_path, shared_store):
    shutil.copytree(SECOND_RELEASE, tmp_path / "own", ignore=shutil.ignore_patterns("edits.py", "in_memory.py"))
    options = ["--profile=own/hours.toml", "--baseline=own/baseline.json", f"--store={shared_store}"]
    run_cli("check", "own", "--model=reference:induction", "-k", "induction.", *options, cwd=tmp_path)
    output = run_cli("check", "--model=reference:geometer", "-k", "manifold.isometry[hours]", *options, cwd=tmp_path)
    assert "1 passed" in output


def test_first_release_run_is_redrawn_overwritten_and_compared(tmp_path):
    directory = shutil.copytree(RELEASED, tmp_path / "run")
    (directory / "figures").mkdir()
    for name in ("report.md", "figures/paths.png"):
        (directory / name).write_text("As 0.1.0 drew it")
    (directory / ".written").write_text("paths.png\nreport.md")
    assert redraw_run(directory) == directory
    assert len(list(directory.glob("figures/*.png"))) == 8
    assert "As 0.1.0" not in (directory / "report.md").read_text(encoding="utf-8")
    assert write_run_directory(directory, *read_run(directory)) == (directory, [])
    assert (
        "behaviour.learns-graph[grid]" in Comparison.from_paths([directory, RELEASED / "baseline.json"]).render_page()
    )


def test_released_chunk_loads(tmp_path):
    key = "ab" * 32
    directory = tmp_path / "format-1" / "ab"
    directory.mkdir(parents=True)
    (directory / f"{key}.safetensors").write_bytes(bytes.fromhex((RELEASED / "chunk.hex").read_text()))
    assert Store(tmp_path).get(key)["accuracy"].tolist() == [0.25, 0.5]


@pytest.mark.parametrize("name", ["every-key.toml", "wheel.toml"])
def test_released_profile_loads_with_its_values(name):
    released_values = tomllib.loads((RELEASED / name).read_text(encoding="utf-8"))
    released_values.pop("extends", None)
    assert is_superset(load_profile(str(RELEASED / name)).to_content(), released_values)


@pytest.mark.network
def test_first_release_examples_run_and_match_the_baseline(tmp_path, monkeypatch, shared_store):
    """The baseline was measured in bfloat16, so a machine without bfloat16 also tests a change of dtype."""
    shutil.copytree(RELEASED, tmp_path / "my_claims", ignore=shutil.ignore_patterns("*.json", "api.py"))
    (tmp_path / "reports/baselines").mkdir(parents=True)
    shutil.copy(RELEASED / "baseline.json", tmp_path / "reports/baselines/HuggingFaceTB--SmolLM2-135M.smoke.json")
    options = ["--profile=smoke", "-k", "mine. or patching.rises", f"--store={shared_store}", f"--model={SMALL_MODEL}"]
    output = run_cli("check", "my_claims", *options, cwd=tmp_path)
    assert "baseline: HuggingFaceTB--SmolLM2-135M.smoke.json" in output
    assert "Not compared, because the baseline lacks them: mine.early-patch-is-partial\n" in output
    monkeypatch.setattr("graphicl.store.disk.user_cache_path", lambda _: shared_store)
    assert 0.5 < runpy.run_path(str(RELEASED / "api.py"))["estimate"].value < 1.5


def test_comparison_does_not_report_a_redefined_claim_as_changed():
    comparison = Comparison.from_paths([RELEASED, ROOT / "reports/baselines/HuggingFaceTB--SmolLM2-135M.quick.json"])
    changes = [label for findings in comparison.group_findings().values() for label, _ in findings]
    assert "geometry.orthogonal-subspaces" in comparison.list_cautions()[-1]
    assert not any("geometry.orthogonal-subspaces" in change for change in changes)
