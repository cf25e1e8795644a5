"""Reduces a study's experiments to the tidy tables that are saved with its report."""

import re
from collections.abc import Sequence

import pandas as pd
from pydantic_core import to_json

from graphicl.common.copying import copy_result
from graphicl.execution.study import Study
from graphicl.figures import Tables
from graphicl.registry import convert_to_kebab_case, get_required_parameters
from graphicl.report.tables import serialize_table


def build_tables(studies: Sequence[Study]) -> tuple[Tables, list[str]]:
    """Call the `table` function of each experiment that has been run.

    Args:
        studies: The studies whose results are used. If several have run an experiment, the last takes precedence.

    Returns:
        The tables, named in kebab case with the experiment's parameter values as a suffix, and a message for each
        experiment whose table could not be built.
    """
    tables: Tables = {}
    error_messages = []
    latest_results = {key: (study, result) for study in studies for key, result in study.results.items()}
    for (experiment, values), (study, result) in latest_results.items():
        if experiment.table is None:
            continue
        parameters = dict(zip(experiment.parameters, values, strict=True))
        suffix = "".join("-" + re.sub(r"[^\w-]", "_", str(value)) for value in values)
        try:
            arguments = {
                name: study.resolve_argument(name, experiment, parameters)
                for name in get_required_parameters(experiment.table)[1:]
            }
            output = experiment.table(copy_result(result), **arguments)
            tables_by_name = output if isinstance(output, dict) else {experiment.name: output}
            for name, table in tables_by_name.items():
                tables[convert_to_kebab_case(name) + suffix] = _normalize_table(name, table)
        except Exception as error:  # A failed table must not prevent the run's report from being saved.
            error_messages.append(f"There is no figure for {' '.join(map(str, [experiment.name, *values]))}: {error}")
    return tables, error_messages


def _normalize_table(name: str, table: object) -> pd.DataFrame:
    """Return `table` as a DataFrame with any named index moved into columns, since only columns are saved.

    Raises:
        TypeError: If `table` is not a DataFrame or a Series, or `name` is reserved or unsafe as a file name.
    """
    if not (isinstance(table, pd.DataFrame | pd.Series) and re.fullmatch(r"[\w-]+", name) and name != "claims"):
        raise TypeError(f"'{name}' is no DataFrame with a plain name of its own. Give the experiment a `table`")
    frame = pd.DataFrame(table.reset_index() if any(table.index.names) else table)
    to_json(serialize_table(frame.head()))  # Fail here on unserializable values, and not when the whole run is saved.
    return frame
