"""Converts the edits of `graphicl.edits` to the variants that engines run."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from array_api_compat import array_namespace
from scipy.linalg import orth

from graphicl.common.arrays import DeviceArray, Ints
from graphicl.edits import Add, Edit, Project, Replace, Site, Sweep, Zero
from graphicl.errors import SetupError
from graphicl.execution.inputs import arrays
from graphicl.models.protocol import SiteInfo
from graphicl.models.variants import HookPoint, Operation, OperationKind, Variants

OWN_POSITIONS = "own"  # As `positions`: each position of an edit is edited alone, and read there.
_KINDS: dict[type, OperationKind] = {Replace: "replace", Add: "add", Zero: "zero", Project: "project"}
_RANK_TOLERANCE = 1e-6  # A smaller relative singular value of a basis is float32 rounding.


@dataclass(frozen=True)
class _Part:
    """The entries of one edit. Those of the same `key` can be merged into one `Operation`.

    Attributes:
        key: The edit's rank among its group's edits at the same hook point, and all that an operation holds once.
        vectors: [vector, width] The edit's values.
        prompts: [entry] Each entry's prompt.
        edit_indices: [entry] Its index along the result's edit axis.
        position_indices: [entry] Its index in the edit's list of positions.
        columns: The entries' `positions`, `vector_indices`, `strengths` and `heads`, as in `Operation`.
    """

    key: tuple[int, HookPoint, OperationKind, int, int, int]
    vectors: DeviceArray
    prompts: Ints
    edit_indices: Ints
    position_indices: Ints
    columns: Mapping[str, np.ndarray]


class EditParser:
    """Validates edits, sites and blocks for some prompts of one model."""

    def __init__(
        self,
        block_count: int,
        lengths: Ints,
        get_site_info: Callable[[], SiteInfo],
        to_device: Callable[[Any], DeviceArray] | None = None,
    ) -> None:
        """Create a parser.

        Args:
            block_count: The model's number of blocks.
            lengths: [prompt] The number of tokens in each prompt.
            get_site_info: Returns the model's sites. It is called only for a site other than the residual stream.
            to_device: Moves an edit's values to the device. Without it, they are copied to the host and checked.
        """
        self._block_count = block_count
        self._lengths = lengths
        self._get_site_info = get_site_info
        self._to_device = to_device
        # Many edits share their positions or values. Each entry keeps alive the object whose id is its key.
        self._parsed_positions: dict[int, tuple[Any, Ints]] = {}
        self._parsed_values: dict[int, tuple[Any, DeviceArray]] = {}
        self._vector_tables: dict[tuple[int, int], DeviceArray] = {}  # By that id and the number of vectors.

    def parse_points(self, blocks: Any, site: Any, argument: str = "blocks") -> list[HookPoint]:
        """Return the hook points of `site` in `blocks`, or raise NotApplicable if a block lacks it."""
        if not isinstance(site, str) or site not in get_args(Site):
            prefix = argument.rpartition("block")[0]
            raise SetupError(f"`{prefix}site` is {reprlib.repr(site)}. Use one of {', '.join(get_args(Site))}.")
        points = [
            HookPoint(block, site) for block in arrays.parse_indices(blocks, self._block_count, argument).tolist()
        ]
        if site != "residual":
            for point in points:
                self._get_site_info().require_site(site, point.block)
        return points

    def parse_operations(self, edits: Any) -> Sequence[Operation]:
        """Return the operations of `edits`, which are applied together. Their variants are the prompts."""
        group = [] if edits is None else _list_items(edits)
        if any(isinstance(edit, Sweep) for edit in group):
            raise SetupError("`edits` has a Sweep, but these edits are applied together. Give its edits one at a time.")
        parts = self._parse_group(group, "edits", first_edit_index=0)[0]
        return self._merge_parts(parts, lambda part: part.prompts)

    def parse_variants(self, edits: Any, positions: Any) -> tuple[Variants, tuple[int, int, int]]:
        """Return the variants for `Study.edited`, and the [prompt, edit, position] shape of their outputs.

        Raises:
            SetupError: If an argument is invalid.
            NotApplicable: If the model lacks an edit's site.
        """
        items = _list_items(edits)
        if not items:
            raise SetupError("`edits` is empty. Give one or more edits from graphicl.edits.")
        parts: list[_Part] = []
        group_positions: list[list[Ints]] = []
        edit_count = 0
        for index, item in enumerate(items):
            is_group = isinstance(item, list | tuple)
            group_parts, sweep_size, edit_positions = self._parse_group(
                list(item) if is_group else [item], f"edits[{index}]", edit_count, is_indexed=is_group
            )
            parts += group_parts
            group_positions += [edit_positions] * sweep_size
            edit_count += sweep_size
        prompt_count = len(self._lengths)
        if isinstance(positions, str) and positions == OWN_POSITIONS:
            own_positions = _stack_own_positions(group_positions)
            shape = prompt_count, edit_count, own_positions.shape[2]
            operations = self._merge_parts(
                parts,
                lambda part: np.ravel_multi_index((part.prompts, part.edit_indices, part.position_indices), shape),
            )
            prompts = np.arange(prompt_count).repeat(edit_count * shape[2])
            return Variants(prompts, own_positions.reshape(-1, 1), operations), shape
        output_positions = arrays.parse_positions(positions, self._lengths)
        operations = self._merge_parts(parts, lambda part: part.prompts * edit_count + part.edit_indices)
        variants = Variants(
            np.arange(prompt_count).repeat(edit_count), output_positions.repeat(edit_count, axis=0), operations
        )
        return variants, (prompt_count, edit_count, output_positions.shape[1])

    def _parse_group(
        self, group: Sequence[Any], argument: str, first_edit_index: int, is_indexed: bool = True
    ) -> tuple[list[_Part], int, list[Ints]]:
        """Return the parts of edits that are applied together, the size of their sweep, and each one's positions."""
        parts: list[_Part] = []
        sweep_sizes = set()
        edit_positions = []
        for index, item in enumerate(group):
            name = f"{argument}[{index}]" if is_indexed else argument
            edit = item.edit if isinstance(item, Sweep) else item
            if not isinstance(edit, Replace | Add if isinstance(item, Sweep) else Edit):
                raise SetupError(
                    f"`{name}` is {reprlib.repr(item)}. Give a Replace, Add, Zero or Project from graphicl.edits, or a "
                    "Sweep of a Replace or an Add."
                )
            if id(edit.position) not in self._parsed_positions:
                positions = arrays.parse_index_lists(edit.position, self._lengths, f"{name}.position")
                self._parsed_positions[id(edit.position)] = edit.position, positions
            positions = self._parsed_positions[id(edit.position)][1]
            part, sweep_size = self._parse_edit(edit, isinstance(item, Sweep), positions, name)
            rank = sum(other.key[1] == part.key[1] for other in parts)
            parts.append(replace(part, key=(rank, *part.key[1:]), edit_indices=part.edit_indices + first_edit_index))
            sweep_sizes.add(sweep_size)
            edit_positions.append(positions)
        if len(sweep_sizes) > 1:
            raise SetupError(
                f"`{argument}` applies sweeps of the sizes {sorted(sweep_sizes)} together. Make each of its edits a "
                "Sweep of the same size."
            )
        return parts, max(sweep_sizes, default=1), edit_positions

    def _parse_edit(self, edit: Edit, is_sweep: bool, positions: Ints, name: str) -> tuple[_Part, int]:
        """Return the entries of `edit` at its [prompt, position] `positions`, and the size of its sweep."""
        point, *other_points = self.parse_points(edit.block, edit.site, f"{name}.block")
        if other_points:
            raise SetupError(f"`{name}.block` is {reprlib.repr(edit.block)}. Give one integer.")
        prompt_count = len(self._lengths)
        heads, head_count = np.zeros((prompt_count, 1), dtype=int), 1
        if edit.head is not None:
            if point.site != "head":
                raise SetupError(f"`{name}.head` is {reprlib.repr(edit.head)}, but its site is not 'head'. Set that.")
            head_count = self._get_site_info().head_count
            heads = arrays.parse_index_lists(edit.head, np.full(prompt_count, head_count), f"{name}.head")
        vectors, vector_indices = self._parse_vectors(edit, is_sweep, positions, name)
        sweep_size = vector_indices.shape[1]
        is_entry = (positions[:, None, :, None] >= 0) & (heads[:, None, None, :] >= 0)
        prompts, edit_indices, position_indices, head_indices = np.nonzero(is_entry.repeat(sweep_size, axis=1))
        strengths = np.ones(prompt_count, dtype=np.float32)
        if isinstance(edit, Add):
            strengths = arrays.parse_per_prompt_numbers(edit.strength, prompt_count, f"{name}.strength")
        columns = {
            "positions": positions[prompts, position_indices],
            "vector_indices": vector_indices[prompts, edit_indices, position_indices],
            "strengths": strengths[prompts],
            "heads": heads[prompts, head_indices],
        }
        if self._to_device is None and isinstance(edit, Replace | Add):
            is_finite = np.isfinite(vectors).all(axis=1)  # Rows for the padding of a shorter prompt may be NaN.
            if not is_finite[columns["vector_indices"]].all():
                raise SetupError(
                    f"`{name}.{_get_value_field(edit)}` has a number that is not finite. Check how it was computed."
                )
        basis_id = id(edit.basis) if isinstance(edit, Project) else 0
        key = 0, point, _KINDS[type(edit)], head_count, vectors.shape[1], basis_id
        return _Part(key, vectors, prompts, edit_indices, position_indices, columns), sweep_size

    def _parse_vectors(self, edit: Edit, is_sweep: bool, positions: Ints, name: str) -> tuple[DeviceArray, Ints]:
        """Return the [vector, width] values of `edit`, and the [prompt, sweep, position] index of each entry's."""
        prompt_count, position_count = positions.shape
        no_indices = np.zeros((prompt_count, 1, position_count), dtype=int)
        if isinstance(edit, Zero):
            return np.zeros((0, 0), dtype=np.float32), no_indices
        argument = f"{name}.{_get_value_field(edit)}"
        value = getattr(edit, _get_value_field(edit))
        has_head_axis = edit.site == "head" and edit.head is None
        if isinstance(edit, Project):
            basis = arrays.parse_floats(value, argument)
            if basis.ndim > 2 + has_head_axis or not np.isfinite(basis).all():
                raise SetupError(f"`{argument}` has shape {basis.shape}. Give [rank, width] finite numbers.")
            basis = basis.reshape(len(basis) if basis.ndim > 1 + has_head_axis else 1, -1).astype(float)
            norms = np.linalg.norm(basis, axis=1, keepdims=True)
            return orth((basis / np.where(norms, norms, 1)).T, _RANK_TOLERANCE).T.astype(np.float32), no_indices
        if id(value) not in self._parsed_values:
            parsed = self._to_device(value) if self._to_device else arrays.parse_floats(value, argument)
            self._parsed_values[id(value)] = value, parsed
        values = self._parsed_values[id(value)][1]
        width_axis = values.ndim - 1 - has_head_axis
        if width_axis < is_sweep or (has_head_axis and values.shape[-2] != self._get_site_info().head_count):
            raise _build_shape_error(argument, values, positions)
        shape = _expand_leading_axes(tuple(values.shape[:width_axis]), is_sweep, prompt_count)
        if len(shape) != 3 or shape[0] not in (1, prompt_count) or shape[2] not in (1, position_count):
            raise _build_shape_error(argument, values, positions)
        indices = np.arange(np.prod(shape)).reshape(shape)
        if (id(value), indices.size) not in self._vector_tables:
            self._vector_tables[id(value), indices.size] = values.reshape(indices.size, -1)
        vectors = self._vector_tables[id(value), indices.size]
        return vectors, np.broadcast_to(indices, (prompt_count, shape[1], position_count))

    def _merge_parts(self, parts: Sequence[_Part], find_variants: Callable[[_Part], Ints]) -> list[Operation]:
        """Return one operation for the `parts` of each key. `find_variants` gives the variant of each entry."""
        parts_by_key: dict[tuple[Any, ...], list[_Part]] = {}
        for part in sorted(parts, key=lambda part: part.key[0]):
            if len(part.prompts):
                parts_by_key.setdefault(part.key, []).append(part)
        operations = []
        for (_, point, kind, head_count, _, _), key_parts in parts_by_key.items():
            tables = list({id(part.vectors): part.vectors for part in key_parts}.values())
            if kind in ("zero", "project"):
                tables = tables[:1]
            offsets = dict(zip(map(id, tables), np.cumsum([0, *map(len, tables)]), strict=False))
            vectors = tables[0] if len(tables) == 1 else array_namespace(*tables).concat(tables)
            columns = {
                name: np.concatenate([part.columns[name] for part in key_parts]) for name in key_parts[0].columns
            }
            part_offsets = [offsets.get(id(part.vectors), 0) for part in key_parts]
            columns["vector_indices"] += np.repeat(part_offsets, [len(part.prompts) for part in key_parts])
            variants = np.concatenate([find_variants(part) for part in key_parts])
            operation = Operation(point, kind, vectors, variants, head_count=head_count, **columns)
            operations.append(operation.select_entries(np.argsort(variants, kind="stable")))
        return operations


def _list_items(edits: Any) -> list[Any]:
    """Return `edits`, which is one edit or an iterable of them, as a list."""
    return list(edits) if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]


def _get_value_field(edit: Edit) -> str:
    """Return the name of the attribute that holds the values of `edit`."""
    return {Replace: "state", Add: "vector", Project: "basis"}[type(edit)]


def _expand_leading_axes(shape: tuple[int, ...], is_sweep: bool, prompt_count: int) -> tuple[int, ...]:
    """Return the `shape` of the axes before a value's width as (prompt, sweep, position), with 1 for an absent axis."""
    if is_sweep:
        return (1, *shape, 1) if len(shape) == 1 else (*shape, 1)[: max(3, len(shape))]
    if len(shape) == 1 and prompt_count == 1:  # With one prompt, a single axis can only be that of the positions.
        return 1, 1, shape[0]
    prompt_size, *position_sizes = shape or (1,)
    return prompt_size, 1, *(position_sizes or [1])


def _build_shape_error(argument: str, values: DeviceArray, positions: Ints) -> SetupError:
    """Return the error for `values` whose shape does not fit the [prompt, position] `positions` of their edit."""
    prompt_count, position_count = positions.shape
    return SetupError(
        f"`{argument}` has shape {tuple(values.shape)}. Give [width], one for each of {prompt_count} prompts, or "
        f"[{prompt_count}, {position_count}, width] for each position. For all heads together, width is "
        "[head, head width], and a Sweep has its axis after the prompts'."
    )


def _stack_own_positions(group_positions: Sequence[Sequence[Ints]]) -> Ints:
    """Return the [prompt, edit, position] positions of the groups of edits, which are read where they edit.

    Args:
        group_positions: For each group, the [prompt, position] positions of each of its edits. An empty group is read
            at the positions of the first group that has edits.
    """
    default = next((positions[0] for positions in group_positions if positions), None)
    for positions in group_positions:
        is_regular = default is not None and all(row.shape == default.shape and row.min() >= 0 for row in positions)
        if not is_regular or not all(np.array_equal(row, positions[0]) for row in positions):
            raise SetupError(
                f"`positions` is '{OWN_POSITIONS}', so all edits need equally many positions in every prompt, and "
                "edits that are applied together need the same ones. Change their `position`."
            )
    return np.stack([positions[0] if positions else default for positions in group_positions], axis=1)  # type: ignore[misc]
