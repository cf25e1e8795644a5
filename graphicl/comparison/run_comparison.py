"""Comparison of several saved runs, as terminal output and as an HTML page."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import pandas as pd
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from graphicl.common.files import translate_write_errors, write_file
from graphicl.comparison import checkpoint_series
from graphicl.comparison.difference import FALSE_POSITIVE_RATE, Difference
from graphicl.comparison.saved_runs import (
    SavedRun,
    can_affect_result,
    find_differing_settings,
    list_cautions,
    read_runs,
)
from graphicl.errors import SetupError
from graphicl.figures import ComparedRun, Drawing
from graphicl.registry import get_figure_name, get_registry
from graphicl.report import formatting
from graphicl.report.csv_export import format_csv
from graphicl.report.figure_rendering import RenderedFigure, apply_style, describe_figure_error
from graphicl.report.output_directory import create_damage_error
from graphicl.report.pages import render_template
from graphicl.report.terminal import TERMINAL_WIDTH, create_plain_table, format_verdict_cell, render_text, wrap_label
from graphicl.results import Result
from graphicl.verdict import Verdict

_RUNS_PER_TABLE = 3
_RUN_COLUMN_WIDTH = 20
PairDifferences = dict[tuple[SavedRun, SavedRun], Difference]  # The keys are (earlier run, later run).


@dataclass(frozen=True)
class Comparison:
    """A comparison of saved runs, with one row for each result label and one column for each run."""

    runs: list[SavedRun]

    @classmethod
    def from_paths(cls, paths: Sequence[Path]) -> "Comparison":
        """Return the comparison of the run directories or report files at `paths`."""
        return cls(read_runs(paths))

    @cached_property
    def differences(self) -> dict[str, PairDifferences]:
        """The pairwise differences, for each label that has an estimate in any run.

        A pair of runs is included if both have the result with an interval, at the same claim revision.
        """
        labels = (label for run in self.runs for label, result in run.results.items() if result.estimate is not None)
        differences: dict[str, PairDifferences] = {label: {} for label in labels}
        for run_pair in combinations(self.runs, 2):
            differing_sections = {section for section, _ in find_differing_settings(run_pair)}
            for label, pair_differences in differences.items():
                if difference := _compute_difference(label, run_pair, differing_sections):
                    pair_differences[run_pair] = difference
        return differences

    @cached_property
    def error_rate(self) -> float:
        """The false positive rate of each difference: FALSE_POSITIVE_RATE with a Bonferroni correction."""
        return FALSE_POSITIVE_RATE / max(self._difference_count, 1)

    @property
    def _difference_count(self) -> int:
        """The number of differences, over all results and pairs of runs."""
        return sum(map(len, self.differences.values()))

    @cached_property
    def _series(self) -> checkpoint_series.CheckpointSeries:
        """The checkpoint series among `runs`."""
        return checkpoint_series.find_series(self.runs)

    @cached_property
    def _onsets(self) -> list[tuple[str, str]]:
        """(label, sentence) for each result that starts or stops being supported within a checkpoint series."""
        return list(checkpoint_series.describe_onsets(self._series, list(self.rows)))

    @cached_property
    def significant_differences(self) -> dict[str, PairDifferences]:
        """The differences that are significant at `error_rate`, by label.

        Labels with conflicting verdicts come first, then those with the largest ratio of difference to half-width.
        Each label's pairs are in descending order of absolute difference.
        """
        significant_differences: dict[str, PairDifferences] = {}
        for label, pair_differences in self.differences.items():
            entries = [
                (run_pair, difference)
                for run_pair, difference in pair_differences.items()
                if difference.is_significant(self.error_rate)
            ]
            if entries:
                significant_differences[label] = dict(sorted(entries, key=lambda entry: -abs(entry[1].value)))

        def compute_sort_key(label: str) -> tuple[bool, float]:
            """Rank verdict conflicts first, and then by the largest |difference| / half-width, descending."""
            max_ratio = max(
                abs(difference.value) / difference.compute_half_width(self.error_rate)
                for difference in significant_differences[label].values()
            )
            return label not in self.verdict_conflicts, -max_ratio

        sorted_labels = sorted(significant_differences, key=compute_sort_key)
        return {label: significant_differences[label] for label in sorted_labels}

    @cached_property
    def verdict_conflicts(self) -> dict[str, str]:
        """For each label that is supported in one run and contradicted in another, a text that names those runs.

        Only the results at the claim's latest revision are considered.
        """
        conflicts = {}
        for label in self.differences:
            results = [(run.name, run.results[label]) for run in self.runs if label in run.results]
            latest_revision = max(result.revision for _, result in results)
            verdicts = [(name, result.verdict) for name, result in results if result.revision == latest_revision]
            supporting_runs = ", ".join(name for name, verdict in verdicts if verdict is Verdict.SUPPORTED)
            contradicting_runs = ", ".join(name for name, verdict in verdicts if verdict is Verdict.CONTRADICTED)
            if supporting_runs and contradicting_runs:
                conflicts[label] = f"supported on {supporting_runs}; contradicted on {contradicting_runs}"
        return conflicts

    @cached_property
    def rows(self) -> dict[str, list[Result | None]]:
        """Each label's result in every run, or None where it is missing. Labels that changed come first."""
        labels = dict.fromkeys([*self.significant_differences, *self.verdict_conflicts, *self.differences])
        return {label: [run.results.get(label) for run in self.runs] for label in labels}

    def find_first_difference(self, label: str, run: SavedRun) -> tuple[SavedRun, Difference] | None:
        """Return the first earlier run that is comparable with `run` on `label`, and their difference, or None."""
        for (earlier_run, later_run), difference in self.differences[label].items():
            if later_run is run:
                return earlier_run, difference
        return None

    def group_findings(self) -> dict[str, list[tuple[str, str]]]:
        """Return a (label, sentence) pair for each finding, grouped by heading."""
        findings = {}
        if self._series:
            findings["Where claims start or stop holding"] = self._onsets
        findings["Real changes"] = [(label, self._describe_change(label)) for label in self.significant_differences]
        findings["Supported in one run and contradicted in another"] = [
            (label, self._describe_conflict(label)) for label in self.verdict_conflicts
        ]
        return findings

    def _describe_conflict(self, label: str) -> str:
        """Describe the conflicting verdicts of `label`, with a note if no difference is significant."""
        description = f"{label}: {self.verdict_conflicts[label]}."
        if label not in self.significant_differences:
            description += " The difference is within the noise."
        return description

    def _describe_change(self, label: str) -> str:
        """Describe the largest significant difference of `label`."""
        significant_differences = self.significant_differences[label]
        run_pair, difference = next(iter(significant_differences.items()))
        earlier_text, later_text = (
            f"{formatting.format_number(run.results[label].estimate)} on {run.name} ({run.results[label].verdict})"
            for run in run_pair
        )
        difference_text = f"{formatting.format_number(difference.value)} {difference.format_interval(self.error_rate)}"
        if difference.is_paired:
            difference_text += ", paired"
        description = f"{label}: from {earlier_text} to {later_text}, a difference of {difference_text}."
        later_result = run_pair[1].results[label]
        if any(can_affect_result(section, later_result) for section, _ in find_differing_settings(run_pair)):
            description += " Their settings differ, which may be the cause."
        if len(significant_differences) > 1:
            pair_count = len(self.differences[label])
            description += f" It is real in {len(significant_differences)} of {pair_count} pairs of runs."
        return description

    def describe_method(self) -> str:
        """Return the paragraph that explains the significance test and its confidence level."""
        return (
            f"A change is real if it is beyond the noise of both runs. All {self._difference_count:,} differences "
            f"share one {FALSE_POSITIVE_RATE:.0%} chance of a false alarm, so the interval of a real change is at "
            f"{100 * (1 - self.error_rate):.6g}%. Runs on the same prompts are paired."
        )

    def list_cautions(self) -> list[str]:
        """Return a sentence for each difference between the runs, other than the model, that can change a verdict."""
        return list(list_cautions(self.runs))

    def format_table(self, colour: bool = False) -> str:
        """Return the cautions, findings and result tables as terminal text, with ANSI colours if `colour` is true."""
        parts: list[RenderableType] = [*self.list_cautions(), self.describe_method()]
        for heading, findings in self.group_findings().items():
            parts += ["", Text(f"{heading}: {len(findings)}", style="bold")]
            parts += [f"- {sentence}" for _, sentence in findings]
        for start in range(0, len(self.runs), _RUNS_PER_TABLE):
            parts += ["", self._build_terminal_table(slice(start, start + _RUNS_PER_TABLE))]
        return render_text(*parts, colour=colour)

    def _build_terminal_table(self, run_slice: slice) -> Table:
        """Return a table of the verdicts and estimates of `runs[run_slice]`."""
        runs = self.runs[run_slice]
        table = create_plain_table()
        table.add_column("claim", overflow="fold")
        for run in runs:
            heading = run.name if len(run.name) <= _RUN_COLUMN_WIDTH else re.sub("(?<=/)|(?=@)", "\n", run.name)
            table.add_column(Text(heading), width=_RUN_COLUMN_WIDTH, overflow="fold")
        label_width = TERMINAL_WIDTH - (_RUN_COLUMN_WIDTH + 1) * len(runs)
        for label, results in self.rows.items():
            cells = [
                format_verdict_cell(result.verdict) + f" {formatting.format_number(result.estimate)}" if result else ""
                for result in results[run_slice]
            ]
            table.add_row(wrap_label(label, label_width), *cells)
        return table

    def generate_drawings(self) -> Iterator[tuple[Callable[..., object], Drawing]]:
        """Yield (figure function, drawing) for each figure of the comparison. Iterate inside `apply_style()`."""
        onset_labels = [label for label, _ in self._onsets]
        labels = list(dict.fromkeys([*onset_labels, *self.rows]))
        series_table = checkpoint_series.tabulate_series(self._series, labels)
        if len(series_table):
            yield checkpoint_series.draw_series, checkpoint_series.draw_series(series_table)
        compared_runs = [
            ComparedRun(run.name, run.report.subject.parameters or 0, run.results, run.saved_tables.to_frames())
            for run in self.runs
        ]
        for draw in get_registry().comparisons:
            for drawing in draw(compared_runs):
                yield draw, drawing

    def _tabulate_differences(self) -> pd.DataFrame:
        """Return one row for each difference. Its interval is uncorrected, and the column "real" uses `error_rate`."""
        return pd.DataFrame(
            {
                "claim": label,
                "from": earlier_run.name,
                "to": later_run.name,
                "difference": difference.value,
                "low": difference.value - difference.compute_half_width(FALSE_POSITIVE_RATE),
                "high": difference.value + difference.compute_half_width(FALSE_POSITIVE_RATE),
                "paired": difference.is_paired,
                "real": difference.is_significant(self.error_rate),
            }
            for label, pair_differences in self.differences.items()
            for (earlier_run, later_run), difference in pair_differences.items()
        )

    def render_page(self) -> str:
        """Return the comparison as a self-contained HTML page.

        Raises:
            SetupError: If a figure cannot be drawn from a run's saved tables.
        """
        tables = {"differences": self._tabulate_differences()}
        figures = []
        try:
            with apply_style():
                for draw, drawing in self.generate_drawings():
                    figure_tables = {} if drawing.data is None else {get_figure_name(draw): drawing.data}
                    figures.append(RenderedFigure.from_drawing(draw, drawing, figure_tables))
                    tables |= figure_tables
        except (LookupError, TypeError, ValueError) as error:
            raise create_damage_error("A run's tables.json", describe_figure_error(error)) from error
        files = {f"tables/{name}.csv": format_csv(table) for name, table in tables.items()}
        return render_template("compare.html", comparison=self, figures=figures, files=files, verdicts=list(Verdict))

    def write_page(self, path: Path) -> None:
        """Write the HTML page to `path`.

        Raises:
            SetupError: If `path` exists and is not a comparison page, or cannot be written.
        """
        with translate_write_errors(path.parent):
            if path.exists() and b"<title>Claims by model</title>" not in path.read_bytes():
                raise SetupError(f"{path} exists and is not a graphicl comparison page. Give another --output.")
        write_file(path, self.render_page())


def _compute_difference(
    label: str, run_pair: tuple[SavedRun, SavedRun], differing_sections: set[str]
) -> Difference | None:
    """Return the difference between two runs' estimates of `label`, or None if they are not comparable.

    The difference is paired if both runs used the same prompts and sampling units, and saved their influences.
    """
    earlier, later = (run.results.get(label) for run in run_pair)
    if not (earlier and later and earlier.interval and later.interval and earlier.revision == later.revision):
        return None
    influences = [run.saved_tables.influence.get(label, []) for run in run_pair]
    seeds = {run.report.get_origin(label).seed for run in run_pair}
    has_same_prompts = len(seeds) == 1 and not any(can_affect_result(section, later) for section in differing_sections)
    has_same_units = earlier.units == later.units and earlier.growth == later.growth
    has_matching_influences = len(influences[0]) == len(influences[1]) > 0
    is_paired = has_same_prompts and has_same_units and has_matching_influences
    return Difference.from_results(earlier, later, influences if is_paired else None)
