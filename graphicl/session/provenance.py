"""Creates a report with its provenance: the subject, profile, cost, command and library versions."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np

from graphicl.common.arrays import Arrays
from graphicl.common.commit import get_commit
from graphicl.execution.runner import EngineInfo, Runner
from graphicl.report.schema import CostRecord, Report, SubjectRecord
from graphicl.results import Result


def _count_parameters(runner: Runner) -> int | None:
    """Return the model's parameter count, which is cached in the store, or None if it is unknown."""

    def compute_count() -> Arrays:
        """Return a chunk with the parameter count, which is 0 if it is unknown."""
        size = runner.info.get_size()
        return {"parameters": np.array(size.parameter_count if size else 0)}

    chunk = runner.get_or_compute(("parameters", runner.info.revision), compute_count)
    return int(chunk["parameters"]) or None


def _format_relative_path(root: Path, directory: Path) -> str:
    """Return the POSIX path of `directory`, relative to `root` if it is inside it, and otherwise absolute.

    Symlinks are not resolved, so a link such as `latest` keeps its baseline when its target changes.
    """
    path = Path(os.path.normpath(directory.absolute()))
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def create_report(
    runner: Runner, root: Path, results: list[Result], total_seconds: float, command: Sequence[str] = ()
) -> Report:
    """Return the report of a run.

    Args:
        runner: The runner that took the measurements.
        root: The project's root, to which a local model's directory is made relative.
        results: The claims' results. If it is empty, the report is only a header, and no weights are loaded.
        total_seconds: The run's wall time.
        command: The command that repeats the run.
    """
    info = runner.info
    engine = runner.engine_info if results else EngineInfo(info.engine)
    return Report(
        subject=SubjectRecord(
            name=info.name,
            revision=info.revision,
            dtype=info.dtype,
            device=info.device,
            engine=engine.name,
            fallback=engine.fallback,
            quantization=info.quantization,
            start_tokens=list(info.start_tokens),
            hardware=info.hardware,
            parameters=_count_parameters(runner),
            folder=_format_relative_path(root, info.directory) if info.directory else None,
        ),
        profile=runner.profile.to_content(),
        seed=runner.seed,
        claims=results,
        cost=CostRecord(**asdict(runner.cost), total_seconds=total_seconds),
        substituted_words=runner.substituted_words,
        changes=[*runner.protocol_deviations, *engine.notes],
        date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        commit=get_commit(Path(__file__).parents[1]) if results else None,
        command=list(command),
        versions={
            "python": platform.python_version(),
            **{library: version(library) for library in ("graphicl", "numpy", "scipy")},
            **info.versions,
        },
    )
