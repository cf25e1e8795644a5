"""The schema of report.json. A baseline file has the same schema."""

import re
import shlex
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, field_validator

from graphicl.errors import SetupError
from graphicl.registry import get_registry
from graphicl.results import Look, Result
from graphicl.store.keys import compute_digest
from graphicl.verdict import Verdict


class SubjectRecord(BaseModel):
    """The subject of a run, and the engine and hardware that it ran on.

    Attributes:
        name: The subject's name, as the user gave it.
        revision: The identifier of its weights, such as a hub commit or a digest of a local directory.
        dtype: The name of the dtype that it ran in.
        device: The device that it ran on.
        engine: The name of the engine that ran it.
        fallback: The reason why a preferred engine was not used, if any.
        quantization: The quantization method, if any.
        start_tokens: The token ids that the tokenizer prepends to a text.
        hardware: A description of the hardware.
        parameters: The model's parameter count, if known.
        folder: A local subject's directory: relative to the project's root if it is inside it, and otherwise absolute.
    """

    name: str
    revision: str
    dtype: str
    device: str
    engine: str
    fallback: str | None = None
    quantization: str | None = None
    start_tokens: list[int] = []
    hardware: str = ""
    parameters: int | None = None
    folder: str | None = None

    @property
    def title(self) -> str:
        """The display name: for a registered source its title, which names no path, and otherwise `name`."""
        source = get_registry().find_source(self.name)
        return source.title if source else self.name

    @property
    def directory(self) -> str | None:
        """A local subject's directory, or None. If the report does not record `folder`, it is the path in `name`."""
        if self.folder is None and (self.revision.startswith("folder-") or self._source_prefix):
            return self.name.removeprefix(self._source_prefix)
        return self.folder

    @property
    def canonical_name(self) -> str:
        """The canonical name, which is the same for every spelling of a local subject's path."""
        return self.name if self.folder is None else self._source_prefix + self.folder

    @property
    def _source_prefix(self) -> str:
        """The "source:" prefix of `name` if the subject is a source that is read from a directory, and otherwise ""."""
        source = get_registry().find_source(self.name)
        return source.name if source and source.name.endswith(":") else ""


class Origin(BaseModel):
    """The seed, subject revision and dtype of the run that a result comes from."""

    seed: int
    revision: str
    dtype: str


class CostRecord(BaseModel):
    """The work that one run did. All fields but `total_seconds` are zero if every measurement was in the store.

    Attributes:
        prompts: The number of prompts that were run.
        tokens: The number of tokens that were run.
        replays: The number of edits that were run.
        model_seconds: The time spent in the model.
        total_seconds: The duration of the whole run.
    """

    prompts: int = 0
    tokens: int = 0
    replays: int = 0
    model_seconds: float = 0
    total_seconds: float = 0


class Report(BaseModel):
    """One subject's results, with all that is needed to reproduce them.

    Attributes:
        format: The version of the file format.
        subject: The subject that was measured.
        profile: The profile as it was run, after any adjustments.
        seed: The run's random seed.
        claims: The results, each with a unique label.
        cost: The work that the run did.
        substituted_words: The replacement for each word that is not a single token.
        changes: Other deviations from the profile.
        versions: The version of each library.
        date: The time at which the run ended, in UTC.
        commit: The git commit of graphicl.
        command: The command-line arguments that repeat the run.
        looks: The looks that --decide took after the first, in order.
        other_origins: In a baseline, the origin of each result that was saved from another run, by label.
    """

    format: Literal[1] = 1
    subject: SubjectRecord
    profile: dict[str, Any]
    seed: int = 0
    claims: list[Result]
    cost: CostRecord = CostRecord()
    substituted_words: dict[str, str] = {}
    changes: list[str] = []
    versions: dict[str, str] = {}
    date: str | None = None
    commit: str | None = None
    command: list[str] = []
    looks: list[Look] = []
    other_origins: dict[str, Origin] = {}

    @classmethod
    def read(cls, path: Path) -> "Report":
        """Read and validate the report or baseline at `path`.

        Raises:
            SetupError: If the file cannot be read, is not UTF-8, or does not match the schema.
        """
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"), strict=True)
        except OSError as error:
            raise SetupError(
                f"Cannot read {path}: {error.strerror}. Give the path of a report.json that graphicl wrote."
            ) from error
        except UnicodeDecodeError as error:
            raise SetupError(f"{path} is not UTF-8. Save it as UTF-8.") from error
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            cause = f"{location}: {first_error['msg']}" if location else first_error["msg"]
            remedy = "Upgrade graphicl" if location == "format" else "Restore it, or write it again with graphicl"
            raise SetupError(f"{path} is no report of format 1: {cause}. {remedy}.") from error

    @field_validator("claims")
    @classmethod
    def _validate_unique_labels(cls, claims: list[Result]) -> list[Result]:
        """Raise ValueError if two of `claims` have the same label."""
        label_counts = Counter(result.label for result in claims)
        if duplicate_labels := [label for label, count in label_counts.items() if count > 1]:
            raise ValueError(f"{duplicate_labels[0]} is listed twice")
        return claims

    def to_json(self) -> str:
        """Return the text of report.json."""
        return self.model_dump_json(indent=1) + "\n"

    @property
    def profile_name(self) -> str:
        """The profile's name, or "" if it has none."""
        return str(self.profile.get("name", ""))

    @property
    def settings(self) -> dict[str, Any]:
        """The profile's content, without its name."""
        return {key: value for key, value in self.profile.items() if key != "name"}

    @property
    def selection(self) -> str:
        """The -k and -m options that limited the run to a subset of the claims, or "" if there were none."""
        return " ".join(
            shlex.join((option, value))
            for option, value in pairwise(self.command)
            if option in ("-k", "-m") and value not in ("gpu", "vision")
        )

    def get_origin(self, label: str) -> Origin:
        """Return the origin of the result with `label`, which is this run unless `other_origins` has the label."""
        default_origin = Origin(seed=self.seed, revision=self.subject.revision, dtype=self.subject.dtype)
        return self.other_origins.get(label, default_origin)

    @property
    def results_by_label(self) -> dict[str, Result]:
        """The results by label."""
        return {result.label: result for result in self.claims}

    @property
    def verdict_counts(self) -> dict[Verdict, int]:
        """The number of results with each verdict that occurs, in the order of `Verdict`."""
        counts = Counter(result.verdict for result in self.claims)
        return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}


def slugify_name(name: str) -> str:
    """Return a file name that is unique to the subject or profile `name`.

    A hub name stays readable, with "--" for its separator. Any other name is reduced to its last word and a digest.
    """
    is_hub_name = re.fullmatch(r"(reference:|(?!reference/)\w[\w.-]*/)?\w[\w.-]*(@[\w.-]+)?", name, re.ASCII)
    if is_hub_name and not re.search("-[-/]", name) and len(name) < 150:
        return re.sub("[/:]", "--", name)
    words = re.findall(r"\w[\w.-]*", name, re.ASCII)
    last_word = words[-1] if words else "subject"
    return f"{last_word[:60]}-{compute_digest(name)[:8]}"
