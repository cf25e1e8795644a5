"""Builds a small Llama whose weights implement a given circuit and nothing else."""

import math
from collections import Counter
from typing import Any

import torch
import transformers

from graphicl.models.reference.circuit import BLOCKS, Circuit

_CONSTANT_CHANNEL_VALUE = 100.0  # One channel this large makes every RMS norm approximately the identity.
_MAX_LOGIT = 16  # The logit of a word that is predicted with certainty.
# With this base, the first quarter of a head's rotary pairs distinguish positions, and the rest barely rotate.
_ROPE_THETA = 1e24


def build_circuit_llama(circuit: Circuit, vocabulary_size: int) -> Any:
    """Return a frozen `LlamaForCausalLM` in which the MLPs and all heads outside `circuit` have zero weights.

    The residual stream holds one-hot codes of the current, previous and predicted word, each `vocabulary_size` wide,
    and a constant in its last channel.
    """
    model = _build_zeroed_llama(circuit, vocabulary_size)
    width = model.config.hidden_size
    head_count = model.config.num_attention_heads
    head_width = model.config.head_dim
    pair_count = head_width // 2

    # [token, width] each. They write a word to their subspace, and their transposes read it from there.
    current, previous, predicted = torch.eye(width)[: 3 * vocabulary_size].view(3, vocabulary_size, width)
    constant_direction = torch.eye(width)[-1]
    model.model.embed_tokens.weight.copy_(current + _CONSTANT_CHANNEL_VALUE * constant_direction)
    model.lm_head.weight.copy_(_MAX_LOGIT * predicted)

    # Rotary pair i is a head's dimensions i and i + pair_count. Fast pairs match positions, and slow pairs match words.
    fast_pair_count = pair_count // 4
    fast_pairs = torch.arange(fast_pair_count)
    step_angles = _ROPE_THETA ** (-fast_pairs / pair_count)
    slow_pairs = torch.arange(fast_pair_count, pair_count)
    slow_dimensions = torch.cat([slow_pairs, slow_pairs + pair_count])[:vocabulary_size]

    previous_word_weight = sum(head.to_current for head in circuit if head.kind == "previous-token")
    used_head_counts = Counter[int]()
    for head in circuit:
        attention = model.model.layers[head.block].self_attn
        head_index = used_head_counts[head.block]
        used_head_counts[head.block] += 1
        query, key, value = (
            projection.weight.view(head_count, head_width, width)[head_index]
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        # After the first block, subtract the previous word that was mixed into the current-word subspace.
        word_readout = current - previous_word_weight * previous if head.block else current
        query_scale = head.sharpness * head_width**0.5
        if head.kind == "previous-token":  # A constant query and key, one position's rotation apart in the fast pairs.
            cosines, sines = step_angles.cos(), step_angles.sin()
            query[fast_pairs] = query_scale / (1 - cosines).sum() * constant_direction / _CONSTANT_CHANNEL_VALUE
            key[fast_pairs] = cosines[:, None] * constant_direction / _CONSTANT_CHANNEL_VALUE
            key[fast_pairs + pair_count] = sines[:, None] * constant_direction / _CONSTANT_CHANNEL_VALUE
        else:
            query[slow_dimensions] = query_scale * word_readout
            key[slow_dimensions] = previous
        value[:vocabulary_size] = word_readout
        output = head.to_current * current + head.to_previous * previous + head.to_predicted * predicted
        attention.o_proj.weight.view(width, head_count, head_width)[:, head_index, :vocabulary_size] = output.T
    return model


def _build_zeroed_llama(circuit: Circuit, vocabulary_size: int) -> Any:
    """Return a Llama large enough for `circuit`, with norms that act as the identity and all other weights zero."""
    head_count = max(2, *Counter(head.block for head in circuit).values())
    pair_count = 4 * math.ceil(vocabulary_size / 6)  # The slow three quarters then have a dimension for each word.
    width = head_count * math.ceil((3 * vocabulary_size + 1) / head_count)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary_size,
        hidden_size=width,
        intermediate_size=1,
        num_hidden_layers=BLOCKS,
        num_attention_heads=head_count,
        head_dim=2 * pair_count,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_THETA},
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng(devices=[]):
        model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(_CONSTANT_CHANNEL_VALUE / width**0.5 if "norm" in name else 0)
    return model
