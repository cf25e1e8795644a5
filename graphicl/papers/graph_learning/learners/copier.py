"""Bigram-counting learners, which read only a prompt's token ids and never the walk in its metadata."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import softmax

from graphicl.common.arrays import Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import WIDTH, build_embeddings

_MIXING_WEIGHT = 0.5  # The total weight that one round of mixing gives to a word's observed neighbours.


@dataclass(frozen=True)
class Copier:
    """Predicts from bigram counts, and mixes each word's embedding with those of the words observed next to it.

    Attributes:
        ids: The token id of each word.
        sharpness: The exponent of a bigram's count in the prediction. At 0, only whether it occurred matters.
        is_symmetric: Whether the bigram "a b" also counts as "b a".
        rounds: The number of times that each word is mixed with its observed neighbours.
        mixing_power: The exponent of a bigram's count in that mixing.
        prior_count: The pseudocount of each word that has occurred. Other words get a hundredth of it.
        lags: The maximum distance, in positions, at which a word counts as a successor.
        lag_decay: The weight of each lag relative to the previous lag.
        inverse_temperature: The factor that scales the log counts.
        word_bias: The standard deviation of a fixed logit for each word, which models word frequency.
    """

    ids: dict[str, int]
    sharpness: float = 1
    is_symmetric: bool = False
    rounds: int = 1
    mixing_power: float = 1
    prior_count: float = 0.05
    lags: int = 1
    lag_decay: float = 1
    inverse_temperature: float = 1
    word_bias: float = 0

    @cached_property
    def _embeddings(self) -> Floats:
        """The fixed [token, WIDTH] embeddings."""
        return build_embeddings(len(self.ids) + 1)

    @cached_property
    def _bias_logits(self) -> Floats:
        """The fixed [token] logits, with the standard deviation `word_bias`."""
        return np.random.default_rng(1).normal(0, self.word_bias, len(self.ids) + 1)

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, WIDTH] embedding of each word, mixed with those of its neighbours observed so far."""
        unique_tokens, counts, current_indices = _count_bigrams(prompt.ids, positions)
        adjacency = (counts + counts.mT) ** self.mixing_power
        transitions = adjacency / np.maximum(adjacency.sum(axis=-1, keepdims=True), 1)
        weights = np.eye(len(unique_tokens))[current_indices]
        for _ in range(self.rounds):
            weights = weights + _MIXING_WEIGHT * np.einsum("pw,pwv->pv", weights, transitions)
        representation: Floats = weights @ self._embeddings[unique_tokens]
        return representation

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, token] logits, from the smoothed counts of the current word's successors."""
        unique_tokens, first_positions, token_indices = np.unique(prompt.ids, return_index=True, return_inverse=True)
        successor_counts = np.zeros((len(positions), len(unique_tokens)))
        for sign in (1, -1) if self.is_symmetric else (1,):
            successor_counts += sum(
                self.lag_decay ** (lag - 1) * _count_at_offset(token_indices, positions, sign * lag)
                for lag in range(1, self.lags + 1)
            )
        successor_weights = np.where(successor_counts > 0, successor_counts**self.sharpness, 0)
        has_occurred = first_positions <= positions[:, None]
        weights = np.full((len(positions), len(self._embeddings)), self.prior_count / 100)
        weights[:, unique_tokens] += self.prior_count * has_occurred + successor_weights
        logits: Floats = self.inverse_temperature * np.log(weights) + self._bias_logits
        return logits

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return `decision`, which already holds the logits."""
        return decision


def _count_at_offset(token_indices: Ints, positions: Ints, offset: int) -> Floats:
    """Return how often each token has occurred `offset` positions after the current token, as [position, token].

    A pair counts once both of its tokens are at or before the position. `offset` may be negative.
    """
    length, token_count, lag = len(token_indices), token_indices.max() + 1, abs(offset)
    earlier, later = token_indices[:-lag], token_indices[lag:]
    pairs = earlier * token_count + later if offset > 0 else later * token_count + earlier
    keys = np.sort(pairs * length + np.arange(lag, length))  # By pair, and then by the position that completes it.
    first_keys = (token_indices[positions, None] * token_count + np.arange(token_count)) * length
    counts: Ints = keys.searchsorted(first_keys + positions[:, None], "right") - keys.searchsorted(first_keys)
    return counts.astype(float)


def _count_bigrams(ids: Ints, positions: Ints) -> tuple[Ints, Floats, Ints]:
    """Count the pairs of adjacent tokens in `ids`, up to each of `positions`.

    Returns:
        The sorted unique tokens; the [position, earlier token, later token] counts, indexed as the unique tokens are;
        and the index among the unique tokens of the token at each position.
    """
    unique_tokens, token_indices = np.unique(ids, return_inverse=True)
    unique_positions, position_indices = np.unique(positions, return_inverse=True)
    # Each bigram is binned at the first of `unique_positions` that includes it, and the bins are then accumulated.
    bins = np.searchsorted(unique_positions, np.arange(1, len(ids)))
    shape = (len(unique_positions) + 1, len(unique_tokens), len(unique_tokens))
    flat_indices = np.ravel_multi_index((bins, token_indices[:-1], token_indices[1:]), shape)
    bin_counts = np.bincount(flat_indices, minlength=np.prod(shape)).reshape(shape)
    counts = bin_counts.cumsum(axis=0, dtype=float)[position_indices]
    return unique_tokens, counts, token_indices[positions]


@dataclass(frozen=True)
class RescalingCopier(Copier):
    """A bigram counter whose state holds only its confidence, so that no edit can tell it which words are neighbours.

    The confidence is Σ p² over the current word's successors: about 1/2 on the ring and 1/3 on the grid. A steering
    vector lowers it, which moves Eq. 7 towards 0 at positive α and away from 0 at negative α.

    Attributes:
        slope: The change in the logarithm of the rescaling factor for each unit of confidence.
        rescales: What the factor scales: all logits ("temperature"), the logits that come from the counts ("counts"),
            or the weight of a uniform distribution ("lapse rate").
    """

    slope: float = 1
    rescales: Literal["temperature", "counts", "lapse rate"] = "temperature"

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return zeros of shape [position, WIDTH], since this learner has no geometry."""
        return np.zeros((len(positions), WIDTH))

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, 1] confidence Σ p², where p is each successor's share of the current word's bigrams."""
        _, token_indices = np.unique(prompt.ids, return_inverse=True)
        successor_counts = _count_at_offset(token_indices, positions, 1) + 1e-9
        total_counts = successor_counts.sum(axis=1, keepdims=True)
        confidence: Floats = (successor_counts**2).sum(axis=1, keepdims=True) / total_counts**2
        return confidence

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return a `Copier`'s [position, token] logits, rescaled by the confidence in `decision`."""
        copier_logits = super().compute_decision(prompt, positions)
        factor = np.exp(self.slope * (decision - 0.4))
        if self.rescales == "lapse rate":
            logits: Floats = np.log(softmax(copier_logits, axis=-1) + 0.002 / factor**4)
        elif self.rescales == "counts":
            logits = factor * (copier_logits - self._bias_logits) + self._bias_logits
        else:
            logits = factor * copier_logits
        return logits
