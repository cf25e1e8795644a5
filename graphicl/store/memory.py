"""An in-memory store, for runs whose measurements need not persist."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from graphicl.common.arrays import Arrays
from graphicl.store.disk import Store, validate_finite


class MemoryStore(Store):
    """A store that keeps its chunks in a dict, and writes nothing to disk."""

    def __init__(self) -> None:
        super().__init__()
        self._chunks: dict[str, Arrays] = {}

    def copy(self) -> "MemoryStore":
        """Return a shallow copy. A later `put` on either store does not affect the other."""
        duplicate = MemoryStore()
        duplicate._chunks = dict(self._chunks)
        return duplicate

    def get(self, key: str) -> Arrays | None:
        """Return the chunk for `key`, or None if it is missing."""
        return self._chunks.get(key)

    def put(self, key: str, arrays: Arrays) -> None:
        """Store a copy of `arrays` under `key`, or raise MeasurementError if a value is not finite."""
        self._chunks[key] = validate_finite(arrays)

    def lock(self, key: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:  # type: ignore[override]
        """Return a no-op context manager, since no other process can access this store."""
        return nullcontext()
