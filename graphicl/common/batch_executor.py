"""Overlaps host and GPU work: while one batch waits for the GPU, the host prepares the next and stores the previous.

Each batch in flight has its own thread, but a lock lets only one run at a time, and only `wait_for_device` releases it.
Measurement functions therefore need no locks. Nor do engines, provided that they do not wait during a forward pass.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Self, TypeVar

_Result = TypeVar("_Result")
_current_executor: ContextVar["BatchExecutor"] = ContextVar("batch_executor")


class BatchExecutor:
    """Runs batches on cooperatively scheduled threads, and measures the time spent in the model.

    Attributes:
        worker_count: The maximum number of concurrent batches. If it is 1, batches run on the calling thread.
        model_seconds: The wall time during which at least one batch was inside `time_model_execution`.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.model_seconds = 0.0
        self._thread_pool = ThreadPoolExecutor(worker_count) if worker_count > 1 else None
        self._run_lock = threading.Lock()
        self._is_closed = False
        self._active_timer_count = 0
        self._last_update_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True  # A batch that is still in flight is cancelled in its next `wait_for_device`.
        if self._thread_pool:
            self._thread_pool.shutdown(cancel_futures=True)

    def start(self, batch: Callable[[], _Result]) -> Callable[[], _Result]:
        """Schedule `batch`, and return a function that blocks until it can return the result or raise the error."""

        def run_with_lock() -> _Result:
            _current_executor.set(self)
            with self._run_lock:
                return batch()

        context = copy_context()
        if self._thread_pool is None:
            return lambda: context.run(run_with_lock)
        future: Future[_Result] = self._thread_pool.submit(context.run, run_with_lock)
        return future.result

    def _update_model_time(self, timer_count_delta: int) -> None:
        """Add the elapsed time to `model_seconds` if a timer was active, then update the number of active timers."""
        now = time.perf_counter()
        if self._active_timer_count:
            self.model_seconds += now - self._last_update_time
        self._active_timer_count += timer_count_delta
        self._last_update_time = now


@contextmanager
def time_model_execution() -> Iterator[None]:
    """Add the block's duration to the current executor's `model_seconds`. Overlapping blocks are counted once."""
    executor = _current_executor.get(BatchExecutor(1))
    executor._update_model_time(1)
    try:
        yield
    finally:
        executor._update_model_time(-1)


def wait_for_device(synchronize: Callable[[], object]) -> None:
    """Call the blocking function `synchronize`, and let other batches run until it returns.

    Raises:
        CancelledError: If the current executor has been closed.
    """
    executor = _current_executor.get(None)
    if executor is None:
        synchronize()
        return
    with time_model_execution():
        executor._run_lock.release()
        try:
            synchronize()
        finally:
            executor._run_lock.acquire()
    if executor._is_closed:
        raise CancelledError
