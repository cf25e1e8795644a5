"""Measurements and trials: the units of work that a study batches and stores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from graphicl.models.protocol import TOKENS_PER_ROW, Prompt
from graphicl.store.fingerprint import compute_fingerprint
from graphicl.store.keys import compute_digest

_MAX_PADDED_LENGTH_RATIO = 1.5  # Of the longest prompt to the shortest, in trials that share a batch.


@dataclass(frozen=True)
class Trial:
    """The inputs of one stored result.

    Attributes:
        prompts: One or more prompts. `Study.measure` accepts the same forms as `Study.outputs`.
        parameters: Any other values that the measurement function reads for this trial: numbers, strings, arrays, and
            lists, dicts or dataclasses of them.
    """

    prompts: Sequence[Prompt]
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """A hash of the prompts and the parameters, which is part of the result's key."""
        return compute_digest(self)

    @cached_property
    def length(self) -> int:
        """The number of tokens in the longest prompt."""
        return max(len(prompt.ids) for prompt in self.prompts)

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The number of prompts, and the shape of each array among the parameters. A batch's trials share these."""
        arrays = (value for _, value in sorted(self.parameters.items()) if isinstance(value, np.ndarray))
        return (len(self.prompts),), *(array.shape for array in arrays)


class Measurement:
    """A function with its settings. `function(batch, **settings)` returns a dict of arrays for each of `batch.trials`.

    A result's store key covers the trial, the settings, the function's code, and the code and values that it refers to.

    Attributes:
        function: The measurement function.
        settings: Its keyword arguments, which are the same for all trials.
        digest: A hash of `function` and `settings`, which is part of each result's key.
    """

    def __init__(self, function: Callable[..., Sequence[Mapping[str, Any]]], **settings: Any) -> None:
        self.function = function
        self.settings = settings
        self.digest = compute_digest(compute_fingerprint(function), settings)
        self._edit_count: int | None = None

    def count_batch_tokens(self, trial: Trial) -> int:
        """Return how much of a batch's token limit `trial` uses, in prompt tokens."""
        tokens_per_prompt = trial.length if self._edit_count is None else self._edit_count * TOKENS_PER_ROW
        return len(trial.prompts) * tokens_per_prompt

    def can_share_batch(self, first: Trial, second: Trial, can_pad: bool) -> bool:
        """Return whether `second`, which is no shorter, can share a batch with `first`."""
        max_length = first.length * (_MAX_PADDED_LENGTH_RATIO if can_pad else 1)
        return self._edit_count is not None or (first.shapes == second.shapes and second.length <= max_length)

    def set_edit_count(self, edit_count: int) -> Self:
        """Declare that the function runs `edit_count` edits of each prompt, whose pass is kept. Return self.

        Batches are then sized by their edits instead of their prompts' length, and may mix trials of any shape.
        """
        self._edit_count = edit_count
        return self
