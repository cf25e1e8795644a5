"""Splits a measurement's trials into batches that fit in the device's memory, and runs them."""

import gc
import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import ceil

import numpy as np
from array_api_compat import is_torch_array

from graphicl.common.arrays import Arrays
from graphicl.common.batch_executor import BatchExecutor
from graphicl.errors import MeasurementError, SetupError, is_out_of_memory
from graphicl.execution.batch import Batch, LoadedModel
from graphicl.execution.measurement import Measurement, Trial
from graphicl.store.keys import compute_digest

# A second measurement with its trials, which reuses the first one's forward pass wherever the prompts are the same.
SharedPassMeasurement = tuple[Measurement, Sequence[Trial]]
MeasuredChunks = list[tuple[Measurement, Trial, Arrays]]
_MIN_EFFICIENT_BATCH_SHARE = 1 / 4  # Of the token limit.


def run_batches(
    model: LoadedModel,
    measurement: Measurement,
    trials: Sequence[Trial],
    shared_pass: SharedPassMeasurement | None,
    executor: BatchExecutor,
) -> Iterator[tuple[int, MeasuredChunks]]:
    """Measure the `trials` in batches.

    When a batch runs out of memory, its trials are retried with half its token count as the limit, and all later
    batches run one at a time.

    Args:
        model: The loaded model.
        measurement: The measurement to apply to each batch.
        trials: At least one trial. Only adjacent trials are batched together.
        shared_pass: A second measurement, of which the trials that are also among `trials` are measured too.
        executor: Runs the batches, possibly several at once.

    Yields:
        For each batch, its number of `trials`, and its chunks including those of `shared_pass`.

    Raises:
        MeasurementError: If a single trial runs out of memory with no other batch in flight.
    """
    pending_trials = deque(trials)
    in_flight = deque[tuple[list[Trial], bool, Callable[[], MeasuredChunks | None]]]()
    engine = model.engine
    shared_trials: dict[str, list[tuple[Measurement, Trial]]] = {}
    if shared_pass:
        for trial in shared_pass[1]:
            shared_trials.setdefault(compute_digest(trial.prompts), []).append((shared_pass[0], trial))
    token_counts = [measurement.count_batch_tokens(trial) for trial in trials]
    token_limit = _balance_token_limit(engine.get_batch_token_limit(), token_counts, executor.worker_count)
    # With several workers, one extra batch is queued so that no worker idles while chunks are written to the store.
    max_in_flight = executor.worker_count + 1 if executor.worker_count > 1 else executor.worker_count
    recorded_seconds = 0.0
    while pending_trials or in_flight:
        while pending_trials and len(in_flight) < max_in_flight:
            batch = _pop_batch(measurement, pending_trials, token_limit, engine.can_truncate)
            wait_for_chunks = executor.start(partial(_run_batch, model, measurement, batch, shared_trials))
            in_flight.append((batch, max_in_flight == 1, wait_for_chunks))
        batch, is_exclusive, wait_for_chunks = in_flight.popleft()
        chunks = wait_for_chunks()
        model_seconds = executor.model_seconds
        engine.usage.model_seconds += model_seconds - recorded_seconds
        recorded_seconds = model_seconds
        if chunks is not None:
            yield len(batch), chunks
            continue
        if len(batch) == 1 and is_exclusive:
            raise MeasurementError(
                f"Out of memory on {len(batch[0].prompts)} × {batch[0].length} tokens, the smallest batch. "
                "Free the device's memory, add a GPU or shorten the profile's lengths."
            )
        gc.collect()  # The error's traceback can hold the batch's tensors in a reference cycle.
        pending_trials.extendleft(reversed(batch))
        token_limit = min(token_limit, sum(map(measurement.count_batch_tokens, batch)) // 2)
        max_in_flight = 1


def _balance_token_limit(token_limit: int, token_counts: Sequence[int], worker_count: int) -> int:
    """Return `token_limit`, lowered so that the number of batches is about a multiple of `worker_count`.

    Otherwise the last batch would run alone, and the device would idle while the host prepares it.
    """
    max_trial_tokens = max(token_counts)
    batch_count = ceil(len(token_counts) / max(1, token_limit // max_trial_tokens))
    if worker_count == 1 or batch_count == 1:
        return token_limit
    balanced_batch_count = worker_count * ceil(batch_count / worker_count)
    return min(token_limit, max_trial_tokens * ceil(len(token_counts) / balanced_batch_count))


def _pop_batch(measurement: Measurement, pending_trials: deque[Trial], token_limit: int, can_pad: bool) -> list[Trial]:
    """Remove and return the leading compatible trials that fit in `token_limit`, and always at least one."""
    batch = [pending_trials.popleft()]
    token_count = measurement.count_batch_tokens(batch[0])
    while pending_trials:
        # Padding pays only while the batch is too small to keep the device busy.
        is_small = token_count < token_limit * _MIN_EFFICIENT_BATCH_SHARE
        if not measurement.can_share_batch(batch[0 if is_small else -1], pending_trials[0], can_pad and is_small):
            break
        token_count += measurement.count_batch_tokens(pending_trials[0])
        if token_count > token_limit:
            break
        batch.append(pending_trials.popleft())
    return batch


def _run_batch(
    model: LoadedModel,
    measurement: Measurement,
    trials: list[Trial],
    shared_trials: Mapping[str, Sequence[tuple[Measurement, Trial]]],
) -> MeasuredChunks | None:
    """Return the chunks of `trials` and of the `shared_trials` that they cover, or None if memory runs out.

    A trial covers another with the same prompts, if it has all of that one's parameters with equal values.
    """
    # For each measurement, the index of a trial in the batch and the trial under which its result is stored.
    requests = {measurement: list(enumerate(trials))}
    for index, trial in enumerate(trials if shared_trials else ()):
        for shared_measurement, shared_trial in shared_trials.get(compute_digest(trial.prompts), ()):
            parameters = {name: trial.parameters.get(name) for name in shared_trial.parameters}
            if compute_digest(parameters) == compute_digest(shared_trial.parameters):
                requests.setdefault(shared_measurement, []).append((index, shared_trial))
    shared_blocks = [block for shared in list(requests)[1:] for block in shared.settings.get("blocks", ())]
    batch = Batch(model, trials, shared_blocks)
    try:
        chunks = {requested: _call_function(requested, batch) for requested in requests}
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return [(source, trial, chunks[source][index]) for source, pairs in requests.items() for index, trial in pairs]


def _call_function(measurement: Measurement, batch: Batch) -> list[Arrays]:
    """Return the result of the measurement's function for each trial of `batch`, as numpy arrays."""
    results = measurement.function(batch, **measurement.settings)
    is_list_of_dicts = isinstance(results, Sequence) and all(isinstance(result, Mapping) for result in results)
    if not is_list_of_dicts or len(results) != len(batch.trials):
        raise SetupError(
            f"The measurement function returned {reprlib.repr(results)} for {len(batch.trials)} trials. Return a list "
            "with one dict of arrays for each of `batch.trials`."
        )
    to_host = batch.transfer.to_host
    return [
        {name: to_host(value) if is_torch_array(value) else np.asarray(value) for name, value in result.items()}
        for result in results
    ]
