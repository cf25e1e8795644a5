"""A scripted learner that reads a task's answer from the prompt's metadata, and encodes it with a known geometry."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import softmax

from graphicl.common.arrays import Floats, Ints
from graphicl.measuring import Prompt
from graphicl.models.reference.scripted_engine import WIDTH, draw_prompt_noise
from graphicl.papers.manifold_steering.learners.concept_codes import (
    CODE_BUILDERS,
    ConceptCode,
    compute_kernel,
    draw_random_code,
)
from graphicl.papers.manifold_steering.tasks import (
    INCREMENTS_PER_GROUP,
    LETTERS,
    NUMBER_WORDS,
    SEPARATOR,
    ConceptSpace,
    Question,
    build_tasks,
)
from graphicl.papers.nouns import SPARE_NOUNS

# The vocabulary that a scripted model needs for the built-in tasks.
WORDS = [
    SEPARATOR,
    *LETTERS,
    *NUMBER_WORDS,
    *"123456789",
    *SPARE_NOUNS,
    *(word for task in build_tasks().values() for word in task.concepts),
]
_INCREMENT_GROUP_DIMENSION = WIDTH - 1  # The state dimension that encodes a prompt's increment group.


@dataclass(frozen=True)
class Geometer:
    """A learner that outputs the concepts whose codes are nearest to its state, or on a graph their neighbours.

    With the defaults, the second paper's account is true of it. Each field can falsify one part of that account.

    Attributes:
        ids: The token id of each word.
        code: The geometry of the states: a key of `CODE_BUILDERS`, or "random".
        seed: The seed of the "random" code.
        sharpness: The inverse temperature of the softmax over negative squared distances to the codes.
        answers: The concept that the state encodes: the correct one ("right"), its successor ("wrong"), or a random
            one for each prompt ("guessed").
        output_source: The possibly edited "state", the "prompt" regardless of edits, or the bigram
            "counts" of the walk.
        disrupted_by: The condition that moves probability from the concepts to other tokens: negative activations
            ("negatives"), or the removal of the prompt-specific part of the state ("erasure").
        uniform_share: The fraction of the output that is uniform over the concepts.
        uniform_share_step: The increase in that fraction per increment group.
        mirrored: The fraction of the output that goes to the node reflected in a surface's diagonal.
        uneven: The variation in similarity between the outputs of adjacent concepts. If negative, it is anticorrelated
            with the gaps between their codes.
        confused_share: The fraction of concepts that give most of their probability to the next concept.
        state_noise: The standard deviation of each prompt's state in each dimension.
        prompt_bias: The standard deviation of the logit that each prompt adds to each concept.
    """

    ids: dict[str, int]
    code: str = "bump"
    seed: int = 0
    sharpness: float = 4
    answers: Literal["right", "wrong", "guessed"] = "right"
    output_source: Literal["state", "prompt", "counts"] = "state"
    disrupted_by: Literal["nothing", "negatives", "erasure"] = "nothing"
    uniform_share: float = 0
    uniform_share_step: float = 0
    mirrored: float = 0
    uneven: float = 0
    confused_share: float = 0
    state_noise: float = 0.003
    prompt_bias: float = 0

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, WIDTH] states: the code of the encoded concept plus prompt-specific noise."""
        representation = draw_prompt_noise(prompt, self.state_noise, (len(positions), WIDTH))
        if self.code == "faint":
            representation[:, 0] = 0  # The noise would be far larger than the code in this dimension.
        question = prompt.metadata
        if isinstance(question, Question):
            representation += self._get_code(question.space).states[self._select_concepts(prompt, question, positions)]
            representation[:, _INCREMENT_GROUP_DIMENSION] += 0.1 * self._find_increment_group(prompt)
        return representation

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return an empty [position, 0] array, since this learner has no state other than its representation."""
        return np.zeros((len(positions), 0))

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return the [row, vocabulary] logits for `representation`, or for the unedited states if it is None."""
        logits = np.zeros((len(decision), len(self.ids) + 1))
        question = prompt.metadata
        if isinstance(question, Question):
            states = self.compute_representation(prompt, positions) if representation is None else representation
            outputs = self._compute_outputs(prompt, question, positions, states)
            concept_tokens = [self.ids[name] for name in question.concept_names]
            logits[:, concept_tokens] = 8 - self._compute_logit_penalty(states) + np.log(len(self.ids) * outputs + 1e-9)
        return logits

    def backpropagate(self, prompt: Prompt, positions: Ints, representation: Floats, logit_gradient: Floats) -> Floats:
        """Return the [row, WIDTH] gradient with respect to `representation`, from the [row, vocabulary] logit gradient.

        The gradient flows through the beliefs only. It treats `disrupted_by` and the uniform share as constants.
        """
        question = prompt.metadata
        if not isinstance(question, Question) or self.output_source != "state":
            return np.zeros(representation.shape)
        code, readout = self._get_code_and_readout(question.space)
        outputs = self._compute_outputs(prompt, question, positions, representation)
        concept_tokens = [self.ids[name] for name in question.concept_names]
        output_gradient = logit_gradient[:, concept_tokens] / (outputs + 1e-9 / len(self.ids))
        belief_gradient = (1 - self._compute_uniform_fraction(representation)) * output_gradient @ readout.T
        beliefs = self._compute_beliefs(prompt, question.space, representation)
        score_gradient = beliefs * (belief_gradient - (beliefs * belief_gradient).sum(axis=1, keepdims=True))
        gradient: Floats = 2 * self.sharpness * score_gradient @ code.causal_states
        return gradient

    def _compute_outputs(self, prompt: Prompt, question: Question, positions: Ints, states: Floats) -> Floats:
        """Return the [row, concept] output distributions for `states`, [row, WIDTH]."""
        concept_count = len(question.space.coordinates)
        # Adding zeros broadcasts a result for each position to the rows of `states`.
        if self.output_source == "counts":
            frequencies = _compute_bigram_frequencies(question.concept_indices, positions, concept_count)
            return frequencies + np.zeros((len(states), 1))
        if self.output_source != "state":
            states = self.compute_representation(prompt, positions) + 0 * states
        uniform_fraction = self._compute_uniform_fraction(states)
        beliefs = self._compute_beliefs(prompt, question.space, states)
        _, readout = self._get_code_and_readout(question.space)
        outputs: Floats = (1 - uniform_fraction) * beliefs @ readout + uniform_fraction / concept_count
        return outputs

    def _compute_beliefs(self, prompt: Prompt, space: ConceptSpace, states: Floats) -> Floats:
        """Return the [row, concept] softmax of the negative squared distances from `states` to the concepts' codes."""
        codes = self._get_code(space).causal_states
        scores = self.sharpness * (2 * states @ codes.T - (codes**2).sum(axis=1))
        bias = draw_prompt_noise(prompt, self.prompt_bias, (1, 1, len(codes)))[0]
        beliefs: Floats = softmax(scores + bias, axis=-1)
        return beliefs

    def _compute_uniform_fraction(self, states: Floats) -> Floats:
        """Return the [row, 1] fraction of the output that is uniform over the concepts."""
        fraction: Floats = np.clip(
            self.uniform_share + self.uniform_share_step * 10 * states[:, [_INCREMENT_GROUP_DIMENSION]], 0, 1
        )
        return fraction

    def _build_readout(self, space: ConceptSpace) -> Floats:
        """Return the [concept, answer] output distribution for a belief of 1 in each concept."""
        mixing: Floats = np.eye(len(space.coordinates))
        if self.uneven:
            mixing = softmax(3 * np.log(compute_kernel(space, self.uneven) + 1e-300), axis=-1)
        if self.mirrored and space.coordinates.shape[1] == 2:
            reflected_nodes = np.lexsort(space.coordinates.T)
            mixing = (1 - self.mirrored) * mixing + self.mirrored * mixing[:, reflected_nodes]
        readout: Floats = mixing @ (space.valid_answers / space.valid_answers.sum(axis=1, keepdims=True))
        confused_concepts = np.arange(round(self.confused_share * len(readout)))
        next_concepts = (confused_concepts + 1) % len(readout)
        readout[confused_concepts] = 0.4 * readout[confused_concepts] + 0.6 * readout[next_concepts]
        return readout

    def _compute_logit_penalty(self, states: Floats) -> Floats:
        """Return the [row, 1] amount that `disrupted_by` subtracts from every concept's logit."""
        if self.disrupted_by == "negatives":
            penalty: Floats = 300 * np.maximum(-states.min(axis=1, keepdims=True) - 5 * self.state_noise, 0)
            return penalty
        if self.disrupted_by == "erasure":
            is_noise_erased = states[:, 1:].std(axis=1, keepdims=True) < 0.5 * self.state_noise
            return np.where(is_noise_erased, 8.0, 0)
        return np.zeros((len(states), 1))

    def _select_concepts(self, prompt: Prompt, question: Question, positions: Ints) -> Ints:
        """Return the [position] index of the concept that the state encodes, according to `answers`."""
        concept_count = len(question.space.coordinates)
        if self.answers == "guessed":
            return np.full(len(positions), draw_prompt_noise(prompt, 1, (concept_count,)).argmax())
        offset = 1 if self.answers == "wrong" else 0
        return (question.concept_indices[positions] + offset) % concept_count

    def _find_increment_group(self, prompt: Prompt) -> int:
        """Return the group index of the smallest number word in `prompt`. It is 0 if `uniform_share_step` is 0."""
        if not self.uniform_share_step:
            return 0
        number_indices = np.flatnonzero(np.isin([self.ids[word] for word in NUMBER_WORDS], prompt.ids))
        return int(number_indices[0]) // INCREMENTS_PER_GROUP if len(number_indices) else 0

    def _get_code(self, space: ConceptSpace) -> ConceptCode:
        """Return the cached code of the concepts in `space`."""
        return self._get_code_and_readout(space)[0]

    def _get_code_and_readout(self, space: ConceptSpace) -> tuple[ConceptCode, Floats]:
        """Return the code and the readout for `space`. They are cached, as the pullback needs them for every step."""
        key = (space.coordinates.shape, space.periods)
        if key not in self._code_and_readout_cache:
            code = draw_random_code(space, self.seed) if self.code == "random" else CODE_BUILDERS[self.code](space)
            self._code_and_readout_cache[key] = code, self._build_readout(space)
        return self._code_and_readout_cache[key]

    @cached_property
    def _code_and_readout_cache(self) -> dict[object, tuple[ConceptCode, Floats]]:
        """The cache of `_get_code_and_readout`, which is empty at first."""
        return {}


def _compute_bigram_frequencies(concept_indices: Ints, positions: Ints, node_count: int) -> Floats:
    """Return the [position, node] smoothed frequencies of the current node's earlier successors in a walk.

    Each of `positions` must be that of a separator.
    """
    walk = concept_indices[1::2]
    frequencies = np.full((len(positions), node_count), 0.01)
    for row, step in zip(frequencies, positions // 2, strict=True):
        successors = walk[1 : step + 1][walk[:step] == walk[step]]
        row += np.bincount(successors, minlength=node_count)
    frequencies /= frequencies.sum(axis=1, keepdims=True)
    return frequencies
