"""A learner that is given the true graphs, and by default implements the graph-learning paper's account.

Each field of `Beliefs` and `GraphCode` can make one part of that account false.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import expit

from graphicl.common.arrays import Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import WIDTH, build_embeddings, draw_prompt_noise
from graphicl.papers.graph_learning.learners.layouts import BLENDS, LAYOUTS, compute_blended_layout
from graphicl.papers.graph_learning.tasks.graphs import GRID, RING, compute_complexity
from graphicl.papers.graph_learning.tasks.walks import Walk

_POSITION_NOISE = 0.6  # The norm of each position's noise relative to a word embedding's, as in Llama-3.1-8B.
_PREFERENCE_GAIN = 0.2  # The logits that are routed through the single direction that encodes "grid" or "ring".
_HALF_STRENGTH_EVIDENCE = np.array([400, 300])  # The (grid, ring) word counts at which a layout has half its strength.


@dataclass(frozen=True)
class Beliefs:
    """The parameters of a believer's accuracy curves (Eq. 2 and 4). Each pair is (grid, ring).

    Attributes:
        penalty: The complexity penalty λ, in log-odds for each bit of a graph's edge list.
        b_ring: The ring's prior log-odds.
        alpha: The exponent α. Evidence accumulates as N to the power 1 - α.
        transitions: The evidence, in words, at which the belief is 1/2.
        p0: The accuracy at a belief of 0.
        q: The accuracy at a belief of 1.
        noise: The standard deviation of the accuracy at each position.
        walk_noise: The standard deviation of an additional offset that all positions of a walk share.
        dilution: A graph's evidence is N times its share of the words to this power. Above 1, the graphs compete.
        uses_observed_share: Whether that share is the one observed in the walk so far, instead of the expected one.
        shape: The belief as a function of the evidence. All are 1/2 at the transition, and only Eq. 4 has a prior.
        steepness: The exponent of the evidence in the "log-logistic" and "exponential" shapes.
    """

    penalty: float = 0.2
    b_ring: float = -8
    alpha: float = 0.2
    transitions: tuple[float, float] = (800, 600)
    p0: tuple[float, float] = (0.25, 0.15)
    q: float = 0.93
    noise: float = 0.01
    walk_noise: float = 0
    dilution: float = 1
    uses_observed_share: bool = False
    shape: Literal["Eq. 4", "log-logistic", "exponential"] = "Eq. 4"
    steepness: float = 2

    def compute_accuracy(self, walk: Walk, positions: Ints) -> Floats:
        """Return the noise-free accuracy, p0 + (q - p0) × belief, at each of the `positions` of `walk`."""
        graphs = walk.graphs[positions]
        if self.uses_observed_share:
            ring_share = (walk.graphs == RING).cumsum()[positions] / (positions + 1)
        else:
            ring_share = np.array(walk.mixture_ratio)
        evidence = (positions + 1) * np.where(graphs == RING, ring_share, 1 - ring_share) ** self.dilution
        progress = evidence / np.array(self.transitions)[graphs]
        complexities = np.array([compute_complexity(edges) for edges in walk.labelled.edges])
        prior_log_odds = np.minimum(self.b_ring - self.penalty * (complexities - complexities[RING]), -1)[graphs]
        if self.shape == "log-logistic":
            belief = 1 - 1 / (1 + progress**self.steepness)
        elif self.shape == "exponential":
            belief = 1 - 0.5 ** (progress**self.steepness)
        else:
            belief = expit(prior_log_odds - prior_log_odds * progress ** (1 - self.alpha))
        p0 = np.array(self.p0)[graphs]
        accuracy: Floats = p0 + (self.q - p0) * belief
        return accuracy


@dataclass(frozen=True)
class GraphCode:
    """The parameters of how a believer's state encodes the two graphs.

    Attributes:
        layout: A key of `LAYOUTS` or of `BLENDS`.
        ring_weight: The strength of the ring's code, or the weight of its steps in a blend, relative to the grid's.
        shared: The cosine between the subspace of the ring's code and that of the grid's.
        strength: The scale of the code. The default gives an E_norm of about 0.92 at ρ = 0.5, as in Llama-3.1-8B.
        walk_noise: The norm of a random offset for each word, which is the same at all its visits within one walk.
        over_time: How the strength changes with the context length.
        in_mixtures: What a mixed walk's state encodes: each graph by its share of the words ("shares"), both equally
            ("alike"), each by the other's share ("swapped"), only the grid and weakly ("grid"), or the highest
            Laplacian modes of both ("repelled").
    """

    layout: str = "plane"
    ring_weight: float = 1
    shared: float = 0
    strength: float = 1.6
    walk_noise: float = 0
    over_time: Literal["grows", "stays", "fades"] = "grows"
    in_mixtures: Literal["shares", "alike", "swapped", "grid", "repelled"] = "shares"

    def encode_walk(self, walk: Walk, positions: Ints) -> Floats:
        """Return the [position, dimension] code of the word at each of the `positions` of `walk`."""
        ratio = walk.mixture_ratio or 0
        words = walk.words[positions]
        strengths = self._compute_strengths(ratio, positions)
        if self.layout in BLENDS:
            ring_share = self.ring_weight * ratio / (1 - ratio + self.ring_weight * ratio)
            layout = compute_blended_layout(walk.labelled.edges, ring_share, self.layout)
            blended_code: Floats = strengths.sum(axis=1, keepdims=True) * layout[words]
            return blended_code
        strengths = strengths * [1, self.ring_weight]
        is_repelled = 0 < ratio < 1 and self.in_mixtures == "repelled"
        compute_layout = LAYOUTS["highest modes" if is_repelled else self.layout]
        grid_code = strengths[:, GRID, None] * compute_layout(walk.labelled.edges[GRID])[words]
        ring_code = strengths[:, RING, None] * compute_layout(walk.labelled.edges[RING])[words]
        return np.hstack([grid_code + self.shared * ring_code, np.sqrt(1 - self.shared**2) * ring_code])

    def _compute_strengths(self, ratio: float, positions: Ints) -> Floats:
        """Return the [position, graph] strength of each graph's code in a walk with the mixture ratio `ratio`."""
        shares: Floats = np.array([1 - ratio, ratio])
        if self.in_mixtures == "alike":
            shares = np.array([0.5, 0.5])
        elif self.in_mixtures == "swapped":
            shares = shares[::-1]
        elif self.in_mixtures == "grid" and 0 < ratio < 1:
            shares = np.array([0.02, 0])
        evidence = np.outer(positions + 1, shares)
        saturation = evidence / (evidence + _HALF_STRENGTH_EVIDENCE)
        relative_strengths = {
            "grows": saturation,
            "stays": np.broadcast_to(shares, saturation.shape),
            "fades": (1 - saturation) * shares,
        }
        strengths: Floats = self.strength * relative_strengths[self.over_time]
        return strengths


@dataclass(frozen=True)
class Believer:
    """A learner whose beliefs are about the true graphs, so it predicts edges that no walk has crossed.

    Attributes:
        ids: The token id of each word.
        beliefs: The parameters of its accuracy curves.
        code: The parameters of its geometry.
    """

    ids: dict[str, int]
    beliefs: Beliefs = Beliefs()
    code: GraphCode = GraphCode()

    @cached_property
    def _embeddings(self) -> Floats:
        """The fixed [token, WIDTH] embeddings."""
        return build_embeddings(len(self.ids) + 1)

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, WIDTH] sum of each word's embedding, noise and graph code."""
        tokens = prompt.ids[positions]
        position_noise = draw_prompt_noise(prompt, _POSITION_NOISE * WIDTH**-0.5, (len(positions), WIDTH))
        representation: Floats = self._embeddings[tokens] + position_noise
        if self.code.walk_noise:
            # The seed depends on the number of axes, so a leading axis makes this independent of `position_noise`.
            walk_noise = draw_prompt_noise(prompt, self.code.walk_noise * WIDTH**-0.5, (1, *self._embeddings.shape))
            representation += walk_noise[0, tokens]
        if walk := get_structured_walk(prompt):
            code = self.code.encode_walk(walk, positions)
            representation[:, : code.shape[1]] += code
        return representation

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return a [position, token + 1] array: logits, then the graph preference (1 for the grid, -1 for the ring).

        The logits exclude the preference's contribution, which `compute_logits` adds to the current word's neighbours.
        """
        decision = np.zeros((len(positions), len(self._embeddings) + 1))
        if walk := get_structured_walk(prompt):
            accuracy = self.beliefs.compute_accuracy(walk, positions)
            accuracy += draw_prompt_noise(prompt, self.beliefs.noise, (len(positions),))
            accuracy += draw_prompt_noise(prompt, self.beliefs.walk_noise, ())
            accuracy = accuracy.clip(1e-6, 1 - 1e-6)[:, None]
            neighbours = walk.get_neighbour_mask(positions)
            degree = neighbours.sum(axis=1, keepdims=True)
            probabilities = np.where(neighbours, accuracy / degree, (1 - accuracy) / (neighbours.shape[1] - degree))
            decision[:, :-1] = -30
            decision[:, self._get_token_ids(walk)] = np.log(probabilities)
            decision[:, -1] = np.where(walk.graphs[positions] == GRID, 1, -1)
            decision[:, :-1] -= decision[:, -1:] * self._compute_preference_logits(walk, positions)
        return decision

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return the [position, token] logits in `decision`, plus the contribution of its graph preference."""
        walk = get_structured_walk(prompt)
        contribution = decision[:, -1:] * self._compute_preference_logits(walk, positions) if walk else 0
        return decision[:, :-1] + contribution

    def _get_token_ids(self, walk: Walk) -> list[int]:
        """Return the token id of each word of the walk's graphs."""
        return [self.ids[word] for word in walk.labelled.words]

    def _compute_preference_logits(self, walk: Walk, positions: Ints) -> Floats:
        """Return the [position, token] change in the logits for each unit of preference for the grid."""
        logits = np.zeros((len(positions), len(self._embeddings)))
        grid_neighbours, ring_neighbours = walk.labelled.edges[:, walk.words[positions]].astype(float)
        logits[:, self._get_token_ids(walk)] = _PREFERENCE_GAIN * (grid_neighbours - ring_neighbours)
        return logits


def get_structured_walk(prompt: Prompt) -> Walk | None:
    """Return the walk that `prompt` was built from, or None if it has none or the walk is structureless."""
    walk = prompt.metadata
    return walk if isinstance(walk, Walk) and walk.mixture_ratio is not None else None
