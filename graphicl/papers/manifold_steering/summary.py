"""Registers the second paper, with the summary of its results at the top of a report."""

from collections import Counter
from collections.abc import Sequence

from graphicl.registry import register_paper
from graphicl.registry.records import Paper
from graphicl.results import Result
from graphicl.verdict import Verdict

_TASK_CLAIM_TITLES = {
    "manifold.isometry": "Activations and behaviour are isometric",
    "manifold.natural-steering": "Steering along the manifold is more natural",
    "manifold.pullback-recovers": "Pullback recovers the manifold",
}
_CAR_CLAIM_TITLES = {
    "car.isometry": "Latents and behaviour are isometric",
    "car.natural-steering": "Steering along the manifold is more natural",
    "car.pullback-recovers": "Pullback recovers the manifold",
    "strict.car-frames-follow": "Decoded frames follow the path",
}


def _format_verdict_counts(results: Sequence[Result]) -> str:
    """Return the number of tasks with each verdict, such as "supported on 2 tasks, contradicted on 1 task"."""
    counts = Counter(result.verdict for result in results)
    return ", ".join(
        f"{verdict} on {counts[verdict]} {'tasks' if counts[verdict] > 1 else 'task'}"
        for verdict in Verdict
        if counts[verdict]
    )


def _format_task_coverage(applicable_results: Sequence[Result], task_count: int) -> str:
    """Return a sentence that lists the tasks of `applicable_results`, out of `task_count` tasks."""
    tasks = list(dict.fromkeys(str(result.params["task"]) for result in applicable_results))
    if not tasks:
        return f"Its main claims apply on none of {task_count} tasks."
    return f"Its main claims can be tested on {len(tasks)} of {task_count} tasks: {', '.join(tasks)}."


def summarise_results(results: Sequence[Result]) -> list[str]:
    """Return up to two lines: the tasks on which the paper's main claims apply, and the verdicts of those claims.

    A task that the model cannot do is no evidence about the paper, so it is excluded from the verdict counts.
    """
    tasks = {result.params["task"] for result in results if "task" in result.params}
    task_results = [result for result in results if result.id in _TASK_CLAIM_TITLES]
    applicable_results = [result for result in task_results if result.verdict is not Verdict.NOT_APPLICABLE]
    lines = []
    if tasks and task_results:
        lines.append(_format_task_coverage(applicable_results, len(tasks)))

    sentences = []
    for claim_id, title in _TASK_CLAIM_TITLES.items():
        claim_results = [result for result in applicable_results if result.id == claim_id]
        if claim_results:
            sentences.append(f"{title}: {_format_verdict_counts(claim_results)}.")
    for result in results:
        if result.id in _CAR_CLAIM_TITLES:
            sentences.append(f"{_CAR_CLAIM_TITLES[result.id]}: {result.verdict}.")
    if sentences:
        lines.append(" ".join(sentences))
    return lines


register_paper(
    Paper(
        "Manifold Steering Reveals the Shared Geometry of Neural Network Representation and Behavior",
        "Wurgaft et al.",
        "2605.05115",
        ["manifold.", "car.", "strict.isometry-", "strict.manifold-", "strict.car-"],
        summary=summarise_results,
    )
)
