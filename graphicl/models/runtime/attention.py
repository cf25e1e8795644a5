"""The attention implementation that the engines install through transformers' `AttentionInterface`.

Projections, rotary embeddings, norms and masks remain the model's. Only the keys and values that a query attends to
change. In shapes, `group` is a key-value head, and `head in group` indexes the query heads that share it.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from graphicl.errors import NotApplicable
from graphicl.models.runtime.kernels import is_faster

IMPLEMENTATION_NAME = "graphicl"
_QUERY_CHUNK_SIZE = 128


@dataclass(frozen=True)
class AttentionInputs:
    """The arguments of one attention layer's call. Query heads that share keys and values are adjacent.

    Attributes:
        module: The calling attention module.
        query: [prompt, head, position, head size].
        key: [prompt, group, position, head size].
        value: [prompt, group, position, head size].
        mask: [prompt, 1, query, key], True where the key is visible. None means a plain causal mask. A model may
            instead pass a float bias of the scores, with one for each head, as Doge does.
        scaling: The factor applied to each query-key product.
        softcap: The bound of the tanh soft cap on the scores, if the model has one.
        sinks: [head] attention sink scores, which take part in the softmax but contribute no value.
        is_sparse: Whether `mask` depends on the activations, because the model selects each query's keys.
    """

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scaling: float
    softcap: float | None
    sinks: Tensor | None = None
    is_sparse: bool = False

    def group_queries(self, positions: slice) -> Tensor:
        """Return the queries at `positions` as [prompt, group, head in group × position, head size].

        In this layout one matrix product serves a whole group.
        """
        return self.query[:, :, positions].reshape(*self.key.shape[:2], -1, self.query.shape[-1])

    def ungroup_output(self, output: Tensor) -> Tensor:
        """Convert `output` from the layout of `group_queries` to the model's [prompt, position, head, head size]."""
        return output.reshape(*self.query.shape[:2], -1, output.shape[-1]).transpose(1, 2).to(self.query.dtype)

    def apply_softcap(self, scores: Tensor) -> Tensor:
        """Return softcap · tanh(scores / softcap), or `scores` if the model has no soft cap."""
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap

    def apply_softmax(self, scores: Tensor, sink_shape: tuple[int, ...]) -> Tensor:
        """Return the attention weights: the softmax of `scores` over the keys, with any sinks in the denominator.

        Args:
            scores: [..., key] masked scores.
            sink_shape: The shape in which the per-head `sinks` broadcast along the head axes of `scores`.
        """
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores).view(sink_shape).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


# (layer index, inputs) -> [prompt, position, head, head size] output.
AttentionFunction = Callable[[int, AttentionInputs], Tensor]
_active_override: ContextVar[Callable[[AttentionInputs], Tensor]] = ContextVar("attention")


@contextmanager
def override_attention(attend: AttentionFunction) -> Iterator[None]:
    """Route this thread's attention calls to `attend`, with layer indices that count the calls."""
    layer_indices = itertools.count()
    reset_token = _active_override.set(lambda inputs: attend(next(layer_indices), inputs))
    try:
        yield
    finally:
        _active_override.reset(reset_token)


def _dispatch_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Pass a call from transformers to the active override, or else to `compute_causal_attention`."""
    for unsupported_option in ("position_bias", "alibi"):
        if options.get(unsupported_option) is not None:
            raise NotImplementedError(f"its attention takes {unsupported_option}")
    selected_blocks = options.get("block_indices")
    if selected_blocks is not None and key.shape[2] > selected_blocks.shape[-1] * module.indexer.block_size:  # type: ignore[union-attr]
        raise NotApplicable(
            f"its attention selects blocks of keys in a prompt of {key.shape[2]:,} tokens, which only "
            "--engine=full-passes reproduces"
        )
    selected_keys = options.get("indices")
    is_sparse = selected_keys is not None and selected_keys.shape[-1] < key.shape[2]
    if is_sparse:
        attention_mask = _mask_unselected_keys(attention_mask, options["indices"], key.shape[2])
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    inputs = AttentionInputs(
        module, query, key, value, attention_mask, scaling, options.get("softcap"), options.get("s_aux"), is_sparse
    )
    attend = _active_override.get(compute_causal_attention)
    return attend(inputs), None


def _mask_unselected_keys(mask: Tensor | None, selected_keys: Tensor, key_count: int) -> Tensor:
    """Return `mask` without the keys that are not among each query's `selected_keys`, [prompt, query, key index].

    A model with sparse attention leaves this to every attention implementation but transformers' own.
    """
    query_count = selected_keys.shape[1]
    is_selected = selected_keys.new_zeros((*selected_keys.shape[:2], key_count), dtype=torch.bool)
    is_selected = is_selected.scatter(-1, selected_keys.long(), True)[:, None]
    return is_selected.tril(key_count - query_count) if mask is None else is_selected & mask


AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, sdpa_mask)


def compute_causal_attention(inputs: AttentionInputs) -> Tensor:
    """Return standard causal attention, [prompt, position, head, head size].

    The queries are aligned with the last of the keys' positions.
    """
    if inputs.softcap is not None or inputs.sinks is not None:  # SDPA supports neither.
        return _compute_chunked_attention(inputs)
    query = inputs.query
    is_long_cpu_bfloat16 = query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] > _QUERY_CHUNK_SIZE
    if is_long_cpu_bfloat16 and _is_chunked_attention_faster():
        return _compute_chunked_attention(inputs)
    return _compute_fused_attention(inputs)


@cache
def _is_chunked_attention_faster() -> bool:
    """Return True if chunked bfloat16 attention is faster than SDPA, which skips some CPUs' bfloat16 instructions."""
    query = torch.arange(768 * 12 * 64).sin().bfloat16().view(1, 768, 12, 64).transpose(1, 2)
    module: Any = SimpleNamespace(num_key_value_groups=3)
    inputs = AttentionInputs(module, query, query[:, :4], query[:, 4:8], mask=None, scaling=1 / 8, softcap=None)
    return is_faster(partial(_compute_chunked_attention, inputs), baseline=partial(_compute_fused_attention, inputs))


def _compute_fused_attention(inputs: AttentionInputs) -> Tensor:
    """Return causal attention from torch's fused SDPA kernel."""
    module: Any = inputs.module
    key, value = inputs.key, inputs.value
    if key.is_cuda and key.dtype == torch.float32:  # Grouped float32 keys would select CUDA's slow math kernel.
        module = None  # Otherwise transformers would read the group size from it.
        group_size = inputs.query.shape[1] // key.shape[1]
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    output: Tensor = sdpa_attention_forward(
        module, inputs.query, key, value, inputs.mask, scaling=inputs.scaling, is_causal=True
    )[0]
    return output


def _compute_chunked_attention(inputs: AttentionInputs) -> Tensor:
    """Return causal attention from explicit weights, computed for `_QUERY_CHUNK_SIZE` queries at a time."""
    query_count = inputs.query.shape[2]
    key, value = inputs.key.contiguous(), inputs.value.contiguous()
    outputs = []
    for start in range(0, query_count, _QUERY_CHUNK_SIZE):
        end = min(start + _QUERY_CHUNK_SIZE, query_count)
        weights = compute_attention_pattern(inputs, key, start, end).to(value.dtype)
        outputs.append(inputs.ungroup_output(weights @ value[:, :, : weights.shape[-1]]))
    return torch.cat(outputs, dim=1)


def compute_attention_pattern(inputs: AttentionInputs, key: Tensor, start: int, end: int) -> Tensor:
    """Return the attention weights of the queries `start:end`, over the keys up to the last of those queries.

    Args:
        inputs: The attention call.
        key: `inputs.key`, or a contiguous copy of it.
        start: The index of the first query.
        end: The index after the last query.

    Returns:
        [prompt, group, head in group × query, key] weights.
    """
    cached_length = key.shape[2] - inputs.query.shape[2]
    query_count = end - start
    key_count = cached_length + end
    query = inputs.group_queries(slice(start, end)).flatten(0, 1)
    transposed_key = key[:, :, :key_count].flatten(0, 1).mT
    per_head_shape = (*inputs.key.shape[:2], -1, query_count, key_count)
    if inputs.mask is None:
        first_masked_key = cached_length + start
        mask_bias = query.new_full((query_count, query_count), -torch.inf).triu(1)
    else:
        first_masked_key = 0
        mask = inputs.mask[:, :, start:end, :key_count]
        mask = mask[:, :, None] if mask.shape[1] == 1 else mask.reshape(len(mask), *per_head_shape[1:])
        mask_bias = (mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf)).to(query.dtype)

    def mask_in_place(scores: Tensor) -> Tensor:
        """Add -inf to the `scores` of the keys that a query cannot see, and return them."""
        scores.view(per_head_shape)[..., first_masked_key:] += mask_bias
        return scores

    if inputs.softcap is not None or inputs.sinks is not None:
        scores = inputs.apply_softcap(query.float() @ transposed_key.float() * inputs.scaling)
    else:
        # A bfloat16 score near 20 has a resolution of 0.125. The product accumulates in float32, so subtracting each
        # query's maximum score before rounding keeps the dominant scores near zero, where the resolution is finest.
        max_scores = mask_in_place(query @ transposed_key).amax(-1, keepdim=True)
        scores = torch.baddbmm(max_scores, query, transposed_key, beta=-inputs.scaling, alpha=inputs.scaling)
    sink_shape = (inputs.key.shape[1], -1, 1, 1)
    return inputs.apply_softmax(mask_in_place(scores).view(per_head_shape), sink_shape).flatten(2, 3)
