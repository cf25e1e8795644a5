"""The options of a run, and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from graphicl import models
from graphicl.errors import SetupError
from graphicl.execution.runner import Runner
from graphicl.execution.scheduling import Scheduler
from graphicl.execution.study import Study
from graphicl.profile import Profile, load_profile
from graphicl.registry import get_registry
from graphicl.store.disk import Store

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
PAPER_MODEL = "meta-llama/Llama-3.1-8B"


def is_papers_model(name: str) -> bool:
    """Return whether `name`, a hub id or a directory with an optional @revision, ends in `PAPER_MODEL`'s name."""
    name_without_revision = name.partition("@")[0].rstrip("/")
    paper_model_name = PAPER_MODEL.partition("/")[2]
    return name_without_revision.lower().endswith(paper_model_name.lower())


@dataclass(frozen=True)
class Settings:
    """The options that determine how a subject is run, shared by the command, pytest and `graphicl.load`.

    Attributes:
        profile: A built-in profile's name, a TOML file or a profile's content. By default it depends on the device.
        engine: One of `graphicl.models.ENGINES`.
        device: A torch device's name. By default it is detected.
        dtype: One of `graphicl.models.DTYPES`, or None for the default.
        seed: The seed of all random draws.
        store: The store's directory, or None for the default.
        tokenizer: A tokenizer, or its name or directory, to use instead of the model's.
        revision: The revision that the model must have.
        scheduler: Divides trials among processes. By default this process measures all of them.
    """

    profile: str | Mapping[str, Any] | None = None
    engine: str = "replay"
    device: str | None = None
    dtype: str | None = None
    seed: int = 0
    store: Path | None = None
    tokenizer: object = None
    revision: str | None = None
    scheduler: Scheduler | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int):
            raise SetupError(f"`seed` is {self.seed!r}. Give an integer.")
        if not isinstance(self.profile, str | Mapping | None) or self.profile == "":
            raise SetupError(f"`profile` is {self.profile!r}. Give a profile's name, a TOML file or a dict.")
        for name, value, choices in [("engine", self.engine, models.ENGINES), ("dtype", self.dtype, models.DTYPES)]:
            if value is not None and value not in choices:
                raise SetupError(f"There is no {name} '{value}'. Use one of {', '.join(choices)}.")

    def open_study(self, model: object, console: Console | None = None, store: Store | None = None) -> Study:
        """Return a study of `model` under these settings.

        On CUDA the default model is `PAPER_MODEL`, and the default profile is `paper` for that model and `thorough`
        for any other. On other devices the defaults are `SMALL_MODEL` and `quick`.

        Args:
            model: Anything that --model takes, a transformers model, or None for the default.
            console: Receives progress and status lines. By default they go to stderr.
            store: A store to use instead of the one in the directory `self.store`.

        Raises:
            SetupError: If the model is not at `revision`, or an option cannot apply to it.
        """
        study = self._create_study(model, console, store or Store(self.store))
        info = study.model
        if self.revision not in (None, info.revision) and not get_registry().find_marker(info.name):
            raise SetupError(
                f"'{info.name}' is at revision {info.revision}, and not {self.revision}. Restore the files that "
                "were measured, or leave out --revision."
            )
        self._check_unused_options(study)
        return study

    def _check_unused_options(self, study: Study) -> None:
        """Raise SetupError if an option has no effect on the subject, or note it if it may be for another subject."""
        info = study.model
        is_scripted = info.engine not in models.ENGINES
        is_unused_by_name = {
            "dtype": self.dtype not in (None, info.dtype),
            "engine": is_scripted and self.engine != Settings.engine,
            "tokenizer": self.tokenizer is not None and info.decode is None,
            "revision": self.revision not in (None, info.revision),
        }
        unused_options = [
            f"--{name}={getattr(self, name)}" for name, is_unused in is_unused_by_name.items() if is_unused
        ]
        if unused_options and not get_registry().find_marker(info.name):
            raise SetupError(
                f"{unused_options[0]} has no effect on '{info.name}', which is not a checkpoint. Remove the option."
            )
        if self.device not in (None, "cpu") and info.device == "cpu":
            from graphicl.models.runtime.precision import choose_device

            unused_options.append(f"--device={choose_device(self.device)}")
        if self.profile and study.unsupported_reason and load_profile(self.profile).name != study.profile.name:
            unused_options.append("--profile")
        if unused_options:
            study.runner.add_deviation(f"{' and '.join(unused_options)} had no effect on this subject")

    def _create_study(self, model: object, console: Console | None, store: Store) -> Study:
        """Return the study of a registered source, or else of a language model."""
        if isinstance(model, str) and (source := get_registry().find_source(model)):
            study: Study = source.open(model, self, store, console)
            return study
        if model is None:
            model = PAPER_MODEL if self._is_on_cuda() else SMALL_MODEL
        name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        cuda_profile_name = "paper" if is_papers_model(name) else "thorough"
        profile = self.choose_profile(cuda_profile_name, getattr(model, "device", None))
        info = models.resolve_model_info(
            model, self.engine, self.device, self.dtype, profile, self.tokenizer, Store(store.directory), self.revision
        )
        return Study(Runner(info, profile, self.seed, store, console, self.scheduler))

    def choose_profile(self, cuda_profile_name: str = "paper", device: object = None) -> Profile:
        """Return the requested profile, or else the default for the device.

        Args:
            cuda_profile_name: The default on CUDA. On other devices it is `quick`.
            device: The device of a model that is already in memory, which takes precedence over `self.device`.
        """
        if self.profile:
            return load_profile(self.profile)
        is_on_cuda = str(device).startswith("cuda") if device else self._is_on_cuda()
        return load_profile(cuda_profile_name if is_on_cuda else "quick")

    def _is_on_cuda(self) -> bool:
        """Return whether `device`, or the detected device if that is None, is a CUDA device."""
        from graphicl.models.runtime.precision import choose_device

        return choose_device(self.device).startswith("cuda")
