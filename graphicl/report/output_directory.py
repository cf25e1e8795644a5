"""Reading and writing of a run's output directory, without overwriting other runs or the user's files."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from pydantic import BaseModel, ValidationError, model_validator

from graphicl.common.files import lock_path
from graphicl.errors import SetupError
from graphicl.report.csv_export import format_csv, tabulate_claims
from graphicl.report.figure_rendering import FileName, RenderedFigure, render_figures
from graphicl.report.latex import format_latex_table
from graphicl.report.manifest import MANIFEST_NAME, find_conflicting_files, write_managed_files
from graphicl.report.outline import build_overviews, build_sections
from graphicl.report.pages import render_template
from graphicl.report.schema import Report, slugify_name
from graphicl.report.tables import deserialize_table
from graphicl.store.keys import compute_digest
from graphicl.verdict import Verdict

_REPORT_FILE_NAME = "report.json"
_TABLES_FILE_NAME = "tables.json"


class SavedTables(BaseModel, extra="forbid"):
    """The contents of tables.json.

    Attributes:
        format: The version of the file format.
        tables: The values of each table, by table name and then by column name.
        pictures: The rendered figures of user-defined experiments, whose code is unavailable when a run is redrawn.
        influence: Each estimate's influence values by result label, for a paired comparison with another run.
    """

    format: Literal[1] = 1
    tables: dict[FileName, dict[str, list[Any]]] = {}
    pictures: list[RenderedFigure] = []
    influence: dict[str, list[float]] = {}

    @model_validator(mode="after")
    def _validate_column_lengths(self) -> Self:
        """Raise ValueError if a table's columns differ in length."""
        for name, columns in self.tables.items():
            if len(set(map(len, columns.values()))) > 1:
                raise ValueError(f"the columns of '{name}' differ in length")
        return self

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """Return the tables as DataFrames, by name."""
        return {name: deserialize_table(columns) for name, columns in self.tables.items()}


def create_damage_error(tables_path: Path | str, cause: str) -> SetupError:
    """Return the error for a tables.json that cannot be parsed or drawn, with `cause` in its message."""
    return SetupError(
        f"{tables_path} is damaged, or from a newer version of graphicl ({cause}). Run the claims again to rewrite it."
    )


def read_run(run_path: Path) -> tuple[Report, SavedTables]:
    """Read a saved run's report and tables.

    Args:
        run_path: A run's directory, its report.json, or a baseline file. A baseline gives empty tables.

    Raises:
        SetupError: If the report is missing or invalid, or tables.json is invalid.
    """
    report_path = run_path / _REPORT_FILE_NAME if run_path.is_dir() else run_path
    report = Report.read(report_path)
    tables_path = report_path.with_name(_TABLES_FILE_NAME)
    if report_path.name != _REPORT_FILE_NAME or not tables_path.is_file():
        return report, SavedTables()
    try:
        return report, SavedTables.model_validate_json(tables_path.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise create_damage_error(tables_path, cause) from error


def render_run_files(report: Report, saved_tables: SavedTables) -> tuple[dict[str, bytes], list[str]]:
    """Render a run's figures, CSV and LaTeX tables, and Markdown and HTML pages.

    Returns:
        The contents of each file by relative path, and an error message for each figure that could not be drawn.
    """
    tables = saved_tables.to_frames()
    figures, figure_errors = render_figures(tables, built_in=True)
    figures += saved_tables.pictures
    exported_tables = {"claims": tabulate_claims(report), **tables}
    table_files = {f"tables/{name}.csv": format_csv(table) for name, table in exported_tables.items()}
    table_files["tables/claims.tex"] = format_latex_table(report)
    context = {
        "report": report,
        "overviews": build_overviews(report),
        "figures": figures,
        "sections": build_sections(report, figures),
        "files": table_files,
    }
    pages = {name: render_template(name, **context) for name in ("report.md", "report.html")}
    figure_files = {f"figures/{name}": content for figure in figures for name, content in figure.files.items()}
    text_files = {name: text.encode() for name, text in (table_files | pages).items()}
    return figure_files | text_files, figure_errors


def _generate_candidate_directories(directory: Path) -> Iterator[Path]:
    """Yield those of `directory`, `directory`~2, `directory`~3 and so on that can hold a report.

    The numbered names cannot collide with another subject's directory, because no slug contains a tilde.
    """
    numbered_directories = (directory.with_name(f"{directory.name}~{number}") for number in count(2))
    return filter(_is_report_directory, chain([directory], numbered_directories))


def _is_report_directory(directory: Path) -> bool:
    """Return whether `directory` is absent, empty, or was created by graphicl.

    A model's directory, which has a config.json, never qualifies, even if a report was once written into it.
    """
    if not directory.is_dir():
        return not directory.exists()
    has_report = (directory / MANIFEST_NAME).is_file() or (directory / _REPORT_FILE_NAME).is_file()
    is_empty = not any(path.is_file() for path in directory.rglob("*"))  # A failed write leaves empty subdirectories.
    return is_empty or (has_report and not (directory / "config.json").exists())


def _read_existing_run(directory: Path) -> tuple[Report, SavedTables] | None:
    """Return the run saved in `directory`, with empty tables if they are damaged, or None if there is no valid run."""
    with suppress(SetupError):
        return read_run(directory)
    if (directory / MANIFEST_NAME).is_file():
        with suppress(SetupError):
            return Report.read(directory / _REPORT_FILE_NAME), SavedTables()
    return None


def _get_completed_results(report: Report) -> set[tuple[str, int]]:
    """Return the (label, revision) of each result whose verdict is not ERROR."""
    return {(result.label, result.revision) for result in report.claims if result.verdict is not Verdict.ERROR}


def _digest_conditions(report: Report) -> str:
    """Return a digest of all that a run's estimates depend on, apart from the claims and the code."""
    subject = report.subject.model_dump(include={"revision", "dtype", "engine", "start_tokens"})
    device_type = report.subject.device.partition(":")[0]
    options = [option for option in report.command if option.startswith(("--tokenizer=", "--decide="))]
    return compute_digest(subject, device_type, report.settings, report.seed, report.looks, options)


def _get_archive_directory(directory: Path, report: Report) -> Path:
    """Return the subdirectory of `directory` that only runs of the same claims under the same conditions share."""
    digest = compute_digest(sorted(_get_completed_results(report)), _digest_conditions(report))[:8]
    return directory / "other" / f"{slugify_name(report.profile_name)}-seed{report.seed}-{digest}"


def save_run(reports_directory: Path, report: Report, saved_tables: SavedTables) -> tuple[Path, list[str]]:
    """Write a run to its subject's subdirectory of `reports_directory`, with `write_run_directory`.

    Returns:
        The directory that was written, and notes to show to the user.
    """
    return write_run_directory(reports_directory / slugify_name(report.subject.canonical_name), report, saved_tables)


def write_run_directory(requested_directory: Path, report: Report, saved_tables: SavedTables) -> tuple[Path, list[str]]:
    """Write all files of a run to `requested_directory`, or to a numbered sibling if the user's files are in the way.

    If the directory already holds a run, the run with more completed results gets the directory, and the new run wins
    a tie. The other run is archived under other/, unless the new run supersedes it.

    Returns:
        The directory that was written, and notes to show to the user.
    """
    rendered_files, figure_errors = render_run_files(report, saved_tables)
    files = {
        _REPORT_FILE_NAME: report.to_json().encode(),
        _TABLES_FILE_NAME: saved_tables.model_dump_json().encode(),
        **rendered_files,
    }
    with lock_path(requested_directory):
        directory, notes = _write_run_files(requested_directory, report, files)
    figure_notes = [f"A figure was not drawn: {error}." for error in figure_errors]
    return directory, [*figure_notes, *notes]


def _is_superseded(existing_report: Report, report: Report) -> bool:
    """Return whether `report` has all completed results of `existing_report`, under the same conditions."""
    has_all_results = _get_completed_results(existing_report) <= _get_completed_results(report)
    return has_all_results and _digest_conditions(existing_report) == _digest_conditions(report)


def _write_run_files(requested_directory: Path, report: Report, files: dict[str, bytes]) -> tuple[Path, list[str]]:
    """Write the rendered `files` by the rules of `write_run_directory`, and return the directory and the notes."""
    for directory in _generate_candidate_directories(requested_directory):
        existing_run = _read_existing_run(directory)
        managed_paths = (_REPORT_FILE_NAME, _TABLES_FILE_NAME) if existing_run else ()
        if not find_conflicting_files(directory, files, managed_paths):
            break
    notes = []
    if directory != requested_directory:
        notes.append(f"{requested_directory} has files that graphicl did not write, so it was left alone.")
    if existing_run:
        existing_report, existing_tables = existing_run
        if len(_get_completed_results(existing_report)) > len(_get_completed_results(report)):
            archive_directory, _ = _write_run_files(_get_archive_directory(directory, report), report, files)
            return archive_directory, [*notes, f"{directory} holds a run of more claims, which was kept."]
        if not _is_superseded(existing_report, report):
            archive_directory, _ = write_run_directory(
                _get_archive_directory(directory, existing_report), existing_report, existing_tables
            )
            notes.append(f"The run before this one was moved to {archive_directory}.")
    write_managed_files(directory, files)
    return directory, notes


def redraw_run(run_path: Path) -> Path:
    """Render a saved run's pages, figures and tables again, and return the directory that they were written to.

    They are written beside report.json. For a baseline, or if that would overwrite unmanaged files, they are written
    to a subdirectory.

    Args:
        run_path: A run's directory, its report.json, or a baseline file.

    Raises:
        SetupError: If the run cannot be read, or a figure cannot be drawn from its tables.
    """
    files, figure_errors = render_run_files(*read_run(run_path))
    run_directory = run_path if run_path.is_dir() else run_path.parent
    if figure_errors:
        raise create_damage_error(run_directory / _TABLES_FILE_NAME, figure_errors[0])
    candidates: Iterator[Path]
    if run_path.is_dir() or run_path.name == _REPORT_FILE_NAME:
        candidates = chain([run_directory], _generate_candidate_directories(run_directory / "pages"))
    else:
        candidates = _generate_candidate_directories(run_directory / f"{run_path.stem}.pages")
    output_directory = next(directory for directory in candidates if not find_conflicting_files(directory, files))
    write_managed_files(output_directory, files)
    return output_directory
