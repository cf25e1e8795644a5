"""The summary that is printed to the terminal at the end of a run."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from graphicl.report import formatting
from graphicl.report.outline import PaperOverview, build_overviews, find_paper
from graphicl.report.schema import Report
from graphicl.results import Result
from graphicl.verdict import Verdict

TERMINAL_WIDTH = 100
_MAX_UNFILTERED_RESULT_COUNT = 15  # A run with at most this many results lists them all, even without -v.
_VERDICT_STYLES = {
    Verdict.SUPPORTED: "green",
    Verdict.CONTRADICTED: "red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.NOT_APPLICABLE: "dim",
    Verdict.ERROR: "bold red",
}


def format_verdict_cell(verdict: Verdict) -> Text:
    """Return `verdict` as a coloured table cell, with "n/a" for NOT_APPLICABLE."""
    return Text("n/a" if verdict is Verdict.NOT_APPLICABLE else verdict.value, style=_VERDICT_STYLES[verdict])


def wrap_label(label: str, max_width: int) -> str:
    """Insert a line break before the parameters of a `label` longer than `max_width`, to keep its claim id intact."""
    return label if len(label) <= max_width else label.replace("[", "\n  [", 1)


def create_plain_table() -> Table:
    """Return an empty table without borders, with one space between columns."""
    return Table(box=None, padding=(0, 1, 0, 0), pad_edge=False)


def render_text(*parts: RenderableType, colour: bool) -> str:
    """Render each of `parts` on its own lines, within TERMINAL_WIDTH, with ANSI colours if `colour` is true.

    Strings are printed literally, without rich's markup or emoji codes.
    """
    console = Console(width=TERMINAL_WIDTH, force_terminal=colour, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _collapse_not_applicable(results: Sequence[Result]) -> list[Result]:
    """Replace the results of a claim that is not applicable at any of its parameter values with a single result."""
    collapsed_results = []
    for _, group in groupby(results, lambda result: result.id):
        claim_results = list(group)
        if len(claim_results) > 1 and all(result.verdict is Verdict.NOT_APPLICABLE for result in claim_results):
            collapsed_results.append(claim_results[0].model_copy(update={"params": {"all": "all"}, "paper": None}))
        else:
            collapsed_results += claim_results
    return collapsed_results


def _render_overview(overview: PaperOverview) -> Iterator[RenderableType]:
    """Yield a paper's heading, the table of its headline claims, its summary lines and a blank line."""
    paper = overview.paper
    yield Text(f"{paper.title} ({paper.authors}, arXiv {paper.arxiv})", style="bold")
    if overview.headline_rows:
        table = create_plain_table()
        for heading in ("claim", "answer", "induction circuit"):
            table.add_column(heading, no_wrap=heading == "claim")
        for row in overview.headline_rows:
            description = f"  stricter: {row.description}" if row.is_stricter else row.description
            verdicts = [Text(text, style=_VERDICT_STYLES[verdict]) for verdict, text in row.verdict_texts.items()]
            table.add_row(description, Text("\n").join(verdicts), row.control_summary.replace(", ", "\n"))
        yield table
    yield from overview.summary_lines
    yield ""


def _build_results_table(results: Sequence[Result], confidence_level: str) -> Table:
    """Return a table with one row for each result. `confidence_level` is a formatted percentage."""
    headings = ["verdict", "estimate", f"{confidence_level} interval", "paper", "null model"]
    rows: list[list[str | Text]] = [
        [
            format_verdict_cell(result.verdict),
            formatting.format_number(result.estimate),
            formatting.format_interval(result),
            formatting.format_number(result.paper),
            formatting.format_control(result),
        ]
        for result in results
    ]
    column_widths = [1 + max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    label_width = TERMINAL_WIDTH - sum(column_widths)
    table = create_plain_table()
    table.add_column("claim", overflow="fold")
    for index, heading in enumerate(headings):
        is_numeric = 1 <= index <= 3
        table.add_column(heading, justify="right" if is_numeric else "left", no_wrap=True)
    for result, row in zip(results, rows, strict=True):
        table.add_row(wrap_label(result.label, label_width), *row)
    return table


def _select_table_results(report: Report, verbose: bool, changed_labels: Collection[str]) -> list[Result]:
    """Return the results that `format_summary` lists in its table."""
    if verbose or len(report.claims) <= _MAX_UNFILTERED_RESULT_COUNT:
        return report.claims
    failing_verdicts = (Verdict.CONTRADICTED, Verdict.ERROR)
    return [
        result
        for result in report.claims
        if result.verdict in failing_verdicts or result.label in changed_labels or not find_paper(result)
    ]


def format_summary(
    report: Report, colour: bool = False, verbose: bool = False, changed_labels: Collection[str] = ()
) -> str:
    """Return the terminal summary of `report`: each paper's overview, a table of results, and notes.

    Args:
        report: The run to summarize.
        colour: Whether to use ANSI colours.
        verbose: Whether the table lists every result. Otherwise, except in a small run, it lists only those that are
            contradicted, have an error, are in `changed_labels`, or belong to a user-defined claim.
        changed_labels: The labels of results to list whatever their verdict.
    """
    overviews = build_overviews(report)
    table_results = _select_table_results(report, verbose, changed_labels)
    headline_rows = [row for overview in overviews for row in overview.headline_rows]
    displayed_labels = {result.label for row in headline_rows for result in row.results}
    displayed_labels |= {result.label for result in table_results}
    displayed_results = [result for result in report.claims if result.label in displayed_labels]

    parts: list[RenderableType] = [formatting.format_conditions(report.subject, report.profile_name, report.seed), ""]
    for overview in overviews:
        parts += _render_overview(overview)
    if table_results:
        parts += [_build_results_table(_collapse_not_applicable(table_results), formatting.format_level(report)), ""]
    for reason, labels in formatting.group_by_reason(displayed_results).items():
        affected_results = labels[0] if len(labels) == 1 else f"{len(labels)} results"
        parts.append(f"{affected_results}, {reason}")
    parts += formatting.list_next_steps(displayed_results)
    parts += formatting.list_protocol_changes(report)
    parts += filter(None, [formatting.format_control_legend(displayed_results), formatting.format_control_note(report)])
    tally = formatting.format_tally(report)
    if len(table_results) < len(report.claims):
        tally += ". -v lists them all."
    parts.append(tally)
    return render_text(*parts, colour=colour)
