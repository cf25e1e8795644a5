"""Converts indices and vectors, given as numbers, sequences, arrays or tensors."""

import reprlib
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from graphicl.common.arrays import Floats, Ints
from graphicl.errors import SetupError


def convert_tensors(value: Any) -> Any:
    """Return `value` with each torch tensor in it, of any dtype and device, replaced by a numpy array."""
    if is_torch_array(value):
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if isinstance(value, list | tuple) and not all(type(item) in (int, float) for item in value):
        return list(map(convert_tensors, value))
    return value


def _parse_numbers(value: Any, argument: str, dtype_kinds: str, description: str) -> np.ndarray:
    """Return `value` as a non-empty array whose dtype is one of `dtype_kinds`, or raise SetupError."""
    try:
        array = np.atleast_1d(convert_tensors(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise SetupError(
            f"`{argument}` must be {description}, in lists of equal length; got {reprlib.repr(value)}."
        ) from error
    if not array.size or array.dtype.kind not in dtype_kinds:
        raise SetupError(f"`{argument}` must be one or more {description}; got {reprlib.repr(value)}.")
    return array


def parse_integers(value: Any, argument: str) -> Ints:
    """Return `value` as an integer array with at least one dimension. `argument` names it in any SetupError."""
    return _parse_numbers(value, argument, "iu", "integers").astype(np.int64)


def parse_indices(value: Any, count: int, argument: str, allow_negative: bool = True) -> Ints:
    """Return `value` as a 1-D array of indices in range(`count`). A negative index counts from the end."""
    indices = parse_integers(value, argument)
    if indices.ndim != 1:
        raise SetupError(f"`{argument}` must be 1-D; got shape {indices.shape}.")
    min_index = -count if allow_negative else 0
    invalid = indices[(indices >= count) | (indices < min_index)]
    if invalid.size:
        raise SetupError(f"`{argument}` has {invalid[0]}, which is out of range. Use 0 to {count - 1}.")
    return indices % count


def parse_index_lists(value: Any, counts: Ints, argument: str) -> Ints:
    """Return each prompt's non-negative indices, [prompt, index], padded with -1 where a prompt has fewer.

    Args:
        value: An index, a list of indices, one list for each prompt, or "all". A negative index counts from the end.
        counts: [prompt] The number of valid indices.
        argument: The name of `value` in any SetupError.
    """
    if isinstance(value, str) and value == "all":
        indices = np.arange(counts.max())
        return np.where(indices < counts[:, None], indices, -1)
    value = convert_tensors(value)
    if isinstance(value, list | tuple) and len(value) == len(counts) and all(np.ndim(row) == 1 for row in value):
        padded = np.full((len(counts), max(map(len, value))), -1)
        for padded_row, row, count in zip(padded, value, counts, strict=True):
            padded_row[: len(row)] = parse_indices(row, count, argument) if len(row) else []
        return padded
    rows = broadcast_to_prompts(parse_integers(value, argument), len(counts), argument)
    is_invalid = ((rows >= counts[:, None]) | (rows < -counts[:, None])).any(axis=1)
    if is_invalid.any():
        parse_indices(rows[is_invalid][0], counts[is_invalid][0], argument)
    non_negative_rows: Ints = rows % counts[:, None]
    return non_negative_rows


def parse_positions(positions: Any, prompt_lengths: Ints, argument: str = "positions") -> Ints:
    """Return the [prompt, position] non-negative positions to read, from any form that `parse_index_lists` takes.

    With "all", a shorter prompt's last position is repeated.
    """
    indices = parse_index_lists(positions, prompt_lengths, argument)
    if isinstance(positions, str):
        return np.where(indices < 0, prompt_lengths[:, None] - 1, indices)
    if not indices.size or indices.min() < 0:
        raise SetupError(f"`{argument}` must be integers, in lists of equal length; got {reprlib.repr(positions)}.")
    return indices


def parse_floats(value: Any, argument: str) -> Floats:
    """Return `value` as a float32 array with at least one dimension. `argument` names it in any SetupError."""
    return _parse_numbers(value, argument, "biuf", "real numbers").astype(np.float32, copy=False)


def parse_per_prompt_numbers(value: Any, prompt_count: int, argument: str) -> Floats:
    """Return [prompt] finite numbers, from one number for all prompts or one for each."""
    numbers = parse_floats(value, argument)
    if numbers.shape not in ((1,), (prompt_count,)) or not np.isfinite(numbers).all():
        raise SetupError(
            f"`{argument}` is {reprlib.repr(value)}. Give a finite number, or one for each of {prompt_count} prompts."
        )
    return np.broadcast_to(numbers, prompt_count)


def parse_vectors(value: Any, prompt_count: int, argument: str) -> Floats:
    """Return [prompt, width] finite numbers, from one vector for all prompts or one for each."""
    vectors = parse_floats(value, argument)
    if not np.isfinite(vectors).all():
        raise SetupError(f"`{argument}` has a number that is not finite. Check how it was computed.")
    return broadcast_to_prompts(vectors, prompt_count, argument)


def broadcast_to_prompts(array: np.ndarray, prompt_count: int, argument: str) -> np.ndarray:
    """Return a [prompt, n] view of `array`, which is [n] or [prompt, n]."""
    if array.ndim != 1 and array.shape[:-1] != (prompt_count,):
        raise SetupError(
            f"`{argument}` has shape {array.shape}. Give one list, or one for each of {prompt_count} prompts."
        )
    return np.broadcast_to(array, (prompt_count, array.shape[-1]))
