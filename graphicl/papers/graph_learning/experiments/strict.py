"""Experiments for the strict claims, which a bigram-counting model does not pass."""

import math
from itertools import product

import numpy as np
import pandas as pd

from graphicl.common.arrays import Ints
from graphicl.errors import NotApplicable
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.contrasts import compute_contrast
from graphicl.papers.graph_learning.figures.strict import draw_own_counts, draw_unseen_edges, tabulate_counts
from graphicl.papers.graph_learning.shared_walks import PURE_RATIOS, SharedWalks
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS, GRID, LabelledGraphs
from graphicl.papers.graph_learning.tasks.sections import Walks
from graphicl.papers.graph_learning.tasks.unseen import list_edge_cuts, sample_walk_avoiding, swap_words
from graphicl.papers.graph_learning.tasks.walks import Walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from graphicl.registry.decorator import experiment

POSITION_BIN_SIZE = 100  # The number of positions in each `bin` of the `own_counts` table.
_MAX_VISIT_COUNT = 16  # The maximum number of visits that are read in the second half of a walk that avoids an edge.


def count_successors(walk: Walk, positions: Ints) -> Ints:
    """Count how often each of the current word's two neighbours has followed it, up to each of `positions`.

    Args:
        walk: The walk.
        positions: Positions whose word has exactly two neighbours.

    Returns:
        The [position, 2] counts, with the smaller count first.
    """
    word_count = len(walk.labelled.words)
    bigram_counts = np.zeros((word_count, word_count), dtype=int)
    successor_counts = np.zeros((len(walk.words), word_count), dtype=int)
    for position, word in enumerate(walk.words):
        if position > 0:
            bigram_counts[walk.words[position - 1], word] += 1
        successor_counts[position] = bigram_counts[word]
    neighbour_counts = successor_counts[positions][walk.get_neighbour_mask(positions)].reshape(-1, 2)
    return np.sort(neighbour_counts, axis=1)


@experiment(sizes=Walks, grows="walks", table=tabulate_counts, figure=draw_own_counts, reads=["geometry"])
def own_counts(study: Study, sizes: Walks) -> pd.DataFrame:
    """Accuracy at words with two neighbours, with how often each neighbour has followed the word in the context.

    The table has one row for each visit to such a word in a pure walk. Its columns are graph, walk, bin (the position
    divided by 100, rounded down), fewer and more (the two neighbours' counts), and accuracy. Each walk has a different
    labelling of the same words, so that no word is a corner of the grid more often than another.
    """
    shared_walks = SharedWalks(study)
    degrees = shared_walks.sample_labelling(0).edges.sum(axis=2)  # [graph, word]
    if not (degrees == 2).any(axis=1).all():
        raise NotApplicable("it compares words with two neighbours, as the grid's corners have, and a graph has none")
    walk_keys = list(product(range(len(GRAPHS)), range(sizes.walks)))
    walks = [shared_walks.sample_walk(index, PURE_RATIOS[graph], min_length=sizes.length) for graph, index in walk_keys]
    accuracies = shared_walks.measure_accuracy(walks)
    tables = []
    for (graph, index), walk, accuracy in zip(walk_keys, walks, accuracies, strict=True):
        positions = np.flatnonzero(walk.get_neighbour_mask(np.arange(sizes.length)).sum(axis=1) == 2)
        smaller_counts, larger_counts = count_successors(walk, positions).T
        columns = {
            "bin": positions // POSITION_BIN_SIZE,
            "fewer": smaller_counts,
            "more": larger_counts,
            "accuracy": accuracy[positions],
        }
        tables.append(pd.DataFrame(columns).assign(graph=GRAPHS[graph], walk=index))
    return pd.concat(tables, ignore_index=True)


def _sample_counterbalanced_walks(
    study: Study, labelled_graphs: LabelledGraphs, sizes: Walks
) -> list[tuple[Walk, int, int]]:
    """Return (walk, unseen neighbour, control word) for grid walks that each avoid one edge.

    Each walk is followed by a copy in which those two words are swapped.

    Raises:
        NotApplicable: If no edge of the graph has a control word.
    """
    cuts = list_edge_cuts(labelled_graphs.edges[GRID])
    if not cuts:
        raise NotApplicable(
            "it needs an edge whose far end looks like some non-neighbour once it is cut, as in the grid"
        )
    cut_order = study.random("unseen edges").permutation(len(cuts))
    samples = []
    for index in range(sizes.walks):
        rng = study.random("unseen edges", index)
        walk, cut = sample_walk_avoiding(labelled_graphs, cuts[cut_order[index % len(cuts)]], sizes.length, rng)
        control_word = int(rng.choice(cut.controls))
        samples.append((walk, cut.end, control_word))
        samples.append((swap_words(walk, cut.end, control_word), control_word, cut.end))
    return samples


@experiment(sizes=Walks, grows="walks", figure=draw_unseen_edges)
def unseen_edges(study: Study, sizes: Walks) -> pd.DataFrame:
    """The logit advantage over a control word of a neighbour whose edge the walk never crossed.

    The table has one row for each walk. Its columns are walk, unseen (the unseen neighbour's logit minus the control
    word's), seen (the same for the mean of the seen neighbours), and length (the walk's, in words). The values are
    means over the late visits to the edge's start node, in the walk and in a copy with the unseen neighbour and the
    control word swapped. The swap cancels any bias of the model towards either word.

    A visit counts only after the unseen neighbour and the control word have both occurred, because a word that has not
    occurred gets a far lower logit wherever it is in the graph.
    """
    vocabulary = Vocabulary.from_study(study)
    labelled_graphs = vocabulary.build_graphs("closed")
    samples = _sample_counterbalanced_walks(study, labelled_graphs, sizes)
    walks = [walk for walk, _, _ in samples]
    # Each walk ends at the edge's start node. Its visits to that node are padded with -1.
    window = math.ceil(sizes.length / 2)
    visits = np.array([walk.find_last_visits(window, _MAX_VISIT_COUNT)[walk.words[-1]] for walk in walks])
    positions = np.where(visits < 0, -1, visits - sizes.length)
    prompts = [vocabulary.build_prompt(walk) for walk in walks]
    outputs = study.outputs(prompts, vocabulary.get_token_ids(labelled_graphs), positions)

    words = np.arange(len(labelled_graphs.words))
    rows = []
    for index, walk_outputs in enumerate(outputs):
        walk, unseen_word, control_word = samples[index]
        valid_visits = visits[index][visits[index] >= 0]
        for visit, log_probabilities in zip(valid_visits, walk_outputs, strict=False):
            prefix = walk.truncate_to(visit + 1)
            if unseen_word in prefix.words and control_word in prefix.words:
                is_control = words == control_word
                unseen_contrast = compute_contrast(log_probabilities, words == unseen_word, is_control)
                seen_contrast = compute_contrast(log_probabilities, prefix.find_seen_neighbours(), is_control)
                rows.append({"walk": index // 2, "unseen": float(unseen_contrast), "seen": float(seen_contrast)})
    if not rows:
        raise NotApplicable(f"no walk of {sizes.length} words visits both compared words. Raise unseen_edges.length")
    return pd.DataFrame(rows).groupby("walk", as_index=False).mean().assign(length=sizes.length)
