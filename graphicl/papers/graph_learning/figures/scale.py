"""Figures that compare runs: the complexity penalty by model size, and the patch effect by layer.

The graph-learning paper leaves open whether the complexity penalty grows with model size.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, product

import pandas as pd

from graphicl.figures import (
    BLUE,
    COLOURS,
    GREY,
    VERMILION,
    ComparedRun,
    Drawing,
    add_shared_legend,
    panels,
    widen_margin,
)

# Each vocabulary's colour, marker and vertical offset.
_VOCABULARY_STYLES = {"disjoint": (BLUE, "o", -0.13), "overlap": (VERMILION, "s", 0.13)}


def _format_run_label(run: ComparedRun) -> str:
    """Return the run's name, followed by its model's parameter count if it has one."""
    if not run.parameters:
        return run.name
    size = f"{run.parameters / 1e9:.2g}B" if run.parameters >= 1e9 else f"{run.parameters / 1e6:.3g}M"
    return f"{run.name}, {size}"


def _tabulate_penalties(runs: Sequence[ComparedRun]) -> pd.DataFrame:
    """Return one row for each run and vocabulary that has an estimate of the complexity penalty λ."""
    rows = []
    for run, vocabulary in product(runs, _VOCABULARY_STYLES):
        result = run.results.get(f"behaviour.complexity-prior[{vocabulary}]")
        if result and result.estimate is not None:
            low, high = result.interval or (result.estimate, result.estimate)
            rows.append((run.name, run.parameters, vocabulary, result.estimate, low, high))
    return pd.DataFrame(rows, columns=["model", "parameters", "vocabulary", "estimate", "low", "high"])


def draw_size(compared: Sequence[ComparedRun]) -> Iterator[Drawing]:
    """Yield a plot of each run's complexity penalty λ, ordered by parameter count, unless no run has an estimate."""
    runs = sorted(compared, key=lambda run: run.parameters)
    table = _tabulate_penalties(runs)
    if table.empty:
        return
    run_names = [run.name for run in runs]
    run_labels = [_format_run_label(run) for run in runs]
    figure, ((panel,),) = panels(1, 1, 8.5, 0.6 + 0.4 * len(runs))
    for vocabulary, rows in table.groupby("vocabulary"):
        colour, marker, offset = _VOCABULARY_STYLES[str(vocabulary)]
        y_positions = rows["model"].map(run_names.index) + offset
        panel.hlines(y_positions, rows["low"], rows["high"], color=colour)
        panel.plot(rows["estimate"], y_positions, marker, color=colour, label=vocabulary)
    panel.axvline(0, color=GREY, linewidth=0.6)
    panel.set_yticks(range(len(runs)), run_labels)
    panel.set(xlabel="λ, with its 95% interval", ylim=(len(runs) - 0.5, -0.5))
    widen_margin(figure, "left", run_labels)
    add_shared_legend(figure)
    yield Drawing("The complexity penalty by model", "From the fewest parameters to the most.", figure, table)


def draw_patch_curves(compared: Sequence[ComparedRun]) -> Iterator[Drawing]:
    """Yield a plot of each run's patch effect against the layer, unless no run has the table "patching"."""
    runs = [run for run in compared if "patching" in run.tables]
    if not runs:
        return
    figure, ((panel,),) = panels(1, 1, 8.5, max(3, 0.2 * len(runs)))
    styles = cycle(product(("-", "--", ":", "-."), COLOURS))
    for run, (line_style, colour) in zip(runs, styles, strict=False):
        curve = run.tables["patching"]
        panel.fill_between(curve["layer"], curve["low"], curve["high"], color=colour, alpha=0.12, linewidth=0)
        # The label has a leading space because matplotlib's legend omits labels that start with an underscore.
        panel.plot(curve["layer"], curve["effect"], line_style, color=colour, label=f" {run.name}")
    panel.set(xlabel="layer, on the paper's scale of 32", ylabel="patch effect (Eq. 8)")
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    widen_margin(figure, "right", (run.name for run in runs))
    caption = "With 95% intervals."
    if missing_names := ", ".join(run.name for run in compared if "patching" not in run.tables):
        caption += f" No curve was saved with {missing_names}."
    table = pd.concat(run.tables["patching"].assign(model=run.name) for run in runs)
    yield Drawing("Patching by layer", caption, figure, table)
