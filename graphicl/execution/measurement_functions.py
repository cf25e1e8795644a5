"""The measurement functions that implement a study's `outputs`, `states`, `attention` and `edited`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphicl.common.arrays import Arrays, Floats, Ints
from graphicl.execution.batch import Batch
from graphicl.models.protocol import ReadSpec
from graphicl.models.variants import HookPoint, Operation, Variants


@dataclass(frozen=True)
class VariantSelection:
    """One prompt's part of a call's variants. All parts share the call's vectors, which are never copied for each.

    Attributes:
        variants: The variants of all prompts.
        indices: The indices of the selected variants.
        outputs: The selected part of their output positions.
    """

    variants: Variants
    indices: Ints
    outputs: slice

    def get_key_parts(self) -> Variants:
        """Return the selected variants, which are all that the store's key covers."""
        return merge_selections([self])


def merge_selections(selections: Sequence[VariantSelection]) -> Variants:
    """Return the variants of `selections` from one call, in which the i-th selection's prompt has the index i."""
    variants = selections[0].variants.select(np.concatenate([selection.indices for selection in selections]))
    return Variants(
        np.arange(len(selections)).repeat([len(selection.indices) for selection in selections]),
        variants.output_positions[:, selections[0].outputs],
        list(map(Operation.without_unused_vectors, variants.operations)),
    )


def _merge_tokens(batch: Batch) -> tuple[Ints, list[Ints | slice]]:
    """Return the union of the trials' tokens, and for each trial the index of its own in that union."""
    requested = [trial.parameters["tokens"] for trial in batch.trials]
    if requested[0].ndim == 1 and all(np.array_equal(tokens, requested[0]) for tokens in requested):
        return requested[0], [slice(None)] * len(requested)
    union = np.unique(np.concatenate([tokens.ravel() for tokens in requested]))
    return union, [np.searchsorted(union, tokens) for tokens in requested]


def _select_tokens(values: Floats, index: Ints | slice) -> Floats:
    """Index [edit, position, token] `values` by an `index` that is [token], or broadcasts to their shape."""
    if isinstance(index, slice) or index.ndim == 1:
        return values[..., index]
    return np.take_along_axis(values, index.reshape(-1, *index.shape[-2:]), axis=-1)


def read_outputs(batch: Batch) -> list[Arrays]:
    """Return each trial's [position, token] log-probabilities."""
    tokens, token_indices = _merge_tokens(batch)
    outputs = batch.read(tokens=tokens, positions=batch.stack_parameter("positions")).log_probabilities
    return [{"values": _select_tokens(row[None], index)[0]} for row, index in zip(outputs, token_indices, strict=True)]


def read_states(batch: Batch, points: Sequence[HookPoint]) -> list[Arrays]:
    """Return each trial's [block, position, ...] activations, summed over the positions if it has `weights`."""
    positions = batch.stack_parameter("positions")
    spec = ReadSpec(np.zeros(0, dtype=int), positions[:, :0], points, positions)
    if "edits" in batch.trials[0].parameters:
        edits = merge_selections([trial.parameters["edits"] for trial in batch.trials])
        spec = replace(spec, operations=edits.operations)
    chunks = []
    for trial, states in zip(batch.trials, batch.run_spec(spec).states, strict=True):
        weights = trial.parameters.get("weights")
        chunks.append({"values": states if weights is None else np.einsum("bp...,p->b...", states, weights)[:, None]})
    return chunks


def read_attention(batch: Batch, blocks: Ints) -> list[Arrays]:
    """Return each trial's [block, head, position, key] attention weights."""
    patterns = batch.read_attention(blocks, batch.stack_parameter("positions"))
    return [{"values": pattern[..., : trial.length]} for trial, pattern in zip(batch.trials, patterns, strict=True)]


def read_edited(batch: Batch, edit_count: int) -> list[Arrays]:
    """Return each trial's [edit, position, token] log-probabilities, under the variants of its parameter "edits"."""
    tokens, token_indices = _merge_tokens(batch)
    variants = merge_selections([trial.parameters["edits"] for trial in batch.trials])
    outputs = batch.run_variants(variants, tokens).reshape(len(batch.trials), edit_count, -1, len(tokens))
    return [{"values": _select_tokens(row, index)} for row, index in zip(outputs, token_indices, strict=True)]
