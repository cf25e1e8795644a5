"""Edits of a model's activations, for `Study.edited` and `Study.states`.

The edits share these attributes:

- `block`: The index of the transformer block. A negative one counts from the end.
- `position`: An index, a list of indices, one list for each prompt, or "all". A negative index counts from the end.
- `site`: "residual" is the block's output, and "attention" and "mlp" are those sublayers' outputs. "head" is the
  attention heads' output, before the output projection.
- `head`: For the site "head": an index, a list of indices, one list for each prompt, or None for all heads together.

A state or vector has the shape [width], [prompt, width] or [prompt, position, width]. For all heads together, [width]
becomes [head, head width].
"""

from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

Site = Literal["residual", "attention", "mlp", "head"]


@dataclass(frozen=True)
class Replace:
    """An activation patch, which overwrites the activation with `state`."""

    block: int
    state: ArrayLike
    position: ArrayLike = -1
    site: Site = "residual"
    head: ArrayLike | None = None


@dataclass(frozen=True)
class Add:
    """A steering edit, which adds `strength` × `vector` to the activation.

    `strength` is a number, or one for each prompt. Edits that share a `vector` object copy it to the device once.
    """

    block: int
    vector: ArrayLike
    position: ArrayLike = -1
    site: Site = "residual"
    head: ArrayLike | None = None
    strength: ArrayLike = 1


@dataclass(frozen=True)
class Zero:
    """An ablation, which sets the activation to zero."""

    block: int
    position: ArrayLike = -1
    site: Site = "residual"
    head: ArrayLike | None = None


@dataclass(frozen=True)
class Project:
    """Removes the activation's component in the span of `basis`, [rank, width], whose rows need not be orthonormal."""

    block: int
    basis: ArrayLike
    position: ArrayLike = -1
    site: Site = "residual"
    head: ArrayLike | None = None


@dataclass(frozen=True)
class Sweep:
    """Many edits that differ only in their state or vector, without a Python object for each.

    The state or vector of `edit` has an extra axis: [edit, width], [prompt, edit, width] or
    [prompt, edit, position, width].
    """

    edit: Replace | Add


Edit = Replace | Add | Zero | Project
