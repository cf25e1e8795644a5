import os
import re
import shutil

import pytest

from graphicl.estimators.estimate import Estimate
from graphicl.verdict import Above, Below, Between, Verdict, compute_verdict
from tests.helpers.claim_cases import CASES
from tests.helpers.claim_factories import build_claim_source, read_reports, read_verdicts
from tests.helpers.models import save_tiny_model
from tests.helpers.paths import ROOT
from tests.helpers.processes import run_python


@pytest.mark.parametrize(
    ("interval", "region", "verdict"),
    [
        ((0.1, 2), Above(0), Verdict.SUPPORTED),
        ((0, 2), Above(0), Verdict.INCONCLUSIVE),
        ((-2, -0.1), Above(0), Verdict.CONTRADICTED),
        ((-3e-8, -1e-8), Above(0), Verdict.INCONCLUSIVE),
        ((-2, -1), Below(0), Verdict.SUPPORTED),
        ((0.8, 1.2), Between(0.9, 1.1), Verdict.INCONCLUSIVE),
        ((1.11, 1.2), Between(0.9, 1.1), Verdict.CONTRADICTED),
        (None, Above(0), Verdict.INCONCLUSIVE),
        ((float("nan"), 1), Above(0), Verdict.ERROR),
    ],
)
def test_verdict_depends_on_interval_position_relative_to_region(interval, region, verdict):
    assert compute_verdict(Estimate(sum(interval or [2]) / 2, interval, 8, "walks"), region)[0] is verdict


def test_verdicts_map_to_pytest_outcomes(check, pytester):
    result = check(
        build_claim_source("yes", 2)
        + build_claim_source("no", -2)
        + build_claim_source("unsure", 0.5)
        + build_claim_source("broken", "float('nan')"),
        "-rs",
    )
    result.assert_outcomes(passed=1, failed=1, skipped=1, errors=1)
    result.stdout.fnmatch_lines(["model: * (cpu, float32, engine replay, profile smoke, seed 0)"])
    assert "made.no: contradicted: estimate -2, interval [-3, -1], region > 0, paper 7" in result.stdout.str()
    assert "more data is unlikely to decide it, as the estimate is too near" in result.stdout.str()
    expected = {"estimate": 0.5, "interval": [-0.5, 1.5], "region": [0, None], "point_holds": True, "paper": 7}
    assert expected.items() <= read_reports(pytester)[0]["claims"][2].items()


def test_failed_measurement_is_an_error_not_a_skip(check, pytester):
    source = """
@pytest.fixture
def broken():
    raise MeasurementError("out of memory")

@claim("made.measured", control=None)
def test_measured(broken, expect): ...

@claim("made.faulty")
def test_faulty(expect):
    raise KeyError("missing")

@claim("made.silent")
def test_silent(expect): ...
"""
    check(source + build_claim_source("dependent", 2, "@requires(test_faulty)")).assert_outcomes(errors=4)
    assert set(read_verdicts(pytester).values()) == {"error"}


def test_failed_precondition_makes_claim_not_applicable_without_measuring(check, pytester):
    source = (
        build_claim_source("able", -0.1)
        + '@claim("made.dependent")\n@requires(test_able)\ndef test_dependent(steering, expect): ...'
    )
    result = check(source, "-k", "dependent", f"--store={pytester.path}/store")
    result.assert_outcomes(skipped=1, deselected=1)
    (report,) = read_reports(pytester)
    assert "made.able" in report["claims"][0]["reason"]
    assert report["cost"]["prompts"] == 0
    assert result.ret == 1, "a run that decides nothing fails"


@pytest.mark.parametrize(("value", "unconditional_verdict"), [(2, "supported"), (-2, "contradicted")])
def test_inconclusive_precondition_makes_claim_inconclusive_with_an_estimate(
    check, pytester, value, unconditional_verdict
):
    source = (
        build_claim_source("able", 0.1)
        + build_claim_source("between", 2, "@requires(test_able)")
        + build_claim_source("last", value, "@requires(test_between)")
    )
    check(source).assert_outcomes(skipped=3)
    last_result = read_reports(pytester)[0]["claims"][2]
    assert (last_result["verdict"], last_result["estimate"]) == ("inconclusive", value)
    assert (
        last_result["reason"]
        == f"it would be {unconditional_verdict}, but its precondition made.between is inconclusive"
    )


USER_FIXTURES_SOURCE = """
@pytest.fixture
def accuracy(learning, graph):
    return learning[learning["graph"] == graph]["accuracy"].mean()

@pytest.fixture(name="constant")
def _constant():
    yield 5

@claim("made.able", control="reference:copier")
@pytest.mark.parametrize("graph", ["grid", "ring"])
def test_able(accuracy, constant, graph, expect):
    expect(near(constant + accuracy), Above(0))

@claim("made.alone", control="reference:copier")
def test_alone(constant, expect):
    expect(near(constant), Above(0))

@claim("made.bound", control="reference:copier")
def test_bound(tmp_path, expect):
    expect(near(5), Above(0))
"""


def test_user_fixtures_are_resolved_for_preconditions_and_controls(check, pytester):
    source = USER_FIXTURES_SOURCE + build_claim_source("dependent", 2, "@requires(test_able)")
    check(source, "-k", "dependent").assert_outcomes(passed=1, deselected=4)
    check(source).assert_outcomes(passed=3, errors=2)
    grid, ring, alone, bound, _ = read_reports(pytester)[0]["claims"]
    assert grid["estimate"] < 5.1 < 5.5 < grid["control"]["estimate"] != ring["control"]["estimate"]
    assert alone["reason"].startswith(
        "the fixture 'constant' takes neither `subject` nor an experiment, so the control"
    )
    assert "'tmp_path', so the control cannot be run. Declare it as an experiment" in bound["reason"]


def test_precondition_with_pytest_only_fixture_is_an_error_not_a_skip(check):
    source = USER_FIXTURES_SOURCE.replace('"reference:copier"', "None") + build_claim_source(
        "dependent", 2, "@requires(test_bound)"
    )
    result = check(source, "-k", "dependent")
    result.assert_outcomes(errors=1, deselected=4)
    assert "'tmp_path', so made.bound cannot be a precondition. Declare it as an experiment" in result.stdout.str()
    check(source, "-k", "dependent or bound").assert_outcomes(passed=2, deselected=3)


def test_preconditions_with_the_same_name_are_distinct(check, pytester):
    source = """
from graphicl.errors import NotApplicable

def require_condition(is_met):
    def precondition():
        if not is_met:
            raise NotApplicable("the condition is not met")
    return requires(precondition)
"""
    check(
        source
        + build_claim_source("yes", 2, "@require_condition(True)")
        + build_claim_source("no", 2, "@require_condition(False)")
    )
    assert read_verdicts(pytester) == {"made.yes": "supported", "made.no": "not applicable"}


@pytest.mark.parametrize(
    ("outcome_function", "verdict"), [("skip", "not applicable"), ("fail", "error"), ("xfail", "error")]
)
def test_report_is_written_when_claim_raises_pytest_outcome_on_the_control(check, pytester, outcome_function, verdict):
    source = f"""
@claim("made.conditional", control="reference:copier")
def test_conditional(subject, expect):
    if "copier" in subject.runner.info.name:
        pytest.{outcome_function}("not on the control")
    expect(near(2), Above(0))
"""
    assert check(source).ret == 0
    assert read_reports(pytester)[0]["claims"][0]["control"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model=/no/such/directory", "does not exist"),
        ("--profile=fast", "Use smoke, quick, thorough, paper or a TOML file"),
        ("--engine=turbo", "no engine 'turbo'"),
        ("--dtype=int8", "no dtype 'int8'"),
        ("--device=cuda:99", "CUDA devices"),
        ("--baseline=missing.json", "Cannot read missing.json"),
        ("--baseline=test_made.py", "is no report"),
        ("--store=test_made.py", "Cannot write in"),
        ("--seed=1 --seed 2", "--seed is given twice, as '1' and '2'"),
        ("-k first -ksecond", "-k is given twice"),
        ("--baseline=", "--baseline is empty"),
        ("--model=", "--model is empty"),
        ("--model=reference:copier --dtype=bfloat16", "--dtype=bfloat16 has no effect"),
        ("--model=reference:copier --engine=cache", "--engine=cache has no effect"),
        ("--model=reference:induction --tokenizer=gpt2", "--tokenizer=gpt2 has no effect"),
        ("--baseline=none --baseline-mode=regression", "--baseline-mode needs a baseline"),
        ("-k secnod", "No claim matches -k 'secnod'. The nearest ids are made.second, made.first"),
        ("-k hours --profile=hours.toml", "Cannot read the profile 'hours.toml'"),
        ("--require=made.frist", "matches no claim. The nearest ids are made.first"),
        ("--require=(first", "is not a valid -k expression"),
    ],
)
def test_invalid_option_ends_the_run_with_one_message(check, option, message):
    result = check(build_claim_source("first", 2) + build_claim_source("second", 2), *option.split())
    output = result.stdout.str() + result.stderr.str()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert output.count(message) == 1
    assert not re.search(r"Traceback|\d (passed|failed|skipped|error)", output)


@pytest.mark.parametrize("damaged_file", ["config.json", "model.safetensors"])
def test_model_that_fails_to_load_is_an_error_and_the_others_run(damaged_file, check, pytester, tiny_llama):
    models = [shutil.copytree(tiny_llama, pytester.path / name) for name in ("first", "damaged", "last")]
    os.truncate(models[1] / damaged_file, 100)
    result = check(build_claim_source("one", 2) + build_claim_source("two", 2), models=models)
    result.assert_outcomes(passed=4, errors=1, skipped=1)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"ERROR: {models[1]}: The model" in result.stdout.str()
    assert [report["subject"]["folder"] for report in read_reports(pytester)] == ["first", "last"]


def test_collect_only_opens_no_model(check):
    assert check(build_claim_source("it", 2), "--collect-only", models=["/no/such/directory"]).ret == 0


def test_multiple_models_are_loaded_one_at_a_time_and_reported_separately(check, pytester, tiny_llama, tmp_path):
    source = """
import weakref
model_references = []

@claim("made.alone", control=None)
@pytest.mark.parametrize("repetition", [1, 2])
def test_alone(subject, learning, repetition, expect):
    model_references.append(weakref.ref(subject.runner.loaded_engine.backend.model))
    assert len({id(model()) for model in model_references if model()}) == 1
    expect(near(5 + learning["accuracy"].mean()), Above(0))
"""
    check(source, models=[tiny_llama, save_tiny_model("gpt2", tmp_path / "other")]).assert_outcomes(passed=4)
    assert len({report["claims"][0]["estimate"] for report in read_reports(pytester)}) == 2


def collect_claims(directory, *options):
    """Collect the built-in claims with `options`, in another process that runs in `directory`. Return its lines."""
    return run_python(
        "-m", "pytest", ROOT / "claims", "--collect-only", "-q", *options, cwd=directory
    ).stdout.splitlines()


def test_selecting_patching_selects_no_other_experiment(tmp_path):
    output_lines = collect_claims(tmp_path, "-k", "patching")
    assert {line.partition("::")[0].rpartition("/")[2] for line in output_lines if "::" in line} == {"test_patching.py"}


def test_headline_selects_the_five_claims_and_their_partners(tmp_path):
    output_lines = collect_claims(tmp_path, "-m", "headline")
    names = {line.partition("::")[2].partition("[")[0] for line in output_lines}
    assert {case.initial_result.id for case in CASES if case.function.__name__ in names} == {
        *("behaviour.positive-lambda", "behaviour.complexity-prior"),
        *("behaviour.per-graph-wins", "behaviour.per-graph-beats-shared"),
        *("geometry.orthogonal-subspaces", "strict.not-a-blend"),
        *("patching.late-layer-transfers", "strict.unseen-edges"),
        *("steering.controls-near-zero", "strict.steering-beats-damage"),
    }
