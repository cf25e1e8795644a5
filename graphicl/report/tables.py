"""Serialization of the small tidy tables that figures are drawn from. They are saved so a report can be redrawn."""

from typing import Any

import numpy as np
import pandas as pd


def serialize_table(table: pd.DataFrame) -> dict[str, list[Any]]:
    """Return the values of `table` by column, with None for NaN and infinity, which strict JSON cannot represent."""
    return {
        str(name): [None if pd.isna(value) or value in (np.inf, -np.inf) else value for value in column.tolist()]
        for name, column in table.items()
    }


def deserialize_table(columns: dict[str, list[Any]]) -> pd.DataFrame:
    """Return the DataFrame for `columns` from `serialize_table`, with NaN for None."""
    return pd.DataFrame(
        {name: [np.nan if value is None else value for value in values] for name, values in columns.items()}
    )
