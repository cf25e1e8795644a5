"""The table and figure of accuracy against context length."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from graphicl.figures import GREY, Drawing, Tables, add_shared_legend, create_wrapped_panels
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.figures.graphs import GRAPH_COLOURS, add_graph_names, get_graph_names

_MAX_COLUMN_COUNT = 5


def tabulate_accuracy(fits: BeliefFits, vocabulary: str, study: Study) -> Tables:
    """Return the table "accuracy": each cell's mean training and held-out accuracy, and both models' predictions."""
    training, held_out = fits.training.cells, fits.held_out.cells
    table = fits.cell_table.drop(columns="complexity").assign(
        vocabulary=vocabulary,
        training=np.where(training.counts[0] > 0, training.means[0], np.nan),
        held_out=np.where(held_out.counts[0] > 0, held_out.means[0], np.nan),
        per_graph_fit=fits.per_graph.predict_accuracy()[0],
        mixture_bias_fit=fits.mixture_bias.predict_accuracy()[0],
    )
    return {"accuracy": add_graph_names(table, study)}


def draw_accuracy(accuracy: Mapping[str, pd.DataFrame]) -> Drawing:
    """Plot measured and fitted accuracy against length, in one panel for each vocabulary and mixture ratio.

    Args:
        accuracy: Each vocabulary's table from `tabulate_accuracy`.
    """
    table = pd.concat(accuracy.values())
    names = get_graph_names(table)
    vocabularies = list(table["vocabulary"].unique())
    ratios = sorted(table["mixture_ratio"].unique())
    panel_width = min(2.5, 10 / min(len(ratios), _MAX_COLUMN_COUNT))
    figure, axes = create_wrapped_panels(
        len(vocabularies), len(ratios), _MAX_COLUMN_COUNT, panel_width, 2, sharey=True, hspace=0.5
    )
    for (vocabulary, ratio, graph), rows in table.groupby(["vocabulary", "mixture_ratio", "graph"]):
        panel = axes[vocabularies.index(vocabulary), ratios.index(ratio)]
        colour = GRAPH_COLOURS[str(graph)]
        name = names[str(graph)]
        panel.plot(rows["length"], rows["training"], "o", color=colour, markersize=3, label=f"{name}, training")
        panel.plot(rows["length"], rows["held_out"], "x", color=colour, markersize=3, label=f"{name}, held out")
        panel.plot(rows["length"], rows["per_graph_fit"], color=colour, label=f"{name}, per-graph fit")
        panel.set_title(f"{vocabulary}, ρ = {ratio:g}")
    for (vocabulary, ratio), rows in table.sort_values("length").groupby(["vocabulary", "mixture_ratio"]):
        panel = axes[vocabularies.index(vocabulary), ratios.index(ratio)]
        panel.plot(rows["length"], rows["mixture_bias_fit"], "--", color=GREY, linewidth=1, label="mixture-bias fit")
    axes[0, 0].set_ylim(0, 1.02)
    for panel in axes.flat:
        panel.set(xlabel="words of context", ylabel="accuracy" if panel.get_subplotspec().is_first_col() else "")
        panel.locator_params(axis="x", nbins=4)
    add_shared_legend(figure)
    caption = (
        f"Probability of a valid next word against context length, for each share ρ of {names['ring']} segments. "
        "Points are means over walks. Lines are Eq. 4 and its ablation, fitted to the training walks."
    )
    return Drawing("Accuracy curves and their fits", caption, figure)
