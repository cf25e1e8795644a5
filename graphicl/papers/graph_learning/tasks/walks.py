"""Random walks on the labelled graphs (section 3.2 and Appendix C.1).

A `graph` argument is `GRID` or `RING`, and a `length` is a number of words.
"""

from dataclasses import dataclass, replace

import numpy as np

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.papers.graph_learning.tasks.graphs import GRID, RING, LabelledGraphs

NO_GRAPH = -1  # The value of `Walk.graphs` in a structureless sequence.


@dataclass(frozen=True)
class Walk:
    """A random walk, stored as the sequence of words that it visits.

    Attributes:
        labelled: The two graphs.
        words: [position], indices into `labelled.words`.
        graphs: [position], the graph that the walk is on at each word.
        mixture_ratio: The ring's expected share of the words, or None for a structureless sequence.
    """

    labelled: LabelledGraphs
    words: Ints
    graphs: Ints
    mixture_ratio: float | None

    def get_neighbour_mask(self, positions: Ints) -> Bools:
        """Return a mask, [position, word], of the valid next words at `positions`, in the graph that the walk is on."""
        return self.labelled.edges[self.graphs[positions], self.words[positions]]

    def compute_accuracy(self, positions: Ints, log_probabilities: Floats) -> Floats:
        """Return the total probability of the valid next words, of shape [position].

        Args:
            positions: [position], indices into the walk.
            log_probabilities: [position, word], the model's predictions of the next word at those positions.
        """
        probabilities: Floats = (np.exp(log_probabilities) * self.get_neighbour_mask(positions)).sum(axis=-1)
        return probabilities

    def truncate_to(self, length: int) -> "Walk":
        """Return the walk's first `length` words."""
        return replace(self, words=self.words[:length], graphs=self.graphs[:length])

    def find_last_visits(self, window: int, count: int) -> Ints:
        """Return the positions of each word's last `count` visits within the last `window` words.

        Whether a visit is the last depends only on the words after it. So the prefix up to that visit is distributed
        like any other walk that ends on the word.

        Returns:
            The positions, of shape [word, count], latest first and padded with -1.
        """
        window_start = max(len(self.words) - window, 0)
        visits = np.full((len(self.labelled.words), count), -1)
        for word, word_visits in enumerate(visits):
            positions = window_start + np.flatnonzero(self.words[window_start:] == word)[::-1][:count]
            word_visits[: len(positions)] = positions
        return visits

    def find_seen_neighbours(self) -> Bools:
        """Return a mask, [word], of the words whose edge to the final word was traversed in either direction.

        These are the seen edges of Appendix C.2.
        """
        sources, targets = self.words[:-1], self.words[1:]
        final_word = self.words[-1]
        is_seen = np.zeros(len(self.labelled.words), dtype=bool)
        is_seen[targets[sources == final_word]] = True
        is_seen[sources[targets == final_word]] = True
        return is_seen


def _sample_steps(
    labelled: LabelledGraphs, start_word: int, graphs: Ints, mixture_ratio: float, rng: np.random.Generator
) -> Walk:
    """Return a walk from `start_word` whose step i goes to a uniformly random neighbour in the graph `graphs[i]`."""
    neighbours = labelled.neighbours
    step_graphs = graphs.tolist()
    words = []
    word = start_word
    for position, uniform_draw in enumerate(rng.random(len(graphs)).tolist()):
        words.append(word)
        # If the graphs differ in size, the word may be only in the other graph.
        if not neighbours[step_graphs[position]][word]:
            step_graphs[position] = 1 - step_graphs[position]
        candidates = neighbours[step_graphs[position]][word]
        word = candidates[int(uniform_draw * len(candidates))]
    return Walk(labelled, np.array(words, dtype=np.int16), np.array(step_graphs, dtype=np.int8), float(mixture_ratio))


def sample_pure_walk(labelled: LabelledGraphs, graph: int, length: int, rng: np.random.Generator) -> Walk:
    """Return a walk that stays on `graph` and starts at a uniformly random node."""
    start_word = int(rng.choice(labelled.list_nodes(graph)))
    return _sample_steps(labelled, start_word, np.full(length, graph), float(graph == RING), rng)


def sample_walk_to(
    labelled: LabelledGraphs, graph: int, final_word: int, length: int, rng: np.random.Generator
) -> Walk:
    """Return a walk on `graph` that ends on `final_word`.

    It is a walk from `final_word`, reversed. That is valid because the graphs are undirected.
    """
    walk = _sample_steps(labelled, final_word, np.full(length, graph), float(graph == RING), rng)
    return replace(walk, words=walk.words[::-1])


def sample_segmented_walk(
    labelled: LabelledGraphs, mixture_ratio: float, length: int, segment_length: int, rng: np.random.Generator
) -> Walk:
    """Return a concatenation of pure walks of `segment_length` words, without separators, truncated to `length`.

    Each segment starts at a random node, and is on the ring with probability `mixture_ratio`.
    """
    segments = []
    for _ in range(0, length, segment_length):
        graph = RING if rng.random() < mixture_ratio else GRID
        segments.append(sample_pure_walk(labelled, graph, segment_length, rng))
    words = np.concatenate([segment.words for segment in segments])
    graphs = np.concatenate([segment.graphs for segment in segments])
    return Walk(labelled, words[:length], graphs[:length], float(mixture_ratio))


def sample_stepwise_walk(labelled: LabelledGraphs, mixture_ratio: float, length: int, rng: np.random.Generator) -> Walk:
    """Return one continuous walk that takes each step on the ring with probability `mixture_ratio`."""
    graphs = np.where(rng.random(length) < mixture_ratio, RING, GRID)
    start_word = int(rng.choice(labelled.list_nodes(graphs[0])))
    return _sample_steps(labelled, start_word, graphs, mixture_ratio, rng)


def sample_structureless_walk(labelled: LabelledGraphs, length: int, rng: np.random.Generator) -> Walk:
    """Return a sequence of independent, uniformly random words."""
    words = rng.integers(len(labelled.words), size=length, dtype=np.int16)
    return Walk(labelled, words, np.full(length, NO_GRAPH, dtype=np.int8), None)
