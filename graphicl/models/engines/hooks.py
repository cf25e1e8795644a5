"""Builds the forward hooks that edit and record activations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from graphicl.common.arrays import Ints
from graphicl.models.runtime.devices import to_device
from graphicl.models.runtime.hooked_model import Hook, Hooks
from graphicl.models.variants import HookPoint, Operation


def create_editing_hooks(operations: Iterable[Operation], find_rows: Callable[[Operation], Ints]) -> Hooks:
    """Return hooks that apply `operations`. `find_rows` gives the row, in the pass, of each entry of one."""
    operations_by_point: dict[HookPoint, list[Operation]] = {}
    for operation in operations:
        operations_by_point.setdefault(operation.point, []).append(operation)

    def apply_operations(point: HookPoint, activations: Tensor) -> Tensor:
        """Return a copy of `activations` with the operations at `point` applied."""
        edited = activations.clone(memory_format=torch.contiguous_format)
        for operation in operations_by_point[point]:
            operation.apply_in_place(edited, find_rows(operation), partial(to_device, device=edited.device))
        return edited

    return {point: partial(apply_operations, point) for point in operations_by_point}


def create_recording_hooks(points: Sequence[HookPoint], rows: Tensor) -> tuple[Hooks, dict[HookPoint, Tensor]]:
    """Return hooks that record `rows` at `points`, and the dict that a pass fills with [*rows.shape, width] tensors."""
    recorded: dict[HookPoint, Tensor] = {}

    def record_rows(point: HookPoint, activations: Tensor) -> Tensor:
        """Record the requested rows of `activations` under `point`, and return them all unchanged."""
        recorded[point] = activations[rows.to(activations.device)]
        return activations

    return {point: partial(record_rows, point) for point in points}, recorded


def chain_hooks(first: Hooks, second: Hooks) -> Hooks:
    """Return the hooks of both, with those of `first` applied first where they share a hook point."""

    def apply_both(first_hook: Hook, second_hook: Hook, activations: Tensor) -> Tensor:
        """Return `activations` after `first_hook` and then `second_hook`."""
        return second_hook(first_hook(activations))

    shared = {point: partial(apply_both, first[point], second[point]) for point in first.keys() & second.keys()}
    return {**first, **second, **shared}
