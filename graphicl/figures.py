"""Types, styles and layout helpers for all figures. Colours are from the colour-blind-safe Okabe-Ito palette."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from graphicl.results import Result

BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
GREY = "#6b6b6b"
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, "black")
STYLE: Any = {
    "text.parse_math": False,  # Do not parse a label that contains dollar signs as mathtext.
    "font.size": 9,
    "axes.titlesize": 9,
    "svg.hashsalt": "graphicl",  # Make the SVG output deterministic.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# The (x, y) directions from a point in which to try its label, in order of preference.
_LABEL_DIRECTIONS = ((0, 1), (1, 0), (-1, 0), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1))
_HORIZONTAL_ALIGNMENTS = {0: "center", 1: "left", -1: "right"}
_VERTICAL_ALIGNMENTS = {0: "center", 1: "bottom", -1: "top"}

Tables = dict[str, pd.DataFrame]  # The keys are the names under which the tables are saved.


@dataclass(frozen=True)
class Drawing:
    """A figure of the report. Its file is named after the function that draws it.

    Attributes:
        title: The heading.
        caption: The text that explains the figure.
        figure: The matplotlib figure.
        data: The plotted values of a comparison's figure, which has no saved table to link to.
    """

    title: str
    caption: str
    figure: Figure
    data: pd.DataFrame | None = None


@dataclass(frozen=True)
class ComparedRun:
    """One of the runs that `graphicl compare` compares.

    Attributes:
        name: The run's display name.
        parameters: The model's parameter count, or 0 if the subject has no parameters.
        results: The run's results, by label.
        tables: The run's saved tables, by name.
    """

    name: str
    parameters: int
    results: Mapping[str, Result]
    tables: Tables


def panels(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    """Create a figure with a grid of panels. Its margins are fixed, which renders faster than automatic layout.

    Args:
        rows: The number of rows.
        columns: The number of columns.
        width: The width of each panel, in inches.
        height: The height of each panel, in inches.
        **options: The grid's `wspace` and `hspace`, and keyword arguments for `Figure.subplots`.

    Returns:
        The figure and its axes, [row, column].
    """
    figure_width = columns * width + 1.35
    figure_height = rows * height + 1.1
    figure = FigureCanvasAgg(Figure(figsize=(figure_width, figure_height))).figure
    grid_options = {
        "left": 0.85 / figure_width,
        "right": 1 - 0.5 / figure_width,
        "bottom": 0.5 / figure_height,
        "top": 1 - 0.6 / figure_height,
        "wspace": options.pop("wspace", 0.12),
        "hspace": options.pop("hspace", 0.3),
    }
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw=grid_options, **options)


def create_wrapped_panels(
    group_count: int, item_count: int, max_column_count: int, width: float, height: float, **options: Any
) -> tuple[Figure, Any]:
    """Create a figure with one row of panels for each group, wrapped into bands so that it stays narrow.

    The text of a figure that is wider than 12 inches is too small to read on the page.

    Args:
        group_count: The number of groups. Each has one row in every band.
        item_count: The number of panels in each group.
        max_column_count: The number of columns after which the items wrap to a new band.
        width: The width of each panel, in inches.
        height: The height of each panel, in inches.
        **options: Keyword arguments for `panels`.

    Returns:
        The figure and its axes, [group, item].
    """
    band_count = math.ceil(item_count / max_column_count)
    column_count = math.ceil(item_count / band_count)
    figure, axes = panels(band_count * group_count, column_count, width, height, **options)
    axes = axes.reshape(band_count, group_count, column_count).swapaxes(0, 1).reshape(group_count, -1)
    for unused_panel in axes[:, item_count:].flat:
        unused_panel.remove()
    return figure, axes[:, :item_count]


def widen_margin(figure: Figure, side: str, labels: Iterable[str]) -> None:
    """Widen the margin on `side` ("left" or "right") of a single-panel figure to fit the longest of `labels`."""
    (panel,) = figure.axes
    margin_inches = 0.7 + 0.085 * max(map(len, labels))
    margin_fraction = min(0.55, margin_inches / figure.get_figwidth())
    left, bottom, right, top = panel.get_position().extents
    if side == "left":
        left = margin_fraction
    else:
        right = 1 - margin_fraction
    panel.set_position(Bbox.from_extents(left, bottom, right, top))


def label_points(panel: Axes, labels: Iterable[str], xs: Iterable[float], ys: Iterable[float]) -> None:
    """Annotate each point with its label, on the first side where it fits in `panel` and overlaps no other label.

    A label that fits on no side is omitted. Call this after all plotting, since it depends on the final axis limits.
    """
    panel.autoscale_view()
    panel.apply_aspect()
    occupied_boxes: list[Bbox] = []
    panel_box = panel.bbox.padded(4)
    for label, x, y in zip(labels, xs, ys, strict=True):
        for x_direction, y_direction in _LABEL_DIRECTIONS:
            annotation = panel.annotate(
                label,
                (x, y),
                (3 * x_direction, 2 * y_direction),
                textcoords="offset points",
                fontsize=8,
                ha=_HORIZONTAL_ALIGNMENTS[x_direction],
                va=_VERTICAL_ALIGNMENTS[y_direction],
            )
            label_box = annotation.get_window_extent()
            is_inside = panel_box.contains(*label_box.min) and panel_box.contains(*label_box.max)
            if is_inside and not label_box.count_overlaps(occupied_boxes):
                occupied_boxes.append(label_box.padded(1))
                break
            annotation.remove()


def add_shared_legend(figure: Figure) -> None:
    """Add one legend for all panels at the top of `figure`, and increase the figure's height if the legend needs it."""
    handles_by_label = {
        label: handle for panel in figure.axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    entry_width = 0.4 + 0.065 * max(map(len, handles_by_label), default=0)
    column_count = max(1, min(len(handles_by_label), 7, int(figure.get_figwidth() / entry_width)))
    legend = figure.legend(
        handles_by_label.values(),
        handles_by_label.keys(),
        loc="upper center",
        ncols=column_count,
        columnspacing=1,
        handlelength=1.5,
    )
    # The top margin fits one row of the legend. Extend the figure for further rows, and keep the panels' absolute size.
    old_height = figure.get_figheight()
    new_height = max(old_height, old_height + legend.get_window_extent().height / figure.dpi - 0.2)
    figure.set_figheight(new_height)
    for panel in figure.axes:
        left, bottom, width, height = panel.get_position(original=True).bounds
        panel.set_position((left, bottom * old_height / new_height, width, height * old_height / new_height))
