"""Verdicts and estimates over the checkpoints of a training run."""

from collections.abc import Iterator, Sequence
from itertools import cycle, takewhile

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from graphicl.comparison.saved_runs import SavedRun, shorten_names
from graphicl.figures import COLOURS, GREY, Drawing, add_shared_legend, create_wrapped_panels
from graphicl.verdict import Verdict

_MAX_PANEL_COUNT = 24
_MAX_TITLE_LENGTH = 38
_MARKER_STYLES = {  # (marker, fillstyle)
    Verdict.SUPPORTED: ("o", "full"),
    Verdict.INCONCLUSIVE: ("o", "none"),
    Verdict.CONTRADICTED: ("x", "full"),
}
# Maps a training run's name to its (training step, saved run) pairs.
CheckpointSeries = dict[str, list[tuple[int, SavedRun]]]


def find_series(runs: Sequence[SavedRun]) -> CheckpointSeries:
    """Group the `runs` by training run, and return the groups that have at least two distinct steps.

    Runs of the same checkpoints with another seed, dtype or profile form a separate series.
    """
    groups: dict[tuple[str, str], list[tuple[int, SavedRun]]] = {}
    for run in runs:
        if run.checkpoint:
            training_run, step = run.checkpoint
            conditions = f"seed {run.report.seed}, {run.report.subject.dtype}, {run.report.profile_name}"
            groups.setdefault((training_run or "checkpoints", conditions), []).append((step, run))
    groups = {key: checkpoints for key, checkpoints in groups.items() if len({step for step, _ in checkpoints}) > 1}
    names = shorten_names([training_run for training_run, _ in groups])
    series: CheckpointSeries = {}
    for name, ((_, conditions), checkpoints) in zip(names, groups.items(), strict=True):
        unique_name = name if names.count(name) == 1 else f"{name} ({conditions})"
        series[unique_name] = checkpoints
    return series


def describe_onsets(series: CheckpointSeries, labels: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (label, sentence) for each of the `labels` that is supported at some but not all steps of a series.

    Only the results with the same claim revision as the series' last result are considered.
    """
    for label in labels:
        for name, checkpoints in series.items():
            results = [(step, run.results[label]) for step, run in checkpoints if label in run.results]
            if not results:
                continue
            last_revision = results[-1][1].revision
            verdicts = [(step, result.verdict) for step, result in results if result.revision == last_revision]
            if description := _describe_last_transition(verdicts):
                yield label, f"{label} in {name}: {description}"


def _describe_last_transition(verdicts: list[tuple[int, Verdict]]) -> str | None:
    """Describe the last change to or from SUPPORTED in (step, verdict) pairs, or return None if there is none."""
    supported_steps = [step for step, verdict in verdicts if verdict is Verdict.SUPPORTED]
    if not 0 < len(supported_steps) < len(verdicts):
        return None
    trailing_count = len(list(takewhile(lambda entry: entry[1] is Verdict.SUPPORTED, reversed(verdicts))))
    unsupported_step, verdict = verdicts[-1 - trailing_count]
    if not trailing_count:
        return f"last supported at step {supported_steps[-1]:,}, and {verdict} at step {unsupported_step:,}."
    onset_step = supported_steps[-trailing_count]
    description = f"supported from step {onset_step:,} on, and {verdict} at step {unsupported_step:,}."
    if supported_steps[0] < unsupported_step:
        description += f" It was first supported at step {supported_steps[0]:,}."
    return description


def tabulate_series(series: CheckpointSeries, labels: Sequence[str]) -> pd.DataFrame:
    """Return one row for each label, series and step that has an estimate.

    The columns are claim, run, step, verdict, estimate, low, high, region_low and region_high.
    """
    rows = []
    for label in labels:
        for name, checkpoints in series.items():
            for step, run in checkpoints:
                result = run.results.get(label)
                if result and result.estimate is not None:
                    interval = result.interval or (None, None)
                    region = result.region or (None, None)
                    rows.append((label, name, step, result.verdict.value, result.estimate, *interval, *region))
    float_columns = ["estimate", "low", "high", "region_low", "region_high"]
    table = pd.DataFrame(rows, columns=["claim", "run", "step", "verdict", *float_columns])
    return table.astype(dict.fromkeys(float_columns, float))


def draw_series(training: pd.DataFrame) -> Drawing:
    """Draw the estimates against the training step, with one panel for each of the first `_MAX_PANEL_COUNT` labels.

    Args:
        training: The table from `tabulate_series`.
    """
    labels = training["claim"].unique()
    colours = dict(zip(training["run"].unique(), cycle(COLOURS), strict=False))
    panel_count = min(len(labels), _MAX_PANEL_COUNT)
    figure, (panels,) = create_wrapped_panels(1, panel_count, 3, 3.5, 2.3, wspace=0.3, hspace=0.65)
    steps = np.unique(training["step"])
    first_positive_step = steps[steps > 0].min(initial=steps[-1] or 1)
    for panel, label in zip(panels, labels, strict=False):
        _plot_estimates(panel, training[training["claim"] == label], colours)
        if steps[-1] > 50 * first_positive_step:
            panel.set_xscale("symlog", linthresh=first_positive_step)
        else:
            panel.locator_params(axis="x", nbins=4, integer=True)
        title = label.replace("[", "\n[", 1) if len(label) > _MAX_TITLE_LENGTH else label
        panel.set(title=title, xlabel="training step")
    add_shared_legend(figure)
    caption = (
        "Estimates with their intervals. A filled point is supported, an open one inconclusive, and a cross "
        "contradicted. Dashed lines are the region's edges."
    )
    if len(labels) > _MAX_PANEL_COUNT:
        caption += f" The data has all {len(labels)} results. Those that start or stop holding are drawn first."
    return Drawing("Over training", caption, figure, training)


def _plot_estimates(panel: Axes, claim_rows: pd.DataFrame, colours: dict[str, str]) -> None:
    """Plot one label's estimates, intervals and verdicts for each training run, and the bounds of its region."""
    for name, run_rows in claim_rows.groupby("run", sort=False):
        colour = colours[str(name)]
        panel.fill_between(run_rows["step"], run_rows["low"], run_rows["high"], color=colour, alpha=0.15, linewidth=0)
        panel.plot(run_rows["step"], run_rows["estimate"], color=colour, label=f" {name}")
        for verdict, (marker, fill_style) in _MARKER_STYLES.items():
            verdict_rows = run_rows[run_rows["verdict"] == verdict.value]
            panel.plot(verdict_rows["step"], verdict_rows["estimate"], marker, color=colour, fillstyle=fill_style)
    for bound in claim_rows[["region_low", "region_high"]].iloc[-1].dropna():
        panel.axhline(bound, color=GREY, linestyle="--", linewidth=0.8)
