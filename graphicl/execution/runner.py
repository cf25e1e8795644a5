"""Runs measurements on one subject under one profile. Every measurement passes through the runner and its store."""

import copy
import gc
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy
from rich.console import Console

from graphicl.common.arrays import Arrays
from graphicl.common.batch_executor import BatchExecutor
from graphicl.common.rng import create_rng
from graphicl.errors import SetupError
from graphicl.execution.batch import LoadedModel
from graphicl.execution.batching import SharedPassMeasurement, run_batches
from graphicl.execution.measurement import Measurement, Trial
from graphicl.execution.progress import print_status, track_progress
from graphicl.execution.scheduling import KeyedChunks, LocalScheduler, Scheduler
from graphicl.models import ENGINES
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Engine, PromptCache, SiteInfo, UsageCounters
from graphicl.profile import Profile
from graphicl.store.disk import Store
from graphicl.store.fingerprint import compute_fingerprint, fingerprint_modules, list_modules
from graphicl.store.keys import compute_digest
from graphicl.store.memory import MemoryStore


class EngineInfo(NamedTuple):
    """The engine that runs a subject, as determined by the validation at load time.

    Attributes:
        name: The engine's name.
        fallback: The reason why it is not the requested engine, or None if it is.
        notes: The engine's notes for the report.
    """

    name: str
    fallback: str | None = None
    notes: Sequence[str] = ()


@cache
def _fingerprint_shared_code() -> str:
    """Return a digest of the code that every measurement depends on: this module, the engines, numpy and scipy."""
    return compute_digest(
        fingerprint_modules(__name__, *list_modules("graphicl.models")), np.__version__, scipy.__version__
    )


def _encode_chat_prefix(info: ModelInfo, profile: Profile) -> tuple[int, ...]:
    """Return the ids of the profile's instruction in the model's chat template, or () without `prompt_format.chat`.

    A subject without a tokenizer, such as a control, has no template and gets the plain prompts.

    Raises:
        SetupError: If the model has no chat template, or the template leaves no room for a prompt.
    """
    if not profile.prompt_format.chat or info.tokenizer is None:
        return ()
    if info.encode_chat is None:
        raise SetupError(
            f"The profile sets `prompt_format.chat`, and '{info.name}' has no chat template. Remove that key."
        )
    prefix = tuple(info.encode_chat([{"role": "user", "content": profile.prompt_format.instruction}]))
    if info.max_sequence_length is not None and 2 * len(prefix) > info.max_sequence_length:
        raise SetupError(
            f"`prompt_format.instruction` takes {len(prefix):,} tokens in the chat template, over half of the model's "
            f"{info.max_sequence_length:,} positions. Shorten it."
        )
    return prefix


class Runner:
    """Batches one subject's measurements, and caches them in the store under keys that cover all their inputs.

    Attributes:
        info: The model's description.
        profile: The profile in effect, with its lengths truncated to the model's context.
        requested_profile: The profile before truncation.
        seed: The run's seed.
        store: The store in use, which is in memory if `is_volatile`.
        persistent_store: The store that was passed in.
        is_volatile: Whether the model is in memory or its code is patched. No key covers such a model's state, so its
            measurements last only as long as this runner.
        console: Receives progress and status lines.
        scheduler: Divides trials among processes.
        chat_prefix: The ids that the built-in prompts follow with `prompt_format.chat`, and otherwise ().
        protocol_deviations: Departures from the protocol, for the report.
        validation_length: The prompt length at which the engine is validated when it is loaded.
        substituted_words: The replacement for each of the protocol's words that was substituted, for the report.
        cost: The work that this runner has done, which excludes chunks that the store already held.
        kept_caches: Cached forward passes of prompts that a later experiment will edit.
        identity: The model's part of every store key.
    """

    def __init__(
        self,
        info: ModelInfo,
        profile: Profile,
        seed: int,
        store: Store,
        console: Console | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        self.scheduler = scheduler or LocalScheduler()
        self.info = info
        self.seed = seed
        self.persistent_store = store
        patches = [] if info.is_in_memory else info.list_patches()
        self.is_volatile = info.is_in_memory or bool(patches)
        self.store = MemoryStore() if self.is_volatile else store
        self.console = console or Console(stderr=True)
        self.profile = self.requested_profile = profile
        self.protocol_deviations: list[str] = []
        self.chat_prefix = _encode_chat_prefix(info, profile)
        prefix_length = len(self.chat_prefix or info.start_or_bos)
        if info.max_sequence_length is not None:
            max_prompt_length = info.max_sequence_length - prefix_length
            self.profile, self.protocol_deviations = profile.truncate_to(max_prompt_length)
        if self.chat_prefix:
            self.add_deviation(f"Prompts continue the assistant's reply to {profile.prompt_format.instruction!r}")
        if info.note:
            self.add_deviation(info.note)
        if patches:
            self.add_deviation(
                f"This process has changed the model's code ({', '.join(patches)}), so nothing is stored"
            )
        self.validation_length = self.profile.max_prompt_length + prefix_length
        self.substituted_words: dict[str, str] = {}
        self.cost = UsageCounters()
        self.kept_caches: dict[str, PromptCache] = {}
        self._site_info: SiteInfo | None = None
        self._engine_slot: list[Engine] = []  # At most one engine. It is a list so that shallow copies share it.
        device_type = info.device.partition(":")[0]
        self.identity = (info.revision, info.dtype, device_type, info.engine, info.versions)

    def with_profile(self, profile: Profile) -> "Runner":
        """Return a copy under another `profile`. It shares the loaded model, the store and the cost counters."""
        runner = copy.copy(self)
        runner.profile = runner.requested_profile = profile
        return runner

    def reopen(self) -> "Runner":
        """Return the runner for a new top-level call: this one, unless the model may have changed."""
        if not (self.is_volatile or self.info.list_patches()):
            return self
        info = self.info.describe_again() if self.info.describe_again else self.info
        return Runner(info, self.requested_profile, self.seed, self.persistent_store, self.console, self.scheduler)

    def with_scratch_store(self) -> "Runner":
        """Return a runner whose volatile measurements are freed with it. It shares the model and the cost."""
        if not self.is_volatile:
            return self
        self.engine_info  # noqa: B018 (Cached here, so that the copies share it.)
        runner = copy.copy(self)
        runner.store = MemoryStore()
        return runner

    def add_deviation(self, description: str) -> None:
        """Record a departure from the protocol for the report, unless it is already recorded."""
        if description not in self.protocol_deviations:
            self.protocol_deviations.append(description)

    @property
    def concurrent_batch_count(self) -> int:
        """The number of batches in flight. On CUDA the host prepares one while the device runs another."""
        return 2 if self.info.device.startswith("cuda") else 1

    def create_rng(self, *labels: str | int | float) -> np.random.Generator:
        """Return a new random generator, seeded by the run's seed and `labels`."""
        return create_rng(self.seed, *labels)

    @property
    def loaded_engine(self) -> Engine:
        """The engine, which records its work in this runner's `cost`. The first access loads the weights."""
        if not self._engine_slot:
            with self.info.reset_state():
                self._engine_slot.append(self.info.load(self.validation_length))
        engine = self._engine_slot[0]
        engine.usage = self.cost
        return engine

    @cached_property
    def engine_info(self) -> EngineInfo:
        """The outcome of the engine's validation. It is stored, so that a rerun need not load the model."""
        if self.info.engine not in ENGINES:
            return EngineInfo(self.info.engine)
        return EngineInfo(*self._describe_engine("engine", lambda engine: (engine.name, engine.fallback, engine.notes)))

    def describe_sites(self) -> SiteInfo:
        """Return the model's sites besides the residual stream. They are stored, like `engine_info`."""
        if self._site_info is None:
            self._site_info = SiteInfo(**self._describe_engine("sites", lambda engine: asdict(engine.describe_sites())))
            for note in self._site_info.notes:
                self.add_deviation(note)
        return self._site_info

    def _describe_engine(self, topic: str, describe: Callable[[Engine], object]) -> Any:
        """Return `describe(engine)` as JSON data, from the store or else by loading the model."""
        key = compute_digest(self.identity, _fingerprint_shared_code(), topic, self.validation_length)
        if (chunk := self.store.get(key)) is None:
            with self.acquire_lock(key, "the check on load"):
                if (chunk := self.store.get(key)) is None:  # Another process may have stored it during the wait.
                    with self.info.reset_state():
                        description = json.dumps(describe(self.loaded_engine))
                    chunk = {topic: np.frombuffer(description.encode(), dtype=np.uint8)}
                    self._write_chunk(key, chunk)
        return json.loads(chunk[topic].tobytes())

    def get_key_parts(self) -> object:
        """Return the values that represent this runner in the fingerprint of a function that refers to it."""
        return self.identity, self.seed, self.profile.to_content()

    def acquire_lock(self, key: str, label: str) -> AbstractContextManager[None]:
        """Return a context manager that holds the store's inter-process lock for `key`.

        Lock only after a cache miss, so that a complete store need not be writable.

        Args:
            key: Identifies the work that is about to be done.
            label: Names that work in the status line that is printed if another process holds the lock.
        """
        message = f"{label}: waiting for another process, which is measuring it into {self.store.directory}"
        return self.store.lock(key, lambda: print_status(message, self.console))

    def unload(self) -> None:
        """Free the loaded engine and the prompt caches. The next access to `loaded_engine` loads it again."""
        if self._engine_slot:
            self._engine_slot.clear()
            self.kept_caches.clear()
            gc.collect()

    def measure(
        self,
        label: str,
        measurement: Measurement,
        trials: Sequence[Trial],
        shared_pass: SharedPassMeasurement | None = None,
    ) -> Iterator[Arrays]:
        """Measure the trials that are missing from the store, and return an iterator over all trials' chunks.

        Args:
            label: Names the work in progress output.
            measurement: The measurement to apply.
            trials: The trials, in the order in which their chunks are returned.
            shared_pass: A second measurement with its trials. Those that a measured
                trial covers are computed from the same forward pass and stored, but not returned.

        Returns:
            An iterator that reads one chunk at a time from the store.

        Raises:
            MeasurementError: If a single trial does not fit in memory.
            SetupError: If the model's files change during the run.
        """
        keys = [self._compute_chunk_key(measurement, trial) for trial in trials]
        missing_trials = {key: trial for key, trial in zip(keys, trials, strict=True) if self.store.get(key) is None}
        if missing_trials:
            with self.acquire_lock(compute_digest(keys), label):
                # Another process may have stored some of them during the wait.
                pending_trials = [trial for key, trial in missing_trials.items() if self.store.get(key) is None]
                if pending_trials:
                    self._measure_and_store(label, measurement, pending_trials, shared_pass)
        return map(self._read_chunk, keys)

    def get_or_compute(self, inputs: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return the result of `compute`, a slow calculation that runs no prompts, and cache it in the store.

        The store key covers `inputs` and the code of `compute`.
        """
        key = compute_digest(compute_fingerprint(compute), _fingerprint_shared_code(), inputs)
        if (chunk := self.store.get(key)) is None:
            chunk = compute()
            with suppress(SetupError):  # A read-only store only means that the next run recomputes it.
                self.store.put(key, chunk)
        return chunk

    def _compute_chunk_key(self, measurement: Measurement, trial: Trial) -> str:
        """Return the store key of a trial's chunk."""
        return compute_digest(
            self.identity, _fingerprint_shared_code(), self.engine_info.name, measurement.digest, trial.digest
        )

    def _read_chunk(self, key: str) -> Arrays:
        """Return the stored chunk for `key`, or raise SetupError if it is missing."""
        if (chunk := self.store.get(key)) is None:
            raise SetupError(
                f"A chunk was deleted from the store at {self.store.directory} during the run. Run again to measure it."
            )
        return chunk

    def _write_chunk(self, key: str, chunk: Arrays) -> None:
        """Store `chunk`, or raise SetupError if the model's files no longer have the revision that `key` covers."""
        if self.info.current_revision and self.info.current_revision() != self.info.revision:
            raise SetupError(
                f"The files of '{self.info.name}' changed during the run. Run again once they are written."
            )
        self.store.put(key, chunk)

    def _measure_and_store(
        self, label: str, measurement: Measurement, trials: list[Trial], shared_pass: SharedPassMeasurement | None
    ) -> None:
        """Measure this process's shard of `trials`, and store the chunks of all processes as they arrive."""
        local_trials = self.scheduler.shard(sorted(trials, key=lambda trial: (trial.shapes, trial.length)))
        with (
            self.info.reset_state(),
            track_progress(label, len(trials), self.console) as advance_progress,
            closing(self._run_local_batches(measurement, local_trials, shared_pass)) as local_batches,
        ):
            for trial_count, chunks in self.scheduler.gather(local_batches):
                for key, chunk in chunks:
                    self._write_chunk(key, chunk)
                advance_progress(trial_count)

    def _run_local_batches(
        self, measurement: Measurement, trials: list[Trial], shared_pass: SharedPassMeasurement | None
    ) -> Generator[tuple[int, KeyedChunks]]:
        """Yield each batch's trial count, and its chunks with their store keys."""
        if not trials:
            return
        with BatchExecutor(self.concurrent_batch_count) as executor:
            model = LoadedModel(self.info, self.loaded_engine, self.kept_caches)
            for trial_count, chunks in run_batches(model, measurement, trials, shared_pass, executor):
                yield trial_count, [(self._compute_chunk_key(source, trial), chunk) for source, trial, chunk in chunks]
