"""Specifications of the attention heads of a transformer with constructed weights.

Its residual stream has three subspaces: for the current word, the previous word and the predicted word.
"""

from dataclasses import dataclass
from typing import Literal

BLOCKS = 4
MIN_VOCABULARY_SIZE = 40  # Heads are scored on sequences of 32 distinct tokens.


@dataclass(frozen=True)
class Head:
    """An attention head that copies the words at the attended positions into the residual stream.

    Attributes:
        kind: A previous-token head attends to the preceding position. An induction head attends to the positions that
            followed earlier occurrences of the current word.
        block: The index of the head's block.
        sharpness: The margin in attention logits of those positions over all others.
        to_current: The weight with which the attended word is written to the current-word subspace.
        to_previous: The weight with which it is written to the previous-word subspace.
        to_predicted: The weight with which it is written to the predicted-word subspace.
    """

    kind: Literal["previous-token", "induction"]
    block: int
    sharpness: float = 12
    to_current: float = 0
    to_previous: float = 0
    to_predicted: float = 0


Circuit = tuple[Head, ...]

# Mixing the previous word into the current one is Arditi's explanation of the geometry.
INDUCTION: Circuit = (Head("previous-token", 0, to_current=1, to_previous=1), Head("induction", 2, to_predicted=1))
