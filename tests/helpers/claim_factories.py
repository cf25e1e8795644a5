"""Builds the source of claims with a fixed estimate, and reads their reports, for tests of the plugin."""

import json

CLAIM_MODULE_HEADER = """
import pytest
from graphicl.errors import MeasurementError
from graphicl.estimators.estimate import Estimate
from graphicl.plugin import claim, requires
from graphicl.verdict import Above

def near(value, half_width=1):
    return Estimate(value, (value - half_width, value + half_width), 8, "walks")
"""


def build_claim_source(name, value, decorators="", half_width=1, region="Above(0)", claim_options=""):
    """Return the source of the claim `made.NAME`, whose interval is `value` ± `half_width`.

    `claim_options` is the source of extra keyword arguments for `@claim`.
    """
    function_source = f"def test_{name}(expect):\n    expect(near({value}, {half_width}), {region})"
    return f'\n@claim("made.{name}", paper=7, control=None, {claim_options})\n{decorators}\n{function_source}\n'


def read_reports(pytester):
    """Return every report.json as a dict, sorted by path. Raise ValueError on NaN or Infinity."""

    def reject_constant(constant):
        """Raise ValueError for the non-standard JSON `constant`: NaN, Infinity or -Infinity."""
        raise ValueError(constant)

    return [
        json.loads(path.read_text(), parse_constant=reject_constant)
        for path in sorted(pytester.path.glob("reports/runs/*/report.json"))
    ]


def read_verdicts(pytester):
    """Return the first report's verdicts by claim id."""
    return {claim["id"]: claim["verdict"] for claim in read_reports(pytester)[0]["claims"]}
