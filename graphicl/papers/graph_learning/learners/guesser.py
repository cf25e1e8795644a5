"""A baseline learner that tracks when each word last occurred, and no bigram statistics."""

from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import WIDTH


@dataclass(frozen=True)
class Guesser:
    """Guesses among the words that have occurred, with a recency bias. It reads only a prompt's token ids.

    Attributes:
        ids: The token id of each word.
        recency: The logit bonus of the previous word. A negative value makes the learner avoid recent words.
        memory: The number of words over which that bonus decays by a factor of e.
    """

    ids: dict[str, int]
    recency: float = 0
    memory: float = 4

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return zeros of shape [position, WIDTH], since this learner has no geometry."""
        return np.zeros((len(positions), WIDTH))

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, token] logits: the recency bonus, or -30 for a token that has not occurred."""
        is_token = prompt.ids[:, None] == np.arange(len(self.ids) + 1)
        occurrences = np.where(is_token, np.arange(len(prompt.ids))[:, None], -1)
        last_occurrences = np.maximum.accumulate(occurrences)[positions]
        distances = positions[:, None] - last_occurrences
        bonuses = self.recency * (distances > 0) * np.exp((1 - distances) / self.memory)
        logits: Floats = np.where(last_occurrences < 0, -30, bonuses)
        return logits

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return `decision`, which already holds the logits."""
        return decision
