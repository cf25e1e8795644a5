"""The interface between experiments and engines.

Arrays are numpy arrays unless they are annotated as `DeviceArray`. Floats have at least single precision.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from graphicl.common.arrays import ArrayTransfer, DeviceArray, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.models.variants import HookPoint, Operation, Variants

# The memory of one edited row, in prompt tokens. A row holds logits, and perhaps gradients, for the whole vocabulary.
TOKENS_PER_ROW = 3


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt.

    Attributes:
        ids: [position] The token ids, including any BOS.
        metadata: What the ids encode, such as a walk. A scripted learner may read it, and a language model never does.
    """

    ids: Ints
    metadata: object = None


@dataclass(frozen=True)
class ReadSpec:
    """The values to read in one forward pass. Positions count from each prompt's start.

    Attributes:
        tokens: [token] The ids whose log-probabilities are read.
        output_positions: [prompt, output_position] The positions at which they are read.
        points: The hook points whose activations are read.
        state_positions: [prompt, state_position] The positions at which those are read.
        operations: Edits to apply in the pass. Their variants are the prompts.
    """

    tokens: Ints
    output_positions: Ints
    points: Sequence[HookPoint]
    state_positions: Ints
    operations: Sequence[Operation] = ()


@dataclass(frozen=True)
class Reading:
    """The values that were read in one forward pass.

    Attributes:
        log_probabilities: [prompt, position, token], normalised over the whole vocabulary.
        states: [prompt, block, position, width]
    """

    log_probabilities: Floats
    states: Floats


@dataclass
class UsageCounters:
    """The work that an engine has done.

    Attributes:
        prompts: The number of prompts run.
        tokens: The number of tokens in those prompts.
        replays: The number of edits run, where one edit at one position counts as one.
        model_seconds: The time spent in the model.
    """

    prompts: int = 0
    tokens: int = 0
    replays: int = 0
    model_seconds: float = 0.0

    def add_prompts(self, prompts: Sequence[Prompt]) -> None:
        """Add `prompts` and their tokens to the counters."""
        self.prompts += len(prompts)
        self.tokens += sum(len(prompt.ids) for prompt in prompts)


@dataclass(frozen=True)
class SiteInfo:
    """Which activations of a model can be read and edited, besides the residual stream.

    Attributes:
        blocks: The blocks that have each site. The key "pattern" stands for attention patterns.
        head_count: The number of attention heads in each block that has the site "head".
        refusals: Why no block has a site, where the reason is known.
        notes: Caveats for the report, such as sites whose edits need full passes.
    """

    blocks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    head_count: int = 0
    refusals: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def require_site(self, site: str, block: int | None = None) -> None:
        """Raise NotApplicable unless `block`, or by default any block, has `site`."""
        name = {"pattern": "attention patterns", "head": "attention heads (the site 'head')"}.get(site)
        name = name or f"the site '{site}'"
        if not self.blocks.get(site):
            raise NotApplicable(f"it needs {name}, and {self.refusals.get(site, 'this subject has none')}")
        if block is not None and block not in self.blocks[site]:
            raise NotApplicable(f"it needs {name} in block {block}, which has none")


class PromptCache(Protocol):
    """Prompts that have been run once, and can now be edited many times at the cached hook points and positions."""

    def get_activations(self, point: HookPoint) -> DeviceArray:
        """Return the unedited [prompt, cached position, width] activations at `point`."""

    def compute_outputs(self, variants: Variants, tokens: Ints, normalize: bool) -> DeviceArray:
        """Return the [variant, output, token] logits, or if `normalize` the log-probabilities."""

    def compute_with_gradient(
        self, variants: Variants, tokens: Ints
    ) -> tuple[DeviceArray, Callable[[DeviceArray], DeviceArray]]:
        """Return the log-probabilities of `variants`, which have one operation, and a function to backpropagate.

        The function maps a gradient with respect to the log-probabilities to the gradient with respect to the
        operation's `vectors`. It may be called only once.
        """

    def select_prompts(self, indices: Sequence[int]) -> "PromptCache":
        """Return a cache of the prompts at `indices`."""


class Engine(Protocol):
    """Runs prompts, which may differ in length, on a loaded model or a scripted learner.

    Attributes:
        name: The engine's name.
        fallback: The reason why it is not the requested engine, or None if it is.
        notes: Other caveats for the reader of its results about how the model is run.
        usage: The work done so far.
        can_truncate: Whether the outputs at a position are unchanged when later tokens are removed or appended.
        transfer: Moves arrays to and from the model's device.
    """

    name: str
    fallback: str | None
    notes: list[str]
    usage: UsageCounters
    can_truncate: bool
    transfer: ArrayTransfer

    def describe_sites(self) -> SiteInfo:
        """Return the sites besides the residual stream. They are validated on the first call, before any is used."""

    def get_batch_token_limit(self) -> int:
        """Return the maximum number of prompt tokens to send in one call."""

    def read(self, prompts: Sequence[Prompt], spec: ReadSpec) -> Reading:
        """Run `prompts`, and return the log-probabilities and states that `spec` requests."""

    def read_patterns(self, prompts: Sequence[Prompt], blocks: Sequence[int], positions: Ints) -> Floats:
        """Return the [prompt, block, head, position, key] attention weights at the [prompt, position] `positions`."""

    def cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> PromptCache:
        """Run `prompts`, and return a cache for edits at `points`, at the [prompt, position] `positions`."""

    def read_and_cache(self, prompts: Sequence[Prompt], spec: ReadSpec) -> tuple[Reading, PromptCache]:
        """Return the results of `read`, and of `cache` at `spec.points` and each prompt's last position, from one pass.

        `spec` must request outputs, and no edits.
        """

    def concatenate_caches(self, caches: Sequence[PromptCache]) -> PromptCache:
        """Return one cache for the single-prompt `caches`, which have the same hook points and number of positions."""


def get_lengths(prompts: Sequence[Prompt]) -> Ints:
    """Return the number of tokens in each of `prompts`."""
    return np.array([len(prompt.ids) for prompt in prompts])
