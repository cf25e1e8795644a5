"""graphicl replaces and removes only files that it wrote, and never replaces a run with a smaller one."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from graphicl.comparison.run_comparison import Comparison
from graphicl.errors import SetupError
from graphicl.report.output_directory import SavedTables, read_run, redraw_run, write_run_directory
from graphicl.report.schema import Report, slugify_name
from tests.helpers.claim_factories import build_claim_source
from tests.helpers.paths import RELEASED

THREE_CLAIMS = build_claim_source("first", 2) + build_claim_source("second", -2) + build_claim_source("third", 2)


def read_files(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_claim_names(pytester):
    """Return the claim names of each saved report, starting with the top-level report of the subject."""
    paths = sorted(pytester.path.glob("reports/runs/**/report.json"), key=lambda path: len(path.parts))
    return [[result.id.removeprefix("made.") for result in Report.read(path).claims] for path in paths]


@pytest.fixture
def small_run():
    """The (report, saved tables) of a released run, with only the patching table."""
    report, saved_tables = read_run(RELEASED)
    return report, saved_tables.model_copy(update={"tables": {"patching": saved_tables.tables["patching"]}})


@pytest.mark.parametrize(("options", "expected_claims"), [(["-k", "third"], ["third"]), (["-x"], ["first", "second"])])
def test_run_with_fewer_claims_is_archived_under_the_existing_run(check, pytester, options, expected_claims):
    check(THREE_CLAIMS)
    for _ in range(2):
        output = check(THREE_CLAIMS, *options).stdout.str()
    assert read_claim_names(pytester) == [["first", "second", "third"], expected_claims]
    assert "/other/smoke-" in output.partition("report: ")[2]


def test_new_run_replaces_a_superseded_run_and_archives_any_other(check, pytester):
    check(THREE_CLAIMS, "-k", "first")
    check(THREE_CLAIMS, "-k", "first or second")
    assert read_claim_names(pytester) == [["first", "second"]]
    check(THREE_CLAIMS, "-k", "second or third")
    assert read_claim_names(pytester) == [["second", "third"], ["first", "second"]]
    check(THREE_CLAIMS, "-k", "second or third", "--profile=quick")
    assert len(read_claim_names(pytester)) == 3


def test_runs_under_different_conditions_keep_their_reports(check, pytester):
    options = ["--seed=1", "--seed=2", "--dtype=bfloat16", "--engine=cache", "--decide=1k"]
    for option in [*options, options[0]]:
        check(build_claim_source("it", 2), option)
    commands = {tuple(Report.read(path).command) for path in pytester.path.glob("reports/runs/**/report.json")}
    assert len(commands) == len(options)


def test_concurrent_writers_keep_every_report(small_run, tmp_path):
    report, _ = small_run

    def write_seed(seed):
        """Write the report with this `seed` to the shared output directory."""
        write_run_directory(tmp_path / "run", report.model_copy(update={"seed": seed}), SavedTables())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_seed, range(4)))
    assert sorted(Report.read(path).seed for path in tmp_path.rglob("report.json")) == [0, 1, 2, 3]


def test_full_disk_leaves_the_existing_report_intact(small_run, tmp_path, monkeypatch):
    report, saved_tables = small_run
    directory, _ = write_run_directory(tmp_path / "run", report, saved_tables)
    files_before = read_files(tmp_path)
    original_write_bytes = Path.write_bytes

    def write_unless_html(path, content):
        """Write `content`, or raise ENOSPC if it is an HTML page."""
        if b"<html" in content:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_unless_html)
    for change in ({"date": "2030-01-01T00:00:00Z"}, {"seed": 9}):
        with pytest.raises(SetupError, match="No space left"):
            write_run_directory(directory, report.model_copy(update=change), saved_tables)
    assert read_files(tmp_path) == files_before


def test_run_with_errors_does_not_replace_a_successful_run(check, pytester):
    check(build_claim_source("it", 2))
    check(build_claim_source("it", "float('nan')"))
    assert Report.read(next(pytester.path.glob("reports/runs/*/report.json"))).claims[0].estimate == 2


def test_model_directory_is_never_written_to(check, pytester, tiny_llama):
    directory = shutil.copytree(tiny_llama, pytester.path / "tiny")
    files_before = read_files(directory)
    for _ in range(2):
        output = check(build_claim_source("it", 2), "--report-dir=.", models=["tiny"]).stdout.str()
        assert "report: tiny~2/report.html" in output
    assert read_files(directory) == files_before


def test_user_edited_page_is_not_overwritten(small_run, tmp_path):
    directory, _ = write_run_directory(tmp_path / "run", *small_run)
    (directory / "report.md").write_text("My notes")
    files_before = read_files(directory)
    assert write_run_directory(directory, *small_run)[0].name == "run~2"
    assert read_files(directory) == files_before


@pytest.mark.parametrize("name", ["report.json", "saved.json"])
def test_redraw_keeps_user_files_beside_the_report(small_run, name, tmp_path):
    (tmp_path / "tables").mkdir()
    report, _ = small_run
    files = {name: report.to_json(), "report.md": "User content", "tables/claims.csv": "User content"}
    for relative_path, text in files.items():
        (tmp_path / relative_path).write_text(text, encoding="utf-8")
    files_before = read_files(tmp_path)
    assert redraw_run(tmp_path / name) == redraw_run(tmp_path / name) != tmp_path
    assert files_before.items() < read_files(tmp_path).items()


def test_redrawing_a_baseline_inside_a_run_directory_keeps_the_run(small_run, tmp_path):
    directory, _ = write_run_directory(tmp_path / "run", *small_run)
    shutil.copy(RELEASED / "baseline.json", directory)
    files_before = read_files(directory)
    assert (redraw_run(directory / "baseline.json") / "report.html").is_file()
    assert files_before.items() < read_files(directory).items()


def test_comparison_overwrites_only_a_comparison_page(tmp_path):
    comparison = Comparison.from_paths([RELEASED / "baseline.json"])
    for _ in range(2):
        comparison.write_page(tmp_path / "compare.html")
    (tmp_path / "index.html").write_text("User content")
    with pytest.raises(SetupError, match="Give another --output"):
        comparison.write_page(tmp_path / "index.html")


@pytest.mark.parametrize(
    ("damage_table", "expected_cause"),
    [
        (lambda columns: columns.pop("effect"), "no table or column 'effect'"),
        (lambda columns: columns["effect"].pop(), "the columns of 'patching' differ in length"),
        (lambda columns: columns.update(low=[[0, 1]] * len(columns["low"])), "Error"),
    ],
)
def test_damaged_tables_raise_setup_error_and_keep_existing_figures(small_run, damage_table, expected_cause, tmp_path):
    directory, _ = write_run_directory(tmp_path / "run", *small_run)
    tables = json.loads((directory / "tables.json").read_text())
    damage_table(tables["tables"]["patching"])
    (directory / "tables.json").write_text(json.dumps(tables))
    for render_run in (redraw_run, lambda run: Comparison.from_paths([run]).render_page()):
        with pytest.raises(SetupError, match=f"damaged.*{expected_cause}"):
            render_run(directory)
    assert (directory / "figures/patching.png").is_file()
    assert write_run_directory(directory, *small_run)[0] == directory


def test_distinct_names_have_distinct_slugs():
    names = [
        "a/b",
        "a--b",
        "a:b",
        "a-/b",
        "a/-b",
        "a/b/c",
        "a/b--c",
        "a/b@c",
        "a/b@c/d",
        "reference:x",
        "reference/x",
        "a/b~2",
    ]
    assert len(set(map(slugify_name, names))) == len(names)
