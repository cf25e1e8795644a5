"""The two competing graphs, with words as their nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from graphicl.common.arrays import Bools, Ints

GRAPHS = ("grid", "ring")
GRID, RING = 0, 1  # Indices into `GRAPHS`, and into every graph axis.


def build_adjacency(graph: "nx.Graph[Any]") -> Bools:
    """Return the adjacency matrix, [node, node], with the nodes in sorted order, which for a grid is row-major."""
    return np.asarray(nx.to_numpy_array(graph, nodelist=sorted(graph)), dtype=bool)


def compute_complexity(edges: Bools) -> int:
    """Return the size in bits of a graph's edge list, |E| ⌈log₂ |V|⌉ (Eq. 3), from its adjacency matrix `edges`."""
    edge_count = int(edges.sum()) // 2
    node_count = edges.any(axis=1).sum()
    return edge_count * math.ceil(math.log2(node_count))


def compute_chance_accuracy(edges: Bools) -> float:
    """Return the expected accuracy of a uniform guess among the graph's words, from its adjacency matrix `edges`.

    It is the mean of degree / |V| over a random walk, which visits each node in proportion to its degree.
    """
    degrees = edges.sum(axis=1)
    return float(np.average(degrees, weights=degrees) / (degrees > 0).sum())


@dataclass(frozen=True)
class LabelledGraphs:
    """The grid and the ring, with their nodes labelled from one list of words.

    Attributes:
        words: The union of both graphs' words.
        edges: [graph, word, word], the adjacency matrices. A word that is not in a graph has no edges in it.
    """

    words: tuple[str, ...]
    edges: Bools

    @classmethod
    def from_adjacency(cls, graphs: Sequence[Bools], words: Sequence[Sequence[str]]) -> "LabelledGraphs":
        """Label each graph's nodes with its words, in order.

        Args:
            graphs: Each graph's adjacency matrix, [node, node].
            words: Each graph's word list. Words beyond the graph's node count are ignored.
        """
        node_words = [word_list[: len(adjacency)] for adjacency, word_list in zip(graphs, words, strict=True)]
        all_words = tuple(dict.fromkeys(word for word_list in node_words for word in word_list))
        edges = np.zeros((len(graphs), len(all_words), len(all_words)), dtype=bool)
        for graph_edges, adjacency, word_list in zip(edges, graphs, node_words, strict=True):
            word_indices = [all_words.index(word) for word in word_list]
            graph_edges[np.ix_(word_indices, word_indices)] = adjacency
        return cls(all_words, edges)

    @property
    def by_name(self) -> dict[str, Bools]:
        """Each graph's adjacency matrix, keyed by "grid" and "ring"."""
        return dict(zip(GRAPHS, self.edges, strict=True))

    @cached_property
    def neighbours(self) -> list[list[list[int]]]:
        """The adjacency lists, indexed by [graph][word]. They are Python lists, as a walk indexes them at each step."""
        return [[np.flatnonzero(row).tolist() for row in edges] for edges in self.edges]

    def list_nodes(self, graph: int) -> list[int]:
        """Return the indices of the words in `graph`, which is `GRID` or `RING`."""
        return [word for word, neighbours in enumerate(self.neighbours[graph]) if neighbours]

    def with_random_labelling(self, rng: np.random.Generator) -> "LabelledGraphs":
        """Return a copy with one random permutation of the words in both graphs, so that shared edges stay shared."""
        return self.with_permutation(rng.permutation(len(self.words)))

    def with_permutation(self, permutation: Ints) -> "LabelledGraphs":
        """Return a copy in which word i labels the nodes that word `permutation[i]` labels here."""
        return LabelledGraphs(self.words, self.edges[:, permutation][:, :, permutation])

    def with_ring_of(self, other: "LabelledGraphs") -> "LabelledGraphs":
        """Return a copy with the ring of `other`, which must have the same words."""
        return LabelledGraphs(self.words, np.stack([self.edges[GRID], other.edges[RING]]))

    def with_shuffled_graph(self, graph: int, rng: np.random.Generator) -> "LabelledGraphs":
        """Return a copy with the words of `graph` randomly permuted over its nodes, and the other graph unchanged."""
        nodes = self.list_nodes(graph)
        permutation = np.arange(len(self.words))
        permutation[nodes] = rng.permutation(nodes)
        permuted = self.with_permutation(permutation)
        return permuted.with_ring_of(self) if graph == GRID else self.with_ring_of(permuted)
