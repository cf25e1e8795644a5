"""Maps the papers' layer numbers, which are Llama-3.1-8B's, to a model's blocks by relative depth."""

from collections.abc import Sequence

from graphicl.errors import SetupError
from graphicl.measuring import ModelInfo

PAPER_LAYER_COUNT = 32


def map_layer_to_block(info: ModelInfo, layer: int) -> int:
    """Return the model's block at the depth of `layer`. It is never the last, where a patch has effect 1 by design."""
    return max(0, min(round((layer + 1) / PAPER_LAYER_COUNT * info.blocks) - 1, info.blocks - 2))


def list_depths(info: ModelInfo, layers: Sequence[int], blocks: Sequence[int] | str) -> list[tuple[float, int]]:
    """Return sorted (layer, block) pairs for the `layers`, and for those of the `blocks` that no layer maps to.

    Args:
        info: The model's description.
        layers: The papers' layer numbers.
        blocks: The model's block indices, or "all". Each gets the fractional layer at its depth.

    Raises:
        SetupError: If the model has no such block.
    """
    depths: list[tuple[float, int]] = [(layer, map_layer_to_block(info, layer)) for layer in layers]
    requested_blocks = range(info.blocks) if isinstance(blocks, str) else blocks
    if invalid_blocks := [block for block in requested_blocks if block >= info.blocks]:
        raise SetupError(f"'{info.name}' has no block {invalid_blocks[0]}. Give `blocks` from 0 to {info.blocks - 1}.")
    mapped_blocks = {block for _, block in depths}
    extra_blocks = [block for block in requested_blocks if block not in mapped_blocks]
    return sorted(depths + [((block + 1) * PAPER_LAYER_COUNT / info.blocks - 1, block) for block in extra_blocks])
