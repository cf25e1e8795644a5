"""Colours, graph display names and a strip plot, which the graph-learning figures share."""

import pandas as pd

from graphicl.figures import BLUE, GREY, VERMILION, Drawing, add_shared_legend, panels
from graphicl.measuring import Study

GRAPH_COLOURS = {"grid": BLUE, "ring": VERMILION}


def add_graph_names(table: pd.DataFrame, study: Study, column: str = "graph") -> pd.DataFrame:
    """Return `table` with a column `graph_name`, which has the profile's display name for each graph in `column`.

    If those names are just "grid" and "ring", `table` is returned unchanged.
    """
    graphs = table[column].astype(str)
    names = graphs.map(study.profile.graphs.names)
    return table if (names == graphs).all() else table.assign(graph_name=names)


def get_graph_names(table: pd.DataFrame, column: str = "graph") -> dict[str, str]:
    """Return the display name of each graph in `column`, for a table from `add_graph_names`."""
    return dict(zip(table[column], table.get("graph_name", table[column]), strict=True))


def draw_strip_plot(
    title: str, caption: str, table: pd.DataFrame, column_labels: dict[str, str], y_label: str
) -> Drawing:
    """Plot paired observations: one line across the columns for each row of `table`, and each column's mean.

    Args:
        title: The figure's title.
        caption: The figure's caption.
        table: The observations.
        column_labels: The columns to plot, in order, each with its label on the x axis.
        y_label: The label of the y axis.
    """
    figure, ((panel,),) = panels(1, 1, 5, 2.6)
    values = table[list(column_labels)].to_numpy()
    panel.plot(values.T, "o-", color=GREY, alpha=0.25, markersize=2.5, linewidth=0.6)
    panel.plot(values.mean(axis=0), "D", color=BLUE, label="mean")
    panel.set_xticks(range(len(column_labels)), column_labels.values())
    panel.set(ylabel=y_label, xlim=(-0.5, len(column_labels) - 0.5))
    add_shared_legend(figure)
    return Drawing(title, caption, figure)
