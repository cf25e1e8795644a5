"""Walks in the closed vocabulary that several experiments share.

A walk is identified by its labelling index, its mixture ratio and its walk index. Each experiment takes as many walks
as it needs, and all use the same measurement. A walk therefore has the same store key in every experiment, and is run
through the model only once.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from graphicl.common.arrays import Arrays, Bools, Floats, Ints
from graphicl.edits import Zero
from graphicl.measuring import Batch, Measurement, Study
from graphicl.papers.graph_learning.estimators.geometry import PURE_RATIO_BY_GRAPH
from graphicl.papers.graph_learning.tasks.graphs import LabelledGraphs
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_stepwise_walk, sample_structureless_walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary, convert_to_negative_positions, get_trial_walk
from graphicl.papers.layers import list_depths

PURE_RATIOS = tuple(PURE_RATIO_BY_GRAPH.values())  # The mixture ratios of a pure grid walk and a pure ring walk.


def measure_walks(batch: Batch, tokens: Ints, blocks: list[int], windows: Ints, has_accuracy: bool) -> list[Arrays]:
    """Run each trial's walk, and sum the hidden states of each word within each window.

    Args:
        batch: Trials of one walk each, all of the same length. Either all or none have the parameter "ablated", a
            [block, head] mask of the heads to zero.
        tokens: The token id of each word.
        blocks: The blocks whose states are read.
        windows: [window, (start, end)] positions in the walk. The end is exclusive.
        has_accuracy: Whether to measure the accuracy after every word too.

    Returns:
        One chunk for each trial, with "sums" [block, window, word, width], "counts" [window, word] and "accuracy"
        [position], which is empty unless `has_accuracy`.
    """
    walks = [get_trial_walk(trial) for trial in batch.trials]
    all_positions = np.arange(len(walks[0].words))
    is_in_window = (all_positions >= windows[:, :1]) & (all_positions < windows[:, 1:])
    state_positions = np.flatnonzero(is_in_window.any(axis=0))
    edits = []
    if "ablated" in batch.trials[0].parameters:
        for block, masks in enumerate(batch.stack_parameter("ablated").swapaxes(0, 1)):
            if masks.any():
                edits.append(Zero(block, "all", "head", head=list(map(np.flatnonzero, masks))))
    reading = batch.read(
        tokens=tokens if has_accuracy else None,
        positions=convert_to_negative_positions(all_positions, walks[0]),
        blocks=blocks,
        state_positions=convert_to_negative_positions(state_positions, walks[0]),
        edits=edits,
    )
    chunks: list[Arrays] = []
    for walk, states, log_probabilities in zip(walks, reading.states, reading.log_probabilities, strict=True):
        is_word = walk.words[state_positions] == np.arange(len(tokens))[:, None]
        masks = is_in_window[:, None, state_positions] & is_word  # [window, word, position]
        chunks.append(
            {
                "sums": np.array([_sum_masked_states(block_states, masks) for block_states in states]),
                "counts": masks.sum(axis=-1),
                "accuracy": walk.compute_accuracy(all_positions, log_probabilities) if has_accuracy else np.zeros(0),
            }
        )
    return chunks


def _sum_masked_states(states: Floats, masks: Bools) -> list[list[Floats]]:
    """Return the [window][word] sums of the [position, width] `states` under the [window, word, position] `masks`."""
    # A matrix product would leave numpy's BLAS threads busy-waiting on the cores that the model needs.
    return [[states[mask].sum(axis=0) for mask in window_masks] for window_masks in masks]


def sum_class_means(chunks: Iterator[Arrays], walk_count: int) -> Arrays:
    """Consume the next `walk_count` chunks of `measure_walks`, and return the float64 sum of each of their arrays."""
    totals: Arrays = {}
    for chunk in islice(chunks, walk_count):
        totals = {name: totals.get(name, 0) + values.astype(float) for name, values in chunk.items()}
    return totals


class SharedWalks:
    """Samples and measures the shared walks, with the length, windows and depths of the profile's `geometry` section.

    Each measuring method takes `walks` of equal length, and optionally
    `ablation_masks`: one [block, head] mask for each walk, of the heads to zero.

    Attributes:
        length: The number of words in a shared walk.
        blocks: The sorted blocks whose states are read.
    """

    def __init__(self, study: Study) -> None:
        sizes = study.profile.geometry
        self._study = study
        self._vocabulary = Vocabulary.from_study(study)
        self._paper_labelling = self._vocabulary.build_graphs("closed")
        self._pure_windows = [(length - sizes.window, length) for length in sizes.lengths]
        self.length: int = sizes.lengths[-1]
        depths = list_depths(study.model, [sizes.layer, *sizes.layers], sizes.blocks)
        self.blocks = sorted({block for _, block in depths})

    def sample_labelling(self, index: int) -> LabelledGraphs:
        """Return the graphs under the labelling `index`, which is the paper's at 0 and a seeded random one above."""
        if index == 0:
            return self._paper_labelling
        return self._paper_labelling.with_random_labelling(self._study.random("labelling", index))

    def sample_walk(self, labelling_index: int, ratio: float, walk_index: int = 0, min_length: int = 0) -> Walk:
        """Return the shared walk with these indices and mixture ratio, of `max(min_length, self.length)` words."""
        rng = self._study.random("geometry", labelling_index, ratio, walk_index)
        return sample_stepwise_walk(self.sample_labelling(labelling_index), ratio, max(min_length, self.length), rng)

    def sample_structureless_walks(self, walk_count: int) -> list[Walk]:
        """Return `walk_count` seeded sequences of independent uniform words."""
        rngs = (self._study.random("structureless", index) for index in range(walk_count))
        return [sample_structureless_walk(self._paper_labelling, self.length, rng) for rng in rngs]

    def measure_pure_walks(self, walks: Sequence[Walk], ablation_masks: Iterable[Bools] = ()) -> Iterator[Arrays]:
        """Return the chunks of `measure_walks`, with the accuracy and a window before each of `geometry.lengths`.

        Walks that do not have the shared length get only one window, of their last word.
        """
        length = len(walks[0].words)
        windows = self._pure_windows if length == self.length else [(length - 1, length)]
        return self._measure(walks, windows, ablation_masks, has_accuracy=True)

    def measure_mixed_walks(self, walks: Sequence[Walk], ablation_masks: Iterable[Bools] = ()) -> Iterator[Arrays]:
        """Return the chunks of `measure_walks` for two final windows: `geometry.window`, then `crossed.window`."""
        length = len(walks[0].words)
        profile = self._study.profile
        windows = [(length - sizes.window, length) for sizes in (profile.geometry, profile.crossed)]
        return self._measure(walks, windows, ablation_masks, has_accuracy=False)

    def measure_accuracy(self, walks: Sequence[Walk], ablation_masks: Iterable[Bools] = ()) -> Floats:
        """Return the [walk, position] accuracy on the pure `walks`."""
        chunks = self.measure_pure_walks(walks, ablation_masks)
        return np.array([chunk["accuracy"] for chunk in chunks], dtype=float)

    def _measure(
        self,
        walks: Sequence[Walk],
        windows: list[tuple[int, int]],
        ablation_masks: Iterable[Bools],
        has_accuracy: bool,
    ) -> Iterator[Arrays]:
        """Return the chunk of `measure_walks` for each of `walks`, from the store where it is there."""
        tokens = self._vocabulary.get_token_ids(self._paper_labelling)
        measurement = Measurement(
            measure_walks, tokens=tokens, blocks=self.blocks, windows=np.array(windows), has_accuracy=has_accuracy
        )
        if masks := list(ablation_masks):
            trials = [self._vocabulary.build_trial(walk, ablated=mask) for walk, mask in zip(walks, masks, strict=True)]
        else:
            trials = [self._vocabulary.build_trial(walk) for walk in walks]
        return self._study.measure(measurement, trials)
