"""Tests whether the claims of two interpretability papers hold for a language model."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphicl.errors import SetupError
from graphicl.registry.decorator import experiment

if TYPE_CHECKING:
    from graphicl.api import CheckResult
    from graphicl.execution.study import Study

__all__ = ["check", "experiment", "load"]


def load(
    model: Any = None,
    *,
    tokenizer: Any = None,
    profile: str | Path | Mapping[str, Any] | None = None,
    engine: str = "replay",
    device: Any = None,
    dtype: Any = None,
    seed: int = 0,
    store: str | Path | None = None,
) -> "Study":
    """Return a study of `model`, on which experiments and claims can be run. The weights are loaded on first use.

    The arguments correspond to the command-line options of the same names.

    Args:
        model: Anything that --model takes, or a transformers model. By default it depends on the device.
        tokenizer: A transformers tokenizer, or its name or directory, to use instead of the model's.
        profile: A built-in profile's name, a TOML file or a dict. By default it depends on the device and the model.
        engine: The name of the engine that runs the model.
        device: A torch device or its name. By default it is detected.
        dtype: A torch dtype or its name.
        seed: The seed of all random draws.
        store: The directory in which measurements are cached.

    Raises:
        SetupError: If an argument is invalid, or cannot apply to `model`.
    """
    from graphicl.execution.settings import Settings

    if store == "" or not isinstance(store, str | os.PathLike | None):
        raise SetupError(f"`store` is {store!r}. Give a directory.")
    model, tokenizer, profile_source = (
        os.fspath(value) if isinstance(value, os.PathLike) else value for value in (model, tokenizer, profile)
    )
    device, dtype = (None if value is None else str(value).removeprefix("torch.") for value in (device, dtype))
    seed = int(seed) if isinstance(seed, numbers.Integral) else seed
    store_directory = Path(store) if store else None
    return Settings(profile_source, engine, device, dtype, seed, store_directory, tokenizer).open_study(model)


def check(
    study: "Study",
    claims: str | Callable[..., None] | Sequence[str | Callable[..., None]] | None = None,
    *,
    decide: str | int | None = None,
) -> "CheckResult":
    """Evaluate claims on a study, and return their verdicts.

    Args:
        study: The subject, from `load`.
        claims: A prefix of claim ids, "headline", a claim function, or a list of those. By default all built-in claims
            about this subject are run.
        decide: A token budget, such as "500k", for evaluating inconclusive claims on larger samples.

    Raises:
        SetupError: If an argument is invalid, or a prefix matches no claim.
    """
    from graphicl import api

    return api.check_claims(study, claims, decide)
