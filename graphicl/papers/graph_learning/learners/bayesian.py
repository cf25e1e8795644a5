"""A Bayesian learner whose prior is centred on the true graph, and which updates it on the walk."""

from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import WIDTH
from graphicl.papers.graph_learning.learners.believer import get_structured_walk


@dataclass(frozen=True)
class BayesianLearner:
    """Predicts each word in proportion to the posterior probability that an edge joins it to the current word.

    It infers edges that it has not observed, and rejects an edge that a long walk never crosses.

    Attributes:
        ids: The token id of each word.
        flip_rate: The prior probability that the adjacency of a pair of words differs from the true graph's.
        lapse_rate: The fraction of the output distribution that is uniform over the graph's words.
        inverse_temperature: The factor that scales the logits of the graph's words.
    """

    ids: dict[str, int]
    flip_rate: float = 0.02
    lapse_rate: float = 0.05
    inverse_temperature: float = 1

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return zeros of shape [position, WIDTH], since this learner has no geometry."""
        return np.zeros((len(positions), WIDTH))

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, token] logits, which are uniform if `prompt` is not a walk on the graphs."""
        logits = np.full((len(positions), len(self.ids) + 1), -30.0)
        if walk := get_structured_walk(prompt):
            tokens = [self.ids[word] for word in walk.labelled.words]
            for row, position, neighbours in zip(logits, positions, walk.get_neighbour_mask(positions), strict=True):
                posterior = self._compute_posterior(walk.words[: position + 1], neighbours)
                probabilities = (1 - self.lapse_rate) * posterior / posterior.sum() + self.lapse_rate / len(tokens)
                row[tokens] = self.inverse_temperature * np.log(probabilities)
        return logits

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return `decision`, which already holds the logits."""
        return decision

    def _compute_posterior(self, words: Ints, neighbours: Bools) -> Floats:
        """Return the probability of an edge from the last of `words` to each word, given the edges that were crossed.

        A word with d crossed edges that was left n times misses one more edge with probability (d / (d + 1))ⁿ.
        """
        is_crossed = np.zeros((len(neighbours), len(neighbours)), dtype=bool)
        is_crossed[words[:-1], words[1:]] = True
        is_crossed |= is_crossed.T
        degrees = np.maximum(is_crossed.sum(axis=1), 1)
        departure_counts = np.bincount(words[:-1], minlength=len(neighbours))
        miss_probability = (degrees / (degrees + 1)) ** departure_counts
        prior_odds = (1 / self.flip_rate - 1) ** np.where(neighbours, 1, -1)
        posterior_odds = prior_odds * miss_probability * miss_probability[words[-1]]
        return np.where(is_crossed[words[-1]], 1, posterior_odds / (1 + posterior_odds))
