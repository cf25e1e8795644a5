"""An engine that gives a scripted learner a residual stream that can be read, patched and steered.

A state is the learner's representation of the word, concatenated with its decision. Each block adds a fraction of the
decision, and the logits are computed from the sum. The growth of a patch's effect with depth is therefore set here by
the schedule, and is not a finding.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
from scipy.special import log_softmax

from graphicl.common.arrays import HOST_TRANSFER, Floats, Ints
from graphicl.common.batch_executor import time_model_execution
from graphicl.errors import NotApplicable
from graphicl.models.protocol import Prompt, PromptCache, Reading, ReadSpec, SiteInfo, UsageCounters, get_lengths
from graphicl.models.variants import HookPoint, Variants, group_indices

BLOCKS = 32
WIDTH = 128  # The width of a representation.
# Maps a block to the fraction of the decision that is in its output. Other blocks are interpolated, and the last has 1.
Schedule = Mapping[int, float]
DEFAULT_SCHEDULE: Schedule = {0: 0, 10: 0.05, 16: 0.6, 26: 0.86, 30: 0.987}  # Based on the paper's Table 1.
# A state holds the decision divided by this. As in a real model, it is then too small to affect the geometry.
GAIN = 100
_LAST_POINT = HookPoint(BLOCKS - 1)


class Learner(Protocol):
    """A scripted mechanism, which defines the state at each position and the prediction from that state."""

    def compute_representation(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, WIDTH] representation of the word at each of `positions`."""

    def compute_decision(self, prompt: Prompt, positions: Ints) -> Floats:
        """Return the [position, decision_width] part of the state that the blocks accumulate. It may have any width."""

    def compute_logits(
        self, prompt: Prompt, positions: Ints, representation: Floats | None, decision: Floats
    ) -> Floats:
        """Return the [row, vocabulary] logits for the given states.

        Args:
            prompt: The prompt.
            positions: [row] Each row's position, or a single position for all rows.
            representation: [row, WIDTH] The representation if it may have been edited, and otherwise None.
            decision: [row, decision_width] The complete decision, after any edit.
        """


class DifferentiableLearner(Learner, Protocol):
    """A learner whose logits depend only on its representation, and through which a path can be optimised."""

    def backpropagate(self, prompt: Prompt, positions: Ints, representation: Floats, logit_gradient: Floats) -> Floats:
        """Return the [row, WIDTH] gradient with respect to `representation`, given the [row, vocabulary] logits'."""


def build_embeddings(token_count: int) -> Floats:
    """Return fixed Gaussian [token, WIDTH] embeddings, whose norms are about 1."""
    return np.random.default_rng(0).normal(0, WIDTH**-0.5, (token_count, WIDTH))


def draw_prompt_noise(prompt: Prompt, scale: float, shape: tuple[int, ...]) -> Floats:
    """Return Gaussian noise of standard deviation `scale`, seeded by the prompt's ids and the length of `shape`."""
    rng = np.random.default_rng([zlib.crc32(prompt.ids.tobytes()), len(shape)])
    return rng.normal(0, scale, shape)


class ScriptedEngine:
    """The `Engine` for a `Learner`.

    Attributes:
        learner: The scripted mechanism.
        decision_fractions: [block] The fraction of the decision that is in each block's output.
    """

    name = "reference"
    fallback: str | None = None
    transfer = HOST_TRANSFER
    can_truncate = True

    def __init__(self, learner: Learner, schedule: Schedule) -> None:
        self.learner = learner
        self.usage = UsageCounters()
        self.notes: list[str] = []
        fractions = np.interp(np.arange(BLOCKS), [*schedule, BLOCKS - 1], [*schedule.values(), 1])
        self.decision_fractions = fractions.astype(np.float32)

    def get_batch_token_limit(self) -> int:
        """Return the maximum number of prompt tokens to send in one call."""
        return 16_384

    def describe_sites(self) -> SiteInfo:
        """Return no sites, as a learner has only a residual stream."""
        return SiteInfo()

    def read_patterns(self, prompts: Sequence[Prompt], blocks: Sequence[int], positions: Ints) -> Floats:
        """Raise NotApplicable, as a learner has no attention."""
        raise NotApplicable("a scripted learner has no attention patterns")

    @time_model_execution()
    def read(self, prompts: Sequence[Prompt], spec: ReadSpec) -> Reading:
        """Return the learner's log-probabilities and states that `spec` requests.

        Raises:
            NotApplicable: If `spec` has an edit before a position that it reads, or has both edits and states.
        """
        if spec.operations:
            return self._read_edited(prompts, spec)
        self.usage.add_prompts(prompts)
        log_probabilities = np.zeros((*spec.output_positions.shape, len(spec.tokens)), dtype=np.float32)
        if spec.output_positions.size:
            for index, (prompt, positions) in enumerate(zip(prompts, spec.output_positions, strict=True)):
                decision = self.learner.compute_decision(prompt, positions)
                logits = self.learner.compute_logits(prompt, positions, None, decision)
                log_probabilities[index] = log_softmax(logits, axis=-1)[:, spec.tokens]
        if not spec.points:
            return Reading(log_probabilities, np.zeros((len(prompts), 0, 0, 0)))
        return Reading(log_probabilities, self._compute_states(prompts, spec.state_positions, spec.points))

    @time_model_execution()
    def cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> "_ScriptedCache":
        """Return a cache for edits at `points`, at the [prompt, position] `positions`."""
        self.usage.add_prompts(prompts)
        return _ScriptedCache(self, prompts, positions, self._compute_states(prompts, positions, [_LAST_POINT])[:, 0])

    def read_and_cache(self, prompts: Sequence[Prompt], spec: ReadSpec) -> tuple[Reading, PromptCache]:
        """Return the results of `read` and of `cache` at each prompt's last position, counted as one pass."""
        positions = get_lengths(prompts)[:, None] - 1
        # A learner's noise depends on all the positions that are requested together.
        has_last_position = (spec.state_positions[:, -1:] == positions).all()
        final_states = self._compute_states(
            prompts, spec.state_positions if has_last_position else positions, [_LAST_POINT]
        )
        return self.read(prompts, spec), _ScriptedCache(self, prompts, positions, final_states[:, 0, -1:])

    def concatenate_caches(self, caches: Sequence[PromptCache]) -> PromptCache:
        """Return one cache for the single-prompt `caches`."""
        scripted_caches = cast(Sequence[_ScriptedCache], caches)
        prompts = [cache.prompts[0] for cache in scripted_caches]
        positions = np.concatenate([cache.positions for cache in scripted_caches])
        return _ScriptedCache(self, prompts, positions, np.concatenate([c.final_states for c in scripted_caches]))

    def _read_edited(self, prompts: Sequence[Prompt], spec: ReadSpec) -> Reading:
        """Return the log-probabilities that `spec` requests under its edits."""
        if spec.points:
            raise NotApplicable("a scripted learner's states cannot be read under edits")
        variants = Variants(np.arange(len(prompts)), spec.output_positions, spec.operations)
        outputs = self.cache(prompts, [], spec.output_positions).compute_outputs(variants, spec.tokens, normalize=True)
        return Reading(outputs.astype(np.float32), np.zeros((len(prompts), 0, 0, 0)))

    def _compute_states(self, prompts: Sequence[Prompt], positions: Ints, points: Sequence[HookPoint]) -> Floats:
        """Return the [prompt, block, position, WIDTH + decision_width] states at the [prompt, position] `positions`."""
        states = []
        for prompt, prompt_positions in zip(prompts, positions, strict=True):
            representation = self.learner.compute_representation(prompt, prompt_positions)
            decision = self.learner.compute_decision(prompt, prompt_positions) / GAIN
            fractions = self.decision_fractions[[point.block for point in points]]
            states.append([np.hstack([representation, fraction * decision]) for fraction in fractions])
        return np.array(states, dtype=np.float32)


@dataclass(frozen=True)
class _ScriptedCache:
    """The `PromptCache` of a `ScriptedEngine`.

    Attributes:
        engine: The engine that created it.
        prompts: The prompts.
        positions: [prompt, position] The cached positions.
        final_states: [prompt, position, width] The last block's unedited output, which holds the complete decision.
    """

    engine: ScriptedEngine
    prompts: Sequence[Prompt]
    positions: Ints
    final_states: Floats

    def select_prompts(self, indices: Sequence[int]) -> PromptCache:
        """Return a cache of the prompts at `indices`."""
        prompts = [self.prompts[index] for index in indices]
        return _ScriptedCache(self.engine, prompts, self.positions[list(indices)], self.final_states[list(indices)])

    def get_activations(self, point: HookPoint) -> Floats:
        """Return the unedited [prompt, position, width] output of the block of `point`."""
        states = self.final_states.copy()
        states[..., WIDTH:] *= self.engine.decision_fractions[point.block]
        return states

    def compute_outputs(self, variants: Variants, tokens: Ints, normalize: bool) -> Floats:
        """Return the [variant, output, token] logits, or if `normalize` the log-probabilities."""
        logits = self._compute_logits(variants, self._compute_final_states(variants))
        outputs: Floats = log_softmax(logits, axis=-1)[..., tokens] if normalize else logits[..., tokens].astype("f")
        return outputs

    def compute_with_gradient(self, variants: Variants, tokens: Ints) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Differentiate with respect to the representation only, as a `DifferentiableLearner` has no decision."""
        learner = cast(DifferentiableLearner, self.engine.learner)
        (operation,) = variants.operations
        if not hasattr(learner, "backpropagate") or variants.output_positions.shape[1] > 1:
            raise NotApplicable("it needs gradients, which this scripted learner does not have")
        states = self._compute_final_states(variants)
        log_probabilities = log_softmax(self._compute_logits(variants, states), axis=-1)

        def backpropagate(gradient: Floats) -> Floats:
            """Return the gradient with respect to the operation's vectors, given that of the log-probabilities."""
            logit_gradient = -np.exp(log_probabilities) * gradient.sum(axis=-1, keepdims=True)
            logit_gradient[..., tokens] += gradient
            state_gradient = np.zeros(states.shape)
            for prompt, position, indices in self._iterate_outputs(variants):
                state_gradient[indices] = learner.backpropagate(
                    prompt, position, states[indices], logit_gradient[indices]
                )
            entry_gradient = state_gradient[operation.variants, 0] * operation.strengths[:, None]
            vector_gradient = np.zeros(operation.vectors.shape)
            is_read = operation.positions == variants.output_positions[operation.variants, 0]
            np.add.at(vector_gradient, operation.vector_indices[is_read], entry_gradient[is_read])
            return vector_gradient

        return log_probabilities[..., tokens], backpropagate

    def _compute_final_states(self, variants: Variants) -> Floats:
        """Return the last block's [variant, output, width] states. Each block adds its part of the unedited decision.

        Raises:
            NotApplicable: If a variant is read after a position that it edits.
        """
        prompts = variants.prompts[:, None]
        slots = (self.positions[prompts] == variants.output_positions[..., None]).argmax(axis=-1)
        unedited_states = self.final_states[prompts, slots].reshape(slots.size, -1)
        states = unedited_states.astype(float)
        for operation in sorted(variants.operations, key=lambda operation: operation.point.block):
            output_positions = variants.output_positions[operation.variants]
            if (operation.positions[:, None] < output_positions).any():
                raise NotApplicable("a scripted learner has no attention to carry an edit to a later position")
            entries, outputs = np.nonzero(operation.positions[:, None] == output_positions)
            rows = operation.variants[entries] * slots.shape[1] + outputs
            remaining_fraction = 1 - self.engine.decision_fractions[operation.point.block]
            remaining_decisions = remaining_fraction * unedited_states[rows, WIDTH:]
            states[rows, WIDTH:] -= remaining_decisions
            operation.select_entries(entries).apply_in_place(states, rows, np.asarray)
            states[rows, WIDTH:] += remaining_decisions
        final_states: Floats = states.reshape(*slots.shape, -1)
        return final_states

    @time_model_execution()
    def _compute_logits(self, variants: Variants, states: Floats) -> Floats:
        """Return the [variant, output, vocabulary] logits of the final `states`."""
        logits = None
        for prompt, position, indices in self._iterate_outputs(variants):
            representation, decision = np.hsplit(states[indices], [WIDTH])
            values = self.engine.learner.compute_logits(prompt, position, representation, GAIN * decision)
            if logits is None:
                logits = np.empty((*states.shape[:2], values.shape[-1]))
            logits[indices] = values
        assert logits is not None
        return logits

    def _iterate_outputs(self, variants: Variants) -> Iterator[tuple[Prompt, Ints, tuple[Ints, ...]]]:
        """Yield each prompt and [1] position that is read, with the (variant, output) indices that read it."""
        stride = self.positions.max() + 1
        keys = variants.prompts[:, None] * stride + variants.output_positions
        for flat_indices in group_indices(keys.ravel()):
            prompt_index, position = divmod(keys.flat[flat_indices[0]], stride)
            yield self.prompts[prompt_index], np.array([position]), np.unravel_index(flat_indices, keys.shape)
