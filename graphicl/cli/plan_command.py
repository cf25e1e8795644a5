"""`graphicl plan`: estimates the cost of a run from a dry run, without loading the weights."""

from collections.abc import Sequence

import pandas as pd
from rich.table import Table

from graphicl.errors import SetupError
from graphicl.evaluation.cases import ClaimCase
from graphicl.evaluation.evaluator import ClaimEvaluator
from graphicl.execution.dry_run import DryRunRunner, run_dry, tabulate_usage
from graphicl.execution.study import Study
from graphicl.models.info import ModelSize
from graphicl.report import formatting
from graphicl.report.terminal import create_plain_table, render_text


def format_plan(study: Study, cases: Sequence[ClaimCase], plugins: Sequence[object]) -> str:
    """Return a table of each experiment's cost on an empty store, with notes on time, memory and protocol changes.

    Args:
        study: The subject.
        cases: The selected claims.
        plugins: pytest's plugins, in which a user's fixtures are looked up.

    Raises:
        SetupError: If the subject takes no prompts.
    """
    info = study.model
    evaluator = ClaimEvaluator(study, plugins)
    if study.unsupported_reason:
        raise SetupError(f"'{info.name}' takes no prompts, so there is nothing to plan. Run graphicl check on it.")
    seconds_per_operation = info.time_operations()
    experiment_calls = (call for case in cases for call in evaluator.list_all_experiments(case))
    dry_study, warnings = run_dry(DryRunRunner.from_runner(study.runner, seconds_per_operation), experiment_calls)
    runner = dry_study.runner
    table = _build_usage_table(tabulate_usage(dry_study), has_timing=seconds_per_operation is not None)

    notes = ["This is a cold run in which every claim applies. A task that the model cannot do costs only its prompts."]
    if seconds_per_operation:
        notes.append(
            f"Expected time in the model: {formatting.format_duration(runner.cost.model_seconds)}, from the operations "
            f"counted and a short timing of this device ({info.hardware}). Loading, the control and the report come on "
            "top."
        )
    if size := info.get_size():
        notes.append(_format_memory_estimate(size, info.dtype, runner.profile.max_prompt_length))
    if info.max_sequence_length:
        notes.append(f"The model has {info.max_sequence_length:,} positions.")
    changes = [*runner.protocol_deviations, *formatting.list_substitutions(runner.substituted_words)]
    if not changes:
        changes = ["No changes to the protocol."]
    title = f"{info.name} ({info.device}, {info.dtype}, profile {runner.profile.name})"
    return render_text(title, table, "", *notes, *warnings, *changes, colour=False)


def _build_usage_table(usage: pd.DataFrame, has_timing: bool) -> Table:
    """Append a total row to `usage`, and return it as a table, with a column of seconds only if `has_timing`."""
    usage.loc["total"] = usage.sum()
    usage = usage.rename(columns={"model_seconds": "seconds"})
    if not has_timing:
        usage = usage.drop(columns="seconds")
    table = create_plain_table()
    table.add_column("experiment")
    for column in usage.columns:
        table.add_column(column, justify="right")
    for name, *counts in usage.itertuples():
        table.add_row(name, *(f"{count:,.0f}" for count in counts))
    return table


def _format_memory_estimate(size: ModelSize, dtype: str, prompt_length: int) -> str:
    """Return a sentence on the memory of the weights, and of the key-value cache for `prompt_length` tokens."""
    gib_per_value = (4 if dtype == "float32" else 2) / 2**30
    weights_gib = size.parameter_count * gib_per_value
    cache_gib = size.cache_values_per_token * prompt_length * gib_per_value
    return (
        f"Memory, calculated: {weights_gib:.2f} GiB of weights, and {cache_gib:.2f} GiB of keys and values for each "
        "longest prompt."
    )
