"""The table and figure of the angle between the two graphs' planes."""

import math

import numpy as np
import pandas as pd

from graphicl.figures import BLUE, GREY, VERMILION, Drawing, Tables, add_shared_legend, panels
from graphicl.papers.graph_learning.estimators.planes import (
    Crossing,
    compute_angles,
    compute_mode_angle,
    estimate_subspace_angle,
)

_MAX_TICK_COUNT = 16


def tabulate_angles(crossed: list[Crossing]) -> Tables:
    """Return the table "angle", in degrees: a row for each crossing and labelling, then a row "all" for their mean.

    The column `blend` is the angle that a blend of the two graphs would give.
    """
    estimate = estimate_subspace_angle(crossed)
    rows = [
        (f"{number}{labelling}", *np.clip(angle_with_bounds, 0, 90))
        for number, crossing in enumerate(crossed, 1)
        for labelling, angle_with_bounds in zip("ab", compute_angles(crossing), strict=True)
    ]
    rows.append(("all", estimate.value, *(estimate.interval or (np.nan, np.nan))))
    table = pd.DataFrame(rows, columns=["crossing", "angle", "low", "high"])
    return {"angle": table.assign(blend=compute_mode_angle(crossed[0]))}


def draw_angle(angle: pd.DataFrame) -> Drawing:
    """Plot each labelling's angle with its bounds, the mean with its interval, and the angle of a blend."""
    figure, ((panel,),) = panels(1, 1, 7, 2.4)
    labellings = angle.iloc[:-1]
    summary = angle.iloc[-1]
    x_positions = np.arange(len(labellings))
    panel.vlines(x_positions, labellings["low"], labellings["high"], color=GREY, linewidth=1)
    panel.plot(x_positions, labellings["angle"], "o", color=GREY, markersize=4, label="one labelling")
    panel.axhspan(summary["low"], summary["high"], color=BLUE, alpha=0.12, linewidth=0)
    panel.axhline(summary["angle"], color=BLUE, label="mean, with its 95% interval")
    panel.axhline(summary["blend"], color=VERMILION, linestyle="--", label="a blend of the two graphs")
    tick_step = math.ceil(len(labellings) / _MAX_TICK_COUNT)
    panel.set_xticks(x_positions[::tick_step], labellings["crossing"][::tick_step])
    panel.set(xlabel="crossing and labelling", ylabel="degrees", ylim=(-2, 92), yticks=range(0, 91, 15))
    add_shared_legend(figure)
    caption = (
        "The smallest principal angle between the two graphs' planes at ρ = 0.5. Orthogonal planes are at 90°. Each "
        "bar runs from a reading that errs low to one that errs high, and has no point where noise hides a plane."
    )
    return Drawing("The angle between the graphs' planes", caption, figure)
