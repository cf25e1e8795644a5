"""The full-passes engine: one whole forward pass for each edit, as in the papers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from graphicl.common.arrays import ArrayTransfer, Floats, Ints
from graphicl.errors import NotApplicable, SetupError
from graphicl.models.engines.hooks import chain_hooks, create_editing_hooks, create_recording_hooks
from graphicl.models.engines.patterns import record_patterns
from graphicl.models.engines.prompt_cache import (
    LogitBatches,
    TorchPromptCache,
    compute_log_probabilities,
    list_window_positions,
)
from graphicl.models.protocol import Prompt, PromptCache, Reading, ReadSpec, SiteInfo, UsageCounters, get_lengths
from graphicl.models.runtime.devices import prepare_forward_pass, to_device, to_numpy
from graphicl.models.runtime.hooked_model import Backend, HookedModel, Hooks
from graphicl.models.variants import HookPoint, Operation, Variants, group_indices

# What a faster engine can leave to full passes, besides a site's edits. Each value completes a note in the report.
GRADIENTS = "gradients"
SUFFIX_EDITS = "edits that are read at a later position"
_MAX_OUTPUT_COUNTS = {"cuda": 4096}  # The logits over the whole vocabulary in one pass, by device type.
_DEFAULT_MAX_OUTPUT_COUNT = 384


class FullPassEngine:
    """An `Engine` that reads activations with forward hooks, and reruns the whole prompt for each edit.

    The faster engines subclass it. `Engine` describes the attributes that are not listed here.

    Attributes:
        backend: Runs the model's forward passes.
        device: The device of the model's input.
        full_pass_operations: GRADIENTS, SUFFIX_EDITS and the sites for which a faster engine uses full passes.
        no_gradients_reason: Why the model's gradients cannot be used, or None if they can.
        validate_sites: Finds and validates the sites inside the blocks, given this engine.
    """

    def __init__(self, backend: Backend, name: str = "full-passes", fallback: str | None = None) -> None:
        self.backend = backend
        self.device = backend.device
        self.name = name
        self.fallback = fallback
        self.usage = UsageCounters()
        self.notes: list[str] = []
        self.can_truncate = False
        self.transfer = ArrayTransfer(partial(to_device, device=self.device), to_numpy)
        self.full_pass_operations: set[str] = set()
        self.no_gradients_reason: str | None = None
        self.validate_sites: Callable[[FullPassEngine], SiteInfo] = lambda _: SiteInfo()
        self._site_info: SiteInfo | None = None

    def describe_sites(self) -> SiteInfo:
        """Return the sites besides the residual stream, which the first call validates."""
        # cached_property would hold a lock while the validation yields to another batch's thread.
        if self._site_info is None:
            self._site_info = self.validate_sites(self)
        return self._site_info

    def get_batch_token_limit(self) -> int:
        """Return the maximum number of prompt tokens for one call."""
        return self.backend.get_batch_token_limit()

    def upload_ids(self, prompts: Sequence[Prompt], length: int | None = None) -> Tensor:
        """Return the [prompt, position] ids on the device, cut or padded to `length`, by default the longest's."""
        ids = pad_ids(prompts)
        return cast(Tensor, self.transfer.to_device(ids[:, :length]))

    @prepare_forward_pass()
    def read(self, prompts: Sequence[Prompt], spec: ReadSpec, extra_hooks: Hooks | None = None) -> Reading:
        """Return the log-probabilities and states that `spec` requests, from one forward pass with `extra_hooks`.

        Raises:
            SetupError: If the activations at `spec.points` differ in width.
        """
        if not self._can_batch(prompts):
            readings = [self.read([prompt], _select_prompt(spec, index)) for index, prompt in enumerate(prompts)]
            return _concatenate_readings(readings)
        self.usage.add_prompts(prompts)
        ids = self.upload_ids(prompts)
        hooks, states = create_recording_hooks(spec.points, self._upload_rows(ids, spec.state_positions))
        editing_hooks = create_editing_hooks(spec.operations, partial(find_batch_rows, ids.shape[1], 0))
        hooks = chain_hooks(chain_hooks(editing_hooks, hooks), extra_hooks or {})
        log_probabilities: Floats = np.zeros((len(ids), 0, len(spec.tokens)), dtype=np.float32)
        if spec.output_positions.size:
            logits = self.backend.compute_logits(ids, hooks, self._upload_rows(ids, spec.output_positions), None)
            log_probabilities = to_numpy(compute_log_probabilities(logits, self.transfer.to_device(spec.tokens)))
            del logits  # They span the whole vocabulary, so release them before the states are stacked.
        else:
            last_block = max(point.block for point in spec.points)
            self.backend.run_hooks(ids, {point: hook for point, hook in hooks.items() if point.block <= last_block})
        if not spec.points:
            return Reading(log_probabilities, np.zeros((len(ids), 0, 0, 0)))
        if len(widths := sorted({values.shape[-1] for values in states.values()})) > 1:
            raise SetupError(f"The activations of these `blocks` have the widths {widths}. Read each width separately.")
        # One copy fetches all states, even if the blocks span several devices.
        stacked_states = torch.stack([states[point].to(self.device) for point in spec.points])
        return Reading(log_probabilities, to_numpy(stacked_states).swapaxes(0, 1))

    @prepare_forward_pass()
    def read_patterns(self, prompts: Sequence[Prompt], blocks: Sequence[int], positions: Ints) -> Floats:
        """Return the [prompt, block, head, position, key] attention weights at the [prompt, position] `positions`."""
        self.usage.add_prompts(prompts)
        layer_blocks = self.describe_sites().blocks["pattern"]
        record = partial(record_patterns, cast(HookedModel, self.backend), layer_blocks, blocks)
        if self._can_batch(prompts):
            return to_numpy(record(self.upload_ids(prompts), positions))
        key_count = get_lengths(prompts).max()
        patterns = [
            record(self.upload_ids([prompt]), row[None]) for prompt, row in zip(prompts, positions, strict=True)
        ]
        pad = torch.nn.functional.pad
        return to_numpy(torch.cat([pad(pattern, (0, key_count - pattern.shape[-1])) for pattern in patterns]))

    @prepare_forward_pass()
    def cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> TorchPromptCache:
        """Run `prompts`, and return a cache for edits at `points`, at the [prompt, position] `positions`."""
        if not self._can_batch(prompts):
            caches = [self.cache([prompt], points, row[None]) for prompt, row in zip(prompts, positions, strict=True)]
            return self.concatenate_caches(caches)
        self.usage.add_prompts(prompts)
        return self.record_cache(prompts, points, positions)

    def record_cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> TorchPromptCache:
        """Return the result of `cache`, for prompts that can share a batch."""
        ids = self.upload_ids(prompts)
        hooks, activations = create_recording_hooks(points, self._upload_rows(ids, list_window_positions(positions)))
        self.backend.run_hooks(ids, hooks)
        return TorchPromptCache(self, prompts, positions, activations)

    @prepare_forward_pass()
    def read_and_cache(self, prompts: Sequence[Prompt], spec: ReadSpec) -> tuple[Reading, TorchPromptCache]:
        """Return the result of `read`, and a cache for edits at the last position, from one forward pass."""
        if not self._can_batch(prompts):
            results = [self.read_and_cache([prompt], _select_prompt(spec, i)) for i, prompt in enumerate(prompts)]
            readings, caches = zip(*results, strict=True)
            return _concatenate_readings(readings), self.concatenate_caches(caches)
        lengths = get_lengths(prompts)
        positions = lengths[:, None] - 1
        rows = self.transfer.to_device(np.arange(len(prompts))[:, None] * lengths.max() + positions)
        hooks, activations = create_recording_hooks(spec.points, rows)
        with self.record_context(prompts, spec.points, positions) as context:
            reading = self.read(prompts, spec, hooks)
        return reading, TorchPromptCache(self, prompts, positions, activations, context or None)

    def record_context(
        self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints
    ) -> AbstractContextManager[Any]:
        """Return a context manager around a pass over `prompts`, which yields the `context` of their cache."""
        return nullcontext()

    def select_context(self, context: Any, indices: Ints) -> Any:
        """Return the part of a cache's `context` that belongs to the prompts at `indices`."""
        return [context[index] for index in indices]

    def concatenate_contexts(self, contexts: Sequence[Any]) -> Any:
        """Return the `context` of a cache of several prompts, from the `contexts` of each."""
        return [prompt_context for context in contexts for prompt_context in context]

    def concatenate_caches(self, caches: Sequence[PromptCache]) -> TorchPromptCache:
        """Return one cache for the single-prompt `caches`, of any lengths."""
        torch_caches = cast(Sequence[TorchPromptCache], caches)
        contexts = [cache.context for cache in torch_caches]
        has_contexts = all(context is not None for context in contexts)
        return TorchPromptCache.from_caches(torch_caches, self.concatenate_contexts(contexts) if has_contexts else None)

    def run_variants(self, cache: TorchPromptCache, variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the logits of `variants` for `tokens`, or for the whole vocabulary if that is None.

        Raises:
            NotApplicable: If autograd is enabled, and the model's gradients cannot be used.
        """
        required_operations = {operation.point.site for operation in variants.operations}
        if torch.is_grad_enabled():
            if self.no_gradients_reason:
                raise NotApplicable(f"it needs gradients, and {self.no_gradients_reason}")
            required_operations.add(GRADIENTS)
        if variants.find_spans()[1].max() > 1:
            required_operations.add(SUFFIX_EDITS)
        if cache.context is None or required_operations & self.full_pass_operations:
            return self._run_full_passes(cache, variants, tokens)
        return self.run_from_context(cache, variants, tokens)

    def run_from_context(self, cache: TorchPromptCache, variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the result of `run_variants` without running the earlier tokens again. The faster engines do this."""
        raise NotImplementedError

    def count_variants_per_pass(self, variants: Variants, tokens: Tensor | None) -> int:
        """Return how many of `variants` one pass can hold the logits of."""
        if tokens is not None:
            return len(variants)
        max_output_count = _MAX_OUTPUT_COUNTS.get(self.device.type, _DEFAULT_MAX_OUTPUT_COUNT)
        return max(1, max_output_count // variants.output_positions.shape[1])

    def _run_full_passes(self, cache: TorchPromptCache, variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the logits of `variants`, from passes that each run variants of equal length."""
        if self.can_truncate:
            lengths = variants.output_positions.max(axis=1) + 1
            ranks = np.zeros(len(variants), dtype=int)
        else:  # A hook of the user's may expect whole prompts, and each of them once.
            lengths = get_lengths(cache.prompts)[variants.prompts]
            ranks = pd.Series(variants.prompts).groupby(variants.prompts).cumcount().to_numpy()
        token_limit = self.get_batch_token_limit()
        variant_limit = self.count_variants_per_pass(variants, tokens)
        for group in group_indices(lengths, ranks):
            length = int(lengths[group[0]])
            for indices in split_indices(group, min(variant_limit, token_limit // length)):
                batch = variants.select(indices)
                ids = self.upload_ids([cache.prompts[index] for index in batch.prompts], length)
                hooks = create_editing_hooks(batch.operations, partial(find_batch_rows, length, 0))
                rows = self._upload_rows(ids, batch.output_positions)
                yield indices, self.backend.compute_logits(ids, hooks, rows, tokens)

    def _can_batch(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether `prompts` have equal length, or can be padded to it."""
        return self.can_truncate or len(set(get_lengths(prompts))) == 1

    def _upload_rows(self, ids: Tensor, positions: Ints) -> Tensor:
        """Return the indices of the [prompt, position] `positions` in the flattened `ids`."""
        return cast(Tensor, self.transfer.to_device(np.arange(len(ids))[:, None] * ids.shape[1] + positions))


def pad_ids(prompts: Sequence[Prompt]) -> Ints:
    """Return the [prompt, position] ids of `prompts`. A shorter prompt is padded with its last token."""
    length = get_lengths(prompts).max()
    return np.stack([prompt.ids[np.minimum(np.arange(length), len(prompt.ids) - 1)] for prompt in prompts])


def find_batch_rows(length: int, start: int, operation: Operation) -> Ints:
    """Return the rows of the entries of `operation`, in a batch of `length` positions from `start` on."""
    rows: Ints = operation.variants * length + operation.positions - start
    return rows


def split_indices(indices: Ints, max_size: int) -> Iterator[Ints]:
    """Yield `indices` in the fewest nearly equal parts of at most `max_size`, or of one index."""
    yield from np.array_split(indices, -(-len(indices) // max(1, max_size)))


def _select_prompt(spec: ReadSpec, index: int) -> ReadSpec:
    """Return the part of `spec` that concerns the prompt at `index`."""
    variants = Variants(np.arange(len(spec.output_positions)), spec.output_positions, spec.operations)
    selected = variants.select(np.array([index]))
    return replace(
        spec,
        output_positions=selected.output_positions,
        state_positions=spec.state_positions[[index]],
        operations=selected.operations,
    )


def _concatenate_readings(readings: Sequence[Reading]) -> Reading:
    """Return one reading for the prompts of all `readings`."""
    log_probabilities = np.concatenate([reading.log_probabilities for reading in readings])
    return Reading(log_probabilities, np.concatenate([reading.states for reading in readings]))
