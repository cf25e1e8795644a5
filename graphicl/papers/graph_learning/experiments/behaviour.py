"""Experiments on neighbour accuracy as a function of context length (section 4)."""

from functools import partial
from itertools import product
from typing import Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from graphicl.common.arrays import Arrays
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.sigmoids import Cells, Curves, fit_draws
from graphicl.papers.graph_learning.figures.behaviour import draw_accuracy, tabulate_accuracy
from graphicl.papers.graph_learning.shared_walks import PURE_RATIOS, SharedWalks
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS, GRID, RING, compute_chance_accuracy, compute_complexity
from graphicl.papers.graph_learning.tasks.sections import MixtureRatios, Walks
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_segmented_walk
from graphicl.papers.graph_learning.vocabulary import VOCABULARIES, Vocabulary, convert_to_negative_positions
from graphicl.profile.values import Count, Length, Lengths, Section
from graphicl.registry.decorator import experiment


class BehaviourSizes(Section):
    """The `behaviour` section of a profile.

    Attributes:
        mixture_ratios: The probabilities ρ that a segment is on the ring.
        lengths: The context lengths, in words, at which the accuracy is read.
        walks: The number of walks for each vocabulary and mixture ratio.
        training_walks: The number of those walks that the curves are fitted to. The others are held out.
        segment: The number of words in each segment of a walk.
        window: The number of words before each length over which the accuracy is averaged.
        fresh_labellings: Whether each walk has a new labelling. The paper shuffles the grid's words once for each ρ.
    """

    mixture_ratios: MixtureRatios
    lengths: Lengths
    walks: Count
    training_walks: Count
    segment: Length
    window: Count
    fresh_labellings: bool

    @model_validator(mode="after")
    def _validate_fit_sizes(self) -> Self:
        """Require held-out walks, and a length that is short enough to estimate p0."""
        if self.training_walks >= self.walks:
            raise ValueError(f"`walks` ({self.walks}) must exceed `training_walks` ({self.training_walks})")
        if self.lengths[0] > 100:
            raise ValueError(
                f"the shortest of `lengths` ({self.lengths[0]}) must not exceed 100, "
                "because p0 is the accuracy at up to 100 words"
            )
        return self

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs, over both vocabularies."""
        return 2 * len(self.mixture_ratios) * self.walks * self.lengths[-1]


@experiment(sizes=Walks, grows="walks", reads=["geometry"])
def learning(study: Study, sizes: Walks) -> pd.DataFrame:
    """Accuracy at the end of a few pure walks, each under a different labelling.

    The table has one row for each walk. Its columns are graph, walk, and the accuracy and chance level over the walk's
    last quarter.
    """
    shared_walks = SharedWalks(study)
    last_quarter = np.arange(sizes.length * 3 // 4, sizes.length)
    walk_keys = list(product(range(len(GRAPHS)), range(sizes.walks)))
    walks = [shared_walks.sample_walk(index, PURE_RATIOS[graph], min_length=sizes.length) for graph, index in walk_keys]
    accuracies = shared_walks.measure_accuracy(walks)
    return pd.DataFrame(
        {
            "graph": GRAPHS[graph],
            "walk": index,
            "accuracy": accuracy[last_quarter].mean(),
            "chance": walk.get_neighbour_mask(last_quarter).sum(axis=1).mean() / len(walk.labelled.list_nodes(graph)),
        }
        for (graph, index), walk, accuracy in zip(walk_keys, walks, accuracies, strict=True)
    )


def sample_mixed_walks(study: Study, sizes: BehaviourSizes, vocabulary: str, ratio: float) -> list[Walk]:
    """Return `sizes.walks` seeded walks in `vocabulary`, whose segments are on the ring with probability `ratio`."""
    if sizes.fresh_labellings and ratio == 0:
        vocabulary = VOCABULARIES[0]  # The vocabularies differ only in the ring's words, so they share these walks.
    labelled_graphs = Vocabulary.from_study(study).build_graphs(vocabulary)
    create_rng = partial(study.random, "behaviour", vocabulary, ratio)
    common_labelling = labelled_graphs.with_shuffled_graph(GRID, create_rng())
    walks = []
    for index in range(sizes.walks):
        rng = create_rng(index)
        if sizes.fresh_labellings:
            labelling = labelled_graphs.with_shuffled_graph(GRID, rng).with_shuffled_graph(RING, rng)
        else:
            labelling = common_labelling
        walks.append(sample_segmented_walk(labelling, ratio, sizes.lengths[-1], sizes.segment, rng))
    return walks


@experiment(sizes=BehaviourSizes, grows=["walks", "training_walks"])
def behaviour(study: Study, sizes: BehaviourSizes, vocabulary: str) -> pd.DataFrame:
    """Accuracy against context length on mixed walks, in the vocabulary "disjoint" or "overlap".

    The table has one row for each walk and length. Its columns are mixture_ratio, walk, training (whether the curves
    are fitted to the walk), length (at the window's midpoint), graph (of the current segment), complexity (of that
    graph), into_segment (the number of words of that segment so far), accuracy, chance, and stratum (the group within
    which the bootstrap resamples walks).
    """
    encoder = Vocabulary.from_study(study)
    edges = encoder.build_graphs(vocabulary).edges
    window_ends = np.array(sizes.lengths)
    segment_starts = (window_ends - 1) // sizes.segment * sizes.segment
    window_starts = np.maximum(window_ends - sizes.window, segment_starts)  # A window never spans two segments.
    all_positions = np.arange(window_ends[-1])
    is_in_window = (all_positions >= window_starts[:, None]) & (all_positions < window_ends[:, None])
    positions = np.flatnonzero(is_in_window.any(axis=0))

    accuracies, graphs = [], []
    for ratio in sizes.mixture_ratios:
        walks = sample_mixed_walks(study, sizes, vocabulary, ratio)
        prompts = map(encoder.build_prompt, walks)
        tokens = encoder.get_token_ids(walks[0].labelled)
        outputs = study.outputs(prompts, tokens, convert_to_negative_positions(positions, walks[0]))
        for walk, log_probabilities in zip(walks, outputs, strict=True):
            position_accuracies = walk.compute_accuracy(positions, log_probabilities).astype(float)
            window_sums = (is_in_window[:, positions] * position_accuracies).sum(axis=1)
            accuracies += list(window_sums / (window_ends - window_starts))
            graphs += list(walk.graphs[window_ends - 1])

    window_midpoints = (window_starts + window_ends + 1) // 2
    rows = product(sizes.mixture_ratios, range(sizes.walks), window_midpoints.tolist())
    table = pd.DataFrame(rows, columns=["mixture_ratio", "walk", "length"])
    return table.assign(
        training=table["walk"] < sizes.training_walks,
        graph=np.array(GRAPHS)[graphs],
        complexity=np.array([compute_complexity(graph_edges) for graph_edges in edges])[graphs],
        into_segment=(table["length"] - 1) % sizes.segment + 1,
        chance=np.array([compute_chance_accuracy(graph_edges) for graph_edges in edges])[graphs],
        accuracy=accuracies,
        stratum=table["mixture_ratio"],
    )


@experiment(table=tabulate_accuracy, figure=draw_accuracy)
def belief_fits(study: Study, behaviour: pd.DataFrame) -> BeliefFits:
    """The belief-dynamics models, fitted to the `behaviour` table."""

    def fit_with_cache(curves: Curves, cells: Cells) -> Arrays:
        """Return the fit of `curves` to `cells`, from the store if it is there."""
        return study.get_or_compute(("fit", curves, cells), lambda: fit_draws(curves, cells))

    return BeliefFits(behaviour, fit_with_cache)
