"""Several processes under torchrun fill one store, which only the first of them needs to reach."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as distributed

from graphicl.common.arrays import Arrays
from graphicl.errors import MeasurementError, NotApplicable, SetupError, get_first_line
from graphicl.execution.measurement import Trial
from graphicl.execution.scheduling import KeyedChunks
from graphicl.store.disk import Store, validate_finite

_Value = TypeVar("_Value")
_FAILURE_STEP = "failed"


class ProcessGroup:
    """The ranks of one run, and their `Scheduler`. Every rank makes the same calls in the same order."""

    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._has_aborted = False

    def all_gather(self, step: str, value: _Value) -> list[_Value]:
        """Return every rank's `value`. Each exchange starts here, so that a failed rank can report in its place.

        Raises:
            SetupError: If another rank has failed, or is at another `step`.
        """
        messages: list[Any] = [None] * self.size
        self.run_collective(distributed.all_gather_object, messages, (step, value))
        if failure := next((content for rank_step, content in messages if rank_step == _FAILURE_STEP), None):
            self._abort(failure)
        if any(rank_step != step for rank_step, _ in messages):
            self._abort("The ranks ask for different measurements. Give all the same claims and options.")
        return [content for _, content in messages]

    def run_collective(self, collective: Callable[..., object], *arguments: object) -> None:
        """Call a `collective` of torch.distributed, and raise SetupError if a rank cannot be reached."""
        try:
            collective(*arguments)
        except RuntimeError:
            self._abort("Another rank was killed, or cannot be reached. See its output. What was measured is kept.")

    def report_exit(self, error: Exception | None) -> None:
        """Send this rank's `error` to the others, or raise SetupError for one of theirs."""
        if self._has_aborted:
            return
        if error:
            self.all_gather(_FAILURE_STEP, self._format_error(error))
        else:
            self.all_gather("done", None)

    def shard(self, trials: list[Trial]) -> list[Trial]:
        """Return this rank's share of the `trials`."""
        return trials[self.rank :: self.size]

    def gather(self, batches: Iterator[tuple[int, KeyedChunks]]) -> Iterator[tuple[int, KeyedChunks]]:
        """Yield all ranks' trial count and chunks for each round of one batch. One rank's error is raised on all."""
        while True:
            trial_counts, chunk_lists, errors = zip(*self.all_gather("batch", self._run_batch(batches)), strict=True)
            yield sum(trial_counts), [chunk for chunks in chunk_lists for chunk in chunks]
            if any(errors):
                raise next(filter(None, errors))
            if not any(trial_counts):
                return

    def _run_batch(self, batches: Iterator[tuple[int, KeyedChunks]]) -> tuple[int, KeyedChunks, Exception | None]:
        """Return the next batch's trial count, chunks and error. The count is 0 after an error or the last batch."""
        try:
            trial_count, chunks = next(batches, (0, KeyedChunks()))
            return trial_count, [(key, validate_finite(chunk)) for key, chunk in chunks], None
        except (MeasurementError, NotApplicable, SetupError) as error:
            return 0, [], error
        except Exception as error:  # Raised here alone, it would leave the others waiting for this rank.
            return 0, [], SetupError(self._format_error(error))

    def _format_error(self, error: Exception) -> str:
        """Return a message for the other ranks that names this rank and its `error`."""
        if isinstance(error, SetupError):
            return f"Rank {self.rank}: {error}"
        return f"Rank {self.rank} raised {type(error).__name__}: {get_first_line(error)}. What was measured is kept."

    def _abort(self, message: str) -> NoReturn:
        """Raise SetupError, and skip the final exchange in `report_exit`."""
        self._has_aborted = True
        raise SetupError(message)


class DistributedStore(Store):
    """A store that rank 0 reads and writes for all ranks of `group`."""

    def __init__(self, directory: Path | None, group: ProcessGroup) -> None:
        super().__init__(directory)
        self._group = group

    def get(self, key: str) -> Arrays | None:
        """Return rank 0's chunk for `key`, on every rank."""
        chunks = [super().get(key) if self._group.rank == 0 else None]
        if self._group.all_gather(key, chunks[0] is not None)[0]:
            self._group.run_collective(distributed.broadcast_object_list, chunks)
        return chunks[0]

    def put(self, key: str, arrays: Arrays) -> None:
        """Write the chunk on rank 0."""
        if self._group.rank == 0:
            super().put(key, arrays)

    def lock(self, key: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:  # type: ignore[override]
        """Return the lock for `key` on rank 0, and no lock on the others."""
        return super().lock(key, on_wait) if self._group.rank == 0 else nullcontext()


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the ranks that the environment names, and tell them of any error on exit."""
    # transformers imports this, and its default arguments would keep a group that exists by then. The group's threads
    # would then outlive it, and can abort the process as Python exits.
    import_module("torch.distributed.nn")
    distributed.init_process_group("gloo")  # Only reduced measurements travel, so the CPU's backend suffices.
    group = ProcessGroup()
    try:
        yield group
    except Exception as error:
        with suppress(SetupError):
            group.report_exit(error)
        raise
    else:
        group.report_exit(None)
    finally:
        distributed.destroy_process_group()


def choose_rank_device(device: str) -> str:
    """Return this rank's device. A scheduler may set RANK without LOCAL_RANK, and show each rank only its own GPU."""
    if device != "cuda":
        return device
    return f"cuda:{os.environ.get('LOCAL_RANK') or int(os.environ['RANK']) % torch.cuda.device_count()}"
