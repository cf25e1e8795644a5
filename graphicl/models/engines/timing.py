"""Times a device for a model whose weights are not loaded, on a two-block Llama with the same cost per block."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from graphicl.common.arrays import DeviceArray
from graphicl.models.engines.prompt_cache import TorchPromptCache
from graphicl.models.engines.replay import ReplayEngine
from graphicl.models.info import Operations
from graphicl.models.protocol import TOKENS_PER_ROW, Prompt, ReadSpec
from graphicl.models.runtime import attention, kernels, mixed_precision
from graphicl.models.runtime.hooked_model import HookedModel, LogitsMode, find_blocks
from graphicl.models.variants import HookPoint, Operation, Variants

_MAX_VOCABULARY_SIZE = 16_384
_BLOCK_COUNT = 2
_SHORT_LENGTH = 32
_LONG_LENGTH = 1024
_POSITION_COUNT = 16
_TOKENS = np.arange(16)


def time_operations(model: Any, head_count: int, device: str, dtype: str) -> Operations:
    """Return the seconds that one of each operation would take for `model`.

    The cost of attention per key is the difference between a long and a short prompt.

    Args:
        model: A transformers model, which may be on the meta device.
        head_count: Its number of attention heads per block, or 0 if it has none.
        device: The device to time.
        dtype: The name of the torch dtype to time.
    """
    engine = _build_proxy_engine(model, head_count, device, getattr(torch, dtype))
    token_limit = engine.get_batch_token_limit()
    short_prompts, long_prompts = (
        [Prompt(np.arange(length))] * max(1, token_limit // length) for length in (_SHORT_LENGTH, _LONG_LENGTH)
    )
    short_token_seconds = _time_token(engine, short_prompts)
    long_token_seconds = _time_token(engine, long_prompts)

    points = [HookPoint(0), HookPoint(1)]
    short_cache, long_cache = (
        engine.cache(prompts[:1], points, len(prompts[0].ids) - 1 - np.arange(_POSITION_COUNT)[None])
        for prompts in (short_prompts, long_prompts)
    )
    row_count = max(_POSITION_COUNT, token_limit // TOKENS_PER_ROW)

    def time_row(run_variants: Callable[[Variants], DeviceArray], cache: TorchPromptCache, block: int) -> float:
        """Return the seconds per row for edits of `block`. After block 1, only the output head runs."""
        positions = np.resize(cache.positions, row_count)
        states = 2 * cache.get_activations(points[block])[0]
        operation = Operation.from_replacements(points[block], states, positions, np.arange(row_count) % len(states))
        variants = Variants(np.zeros(row_count, dtype=int), positions[:, None], [operation])
        return _time_call(lambda: engine.transfer.to_host(run_variants(variants)[0])) / row_count

    def time_outputs(cache: TorchPromptCache, block: int, normalize: bool) -> float:
        """Return the seconds per row for the outputs of edits of `block`, without gradients."""
        return time_row(partial(cache.compute_outputs, tokens=_TOKENS, normalize=normalize), cache, block)

    def compute_gradient(variants: Variants) -> object:
        log_probabilities, backpropagate = short_cache.compute_with_gradient(variants, _TOKENS)
        return backpropagate(log_probabilities)

    short_row_seconds = time_outputs(short_cache, block=0, normalize=False)
    long_row_seconds = time_outputs(long_cache, block=0, normalize=False)
    output_seconds = time_outputs(short_cache, block=1, normalize=True)
    gradient_output_seconds = time_row(compute_gradient, short_cache, block=1)
    gradient_row_seconds = time_row(compute_gradient, short_cache, block=0) - gradient_output_seconds
    vocabulary_ratio = model.config.get_text_config().vocab_size / engine.network.model.config.vocab_size
    return Operations(
        tokens=min(short_token_seconds, long_token_seconds),
        token_keys=max(0, long_token_seconds - short_token_seconds) * 2 / _LONG_LENGTH,
        rows=min(short_row_seconds, long_row_seconds),
        row_keys=max(0, long_row_seconds - short_row_seconds) / _LONG_LENGTH,
        outputs=output_seconds * vocabulary_ratio,
        gradient_rows=max(gradient_row_seconds, 2 * short_row_seconds),
        gradient_outputs=gradient_output_seconds * vocabulary_ratio,
    )


def _time_call(function: Callable[[], object]) -> float:
    """Return the seconds of the fastest of three calls to `function`."""
    return min(timeit.repeat(function, number=1, repeat=3))


def _time_token(engine: ReplayEngine, prompts: Sequence[Prompt]) -> float:
    """Return the seconds per token and block of a forward pass over `prompts`."""
    positions = np.zeros((len(prompts), 1), dtype=int)
    spec = ReadSpec(_TOKENS, positions[:, :0], [HookPoint(1)], positions)
    seconds = _time_call(partial(engine.read, prompts, spec))
    return seconds / (_BLOCK_COUNT * len(prompts) * len(prompts[0].ids))


def _count_active_parameters_per_block(model: Any) -> float:
    """Return the mean number of a block's parameters that one token uses. Only its routed experts count."""
    blocks = find_blocks(model)
    experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    parameter_count = 0
    for name, weight in blocks.named_parameters():
        if experts_per_token and "experts" in name and weight.ndim == 3:
            parameter_count += weight[0].numel() * experts_per_token
        else:
            parameter_count += weight.numel()
    return parameter_count / len(blocks)


def _build_proxy_engine(model: Any, head_count: int, device: str, dtype: torch.dtype) -> ReplayEngine:
    """Return a replay engine on a random two-block Llama with the width and active parameters per block of `model`."""
    width = model.get_input_embeddings().weight.shape[1]
    # The MLP's three matrices account for all active parameters beyond the four matrices of standard attention.
    mlp_parameter_count = _count_active_parameters_per_block(model) - 4 * width**2
    if not head_count or width % (2 * head_count) != 0:  # Rotary embeddings need an even head size.
        head_count = 1
    config = transformers.LlamaConfig(
        vocab_size=min(max(model.config.get_text_config().vocab_size, _LONG_LENGTH), _MAX_VOCABULARY_SIZE),
        hidden_size=width,
        intermediate_size=64 * max(1, round(mlp_parameter_count / (3 * width * 64))),
        num_hidden_layers=_BLOCK_COUNT,
        num_attention_heads=head_count,
    )
    with torch.device(device):
        network = HookedModel(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False))
    network.attention = attention.IMPLEMENTATION_NAME
    network.logits_mode = LogitsMode.FLOAT32
    network.forwards = kernels.build_fused_norms(network.model) | kernels.build_packed_forwards(network.blocks)
    if dtype.itemsize <= 2:
        network.gradient_forwards = mixed_precision.build_float32_forwards(network.model)
    return ReplayEngine(network, can_skip_blocks=True)
