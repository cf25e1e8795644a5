"""What a paper needs to provide a source: a subject that is not a language model, such as published data."""

from rich.console import Console

from graphicl.execution.runner import Runner
from graphicl.execution.settings import PAPER_MODEL, Settings
from graphicl.execution.study import ExperimentOverrides, Study
from graphicl.models.info import ModelInfo
from graphicl.profile import Profile
from graphicl.store.disk import Store
from graphicl.store.fingerprint import compute_fingerprint, fingerprint_modules
from graphicl.store.keys import compute_digest

__all__ = [
    "PAPER_MODEL",
    "Settings",
    "Store",
    "compute_digest",
    "compute_fingerprint",
    "fingerprint_modules",
    "open_source_study",
]


def open_source_study(
    info: ModelInfo,
    profile: Profile,
    seed: int,
    store: Store,
    console: Console | None,
    experiments: ExperimentOverrides,
    unsupported_reason: str,
) -> Study:
    """Return the study of a subject that provides only some experiments.

    Args:
        info: The subject's description.
        profile: The sizes of the experiments.
        seed: The run's seed.
        store: Where results are cached.
        console: Where progress is shown, or None for stderr.
        experiments: The function that stands for each provided experiment, by name.
        unsupported_reason: Why any other experiment that takes a `study` is not applicable.
    """
    return Study(Runner(info, profile, seed, store, console), experiments, unsupported_reason)
