"""Tables and figures of the class means' first two principal components, and of their geometry by block."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.figures import GREY, Drawing, Tables, add_shared_legend, label_points, panels
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.class_means import centre_means, find_present_words
from graphicl.papers.graph_learning.estimators.geometry import (
    PURE_RATIO_BY_GRAPH,
    Geometry,
    estimate_graph_recovery,
    estimate_mixture_gain,
)
from graphicl.papers.graph_learning.figures.graphs import GRAPH_COLOURS, add_graph_names, get_graph_names

_DEPTH_ESTIMATORS = {
    "energy recovered on the pure walk": estimate_graph_recovery,
    "edge gain in the mixture": estimate_mixture_gain,
}


def _compute_principal_components(means: Floats) -> tuple[Floats, Floats]:
    """Return the present words' scores on the first and the second principal component of `means`, [word, width]."""
    eigenvalues, eigenvectors = np.linalg.eigh(centre_means(means) @ centre_means(means).T)
    second, first = (eigenvectors[:, -2:] * np.sqrt(np.abs(eigenvalues[-2:]))).T
    return first, second


def tabulate_components(geometry: Geometry, study: Study) -> Tables:
    """Return two tables for the paper's labelling.

    "components" has each word's first two principal components, for the class means and the learned means at each
    mixture ratio. "edges" has one row for each undirected edge of each graph.
    """
    labelling = geometry[0]
    frames = []
    for ratio in labelling.mixture_ratios:
        means_by_kind = {
            "class": labelling.get_class_means(ratio).pooled,
            "learned": labelling.compute_learned_means(ratio),
        }
        for kind, means in means_by_kind.items():
            pc1, pc2 = _compute_principal_components(means)
            words = np.array(labelling.words)[find_present_words(means)]
            frames.append(pd.DataFrame({"means": kind, "mixture_ratio": ratio, "word": words, "pc1": pc1, "pc2": pc2}))
    edges = [
        {"graph": graph, "word": labelling.words[start], "neighbour": labelling.words[end]}
        for graph, adjacency in labelling.edges.items()
        for start, end in np.argwhere(np.triu(adjacency))
    ]
    return {"components": pd.concat(frames, ignore_index=True), "edges": add_graph_names(pd.DataFrame(edges), study)}


def draw_components(components: pd.DataFrame, edges: pd.DataFrame) -> Drawing:
    """Plot the words in their first two principal components, with each graph's edges, at up to five mixture ratios."""
    all_ratios = sorted(components["mixture_ratio"].unique())
    ratio_indices = np.unique(np.linspace(0, len(all_ratios) - 1, 5).round().astype(int))
    ratios = [all_ratios[index] for index in ratio_indices]
    row_keys = list(product(("class", "learned"), GRAPH_COLOURS))
    figure, axes = panels(len(row_keys), len(ratios), min(3, 10.5 / len(ratios)), 1.9, hspace=0.1)
    for (row, column), panel in np.ndenumerate(axes):
        kind, graph = row_keys[row]
        ratio = ratios[column]
        is_selected = (components["means"] == kind) & (components["mixture_ratio"] == ratio)
        coordinates = components[is_selected].set_index("word")[["pc1", "pc2"]]
        graph_edges = edges[edges["graph"] == graph]
        endpoints = [coordinates.reindex(graph_edges[end]).to_numpy() for end in ("word", "neighbour")]
        lines = np.stack(endpoints, axis=1)
        panel.add_collection(LineCollection(list(lines), color=GRAPH_COLOURS[graph], linewidth=0.9))
        panel.plot(coordinates["pc1"], coordinates["pc2"], "o", color="black", markersize=2.5)
        if ratio == PURE_RATIO_BY_GRAPH[graph]:
            panel.margins(0.12)
            label_points(panel, coordinates.index, coordinates["pc1"], coordinates["pc2"])
        panel.set(xticks=[], yticks=[], title=f"ρ = {ratio:g}" if row == 0 else "")
        panel.set_ylabel(f"{kind} means\n{get_graph_names(edges)[graph]} edges" if column == 0 else "")
        panel.spines[:].set_visible(False)
    caption = (
        "The first two principal components of each word's mean state, in the paper's labelling, with each graph's "
        "edges. The upper rows are the paper's view. The lower rows take off the means of a structureless sequence."
    )
    return Drawing("Class means over the mixture ladder", caption, figure)


def tabulate_depths(geometry_by_block: Mapping[int, Geometry], study: Study) -> Tables:
    """Return the table "depth": each graph's recovered energy and mixture edge gain, with intervals, at each block.

    Estimates that are not applicable are omitted. The result is empty if none remains, or only one block was measured.
    """
    if len(geometry_by_block) < 2:
        return {}
    rows = []
    for block, geometry in geometry_by_block.items():
        for (measure, estimator), graph in product(_DEPTH_ESTIMATORS.items(), GRAPH_COLOURS):
            with suppress(NotApplicable):
                estimate = estimator(geometry, graph)
                rows.append((block, measure, graph, estimate.value, *(estimate.interval or (np.nan, np.nan))))
    if not rows:
        return {}
    table = pd.DataFrame(rows, columns=["block", "measure", "graph", "estimate", "low", "high"])
    return {"depth": add_graph_names(table, study)}


def draw_depth(depth: pd.DataFrame) -> Drawing:
    """Plot each measure in the table `depth` against the block index, with one line and interval for each graph."""
    figure, (axes,) = panels(1, depth["measure"].nunique(), 4, 2.6, wspace=0.25)
    for panel, (measure, table) in zip(axes, depth.groupby("measure", sort=False), strict=True):
        for graph, name in get_graph_names(table).items():
            rows = table[table["graph"] == graph]
            colour = GRAPH_COLOURS[graph]
            panel.fill_between(rows["block"], rows["low"], rows["high"], color=colour, alpha=0.2, linewidth=0)
            panel.plot(rows["block"], rows["estimate"], "o-", color=colour, markersize=3, label=name)
        panel.axhline(0, color=GREY, linewidth=0.6)
        panel.set(xlabel="block", ylabel=measure)
        panel.locator_params(axis="x", integer=True)
    add_shared_legend(figure)
    caption = (
        "The statistics of geometry.recovers-graph and geometry.both-graphs after each block that was read, with "
        "their 95% intervals over labellings."
    )
    return Drawing("Geometry over depth", caption, figure)
