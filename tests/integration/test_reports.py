"""The rendered reports: HTML in a browser, Markdown, CSV, LaTeX and the terminal summary."""

import csv
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from graphicl.comparison.run_comparison import Comparison
from graphicl.errors import SetupError
from graphicl.models import INDUCTION
from graphicl.registry import get_registry
from graphicl.report.figure_rendering import RenderedFigure, render_figures
from graphicl.report.formatting import format_control_note
from graphicl.report.latex import format_latex_table
from graphicl.report.outline import HeadlineRow, build_anchor, find_paper
from graphicl.report.output_directory import read_run, write_run_directory
from graphicl.report.schema import Report, slugify_name
from graphicl.report.terminal import format_summary
from graphicl.results import ControlResult, Result
from graphicl.verdict import Verdict
from tests.helpers.browser import open_page
from tests.helpers.claim_cases import CASES
from tests.helpers.cli import run_cli
from tests.helpers.figure_checks import find_layout_errors
from tests.helpers.paths import ROOT

MARKUP_TEXT = "=1+1|<script>alert(1)</script>[red]*a*[b](c)$\\x$ &amp; `d`"
BELIEVER_FIGURES = {"accuracy", "angle", "components", "patching", "steering", "own-counts", "unseen-edges"}


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory, shared_store):
    """The output directories of reference:believer and reference:geometer."""
    directory = tmp_path_factory.mktemp("runs")
    run_cli(
        "check",
        "--model=reference:believer",
        "--model=reference:geometer",
        "--profile=smoke",
        f"--store={shared_store}",
        "--save-baseline",
        cwd=directory,
    )
    return directory / "reports/runs/reference--believer", directory / "reports/runs/reference--geometer"


@pytest.fixture(scope="module")
def markup_run(run_directories, tmp_path_factory):
    """The output directory of a run with MARKUP_TEXT in its subject name, command and tables."""
    report, saved_tables = read_run(run_directories[0])
    report.subject.name = MARKUP_TEXT
    report.subject.parameters = 10**8
    report.substituted_words = {MARKUP_TEXT: "table"}
    report.command = ["graphicl", f"--model={MARKUP_TEXT}"]
    for name, column in (("components", "word"), ("edges", "word"), ("edges", "neighbour")):
        table = saved_tables.tables[name]
        table[column] = [MARKUP_TEXT if word == "apple" else word for word in table[column]]
    return write_run_directory(tmp_path_factory.mktemp("markup"), report, saved_tables)[0]


def get_visible_labels(page):
    """Return the labels of the results that are visible on `page`."""
    return page.locator("details:visible > summary > :first-child").all_inner_texts()


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("javascript_enabled", [True, False], ids=["javascript", "no javascript"])
@pytest.mark.parametrize(("run_index", "expected_figures"), [(0, BELIEVER_FIGURES), (1, {"manifolds", "paths"})])
def test_html_page_shows_every_claim_and_figure_offline(
    browser, run_directories, run_index, expected_figures, javascript_enabled, width
):
    page = open_page(browser, run_directories[run_index] / "report.html", width, javascript_enabled)
    report, _ = read_run(run_directories[run_index])
    assert sorted(get_visible_labels(page)) == sorted(report.results_by_label)
    page_text = page.inner_text("body")
    assert [result.label for result in report.claims if result.statement not in page_text] == []
    figure_names = {figure.get_attribute("id").removeprefix("figure-") for figure in page.locator("figure").all()}
    assert figure_names == expected_figures
    assert page.locator("#filter").is_visible() == javascript_enabled
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for image in page.locator("img").all():
        assert image.evaluate("image => image.naturalWidth")
        assert image.bounding_box()["width"] >= 0.849 * int(image.get_attribute("width")), "text is scaled too small"


def test_overview_has_every_headline_and_fits_the_viewport(browser, run_directories):
    page = open_page(browser, run_directories[0] / "report.html")
    report, _ = read_run(run_directories[0])
    markdown = (run_directories[0] / "report.md").read_text(encoding="utf-8")
    first_paper, second_paper = get_registry().papers
    expected_phrases = [first_paper.title, second_paper.title, "induction circuit"]
    for headline in first_paper.headlines:
        expected_phrases += [headline.description, headline.strict_description]
    for overview_text in (
        " ".join(page.locator(".paper").all_inner_texts()),
        markdown.split("## Every")[0],
        format_summary(report),
    ):
        normalized_text = " ".join(overview_text.split())
        assert [phrase for phrase in expected_phrases if phrase not in normalized_text] == []
    box = page.locator(".paper").last.bounding_box()
    assert box["y"] + box["height"] < 800
    headline_ids = {
        claim_id for headline in first_paper.headlines for claim_id in (headline.claim, headline.strict_claim)
    }
    assert {case.initial_result.id for case in CASES if case.is_headline} == headline_ids
    assert [case.initial_result.id for case in CASES if not find_paper(case.initial_result)] == []


def test_headline_row_counts_differing_verdicts_separately():
    control = ControlResult(subject=INDUCTION, verdict=Verdict.SUPPORTED)
    results = [
        Result(id="a.b", verdict=Verdict.SUPPORTED, control=control),
        Result(id="a.b", verdict=Verdict.CONTRADICTED),
    ]
    row = HeadlineRow("", False, results)
    assert list(row.verdict_texts.values()) == ["1 supported", "1 contradicted"]
    assert row.control_summary == "1 passes"
    assert HeadlineRow("", False, results[:1]).control_summary == "passes"


def test_terminal_summary_lists_only_failed_or_changed_results():
    report = Report.read(ROOT / "reports/baselines/HuggingFaceTB--SmolLM2-135M.quick.json")
    changed_labels = ["patching.rises-with-depth"]
    default_summary = format_summary(report, verbose=False, changed_labels=changed_labels)
    verbose_summary = format_summary(report, verbose=True, changed_labels=changed_labels)
    for result in report.claims:
        if result.verdict.is_decided and not result.params:
            row_pattern = re.compile(rf"^{result.id} ", re.M)
            is_row_expected = result.verdict is Verdict.CONTRADICTED or result.id in changed_labels
            assert bool(row_pattern.search(default_summary)) == is_row_expected
            assert row_pattern.search(verbose_summary)


@pytest.mark.parametrize("addopts", ["", "-q"])
def test_verbose_option_lists_every_result(check, pytester, addopts):
    pytester.makeini(f"[pytest]\naddopts = {addopts}")
    source = """
@claim("patching.made", control=None)
@pytest.mark.parametrize("number", range(20))
def test_it(number, expect):
    expect(near(2, 1), Above(0))
"""
    assert "patching.made[7] " not in check(source).stdout.str()
    assert "patching.made[7] " in check(source, "-v").stdout.str()


@pytest.mark.parametrize("width", [1280, 390])
def test_filter_hides_results_and_links_reveal_them(browser, run_directories, width):
    page = open_page(browser, run_directories[0] / "report.html", width)
    report, _ = read_run(run_directories[0])
    page.get_by_label("Verdict").select_option("supported")
    supported_labels = {result.label for result in report.claims if result.verdict is Verdict.SUPPORTED}
    assert set(get_visible_labels(page)) == supported_labels
    page.get_by_label("Verdict").select_option("")
    page.get_by_role("searchbox", name="Text").fill("λ OVERLAP")
    assert get_visible_labels(page) == ["behaviour.positive-lambda[overlap]", "behaviour.complexity-prior[overlap]"]
    assert page.locator("figure:visible").count() == 1
    page.get_by_role("link", name="orthogonal subspaces").click()  # The filter has hidden this link's target.
    assert page.locator("details[open] summary").inner_text().startswith("geometry.orthogonal-subspaces")
    assert 50 < page.locator("details[open] summary").bounding_box()["y"] < 400
    page.locator("details[open]").get_by_role("link", name="The angle").click()
    assert 0 < page.locator("#figure-angle").bounding_box()["y"] < 400
    assert page.locator("section:has(#figure-angle) details[open]").count() == 1
    assert page.evaluate(
        "[...document.querySelectorAll('a[href^=\"#\"]')].every(a => document.getElementById(a.hash.slice(1)))"
    )
    assert len(set(map(build_anchor, report.claims))) == len(report.claims)


@pytest.mark.parametrize("javascript_enabled", [True, False], ids=["javascript", "no javascript"])
def test_anchor_opens_result_with_its_decide_command_or_not_applicable_reason(
    browser, run_directories, javascript_enabled
):
    results = read_run(run_directories[0])[0].claims
    inconclusive_result = next(result for result in results if result.advice)
    not_applicable_result = next(result for result in results if result.verdict is Verdict.NOT_APPLICABLE)
    for result, expected_pattern in (
        (inconclusive_result, r"graphicl check --model=\S+ .*--decide="),
        (not_applicable_result, r"It does not apply, because .*\."),
    ):
        page = open_page(
            browser,
            run_directories[0] / "report.html",
            javascript_enabled=javascript_enabled,
            anchor=build_anchor(result),
        )
        assert re.search(expected_pattern, page.locator("details[open]").inner_text())
        assert result.label in page.locator("details[open] summary").inner_text()


def test_page_supports_keyboard_navigation_and_printing(browser, run_directories):
    page = open_page(browser, run_directories[0] / "report.html")
    page.get_by_role("searchbox", name="Text").focus()
    page.keyboard.type("late-layer")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert "patching.late-layer-transfers[30]" in page.locator("details[open]").inner_text()
    page = open_page(browser, run_directories[0] / "report.html", 718, javascript_enabled=False)
    page.emulate_media(media="print")
    assert all(
        page.eval_on_selector_all("details > div", "elements => elements.map(element => element.checkVisibility())")
    )
    assert page.evaluate("[...document.images].every(image => image.getBoundingClientRect().right <= 718)")


def test_download_links_match_the_files_in_the_output_directory(browser, run_directories, tmp_path):
    page = open_page(browser, Path(shutil.copy(run_directories[0] / "report.html", tmp_path)))
    expected_contents = {
        path.name: path.read_bytes()
        for subdirectory in ("figures", "tables")
        for path in (run_directories[0] / subdirectory).iterdir()
        if path.suffix != ".png"
    }
    urls = dict(page.eval_on_selector_all("a[download]", "links => links.map(link => [link.download, link.href])"))
    assert {name: urlopen(url).read() for name, url in urls.items()} == expected_contents
    with page.expect_download() as download:
        page.get_by_role("link", name="angle.svg").click()
    assert ElementTree.parse(download.value.path()).getroot().tag.endswith("svg")


@pytest.mark.parametrize("run_index", [0, 1])
def test_figures_have_no_layout_errors(run_directories, run_index, monkeypatch):
    layout_errors = {}

    def record_layout_errors(draw, drawing, table_names):
        """Record the layout errors of `drawing` by its title, instead of rendering it."""
        layout_errors[drawing.title] = find_layout_errors(drawing.figure)

    monkeypatch.setattr(RenderedFigure, "from_drawing", record_layout_errors)
    _, saved_tables = read_run(run_directories[run_index])
    _, figure_errors = render_figures(saved_tables.to_frames(), built_in=True)
    assert figure_errors == []
    assert layout_errors
    assert layout_errors == {title: [] for title in layout_errors}


def test_latex_table_compiles_and_escapes_user_input(run_directories, tmp_path):
    if not shutil.which("pdflatex"):
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("needs pdflatex on the PATH")
    report, _ = read_run(run_directories[0])
    special_characters = r"a_b%c\input{x}\\ &#$^~<|>--[1]*`'\" é λρς 模型".replace(r"\"", '"')
    report.subject.name = special_characters
    report.claims[:2] = [
        result.model_copy(update={"id": prefix + special_characters})
        for result, prefix in zip(report.claims, "[*", strict=False)
    ]
    (tmp_path / "claims.tex").write_text(format_latex_table(report), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{longtable}\begin{document}\input{claims}\end{document}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert process.returncode == 0, process.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")
    assert format_latex_table(report).count(r"a\_b\%c\textbackslash{}input") == 3


def test_html_escapes_user_input(browser, markup_run, run_directories):
    (markup_run / "compare.html").write_text(
        Comparison.from_paths([markup_run, run_directories[0]]).render_page(), encoding="utf-8"
    )
    for name in ("report.html", "compare.html"):
        page = open_page(browser, markup_run / name)
        assert MARKUP_TEXT in page.inner_text("body")
        assert page.locator("script").count() == 1, "user input added a script element"


def test_markdown_csv_and_terminal_escape_user_input(markup_run):
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse((markup_run / "report.md").read_text(encoding="utf-8"))
    texts = [part.content for token in tokens for part in token.children or () if part.type == "text"]
    assert sum(MARKUP_TEXT in text for text in texts) == sum("alert(1)" in token.content for token in tokens) >= 3
    for name, column in (("claims", "subject"), ("components", "word")):
        with (markup_run / "tables" / f"{name}.csv").open(encoding="utf-8") as table:
            assert next(csv.DictReader(table))[column] == f"'{MARKUP_TEXT}"
    assert MARKUP_TEXT in " ".join(format_summary(read_run(markup_run)[0]).split())
    assert "/" not in slugify_name(MARKUP_TEXT) + slugify_name("../..")


def test_redrawn_report_is_byte_identical(run_directories, tmp_path):
    run_copy = shutil.copytree(run_directories[0], tmp_path / "copy", ignore=shutil.ignore_patterns("*.html", "*.png"))
    run_cli("report", run_copy, cwd=tmp_path, new_interpreter=True)  # It has another hash seed.
    assert (run_copy / "report.html").read_bytes() == (run_directories[0] / "report.html").read_bytes()


def test_rewriting_a_run_removes_stale_figures_and_keeps_user_files(run_directories, tmp_path):
    run_copy = shutil.copytree(run_directories[0], tmp_path / "copy")
    (run_copy / "figures" / "user.png").touch()
    report, saved_tables = read_run(run_copy)
    write_run_directory(
        run_copy, report, saved_tables.model_copy(update={"tables": {"patching": saved_tables.tables["patching"]}})
    )
    assert {path.name for path in (run_copy / "figures").iterdir()} == {"patching.png", "patching.svg", "user.png"}


@pytest.mark.parametrize("path", sorted((ROOT / "reports/baselines").glob("*.json")), ids=lambda path: path.name)
def test_shipped_baseline_is_valid_and_named_after_its_subject(path):
    report = Report.read(path)
    assert path.name == f"{slugify_name(report.subject.name)}.{report.profile_name}.json"
    assert "error" not in report.verdict_counts
    current_revisions = {case.initial_result.id: case.initial_result.revision for case in CASES}
    assert [result.label for result in report.claims if result.revision > current_revisions[result.id]] == []
    if report.subject.name == "HuggingFaceTB/SmolLM2-135M":  # The default model's baselines are always current.
        assert [result.label for result in report.claims if result.revision != current_revisions[result.id]] == []
    assert "reference:copier" not in {result.control.subject for result in report.claims if result.control}


def test_newer_report_format_raises_upgrade_error(run_directories, tmp_path):
    (tmp_path / "newer.json").write_text(
        (run_directories[0] / "report.json").read_text().replace('"format": 1', '"format": 2', 1)
    )
    with pytest.raises(SetupError, match="Upgrade graphicl"):
        Report.read(tmp_path / "newer.json")


def test_control_note_counts_only_results_with_a_control_estimate(run_directories):
    def build_result_with_control(number, subject, verdict, estimate):
        """Return a supported result whose control has `subject`, `verdict` and `estimate`."""
        control = ControlResult(subject=subject, verdict=verdict, estimate=estimate)
        return Result(id=f"made.{number}", verdict=Verdict.SUPPORTED, estimate=1, control=control)

    report = read_run(run_directories[0])[0]
    assert {result.control.subject for result in report.claims if result.control} == {INDUCTION}
    assert any("scripted" in change for change in report.changes)
    controls = [
        (INDUCTION, "supported", 1),
        (INDUCTION, "contradicted", 0),
        (INDUCTION, "not applicable", None),
        ("reference:copier", "supported", 1),
    ]
    report.claims = [build_result_with_control(number, *control) for number, control in enumerate(controls)]
    assert format_control_note(report).endswith("was measured on 2 of the supported results, and passes 1 of those.")
