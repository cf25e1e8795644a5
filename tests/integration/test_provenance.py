"""Tests that a report records its provenance, and that its recorded command reproduces it."""

import os
import re
import shlex
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

import graphicl
from graphicl.common.commit import get_commit
from graphicl.errors import SetupError
from graphicl.execution.settings import SMALL_MODEL, Settings
from graphicl.models import resolve_model_info
from graphicl.registry import get_registry
from graphicl.report.schema import Report
from tests.helpers.browser import open_page
from tests.helpers.cli import run_cli
from tests.helpers.models import build_tiny_model
from tests.helpers.paths import ROOT
from tests.helpers.processes import run_python

PUBLISHED_DIRECTORY = os.environ.get("GRAPHICL_PUBLISHED")
CUSTOM_PROFILE = 'extends = "smoke"\n[patching]\npairs = 5\n[graphs.grid]\ngenerator = "wheel_graph"\narguments = [12]'
OPTIONS_BY_SUBJECT = {
    "model": ["--model=model", "--profile=smoke", "-k", "learns-graph"],
    "learner": [
        "--model=reference:believer",
        "--profile=custom.toml",
        "--decide=20k",
        "-k",
        "patching.rises or learns",
    ],
    "published": [f"--model=published:{PUBLISHED_DIRECTORY}", "--profile=quick", "-k", "learns-graph"],
}


def read_estimates(report_directory):
    """Return (verdict, estimate, interval) by label, from the only report under `report_directory`."""
    (path,) = report_directory.glob("*/report.json")
    return {result.label: (result.verdict, result.estimate, result.interval) for result in Report.read(path).claims}


@pytest.mark.parametrize("subject", OPTIONS_BY_SUBJECT)
@pytest.mark.browser
def test_recorded_command_reproduces_the_estimates(subject, browser, tiny_llama, tmp_path):
    if subject == "published" and not PUBLISHED_DIRECTORY:
        pytest.skip("needs GRAPHICL_PUBLISHED")
    (tmp_path / "custom.toml").write_text(CUSTOM_PROFILE)
    shutil.copytree(tiny_llama, tmp_path / "model")
    run_cli(
        "check",
        *OPTIONS_BY_SUBJECT[subject],
        "--seed=3",
        "--save-baseline",
        "--store=a",
        "--report-dir=first",
        cwd=tmp_path,
    )
    (tmp_path / "custom.toml").unlink()
    page = open_page(browser, next(tmp_path.glob("first/*/report.html")))
    program, *command = shlex.split(page.inner_text("#command"))
    # A new interpreter has another hash seed.
    run_cli(*command, "--save-baseline", "--store=b", "--report-dir=second", cwd=tmp_path, new_interpreter=True)
    original = read_estimates(tmp_path / "first")
    reproduced = read_estimates(tmp_path / "second")
    assert (program, original.keys()) == ("graphicl", reproduced.keys())
    assert any(estimate for _, estimate, _ in original.values())
    for label, (verdict, estimate, interval) in original.items():
        assert reproduced[label] == (verdict, pytest.approx(estimate), pytest.approx(interval))
    assert f"Run on {datetime.now(UTC):%Y-%m}" in page.inner_text("body")
    commit = get_commit(ROOT / "graphicl")
    assert commit is None or commit[:40] in page.inner_text("body")
    if subject == "model":
        assert f"--revision={resolve_model_info(str(tiny_llama)).revision}" in command
    if subject == "published":
        assert "--profile=paper" in command
        assert "Kowalyshyn" in page.title()
        assert PUBLISHED_DIRECTORY not in page.title() + page.inner_text("h1")


@pytest.mark.parametrize(
    "paths", [["claims/graph_learning/test_patching.py", "examples/induction"], ["examples/induction"]]
)
def test_recorded_command_selects_the_same_claims_as_pytest_paths(paths, tmp_path, shared_store):
    options = [f"--store={shared_store}", "--baseline=none"]
    pytest_options = ["--model=reference:induction", "--profile=smoke", f"--report-dir={tmp_path}/first", *options]
    run_python("-m", "pytest", *paths, *pytest_options, cwd=ROOT)
    command = Report.read(next(tmp_path.glob("first/*/report.json"))).command
    run_python("-m", "graphicl", *command[1:], *options, f"--report-dir={tmp_path}/second", cwd=ROOT)
    assert read_estimates(tmp_path / "first") == read_estimates(tmp_path / "second")


@pytest.mark.network
def test_revision_pins_the_commit_and_rejects_modified_files(tiny_llama, tmp_path):
    model_directory = shutil.copytree(tiny_llama, tmp_path / "model")
    command = graphicl.check(
        graphicl.load(model_directory, profile="smoke", store=tmp_path), "behaviour.learns"
    ).report.command
    revision_option = next(argument for argument in command if "--revision" in argument)
    settings = Settings("smoke", store=tmp_path, revision=revision_option.removeprefix("--revision="))
    assert settings.open_study(str(model_directory)).model.revision == settings.revision
    build_tiny_model("llama", seed=1).save_pretrained(model_directory)
    with pytest.raises(SetupError, match="Restore the files"):
        settings.open_study(str(model_directory))
    commit = resolve_model_info(SMALL_MODEL).revision
    assert Settings("smoke", revision=commit).open_study(f"{SMALL_MODEL}@no-such-branch").model.revision == commit


def test_get_commit_ignores_the_repository_around_a_virtualenv(tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "First"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)
    for package in ("graphicl", ".venv/site-packages/graphicl"):
        (tmp_path / package).mkdir(parents=True)
    assert re.fullmatch("[0-9a-f]{40}", get_commit(tmp_path / "graphicl"))
    assert get_commit(tmp_path / ".venv/site-packages/graphicl") is None


@pytest.mark.parametrize("name", ["CITATION.cff", "references.bib"])
def test_citation_file_lists_every_paper(name):
    citations = re.sub("[{}]", "", (ROOT / name).read_text(encoding="utf-8"))
    papers = get_registry().papers
    assert [paper.title for paper in papers if paper.title not in citations or paper.arxiv not in citations] == []
