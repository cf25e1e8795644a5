"""The saved runs in a comparison: their display names, their training steps, and the differences in their settings."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from graphicl.registry import get_registry
from graphicl.report import formatting
from graphicl.report.output_directory import SavedTables, read_run
from graphicl.report.schema import Report
from graphicl.results import Result

# The groups are the training run, the prefix of the step number, and the step number.
_CHECKPOINT_PATTERN = re.compile(r"(.*?)[/@]?((?<![^/])checkpoint-|(?<=@)(?:[^@/]*[-_])?step[-_]?)(\d+)[^/]*/?")


@dataclass(frozen=True, eq=False)
class SavedRun:
    """A saved run, which is one column of a comparison. Instances are compared and hashed by identity.

    Attributes:
        report: The contents of report.json.
        saved_tables: The contents of tables.json, which are empty for a baseline.
        name: The display name, unique within the comparison.
    """

    report: Report
    saved_tables: SavedTables
    name: str = ""

    @cached_property
    def results(self) -> dict[str, Result]:
        """The run's results by label."""
        return self.report.results_by_label

    @cached_property
    def checkpoint(self) -> tuple[str, int] | None:
        """(training run, step), from a directory such as checkpoint-500 or a revision such as step1000, or None."""
        match = _CHECKPOINT_PATTERN.fullmatch(self.report.subject.canonical_name)
        return (match[1], int(match[3])) if match else None

    @cached_property
    def settings(self) -> dict[tuple[str, str], Any]:
        """The profile's values by (section, key)."""
        sections = {name: values for name, values in self.report.profile.items() if isinstance(values, Mapping)}
        return {(name, key): value for name, values in sections.items() for key, value in values.items()}


def read_runs(paths: Sequence[Path]) -> list[SavedRun]:
    """Read the runs at `paths`, and give each a unique display name.

    The order of `paths` is kept, except that the checkpoints of one training run are grouped and sorted by step.
    """
    runs = [SavedRun(*read_run(path)) for path in paths]
    group_keys = [run.checkpoint[0] if run.checkpoint else run for run in runs]

    def compute_sort_key(index: int) -> tuple[int, tuple[str | int, ...]]:
        """Order groups by their first appearance, and the runs within a group by checkpoint."""
        return group_keys.index(group_keys[index]), runs[index].checkpoint or ()

    sorted_runs = [runs[index] for index in sorted(range(len(runs)), key=compute_sort_key)]
    names = _build_display_names(sorted_runs)
    return [replace(run, name=name) for run, name in zip(sorted_runs, names, strict=True)]


def shorten_names(names: Sequence[str]) -> list[str]:
    """Return for each path in `names` the fewest trailing components that distinguish it from the other paths."""

    def shorten_name(name: str) -> str:
        """Return the shortest path suffix of `name` with which no other name ends."""
        components = name.rstrip("/").split("/")
        other_names = [other.rstrip("/") for other in names if other != name]
        for component_count in range(1, len(components)):
            suffix = "/".join(components[-component_count:])
            if not any(f"/{other}".endswith(f"/{suffix}") for other in other_names):
                return suffix
        return name

    return [shorten_name(name) for name in names]


def _build_display_names(runs: Sequence[SavedRun]) -> list[str]:
    """Return a unique name for each run.

    Runs of the same subject are qualified by whichever of seed, dtype and profile differ, or else by a number.
    """
    subjects = [run.report.subject for run in runs]
    names = shorten_names(
        [subject.title if subject.title != subject.name else subject.canonical_name for subject in subjects]
    )
    conditions = [(f"seed {run.report.seed}", run.report.subject.dtype, run.report.profile_name) for run in runs]
    qualified_names = []
    for name, run_conditions in zip(names, conditions, strict=True):
        same_name_conditions = [conditions[index] for index, other in enumerate(names) if other == name]
        qualifiers = [
            value
            for index, value in enumerate(run_conditions)
            if any(other[index] != value for other in same_name_conditions)
        ]
        qualified_names.append(", ".join([name, *qualifiers]))
    name_counts = Counter(qualified_names)
    return [name if name_counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(qualified_names, 1)]


def find_differing_settings(runs: Sequence[SavedRun]) -> list[tuple[str, str]]:
    """Return the (section, key) of each profile setting whose value is not the same in all `runs`."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def can_affect_result(section: str, result: Result) -> bool:
    """Return whether the profile `section` can affect `result`.

    A section that belongs to no experiment, such as [words], can affect any result. A result that lists no sections
    can be affected by any section.
    """
    experiment_sections = {experiment.section for experiment in get_registry().experiments.values()}
    return section in result.sections or not result.sections or section not in experiment_sections


def list_cautions(runs: Sequence[SavedRun]) -> Iterator[str]:
    """Yield a sentence for each difference between the `runs`, other than the model, that can change a verdict."""
    yield from _describe_run_warnings(runs)
    seeds = [run.report.seed for run in runs]
    if len(set(seeds)) > 1:
        yield f"The seeds differ, and with them every claim's prompts: {_format_values_by_run(runs, seeds)}."
    dtypes = [run.report.subject.dtype for run in runs]
    if len(set(dtypes)) > 1:
        yield f"The dtypes differ: {_format_values_by_run(runs, dtypes)}."
    measured_results = [result for run in runs for result in run.results.values() if result.estimate is not None]
    yield from _describe_profile_differences(runs, measured_results)
    claim_revisions = {(result.id, result.revision) for result in measured_results}
    revision_counts = Counter(claim_id for claim_id, _ in claim_revisions)
    if revised_ids := sorted(claim_id for claim_id, count in revision_counts.items() if count > 1):
        yield f"These claims are not comparable, as their definitions differ: {', '.join(revised_ids)}."


def _describe_run_warnings(runs: Sequence[SavedRun]) -> Iterator[str]:
    """Yield each distinct warning, including that a run is partial, with the names of the runs that it applies to."""
    label_count = len({label for run in runs for label in run.results})
    names_by_warning: dict[str, list[str]] = {}
    for run in runs:
        coverage_notes = []
        if len(run.results) < label_count:
            coverage_notes.append(f"with {len(run.results)} of the {label_count} results here")
        if run.report.selection:
            coverage_notes.append(f"chosen by {run.report.selection}")
        warnings = formatting.list_warnings(run.report)
        if coverage_notes:
            warnings.append(", ".join(["Partial", *coverage_notes]))
        for warning in warnings:
            names_by_warning.setdefault(warning, []).append(run.name)
    for warning, names in names_by_warning.items():
        affected_runs = "every run" if len(names) == len(runs) else ", ".join(names)
        yield f"{warning}: {affected_runs}."


def _describe_profile_differences(runs: Sequence[SavedRun], measured_results: Sequence[Result]) -> Iterator[str]:
    """Yield a sentence for each profile section that differs between `runs` and can affect the `measured_results`."""
    differing_settings = find_differing_settings(runs)
    claim_count = len({result.id for result in measured_results})
    # An older report does not list the sections that a claim reads. If a newer report does, use its list for both.
    ids_with_sections = {result.id for result in measured_results if result.sections}
    results = [result for result in measured_results if result.sections or result.id not in ids_with_sections]
    for section in dict.fromkeys(section for section, _ in differing_settings):
        affected_ids = dict.fromkeys(result.id for result in results if can_affect_result(section, result))
        if not affected_ids:
            continue
        descriptions = []
        for setting_section, key in differing_settings:
            if setting_section == section:
                values = [run.settings.get((section, key)) for run in runs]
                descriptions.append(f"{key} is {_format_values_by_run(runs, values)}")
        affected_claims = "any claim" if len(affected_ids) == claim_count > 1 else ", ".join(affected_ids)
        yield f"The profiles differ under [{section}]: {'. '.join(descriptions)}. That bears on {affected_claims}."


def _format_values_by_run(runs: Sequence[SavedRun], values: Sequence[object]) -> str:
    """Format one value per run as "0 for a, b; 1 for c". Long values are truncated in the middle."""
    names_by_value: dict[str, list[str]] = {}
    for run, value in zip(runs, values, strict=True):
        names_by_value.setdefault("unset" if value is None else str(value), []).append(run.name)
    groups = []
    for text, names in names_by_value.items():
        truncated_text = text if len(text) < 45 else f"{text[:20]} … {text[-20:]}"
        groups.append(f"{truncated_text} for {', '.join(names)}")
    return "; ".join(groups)
