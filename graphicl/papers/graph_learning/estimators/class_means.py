"""Class means, the input of the geometry estimators: each word's mean hidden state within one labelling."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Bools, Floats
from graphicl.errors import NotApplicable

_MIN_WORD_COUNT = 5  # The node count of the smallest permitted graph.


@dataclass(frozen=True)
class ClassMeans:
    """Each word's hidden states, summed over the measurement windows of a set of walks.

    Attributes:
        sums: [word, width], the sum of the word's states.
        counts: [word], the number of states in each sum.
    """

    sums: Floats
    counts: Floats

    @property
    def pooled(self) -> Floats:
        """The mean states, of shape [word, width]. The row of a word that never occurred is NaN."""
        means: Floats = self.sums / np.where(self.counts > 0, self.counts, np.nan)[:, None]
        return means


@dataclass(frozen=True)
class Labelling:
    """The measurements under one assignment of words to nodes.

    Attributes:
        words: The words, in the order of every word axis.
        edges: Each graph's adjacency matrix, [word, word], keyed by "grid" and "ring".
        walks: The class means of the walks, keyed by (mixture ratio, length).
        structureless: The class means of uniformly random words, at the longest length.
        accuracy: The pure walks' accuracy over the same positions, keyed by (mixture ratio, length).
    """

    words: tuple[str, ...]
    edges: Mapping[str, Bools]
    walks: Mapping[tuple[float, int], ClassMeans]
    structureless: ClassMeans
    accuracy: Mapping[tuple[float, int], float]

    @property
    def max_length(self) -> int:
        """The longest measured walk length, in words."""
        return max(length for _, length in self.walks)

    @property
    def mixture_ratios(self) -> list[float]:
        """The measured mixture ratios, in ascending order."""
        return sorted({ratio for ratio, _ in self.walks})

    def get_class_means(self, mixture_ratio: float, length: int | None = None) -> ClassMeans:
        """Return the class means at `mixture_ratio` and `length`, which defaults to `max_length`.

        Raises:
            NotApplicable: That combination was not measured.
        """
        length = length or self.max_length
        if (mixture_ratio, length) not in self.walks:
            raise NotApplicable(f"the run has no walks of {length} words at ρ = {mixture_ratio:g}")
        return self.walks[mixture_ratio, length]

    def compute_learned_means(self, mixture_ratio: float) -> Floats:
        """Return the learned means, [word, width]: the longest walks' class means minus the structureless means.

        Most of a class mean encodes the word's identity, which the subtraction removes.
        """
        return self.get_class_means(mixture_ratio).pooled - self.structureless.pooled


def find_present_words(means: Floats) -> Bools:
    """Return a mask, [word], of the words that occurred: the rows of `means`, [word, width], that are not NaN."""
    is_present: Bools = ~np.isnan(means[:, 0])
    return is_present


def centre_means(means: Floats) -> Floats:
    """Return the present words' rows of `means`, [word, width], minus their average, as [present word, width].

    Raises:
        NotApplicable: Fewer than `_MIN_WORD_COUNT` words are present.
    """
    is_present = find_present_words(means)
    if is_present.sum() < _MIN_WORD_COUNT:
        raise NotApplicable(f"fewer than {_MIN_WORD_COUNT} words came up. Raise geometry.window or geometry.walks")
    present_means = means[is_present]
    centred: Floats = present_means - present_means.mean(axis=0)
    return centred
