"""Attention for spans of edited tokens, which attend to their prompt's cached keys and to each other.

A span is a run of consecutive positions of one prompt. The tokens of many spans lie along the batch axis, each as a
sequence of length 1. In shapes, `group` is a key-value head, and `head in group` indexes the query heads that share it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graphicl.common.arrays import Ints
from graphicl.models.runtime.attention import AttentionInputs
from graphicl.models.runtime.devices import to_device

# Attention scores per chunk, by whether they are on the CPU. There they must fit in the cache.
_MAX_SCORE_COUNTS = {True: 2**20, False: 2**27}


@dataclass(frozen=True)
class PrefixCache:
    """One block's cached keys and values.

    Attributes:
        key: [prompt, group, position, head size].
        value: [prompt, group, position, head size].
        window_starts: [prompt, position], the first key that each query sees. None means the prompt's first.
    """

    key: Tensor
    value: Tensor
    window_starts: Tensor | None

    @classmethod
    def from_prefixes(cls, prefixes: "Sequence[PrefixCache]") -> "PrefixCache":
        """Return one batch of single-prompt caches of any lengths."""

        def pad_positions(tensors: Iterable[Tensor]) -> Tensor:
            """Stack [1, group, position, head size] `tensors`, padded with zeros to the longest."""
            return pad_sequence([tensor[0].transpose(0, 1) for tensor in tensors], batch_first=True).transpose(1, 2)

        key = pad_positions(prefix.key for prefix in prefixes).contiguous()
        value = pad_positions(prefix.value for prefix in prefixes).contiguous()
        if all(prefix.window_starts is None for prefix in prefixes):
            return cls(key, value, None)
        window_starts = key.new_zeros((len(key), key.shape[2]), dtype=torch.long)
        for row, prefix in zip(window_starts, prefixes, strict=True):
            if prefix.window_starts is not None:
                row[: prefix.window_starts.shape[1]] = prefix.window_starts[0]
        return cls(key, value, window_starts)

    def select_prompts(self, indices: Ints, length: int | None = None) -> "PrefixCache":
        """Return the cache of the prompts at `indices`, with the keys and values of their first `length` positions."""
        index: slice | Tensor = slice(None)
        if not np.array_equal(indices, np.arange(len(self.key))):
            index = to_device(indices, self.key.device)
        window_starts = None if self.window_starts is None else self.window_starts[index]
        return PrefixCache(self.key[index, :, :length], self.value[index, :, :length], window_starts)


class SpanGroup:
    """Spans of equal length, arranged as [prompt, span] so that a prompt's cached keys serve all its spans at once.

    A prompt with fewer spans than another is padded.
    """

    def __init__(self, prompts: Ints, starts: Ints, first_rows: Ints, length: int) -> None:
        """Arrange spans of `length` tokens.

        Args:
            prompts: [span] Each span's prompt.
            starts: [span] Its first position.
            first_rows: [span] The row of its first token, in ascending order.
            length: The number of tokens in each span.
        """
        self._prompts, prompt_slots, span_counts = np.unique(prompts, return_inverse=True, return_counts=True)
        order = np.argsort(prompt_slots, kind="stable")
        span_slots = np.arange(len(order)) - (np.cumsum(span_counts) - span_counts).repeat(span_counts)
        shape = len(self._prompts), span_counts.max()
        # [prompt, span] each. Padding has a row that no pass reaches.
        self._first_rows = np.full(shape, np.iinfo(np.int32).max, dtype=np.int64)
        self._first_rows[prompt_slots[order], span_slots] = first_rows[order]
        self._starts = np.zeros(shape, dtype=np.int64)
        self._starts[prompt_slots[order], span_slots] = starts[order]
        self._length = length
        self._device_arrays: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def attend(self, inputs: AttentionInputs, prefix: PrefixCache, output: Tensor) -> None:
        """Write the attention output of the spans that are among the rows of `inputs` to `output`.

        Args:
            inputs: The queries, keys and values of the pass's first rows, [row, head or group, 1, head size].
            prefix: The block's cached keys and values, for all prompts.
            output: [row + 1, head, head size]. Its last row receives the padding's output.
        """
        row_count, head_count = inputs.query.shape[:2]
        span_count = int((self._first_rows < row_count).sum(axis=1).max())
        if not span_count:
            return
        rows, positions = self._get_device_arrays(output.device)
        prefix_length = int(self._starts[:, :span_count].max())
        prefix = prefix.select_prompts(self._prompts, prefix_length)
        prefix = PrefixCache(prefix.key.float(), prefix.value.float(), prefix.window_starts)
        scores_per_query = len(self._prompts) * head_count * (prefix_length + self._length)
        query_limit = max(1, _MAX_SCORE_COUNTS[output.is_cpu] // scores_per_query)
        span_step = max(1, query_limit // self._length)
        query_step = max(query_limit, 32)
        for first_span in range(0, span_count, span_step):
            spans = slice(first_span, min(first_span + span_step, span_count))
            for first_query in range(0, self._length, query_step):
                visible = slice(first_query + query_step)
                chunk_rows = rows[:, spans, visible].clamp(max=row_count)
                output[chunk_rows[..., first_query:]] = _attend_chunk(
                    inputs, prefix, chunk_rows.clamp(max=row_count - 1), positions[:, spans, visible], first_query
                )

    def _get_device_arrays(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the row and the position of each token, [prompt, span, token] each."""
        if device not in self._device_arrays:
            arrays = np.stack([self._first_rows, self._starts])[..., None] + np.arange(self._length)
            rows, positions = to_device(arrays, device)
            self._device_arrays[device] = rows, positions
        return self._device_arrays[device]


def _attend_chunk(
    inputs: AttentionInputs, prefix: PrefixCache, rows: Tensor, positions: Tensor, first_query: int
) -> Tensor:
    """Return the [prompt, span, query, head, head size] attention output of some spans, accumulated in float32.

    Args:
        inputs: The queries, keys and values of all rows.
        prefix: The float32 keys and values of the spans' prompts.
        rows: [prompt, span, token] rows of each span's first tokens.
        positions: [prompt, span, token] positions of those tokens.
        first_query: The index of the first token whose output is returned.
    """
    group_count, prefix_length = prefix.key.shape[1:3]
    is_single_token = rows.shape[-1] == 1  # A batch of tiny matrix products is slower than an elementwise product.

    def gather_tokens(tensor: Tensor, token_rows: Tensor) -> Tensor:
        """Return the rows of `tensor` as float32 [prompt, group, span, head in group, token, head size]."""
        gathered = tensor[token_rows].float().view(*token_rows.shape, group_count, -1, tensor.shape[-1])
        return gathered.permute(0, 3, 1, 4, 2, 5).contiguous()

    def multiply_by_prefix(left: Tensor, right: Tensor) -> Tensor:
        """Return `left`, in the layout of `gather_tokens`, times its prompt's and group's matrix in `right`."""
        return (left.flatten(2, 4) @ right).view(*left.shape[:5], right.shape[-1])

    def multiply_by_span(left: Tensor, right: Tensor) -> Tensor:
        """Return `left`, in the layout of `gather_tokens`, times its span's and group's matrix in `right`."""
        return (left.flatten(3, 4) @ right[:, :, :, 0]).view(*left.shape[:5], right.shape[-1])

    query = gather_tokens(inputs.query, rows[..., first_query:]) * inputs.scaling
    key = gather_tokens(inputs.key, rows)
    value = gather_tokens(inputs.value, rows)
    span_scores = (query * key).sum(-1, keepdim=True) if is_single_token else multiply_by_span(query, key.mT)
    scores = inputs.apply_softcap(torch.cat([multiply_by_prefix(query, prefix.key.mT), span_scores], dim=-1))
    scores.add_(_build_mask_bias(prefix, positions, first_query)[:, None, :, None])
    weights = inputs.apply_softmax(scores, sink_shape=(group_count, 1, -1, 1, 1))
    span_weights = weights[..., prefix_length:]
    output = span_weights * value if is_single_token else multiply_by_span(span_weights, value)
    output = output + multiply_by_prefix(weights[..., :prefix_length], prefix.value)
    return output.permute(0, 2, 4, 1, 3, 5).flatten(3, 4).to(inputs.query.dtype)


def _build_mask_bias(prefix: PrefixCache, positions: Tensor, first_query: int) -> Tensor:
    """Return 0 for a visible key and -inf otherwise, [prompt, span, query, key]. See `_attend_chunk`.

    The keys are the cached ones, of which those before the span are visible, followed by the span's own.
    """
    prefix_positions = torch.arange(prefix.key.shape[2], device=positions.device)
    prefix_positions = torch.where(prefix_positions < positions[..., :1], prefix_positions, 2**31)
    key_positions = torch.cat([prefix_positions, positions], dim=-1)[:, :, None]
    query_positions = positions[..., first_query:]
    is_visible = key_positions <= query_positions[..., None]
    if prefix.window_starts is not None:
        is_visible &= key_positions >= prefix.window_starts[:, None].take_along_dim(query_positions, dim=-1)[..., None]
    return torch.where(is_visible, 0, -torch.inf)
