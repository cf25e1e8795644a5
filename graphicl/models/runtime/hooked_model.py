"""Runs a transformers model's forward pass with forward hooks on its blocks and a float32 output head."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from graphicl.errors import SetupError
from graphicl.models.runtime import mixed_precision
from graphicl.models.runtime.torch_state import override_attribute
from graphicl.models.variants import HookPoint

# A hook takes [row, width] activations and returns their replacement. A row is one token of the flattened batch.
Hook = Callable[[Tensor], Tensor]
Hooks = Mapping[HookPoint, Hook]

_CPU_BATCH_TOKEN_LIMIT = 1280  # A larger batch is no faster, as its activations do not fit in the CPU cache.
_GPU_BATCH_TOKEN_LIMIT = 16_384


class StopForward(Exception):  # noqa: N818 (control flow, like StopIteration)
    """Raised by a hook to end a forward pass once all requested values have been recorded."""


class Backend(Protocol):
    """Runs a model with forward hooks on its blocks."""

    device: torch.device

    def compute_logits(self, ids: Tensor, hooks: Hooks, rows: Tensor, tokens: Tensor | None) -> Tensor:
        """Run a forward pass with `hooks`, and return float32 [*rows.shape, token] logits.

        Args:
            ids: [prompt, position] token ids.
            hooks: The functions to apply to the activations.
            rows: The indices, in the flattened `ids`, of the tokens whose logits to return.
            tokens: The token ids whose logits to return, or None for the whole vocabulary.
        """

    def run_hooks(self, ids: Tensor, hooks: Hooks) -> None:
        """Run a forward pass on [prompt, position] `ids`, at least as far as the last block in `hooks`."""

    def get_batch_token_limit(self) -> int:
        """Return the maximum number of prompt tokens for one forward pass."""


@contextmanager
def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Set `module.forward` to `forward`, and restore it on exit."""
    instance_forward = vars(module).get("forward")  # accelerate sets one on each module that it dispatches.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module).pop("forward")
        if instance_forward is not None:
            vars(module)["forward"] = instance_forward


def _find_module_lists(root: nn.Module, length: int) -> list[nn.ModuleList]:
    """Return the module lists of this `length` under `root`, except those of vision and audio encoders."""
    text_modules = (module for name, module in root.named_modules() if not re.search("vision|visual|image|audio", name))
    return [module for module in text_modules if isinstance(module, nn.ModuleList) and len(module) == length]


def find_blocks(model: Any) -> nn.ModuleList:
    """Return the text decoder's blocks: of the lists with one module per layer, the one with the most parameters.

    Raises:
        SetupError: If there is no such list, or the model has fewer than two layers.
    """
    layer_count = model.config.get_text_config().num_hidden_layers
    candidates = _find_module_lists(model.get_decoder(), layer_count) or _find_module_lists(model, layer_count)
    if not candidates or layer_count < 2:
        raise SetupError(f"{type(model).__name__} has no stack of two or more blocks to edit. Choose another model.")
    return max(candidates, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


def unwrap_adapter(model: Any) -> Any:
    """Return the transformers model within peft's wrapper, with the adapter's layers in it, or else `model`."""
    return model.get_base_model() if hasattr(model, "active_peft_config") else model


class LogitsMode(Enum):
    """How the logits are computed, from the fastest and most precise mode to the one that supports any model.

    Each value completes a note in the report.
    """

    FLOAT32 = "from the head's weights in single precision, and only where they are read"
    NATIVE_HEAD = "by the head itself, only where they are read"
    UNMODIFIED = "by the head itself, at every position"


class HookedModel:
    """The `Backend` for a transformers model. Its hooks and overrides are installed only during a forward pass.

    Attributes:
        model: The transformers model, without any peft wrapper.
        blocks: The text decoder's blocks.
        head: The output head (unembedding).
        device: The device of the input embedding.
        logits_mode: How the logits are computed.
        stream_axis: The axis of a block's output that indexes the residual streams, if the model has several.
        site_modules: The module of each hook point inside a block. For the site "head", it is the output projection.
        attention: The name of an attention implementation that overrides the model's.
        forwards: Faster replacements for the `forward` of some modules.
        gradient_forwards: Replacements that take precedence over `forwards` while autograd is enabled.
    """

    def __init__(self, model: Any) -> None:
        """Wrap a transformers `model`, or peft's wrapper around one.

        Raises:
            SetupError: If the model has no blocks to edit, or some of its weights are offloaded.
        """
        self._outer_model = model
        self.model = unwrap_adapter(model)
        self.blocks = find_blocks(self.model)
        self.head = self.model.get_output_embeddings()
        self.device: torch.device = self.model.get_input_embeddings().weight.device
        self.logits_mode = LogitsMode.UNMODIFIED
        self.stream_axis: int | None = None
        self.site_modules: dict[HookPoint, nn.Module] = {}
        self.attention: str | None = None
        self.forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.gradient_forwards: dict[nn.Module, Callable[..., Any]] = {}
        if any(weight.is_meta for weight in self.model.parameters()):
            raise SetupError(
                "The model does not fit in the GPUs' free memory. Free GPU memory, add a GPU, or use --device=cpu."
            )
        self._modules = list(self.model.modules())
        configs = (vars(module).get("config") for module in self._modules)
        self._configs = {id(config): config for config in configs if hasattr(config, "_attn_implementation_internal")}

    @property
    def candidate_logits_modes(self) -> list[LogitsMode]:
        """The modes to validate, in order of preference.

        A mode that would bypass a hook or an adapter on the head is excluded, because either can change the logits by
        less than the validation tolerance.
        """
        if self.head._forward_hooks or self.head._forward_pre_hooks:
            return [LogitsMode.UNMODIFIED]
        is_patched = "forward" in vars(self.head) and not hasattr(self.head, "_hf_hook")
        if type(self.head) is nn.Linear and not is_patched:
            return list(LogitsMode)
        return [LogitsMode.NATIVE_HEAD, LogitsMode.UNMODIFIED]

    @property
    def has_length_dependent_rope(self) -> bool:
        """Whether the rotary frequencies depend on the prompt's length, as in LongRoPE.

        Dynamic scaling does not count, as it starts only beyond the model's maximum length.
        """
        return any("longrope" in str(vars(module).get("rope_type")) for module in self._modules)

    def compute_logits(
        self, ids: Tensor, hooks: Hooks, rows: Tensor, tokens: Tensor | None, **model_inputs: Any
    ) -> Tensor:
        """Return the logits of `run_forward`, with the model's own cache disabled."""
        return self.run_forward(ids, hooks, rows, tokens, use_cache=False, **model_inputs)[0]

    def run_forward(
        self, ids: Tensor, hooks: Hooks, rows: Tensor, tokens: Tensor | None, **model_inputs: Any
    ) -> tuple[Tensor, Any]:
        """Run a forward pass with `hooks`. The model's own code applies any soft cap or scale to the logits.

        Args:
            ids: [prompt, position] token ids.
            hooks: The functions to apply to the activations.
            rows: The indices, in the flattened `ids`, of the tokens whose logits to return.
            tokens: The token ids whose logits to return, or None for the whole vocabulary.
            **model_inputs: Further keyword arguments for the model.

        Returns:
            The float32 [*rows.shape, token] logits, and the model's output object.
        """
        with ExitStack() as stack:
            self._install_overrides(stack)
            for point, hook in hooks.items():
                stack.enter_context(self._register_hook(point, hook))
            if self.logits_mode is not LogitsMode.UNMODIFIED:
                native_forward = None if self.logits_mode is LogitsMode.FLOAT32 else self.head.forward
                head_forward = partial(self._apply_head, native_forward, rows, tokens)
                stack.enter_context(replace_forward(self.head, head_forward))
            output = self._outer_model(input_ids=ids, **model_inputs)
        logits: Tensor = output.logits.flatten(0, -2)
        if self.logits_mode is LogitsMode.UNMODIFIED:
            logits = select_indices(select_indices(logits, 0, rows.flatten()), -1, tokens)
        return logits.float().reshape(*rows.shape, logits.shape[-1]), output

    def run_hooks(self, ids: Tensor, hooks: Hooks) -> None:
        """Run a forward pass on [prompt, position] `ids`, and stop after the last block in `hooks`."""
        last_point = HookPoint(max(point.block for point in hooks))

        def apply_hook_and_stop(hidden: Tensor) -> Tensor:
            """Apply any hook of the last requested block to its output, and end the pass."""
            if last_point in hooks:
                hooks[last_point](hidden)
            raise StopForward

        with suppress(StopForward):
            self.compute_logits(ids, {**hooks, last_point: apply_hook_and_stop}, ids.new_zeros(1), None)

    def _register_hook(self, point: HookPoint, hook: Hook) -> RemovableHandle:
        """Register `hook` with torch, on the input or the output of the module of `point`."""
        if point.site == "residual":
            module = self.blocks[max(point.block, 0)]
            shaped_hook = partial(_apply_hook_to_rows, hook, self.stream_axis)
        else:
            module = self.site_modules[point]
            shaped_hook = partial(_apply_hook_to_rows, hook, None)
        if point.site == "head" or point.block < 0:
            return module.register_forward_pre_hook(lambda _, inputs: (shaped_hook(inputs[0]), *inputs[1:]))
        return module.register_forward_hook(lambda _, __, output: map_hidden_state(shaped_hook, output))

    def get_free_bytes(self) -> int | None:
        """Return the smallest amount of free memory among the model's GPUs, or None if it is on no GPU."""
        gpus = {weight.device for weight in self.model.parameters() if weight.is_cuda}
        free_bytes = (
            torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu) + torch.cuda.mem_get_info(gpu)[0]
            for gpu in gpus
        )
        return min(free_bytes, default=None)

    def get_batch_token_limit(self) -> int:
        """Return the maximum number of prompt tokens for one forward pass. On a GPU they use half the free memory."""
        free_bytes = self.get_free_bytes()
        if free_bytes is None:
            return _CPU_BATCH_TOKEN_LIMIT
        width = self.model.get_input_embeddings().weight.shape[1]
        # The cached keys and values of every block, and an upper estimate of one block's temporaries.
        bytes_per_token = width * (2 * len(self.blocks) + 64) * self.model.dtype.itemsize
        return int(min(free_bytes // 2 // bytes_per_token, _GPU_BATCH_TOKEN_LIMIT))

    def _install_overrides(self, stack: ExitStack) -> None:
        """Apply evaluation mode, `attention` and the replacement forwards until `stack` closes."""
        for module in self._modules:
            if module.training:
                stack.enter_context(override_attribute(module, "training", False))
        if self.attention:  # set_attn_implementation could not restore sub-configs that differed from each other.
            for config in self._configs.values():
                stack.enter_context(override_attribute(config, "_attn_implementation_internal", self.attention))
        forwards = self.forwards | self.gradient_forwards if torch.is_grad_enabled() else self.forwards
        for module, forward in forwards.items():
            stack.enter_context(replace_forward(module, forward))

    def _apply_head(
        self,
        native_forward: Callable[[Tensor], Tensor] | None,
        rows: Tensor,
        tokens: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        """Return the logits of `tokens` in `rows`, from `native_forward` or else in float32 from the weights."""
        hidden = select_indices(hidden.flatten(0, -2), 0, rows.flatten())[None]
        if native_forward is not None:
            return select_indices(native_forward(hidden).float(), -1, tokens)
        bias = None if self.head.bias is None else select_indices(self.head.bias, 0, tokens)
        return mixed_precision.apply_linear_float32(hidden, select_indices(self.head.weight, 0, tokens), bias)


def select_indices(tensor: Tensor, axis: int, index: Tensor | slice | None) -> Tensor:
    """Return `tensor` indexed along `axis`, or all of it if `index` is None. `index` may be on another device."""
    if isinstance(index, Tensor):
        index = index.to(tensor.device)
    elif index is None:
        index = slice(None)
    return tensor[(slice(None),) * (axis % tensor.ndim) + (index,)]


def _apply_hook_to_rows(hook: Hook, stream_axis: int | None, hidden: Tensor) -> Tensor:
    """Apply `hook` to `hidden` as [row, width].

    Several residual streams are concatenated, so that a patch replaces all that later blocks read of a token.
    """
    if stream_axis is None:
        return hook(hidden.flatten(0, -2)).reshape(hidden.shape)
    streams = hidden.movedim(stream_axis, 2)
    edited_streams = hook(streams.flatten(2).flatten(0, 1)).reshape(streams.shape)
    return edited_streams.movedim(2, stream_axis).contiguous()


def map_hidden_state(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Return a module's `output` with `function` applied to its hidden state, which is it or its first element."""
    if isinstance(output, Tensor):
        return function(output)
    values = function(output[0]), *output[1:]
    return list(values) if isinstance(output, list) else values
