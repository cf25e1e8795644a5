"""Formatting of the numbers and sentences that all report formats share."""

import shlex
from collections.abc import Iterable, Sequence

from graphicl.estimators.estimate import CONFIDENCE_LEVEL
from graphicl.models import INDUCTION
from graphicl.models.reference import CIRCUIT_NOTE, SCRIPTED_NOTE
from graphicl.registry import get_registry
from graphicl.report.schema import Report, SubjectRecord
from graphicl.results import Look, Result
from graphicl.verdict import LOOK_GROWTHS, LOOK_LEVEL, Verdict

# The legend's text for each status that `format_control` returns.
CONTROL_STATUS_DESCRIPTIONS = {
    "passes": "is supported",
    "may pass": "is inconclusive with its estimate in the region, which the papers would count as a pass",
    "may fail": "is inconclusive with its estimate outside the region",
    "fails": "is contradicted",
    "n/a": "means that the claim does not apply to it",
    "error": "means that its measurement broke",
}


def format_number(value: float | str | None) -> str:
    """Format `value` to about three significant figures, in about seven characters at most.

    A string is returned unchanged, and None gives "".
    """
    if value is None or isinstance(value, str):
        return value or ""
    if value == 0 or 0.01 <= abs(value) < 99_999.5:
        return f"{value:.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def format_interval(result: Result) -> str:
    """Return the interval of `result` as "low, high", or "" if it has none."""
    return ", ".join(map(format_number, result.interval)) if result.interval else ""


def format_estimate(result: Result) -> str:
    """Return "estimate [low, high]", or only the estimate if `result` has no interval."""
    estimate = format_number(result.estimate)
    return f"{estimate} [{format_interval(result)}]" if result.interval else estimate


def format_result(result: Result) -> str:
    """Return one line with the label and verdict of `result`, and the numbers or the reason behind the verdict."""
    if result.estimate is None:
        return f"{result.label}: {result.verdict}: {result.reason}"
    parts = [f"estimate {format_number(result.estimate)}"]
    if result.interval:
        parts.append(f"interval [{format_interval(result)}]")
    parts.append(f"region {result.bounds}")
    if result.paper is not None:
        parts.append(f"paper {format_number(result.paper)}")
    line = f"{result.label}: {result.verdict}: {', '.join(parts)}"
    return f"{line}; {result.reason}" if result.reason else line


def format_control(result: Result) -> str:
    """Return the status of the result's control: a key of CONTROL_STATUS_DESCRIPTIONS, or "" if none was run.

    Reports call the control a "null model", because the steering experiments have controls of their own.
    """
    if result.control is None:
        return ""
    if result.control.verdict is Verdict.INCONCLUSIVE:
        return "may pass" if result.control.point_holds else "may fail"
    statuses = {Verdict.SUPPORTED: "passes", Verdict.CONTRADICTED: "fails", Verdict.NOT_APPLICABLE: "n/a"}
    return statuses.get(result.control.verdict, "error")


def describe_control(subject: str) -> str:
    """Return a noun phrase for the control named `subject`, or the name itself if it has no description."""
    if control := get_registry().controls.get(subject):
        return control.description
    return "an induction circuit" if subject == INDUCTION else subject


def format_control_legend(results: Iterable[Result]) -> str:
    """Return a sentence that defines the control statuses that occur in `results`, or "" if none occurs."""
    used_statuses = set(map(format_control, results))
    definitions = "; ".join(
        f'"{status}" {description}'
        for status, description in CONTROL_STATUS_DESCRIPTIONS.items()
        if status in used_statuses
    )
    return f"On the null model, {definitions}." if definitions else ""


def format_control_note(report: Report) -> str:
    """Return a sentence for each control, with the number of supported results that it was measured on and passes."""
    supported_results = [result for result in report.claims if result.verdict is Verdict.SUPPORTED]
    notes = []
    for subject in (INDUCTION, *sorted(get_registry().controls)):
        statuses = [
            format_control(result)
            for result in supported_results
            if result.control and result.control.subject == subject and result.control.estimate is not None
        ]
        if statuses:
            notes.append(
                f"{describe_control(subject).capitalize()} was measured on {len(statuses)} of the supported results, "
                f"and passes {statuses.count('passes')} of those."
            )
    return " ".join(notes)


def format_level(report: Report) -> str:
    """Return the highest confidence level of the report's intervals, as a percentage. --decide raises the level."""
    level = max((result.level for result in report.claims), default=CONFIDENCE_LEVEL)
    return f"{level:.0%}"


def format_conditions(subject: SubjectRecord, profile: str, seed: int) -> str:
    """Return a run's device, dtype, engine, profile name and seed on one line."""
    return f"{subject.device}, {subject.dtype}, engine {subject.engine}, profile {profile}, seed {seed}"


def format_tally(report: Report) -> str:
    """Return the number of results with each verdict, such as "3 supported, 1 contradicted"."""
    return ", ".join(f"{count} {verdict}" for verdict, count in report.verdict_counts.items())


def list_substitutions(substituted_words: dict[str, str]) -> list[str]:
    """Return one note that lists each original word with its replacement, or no note if there are none."""
    if not substituted_words:
        return []
    substitutions = ", ".join(f"{word} → {replacement}" for word, replacement in substituted_words.items())
    return [f"Words that are not single tokens were replaced: {substitutions}"]


def list_protocol_changes(report: Report) -> list[str]:
    """Return the run's deviations from the protocol, including word substitutions and an engine fallback."""
    changes = [*report.changes, *list_substitutions(report.substituted_words)]
    if report.subject.fallback:
        changes.append(f"The engine is {report.subject.engine}, because {report.subject.fallback}")
    return changes


def list_warnings(report: Report) -> list[str]:
    """Return the warnings to show before any verdict: that the subject is synthetic, or the profile is too small."""
    warnings = [change for change in report.changes if change in (SCRIPTED_NOTE, CIRCUIT_NOTE)]
    if report.profile_name == "smoke":
        warnings.append("The profile smoke is for tests, and too small for verdicts that anyone should quote")
    return warnings


def format_looks(looks: list[Look], token_budget: int) -> str:
    """Return a note on the tokens that --decide spent on the `looks` after the first, and on its confidence level."""
    token_count = sum(look.tokens for look in looks)
    return (
        f"--decide spent {token_count:,} of {token_budget:,} tokens (further looks: {len(looks)}). Each interval is at "
        f"{LOOK_LEVEL:.0%}, so that a claim's {len(LOOK_GROWTHS)} possible looks together keep 95%"
    )


def list_next_steps(results: Sequence[Result]) -> list[str]:
    """Return lines with the options that would decide each inconclusive result, or the reason why none would."""
    inconclusive_results = [result for result in results if result.verdict is Verdict.INCONCLUSIVE]
    lines = [f"  {shlex.join(result.advice)}" for result in inconclusive_results if result.advice]
    if lines:
        lines.insert(0, "To decide one, add its line to the command. The number is the tokens that it may cost:")
    undecidable_by_reason: dict[str, list[Result]] = {}
    for result in inconclusive_results:
        if not result.advice:
            undecidable_by_reason.setdefault(result.reason or "", []).append(result)
    for reason, group in undecidable_by_reason.items():
        names = dict.fromkeys(result.label if len(group) < 8 else result.id for result in group)
        lines.append(f"{', '.join(names)}: {reason}")
    return lines


def group_by_reason(results: Sequence[Result]) -> dict[str, list[str]]:
    """Return the labels of the `results` that have no estimate, grouped by "verdict: reason"."""
    labels_by_reason: dict[str, list[str]] = {}
    for result in results:
        if result.estimate is None:
            labels_by_reason.setdefault(f"{result.verdict}: {result.reason}", []).append(result.label)
    return labels_by_reason


def format_reason(result: Result) -> str:
    """Return the reason of `result` as a full sentence, or "" if it has none."""
    if not result.reason:
        return ""
    prefixes = {Verdict.NOT_APPLICABLE: "It does not apply, because", Verdict.ERROR: "The measurement broke:"}
    prefix = prefixes.get(result.verdict, "It is inconclusive:")
    return f"{prefix} {result.reason.removesuffix('.')}."


def format_notes(result: Result) -> str:
    """Return sentences on the sample size, the details and the control of `result`."""
    notes = []
    if result.units:
        growth_note = f", at {result.growth} times the profile's size" if result.growth > 1 else ""
        notes.append(f"Over {result.units}{growth_note}")
    notes += [f"{name[:1].upper()}{name[1:]}: {format_number(value)}" for name, value in result.details.items()]
    if control := result.control:
        if control.estimate is None:
            outcome = f"{control.verdict}, as {control.reason}"
        else:
            outcome = f"{format_number(control.estimate)}, {control.verdict}"
        notes.append(f"On {describe_control(control.subject)}: {outcome}")
    return " ".join(f"{note.removesuffix('.')}." for note in notes)


def format_command(report: Report) -> str:
    """Return the shell command that repeats the run."""
    return shlex.join(report.command)


def format_decide_command(report: Report, result: Result) -> str:
    """Return the shell command that would probably decide `result`, or only its options if the run has no command.

    The options in `result.advice` replace the command's -k and --decide options.
    """
    selection_indices = set()
    for index, argument in enumerate(report.command):
        if argument == "-k":
            selection_indices |= {index, index + 1}
    arguments = [
        argument
        for index, argument in enumerate(report.command)
        if index not in selection_indices and not argument.startswith("--decide=")
    ]
    return shlex.join([*arguments, *result.advice])


def format_provenance(report: Report) -> str:
    """Return sentences with the run's date, the subject's revision, the hardware and the library versions."""
    date_note = f"Run on {report.date.replace('T', ' at ').removesuffix('Z')} UTC. " if report.date else ""
    versions = dict(report.versions)
    if report.commit:
        versions["graphicl"] = f"{versions.get('graphicl', '')} at commit {report.commit}"
    libraries = ", ".join(f"{library} {version}" for library, version in versions.items())
    subject = report.subject
    return f"{date_note}The subject's revision is {subject.revision}, on {subject.hardware}. {libraries}."


def format_cost(report: Report) -> str:
    """Return a sentence with the run's prompt, token and edit counts, and its durations."""
    cost = report.cost
    return (
        f"Measured {cost.prompts:,} prompts, {cost.tokens:,} tokens and {cost.replays:,} edits in "
        f"{cost.model_seconds:.0f} s, of {cost.total_seconds:.0f} s in all."
    )


def format_duration(seconds: float) -> str:
    """Return a duration in seconds if under 100 seconds, in minutes if under 100 minutes, and otherwise in hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:.1f} hours"
