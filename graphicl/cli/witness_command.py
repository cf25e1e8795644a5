"""`graphicl witness`: checks that each claim gives the expected verdict on its witnesses."""

from collections.abc import Iterator

from graphicl.cli.collection import Selection
from graphicl.errors import SetupError
from graphicl.evaluation.witness_runner import (
    EXPECTED_VERDICTS,
    WitnessRow,
    WitnessRunner,
    build_member,
    group_by_family,
    list_family_rows,
    list_rows,
)
from graphicl.report import formatting


def _generate_row_batches(selection: Selection, seed: int, member_count: int) -> Iterator[list[WitnessRow]]:
    """Yield the rows of the single witnesses, and then those of each member of each family."""
    yield list_rows(selection.cases, selection.collected_cases)
    for rows in group_by_family(list_family_rows(selection.cases, selection.collected_cases)):
        family = rows[0].family
        for member in [*family.examples, *family.draw_members(member_count, seed)]:
            witness = build_member(family, member)
            yield [row.with_member(witness) for row in rows]


def count_wrong_verdicts(selection: Selection, seed: int, member_count: int) -> int:
    """Print each claim's verdict on each of its witnesses, and return the number of wrong verdicts.

    Args:
        selection: The claims.
        seed: The seed for the measurements and for drawing family members.
        member_count: The number of members to draw from each witness family, in addition to its examples.

    Raises:
        SetupError: If no selected claim has a witness.
    """
    row_count = 0
    wrong_count = 0
    for rows in _generate_row_batches(selection, seed, member_count):
        witness_runner = WitnessRunner(selection.plugins)
        for row in rows:
            result = witness_runner.evaluate_with_retry(row, seed)
            if result.verdict in EXPECTED_VERDICTS[row.role]:
                print(f"right  {row}: {result.verdict}")
            else:
                print(f"WRONG  {row}\n       {formatting.format_result(result)}")
                wrong_count += 1
        row_count += len(rows)
    if not row_count:
        raise SetupError("None of the selected claims has a witness. Put @witnesses(...) above one.")
    print(f"{row_count - wrong_count} of {row_count} verdicts are right")
    return wrong_count
