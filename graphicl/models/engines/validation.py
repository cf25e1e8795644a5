"""Load-time validation: compares each fast path with reference outputs from the model's unmodified forward pass."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graphicl.common.arrays import Floats, Ints
from graphicl.errors import SetupError, get_first_line, is_out_of_memory
from graphicl.models.engines.full_passes import FullPassEngine
from graphicl.models.protocol import Engine, Prompt, PromptCache, ReadSpec
from graphicl.models.runtime.attention import AttentionInputs, compute_causal_attention, override_attention
from graphicl.models.runtime.devices import prepare_forward_pass, to_numpy
from graphicl.models.runtime.hooked_model import Backend, HookedModel, Hooks
from graphicl.models.variants import HookPoint, Operation, Variants

# The largest error between two passes that rounding explains, relative to the standard deviation of the logits.
ROUNDING_TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
_MIN_GRADIENT_TOLERANCE = 0.02  # Gradients have larger rounding errors than logits.
SHORT_LENGTH = 40  # The length in tokens of the short prompt, which most checks use.
_SHIFTED_ROWS_LENGTH = 256  # Limited because each position holds logits for the whole vocabulary.
_SUFFIX_LENGTH = 4  # The long prompt is edited at position -_SUFFIX_LENGTH.
_MIN_LOGIT = -1e9  # Replaces -inf, so that differences between logits are finite.


class OutputMismatchError(Exception):
    """A fast path's output differs from that of the model's unmodified forward pass."""


def run_check(check: Callable[[], object]) -> str | None:
    """Call `check`, and return the reason for its failure, or None if it passes.

    An unsupported architecture can raise any exception, so all are caught except out-of-memory errors.
    """
    try:
        check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, OutputMismatchError):
            return get_first_line(error)
        return f"it raised {type(error).__name__}: {get_first_line(error)}"
    return None


class AttentionLayer(NamedTuple):
    """One call to graphicl's attention: the index of the calling block, and its number of query heads."""

    block: int
    head_count: int


class EngineValidator:
    """Records a model's reference outputs, and checks engines against them.

    It uses a short prompt, and a long one of the run's maximum length. Each `check_*` method raises
    OutputMismatchError on a mismatch. Those for edits need `record_reference_edits` to be called first.
    """

    @prepare_forward_pass()
    def __init__(self, network: HookedModel, length: int) -> None:
        """Record the reference logits, and set `network.stream_axis` if the model has several residual streams.

        Args:
            network: The model, which must have no overrides yet.
            length: The long prompt's length in tokens.

        Raises:
            SetupError: If the model is not a causal stack of blocks with finite logits, as the claims assume.
        """
        self.network = network
        self._reference_engine = FullPassEngine(network)
        self._model_name = type(network.model).__name__
        self._tolerance = ROUNDING_TOLERANCES.get(network.model.dtype, 2e-4)

        # A few tokens, often repeated as in a walk, make the output depend on the whole prompt.
        rng = np.random.default_rng(0)
        vocabulary_size = network.model.get_input_embeddings().weight.shape[0]
        distinct_ids = rng.choice(np.arange(vocabulary_size // 50, vocabulary_size // 2), 16)
        ids = rng.choice(distinct_ids, max(length, _SUFFIX_LENGTH + 1))
        self._long_prompt = Prompt(ids)
        self._short_prompt = Prompt(ids[:SHORT_LENGTH])

        short_ids = self.upload_short_prompt()
        self._reference_logits = self._compute_reference_logits(short_ids)  # [position, vocabulary]
        self._require_causality(short_ids)
        # A model may suppress some tokens with very low logits.
        is_allowed = self._reference_logits.min(axis=0) > self._reference_logits.max() - 1e4
        self._tokens = np.sort(rng.permutation(np.flatnonzero(is_allowed))[:1024])
        max_tolerance = ROUNDING_TOLERANCES[torch.float16]
        if self._tolerance < max_tolerance:
            self._tolerance = float(np.clip(20 * self._measure_rounding_sensitivity(), self._tolerance, max_tolerance))

    def upload_short_prompt(self) -> Tensor:
        """Return the short prompt's [1, position] token ids on the device."""
        return self._reference_engine.upload_ids([self._short_prompt])

    def _hook_every_block(self, hook: Callable[[Tensor], Tensor]) -> Hooks:
        """Return hooks that apply `hook` to the output of every block."""
        return dict.fromkeys(map(HookPoint, range(len(self.network.blocks))), hook)

    def _compute_reference_logits(self, ids: Tensor) -> Floats:
        """Return the [position, vocabulary] logits of `ids`, and detect the residual stream axis.

        Raises:
            SetupError: If a block does not output exactly one state per token, or a logit is NaN.
        """
        shapes: list[tuple[int, ...]] = []

        def record_shape(_module: nn.Module, _inputs: Any, output: Any) -> None:
            shapes.append(tuple((output if isinstance(output, Tensor) else output[0]).shape))

        with ExitStack() as stack:
            for block in self.network.blocks:
                stack.enter_context(block.register_forward_hook(record_shape))
            logits: Floats = to_numpy(self.network.compute_logits(ids, {}, torch.arange(ids.shape[1]), None))
        if shapes and len(shapes[0]) == 4:
            stream_axis = 2 if shapes[0][:2] == tuple(ids.shape) else 0
            self.network.stream_axis = stream_axis
            shapes = [shape[:stream_axis] + shape[stream_axis + 1 :] for shape in shapes]
        if len(shapes) != len(self.network.blocks) or {shape[:-1] for shape in shapes} != {tuple(ids.shape)}:
            raise SetupError(
                f"{self._model_name} does not send each token once through each of its blocks, so a layer has no "
                "unique state. Choose another model."
            )
        if np.isnan(logits).any():
            raise SetupError(
                f"{self._model_name} gives values that are not finite. Half precision can overflow: try "
                "--dtype=float32."
            )
        return np.maximum(logits, _MIN_LOGIT)

    def _require_causality(self, ids: Tensor) -> None:
        """Raise SetupError if changing the second half of `ids` changes the logits of the first half."""
        midpoint = ids.shape[1] // 2
        changed_ids = torch.cat([ids[:, :midpoint], ids[:, midpoint:] + 1], dim=1)
        logits = to_numpy(self.network.compute_logits(changed_ids, {}, torch.arange(midpoint), None))
        logits = np.maximum(logits, _MIN_LOGIT)
        position_errors = list(map(_compute_relative_error, logits, self._reference_logits[:midpoint]))
        # Use the median, because a different batch can flip a router's choice of experts at a few positions.
        if np.median(position_errors) > self._tolerance / 10:
            raise SetupError(
                f"{self._model_name} is bidirectional: a later token changes an earlier output, so it would see the "
                "token that it must predict. Choose a causal language model."
            )

    def _measure_rounding_sensitivity(self) -> float:
        """Return the logits' relative error when every state is perturbed in its last float32 bit.

        Some models amplify such a perturbation a thousandfold.
        """
        rng = np.random.default_rng(0)

        def perturb_state(hidden: Tensor) -> Tensor:
            """Return `hidden` with relative noise of the size of float32's last bit."""
            return hidden + hidden * torch.tensor(rng.normal(0, 2**-23, hidden.shape)).to(hidden)

        hooks = self._hook_every_block(perturb_state)
        ids = self.upload_short_prompt()
        logits = self.network.compute_logits(ids, hooks, torch.arange(ids.shape[1]), torch.tensor(self._tokens))
        return _compute_relative_error(to_numpy(logits), self._reference_logits[:, self._tokens])

    def _require_close(self, actual: Floats, expected: Floats, description: str, min_tolerance: float = 0) -> None:
        """Raise OutputMismatchError if the shapes differ, or the relative error is NaN or exceeds the tolerance."""
        if actual.shape != expected.shape:
            raise OutputMismatchError(f"{description} are off")
        error = _compute_relative_error(actual, expected)
        if not error <= max(self._tolerance, min_tolerance):
            raise OutputMismatchError(f"{description} are off by {error:.2g} of their spread")

    @prepare_forward_pass()
    def check_logits(self, backend: Backend | None = None) -> None:
        """Check the unedited logits of `backend`, both for selected tokens and for the whole vocabulary.

        `backend` defaults to the network, with its current overrides.
        """
        backend = backend or self.network
        ids = self.upload_short_prompt()
        positions = np.array([1, len(self._reference_logits) - 1])
        selected_logits = backend.compute_logits(ids, {}, torch.tensor(positions), torch.tensor(self._tokens))
        all_logits = backend.compute_logits(ids, {}, torch.tensor(positions), None)
        if all_logits.shape[-1] != self._reference_logits.shape[-1]:
            raise OutputMismatchError("its vocabulary is not that of the head's weights")
        expected = self._reference_logits[positions][:, self._tokens]
        for logits in (selected_logits, all_logits[..., self._tokens]):
            self._require_close(to_numpy(logits), expected, "its logits")

    @prepare_forward_pass()
    def list_attention_layers(self) -> list[AttentionLayer]:
        """Return the calls that one forward pass makes to graphicl's attention, in order."""
        layers: list[AttentionLayer] = []
        current_block = 0

        def record_layer(_layer: int, inputs: AttentionInputs) -> Tensor:
            layers.append(AttentionLayer(current_block, head_count=inputs.query.shape[1]))
            return compute_causal_attention(inputs)

        def advance_block(hidden: Tensor) -> Tensor:
            """Count one more finished block, and return its output `hidden` unchanged."""
            nonlocal current_block
            current_block += 1
            return hidden

        with override_attention(record_layer):
            self.network.run_hooks(self.upload_short_prompt(), self._hook_every_block(advance_block))
        return layers

    def check_padding(self, engine: Engine) -> None:
        """Check that a prompt's outputs are unchanged when `engine` batches it with a longer prompt."""
        length = len(self._short_prompt.ids)
        prompts = [Prompt(self._short_prompt.ids[: length // 2]), self._short_prompt]
        positions = np.array([[length // 2 - 1], [length - 1]])
        actual = engine.read(prompts, ReadSpec(self._tokens, positions, [], positions)).log_probabilities
        self._require_close(
            actual, self._reference_logits[positions][..., self._tokens], "the logits of padded prompts"
        )

    @prepare_forward_pass()
    def record_reference_edits(self, include_long_prompt: bool) -> None:
        """Record the outputs of full passes that swap two positions' states, at early, middle and late blocks.

        Args:
            include_long_prompt: Whether to record one edit of the long prompt too, which `check_edits` needs.

        Raises:
            SetupError: If the model cannot run the long prompt.
        """
        last_block = len(self.network.blocks) - 1
        self._points = list(map(HookPoint, sorted({0, 1, last_block // 2, last_block - 1, last_block})))
        cache = self._cache_short_prompt(self._reference_engine, self._points)
        self._reference_states = self._stack_states(cache)
        self._swaps = self._build_swaps(self._points, self._reference_states)
        self._reference_edit_outputs = self._compute_outputs(cache, self._swaps)
        if include_long_prompt:
            self._reference_long_outputs = self._compute_long_edit_outputs()

    @property
    def _positions(self) -> Ints:
        """The two positions of the short prompt that are edited."""
        return np.array([len(self._short_prompt.ids) - 1, len(self._short_prompt.ids) // 2])

    def _cache_short_prompt(self, engine: Engine, points: Sequence[HookPoint]) -> PromptCache:
        """Return the cache of `engine` for edits of the short prompt at `points` and `_positions`."""
        return engine.cache([self._short_prompt], points, self._positions[None])

    def _stack_states(self, cache: PromptCache) -> Floats:
        """Return the [block, position, width] states of the validated blocks in `cache`."""
        return np.stack([to_numpy(cache.get_activations(point))[0] for point in self._points])

    def _build_swaps(self, points: Sequence[HookPoint], activations: Iterable[Floats]) -> Variants:
        """Return two variants for each of `points`, which give one of `_positions` the other's `activations`."""
        operations = []
        for index, (point, values) in enumerate(zip(points, activations, strict=True)):
            operation = Operation.from_replacements(point, values[::-1], self._positions)
            operations.append(replace(operation, variants=2 * index + operation.variants))
        output_positions = np.tile(self._positions, len(points))[:, None]
        return Variants(np.zeros(len(output_positions), dtype=int), output_positions, operations)

    def _compute_outputs(self, cache: PromptCache, variants: Variants) -> Floats:
        """Return the [variant, output, token] log-probabilities of `variants`, on the host."""
        return to_numpy(cache.compute_outputs(variants, self._tokens, normalize=True))

    def _compute_long_edit_outputs(self) -> Floats:
        """Edit block 0 of the long prompt, and return [2, token] log-probabilities: at the edit, and at the end."""
        length = len(self._long_prompt.ids)
        positions = np.array([[length - _SUFFIX_LENGTH, length - 1]])
        operation = Operation.from_replacements(HookPoint(0), self._reference_states[0, 1:], positions[0, :1])
        try:
            spec = ReadSpec(self._tokens, positions, [], positions, [operation])
            log_probabilities: Floats = self._reference_engine.read([self._long_prompt], spec).log_probabilities[0]
        except (IndexError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise SetupError(
                f"{self._model_name} cannot take a prompt of {length:,} tokens, though its config sets no such limit "
                f"({get_first_line(error)}). Shorten the profile's lengths."
            ) from error
        return log_probabilities

    def check_edits(self, engine: Engine) -> PromptCache:
        """Check the states of `engine` and its edits that are read in place. Return its cache of the long prompt.

        The edits cover several blocks together, later blocks without the earlier ones, and the long prompt.
        """
        cache = self._cache_short_prompt(engine, self._points)
        self._require_close(self._stack_states(cache), self._reference_states, "its states")
        for start in range(0, len(self._swaps), 4):
            actual = self._compute_outputs(cache, self._swaps.select(np.arange(start, len(self._swaps))))
            self._require_close(actual, self._reference_edit_outputs[start:], "the logits of edits")
        # A swap overwrites the state, which would hide an error before it, such as a wrong position embedding.
        actual = self._compute_outputs(cache, Variants(np.zeros(2, dtype=int), self._positions[:, None]))[:, 0]
        self._require_close(actual, self._reference_logits[self._positions][:, self._tokens], "its unedited logits")

        length = len(self._long_prompt.ids)
        cache = engine.cache([self._long_prompt], [HookPoint(0)], np.array([[length - _SUFFIX_LENGTH, length - 1]]))
        actual = self._run_long_edit(cache, length - _SUFFIX_LENGTH)
        self._require_close(actual, self._reference_long_outputs[0], "the logits of an edit far into a prompt")
        return cache

    def _run_long_edit(self, cache: PromptCache, output_position: int) -> Floats:
        """Return the [token] log-probabilities under the long prompt's edit, which runs after another variant."""
        positions = np.full(2, len(self._long_prompt.ids) - _SUFFIX_LENGTH)
        operation = Operation.from_replacements(HookPoint(0), self._reference_states[0], positions)
        variants = Variants(np.zeros(2, dtype=int), np.full((2, 1), output_position), [operation])
        log_probabilities: Floats = self._compute_outputs(cache, variants)[1, 0]
        return log_probabilities

    def check_suffix_edits(self, long_cache: PromptCache) -> None:
        """Check that an edit propagates to a later position, in the `long_cache` that `check_edits` returned."""
        actual = self._run_long_edit(long_cache, len(self._long_prompt.ids) - 1)
        self._require_close(actual, self._reference_long_outputs[1], "the logits")

    def check_shifted_rows(self, engine: Engine) -> None:
        """Check that an unedited span gives the model's own outputs at every position.

        A hook that acts on `hidden[:, index]` would act on another row than the position that it was written for.
        """
        prompt = Prompt(self._long_prompt.ids[:_SHIFTED_ROWS_LENGTH])
        positions = np.arange(1, len(prompt.ids))[None]
        expected = self._reference_engine.read([prompt], ReadSpec(self._tokens, positions, [], positions))
        cache = engine.cache([prompt], [HookPoint(0)], positions)
        actual = self._compute_outputs(cache, Variants(np.zeros(1, dtype=int), positions))
        self._require_close(actual, expected.log_probabilities, "the logits of unedited rows")

    def check_site_edits(self, engine: Engine, points: Sequence[HookPoint]) -> None:
        """Check edits at `points`, inside blocks, that are read in place and at the short prompt's end."""
        reference_cache = self._cache_short_prompt(self._reference_engine, points)
        # Amplify the swap, so that an error shows even where the sublayer's output is small.
        activations = [3 * to_numpy(reference_cache.get_activations(point))[0] for point in points]
        swaps = self._build_swaps(points, activations)
        cache = self._cache_short_prompt(engine, points)
        for variants in (swaps, replace(swaps, output_positions=np.full((len(swaps), 1), self._positions[0]))):
            variants = variants.select(np.arange(1, len(variants), 2))
            actual = self._compute_outputs(cache, variants)
            self._require_close(actual, self._compute_outputs(reference_cache, variants), "the logits of edits")

    def check_gradients(self, engine: Engine) -> None:
        """Check the gradient of `engine` with respect to a middle block's state."""
        actual = self._compute_gradient(engine)
        self._require_close(actual, self._reference_gradient, "its gradients", _MIN_GRADIENT_TOLERANCE)

    @cached_property
    def _reference_gradient(self) -> Floats:
        """The gradient from a full pass. `check_gradient_flow` computes it, before any kernel is replaced."""
        return self._compute_gradient(self._reference_engine)

    def _compute_gradient(self, engine: Engine) -> Floats:
        """Return the gradient of a fixed random projection of the outputs, with respect to a middle block's state."""
        point = self._points[len(self._points) // 2]
        position = self._positions[:1]
        cache = engine.cache([self._short_prompt], [point], position[None])
        operation = Operation.from_replacements(point, cache.get_activations(point)[0], position)
        variants = Variants(np.zeros(1, dtype=int), position[None], [operation])
        log_probabilities, backpropagate = cache.compute_with_gradient(variants, self._tokens)
        return to_numpy(backpropagate(np.random.default_rng(0).normal(size=log_probabilities.shape)))

    def check_gradient_flow(self) -> None:
        """Check that gradients flow through every linear projection, while recording the reference gradient.

        Quantized activations block the gradient through a projection without raising an error. The residual stream
        still carries a gradient, so each projection is tested separately.
        """
        blocked_names = []

        def record_if_blocked(name: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            """Record `name` if this projection passes no gradient back to its input."""
            # A model disables autograd where it selects keys, as in sparse attention.
            if inputs and torch.is_grad_enabled() and _is_gradient_blocked(inputs[0], output):
                blocked_names.append(name)

        with ExitStack() as stack:
            for name, module in self.network.blocks.named_modules():
                if isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_hook(partial(record_if_blocked, name)))
            self._reference_gradient  # noqa: B018 (runs the forward pass that calls the hooks)
        if blocked_names:
            raise OutputMismatchError(
                f"they do not pass through {len(blocked_names)} of its projections, such as {blocked_names[0]}"
            )


def _is_gradient_blocked(hidden: Any, output: Any) -> bool:
    """Return True if `hidden` requires gradients, but a projection's non-zero `output` passes none back to it."""
    if not (isinstance(hidden, Tensor) and hidden.requires_grad and isinstance(output, Tensor) and output.any()):
        return False
    if not output.requires_grad:
        return True
    gradient: Tensor | None
    (gradient,) = torch.autograd.grad(output, hidden, output.detach(), retain_graph=True, allow_unused=True)
    return gradient is None or not gradient.any()


def _compute_relative_error(actual: Floats, expected: Floats) -> float:
    """Return the root mean square of std(actual - expected) / std(expected), with each std over the last axis."""
    expected_std = np.maximum(expected.std(axis=-1, dtype=float), 1e-30)
    error_std = (actual - expected).std(axis=-1, dtype=float)
    return float(np.sqrt(np.mean((error_std / expected_std) ** 2)))
