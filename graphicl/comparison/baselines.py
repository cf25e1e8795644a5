"""Lookup and saving of baselines.

A baseline is identified by its model and by its profile's content, regardless of how either is spelt.
"""

import math
from importlib.resources import files
from pathlib import Path

from graphicl.common.files import lock_path, write_file
from graphicl.profile.loader import BUILT_IN_PROFILES
from graphicl.report.schema import Report, SubjectRecord, slugify_name
from graphicl.results import Result
from graphicl.store.keys import compute_digest
from graphicl.verdict import Verdict


def get_baseline_path(root: Path, subject: str, profile: str) -> Path:
    """Return the default path, under the project `root`, of the baseline for a subject name and a profile name."""
    return root / "reports" / "baselines" / f"{slugify_name(subject)}.{slugify_name(profile)}.json"


def _get_shipped_directory() -> Path:
    """Return the directory of the baselines that are installed with graphicl."""
    return Path(str(files("graphicl.baselines")))


def is_same_subject(first: SubjectRecord, second: SubjectRecord, root: Path) -> bool:
    """Return whether two records name the same subject.

    Local subjects match if their directories, resolved against `root`, are equal, whatever their current contents.
    Hub subjects match if they have the same repository, and either the same commit or the same branch.
    """
    if first.directory is not None or second.directory is not None:
        return _resolve_directory(first, root) == _resolve_directory(second, root)
    first_repository, _, first_branch = first.name.partition("@")
    second_repository, _, second_branch = second.name.partition("@")
    is_same_branch = (first_branch or "main") == (second_branch or "main")
    is_same_repository = first_repository.lower() == second_repository.lower()
    return is_same_repository and (first.revision == second.revision or is_same_branch)


def _resolve_directory(subject: SubjectRecord, root: Path) -> Path | str | None:
    """Return the absolute directory of a local `subject`, or a false value if it has none."""
    return subject.directory and (root / Path(subject.directory).expanduser()).resolve()


def list_differing_sections(first: Report, second: Report) -> list[str]:
    """Return the names of the profile sections that both reports have, with different values.

    A built-in profile counts as equal to itself across releases, because a claim's revision already records any change
    in what the claim measures.
    """
    if first.profile_name == second.profile_name and first.profile_name in BUILT_IN_PROFILES:
        return []
    return [section for section, values in first.settings.items() if second.settings.get(section, values) != values]


def find_baselines(run: Report, root: Path, shipped: bool) -> dict[Path, Report]:
    """Return the baselines of the subject of `run`, under any profile.

    Args:
        run: The report whose subject is looked up.
        root: The project's root directory.
        shipped: Whether to also search the baselines that are installed with graphicl.

    Returns:
        The baselines by path, in order of preference: the project's before the shipped ones, and within each directory
        those with the run's revision first, then those with its settings.
    """
    directories = [root / "reports" / "baselines"]
    if shipped:
        directories.append(_get_shipped_directory())

    def compute_sort_key(entry: tuple[Path, Report]) -> tuple[bool, bool]:
        """Rank a baseline with the run's revision first, and then one with the run's settings."""
        _, baseline = entry
        return baseline.subject.revision != run.subject.revision, baseline.settings != run.settings

    baselines: dict[Path, Report] = {}
    for directory in directories:
        candidates = [(path, Report.read(path)) for path in sorted(directory.glob("*.json"))]
        candidates.sort(key=compute_sort_key)
        baselines |= {path: report for path, report in candidates if is_same_subject(report.subject, run.subject, root)}
    return baselines


def suggest_capable_model(run: Report) -> str | None:
    """Return a message naming the smallest model whose shipped baseline supports a claim that is blocked in `run`.

    A claim counts as blocked only if neither it nor its precondition is supported at any parameter value. Return None
    if no claim is blocked, or if no other model's baseline supports one.
    """
    preconditions = _find_blocking_preconditions(run)
    if not preconditions:
        return None
    baselines = map(Report.read, _get_shipped_directory().glob("*.quick.json"))
    for baseline in sorted(baselines, key=lambda report: report.subject.parameters or math.inf):
        unblocked_results = [
            result for result in baseline.claims if result.verdict is Verdict.SUPPORTED and result.id in preconditions
        ]
        if unblocked_results and baseline.subject.name != run.subject.name:
            parameter_values = _format_first_parameters(unblocked_results)
            suffix = f" (on {parameter_values})" if parameter_values else ""
            precondition = preconditions[unblocked_results[0].id]
            return (
                f"{precondition} is never supported here. The smallest model with a shipped baseline that gets past it "
                f"is {baseline.subject.name}{suffix}."
            )
    return None


def _find_blocking_preconditions(run: Report) -> dict[str, str]:
    """Map the id of each never-supported claim to the id of the first never-supported precondition that blocks it."""
    supported_ids = {result.id for result in run.claims if result.verdict is Verdict.SUPPORTED}
    preconditions: dict[str, str] = {}
    for result in run.claims:
        if result.blocked_by:
            precondition_id = result.blocked_by.partition("[")[0]
            if supported_ids.isdisjoint((precondition_id, result.id)):
                preconditions.setdefault(result.id, precondition_id)
    return preconditions


def _format_first_parameters(results: list[Result]) -> str:
    """Return the distinct values of each result's first parameter, joined with commas."""
    values = (str(next(iter(result.params.values()))) for result in results if result.params)
    return ", ".join(dict.fromkeys(values))


def choose_new_baseline_path(run: Report, root: Path) -> Path:
    """Return the default baseline path for `run`, with a digest of its settings and revision if that path exists."""
    path = get_baseline_path(root, run.subject.canonical_name, run.profile_name)
    if not path.exists():
        return path
    digest = compute_digest(run.settings, run.subject.revision)[:8]
    return path.with_suffix(f".{digest}.json")


def save_baseline(report: Report, path: Path) -> None:
    """Write `report` to `path`, merged with the results that the file already has."""
    with lock_path(path):
        existing = Report.read(path) if path.exists() else report
        write_file(path, _merge_results(existing, report).to_json())


def _merge_results(existing: Report, report: Report) -> Report:
    """Return `report` merged with the results of `existing` that it lacks. Each result keeps its origin.

    If `report` has a claim at another revision, all existing results of that claim are dropped, since a revision can
    change the claim's parameters.
    """
    revisions = {result.id: result.revision for result in report.claims}
    valid_results = {
        result.label: result for result in existing.claims if revisions.get(result.id) in (None, result.revision)
    }
    new_results = report.results_by_label
    if valid_results.keys() <= new_results.keys():
        return report
    merged_results = valid_results | new_results
    default_origin = existing.get_origin("")
    origins = {label: (report if label in new_results else existing).get_origin(label) for label in merged_results}
    other_origins = {label: origin for label, origin in origins.items() if origin != default_origin}
    return existing.model_copy(update={"claims": list(merged_results.values()), "other_origins": other_origins})
