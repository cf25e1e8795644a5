"""Comparison of saved runs with `graphicl compare`."""

import re
from dataclasses import replace

import numpy as np
import pytest

import graphicl
from graphicl.comparison.difference import Difference
from graphicl.comparison.run_comparison import Comparison
from graphicl.comparison.saved_runs import SavedRun, shorten_names
from graphicl.estimators.estimate import (
    compute_bootstrap_interval,
    draw_bootstrap_weights,
    mean_estimate,
    of_means,
    ratio_estimate,
)
from graphicl.estimators.jackknife import jackknife_concepts, transform_estimate
from graphicl.models.reference.circuit import INDUCTION
from graphicl.models.reference.llama import build_circuit_llama
from graphicl.report.figure_rendering import apply_style
from graphicl.report.output_directory import SavedTables, read_run
from graphicl.report.schema import Report
from graphicl.results import Result
from graphicl.verdict import Above, Verdict
from tests.helpers.browser import open_page
from tests.helpers.cli import run_cli
from tests.helpers.figure_checks import find_layout_errors
from tests.helpers.models import build_word_tokenizer
from tests.helpers.paths import ROOT

BASELINE_PATHS = [
    ROOT / f"reports/baselines/{name}.quick.json"
    for name in (
        "HuggingFaceTB--SmolLM2-360M",
        "HuggingFaceTB--SmolLM2-135M",
        "EleutherAI--pythia-160m",
        "openai-community--gpt2",
    )
]
UNIT_COUNT = 13
BOOTSTRAP_WEIGHTS = draw_bootstrap_weights(np.zeros(UNIT_COUNT, dtype=int), 200, np.random.default_rng(0)) / UNIT_COUNT
ESTIMATORS = {
    "mean": lambda values: mean_estimate(values, "walks"),
    "ratio": lambda values: ratio_estimate(2 * values, 2 + 0 * values, "walks", ""),
    "of means": lambda values: of_means(lambda means: means[:, 0], values[:, None], "walks"),
    "bootstrap": lambda values: compute_bootstrap_interval(BOOTSTRAP_WEIGHTS @ values, UNIT_COUNT, "walks"),
    "jackknife": lambda values: transform_estimate(
        jackknife_concepts(lambda rows: np.log(values[rows].mean()), np.arange(UNIT_COUNT)[:, None]), np.exp
    ),
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_paired_interval_covers_the_true_difference_and_is_narrower(estimator):
    rng = np.random.default_rng(0)
    is_covered = []
    width_ratios = []
    for _ in range(300):
        samples = 10 + rng.normal(size=UNIT_COUNT) + rng.normal([[0], [0.5]], 0.3, (2, UNIT_COUNT))
        results = [
            Result(id="a.b", verdict=Verdict.ERROR).with_estimate(ESTIMATORS[estimator](sample), Above(0))
            for sample in samples
        ]
        paired = Difference.from_results(*results, [result.influence for result in results])
        unpaired = Difference.from_results(*results)
        is_covered.append(abs(paired.value - 0.5) <= paired.compute_half_width(0.05))
        width_ratios.append(paired.compute_half_width(0.05) / unpaired.compute_half_width(0.05))
    assert np.mean(is_covered) > 0.92
    assert np.mean(width_ratios) < 0.7


def test_non_adjacent_runs_are_compared():
    # SmolLM2-135M is excluded: a comparison needs equal claim revisions, and its revisions are newer.
    comparison = Comparison.from_paths([path for path in BASELINE_PATHS if "135M" not in path.name])
    conflicting_labels = {
        label
        for label in comparison.rows
        if {Verdict.SUPPORTED, Verdict.CONTRADICTED} <= {run.results[label].verdict for run in comparison.runs}
    }
    findings = comparison.group_findings()
    assert conflicting_labels
    assert {label for label, _ in findings["Supported in one run and contradicted in another"]} == conflicting_labels
    assert (
        list(comparison.rows)[: len(comparison.significant_differences)]
        == [label for label, _ in findings["Real changes"]]
        != []
    )
    assert not any("not applicable" in sentence for entries in findings.values() for _, sentence in entries)
    assert max(map(len, comparison.differences.values())) == 3
    assert max(map(len, comparison.format_table().splitlines())) <= 100


@pytest.fixture(scope="module")
def reference_run_factory(tmp_path_factory):
    """A function that checks claims on a reference model, and returns the run's output directory."""
    store = tmp_path_factory.mktemp("store")

    def check_and_save(model, claims=("patching", "behaviour.learns"), seed=0, **sizes):
        """Check `claims` on reference:`model` under the smoke profile with `sizes`, and return the output directory."""
        study = graphicl.load(f"reference:{model}", profile={"extends": "smoke", **sizes}, seed=seed, store=store)
        return graphicl.check(study, claims).save(tmp_path_factory.mktemp("run"))

    return check_and_save


def get_paired_families(comparison):
    """Return the id prefixes, such as "patching", of the results that have a paired difference."""
    return {
        label.partition(".")[0]
        for label, pair_differences in comparison.differences.items()
        if any(difference.is_paired for difference in pair_differences.values())
    }


def test_only_results_on_the_same_prompts_are_paired(reference_run_factory):
    def compare_with_copier(run_directory):
        """Return the comparison of a run of reference:copier with `run_directory`."""
        return Comparison.from_paths([reference_run_factory("copier"), run_directory])

    assert get_paired_families(compare_with_copier(reference_run_factory("sharp-copier"))) == {"behaviour", "patching"}
    assert get_paired_families(compare_with_copier(reference_run_factory("sharp-copier", seed=1))) == set()
    comparison = compare_with_copier(reference_run_factory("sharp-copier", patching={"length": 90}))
    assert get_paired_families(comparison) == {"behaviour"}
    (caution,) = (text for text in comparison.list_cautions() if "profiles differ" in text)
    assert re.match(
        r"The profiles differ under \[patching\]: length is \d+ for .*; 90 for .* bears on patching\.", caution
    )
    assert "behaviour" not in caution


def test_partial_run_is_reported_as_partial(reference_run_factory, tmp_path):
    run_directories = [reference_run_factory("copier"), reference_run_factory("believer", "behaviour.learns")]
    output = " ".join(run_cli("compare", *run_directories, cwd=tmp_path).split())
    assert re.search(r"Partial, with 2 of the \d+ results here, chosen by -k [^:]*: reference:believer\.", output)
    assert Comparison.from_paths([BASELINE_PATHS[0]] * 2).list_cautions() == []
    assert Comparison.from_paths([BASELINE_PATHS[0]] * 2).significant_differences == {}


def test_patching_curves_have_legend_labels_and_table_headers_are_sticky(reference_run_factory, browser, tmp_path):
    comparison = Comparison.from_paths(
        [*BASELINE_PATHS, reference_run_factory("copier"), reference_run_factory("believer")]
    )
    with apply_style():
        figures = {drawing.title: drawing.figure for _, drawing in comparison.generate_drawings()}
        assert [find_layout_errors(figure) for figure in figures.values()] == [[], []]
    _, legend_labels = figures["Patching by layer"].axes[0].get_legend_handles_labels()
    assert legend_labels == [" reference:copier", " reference:believer"]
    comparison.write_page(tmp_path / "compare.html")
    for width in (1280, 390):
        page = open_page(browser, tmp_path / "compare.html", width)
        table = page.locator(".pinned")
        table.evaluate("box => box.scrollTo(5000, 1500)")
        table_box = table.bounding_box()
        assert table.locator("thead th").last.bounding_box()["y"] == pytest.approx(table_box["y"], abs=1)
        assert table.locator("tbody th").last.bounding_box()["x"] == pytest.approx(table_box["x"], abs=1)
        assert table.evaluate("box => box.scrollTop > 0 && box.scrollLeft > 0")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("out/run-a/checkpoint-500", ("out/run-a", 500)),
        ("checkpoint-20/", ("", 20)),
        ("EleutherAI/pythia-160m@step1000", ("EleutherAI/pythia-160m", 1000)),
        ("allenai/OLMo-2@stage1-step2000-tokens9B", ("allenai/OLMo-2", 2000)),
        ("checkpoint-5/merged", None),
        ("stepfun-ai/step3", None),
    ],
)
def test_checkpoint_step_is_parsed_from_the_subject_name(name, expected):
    report = Report.read(BASELINE_PATHS[0])
    report.subject.name = name
    assert SavedRun(report, SavedTables()).checkpoint == expected


def test_shorten_names_returns_the_shortest_unique_suffixes():
    assert shorten_names(["a/x/c-1", "a/y/c-1", "b/c-2"]) == ["x/c-1", "y/c-1", "c-2"]


@pytest.mark.slow
def test_checkpoint_series_reports_the_first_supported_step(tmp_path):
    """The induction head's strength increases with the step, and jumps at step 200 in one run and 400 in the other."""
    tokenizer = build_word_tokenizer()
    steps = [0, 100, 200, 400, 1000]
    run_directories = []
    for name, onset_step in {"early": 200, "late": 400}.items():
        for step in steps:
            strength = 0.6 + step / 2500 if step >= onset_step else step / 2000
            circuit = (INDUCTION[0], replace(INDUCTION[1], to_predicted=strength))
            checkpoint_directory = tmp_path / name / f"checkpoint-{step}"
            build_circuit_llama(circuit, len(tokenizer)).save_pretrained(checkpoint_directory)
            tokenizer.save_pretrained(checkpoint_directory)
            study = graphicl.load(checkpoint_directory, profile="smoke", device="cpu", store=tmp_path / "store")
            run_directories.append(graphicl.check(study, "behaviour.learns-graph").save(tmp_path / "runs"))
    output = " ".join(run_cli("compare", *sorted(run_directories), cwd=tmp_path).split())
    assert "behaviour.learns-graph[ring] in early: supported from step 200 on, and contradicted at step 100." in output
    assert "behaviour.learns-graph[ring] in late: supported from step 400 on, and contradicted at step 200." in output
    with apply_style():
        ((_, drawing),) = Comparison.from_paths(sorted(run_directories)).generate_drawings()
        assert find_layout_errors(drawing.figure) == []
    panel = drawing.figure.axes[0]
    lines, legend_labels = panel.get_legend_handles_labels()
    assert sorted(legend_labels) == [" early", " late"]
    assert [list(line.get_xdata()) for line in lines] == [steps] * 2
    last_report, _ = read_run(run_directories[-1])
    assert (
        lines[legend_labels.index(" late")].get_ydata()[-1] == last_report.results_by_label[panel.get_title()].estimate
    )
