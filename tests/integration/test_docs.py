"""Tests that run the examples in the docs verbatim."""

import re
import shlex

from graphicl.report.schema import Report
from tests.helpers.cli import run_cli
from tests.helpers.doc_examples import read_code_blocks
from tests.helpers.paths import RELEASED, ROOT, SECOND_RELEASE
from tests.helpers.processes import run_python


def test_custom_claim_is_reported_with_builtin_claims(tmp_path):
    (tmp_path / "my_claims").mkdir()
    (tmp_path / "my_claims/test_early_patch.py").write_text(
        read_code_blocks("extending.md", "python")[0], encoding="utf-8"
    )
    run_cli(
        *shlex.split(read_code_blocks("extending.md", "sh")[0])[1:],
        "--model=reference:believer",
        "--store=store",
        cwd=tmp_path,
    )
    results = Report.read(tmp_path / "reports/runs/reference--believer/report.json").results_by_label
    assert set(results) == {
        "mine.early-patch-is-partial[14]",
        "mine.early-patch-is-partial[16]",
        "patching.rises-with-depth",
    }
    assert results["mine.early-patch-is-partial[16]"].control.verdict == "supported"


def test_python_examples_match_the_released_scripts():
    code_blocks = read_code_blocks("extending.md", "python") + read_code_blocks("interventions.md", "python")
    for path in (RELEASED / "api.py", SECOND_RELEASE / "edits.py", SECOND_RELEASE / "in_memory.py"):
        assert path.read_text(encoding="utf-8") in code_blocks


def test_measurement_function_example_runs(tiny_llama, tmp_path):
    source = read_code_blocks("interventions.md", "python")[1]
    tiny_source = source.replace('"HuggingFaceTB/SmolLM2-135M"', f"{str(tiny_llama)!r}, store='store'")
    tiny_source = tiny_source.replace("block=20", "block=2").replace('"Paris"', '"apple"')
    process = run_python("-c", tiny_source, cwd=tmp_path)
    assert len(re.findall(r"[1-9]\d*\.\d|0\.\d*[1-9]", process.stdout)) == 2, process.stderr


def test_profile_example_runs(tmp_path):
    (tmp_path / "wheel.toml").write_text(read_code_blocks("profiles.md", "toml")[0], encoding="utf-8")
    output = run_cli(
        *shlex.split(read_code_blocks("profiles.md", "sh")[0].splitlines()[0])[1:],
        "--model=reference:copier",
        cwd=tmp_path,
    )
    assert "wheel in the grid's place" in output


def test_relative_links_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [target for target in targets if not (page.parent / target).exists()] == []
