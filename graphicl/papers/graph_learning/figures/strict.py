"""Tables and figures of the strict claims: accuracy at equal successor counts, and the lift of unseen edges."""

import pandas as pd

from graphicl.figures import Drawing, Tables, add_shared_legend, panels
from graphicl.papers.graph_learning.figures.graphs import GRAPH_COLOURS, draw_strip_plot


def tabulate_counts(own_counts: pd.DataFrame) -> Tables:
    """Return the table "own-counts": the mean accuracy and the observation count by graph and earlier visits.

    The number of earlier visits to the current word is rounded down to an even number.
    """
    binned = own_counts.assign(visits=(own_counts["fewer"] + own_counts["more"]) // 2 * 2)
    table = binned.groupby(["graph", "visits"])["accuracy"].agg(accuracy="mean", words="size").reset_index()
    return {"own-counts": table}


def draw_own_counts(own_counts: pd.DataFrame) -> Drawing:
    """Plot each graph's accuracy against the number of earlier visits, for bins with at least three observations."""
    figure, ((panel,),) = panels(1, 1, 5, 2.6)
    for graph, label in {"grid": "grid corners", "ring": "ring words"}.items():
        rows = own_counts[(own_counts["graph"] == graph) & (own_counts["words"] >= 3)]
        panel.plot(rows["visits"], rows["accuracy"], "o-", color=GRAPH_COLOURS[graph], markersize=3, label=label)
    panel.set(xlabel="earlier visits to the current word", ylabel="accuracy", ylim=(0, 1.02))
    add_shared_legend(figure)
    caption = (
        "Accuracy at words with two neighbours, against how often the context has shown what follows them. For a "
        "learner that uses only the current word's counts, the two lines coincide."
    )
    return Drawing("Accuracy at equal counts", caption, figure)


def draw_unseen_edges(unseen_edges: pd.DataFrame) -> Drawing:
    """Plot each walk's lift for the seen neighbours and for the unseen neighbour."""
    caption = (
        "Each line is a grid walk that never crosses one edge and ends beside it. The lift is a neighbour's logit less "
        "those of non-neighbours that look the same in the graph that was shown."
    )
    labels = {"seen": "seen neighbours", "unseen": "the unseen neighbour"}
    return draw_strip_plot("Edges that were never shown", caption, unseen_edges, labels, "lift (logits)")
