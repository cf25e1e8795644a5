"""--decide, and the advice on an inconclusive result."""

import re
import shlex

import numpy as np
import pytest
from scipy import stats

from graphicl.comparison.baselines import suggest_capable_model
from graphicl.errors import SetupError
from graphicl.estimators.estimate import Estimate, estimate_stratified_mean, mean_estimate
from graphicl.evaluation.sequential_testing import parse_token_budget
from graphicl.execution.settings import PAPER_MODEL, SMALL_MODEL, Settings
from graphicl.report.schema import Report
from graphicl.verdict import Above, Between, Verdict, compute_verdict
from tests.helpers.claim_factories import read_reports
from tests.helpers.paths import ROOT
from validation import sequential_error_rates

# Each unit costs one prompt of 100 tokens (cheap) or 300 (expensive). The mean is the same at every sample size.
SCALABLE_CLAIMS_SOURCE = """
import numpy as np
import graphicl
from graphicl.estimators.estimate import mean_estimate

def measure_units(study, name, unit_count, prompt_length):
    study.outputs([study.random(name, unit).integers(3, 40, prompt_length) for unit in range(unit_count)], [3])
    return np.resize([-1.0, 1.0], unit_count)

@graphicl.experiment(sizes={"count": 10}, grows="count")
def cheap(study, sizes):
    return measure_units(study, "cheap", sizes.count, 100)

@graphicl.experiment(sizes={"count": 10}, grows="count")
def expensive(study, sizes):
    return measure_units(study, "expensive", sizes.count, 300)

@claim("example.expensive", control=None)
def test_expensive(expensive, expect):
    expect(mean_estimate(expensive + 0.6, "units"), Above(0))

@claim("example.cheap", control=None)
@pytest.mark.parametrize("shift", [5, 0.6, 0.01])
def test_cheap(cheap, shift, expect):
    expect(mean_estimate(cheap + shift, "units"), Above(0))
"""


def find_advice(output):
    """Return the advised options in the terminal `output`, one string for each claim."""
    return re.findall(r"^  (--decide=.*)", output, re.MULTILINE)


def test_advised_options_decide_the_claim_within_their_budget(check, pytester, tmp_path):
    output = check(SCALABLE_CLAIMS_SOURCE, f"--store={tmp_path}").stdout.str()
    assert "example.cheap[0.01]: more data is unlikely to decide it, as the estimate is too near" in output
    expensive_advice, cheap_advice = find_advice(output)
    assert expensive_advice == "--decide=22k -k example.expensive"
    assert cheap_advice == "--decide=8k -k 'example.cheap[0.6]'"
    rerun = check(SCALABLE_CLAIMS_SOURCE, *shlex.split(cheap_advice), f"--store={tmp_path}", "--report-dir=rerun")
    rerun.assert_outcomes(passed=1, deselected=3)
    report = Report.read(next(pytester.path.glob("rerun/*/report.json")))
    assert (report.claims[0].growth, report.claims[0].level, report.cost.tokens) == (4, 0.99, 3000)
    assert "--decide=8k" in report.command


def test_looks_take_the_cheapest_decidable_claims_first(check, pytester):
    check(SCALABLE_CLAIMS_SOURCE, "--decide=6500").assert_outcomes(passed=2, skipped=2)
    (report,) = read_reports(pytester)
    assert [(look["growth"], look["tokens"], look["claims"]) for look in report["looks"]] == [
        (2, 1000, ["example.cheap[0.6]", "example.cheap[0.01]"]),
        (4, 2000, ["example.cheap[0.6]", "example.cheap[0.01]"]),
        (2, 3000, ["example.expensive"]),
    ]
    assert [claim["growth"] for claim in report["claims"]] == [2, 1, 4, 4]
    check(SCALABLE_CLAIMS_SOURCE, "--decide=6500")
    cached_report = read_reports(pytester)[0]
    for key in ("looks", "claims"):
        assert cached_report[key] == report[key], "a rerun with a full store must take the same looks"


def test_advised_options_also_decide_preconditions(check):
    source = (
        SCALABLE_CLAIMS_SOURCE
        + '\n@claim("example.last", control=None)\n@requires(test_expensive)\ndef test_last(expect):\n'
    )
    source += "    expect(near(5), Above(0))"
    (advice,) = find_advice(check(source, "-k", "last").stdout.str())
    check(source, *shlex.split(advice)).assert_outcomes(passed=1, deselected=4)


def test_with_level_gives_the_t_interval_at_that_level():
    values = np.random.default_rng(0).normal(size=7)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.99)
    assert mean_estimate(values, "walks").with_level(0.99).interval == pytest.approx(tuple(expected))


def test_stratified_mean_excludes_between_strata_variance():
    values = np.random.default_rng(0).normal(size=(2, 6)) + np.array([[0], [50]])
    low, high = stats.ttest_ind(values[0], -values[1]).confidence_interval()
    estimate = estimate_stratified_mean(values.ravel(), np.repeat([0, 1], 6), "walks")
    assert estimate.interval == pytest.approx((low / 2, high / 2))


BORDERLINE = Estimate(0.9, (-0.1, 1.9), 30, "walks")


@pytest.mark.parametrize(
    ("estimate", "region", "reason"),
    [
        (BORDERLINE, Above(0), "8 times as many walks would probably decide it"),
        (BORDERLINE, Between(0, 1), "too near the region's edge"),
        (BORDERLINE.with_bounds(-0.1, 2), Above(0), "do not identify the statistic"),
        (
            BORDERLINE.with_covering_interval(Estimate(-0.01, (-0.1, 0.1), 30, "walks")),
            Above(0),
            "readings on both sides",
        ),
        (BORDERLINE.with_error(1, is_systematic=True), Above(0), "readings on both sides"),
    ],
)
def test_inconclusive_reason_says_whether_more_data_would_help(estimate, region, reason):
    assert reason in compute_verdict(estimate, region)[1]


def test_sequential_error_rates_on_a_subset_of_seeds():
    outcomes = [
        sequential_error_rates.simulate_boundary_truth(sequential_error_rates.patch_is_over_half, seed)
        for seed in range(40)
    ]
    false_positive_rate, coverage = np.mean(outcomes, axis=0)
    assert false_positive_rate <= 0.075
    assert coverage >= 0.85
    advice_outcomes = [
        outcome for outcome in map(sequential_error_rates.check_advice, range(100)) if outcome is not None
    ]
    assert len(advice_outcomes) > 10
    assert np.mean(advice_outcomes) > 0.6


@pytest.mark.parametrize(("text", "expected"), [("500k", 500_000), ("1.5M", 1_500_000), ("20,000", 20_000), ("0", 0)])
def test_token_budget_accepts_suffixes_and_separators(text, expected):
    assert parse_token_budget(text) == expected


@pytest.mark.parametrize("text", ["lots", "-5k", "1,5M", "2000M"])
def test_invalid_token_budget_is_rejected(text):
    with pytest.raises(SetupError, match="Write it as 500k"):
        parse_token_budget(text)


@pytest.mark.parametrize(
    ("model", "profile"), [(None, "paper"), (f"{PAPER_MODEL}@main", "paper"), (SMALL_MODEL, "thorough")]
)
def test_default_cuda_profile_is_paper_only_for_the_papers_model(model, profile, monkeypatch):
    from graphicl import models

    copier_info = models.resolve_model_info("reference:copier")
    monkeypatch.setattr(models, "resolve_model_info", lambda *_: copier_info)
    monkeypatch.setattr(Settings, "_is_on_cuda", lambda _: True)
    assert Settings().open_study(model).profile.name == profile


def test_smallest_capable_model_is_suggested_when_no_task_applies():
    report = Report.read(ROOT / "reports/baselines/openai-community--gpt2.quick.json")
    assert suggest_capable_model(report) is None
    report.subject.name = "weaker"
    report.claims = [
        result.with_verdict(Verdict.NOT_APPLICABLE, "", "manifold.knows-task[grid]")
        for result in report.claims
        if result.id == "manifold.isometry"
    ]
    assert "gets past it is openai-community/gpt2 (on grid" in suggest_capable_model(report)
