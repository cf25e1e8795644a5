"""A learner that is given the true graphs, and has a configurable response to patching and steering."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import make_interp_spline

from graphicl.common.arrays import Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import GAIN, WIDTH, draw_prompt_noise
from graphicl.papers.graph_learning.learners.believer import get_structured_walk
from graphicl.papers.graph_learning.tasks.graphs import GRID

# The logit of a word that only the grid joins to the current word, on a ring prompt and on a grid prompt. A ring
# neighbour's logit is 0. With the effects of the paper's Table 1, these values reproduce its held-out contrasts.
_RING_PROMPT_LOGIT = -10.3
_GRID_PROMPT_LOGIT = 2.15


@dataclass(frozen=True)
class Responder:
    """Stores a graph preference, 0 on the ring and 1 on the grid, in a dimension that belongs to the current word.

    A patch therefore moves the preference by the fraction of the decision that is made by the patched block, and
    steering moves it by α times that fraction, divided by the 16 words.

    Attributes:
        ids: The token id of each word.
        response: (preference, effect) knots. The effect of Eq. 8 is interpolated and extrapolated linearly from them.
        reads_state: Whether the preference is read from the state. If False, it is recomputed from the context.
        fragility: The exponent with which an edit in any direction flattens the logits.
        spread: The standard deviation over prompts of an edit's effect, relative to that effect.
        scatter: The standard deviation over prompts of the effect where it is 1/2. It falls to 0 at 0 and at 1.
        sensitivity: The gain with which the preference also reads a direction that the real steering vector lacks.
        inverse_temperature: The factor that scales the logits.
        state_noise: The standard deviation of each position's representation. The noise sums to 0 over the width, so
            `sensitivity` does not read it.
    """

    ids: dict[str, int]
    response: tuple[tuple[float, float], ...] = ((0, 0), (1, 1))
    reads_state: bool = True
    fragility: float = 0
    spread: float = 0.05
    scatter: float = 0
    sensitivity: float = 0
    inverse_temperature: float = 1
    state_noise: float = 0

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return [position, WIDTH] noise that sums to 0 at each position."""
        shape = (len(positions), WIDTH)
        noise = draw_prompt_noise(prompt, self.state_noise, shape) if self.state_noise else np.zeros(shape)
        centred: Floats = noise - noise.mean(axis=1, keepdims=True)
        return centred

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return a [position, token] array with the graph preference at the current token, and 0 elsewhere."""
        decision = np.zeros((len(positions), len(self.ids) + 1))
        if walk := get_structured_walk(prompt):
            decision[np.arange(len(positions)), prompt.ids[positions]] = walk.graphs[positions] == GRID
        return decision

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return the [position, token] logits for a `representation` and a `decision` that may have been edited."""
        logits = np.zeros(decision.shape)
        walk = get_structured_walk(prompt)
        if not walk:
            return logits
        unedited_decision = self.compute_decision(prompt, positions)
        current_tokens = prompt.ids[positions, None]
        unedited_preference = np.take_along_axis(unedited_decision, current_tokens, axis=1)
        preference = np.take_along_axis(decision, current_tokens, axis=1)
        squared_edit_norm = ((decision - unedited_decision) ** 2).sum(axis=1)
        if representation is not None:
            preference = preference + self.sensitivity * GAIN * representation.sum(axis=1, keepdims=True) / WIDTH**0.5
            squared_edit_norm = squared_edit_norm + ((GAIN * representation) ** 2).sum(axis=1)

        effect = self._compute_effect(prompt, preference, unedited_preference)
        grid_neighbour_logit = _RING_PROMPT_LOGIT + (_GRID_PROMPT_LOGIT - _RING_PROMPT_LOGIT) * effect
        grid_neighbours, ring_neighbours = walk.labelled.edges[:, walk.words[positions]]
        tokens = [self.ids[word] for word in walk.labelled.words]
        logits[:] = -30
        logits[:, tokens] = np.where(
            ring_neighbours, 0, np.where(grid_neighbours, grid_neighbour_logit, _RING_PROMPT_LOGIT)
        )
        attenuation = (1 + 100 * squared_edit_norm[:, None]) ** -self.fragility
        scaled_logits: Floats = self.inverse_temperature * logits * attenuation
        return scaled_logits

    def _compute_effect(self, prompt: Prompt, preference: Floats, unedited_preference: Floats) -> Floats:
        """Return the [position, 1] effect that `response` assigns to `preference`, with this prompt's noise."""
        knots, knot_effects = np.transpose(self.response)
        effect = make_interp_spline(knots, knot_effects, k=1)(preference) if self.reads_state else unedited_preference
        noise = draw_prompt_noise(prompt, 1, (2,))
        spread_noise = self.spread * noise[0] * (effect - unedited_preference)
        scatter_noise = self.scatter * noise[1] * 4 * effect * (1 - effect)
        noisy_effect: Floats = effect + (spread_noise + scatter_noise)
        return noisy_effect
