"""Tests that user-defined experiments and tasks support the same features as built-in ones."""

import re
import shutil

import pytest

import graphicl
from graphicl.errors import SetupError
from graphicl.report.output_directory import read_run, redraw_run
from tests.helpers.claim_factories import build_claim_source, read_reports
from tests.helpers.cli import run_cli
from tests.helpers.doc_examples import read_code_blocks
from tests.helpers.paths import ROOT

EXAMPLES = ROOT / "examples"
CUSTOM_EXPERIMENTS = """
import pandas as pd
import graphicl
from graphicl.figures import Drawing, panels

def draw_lift(lift):
    return Drawing("Lift at " + " and ".join(lift), "", panels(1, 1, 2, 2)[0])

@graphicl.experiment(sizes={"prompts": 3, "length": 600})
def surprise(study, sizes, word):
    return study.outputs([[3 + index] * sizes.length for index in range(sizes.prompts)], [word])[:, 0, 0]

@graphicl.experiment(figure=draw_lift)
def lift(surprise, learning):
    return pd.DataFrame({"lift": surprise - surprise.min() + learning["accuracy"].mean()})

@claim("made.lifts", control="reference:copier")
@pytest.mark.parametrize("word", ["apple", "bird"])
def test_lifts(lift, word, expect):
    expect(near(5 + len(lift) + lift["lift"].min(), 0.1), Above(0))
"""


def test_custom_experiment_supports_store_control_profile_section_and_figure(check, pytester):
    pytester.makefile(".toml", custom='extends = "smoke"\n[surprise]\nprompts = 4')
    source = CUSTOM_EXPERIMENTS + build_claim_source("dependent", 2, "@requires(test_lifts)")
    check(source, "--profile=custom.toml", "-k", "dependent").assert_outcomes(passed=1, deselected=2)
    check(source, "--profile=custom.toml").assert_outcomes(passed=3)
    (report,) = read_reports(pytester)
    assert (report["profile"]["surprise"], report["cost"]["prompts"]) == ({"prompts": 4, "length": 511}, 0)
    assert 9 < report["claims"][0]["estimate"] < 9.1 < 9.5 < report["claims"][0]["control"]["estimate"]
    (run_directory,) = pytester.path.glob("reports/runs/*")
    assert {"lift-apple", "lift-bird"} <= set(read_run(run_directory)[1].tables)
    assert "Lift at apple and bird" in (run_directory / "report.html").read_text(encoding="utf-8")


def test_unknown_key_in_a_custom_section_is_reported(check, pytester):
    pytester.makefile(".toml", custom='extends = "smoke"\n[surprise]\nprompt = 4')
    stderr = check(CUSTOM_EXPERIMENTS, "--profile=custom.toml").stderr.str()
    assert "at surprise.prompt: there is no such key. The nearest is `prompts`" in stderr


def test_declaration_error_prints_no_traceback(check):
    output = check("import graphicl\n@graphicl.experiment\ndef patching(study): ...").stdout.str()
    assert "'patching' cannot be declared" in output
    assert "graphicl/registry" not in output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def expect(study): ...", "graphicl uses that name"),
        ("def heads(study): ...", "another has the table 'heads'"),
        ("def mine(sizes): ...", "takes `sizes` and has none"),
    ],
)
def test_invalid_declaration_is_rejected(declarations, source, message):
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    function_name = source.removeprefix("def ").partition("(")[0]
    with pytest.raises(SetupError, match=message):
        graphicl.experiment(table=dict)(namespace[function_name])


def test_experiment_can_be_declared_and_redefined_after_loading_a_study(declarations, tmp_path):
    study = graphicl.load("reference:copier", profile="smoke", store=tmp_path)
    for row_count in (2, 3):

        @graphicl.experiment(sizes={"count": row_count})
        def first_walks(learning, sizes):
            """Return the first rows."""
            return learning[: sizes.count]

        assert (len(study.first_walks()), study.first_walks.__doc__) == (row_count, "Return the first rows.")


def test_example_paper_supports_plan_witness_and_redraw_without_its_code(tmp_path):
    shutil.copytree(EXAMPLES / "induction", tmp_path / "induction")
    selection = ["induction", "-k", "induction."]
    model_options = ["--model=reference:induction", "--profile=smoke"]
    assert re.search(r"copying +16 +784 +0", run_cli("plan", *selection, *model_options, cwd=tmp_path))
    assert "3 of 3 verdicts are right" in run_cli("witness", *selection, cwd=tmp_path)
    run_cli("check", *selection, *model_options, "--store=store", cwd=tmp_path)
    run_directory = tmp_path / "reports/runs/reference--induction"
    assert read_run(run_directory)[0].cost.tokens == 784
    page = (run_directory / "report.html").read_bytes()
    assert (redraw_run(run_directory) / "report.html").read_bytes() == page
    assert (run_directory / "figures/copying.png").is_file()


def test_documented_family_is_sampled_alongside_single_witnesses(tmp_path):
    source = (EXAMPLES / "induction/test_induction.py").read_text(encoding="utf-8")
    (family_source,) = (block for block in read_code_blocks("extending.md", "python") if "Family.of" in block)
    source = source.replace("\n\n@claim(", f"\n{family_source}\n@claim(")
    for role, status, summary in (("true", 0, "6 of 6"), ("nearest", 1, "3 of 6")):
        (tmp_path / "test_family.py").write_text(source.replace(f"{role}=[", f"{role}=[CIRCUITS, "), encoding="utf-8")
        output = run_cli("witness", "test_family.py", "-k", "induction.", "--members=3", cwd=tmp_path, status=status)
        assert f"{summary} verdicts are right" in output
    assert "false member: induction circuits (gain=" in output


def test_witness_command_fails_on_a_wrong_verdict(tmp_path):
    source = (EXAMPLES / "induction/test_induction.py").read_text(encoding="utf-8")
    (tmp_path / "test_lax.py").write_text(source.replace("Above(2)", "Above(-1)"), encoding="utf-8")
    assert "1 of 3 verdicts are right" in run_cli("witness", "test_lax.py", "-k", "induction.", cwd=tmp_path, status=1)


def test_example_task_runs_every_manifold_steering_claim(tmp_path):
    options = [f"--profile={EXAMPLES / 'hours.toml'}", "--model=reference:geometer", "--store=store", "--save-baseline"]
    run_cli("check", *options, "-k", "hours or next-month", cwd=tmp_path)
    report, saved_tables = read_run(tmp_path / "reports/runs/reference--geometer")
    hour_results, month_results = (
        {result.id: result for result in report.claims if result.params["task"] == task}
        for task in ("hours", "next-month")
    )
    assert (set(hour_results), len(hour_results)) == (set(month_results), 10)
    verdicts = {hour_results[f"manifold.{name}"].verdict for name in ("knows-task", "isometry", "natural-steering")}
    assert verdicts == {"supported"}
    assert {"scaling-hours", "paths-hours"} <= set(saved_tables.tables)
