"""Every built-in claim, with its witnesses and witness families."""

from graphicl.evaluation.cases import collect_cases
from graphicl.evaluation.witness_runner import list_family_rows, list_rows

PAPERS = ("graph_learning", "manifold_steering", "mountain_car")
CASES = [case for paper in PAPERS for case in collect_cases(f"graphicl.claims.{paper}")]
CASES_BY_LABEL = {case.initial_result.label: case for case in CASES}
WITNESS_ROWS = list_rows(CASES, CASES)
FAMILY_ROWS = list_family_rows(CASES, CASES)
