"""Chooses the baseline that a run is compared with, or the file that it is saved to as a baseline."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from graphicl.comparison.baselines import (
    choose_new_baseline_path,
    find_baselines,
    is_same_subject,
    list_differing_sections,
)
from graphicl.comparison.regression import BaselineMode, RegressionChecker
from graphicl.errors import SetupError
from graphicl.report.schema import Report


@dataclass(frozen=True)
class BaselineChoice:
    """A run's use of a baseline. At most one of `checker` and `save_path` is set.

    Attributes:
        header: The header line that describes the choice.
        checker: Compares the run's results with the baseline.
        save_path: The file to save the run to as a baseline.
    """

    header: str
    checker: RegressionChecker | None = None
    save_path: Path | None = None


def choose_baseline(config: pytest.Config, run_report: Report) -> BaselineChoice:
    """Return the baseline that --baseline names or, by default, a saved one with the same subject and profile.

    Args:
        config: pytest's config, with --baseline, --baseline-mode and --save-baseline.
        run_report: The run's report, which needs no results yet.

    Raises:
        SetupError: If --baseline cannot be read, or saving would overwrite that of another subject or profile.
    """
    baseline_option = config.option.baseline
    is_saving = config.option.save_baseline
    root = config.rootpath
    mode = BaselineMode(config.option.baseline_mode)
    if baseline_option == "none":
        return BaselineChoice("baseline: none, as asked")
    if baseline_option:
        return _choose_explicit_baseline(Path(baseline_option).expanduser(), run_report, root, is_saving, mode)
    baselines = find_baselines(run_report, root, shipped=not is_saving)
    matching_paths = (path for path, report in baselines.items() if not list_differing_sections(report, run_report))
    matching_path = next(matching_paths, None)
    if is_saving:
        return _create_save_choice(matching_path or choose_new_baseline_path(run_report, root))
    if matching_path:
        baseline = baselines[matching_path]
        description = matching_path.name
        if baseline.selection:
            description += f", which covers only some claims ({baseline.selection})"
        return _create_comparison_choice(RegressionChecker(baseline, run_report, mode), description)
    mismatches = "".join(
        f". {path.name} has other values under {', '.join(list_differing_sections(report, run_report))}"
        for path, report in baselines.items()
        if report.profile_name == run_report.profile_name
    )
    return BaselineChoice(f"baseline: none for this model and profile{mismatches}. --save-baseline records one")


def _create_comparison_choice(checker: RegressionChecker, description: str) -> BaselineChoice:
    """Return the choice to compare the run by `checker`, with the baseline's `description` in the header."""
    mode_note = ". Only a regression fails" if checker.mode is BaselineMode.REGRESSION else ""
    return BaselineChoice(f"baseline: {description}{mode_note}", checker)


def _create_save_choice(path: Path) -> BaselineChoice:
    """Return the choice to save the run to `path` without comparing it."""
    return BaselineChoice(f"baseline: none, since this run is to be saved as {path.name}", save_path=path)


def _choose_explicit_baseline(
    path: Path, run_report: Report, root: Path, is_saving: bool, mode: BaselineMode
) -> BaselineChoice:
    """Return the choice for --baseline=`path`. Another subject's or profile's file is compared, never overwritten."""
    if is_saving and not path.exists():
        return _create_save_choice(path)
    baseline = Report.read(path)
    differences = []
    if not is_same_subject(baseline.subject, run_report.subject, root):
        differences.append(baseline.subject.name)
    if sections := list_differing_sections(baseline, run_report):
        differences.append(f"a profile with other values under {', '.join(sections)}")
    if is_saving and differences:
        raise SetupError(f"{path} is the baseline of {' and '.join(differences)}. Save to another file.")
    if is_saving:
        return _create_save_choice(path)
    description = path.name
    if differences:
        description += f", made for {' and '.join(differences)}"
    return _create_comparison_choice(RegressionChecker(baseline, run_report, mode), description)
