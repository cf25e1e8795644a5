"""Copies cached results, so that a caller that mutates one cannot affect a later verdict."""

import copy
import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from array_api_compat import is_torch_array


def copy_result(result: Any) -> Any:
    """Return `result` with its tables, arrays, containers and dataclasses copied. Other objects are shared."""
    if isinstance(result, pd.DataFrame | pd.Series | np.ndarray | set):
        return copy.deepcopy(result)
    if is_torch_array(result):
        return result.clone()
    if isinstance(result, dict):
        duplicate = copy.copy(result)
        duplicate.update({key: copy_result(value) for key, value in result.items()})
        return duplicate
    if type(result) in (list, tuple):
        return type(result)(map(copy_result, result))
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(map(copy_result, result))
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        instance = copy.copy(result)
        for name in getattr(result, "__dict__", None) or getattr(result, "__slots__", ()):
            object.__setattr__(instance, name, copy_result(getattr(result, name)))
        return instance
    return result
