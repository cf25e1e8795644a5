"""The cache engine: runs a prompt into the model's native cache, and copies that for each batch of edited spans.

It requires only that the model can generate, so it supports recurrent blocks and any kind of attention.
"""

import copy
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphicl.common.arrays import Ints
from graphicl.models.engines.full_passes import FullPassEngine, find_batch_rows, split_indices
from graphicl.models.engines.hooks import create_editing_hooks, create_recording_hooks
from graphicl.models.engines.prompt_cache import LogitBatches, TorchPromptCache, list_window_positions
from graphicl.models.protocol import Prompt
from graphicl.models.runtime.hooked_model import HookedModel, Hooks
from graphicl.models.variants import HookPoint, Variants, group_indices

_MIN_BUDGET_BYTES = 2**25  # For the cache copies of one batch.


class KVCacheEngine(FullPassEngine):
    """An `Engine` that runs edits against the model's native (transformers) cache.

    Attributes:
        network: The model.
        can_resume: Whether the model can append several tokens to a non-empty cache. Some recurrent blocks would
            silently reset their state, so for those the prompt is run from its start for each edited position.
    """

    def __init__(self, network: HookedModel, can_resume: bool) -> None:
        super().__init__(network, "cache")
        self.network = network
        self.can_resume = can_resume
        forward_parameters = inspect.signature(network.model.forward).parameters
        self._cache_keyword = "cache_params" if "cache_params" in forward_parameters else "past_key_values"
        self._has_position_ids = "position_ids" in forward_parameters
        self._weight_bytes = sum(weight.nbytes for weight in network.model.parameters())

    def run_with_cache(
        self,
        ids: Tensor,
        cached_length: int,
        native_cache: Any,
        hooks: Hooks,
        rows: Tensor,
        tokens: Tensor | None,
    ) -> tuple[Tensor, Any]:
        """Run the tokens that follow those in `native_cache`.

        Args:
            ids: [batch, position] ids of the new tokens.
            cached_length: The number of tokens in `native_cache`. If it is 0, `native_cache` is ignored.
            native_cache: The model's cache, which may be modified in place.
            hooks: The functions to apply to the activations.
            rows: The indices, in the flattened `ids`, of the tokens whose logits to return.
            tokens: The token ids whose logits to return, or None for the whole vocabulary.

        Returns:
            The [*rows.shape, token] logits, and the cache with the new tokens appended.
        """
        model_inputs = {self._cache_keyword: native_cache} if cached_length else {}
        if self._has_position_ids:
            position_ids = torch.arange(cached_length, cached_length + ids.shape[1], device=ids.device)
            model_inputs["position_ids"] = position_ids.repeat(len(ids), 1)
        logits, output = self.network.run_forward(ids, hooks, rows, tokens, use_cache=True, **model_inputs)
        return logits, getattr(output, self._cache_keyword)

    @torch.no_grad()
    def prefill_cache(self, ids: Tensor, cached_length: int = 0, native_cache: Any = None) -> Any:
        """Return the native cache of [position] `ids`, consuming a `native_cache` of the first `cached_length`."""
        if len(ids) == cached_length:
            return native_cache
        start = cached_length if self.can_resume else 0
        # The logits are discarded, so only one is requested.
        return self.run_with_cache(ids[None, start:], start, native_cache, {}, ids.new_zeros(1), ids[:1])[1]

    def record_context(
        self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints
    ) -> AbstractContextManager[list["_Prefix"]]:
        """Return a context manager that yields each prompt's prefix, which is run when it is first needed."""
        return nullcontext(self._build_prefixes(prompts, positions))

    def record_cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> TorchPromptCache:
        """Return the cache of `prompts`. Each runs as its prefix and then the rest, where the model allows that."""
        prefixes = self._build_prefixes(prompts, positions)
        prompt_activations = []
        for prefix, window in zip(prefixes, list_window_positions(positions), strict=True):
            start = prefix.length if self.can_resume or window[0] == window[-1] else 0
            hooks, activations = create_recording_hooks(points, self.transfer.to_device(window - start))
            native_cache = copy.deepcopy(prefix.native_cache) if start else None
            ids = prefix.ids[None, start : window[-1] + 1]
            self.run_with_cache(ids, start, native_cache, hooks, ids.new_zeros(1), ids[0, :1])
            prompt_activations.append(activations)
        activations = {point: torch.stack([recorded[point] for recorded in prompt_activations]) for point in points}
        return TorchPromptCache(self, prompts, positions, activations, prefixes)

    def run_from_context(self, cache: TorchPromptCache, variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the logits of `variants`, from passes that each run variants with the same span through all blocks."""
        starts, lengths = variants.find_spans()
        groups = group_indices(variants.prompts, starts, lengths)
        for prompt_index, prompt_groups in groupby(groups, lambda group: variants.prompts[group[0]]):
            prefix = cache.context[prompt_index]
            native_cache, cached_length = prefix.native_cache, prefix.length
            for group in prompt_groups:
                start, length = int(starts[group[0]]), int(lengths[group[0]])
                if start > cached_length:
                    if native_cache is prefix.native_cache:  # prefill_cache would modify the stored cache.
                        native_cache = copy.deepcopy(native_cache)
                    native_cache = self.prefill_cache(prefix.ids[:start], cached_length, native_cache)
                    cached_length = start
                batch_size = min(self._count_cache_copies(native_cache), self.get_batch_token_limit() // length)
                for indices in split_indices(group, min(batch_size, self.count_variants_per_pass(variants, tokens))):
                    batch = variants.select(indices)
                    ids = prefix.ids[start : start + length].repeat(len(batch), 1)
                    hooks = create_editing_hooks(batch.operations, partial(find_batch_rows, length, start))
                    rows = self._upload_rows(ids, batch.output_positions - start)
                    batch_cache = self._repeat_cache(native_cache, len(batch))
                    yield indices, self.run_with_cache(ids, start, batch_cache, hooks, rows, tokens)[0]

    def _build_prefixes(self, prompts: Sequence[Prompt], positions: Ints) -> list["_Prefix"]:
        """Return the prefix of each of `prompts` before the first of its `positions`."""
        return [
            _Prefix(self, self.upload_ids([prompt])[0], int(prompt_positions.min()))
            for prompt, prompt_positions in zip(prompts, positions, strict=True)
        ]

    def _count_cache_copies(self, native_cache: Any) -> int:
        """Return how many copies of `native_cache` fit in a quarter of the weights' size or of the free GPU memory."""
        copied_objects: dict[int, Any] = {}
        copy.deepcopy(native_cache, copied_objects)  # The memo lists every tensor, whatever the cache's structure.
        cache_bytes = sum(value.nbytes for value in copied_objects.values() if isinstance(value, Tensor))
        free_bytes = self.network.get_free_bytes() or np.inf
        budget_bytes = max(min(self._weight_bytes, free_bytes) // 4, _MIN_BUDGET_BYTES)
        return int(budget_bytes // max(cache_bytes, 1))

    def _repeat_cache(self, native_cache: Any, count: int) -> Any:
        """Return a copy of `native_cache` that is repeated for a batch of `count` sequences."""
        batch_cache = copy.deepcopy(native_cache)
        if batch_cache is not None:  # Beam search's method, as recurrent layers have no batch_repeat_interleave.
            batch_cache.reorder_cache(torch.zeros(count, dtype=torch.long, device=self.device))
        return batch_cache


@dataclass(eq=False)
class _Prefix:
    """The first `length` of a prompt's `ids`. Only their cache is stored, and later positions extend a copy of it."""

    engine: KVCacheEngine
    ids: Tensor
    length: int

    @cached_property
    def native_cache(self) -> Any:
        """The model's cache of the prefix, or None if it is empty."""
        return self.engine.prefill_cache(self.ids[: self.length])
