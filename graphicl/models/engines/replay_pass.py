"""One forward pass of the replay engine, over the spans of many variants.

A variant's span runs from its first edited position to its last output. Each token of each span is one row of the
batch: a sequence of length 1 with its own position id. The model's own forward pass carries the rows, but each block
runs only on those whose variant has reached it.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphicl.common.arrays import Ints
from graphicl.models.engines.hooks import chain_hooks, create_editing_hooks
from graphicl.models.engines.prompt_cache import TorchPromptCache
from graphicl.models.runtime.attention import AttentionInputs, override_attention
from graphicl.models.runtime.devices import to_device
from graphicl.models.runtime.hooked_model import HookedModel, StopForward, map_hidden_state, replace_forward
from graphicl.models.runtime.span_attention import SpanGroup
from graphicl.models.variants import HookPoint, Operation, Variants, group_indices


class ReplayPass:
    """The layout of the rows in one pass, and the hooks and block wrappers that run them."""

    def __init__(self, network: HookedModel, cache: TorchPromptCache, variants: Variants, first_blocks: Ints) -> None:
        """Lay out the spans of `variants`, which are sorted by the `first_blocks` that they run through."""
        self._network = network
        self._cache = cache
        self._variants = variants
        starts, lengths = variants.find_spans()
        first_rows = np.cumsum(lengths) - lengths
        self._row_offsets = first_rows - starts  # Added to a variant's position, this gives its row.
        self._row_prompts = variants.prompts.repeat(lengths)
        self._row_positions = np.arange(lengths.sum()) - self._row_offsets.repeat(lengths)
        self._row_first_blocks = first_blocks.repeat(lengths)
        self._output_rows = self._row_offsets[:, None] + variants.output_positions
        self._span_groups = [
            SpanGroup(variants.prompts[spans], starts[spans], first_rows[spans], int(lengths[spans[0]]))
            for spans in group_indices(lengths)
        ]
        self._block_rows: Ints | None = None  # The rows that the current block runs on, unless they are the first ones.

    def compute_logits(self, ids: Ints, tokens: Tensor | None, can_skip_blocks: bool) -> Tensor:
        """Run the pass, and return the [variant, output, token] logits.

        Args:
            ids: [prompt, position] token ids of the cache's prompts.
            tokens: The token ids whose logits to return, or None for the whole vocabulary.
            can_skip_blocks: Whether rows start from cached states. Otherwise all run through every block.
        """
        # A last, unused row has the prompts' last position, as LongRoPE chooses its frequencies by the largest.
        last_position = max(len(self._cache.prompts[index].ids) for index in set(self._variants.prompts.tolist())) - 1
        row_inputs = np.stack([ids[self._row_prompts, self._row_positions], self._row_positions])
        row_inputs = np.column_stack([row_inputs, [ids[0, 0], last_position]])
        row_ids, position_ids = to_device(row_inputs[..., None], self._network.device)
        hooks = create_editing_hooks(self._variants.operations, self._find_entry_rows)
        with ExitStack() as stack:
            if can_skip_blocks:
                points = [HookPoint(block - 1) for block in np.unique(self._row_first_blocks).tolist()]
                hooks = chain_hooks({point: partial(self._insert_cached_rows, point) for point in points}, hooks)
                for index, block in enumerate(self._network.blocks):
                    stack.enter_context(replace_forward(block, partial(self._run_block, index, block.forward)))
            else:
                stack.enter_context(override_attention(self._attend))
            output_rows = to_device(self._output_rows, self._network.device)
            return self._network.compute_logits(row_ids, hooks, output_rows, tokens, position_ids=position_ids)

    def _find_entry_rows(self, operation: Operation) -> Ints:
        """Return the row of each entry of `operation`, among the rows that its hook receives."""
        rows: Ints = self._row_offsets[operation.variants] + operation.positions
        if self._block_rows is None or operation.point.site == "residual":
            return rows
        return np.searchsorted(self._block_rows, rows)

    def _insert_cached_rows(self, point: HookPoint, hidden: Tensor) -> Tensor:
        """Return `hidden` with the unedited states at `point` in the rows that start at the next block."""
        start, end = np.searchsorted(self._row_first_blocks, [point.block + 1, point.block + 2])
        states = self._cache.gather_activations(point, self._row_prompts[start:end], self._row_positions[start:end])
        return torch.cat([hidden[:start], states.to(hidden), hidden[end:]])

    def _run_block(self, block: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, the block's own, on the rows that have reached it. The other rows keep their input."""
        row_count = int(np.searchsorted(self._row_first_blocks, block, side="right"))
        if not row_count:
            return hidden

        def run_rows(rows: slice | Tensor) -> Any:
            """Return the block's output for only these `rows` of its arguments."""
            selected_args, selected_kwargs = _select_rows(((hidden, *args), kwargs), len(hidden), rows)
            return forward(*selected_args, **selected_kwargs)

        if block == len(self._network.blocks) - 1:
            is_read = np.isin(np.arange(row_count), self._output_rows)
            if is_read.any() and not is_read.all():
                return self._run_last_block(block, run_rows, hidden, is_read)
        with override_attention(lambda _, inputs: self._attend(block, inputs)):
            output = run_rows(slice(row_count))
        return map_hidden_state(lambda states: torch.cat([states, hidden[row_count:].to(states.device)]), output)

    def _run_last_block(
        self, block: int, run_rows: Callable[[Tensor], Any], hidden: Tensor, is_read: np.ndarray
    ) -> Any:
        """Run the last block on the rows that are read. The other rows run only until they have keys and values."""
        read_rows, unread_rows = np.flatnonzero(is_read), np.flatnonzero(~is_read)
        read_index = to_device(read_rows, hidden.device)
        unread_inputs: list[AttentionInputs] = []

        def record_inputs(_layer: int, inputs: AttentionInputs) -> Tensor:
            """Record the unread rows' queries, keys and values, and stop the block there."""
            unread_inputs.append(inputs)
            raise StopForward

        def attend_with_unread_rows(_layer: int, inputs: AttentionInputs) -> Tensor:
            """Return the read rows' attention output, with the unread rows' keys and values merged in."""
            order = to_device(np.argsort(np.r_[read_rows, unread_rows]), inputs.query.device)
            tensors: dict[str, Any] = {
                name: torch.cat([getattr(inputs, name), getattr(unread_inputs[0], name)])[order]
                for name in ("query", "key", "value")
            }
            return self._attend(block, replace(inputs, **tensors))[read_index.to(order.device)]

        with override_attention(record_inputs), suppress(StopForward):
            run_rows(to_device(unread_rows, hidden.device))
        self._block_rows = read_rows
        with override_attention(attend_with_unread_rows):
            output = run_rows(read_index)
        return map_hidden_state(
            lambda states: hidden.to(states).index_copy(0, read_index.to(states.device), states), output
        )

    def _attend(self, block: int, inputs: AttentionInputs) -> Tensor:
        """Return the [row, 1, head, head size] attention output of the pass's first rows."""
        output = inputs.query.new_zeros((len(inputs.query) + 1, inputs.query.shape[1], inputs.value.shape[-1]))
        for span_group in self._span_groups:
            span_group.attend(inputs, self._cache.context[block], output)
        return output[:-1, None]


def _select_rows(value: Any, row_count: int, rows: slice | Tensor) -> Any:
    """Return a block's arguments with only these `rows` of each tensor that has one entry for each row."""
    if isinstance(value, Tensor) and value.shape[:2] in ((row_count, 1), (row_count,)):
        return value[rows if isinstance(rows, slice) else rows.to(value.device)]
    if type(value) in (tuple, list):
        return type(value)(_select_rows(item, row_count, rows) for item in value)
    if type(value) is dict:
        return {name: _select_rows(item, row_count, rows) for name, item in value.items()}
    return value
