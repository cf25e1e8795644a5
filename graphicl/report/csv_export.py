"""Export of results and tables as CSV."""

import pandas as pd

from graphicl.report.schema import Report


def tabulate_claims(report: Report) -> pd.DataFrame:
    """Return one row for each result in `report`, with its verdict, estimate, interval, region and control."""
    rows = []
    for result in report.claims:
        low, high = result.interval or (None, None)
        region_low, region_high = result.region or (None, None)
        rows.append(
            {
                "claim": result.label,
                "verdict": result.verdict.value,
                "estimate": result.estimate,
                "low": low,
                "high": high,
                "region_low": region_low,
                "region_high": region_high,
                "point_holds": result.point_holds,
                "paper": result.paper,
                "control": result.control.subject if result.control else None,
                "control_verdict": result.control.verdict.value if result.control else None,
                "reason": result.reason,
                "subject": report.subject.title,
            }
        )
    return pd.DataFrame(rows)


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV without its index, with text cells escaped against formula injection."""
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped_columns = {str(name): column.map(_escape_formula) for name, column in text_columns.items()}
    return table.assign(**escaped_columns).to_csv(index=False, lineterminator="\n")
