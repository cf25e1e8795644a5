"""Counts the cost of a run with an empty store, by running its experiments on an engine that returns noise."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from rich.console import Console

from graphicl.common.arrays import Arrays
from graphicl.errors import NotApplicable, SetupError
from graphicl.execution.runner import Runner
from graphicl.execution.study import Study
from graphicl.models.dry_run_engine import DryRunEngine
from graphicl.models.info import Operations
from graphicl.registry import get_registry
from graphicl.store.memory import MemoryStore

ExperimentCall = tuple[str, Mapping[str, Any]]  # An experiment's name, and the values of its parameters.


class DryRunRunner(Runner):
    """A runner whose engine returns noise. Its `cost` is that of a real run that starts with an empty store."""

    store: MemoryStore

    @classmethod
    def from_runner(cls, runner: Runner, operation_seconds: Operations | None = None) -> Self:
        """Return a dry runner with the model description, profile and seed of `runner`, and an empty store.

        Args:
            runner: The real runner.
            operation_seconds: The duration of each operation. If given, the cost includes `model_seconds`.
        """
        info = replace(
            runner.info,
            load=lambda _: DryRunEngine(runner.info, operation_seconds),
            current_revision=None,
            is_in_memory=False,
            list_patches=list,
        )
        dry_runner = cls(info, runner.profile, runner.seed, MemoryStore(), Console(quiet=True))
        dry_runner.protocol_deviations = list(runner.protocol_deviations)
        return dry_runner

    @property
    def concurrent_batch_count(self) -> int:
        """Always 1, as there is no device to wait for."""
        return 1

    def get_or_compute(self, inputs: object, compute: Callable[[], Arrays]) -> Arrays:
        """Raise NotApplicable: a calculation without prompts adds nothing to the cost."""
        raise NotApplicable("it needs no prompts, so there is nothing to count")


def run_dry(runner: Runner, calls: Iterable[ExperimentCall]) -> tuple[Study, list[str]]:
    """Run the experiment `calls` on a `DryRunRunner`, using each experiment's `dry_run` function if it has one.

    Returns:
        The study, whose `usage` holds the cost, and a warning for each experiment that raised an error on noise.
    """
    overrides = {name: spec.dry_run for name, spec in get_registry().experiments.items() if spec.dry_run}
    study = Study(runner, overrides)
    calls = list(calls)
    study.requested_experiments = {name for name, _ in calls}
    notes = {}
    for name, parameters in calls:
        try:
            with suppress(NotApplicable), np.errstate(all="ignore"):
                study.run(name, **parameters)
        except SetupError:
            raise
        except Exception as error:
            notes[name] = f"{name} may measure more than is counted, as it stopped without real outputs ({error!r})."
    return study, list(notes.values())


def tabulate_usage(study: Study) -> pd.DataFrame:
    """Return the `prompts`, `tokens`, `replays` and `model_seconds` of each experiment that measured something."""
    rows = [{"experiment": experiment.name, **asdict(usage)} for (experiment, _), usage in study.usage.items()]
    table = pd.DataFrame(rows, columns=["experiment", "prompts", "tokens", "replays", "model_seconds"])
    totals = table.groupby("experiment", sort=False).sum()
    return totals[totals[["prompts", "replays"]].any(axis=1)]


@dataclass(frozen=True)
class CostEstimator:
    """Counts the marginal cost of further experiments, given those that have been counted already.

    The real store is never read, so the same command always takes the same looks of a sequential test.

    Attributes:
        runner: The dry runner, whose store holds the measurements counted so far.
        tokens: The prompt tokens that the last `with_experiments` call added.
        replays: The replays that the last `with_experiments` call added.
    """

    runner: DryRunRunner
    tokens: int = 0
    replays: int = 0

    def with_experiments(self, calls: Iterable[ExperimentCall], growth: int = 1) -> "CostEstimator":
        """Return a copy that has also counted the experiment `calls`, at `growth` times the profile's sample sizes."""
        runner = DryRunRunner.from_runner(self.runner)
        runner.store = self.runner.store.copy()
        runner.kept_caches = dict(self.runner.kept_caches)
        run_dry(runner.with_profile(runner.profile.scale_sample_sizes(growth)), calls)
        return CostEstimator(runner, runner.cost.tokens, runner.cost.replays)
