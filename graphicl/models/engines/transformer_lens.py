"""A backend on TransformerLens hooks, which shares no code with replay and so checks it independently."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from graphicl.errors import SetupError
from graphicl.models.runtime.hooked_model import Hooks, select_indices


class TransformerLensBackend:
    """A `Backend` on a `TransformerBridge`, which modifies the model in place.

    The bridge's compatibility mode stays off, because it changes the states.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Take ownership of `model`, or raise SetupError if TransformerLens does not support it."""
        self.device: torch.device = model.device
        try:
            self.bridge = TransformerBridge.boot_transformers(
                model.name_or_path, hf_model=model, tokenizer=tokenizer, device=model.device, dtype=model.dtype
            )
        except Exception as error:
            raise SetupError(f"TransformerLens cannot run this model ({error}). Use --engine=replay.") from error

    def get_batch_token_limit(self) -> int:
        """Return 1, for one prompt per pass: eager attention and the logits of every position use too much memory."""
        return 1

    def compute_logits(self, ids: Tensor, hooks: Hooks, rows: Tensor, tokens: Tensor | None) -> Tensor:
        """Run a forward pass with residual `hooks`, and return float32 [*rows.shape, token] logits. See `Backend`."""
        head_inputs = []

        def record_head_input(hidden: Tensor, hook: Any) -> None:
            head_inputs.append(select_indices(hidden.flatten(0, 1), 0, rows.flatten())[None])

        lens_hooks: list[tuple[str, Any]] = [
            (f"blocks.{point.block}.hook_out", partial(_call_hook, hook)) for point, hook in hooks.items()
        ]
        lens_hooks.append(("unembed.hook_in", record_head_input))
        # Replace the head's half-precision output with the same product in float32, before any soft cap or scale.
        lens_hooks.append(("unembed.hook_out", lambda _, hook: self._unembed_float32(head_inputs[0])))
        logits: Tensor = self.bridge.run_with_hooks(ids, fwd_hooks=lens_hooks)
        return select_indices(logits.view(*rows.shape, -1), -1, tokens)

    def run_hooks(self, ids: Tensor, hooks: Hooks) -> None:
        """Run a whole forward pass on [prompt, position] `ids` with `hooks`, and discard the logits."""
        self.compute_logits(ids, hooks, ids.new_zeros(1), None)

    def _unembed_float32(self, hidden: Tensor) -> Tensor:
        """Return the output head's logits for `hidden`, computed in float32."""
        logits: Tensor = hidden.float() @ self.bridge.W_U.float() + self.bridge.b_U.float()
        return logits


def _call_hook(function: Callable[[Tensor], Tensor], activation: Tensor, hook: Any) -> Tensor:
    """Apply `function` to the rows of `activation`. TransformerLens passes its hook point by the keyword `hook`."""
    return function(activation.flatten(0, 1)).view_as(activation)
