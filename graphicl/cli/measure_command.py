"""`graphicl measure`: evaluates claims without pytest, so that the store holds what a check will need."""

import os
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console

from graphicl.cli.collection import Selection
from graphicl.errors import MeasurementError, SetupError
from graphicl.evaluation.cases import ClaimCase
from graphicl.execution.settings import Settings
from graphicl.execution.study import Study
from graphicl.session import ClaimSession
from graphicl.verdict import Verdict


def fill_store(settings: Settings, models: Sequence[str | None], selection: Selection, decide: str | None) -> None:
    """Measure all that the selected claims and their controls need, on each of the `models`.

    Args:
        settings: The options of the run.
        models: The values of --model. None is the default model.
        selection: The claims.
        decide: The value of --decide.

    Raises:
        SetupError: If a model cannot be run, or the ranks of a distributed run have different settings.
        MeasurementError: If a claim's verdict is an error.
    """

    def measure_study(study: Study, cases: Sequence[ClaimCase], prefix: str = "") -> None:
        """Run `cases` on `study`. `prefix` starts the printed summary."""
        with ClaimSession(study, cases, selection.plugins, decide) as session:
            _run_session(session, prefix)

    if not _is_distributed():
        selection.run_on_subjects(models, lambda model, cases: measure_study(settings.open_study(model), cases))
        return
    from graphicl.execution.distributed import DistributedStore, choose_rank_device, join_process_group
    from graphicl.models.runtime.precision import choose_device

    device = choose_rank_device(choose_device(settings.device))
    with join_process_group() as group:
        store = DistributedStore(settings.store, group)
        console = Console(stderr=True, quiet=group.rank > 0)
        # One rank's error ends all ranks, as they must make the same collective calls.
        for model, cases in selection.group_by_subject(models).items():
            study = replace(settings, device=device, scheduler=group).open_study(model, console, store)
            identity = (study.runner.identity, study.runner.seed, study.profile.to_content())
            if any(rank_identity != identity for rank_identity in group.all_gather("settings", identity)):
                raise SetupError(
                    "The ranks differ in model, profile, seed, device, dtype or versions. Use the same on all ranks."
                )
            measure_study(study, cases, f"rank {group.rank}: ")


def _is_distributed() -> bool:
    """Return whether a launcher has started several ranks. A scheduler may set WORLD_SIZE for a single process."""
    if os.environ.get("WORLD_SIZE", "1") in ("", "1") or not os.environ.get("RANK"):
        return False
    if missing_variables := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise SetupError(
            f"WORLD_SIZE and RANK are set, and {missing_variables[0]} is not. Use torchrun, or unset WORLD_SIZE."
        )
    return True


def _run_session(session: ClaimSession, prefix: str) -> None:
    """Evaluate the claims and their controls, and print the cost after `prefix`."""
    session.evaluate_claims()
    session.study.runner.unload()
    session.run_controls()
    cost = session.study.runner.cost
    cost_summary = f"{cost.prompts:,} prompts, {cost.tokens:,} tokens and {cost.replays:,} edits"
    print(f"{prefix}{session.study.model.name}: measured {cost_summary}")
    if error_results := [result for _, result in session.results if result.verdict is Verdict.ERROR]:
        raise MeasurementError(f"{error_results[0].label}: {error_results[0].reason}")
