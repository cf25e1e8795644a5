"""Grid walks that never traverse one edge, and the control words that are compared with that edge's end node."""

from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from graphicl.common.arrays import Bools
from graphicl.papers.graph_learning.tasks.graphs import GRID, LabelledGraphs
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_walk_to


@dataclass(frozen=True)
class Cut:
    """A directed edge that is removed from the graph before a walk is sampled.

    Attributes:
        start: The index of the word at which the walk ends.
        end: The index of the unseen neighbour of `start`.
        controls: The non-neighbours of `start` that match `end` once the edge is removed (see `list_edge_cuts`).
    """

    start: int
    end: int
    controls: tuple[int, ...]


def list_edge_cuts(edges: Bools) -> list[Cut]:
    """Return a `Cut` for each directed edge of the adjacency matrix `edges` that has at least one control.

    In the graph without the edge, a control has the same distance from the edge's start, number of shortest paths from
    it, and degree as the edge's end.
    """
    cuts = []
    for start, end in np.argwhere(edges).tolist():
        cut_graph = nx.from_numpy_array(edges)
        cut_graph.remove_edge(start, end)
        distances = nx.single_source_shortest_path_length(cut_graph, start)
        path_counts = {start: 1}
        for node in sorted(distances, key=distances.__getitem__)[1:]:
            predecessors = [neighbour for neighbour in cut_graph[node] if distances[neighbour] < distances[node]]
            path_counts[node] = sum(path_counts[predecessor] for predecessor in predecessors)
        signatures = {node: (distances[node], path_counts[node], cut_graph.degree[node]) for node in distances}
        controls = tuple(node for node in sorted(signatures) if node != end and signatures[node] == signatures.get(end))
        if controls:
            cuts.append(Cut(start, end, controls))
    return cuts


def sample_walk_avoiding(labelled: LabelledGraphs, cut: Cut, length: int, rng: np.random.Generator) -> tuple[Walk, Cut]:
    """Sample a grid walk of `length` words, in a random labelling, that avoids the edge `cut` and ends at its start.

    Returns:
        The walk, whose `labelled` graphs still contain the edge, and `cut` with its indices in the new labelling.
    """
    permutation = rng.permutation(len(labelled.words))
    relabelled = labelled.with_permutation(permutation)
    new_indices = np.argsort(permutation).tolist()
    start, end = new_indices[cut.start], new_indices[cut.end]
    controls = tuple(new_indices[node] for node in cut.controls)
    edges = relabelled.edges.copy()
    edges[GRID, [start, end], [end, start]] = False
    walk = sample_walk_to(LabelledGraphs(relabelled.words, edges), GRID, start, length, rng)
    return replace(walk, labelled=relabelled), Cut(start, end, controls)


def swap_words(walk: Walk, first: int, second: int) -> Walk:
    """Return a walk over the same nodes, with the words at the indices `first` and `second` exchanged."""
    permutation = np.arange(len(walk.labelled.words), dtype=walk.words.dtype)
    permutation[[first, second]] = second, first
    return replace(walk, labelled=walk.labelled.with_permutation(permutation), words=permutation[walk.words])
