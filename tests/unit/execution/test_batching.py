"""Concurrent batches, with the device simulated by a sleep."""

import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from graphicl.common import batch_executor
from graphicl.common.arrays import HOST_TRANSFER
from graphicl.errors import MeasurementError
from graphicl.execution.batch import LoadedModel
from graphicl.execution.batching import _pop_batch, run_batches
from graphicl.execution.measurement import Measurement, Trial
from graphicl.models.protocol import Prompt, UsageCounters

TRIALS = [Trial((Prompt(np.arange(10)),), {"index": index}) for index in range(12)]


def create_fake_engine(token_limit=30):
    return SimpleNamespace(
        usage=UsageCounters(), can_truncate=False, transfer=HOST_TRANSFER, get_batch_token_limit=lambda: token_limit
    )


def run_trials(on_batch, worker_count=2, engine=None):
    """Run `TRIALS`, call `on_batch` with each batch's trials, and return their indices in the chunks' order."""

    def measure_batch(batch):
        on_batch(batch.trials)
        return [trial.parameters for trial in batch.trials]

    measurement = Measurement(len)
    measurement.function = measure_batch  # Set afterwards, as a closure over a lock cannot be fingerprinted.
    with batch_executor.BatchExecutor(worker_count) as executor:
        model = LoadedModel(None, engine or create_fake_engine(), {})
        batches = run_batches(model, measurement, TRIALS, None, executor)
        return [int(chunk["index"]) for _, chunks in batches for *_, chunk in chunks]


def test_batches_overlap_only_while_one_waits_for_the_device():
    barrier = threading.Barrier(2, timeout=30)
    running_batches = []

    def assert_runs_exclusively(batch):
        running_batches.append(batch)
        threading.Event().wait(0.005)
        assert running_batches.pop() is batch
        assert not running_batches

    def measure_batch(batch):
        assert_runs_exclusively(batch)
        batch_executor.wait_for_device(barrier.wait)
        assert_runs_exclusively(batch)

    assert run_trials(measure_batch) == list(range(12))


@pytest.mark.parametrize(
    ("worker_count", "token_limit", "expected_sizes"),
    [(2, 50, [3] * 4), (2, 110, [6, 6]), (2, 120, [12]), (1, 50, [5, 5, 2])],
)
def test_batch_sizes_are_balanced_across_workers(worker_count, token_limit, expected_sizes):
    batch_sizes = []
    run_trials(lambda batch: batch_sizes.append(len(batch)), worker_count, create_fake_engine(token_limit))
    assert batch_sizes == expected_sizes


@pytest.mark.parametrize("worker_count", [1, 2])
def test_every_trial_is_measured_once_when_memory_runs_out(worker_count):
    trials_in_memory = []

    def measure_batch(batch, capacity=1):
        if len(trials_in_memory) + len(batch) > capacity:
            raise RuntimeError("CUDA out of memory")
        trials_in_memory.extend(batch)
        batch_executor.wait_for_device(lambda: threading.Event().wait(0.005))
        trials_in_memory.clear()

    assert sorted(run_trials(measure_batch, worker_count)) == list(range(12))
    with pytest.raises(MeasurementError, match="smallest batch"):
        run_trials(lambda batch: measure_batch(batch, capacity=0), worker_count)


def test_error_cancels_batches_in_flight():
    second_batch_started = threading.Event()

    def measure_batch(batch):
        if batch[0] is TRIALS[0]:
            batch_executor.wait_for_device(second_batch_started.wait)
            raise ZeroDivisionError
        while True:
            batch_executor.wait_for_device(second_batch_started.set)

    with pytest.raises(ZeroDivisionError):
        run_trials(measure_batch)


def test_model_seconds_exclude_time_in_the_measurement_function(monkeypatch):
    engine = create_fake_engine()
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(batch_executor, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))

    def measure_batch(_):
        clock.seconds += 100
        with batch_executor.time_model_execution(), batch_executor.time_model_execution():
            clock.seconds += 1

    run_trials(measure_batch, 1, engine)
    assert engine.usage.model_seconds == 4


@pytest.mark.parametrize(
    ("can_pad", "expected"),
    [(True, [[10, 11, 12, 12], [13, 14], [30]]), (False, [[10], [11], [12, 12], [13], [14], [30]])],
)
def test_prompts_are_padded_only_to_fill_a_small_batch(can_pad, expected):
    pending_trials = deque(Trial((Prompt(np.arange(length)),)) for length in (10, 11, 12, 12, 13, 14, 30))
    batches = []
    while pending_trials:
        batches.append([trial.length for trial in _pop_batch(Measurement(len), pending_trials, 120, can_pad)])
    assert batches == expected
