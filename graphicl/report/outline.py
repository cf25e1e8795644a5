"""The structure of a report: an overview of each paper, followed by sections of results with their figures."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from graphicl.registry import get_registry
from graphicl.registry.records import Paper
from graphicl.report import formatting
from graphicl.report.figure_rendering import RenderedFigure
from graphicl.report.schema import Report
from graphicl.results import Result
from graphicl.store.keys import compute_digest
from graphicl.verdict import Verdict

_PLURAL_STATUSES = {"passes": "pass", "fails": "fail"}


@dataclass(frozen=True)
class HeadlineRow:
    """One row of a paper's overview: a headline claim or its stricter partner, over all its parameter values.

    Attributes:
        description: The claim in a few words.
        is_stricter: Whether the claim is the stricter partner of a headline claim.
        results: The claim's result for each parameter value.
    """

    description: str
    is_stricter: bool
    results: list[Result]

    @property
    def verdict_texts(self) -> dict[Verdict, str]:
        """The display text of each verdict that occurs, prefixed with its count if the verdicts differ."""
        counts = Counter(result.verdict for result in self.results)
        return {
            verdict: f"{counts[verdict]} {verdict.value}" if len(counts) > 1 else verdict.value
            for verdict in Verdict
            if counts[verdict]
        }

    @property
    def control_summary(self) -> str:
        """The control status if all results share one, and otherwise the count of each status."""
        counts = Counter(filter(None, map(formatting.format_control, self.results)))
        if len(counts) == 1 and counts.total() == len(self.results):
            return next(iter(counts))
        parts = []
        for status in formatting.CONTROL_STATUS_DESCRIPTIONS:
            if count := counts[status]:
                status_text = _PLURAL_STATUSES.get(status, status) if count > 1 else status
                parts.append(f"{count} {status_text}")
        return ", ".join(parts)


@dataclass(frozen=True)
class PaperOverview:
    """The overview of one paper, at the top of a report.

    Attributes:
        paper: The registered paper.
        headline_rows: A row for each of its headline and partner claims that the run includes.
        summary_lines: The sentences shown below the rows.
    """

    paper: Paper
    headline_rows: list[HeadlineRow]
    summary_lines: list[str]


def find_paper(result: Result) -> Paper | None:
    """Return the paper with a family that is a prefix of the claim id, or None if no paper has one."""
    return next((paper for paper in get_registry().papers if result.id.startswith(tuple(paper.claim_prefixes))), None)


def build_overviews(report: Report) -> list[PaperOverview]:
    """Return an overview of each registered paper, including those without results in `report`."""
    overviews = []
    for paper in get_registry().papers:
        results = [result for result in report.claims if find_paper(result) is paper]
        headline_rows = _build_headline_rows(paper, results)
        summary_lines = paper.summary(results)
        if not results:
            summary_lines = ["None of its claims is in this run."]
        elif not (headline_rows or summary_lines):
            summary_lines = ["None of its main claims is in this run."]
        elif len(headline_rows) < 2 * len(paper.headlines):
            summary_lines.append("Its other headline claims are not in this run.")
        overviews.append(PaperOverview(paper, headline_rows, summary_lines))
    return overviews


def _build_headline_rows(paper: Paper, results: Sequence[Result]) -> list[HeadlineRow]:
    """Return a row for each headline claim and partner claim of `paper` that occurs in `results`."""
    rows = []
    for headline in paper.headlines:
        for claim_id, description, is_stricter in (
            (headline.claim, headline.description, False),
            (headline.strict_claim, headline.strict_description, True),
        ):
            if claim_results := [result for result in results if result.id == claim_id]:
                rows.append(HeadlineRow(description, is_stricter, claim_results))
    return rows


@dataclass(frozen=True)
class ReportSection:
    """A titled group of results, and the figures that show them."""

    title: str
    results: list[Result]
    figures: list[RenderedFigure]

    @property
    def results_by_claim(self) -> list[list[Result]]:
        """The groups of consecutive results that have the same claim id and statement."""
        return [list(group) for _, group in groupby(self.results, lambda result: (result.id, result.statement))]


def build_sections(report: Report, figures: Sequence[RenderedFigure]) -> list[ReportSection]:
    """Group the results of `report` into sections, and assign each of the `figures` to one section.

    A result belongs to the section of its first rendered figure, or else to that of its claim family. Claims without
    an estimate at any parameter value follow in one section. Each remaining figure then gets a section of its own.
    """
    unassigned_figures = {figure.name: figure for figure in figures}
    measured_ids = {result.id for result in report.claims if result.estimate is not None}
    results_by_title: dict[str, list[Result]] = {}
    for result in sorted(report.claims, key=lambda result: result.id not in measured_ids):
        if result.id in measured_ids:
            figure_titles = (unassigned_figures[name].title for name in result.figures if name in unassigned_figures)
            title = next(figure_titles, None) or result.id.partition(".")[0].capitalize()
        else:
            title = "Claims without an estimate"
        results_by_title.setdefault(title, []).append(result)

    sections = []
    for title, results in results_by_title.items():
        figure_names = dict.fromkeys(name for result in results if result.id in measured_ids for name in result.figures)
        section_figures = []
        for name in figure_names:
            figure = unassigned_figures.get(name)
            # A figure whose title is that of another section is reserved for that section.
            if figure and (figure.title == title or figure.title not in results_by_title):
                section_figures.append(unassigned_figures.pop(name))
        sections.append(ReportSection(title, results, section_figures))
    sections += [ReportSection(figure.title, [], [figure]) for figure in unassigned_figures.values()]
    return sections


def build_anchor(result: Result) -> str:
    """Return the HTML id of `result`: its sanitized label, plus a digest if two labels could sanitize to the same."""
    sanitized_label = re.sub(r"[^A-Za-z0-9.-]", "_", result.label.removesuffix("]"))
    is_unambiguous = re.fullmatch(r"[a-z0-9-]+\.[a-z0-9.-]+(\[[A-Za-z0-9.,-]+\])?", result.label)
    return sanitized_label if is_unambiguous else f"{sanitized_label}-{compute_digest(result.label)[:4]}"
