"""Lists the expected verdict of each claim on its witnesses and witness families, and evaluates them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.results import Result
from graphicl.store.memory import MemoryStore
from graphicl.verdict import Verdict
from graphicl.witness import WITNESS_PROFILE, Family, Member, StudyFactory, Witness

_UNDECIDED_VERDICTS = {Verdict.INCONCLUSIVE, Verdict.NOT_APPLICABLE}
_UNSUPPORTED_VERDICTS = {Verdict.CONTRADICTED, *_UNDECIDED_VERDICTS}
EXPECTED_VERDICTS = {
    "true": {Verdict.SUPPORTED},
    "false": {Verdict.CONTRADICTED},
    "nearest": _UNSUPPORTED_VERDICTS,
    "fooled_by": {Verdict.SUPPORTED},
    "partner": _UNSUPPORTED_VERDICTS,  # The stricter claim, on a witness in the `fooled_by` of the paper's claim.
    "true member": {Verdict.SUPPORTED, *_UNDECIDED_VERDICTS},
    "false member": _UNSUPPORTED_VERDICTS,
}


@dataclass(frozen=True)
class WitnessRow:
    """One claim on one witness.

    Attributes:
        case: The claim.
        witness: The subject.
        role: The witness's role for the claim, which is a key of `EXPECTED_VERDICTS`.
        profile: The name of the profile to run under.
    """

    case: ClaimCase
    witness: Witness
    role: str
    profile: str = WITNESS_PROFILE

    def __str__(self) -> str:
        return f"{self.case.initial_result.label} {self.role}: {self.witness.description}"


@dataclass(frozen=True)
class FamilyRow:
    """One claim on one witness family. `is_true` says whether the claim holds for the family's members."""

    case: ClaimCase
    family: Family
    is_true: bool

    def __str__(self) -> str:
        role = "true" if self.is_true else "false"
        return f"{self.case.initial_result.label} {role} family: {self.family.description}"

    def with_member(self, witness: Witness, profile: str | None = None) -> WitnessRow:
        """Return the row for one member's `witness`, under `profile` or else the family's cheapest."""
        role = "true member" if self.is_true else "false member"
        return WitnessRow(self.case, witness, role, profile or self.family.profiles[0])


def build_member(family: Family, member: Member) -> Witness:
    """Return the witness for `member`, described by its family and its parameters."""
    return replace(family.build(**member), description=f"{family.description} ({format_member(member)})")


def format_member(member: Member) -> str:
    """Return a member's parameters as they would be written in a call."""
    return ", ".join(f"{name}={value!r}" for name, value in sorted(member.items()))


def _list_declarations(
    cases: Sequence[ClaimCase], all_cases: Sequence[ClaimCase]
) -> Iterator[tuple[ClaimCase, Witness | Family, str]]:
    """Yield (claim, witness or family, role). The stricter claims of `fooled_by` are looked up in `all_cases`."""
    for case in cases:
        for role, subjects in case.witnesses.items():
            for subject in subjects:
                if not subject.applies_to(case.params):
                    continue
                yield case, subject, role
                if role != "fooled_by":
                    continue
                for partner in all_cases:
                    if partner.initial_result.id == subjects[subject] and subject.applies_to(partner.params):
                        yield partner, subject, "partner"


def list_rows(cases: Sequence[ClaimCase], all_cases: Sequence[ClaimCase]) -> list[WitnessRow]:
    """Return a row for each single witness of the `cases`, and for the stricter claims in `all_cases`."""
    declarations = _list_declarations(cases, all_cases)
    rows = (WitnessRow(case, subject, role) for case, subject, role in declarations if isinstance(subject, Witness))
    return list({str(row): row for row in rows}.values())


def list_family_rows(cases: Sequence[ClaimCase], all_cases: Sequence[ClaimCase]) -> list[FamilyRow]:
    """Return a row for each witness family of the `cases`.

    A `fooled_by` family has a row only for the stricter claim, which is looked up in `all_cases`.
    """
    rows = (
        FamilyRow(case, subject, is_true=role == "true")
        for case, subject, role in _list_declarations(cases, all_cases)
        if isinstance(subject, Family) and role != "fooled_by"
    )
    return list({str(row): row for row in rows}.values())


def group_by_family(rows: Sequence[FamilyRow]) -> list[list[FamilyRow]]:
    """Return the `rows` in groups that have the same members, so that each member is measured once."""
    groups: dict[object, list[FamilyRow]] = {}
    for row in rows:
        groups.setdefault((id(row.family.members), row.family.description), []).append(row)
    return list(groups.values())


class WitnessRunner:
    """Evaluates claims on witnesses, with one cached study for each witness, profile and seed."""

    def __init__(self, plugins: Collection[object] = ()) -> None:
        self._plugins = plugins
        self._evaluators: dict[tuple[StudyFactory, str, str, int], ClaimEvaluator] = {}

    def evaluate(self, row: WitnessRow, seed: int) -> Result:
        """Return the claim's result on the row's witness."""
        key = (row.witness.study_factory, repr(row.witness.sizes), row.profile, seed)
        if key not in self._evaluators:
            study = row.witness.open(seed, MemoryStore(), row.profile)
            self._evaluators[key] = ClaimEvaluator(study, self._plugins)
        return self._evaluators[key].evaluate(row.case)

    def evaluate_with_retry(self, row: WitnessRow, seed: int) -> Result:
        """Return the result at `seed`, or at the next seed if an unexpected verdict may be due to chance.

        A subject on the threshold gets a wrong verdict for one seed in 40. Any member of a family may be on the
        threshold, as may any single witness whose only requirement is not to be supported.
        """
        result = self.evaluate(row, seed)
        expected = EXPECTED_VERDICTS[row.role]
        is_retryable = result.verdict.is_decided and result.verdict not in expected and len(expected) > 1
        return self.evaluate(row, seed + 1) if is_retryable else result
