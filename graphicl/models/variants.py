"""Edits in the form that engines run: flat index arrays, with no Python object for each edit.

A variant is one prompt under one group of edits, with the positions at which its output is read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from graphicl.common.arrays import Bools, DeviceArray, Floats, Ints
from graphicl.errors import SetupError

OperationKind = Literal["replace", "add", "zero", "project"]
_ToDevice = Callable[[Any], DeviceArray]


class HookPoint(NamedTuple):
    """One of `graphicl.edits.Site` in one block. The residual site of block -1 is the input of block 0."""

    block: int
    site: str = "residual"


@dataclass(frozen=True)
class Operation:
    """One kind of edit at one hook point, in any number of variants. An entry is one edited activation.

    Attributes:
        point: The hook point.
        kind: What is done to each entry.
        vectors: [vector, width] The states or steering vectors, or the orthonormal basis to project out.
        variants: [entry] Each entry's variant, in ascending order.
        positions: [entry] Its token position, counted from the start.
        vector_indices: [entry] Its row of `vectors`, for the kinds "replace" and "add".
        strengths: [entry] Its factor of that row, for the kind "add".
        heads: [entry] Which of the `head_count` equal parts of the activation it edits.
        head_count: The number of attention heads, or 1 if whole activations are edited.
    """

    point: HookPoint
    kind: OperationKind
    vectors: DeviceArray
    variants: Ints
    positions: Ints
    vector_indices: Ints
    strengths: Floats
    heads: Ints
    head_count: int = 1

    @classmethod
    def from_replacements(
        cls, point: HookPoint, states: DeviceArray, positions: Ints, state_indices: Ints | None = None
    ) -> "Operation":
        """Return an operation whose i-th variant replaces the activation at `positions[i]` with a row of `states`.

        That row is `state_indices[i]`, or by default i.
        """
        variants = np.arange(len(positions))
        vector_indices = variants if state_indices is None else state_indices
        return cls(point, "replace", states, variants, positions, vector_indices, np.ones(len(variants)), 0 * variants)

    def select_entries(self, entries: Ints | Bools | slice) -> "Operation":
        """Return a copy with only these entries."""
        fields = ("variants", "positions", "vector_indices", "strengths", "heads")
        return replace(self, **{name: getattr(self, name)[entries] for name in fields})

    def without_unused_vectors(self) -> "Operation":
        """Return a copy whose `vectors` are only those that an entry refers to."""
        if self.kind not in ("replace", "add"):
            return self
        used_indices, vector_indices = np.unique(self.vector_indices, return_inverse=True)
        return replace(self, vectors=self.vectors[used_indices], vector_indices=vector_indices)

    def gather_entries(self, activations: DeviceArray, rows: Ints, to_device: _ToDevice) -> DeviceArray:
        """Return the [entry, width] values in the [row, width] `activations`, given each entry's row."""
        return self._split_heads(activations)[to_device(rows * self.head_count + self.heads)]

    def transform_entries(self, values: DeviceArray, to_device: _ToDevice) -> DeviceArray:
        """Return the [entry, width] `values` after the edit, in their own dtype.

        Raises:
            SetupError: If `vectors` has another width than `values`.
        """
        xp = array_namespace(values)
        if self.kind == "zero":
            return xp.zeros_like(values)
        if self.vectors.shape[-1] != values.shape[-1]:
            raise SetupError(
                f"`edits` has vectors of width {self.vectors.shape[-1]} for the site '{self.point.site}' of block "
                f"{self.point.block}, whose activations have width {values.shape[-1]}."
            )
        vectors = to_device(self.vectors)
        if self.kind == "project":
            edited = values - xp.astype(values, vectors.dtype) @ vectors.T @ vectors
        else:
            edited = vectors[to_device(self.vector_indices)]
            if self.kind == "add":
                edited = values + to_device(self.strengths[:, None]) * edited
        return xp.astype(edited, values.dtype, copy=False)

    def apply_in_place(self, activations: DeviceArray, rows: Ints, to_device: _ToDevice) -> None:
        """Edit the contiguous [row, width] `activations`, given each entry's row."""
        head_rows = self._split_heads(activations)
        indices = to_device(rows * self.head_count + self.heads)
        head_rows[indices] = self.transform_entries(head_rows[indices], to_device)

    def _split_heads(self, activations: DeviceArray) -> DeviceArray:
        """Return a [row × head, head width] view of the [row, width] `activations`."""
        return activations.reshape(len(activations) * self.head_count, -1)


@dataclass(frozen=True)
class Variants:
    """A batch of variants.

    Attributes:
        prompts: [variant] The index of each variant's prompt.
        output_positions: [variant, output] The positions that are read, counted from the start.
        operations: The edits. Those at the same hook point are applied in this order.
    """

    prompts: Ints
    output_positions: Ints
    operations: Sequence[Operation] = ()

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, indices: Ints) -> "Variants":
        """Return the variants at the distinct `indices`, in that order."""
        first_index, end_index = indices.min(), indices.max() + 1
        new_indices = np.full(end_index - first_index, -1)
        new_indices[indices - first_index] = np.arange(len(indices))
        operations = []
        for operation in self.operations:
            start, end = np.searchsorted(operation.variants, [first_index, end_index])
            entry_variants = new_indices[operation.variants[start:end] - first_index]
            entries = np.flatnonzero(entry_variants >= 0)
            if len(entries):
                entries = entries[np.argsort(entry_variants[entries], kind="stable")]
                operations.append(replace(operation.select_entries(start + entries), variants=entry_variants[entries]))
        return Variants(self.prompts[indices], self.output_positions[indices], operations)

    def filter_entries(self, predicate: Callable[[Operation], Bools]) -> "Variants":
        """Return a copy with only the entries of each operation for which `predicate` gives True."""
        operations = [operation.select_entries(predicate(operation)) for operation in self.operations]
        return replace(self, operations=[operation for operation in operations if len(operation.variants)])

    def map_vectors(self, function: _ToDevice) -> "Variants":
        """Return a copy with `function` applied to each operation's `vectors`."""
        operations = [replace(operation, vectors=function(operation.vectors)) for operation in self.operations]
        return replace(self, operations=operations)

    def find_spans(self) -> tuple[Ints, Ints]:
        """Return each variant's first position that is edited or read, and the number from there to its last output."""
        starts = self.output_positions.min(axis=1)
        for operation in self.operations:
            np.minimum.at(starts, operation.variants, operation.positions)
        return starts, self.output_positions.max(axis=1) + 1 - starts

    def find_first_blocks(self, default: int) -> Ints:
        """Return the first block that each variant must run again, which is at most `default`."""
        first_blocks = np.full(len(self), default)
        for operation in self.operations:
            first_block = operation.point.block + (operation.point.site == "residual")
            first_blocks[operation.variants] = np.minimum(first_blocks[operation.variants], first_block)
        return first_blocks


def group_indices(*keys: Ints) -> list[Ints]:
    """Return the indices at which all `keys` are equal, for each distinct combination in lexicographic order."""
    order = np.lexsort(keys[::-1])
    is_boundary = np.diff(np.stack(keys)[:, order], axis=1).any(axis=0)
    return np.split(order, np.flatnonzero(is_boundary) + 1)
