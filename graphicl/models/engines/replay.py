"""The replay engine: runs a prompt once, then runs each edit through only the blocks and positions that it reaches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from graphicl.common.arrays import Ints
from graphicl.models.engines.full_passes import FullPassEngine, pad_ids
from graphicl.models.engines.hooks import create_recording_hooks
from graphicl.models.engines.prompt_cache import LogitBatches, TorchPromptCache, list_window_positions
from graphicl.models.engines.replay_pass import ReplayPass
from graphicl.models.protocol import Prompt, get_lengths
from graphicl.models.runtime.attention import AttentionInputs, compute_causal_attention, override_attention
from graphicl.models.runtime.devices import to_numpy
from graphicl.models.runtime.hooked_model import HookedModel, StopForward
from graphicl.models.runtime.span_attention import PrefixCache
from graphicl.models.variants import HookPoint, Variants, group_indices

Prefixes = Mapping[int, PrefixCache]  # By block. This is the `context` of the engine's caches.


class ReplayEngine(FullPassEngine):
    """An `Engine` that runs edits against recorded keys and values.

    Attributes:
        network: The model, whose `attention` must be `attention.IMPLEMENTATION_NAME`.
        can_skip_blocks: Whether a variant skips the blocks up to its first edit. It must be False if later blocks read
            more from earlier ones than the residual stream, such as their keys and values.
    """

    def __init__(self, network: HookedModel, can_skip_blocks: bool) -> None:
        super().__init__(network, "replay")
        self.network = network
        self.can_skip_blocks = can_skip_blocks

    def record_cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> TorchPromptCache:
        """Run `prompts` as far as edits at `points` need, and return their cache."""
        if self.can_skip_blocks:  # An edit inside a block starts from that block's input.
            block_inputs = [HookPoint(point.block - 1) for point in points if point.site != "residual"]
            points = list(dict.fromkeys([*points, *block_inputs]))
        ids = self.upload_ids(prompts)
        hooks, activations = create_recording_hooks(points, self._upload_rows(ids, list_window_positions(positions)))
        # Unless the last block is edited, the variants need only its keys and values.
        can_stop_early = max(point.block for point in points) < len(self.network.blocks) - 1
        with self._record_prefixes(points, can_stop_early) as prefixes:
            self.network.run_hooks(ids, {HookPoint(len(self.network.blocks) - 1): lambda hidden: hidden, **hooks})
        return TorchPromptCache(self, prompts, positions, activations, prefixes or None)

    def record_context(
        self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints
    ) -> AbstractContextManager[Prefixes]:
        """Return a context manager that records the keys and values of a pass over `prompts`."""
        return self._record_prefixes(points, can_stop_early=False)

    def select_context(self, context: Prefixes, indices: Ints) -> Prefixes:
        """Return the keys and values of the prompts at `indices`."""
        return {block: prefix.select_prompts(indices) for block, prefix in context.items()}

    def concatenate_contexts(self, contexts: Sequence[Prefixes]) -> Prefixes:
        """Return the keys and values of several prompts, from those of each."""
        return {block: PrefixCache.from_prefixes([context[block] for context in contexts]) for block in contexts[0]}

    def run_from_context(self, cache: TorchPromptCache, variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the logits of `variants`, from passes that each hold many variants with similar first blocks."""
        first_blocks = np.zeros(len(variants), dtype=int)
        if self.can_skip_blocks:
            variants = self._drop_unread_entries(variants)
            deepest_block = max(point.block for point in cache.activations if point.site == "residual")
            first_blocks = variants.find_first_blocks(default=deepest_block + 1)
        span_lengths = variants.find_spans()[1]
        ids = pad_ids(cache.prompts)
        prompt_lengths = get_lengths(cache.prompts)[variants.prompts]
        token_limit = self.get_batch_token_limit()
        variant_limit = self.count_variants_per_pass(variants, tokens)
        # Where a prompt's length affects its outputs, as with LongRoPE, a pass holds prompts of one length.
        for group in group_indices(prompt_lengths * (not self.can_truncate)):
            order = group[np.lexsort((variants.prompts[group], span_lengths[group], first_blocks[group]))]
            sizes = np.maximum(span_lengths[order] / token_limit, 1 / variant_limit)  # As fractions of a pass.
            for indices in _split_evenly(order, sizes):
                replay_pass = ReplayPass(self.network, cache, variants.select(indices), first_blocks[indices])
                yield indices, replay_pass.compute_logits(ids, tokens, self.can_skip_blocks)

    def _drop_unread_entries(self, variants: Variants) -> Variants:
        """Return `variants` without the edits of the last block at positions that are not read, which reach nothing."""
        last_block = len(self.network.blocks) - 1
        stride = variants.output_positions.max() + 1
        output_keys = np.arange(len(variants))[:, None] * stride + variants.output_positions
        return variants.filter_entries(
            lambda operation: (
                np.isin(operation.variants * stride + operation.positions, output_keys)
                if operation.point.block == last_block
                else np.ones(len(operation.variants), dtype=bool)
            )
        )

    @contextmanager
    def _record_prefixes(self, points: Sequence[HookPoint], can_stop_early: bool) -> Iterator[Prefixes]:
        """Yield a dict that a forward pass fills with the keys and values that edits at `points` need.

        If `can_stop_early`, the pass ends at the last block's attention. The dict is emptied again if a mask
        depends on the activations, or hides keys between a query and its first visible key.
        """
        prefixes: dict[int, PrefixCache] = {}
        last_block = len(self.network.blocks) - 1
        last_skipped_block = min(last_block - 1, *(point.block for point in points)) if self.can_skip_blocks else -1
        # By the id of a mask, which most blocks share: its window starts, whether they describe it, and the mask.
        windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

        def record_prefix(block: int, inputs: AttentionInputs) -> Tensor:
            """Record the keys, values and window of `block` if an edit can reach it, and return its usual output."""
            if block > last_skipped_block:
                window_starts = None
                if inputs.mask is not None:
                    if inputs.mask.is_floating_point():
                        raise NotImplementedError("its attention takes a float bias instead of a boolean mask")
                    if id(inputs.mask) not in windows:
                        window_starts, is_contiguous = _find_window_starts(inputs.mask)
                        windows[id(inputs.mask)] = window_starts, is_contiguous & (not inputs.is_sparse), inputs.mask
                    window_starts = windows[id(inputs.mask)][0].expand(len(inputs.key), -1)
                prefixes[block] = PrefixCache(inputs.key.contiguous(), inputs.value.contiguous(), window_starts)
            if block == last_block and can_stop_early:
                raise StopForward
            return compute_causal_attention(inputs)

        with override_attention(record_prefix), suppress(StopForward):
            yield prefixes
        if not all(to_numpy(is_contiguous) for _, is_contiguous, _ in windows.values()):
            prefixes.clear()


def _find_window_starts(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query's first visible key, [prompt, query], and whether all keys from there on are visible."""
    is_visible = mask[:, 0]
    window_starts = is_visible.byte().argmax(dim=-1)
    window_lengths = torch.arange(1, mask.shape[2] + 1, device=mask.device) - window_starts
    return window_starts, (is_visible.sum(dim=-1) == window_lengths).all()


def _split_evenly(indices: Ints, sizes: np.ndarray) -> list[Ints]:
    """Split `indices` into the fewest consecutive parts of nearly equal total size, where each is about 1 or less."""
    starts = np.cumsum(sizes) - sizes
    part_size = sizes.sum() / np.ceil(sizes.sum())
    return np.split(indices, np.flatnonzero(np.diff((starts + 1e-9) // part_size)) + 1)
