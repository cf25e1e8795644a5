"""A call to a study's `outputs`, `states`, `attention` or `edited`, measured in tiles to limit its peak memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.filesize import decimal

from graphicl.common.arrays import Floats, Ints
from graphicl.common.memory import get_available_bytes
from graphicl.errors import SetupError
from graphicl.execution import measurement_functions
from graphicl.execution.inputs.arrays import parse_indices, parse_positions, parse_vectors
from graphicl.execution.inputs.edits import EditParser
from graphicl.execution.inputs.tokens import parse_tokens
from graphicl.execution.measurement import Measurement, Trial
from graphicl.execution.measurement_functions import VariantSelection
from graphicl.execution.runner import Runner
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Prompt, get_lengths
from graphicl.models.variants import Variants

Tile = tuple[slice, slice, slice]  # Indexes the result's first three axes.
_TILE_COPIES = 4  # Held at once while a tile is computed, stored and read back.
_MAX_PROMPT_RERUNS = 8  # A prompt whose own result is large is run again for each tile of it.
_MIN_TILE_BYTES = 2**24
_MAX_TILE_BYTES = 2**26


@dataclass(frozen=True)
class Request:
    """A validated call.

    Attributes:
        shape: The result's shape, with the prompts first.
        arguments: For each axis, the argument that sets its size, or "" if none does.
        build_tile: Returns the measurement and the trials of a tile.
        padding: The position axis and the [prompt] lengths, if all positions are read. The padding is set to NaN.
        tiled_axis_count: The number of axes after the prompts' along which a tile may be cut.
    """

    shape: tuple[int, ...]
    arguments: tuple[str, ...]
    build_tile: Callable[[Tile], tuple[Measurement, list[Trial]]]
    padding: tuple[int, Ints] | None = None
    tiled_axis_count: int = 2

    @property
    def result_bytes(self) -> int:
        """The size of the float32 result."""
        return np.dtype(np.float32).itemsize * math.prod(self.shape)

    def measure(self, runner: Runner, label: str) -> Floats:
        """Return the result, or raise SetupError before measuring if it cannot fit in memory."""
        tile_bytes = max(_MIN_TILE_BYTES, self.result_bytes // _MAX_PROMPT_RERUNS)
        tiles = list(self._split_into_tiles(tile_bytes))
        if len(tiles) > 1:
            self._check_memory(self.result_bytes // len(tiles))
        result = None
        for tile in tiles:
            chunks = (runner if len(tiles) == 1 else runner.with_scratch_store()).measure(label, *self.build_tile(tile))
            for index, chunk in enumerate(chunks, tile[0].start):
                values = chunk["values"]
                if result is None:  # Only a measurement gives an activation's exact shape.
                    shape = self.shape if self.arguments[-1] else (*self.shape[:3], *values.shape[2:])
                    result = np.zeros(shape, dtype=np.float32)
                result[index][tile[1:]][..., : values.shape[-1]] = values
            del chunks  # Free this tile's scratch store before the next tile is measured.
        assert result is not None
        if self.padding:
            axis, lengths = self.padding
            np.moveaxis(result, axis, 1)[np.arange(result.shape[axis]) >= lengths[:, None]] = np.nan
        return result

    def _split_into_tiles(self, tile_bytes: int) -> Iterator[Tile]:
        """Yield groups of whole prompts, or parts of single prompts along their longest inner axis."""
        prompt_bytes = self.result_bytes // self.shape[0]
        prompt_step = max(1, min(tile_bytes, _MAX_TILE_BYTES) // max(prompt_bytes, 1))
        axis = 1 + int(np.argmax(self.shape[1:-1][: self.tiled_axis_count]))
        step = math.ceil(self.shape[axis] / max(1, math.ceil(prompt_bytes / tile_bytes)))
        for first_prompt in range(0, self.shape[0], prompt_step):
            for start in range(0, self.shape[axis], step):
                prompt_slice = slice(first_prompt, first_prompt + prompt_step)
                axis_slice = slice(start, start + step)
                yield (prompt_slice, axis_slice, slice(None)) if axis == 1 else (prompt_slice, slice(None), axis_slice)

    def _check_memory(self, tile_bytes: int) -> None:
        """Raise SetupError if the result and the copies of one tile exceed the available memory."""
        available_bytes = get_available_bytes()
        if self.result_bytes + _TILE_COPIES * tile_bytes > available_bytes:
            sizes = zip(self.shape, self.arguments, strict=True)
            names = dict.fromkeys(f"`{name}`" for size, name in sorted(sizes, reverse=True) if name and size > 1)
            raise SetupError(
                f"The result would take {decimal(self.result_bytes)}, as {' × '.join(f'{n:,}' for n in self.shape)} "
                f"float32 values, and only {decimal(available_bytes)} of memory is available to compute it. Narrow "
                f"{' or '.join(names)}."
            )


def _slice_tokens(tokens: Ints, positions: slice) -> Ints:
    """Return the [token] or [position, token] `tokens` for a slice of the positions."""
    return tokens if tokens.ndim == 1 else tokens[positions]


def _find_padding(positions: Any, axis: int, prompts: list[Prompt]) -> tuple[int, Ints] | None:
    """Return `Request.padding` for the argument `positions`, which sets the result's `axis`."""
    return (axis, get_lengths(prompts)) if isinstance(positions, str) and positions == "all" else None


def _create_parser(runner: Runner, prompts: list[Prompt]) -> EditParser:
    """Return a parser for edits of `prompts`, which copies their values to the host."""
    return EditParser(runner.info.blocks, get_lengths(prompts), runner.describe_sites)


def request_outputs(info: ModelInfo, prompts: list[Prompt], tokens: Any, positions: Any) -> Request:
    """Return the request for `Study.outputs`."""
    indices = parse_positions(positions, get_lengths(prompts))
    tokens = parse_tokens(tokens, prompts, indices, info)

    def build_tile(tile: Tile) -> tuple[Measurement, list[Trial]]:
        """Return the measurement and the trials that compute `tile` of the result."""
        trials = [
            Trial((prompts[i],), {"tokens": _slice_tokens(tokens[i], tile[1]), "positions": indices[i, tile[1]]})
            for i in range(len(prompts))[tile[0]]
        ]
        return Measurement(measurement_functions.read_outputs), trials

    shape = (*indices.shape, tokens[0].shape[-1])
    return Request(shape, ("prompts", "positions", "tokens"), build_tile, _find_padding(positions, 1, prompts))


def request_states(
    runner: Runner, prompts: list[Prompt], blocks: Any, positions: Any, weights: Any, site: Any, edits: Any
) -> Request:
    """Return the request for `Study.states`."""
    parser = _create_parser(runner, prompts)
    points = parser.parse_points(blocks, site)
    indices = parse_positions(positions, get_lengths(prompts))
    padding = _find_padding(positions, 2, prompts)
    variants = Variants(np.arange(len(prompts)), indices[:, :0], parser.parse_operations(edits))
    if weights is not None:
        weights = parse_vectors(weights, len(prompts), "weights")
        if weights.shape != indices.shape:
            raise SetupError(
                f"`weights` has {weights.shape[1]} numbers. Give {indices.shape[1]}, one for each position."
            )
        if padding:
            weights = weights * (np.arange(indices.shape[1]) < padding[1][:, None])
            padding = None

    def build_trial(index: int, position_slice: slice) -> Trial:
        """Return the trial of the prompt at `index`, for a slice of its part of the result."""
        parameters: dict[str, Any] = {"positions": indices[index, position_slice]}
        if weights is not None:
            parameters = {"positions": indices[index], "weights": weights[index]}
        if variants.operations:
            parameters["edits"] = VariantSelection(variants, np.array([index]), slice(None))
        return Trial((prompts[index],), parameters)

    def build_tile(tile: Tile) -> tuple[Measurement, list[Trial]]:
        """Return the measurement and the trials that compute `tile` of the result."""
        trials = [build_trial(index, tile[2]) for index in range(len(prompts))[tile[0]]]
        return Measurement(measurement_functions.read_states, points=points[tile[1]]), trials

    shape = (len(prompts), len(points), indices.shape[1] if weights is None else 1, runner.info.width)
    return Request(shape, ("prompts", "blocks", "positions", ""), build_tile, padding)


def request_attention(runner: Runner, prompts: list[Prompt], blocks: Any, positions: Any) -> Request:
    """Return the request for `Study.attention`."""
    blocks = parse_indices(blocks, runner.info.blocks, "blocks")
    indices = parse_positions(positions, get_lengths(prompts))
    for block in blocks.tolist():
        runner.describe_sites().require_site("pattern", block)

    def build_tile(tile: Tile) -> tuple[Measurement, list[Trial]]:
        """Return the measurement and the trials that compute `tile` of the result."""
        trials = [Trial((prompts[i],), {"positions": indices[i]}) for i in range(len(prompts))[tile[0]]]
        return Measurement(measurement_functions.read_attention, blocks=blocks[tile[1]]), trials

    shape = (
        len(prompts),
        len(blocks),
        runner.describe_sites().head_count,
        indices.shape[1],
        get_lengths(prompts).max(),
    )
    arguments = ("prompts", "blocks", "", "positions", "prompts")
    return Request(shape, arguments, build_tile, _find_padding(positions, 3, prompts), tiled_axis_count=1)


def request_edited(runner: Runner, prompts: list[Prompt], edits: Any, tokens: Any, positions: Any) -> Request:
    """Return the request for `Study.edited`."""
    variants, shape = _create_parser(runner, prompts).parse_variants(edits, positions)
    # With `positions="own"`, each position has a variant of its own. Otherwise it is an output of its edit's variant.
    variant_indices = np.arange(len(variants)).reshape(*shape[:2], -1)
    has_own_positions = variant_indices.shape[2] > 1
    output_positions = variants.output_positions.reshape(shape)
    is_same_for_all_edits = (output_positions == output_positions[:, :1]).all()
    token_positions = output_positions[:, :1] if is_same_for_all_edits else output_positions
    tokens = parse_tokens(tokens, prompts, token_positions.reshape(len(prompts), -1), runner.info)

    def build_trial(index: int, edit_slice: slice, position_slice: slice) -> Trial:
        """Return the trial of the prompt at `index`, for a slice of its part of the result."""
        variant_slice, output_slice = (
            (position_slice, slice(None)) if has_own_positions else (slice(None), position_slice)
        )
        selection = VariantSelection(variants, variant_indices[index, edit_slice, variant_slice].ravel(), output_slice)
        ids = tokens[index]
        if ids.ndim > 1:
            ids = np.broadcast_to(ids.reshape(-1, shape[2], ids.shape[-1]), (*shape[1:], ids.shape[-1]))
            ids = ids[edit_slice, position_slice]
        return Trial((prompts[index],), {"tokens": ids, "edits": selection})

    def build_tile(tile: Tile) -> tuple[Measurement, list[Trial]]:
        """Return the measurement and the trials that compute `tile` of the result."""
        trials = [build_trial(index, *tile[1:]) for index in range(len(prompts))[tile[0]]]
        return Measurement(measurement_functions.read_edited, edit_count=len(range(shape[1])[tile[1]])), trials

    arguments = ("prompts", "edits", "positions", "tokens")
    return Request((*shape, tokens[0].shape[-1]), arguments, build_tile, _find_padding(positions, 2, prompts))
