"""Pairs of clean and corrupt walks that end on the same word (Appendix C.1)."""

import numpy as np

from graphicl.common.arrays import Ints
from graphicl.common.rng import create_rng
from graphicl.papers.graph_learning.tasks.graphs import GRID, RING, LabelledGraphs
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_walk_to


def sample_matched_pairs(
    labelled: LabelledGraphs, pair_count: int, length: int, seed: int, purpose: str
) -> list[tuple[Walk, Walk]]:
    """Return (grid walk, ring walk) pairs whose two walks end on the same word.

    The final words are balanced: every word that is in both graphs is used once before any is used again.

    Args:
        labelled: The two graphs.
        pair_count: The number of pairs. A larger count gives the same pairs first.
        length: The number of words in each walk.
        seed: The run's seed.
        purpose: A label that is hashed into the seed, so that different uses get independent pairs.
    """
    shared_words = sorted(set(labelled.list_nodes(GRID)) & set(labelled.list_nodes(RING)))
    pairs = []
    for pair_index in range(pair_count):
        cycle, index_in_cycle = divmod(pair_index, len(shared_words))
        final_words = create_rng(seed, purpose, "final words", cycle).permutation(shared_words)
        final_word = int(final_words[index_in_cycle])
        rng = create_rng(seed, purpose, pair_index)
        grid_walk = sample_walk_to(labelled, GRID, final_word, length, rng)
        ring_walk = sample_walk_to(labelled, RING, final_word, length, rng)
        pairs.append((grid_walk, ring_walk))
    return pairs


def find_matched_sites(clean: Walk, corrupt: Walk, window: int) -> Ints:
    """Return the positions of the last visit to each word that both walks visit within their last `window` words.

    The variance between words is far larger than that between walks. Measuring a pair once at every word removes it
    from the pair's mean.

    Returns:
        The positions, of shape [(clean, corrupt), site].
    """
    positions = np.stack([walk.find_last_visits(window, 1)[:, 0] for walk in (clean, corrupt)])
    return positions[:, (positions >= 0).all(axis=0)]
