"""Store keys: SHA-256 digests of plain values and arrays."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

_format_dtype = cache(str)  # numpy formats a dtype in Python, which takes longer than hashing a small array.


def compute_digest(*values: object) -> str:
    """Return the hexadecimal SHA-256 digest of `values`.

    Raises:
        TypeError: If a value is not None, a scalar, an array, or a dataclass, mapping, list or tuple of these.
    """
    hasher = hashlib.sha256()
    _serialize_value(values, hasher.update)
    return hasher.hexdigest()


def _serialize_value(value: object, write: Callable[[bytes | memoryview], object]) -> None:
    """Pass a canonical byte encoding of `value` to `write`, in parts. A mapping's order does not affect it."""
    if isinstance(value, np.ndarray):
        write(f"{_format_dtype(value.dtype)}{value.shape}".encode())
        write(np.ascontiguousarray(value).reshape(-1).data)
    elif hasattr(type(value), "get_key_parts"):
        _serialize_value(value.get_key_parts(), write)  # type: ignore[attr-defined]
    elif dataclasses.is_dataclass(value):
        _serialize_value({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, write)
    elif isinstance(value, np.generic):
        _serialize_value(value.item(), write)
    elif value is None or isinstance(value, (str, int, float)):
        write(f"{value!r},".encode())
    elif isinstance(value, (list, tuple)):
        write(f"[{len(value)}:".encode())
        for item in value:
            _serialize_value(item, write)
    elif isinstance(value, Mapping):
        _serialize_value(sorted(value.items(), key=lambda item: item[0]), write)
    else:
        raise TypeError(f"A {type(value).__name__} cannot be part of a store key. Use an array or a dataclass.")
