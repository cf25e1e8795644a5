"""Writes claims.md and experiments.md from the declarations, the published data and the committed baselines."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

import graphicl
from graphicl.evaluation.cases import ClaimCase, collect_cases
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.registry import get_registry
from graphicl.report import formatting
from graphicl.report.schema import Report
from graphicl.results import ControlResult, Result
from graphicl.witness import Family, Witness

DOCS = Path(__file__).parent
BASELINES = DOCS.parent / "reports" / "baselines"
GENERATED_MARKER = "<!-- All below is written by `make docs`. -->"
ROLE_HEADINGS = {
    Witness: {
        "true": "Supported on",
        "false": "Contradicted on",
        "nearest": "Not supported on",
        "fooled_by": "Fooled by",
    },
    Family: {"true": "True families", "false": "False families", "fooled_by": "Families that can fool it"},
}
Column = Callable[[ClaimCase], Result | None]


def load_baseline_column(name: str) -> Column:
    """Return a column that looks up a case in the quick baseline `name`, or gives None if it is absent or outdated."""
    results_by_label = Report.read(BASELINES / f"{name}.quick.json").results_by_label

    def get_result(case: ClaimCase) -> Result | None:
        result = results_by_label.get(case.initial_result.label)
        return result if result and result.revision == case.initial_result.revision else None

    return get_result


def format_cell(result: Result | ControlResult | None) -> str:
    """Return a result's verdict and estimate as the text of a table cell."""
    if result is None:
        return ""
    return "n/a" if result.estimate is None else f"{result.verdict} {formatting.format_number(result.estimate)}"


def format_table(cases: list[ClaimCase], columns: dict[str, Column], control_heading: str) -> Iterator[str]:
    """Yield the lines of a Markdown table with one row per case, omitting empty columns.

    The column `control_heading` shows the control of the result in the last of `columns`.
    """
    headings = ["Parameters", "Region", "Paper", *columns, control_heading]
    rows = []
    for case in cases:
        initial_result = case.initial_result
        results = [get_result(case) for get_result in columns.values()]
        control = results[-1].control if results[-1] else None
        parameters = initial_result.label[len(initial_result.id) + 1 : -1]
        region = next((str(result.bounds) for result in results if result and result.bounds), "")
        paper_value = formatting.format_number(initial_result.paper)
        rows.append([parameters, region, paper_value, *map(format_cell, [*results, control])])
    nonempty_indices = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    for row in [headings, ["---"] * len(headings), *rows]:
        yield "| " + " | ".join(row[index] for index in nonempty_indices) + " |"


def format_section(title: str, paper: str, columns: dict[str, Column], control_heading: str) -> str:
    """Return the Markdown section for `paper`: each claim's statement, results and witnesses."""
    lines = [f"## {title}"]
    for claim_id, group in groupby(collect_cases(f"graphicl.claims.{paper}"), lambda case: case.initial_result.id):
        cases = list(group)
        claim = cases[0].initial_result
        lines += [f"\n### `{claim_id}`\n", f"{claim.statement} {claim.caveat} Source: {claim.source}.\n"]
        lines += [*format_table(cases, columns, control_heading), ""]
        for subject_class, headings in ROLE_HEADINGS.items():
            for role, subjects in cases[0].witnesses.items():
                descriptions = [subject.description for subject in subjects if isinstance(subject, subject_class)]
                if descriptions:
                    lines.append(f"- {headings[role]}: {'; '.join(dict.fromkeys(descriptions))}.")
    return "\n".join(lines)


def format_names(names: Iterable[str | None]) -> str:
    """Return the non-empty `names` as comma-separated inline code."""
    return ", ".join(f"`{name}`" for name in names if name)


def format_experiments_page() -> str:
    """Return the text of experiments.md."""
    lines = [
        "# The experiments\n",
        GENERATED_MARKER,
        "\nEach is a fixture and a method of a study. A claim gives the parameters, and a profile the sizes.\n",
        "| Experiment | Parameters | Section of the profile | Result |",
        "|---|---|---|---|",
    ]
    for experiment in sorted(
        get_registry().experiments.values(), key=lambda experiment: experiment.function.__module__
    ):
        cells = [format_names(names) for names in ([experiment.name], experiment.parameters, [experiment.section])]
        summary = " ".join(inspect.getdoc(experiment.function).partition("\n\n")[0].split())
        lines.append(f"| {' | '.join(cells)} | {summary} |")
    return "\n".join([*lines, '\nA claim that uses `car` needs `@claim(..., marker="vision")`.\n'])


def main(published_directory: str) -> None:
    """Write both pages. `published_directory` is a clone of the first paper's repository."""
    (DOCS / "experiments.md").write_text(format_experiments_page(), encoding="utf-8")
    small_model_columns = {"SmolLM2-135M": load_baseline_column("HuggingFaceTB--SmolLM2-135M")}
    graph_learning_columns = {
        "Published": ClaimEvaluator(graphicl.load(f"published:{published_directory}")).evaluate,
        **small_model_columns,
    }
    manifold_steering_columns = {
        **small_model_columns,
        "SmolLM2-1.7B": load_baseline_column("HuggingFaceTB--SmolLM2-1.7B"),
    }
    sections = [
        format_section("Belief or Circuitry?", "graph_learning", graph_learning_columns, "Induction circuit"),
        format_section("Manifold steering", "manifold_steering", manifold_steering_columns, "Random centroids"),
        format_section(
            "The mountain car",
            "mountain_car",
            {"World model": load_baseline_column("mountain-car")},
            "Untrained encoder",
        ),
    ]
    claims_path = DOCS / "claims.md"
    preamble = claims_path.read_text(encoding="utf-8").partition(GENERATED_MARKER)[0]
    claims_path.write_text("\n\n".join([preamble + GENERATED_MARKER, *sections]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: make docs PUBLISHED=DIR, where DIR is a clone of the first paper's repository")
    main(sys.argv[1])
