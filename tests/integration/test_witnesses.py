"""Tests of every built-in claim on its witnesses, which are subjects with a known ground truth."""

import pytest

from graphicl.evaluation.witness_runner import EXPECTED_VERDICTS, WitnessRunner
from graphicl.report.formatting import format_result
from tests.helpers.claim_cases import CASES, WITNESS_ROWS

CASES_BY_ID = {case.initial_result.id: case for case in CASES}


@pytest.fixture(scope="module")
def witness_runner():
    """Return one runner for the module, so that each witness is measured once."""
    return WitnessRunner()


@pytest.mark.parametrize("row", WITNESS_ROWS, ids=str)
def test_witness_gets_an_expected_verdict(row, witness_runner):
    result = witness_runner.evaluate_with_retry(row, 0)
    assert result.verdict in EXPECTED_VERDICTS[row.role], format_result(result)


@pytest.mark.parametrize("claim_id", CASES_BY_ID)
def test_claim_has_true_false_and_nearest_false_witnesses(claim_id):
    roles = {row.role for row in WITNESS_ROWS if row.case.initial_result.id == claim_id}
    assert "true" in roles
    assert ("false" in roles) != (claim_id == "behaviour.per-graph-beats-shared"), (
        "nested models are never contradicted"
    )
    assert roles & {"nearest", "fooled_by"}


@pytest.mark.parametrize("claim_id", CASES_BY_ID)
def test_caveat_names_the_partner_claim_of_each_fooled_by_witness(claim_id):
    initial_result = CASES_BY_ID[claim_id].initial_result
    partner_ids = set(CASES_BY_ID[claim_id].witnesses["fooled_by"].values())
    assert min(len(initial_result.statement.split()), len(initial_result.caveat.split())) >= 6
    assert partner_ids <= set(CASES_BY_ID)
    assert [partner_id for partner_id in partner_ids if partner_id not in initial_result.caveat] == []
