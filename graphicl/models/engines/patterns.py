"""Records attention patterns, through graphicl's attention implementation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphicl.common.arrays import Ints
from graphicl.models.runtime import attention
from graphicl.models.runtime.devices import to_device
from graphicl.models.runtime.hooked_model import HookedModel
from graphicl.models.runtime.torch_state import override_attribute
from graphicl.models.variants import HookPoint


def record_patterns(
    network: HookedModel, layer_blocks: Sequence[int], blocks: Sequence[int], ids: Tensor, positions: Ints
) -> Tensor:
    """Run a forward pass, and return the [prompt, block, head, position, key] attention weights.

    Args:
        network: The model.
        layer_blocks: The block of each attention layer, in the order in which they are called.
        blocks: The blocks to record.
        ids: [prompt, position] token ids.
        positions: [prompt, position] positions of the queries to record.
    """
    patterns = {}
    start, end = int(positions.min()), int(positions.max()) + 1

    def record_pattern(layer: int, inputs: attention.AttentionInputs) -> Tensor:
        """Record the attention weights if `layer` is in a requested block, and return its usual output."""
        if layer_blocks[layer] in blocks:
            pattern = attention.compute_attention_pattern(inputs, inputs.key, start, end)
            pattern = pattern.view(*inputs.query.shape[:2], end - start, end)
            queries = to_device(positions - start, pattern.device)[:, None, :, None]
            patterns[layer_blocks[layer]] = pattern.take_along_dim(queries, dim=2).to(network.device)
        return attention.compute_causal_attention(inputs)

    with (
        override_attribute(network, "attention", attention.IMPLEMENTATION_NAME),
        attention.override_attention(record_pattern),
    ):
        network.run_hooks(ids, {HookPoint(max(blocks)): lambda hidden: hidden})
    return torch.nn.functional.pad(torch.stack([patterns[block] for block in blocks], dim=1), (0, ids.shape[1] - end))
