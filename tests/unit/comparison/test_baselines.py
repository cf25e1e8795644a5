"""The baseline check fails when an estimate changes, and passes when only the seed or a name's spelling changes."""

import os
import shutil
import subprocess
import sys
from itertools import permutations

import pytest
import yaml

from graphicl.comparison.baselines import is_same_subject
from graphicl.report.schema import Report, SubjectRecord
from tests.helpers.claim_factories import build_claim_source
from tests.helpers.paths import ROOT
from validation import false_positive_rate

# A claim that is always supported, so that a run has a decided result and can be saved as a baseline.
ANCHOR_CLAIM = build_claim_source("anchor", 5)


def build_source_without_interval(value, region="Above(0)"):
    """Return the source of ANCHOR_CLAIM and of a claim whose estimate has no interval."""
    source = build_claim_source("it", value, region=region)
    return ANCHOR_CLAIM + source.replace(f"near({value}, 1)", f"Estimate({value}, None, 2, 'walks')")


def find_baseline_path(pytester):
    """Return the path of the only saved baseline."""
    (path,) = pytester.path.glob("reports/baselines/*.json")
    return path


@pytest.mark.parametrize(
    ("baseline_value", "current_value", "outcome"),
    [
        (-2, -2, "xfailed"),
        (-2, -9, "failed"),
        (-2, 2, "failed"),
        (2, 9, "failed"),
        (2, 3, "passed"),
        (2, 0.5, "failed"),
        (1.1, 0.9, "skipped"),
        (-0.9, -1.1, "xfailed"),
    ],
)
def test_changed_estimate_fails_regardless_of_verdict(check, baseline_value, current_value, outcome):
    assert check(ANCHOR_CLAIM + build_claim_source("it", baseline_value), "--save-baseline").ret == 0
    check(build_claim_source("it", current_value)).assert_outcomes(**{outcome: 1})


def test_failure_message_has_both_estimates_and_their_difference(check):
    check(ANCHOR_CLAIM + build_claim_source("it", 0.749, half_width=0.007), "--save-baseline")
    output = check(build_claim_source("it", 0.115, half_width=0.007), "--seed=1").stdout.str()
    # Each has a standard error of 0.007 / t(0.975, 7), and the two results share the 5%: t(0.9875, 14) is 2.51.
    assert (
        "made.it has changed from 0.749 [0.742, 0.756] to 0.115 [0.108, 0.122]: a difference of -0.634, with the 97.5% "
        "interval [-0.645, -0.623]"
    ) in output


@pytest.mark.parametrize(
    ("dtype", "seed", "skip_reason"),
    [
        ("float32", 0, None),
        ("float32", 1, "the run differs from the baseline's in more than the model"),
        ("bfloat16", 0, "half precision rounds otherwise from one machine or batch to the next"),
        ("float16", 0, "half precision rounds otherwise from one machine or batch to the next"),
    ],
)
def test_estimate_without_interval_is_compared_only_on_the_same_samples_in_float32(check, dtype, seed, skip_reason):
    check(build_source_without_interval(2), "--save-baseline", f"--dtype={dtype}")
    result = check(build_source_without_interval(3), f"--dtype={dtype}", f"--seed={seed}")
    outcome = "skipped" if skip_reason else "failed"
    result.assert_outcomes(passed=1, **{outcome: 1})
    expected_message = (
        f"they have no interval, and {skip_reason}: made.it" if skip_reason else "made.it has changed from 2 to 3"
    )
    assert expected_message in " ".join(result.stdout.str().split())


def test_changed_region_fails(check):
    check(build_claim_source("it", 2), "--save-baseline")
    result = check(build_claim_source("it", 2, region="Above(4)"))
    result.assert_outcomes(failed=1)
    assert "Its region has changed from > 0 to > 4" in result.stdout.str()


@pytest.mark.parametrize("seed", [0, 1])
def test_changed_region_fails_when_the_estimate_is_not_comparable(check, seed):
    check(build_source_without_interval(2), "--save-baseline", "--dtype=bfloat16")
    result = check(build_source_without_interval(2, "Above(4)"), "--dtype=bfloat16", f"--seed={seed}")
    result.assert_outcomes(passed=1, failed=1)
    assert "Its region has changed from > 0 to > 4" in result.stdout.str()


def test_uncompared_results_are_listed_and_their_contradictions_fail(check):
    check(ANCHOR_CLAIM + build_claim_source("revised", -2), "--save-baseline")
    result = check(
        ANCHOR_CLAIM + build_claim_source("revised", -2, claim_options="revision=2") + build_claim_source("new", 2)
    )
    result.assert_outcomes(passed=2, failed=1)
    output = " ".join(result.stdout.str().split())
    assert "the baseline has another revision of their definition: made.revised" in output
    assert "the baseline lacks them: made.new" in output


@pytest.mark.parametrize(
    ("baseline_value", "current_value", "failure_count"), [(0.1, -0.1, 0), (-0.1, 0.1, 0), (2, -2, 1), (-2, 2, 1)]
)
def test_applicability_change_is_judged_by_the_precondition(check, baseline_value, current_value, failure_count):
    dependent_source = build_claim_source("dependent", 2, "@requires(test_able)")
    check(ANCHOR_CLAIM + build_claim_source("able", baseline_value) + dependent_source, "--save-baseline")
    result = check(build_claim_source("able", current_value) + dependent_source, "-k", "dependent")
    assert result.parseoutcomes().get("failed", 0) == failure_count


def test_saving_a_new_revision_drops_the_results_of_the_old_revision(check, pytester):
    parametrized_source = build_claim_source("it", 2, decorators='@pytest.mark.parametrize("criterion", ["AIC"])')
    check(ANCHOR_CLAIM + parametrized_source.replace("expect):", "criterion, expect):"), "--save-baseline")
    assert set(Report.read(find_baseline_path(pytester)).results_by_label) == {"made.anchor", "made.it[AIC]"}
    check(build_claim_source("it", 2, claim_options="revision=2"), "--save-baseline")
    assert set(Report.read(find_baseline_path(pytester)).results_by_label) == {"made.anchor", "made.it"}


def test_saving_a_subset_keeps_other_results_and_their_seeds(check, pytester):
    source = build_claim_source("first", -2) + build_claim_source("second", -2)
    check(source, "--save-baseline", "-k", "first")
    check(source, "--save-baseline", "-k", "second", "--seed=7")
    baseline = Report.read(find_baseline_path(pytester))
    assert [baseline.seed, *(baseline.get_origin(label).seed for label in baseline.results_by_label)] == [0, 0, 7]
    check(source).assert_outcomes(xfailed=2)
    for option, header in (
        ("--baseline=none", "none, as asked"),
        ("--profile=quick", "none for this model and profile"),
    ):
        result = check(source, option)
        result.assert_outcomes(failed=2)
        assert f"\nbaseline: {header}" in result.stdout.str().partition("claims on")[0]
    check(source, "--save-baseline", "--seed=7")
    baseline = Report.read(find_baseline_path(pytester))
    assert baseline.seed == 7
    assert baseline.other_origins == {}


@pytest.mark.parametrize("value", [0.5, "float('nan')"], ids=["inconclusive", "error"])
def test_inconclusive_or_errored_run_saves_no_baseline(check, pytester, value):
    check(build_claim_source("it", 2), "--save-baseline")
    original_content = find_baseline_path(pytester).read_bytes()
    assert check(build_claim_source("it", value), "--save-baseline").ret == 1
    assert find_baseline_path(pytester).read_bytes() == original_content


def test_local_model_keeps_its_baseline_across_path_spellings_and_weight_changes(check, pytester, tiny_llama):
    model_directory = shutil.copytree(tiny_llama, pytester.path / "ckpt")
    (pytester.path / "link").symlink_to(model_directory)
    check(build_claim_source("it", 2), "--save-baseline", models=["ckpt"])
    (model_directory / "model.safetensors").touch()
    for spelling in ("ckpt/", "./ckpt", model_directory, "link", f"../{pytester.path.name}/ckpt"):
        check(build_claim_source("it", 9), models=[spelling]).assert_outcomes(failed=1)
    assert Report.read(find_baseline_path(pytester)).subject.folder == "ckpt", "the path must be relative"
    assert {path.name for path in pytester.path.glob("reports/runs/*")} == {"ckpt", "link"}


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [
        ("a/b@main", "first", True),
        ("A/B", "first", True),
        ("a/b@v1", "first", True),
        ("a/b", "later", True),
        ("a/b@step1000", "earlier", False),
        ("a/c", "first", False),
        ("a/b", "folder-123", False),
    ],
)
def test_hub_model_is_the_same_subject_at_the_same_commit_or_branch(name, revision, expected, tmp_path):
    first = SubjectRecord(name="a/b", revision="first", dtype="", device="", engine="")
    second = SubjectRecord(name=name, revision=revision, dtype="", device="", engine="")
    assert is_same_subject(first, second, tmp_path) is expected


def test_partial_baseline_is_reported_as_partial(check):
    check(build_claim_source("it", 2), "--save-baseline", "-k", "made")
    assert "covers only some claims (-k made)" in check(build_claim_source("it", 2)).stdout.str()
    check(build_claim_source("it", 2), "--save-baseline")
    assert "covers only" not in check(build_claim_source("it", 2)).stdout.str()


def test_profile_is_identified_by_its_content(check, pytester):
    wheel_section = '[graphs.grid]\ngenerator = "wheel_graph"\narguments = [12]'
    for name, text in {"a/ci": "", "b/ci": wheel_section, "renamed": "# The same as a/ci.toml."}.items():
        pytester.makefile(".toml", **{name: f'extends = "smoke"\n{text}'})
    check(build_claim_source("it", 2), "--save-baseline", "--profile=a/ci.toml")
    result = check(build_claim_source("it", 9), "--profile=b/ci.toml")
    assert result.ret == 0
    assert "has other values under graphs" in result.stdout.str()
    check(build_claim_source("it", 9), "--save-baseline", "--profile=b/ci.toml")
    for name, expected_exit_code in (("a/ci", 1), ("b/ci", 0), ("renamed", 1)):
        assert check(build_claim_source("it", 9), f"--profile={name}.toml").ret == expected_exit_code


def test_models_with_similar_names_have_separate_files(check, pytester, tiny_llama):
    for name, value in (("a/b", 2), ("a--b", 9)):
        shutil.copytree(tiny_llama, pytester.path / name)
        check(build_claim_source("it", value), "--save-baseline", models=[name])
    assert [check(build_claim_source("it", 2), models=[name]).ret for name in ("a/b", "a--b")] == [0, 1]
    assert len(list(pytester.path.glob("reports/runs/*/report.json"))) == 2


@pytest.mark.slow
def test_gate_passes_another_seed_and_fails_a_weakened_model():
    seed_runs = [false_positive_rate.run_seed("copier", "quick", seed, None) for seed in range(2)]
    pairs = list(permutations(seed_runs))
    assert false_positive_rate.compute_failure_rate(pairs, "plain", "plain") == 0
    assert false_positive_rate.compute_failure_rate(pairs, "plain", "weakened") == 1


@pytest.mark.parametrize("mode", ["change", "regression"])
@pytest.mark.parametrize("seed", [0, 1])
def test_supported_to_contradicted_fails_even_if_the_difference_is_not_significant(check, mode, seed):
    noisy_claim = build_claim_source("it", 0.1).replace("near(0.1, 1)", "Estimate(0.1, (0.05, 9), 8, 'walks')")
    check(noisy_claim, "--save-baseline")
    result = check(build_claim_source("it", -0.1, half_width=0.05), f"--seed={seed}", f"--baseline-mode={mode}")
    result.assert_outcomes(failed=1)
    assert "The baseline records it as supported" in result.stdout.str()


@pytest.mark.parametrize(
    ("region", "baseline_value", "current_value", "outcome"),
    [
        ("Above(0)", 2, 9, "passed"),
        ("Above(0)", 9, 2, "failed"),
        ("Above(0)", -9, -2, "xfailed"),
        ("Above(0)", -2, -9, "failed"),
        ("Below(0)", -2, -9, "passed"),
        ("Between(0, 20)", -9, 22, "xfailed"),
        ("Between(0, 20)", -2, 29, "failed"),
    ],
)
def test_regression_mode_fails_only_a_change_away_from_the_region(
    check, region, baseline_value, current_value, outcome
):
    imports = "from graphicl.verdict import Below, Between\n"
    check(imports + build_claim_source("it", baseline_value, region=region), "--save-baseline")
    result = check(imports + build_claim_source("it", current_value, region=region), "--baseline-mode=regression")
    result.assert_outcomes(**{outcome: 1})


@pytest.mark.parametrize(("baseline_value", "current_value", "failure_count"), [(-2, 2, 0), (2, -2, 1)])
def test_regression_mode_fails_only_a_claim_that_stops_applying(check, baseline_value, current_value, failure_count):
    dependent_source = build_claim_source("dependent", 2, "@requires(test_able)")
    check(ANCHOR_CLAIM + build_claim_source("able", baseline_value) + dependent_source, "--save-baseline")
    result = check(
        build_claim_source("able", current_value) + dependent_source, "-k", "dependent", "--baseline-mode=regression"
    )
    assert result.parseoutcomes().get("failed", 0) == failure_count


def test_baseline_saved_with_decide_is_compared_at_the_first_look(check, pytester):
    source = """
@claim("made.growing", control=None)
def test_growing(learning, expect):
    expect(near({first_look}) if len(learning) == 8 else near(9, 0.1), Above(0))
"""
    check(ANCHOR_CLAIM + source.format(first_look=0.9), "--save-baseline", "--decide=100k")
    assert Report.read(find_baseline_path(pytester)).results_by_label["made.growing"].growth == 2
    check(source.format(first_look=0.9)).assert_outcomes(skipped=1)
    check(source.format(first_look=9)).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    "source",
    [
        build_claim_source("it", 0.5),
        build_claim_source("it", -2),
        build_claim_source("able", -2) + build_claim_source("it", 2, "@requires(test_able)"),
    ],
)
def test_required_result_fails_unless_supported_regardless_of_baseline(check, source):
    assert check(ANCHOR_CLAIM + source, "--save-baseline").ret == check(ANCHOR_CLAIM + source).ret == 0
    result = check(ANCHOR_CLAIM + source, "--require=made.it")
    assert result.ret == 1
    assert result.parseoutcomes()["failed"] == 1
    assert "Required, and not supported: made.it" in result.stdout.str()


def test_required_result_runs_although_it_is_deselected(check, pytester):
    source = ANCHOR_CLAIM + build_claim_source("it", 0.5) + build_claim_source("other", 2)
    result = check(source, "-k", "anchor", "--require=made.it", "--require=anchor", "--save-baseline")
    result.assert_outcomes(passed=1, failed=1, deselected=1)
    assert not list(pytester.path.glob("reports/baselines/*"))


@pytest.mark.parametrize("saves_baseline", ["", "yes"])
@pytest.mark.slow
def test_workflow_fails_a_model_that_does_not_learn_and_saves_no_baseline(
    saves_baseline, tiny_llama, tmp_path, shared_store
):
    steps = yaml.safe_load((ROOT / ".github/workflows/claims.yml").read_text())["jobs"]["claims"]["steps"]
    script = next(step["run"] for step in steps if step.get("name") == "Check the claims")
    script = script.replace("=cuda", "=cpu").replace("=paper", "=smoke")
    script = script.replace(".venv/bin/pytest claims", '"$PYTHON" -m graphicl check -k patching')
    environment = {
        "MODEL": tiny_llama,
        "STORE": shared_store,
        "PYTHON": sys.executable,
        "SAVE_BASELINE": saves_baseline,
    }
    process = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    output = process.stdout + process.stderr
    assert process.returncode == 1, output
    assert "Required, and not supported" in process.stdout, output
    assert ("The baseline was not saved" in process.stdout) == bool(saves_baseline)
    assert not (tmp_path / "new-baseline").exists()
