"""Tests of every built-in claim on a few members of each witness family. `make calibration` searches the families."""

import pytest
from hypothesis import strategies

from graphicl.errors import SetupError
from graphicl.evaluation.witness_runner import (
    EXPECTED_VERDICTS,
    WitnessRunner,
    build_member,
    format_member,
    group_by_family,
)
from graphicl.report.formatting import format_result
from graphicl.verdict import Verdict
from graphicl.witness import Family, linear_range, log_range
from tests.helpers.claim_cases import CASES, FAMILY_ROWS

ROWS_PER_FAMILY = group_by_family(FAMILY_ROWS)
# Draw at collection time, because Hypothesis also samples constants from whichever modules have been imported.
DRAWN_MEMBERS = [(rows, member) for rows in ROWS_PER_FAMILY for member in rows[0].family.draw_members(2, seed=0)]
EXAMPLE_MEMBERS = [(rows, member) for rows in ROWS_PER_FAMILY for member in rows[0].family.examples]


def format_test_id(value):
    """Return the description of a family's rows, or the parameters of a member."""
    return value[0].family.description if isinstance(value, list) else format_member(value)


@pytest.mark.parametrize(("rows", "member"), DRAWN_MEMBERS, ids=format_test_id)
def test_drawn_member_gets_no_wrong_verdict(rows, member):
    witness = build_member(rows[0].family, member)
    witness_runner = WitnessRunner()
    for family_row in rows:
        row = family_row.with_member(witness)
        result = witness_runner.evaluate_with_retry(row, seed=0)
        assert result.verdict in EXPECTED_VERDICTS[row.role], format_result(result)


@pytest.mark.parametrize(("rows", "member"), EXAMPLE_MEMBERS, ids=format_test_id)
def test_example_gets_no_wrong_verdict_and_is_supported_if_true(rows, member):
    witness = build_member(rows[0].family, member)
    witness_runner = WitnessRunner()
    for family_row in rows:
        for profile in ("quick", "thorough"):
            row = family_row.with_member(witness, profile)
            result = witness_runner.evaluate(row, seed=0)
            needs_support = family_row.is_true and profile == "thorough"
            expected_verdicts = {Verdict.SUPPORTED} if needs_support else EXPECTED_VERDICTS[row.role]
            assert result.verdict in expected_verdicts, format_result(result)


@pytest.mark.parametrize("claim_id", dict.fromkeys(case.initial_result.id for case in CASES))
def test_claim_has_a_true_and_a_false_family(claim_id):
    assert {row.is_true for row in FAMILY_ROWS if row.case.initial_result.id == claim_id} == {True, False}


def test_draws_are_distinct_seeded_and_within_their_ranges():
    family = Family.of("ranges", dict, offset=linear_range(-1, 1), scale=log_range(0.01, 100))
    members = family.draw_members(12, seed=0)
    assert 6 <= len({format_member(member) for member in members}) == len(members) <= 12
    assert members == family.draw_members(12, seed=0) != family.draw_members(12, seed=1)
    assert all(abs(member["offset"]) <= 1 and 0.01 <= member["scale"] <= 100 for member in members)


def test_family_with_one_member_draws_it_once():
    assert Family.of("constant", dict, gain=strategies.just(2)).draw_members(3, seed=0) == [{"gain": 2}]


def test_non_strategy_parameter_is_rejected():
    with pytest.raises(SetupError, match=r"`gain` of the family 'plain' is \[1, 2\]. Give a Hypothesis strategy"):
        Family.of("plain", dict, gain=[1, 2])
