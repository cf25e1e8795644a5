"""How the trials of a measurement are divided among processes."""

from collections.abc import Iterator
from typing import Protocol

from graphicl.common.arrays import Arrays
from graphicl.execution.measurement import Trial

KeyedChunks = list[tuple[str, Arrays]]  # Each chunk with its key in the store.


class Scheduler(Protocol):
    """Divides trials among processes, and collects the chunks that they measure."""

    def shard(self, trials: list[Trial]) -> list[Trial]:
        """Return the `trials` that this process measures."""

    def gather(self, batches: Iterator[tuple[int, KeyedChunks]]) -> Iterator[tuple[int, KeyedChunks]]:
        """Run this process's `batches`, and yield the trial count and the chunks of all processes for each round."""


class LocalScheduler:
    """The `Scheduler` of a single process."""

    def shard(self, trials: list[Trial]) -> list[Trial]:
        """Return all of the `trials`."""
        return trials

    def gather(self, batches: Iterator[tuple[int, KeyedChunks]]) -> Iterator[tuple[int, KeyedChunks]]:
        """Return the `batches` unchanged."""
        return batches
