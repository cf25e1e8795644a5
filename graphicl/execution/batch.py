"""Batch: the model as a measurement function sees it. Every reading and edit of a model goes through this class."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from graphicl.common.arrays import ArrayTransfer, DeviceArray, Floats, Ints
from graphicl.edits import Add, Replace, Sweep
from graphicl.errors import SetupError
from graphicl.execution.inputs.arrays import parse_indices, parse_positions
from graphicl.execution.inputs.edits import EditParser
from graphicl.execution.measurement import Trial
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Engine, Prompt, PromptCache, Reading, ReadSpec, get_lengths
from graphicl.models.variants import HookPoint, Variants
from graphicl.store.keys import compute_digest


@dataclass(frozen=True)
class LoadedModel:
    """What a batch needs of its runner.

    Attributes:
        info: The model's description.
        engine: The loaded model.
        kept_caches: The single-prompt caches that outlive their batch, by a digest of the prompt and the hook points.
    """

    info: ModelInfo
    engine: Engine
    kept_caches: MutableMapping[str, PromptCache]

    def create_parser(self, prompts: Sequence[Prompt]) -> EditParser:
        """Return a parser for edits of `prompts`, which leaves their values on the device."""
        to_device = self.engine.transfer.to_device
        return EditParser(self.info.blocks, get_lengths(prompts), self.engine.describe_sites, to_device)

    def parse_tokens(self, tokens: Any) -> Ints:
        """Return `tokens` as a list of ids."""
        return parse_indices(tokens, self.info.vocabulary_size, "tokens", allow_negative=False)

    def count_replays(self, variants: Variants) -> None:
        """Add the positions that `variants` span to the engine's usage."""
        self.engine.usage.replays += int(variants.find_spans()[1].sum())

    def split_heads(self, activations: DeviceArray, site: str) -> DeviceArray:
        """Return [..., width] `activations`, as [..., head, head width] if they are of the site "head"."""
        if site != "head":
            return activations
        return activations.reshape(*activations.shape[:-1], self.engine.describe_sites().head_count, -1)


class Batch:
    """Some trials of a measurement, with methods that run their prompts on the model.

    `blocks`, `positions`, `site` and `edits` are as for a study's methods of the same purpose. `tokens` is one list of
    ids.

    Attributes:
        trials: The trials, which have equally many prompts and array parameters of equal shapes.
        prompts: The prompts of all trials, in order.
    """

    def __init__(self, model: LoadedModel, trials: Sequence[Trial], shared_blocks: Sequence[int] = ()) -> None:
        """Create a batch. Its first `cache` also covers `shared_blocks`, for a second measurement to reuse."""
        self.trials = trials
        self.prompts = [prompt for trial in trials for prompt in trial.prompts]
        self._model = model
        self._shared_blocks = list(shared_blocks)
        self._last_cache: CachedPrompts | None = None

    @property
    def transfer(self) -> ArrayTransfer:
        """The functions `to_device` and `to_host`, which move arrays to and from the model's device."""
        return self._model.engine.transfer

    def stack_parameter(self, name: str) -> np.ndarray:
        """Return the parameter `name` of every trial, stacked along a new first axis."""
        return np.stack([trial.parameters[name] for trial in self.trials])

    def select_trials(self, indices: Sequence[int]) -> "Batch":
        """Return a batch of the trials at `indices`."""
        return Batch(self._model, [self.trials[index] for index in indices])

    def read(
        self,
        *,
        tokens: Any = None,
        positions: Any = -1,
        blocks: Any = None,
        state_positions: Any = -1,
        site: str = "residual",
        edits: Any = None,
        keep: Sequence[int] = (),
    ) -> Reading:
        """Run the prompts once, and return their log-probabilities and their activations as numpy arrays.

        Args:
            tokens: The ids whose log-probabilities are read, if any.
            positions: The positions at which they are read.
            blocks: The blocks whose activations are read, if any.
            state_positions: The positions at which those are read.
            site: The site at which those are read.
            edits: Edits that are applied together.
            keep: The indices of prompts whose pass is kept for `get_kept_cache(blocks)`, in any later measurement.
                This needs `tokens` and `blocks`, at the residual site and without edits.
        """
        if tokens is None and blocks is None:
            raise SetupError("`tokens` and `blocks` are both None, so there is nothing to read. Give either or both.")
        if len(keep) and (tokens is None or blocks is None or site != "residual" or edits):
            raise SetupError("`keep` needs `tokens` and `blocks`, at the residual site. Give those, and no `edits`.")
        parser = self._model.create_parser(self.prompts)
        lengths = get_lengths(self.prompts)
        output_positions = parse_positions(positions, lengths)
        spec = ReadSpec(
            np.zeros(0, dtype=int) if tokens is None else self._model.parse_tokens(tokens),
            output_positions[:, :0] if tokens is None else output_positions,
            [] if blocks is None else parser.parse_points(blocks, site),
            parse_positions(state_positions, lengths, "state_positions"),
            parser.parse_operations(edits),
        )
        if not len(keep):
            return self.run_spec(spec)
        reading, cache = self._model.engine.read_and_cache(self.prompts, spec)
        for index in keep:
            self._model.kept_caches[compute_digest(self.prompts[index], spec.points)] = cache.select_prompts([index])
        return reading

    def read_attention(self, blocks: Any, positions: Any = -1) -> Floats:
        """Return the attention weights of the queries at `positions`, [prompt, block, head, position, key]."""
        block_list = parse_indices(blocks, self._model.info.blocks, "blocks").tolist()
        for block in block_list:
            self._model.engine.describe_sites().require_site("pattern", block)
        query_positions = parse_positions(positions, get_lengths(self.prompts))
        return self._model.engine.read_patterns(self.prompts, block_list, query_positions)

    def cache(self, blocks: Any, positions: Any = -1, site: str = "residual") -> "CachedPrompts":
        """Run the prompts once, and return them ready for any number of edits of `site` in `blocks`.

        `positions` must list every position that will be edited or read.
        """
        parser = self._model.create_parser(self.prompts)
        points = parser.parse_points(blocks, site)
        cached_positions = parse_positions(positions, get_lengths(self.prompts))
        cache = self._last_cache
        if cache is None or not (
            set(points) <= set(cache.points) and np.array_equal(cached_positions, cache.positions)
        ):
            points = sorted({*points, *(HookPoint(int(block)) for block in self._shared_blocks)})
            cache = self._cache_points(points, cached_positions)
            self._last_cache = cache if self._shared_blocks else None
        return cache

    def get_kept_cache(self, blocks: Any) -> "CachedPrompts":
        """Return the prompts ready for edits of the residual stream of `blocks`, at their last position.

        A prompt is run only if neither this method nor `read` has kept its pass. The pass is then kept in memory.
        """
        engine, kept_caches = self._model.engine, self._model.kept_caches
        points = self._model.create_parser(self.prompts).parse_points(blocks, "residual")
        positions = get_lengths(self.prompts)[:, None] - 1
        keys = [compute_digest(prompt, points) for prompt in self.prompts]
        for key, prompt, prompt_positions in zip(keys, self.prompts, positions, strict=True):
            if key not in kept_caches:
                kept_caches[key] = engine.cache([prompt], points, prompt_positions[None])
        cache = engine.concatenate_caches([kept_caches[key] for key in keys])
        return CachedPrompts(self._model, cache, self.prompts, points, positions)

    def run_spec(self, spec: ReadSpec) -> Reading:
        """Return the result of `read` for arguments that are already parsed."""
        self._prepare_sites([*spec.points, *(operation.point for operation in spec.operations)])
        reading = self._model.engine.read(self.prompts, spec)
        if not spec.points:
            return reading
        return replace(reading, states=self._model.split_heads(reading.states, spec.points[0].site))

    def run_variants(self, variants: Variants, tokens: Ints) -> Floats:
        """Return the [variant, output, token] log-probabilities of `variants`, which are ordered by prompt."""
        if len(variants) == len(self.prompts):  # With one variant for each prompt, a cache would save nothing.
            no_positions = variants.output_positions[:, :0]
            spec = ReadSpec(tokens, variants.output_positions, [], no_positions, variants.operations)
            self._model.count_replays(variants)
            return self.run_spec(spec).log_probabilities
        points = sorted({operation.point for operation in variants.operations}) or [HookPoint(0)]
        self._prepare_sites(points)
        cache = self._cache_points(points, _list_used_positions(variants, len(self.prompts)))
        return self.transfer.to_host(cache.run_variants(variants, tokens, normalize=True))

    def _prepare_sites(self, points: Sequence[HookPoint]) -> None:
        """Have the engine find its sites if any of `points` needs one, as their description may be from the store."""
        if any(point.site != "residual" for point in points):
            self._model.engine.describe_sites()

    def _cache_points(self, points: Sequence[HookPoint], positions: Ints) -> "CachedPrompts":
        """Run the prompts, without the tokens after their last `positions` where that is safe, and return the cache."""
        engine = self._model.engine
        prompts = [
            replace(prompt, ids=prompt.ids[: last + 1]) if engine.can_truncate and prompt.metadata is None else prompt
            for prompt, last in zip(self.prompts, positions.max(axis=1), strict=True)
        ]
        return CachedPrompts(self._model, engine.cache(prompts, points, positions), self.prompts, points, positions)


def _list_used_positions(variants: Variants, prompt_count: int) -> Ints:
    """Return the [prompt, position] positions that `variants` read, or edit before a read one, padded by repetition."""
    last_outputs = variants.output_positions.max(axis=1)
    is_used = np.zeros((prompt_count, last_outputs.max() + 1), dtype=bool)
    is_used[variants.prompts[:, None], variants.output_positions] = True
    for operation in variants.operations:
        is_used[
            variants.prompts[operation.variants], np.minimum(operation.positions, last_outputs[operation.variants])
        ] = True
    return np.stack([np.resize(np.flatnonzero(row), is_used.sum(axis=1).max()) for row in is_used])


@dataclass(frozen=True)
class CachedPrompts:
    """Prompts that have been run once. An edit costs only the blocks and positions that it reaches.

    Its methods return arrays on the model's device, and edits may hold such arrays.

    Attributes:
        prompts: The prompts.
        points: The blocks and sites that can be edited.
        positions: [prompt, position] The positions that can be edited or read, counted from the start.
    """

    _model: LoadedModel
    _cache: PromptCache
    prompts: Sequence[Prompt]
    points: Sequence[HookPoint]
    positions: Ints

    def get_states(self, block: int, site: str = "residual") -> DeviceArray:
        """Return the unedited activations at `positions`, [prompt, position, width]."""
        points = self._model.create_parser(self.prompts).parse_points(block, site, "block")
        self._require_points(points)
        return self._model.split_heads(self._cache.get_activations(points[0]), site)

    def select_prompts(self, indices: Sequence[int]) -> "CachedPrompts":
        """Return the cached prompts at `indices`."""
        prompts = [self.prompts[index] for index in indices]
        cache = self._cache.select_prompts(indices)
        return CachedPrompts(self._model, cache, prompts, self.points, self.positions[list(indices)])

    def edited(self, edits: Any, tokens: Any, positions: Any = -1, normalize: bool = True) -> DeviceArray:
        """Return the result of `Study.edited`, [prompt, edit, position, token].

        Without `normalize` it holds logits, which cost less than log-probabilities over the whole vocabulary.
        """
        variants, shape = self._parse_variants(edits, positions)
        return self.run_variants(variants, self._model.parse_tokens(tokens), normalize).reshape(*shape, -1)

    def differentiate(
        self, edit: Replace | Add | Sweep, tokens: Any, positions: Any = -1
    ) -> tuple[DeviceArray, Callable[[DeviceArray], DeviceArray]]:
        """Return `edited([edit], tokens, positions)`, and a function that backpropagates through it once.

        The function maps a gradient with respect to those log-probabilities to the gradient with respect to the
        edit's state or vector, in that array's shape.

        Raises:
            NotApplicable: If the model's gradients cannot be used.
        """
        inner_edit = edit.edit if isinstance(edit, Sweep) else edit
        if not isinstance(inner_edit, Replace | Add):
            raise SetupError(f"`edit` is a {type(edit).__name__}. Give one Replace or Add, or a Sweep of one.")
        variants, shape = self._parse_variants([edit], positions)
        self._model.count_replays(variants)
        outputs, backpropagate = self._cache.compute_with_gradient(variants, self._model.parse_tokens(tokens))
        value_shape = np.shape(inner_edit.state if isinstance(inner_edit, Replace) else inner_edit.vector)
        return outputs.reshape(*shape, -1), lambda gradient: backpropagate(gradient.reshape(outputs.shape)).reshape(
            value_shape
        )

    def run_variants(self, variants: Variants, tokens: Ints, normalize: bool) -> DeviceArray:
        """Return the [variant, output, token] outputs of `variants` that are already parsed."""
        self._model.count_replays(variants)
        return self._cache.compute_outputs(variants, tokens, normalize)

    @cached_property
    def _is_cached(self) -> np.ndarray:
        """[prompt, position] Whether each position of each prompt is among `positions`."""
        is_cached = np.zeros((len(self.prompts), get_lengths(self.prompts).max()), dtype=bool)
        np.put_along_axis(is_cached, self.positions, True, axis=1)
        return is_cached

    def _parse_variants(self, edits: Any, positions: Any) -> tuple[Variants, tuple[int, int, int]]:
        """Return the result of `EditParser.parse_variants`, or raise SetupError if it needs what is not cached."""
        variants, shape = self._model.create_parser(self.prompts).parse_variants(edits, positions)
        self._require_points([operation.point for operation in variants.operations])
        used_positions = [(variants.prompts[:, None], variants.output_positions)]
        used_positions += [(variants.prompts[edit.variants], edit.positions) for edit in variants.operations]
        for prompts, prompt_positions in used_positions:
            if len(missing := prompt_positions[~self._is_cached[prompts, prompt_positions]]):
                raise SetupError(f"Position {missing[0]} is not cached. Add it to the `positions` of `batch.cache`.")
        return variants, shape

    def _require_points(self, points: Sequence[HookPoint]) -> None:
        """Raise SetupError unless all `points` are cached."""
        if missing := sorted(set(points) - set(self.points)):
            raise SetupError(
                f"The site '{missing[0].site}' of block {missing[0].block} is not cached. Give it to `batch.cache`."
            )
