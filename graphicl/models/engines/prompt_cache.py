"""The torch engines' `PromptCache`. It drops edits that change nothing, and hands the rest to the engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graphicl.common.arrays import Bools, DeviceArray, Ints
from graphicl.models.protocol import Prompt
from graphicl.models.runtime.devices import prepare_forward_pass, to_device, to_numpy
from graphicl.models.variants import HookPoint, Operation, Variants

_SOFTMAX_CHUNK_SIZE = 32  # Rows per chunk, so that a chunk fits in the CPU cache.
_COMPARISON_CHUNK_SIZE = 4096  # Entries whose edited values are held at once.
# For each forward pass, the indices of its variants and their [variant, output, token] logits.
LogitBatches = Iterator[tuple[Ints, Tensor]]


def compute_log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return the [..., token] log-probabilities of the ids `tokens`, from [..., vocabulary] `logits`."""
    if logits.is_cpu and not logits.requires_grad:
        chunks = logits.flatten(0, -2).split(_SOFTMAX_CHUNK_SIZE)  # type: ignore[no-untyped-call]
    else:
        chunks = [logits]
    selected = torch.cat([chunk.log_softmax(-1).index_select(-1, tokens.to(logits.device)) for chunk in chunks])
    return selected.view(*logits.shape[:-1], len(tokens))


def list_window_positions(positions: Ints) -> Ints:
    """Return each prompt's positions from the first to the last of its `positions`, padded with the last."""
    first_positions, last_positions = positions.min(axis=1, keepdims=True), positions.max(axis=1, keepdims=True)
    window: Ints = np.minimum(first_positions + np.arange((last_positions - first_positions).max() + 1), last_positions)
    return window


class VariantRunner(Protocol):
    """What a cache needs of its engine."""

    can_truncate: bool
    device: torch.device

    def run_variants(self, cache: "TorchPromptCache", variants: Variants, tokens: Tensor | None) -> LogitBatches:
        """Yield the logits of `variants` for `tokens`, or for the whole vocabulary if that is None."""

    def select_context(self, context: Any, indices: Ints) -> Any:
        """Return the part of a cache's `context` that belongs to the prompts at `indices`."""


@dataclass(frozen=True)
class TorchPromptCache:
    """Prompts with their unedited activations, on a torch device.

    Attributes:
        engine: The engine that created the cache.
        prompts: The prompts.
        positions: [prompt, position] The positions that may be edited or read.
        activations: [prompt, position, width] for each hook point, at `list_window_positions(positions)`.
        context: What the engine keeps of the earlier tokens, such as keys and values. With None it runs full passes.
    """

    engine: VariantRunner
    prompts: Sequence[Prompt]
    positions: Ints
    activations: Mapping[HookPoint, Tensor]
    context: Any = None

    @classmethod
    def from_caches(cls, caches: "Sequence[TorchPromptCache]", context: Any) -> "TorchPromptCache":
        """Return one cache for the single-prompt `caches`, given their concatenated `context`."""
        activations = {
            point: pad_sequence([cache.activations[point][0] for cache in caches], batch_first=True)
            for point in caches[0].activations
        }
        prompts = [cache.prompts[0] for cache in caches]
        return cls(caches[0].engine, prompts, np.vstack([cache.positions for cache in caches]), activations, context)

    def select_prompts(self, indices: Sequence[int]) -> "TorchPromptCache":
        """Return a cache of the prompts at `indices`."""
        index = np.array(indices)
        activations = {point: values[to_device(index, values.device)] for point, values in self.activations.items()}
        context = None if self.context is None else self.engine.select_context(self.context, index)
        prompts = [self.prompts[prompt_index] for prompt_index in indices]
        return TorchPromptCache(self.engine, prompts, self.positions[index], activations, context)

    def find_rows(self, point: HookPoint, prompts: Ints, positions: Ints) -> Ints:
        """Return the rows, in the flattened `activations[point]`, of the tokens at these `prompts` and `positions`."""
        rows: Ints = prompts * self.activations[point].shape[1] + positions - self.positions.min(axis=1)[prompts]
        return rows

    def gather_activations(self, point: HookPoint, prompts: Ints, positions: Ints) -> Tensor:
        """Return the unedited [..., width] activations of the tokens at these `prompts` and `positions`."""
        activations = self.activations[point].flatten(0, 1)
        return activations[to_device(self.find_rows(point, prompts, positions), activations.device)]

    def get_activations(self, point: HookPoint) -> Tensor:
        """Return the unedited float32 [prompt, cached position, width] activations at `point`."""
        prompts = np.arange(len(self.prompts))[:, None]
        return self.gather_activations(point, prompts, self.positions).to(self.engine.device, torch.float32)

    @prepare_forward_pass()
    def compute_outputs(self, variants: Variants, tokens: Ints, normalize: bool) -> Tensor:
        """Return the [variant, output, token] logits, or if `normalize` the log-probabilities."""
        variants = self._drop_ineffective_entries(variants.map_vectors(self._upload))
        # Of the variants that are left without edits, those that read the same outputs are run once.
        unedited_indices = np.arange(len(variants))
        for operation in variants.operations:
            unedited_indices[operation.variants] = -1
        unedited_indices = unedited_indices[unedited_indices >= 0]
        if len(unedited_indices) < 2 or (self.context is None and not self.engine.can_truncate):
            return self._run_variants(variants, tokens, normalize)
        readings = np.column_stack([variants.prompts, variants.output_positions])[unedited_indices]
        _, first_indices, inverse = np.unique(readings, axis=0, return_index=True, return_inverse=True)
        representatives = np.arange(len(variants))
        representatives[unedited_indices] = unedited_indices[first_indices[inverse.ravel()]]
        distinct_indices, inverse = np.unique(representatives, return_inverse=True)
        return self._run_variants(variants.select(distinct_indices), tokens, normalize)[self._upload(inverse)]

    @prepare_forward_pass(gradients=True)
    def compute_with_gradient(self, variants: Variants, tokens: Ints) -> tuple[Tensor, Callable[[DeviceArray], Tensor]]:
        """Return the log-probabilities of `variants`, and a function to backpropagate. See `PromptCache`."""
        variants = variants.map_vectors(lambda vectors: self._upload(vectors).detach().requires_grad_())
        (operation,) = variants.operations
        log_probabilities = self._run_variants(
            variants.filter_entries(partial(_precedes_output, variants)), tokens, True
        )

        @prepare_forward_pass()
        def backpropagate(gradient: DeviceArray) -> Tensor:
            """Return the gradient with respect to the operation's vectors, given that of the log-probabilities."""
            if not log_probabilities.requires_grad:  # Every edit comes after the outputs.
                return torch.zeros_like(operation.vectors)
            output_gradient = self._upload(gradient).to(log_probabilities)
            return torch.autograd.grad(log_probabilities, operation.vectors, output_gradient)[0]

        return log_probabilities.detach(), backpropagate

    def _upload(self, array: DeviceArray) -> Tensor:
        """Return `array` as a tensor on the engine's device."""
        return to_device(array, self.engine.device)

    def _run_variants(self, variants: Variants, tokens: Ints, normalize: bool) -> Tensor:
        """Return the outputs of `variants` in their own order, from the engine's passes."""
        token_ids = self._upload(tokens)
        shape = (*variants.output_positions.shape, len(tokens))
        outputs = torch.empty(shape, dtype=torch.float32, device=self.engine.device)
        for indices, logits in self.engine.run_variants(self, variants, None if normalize else token_ids):
            values = compute_log_probabilities(logits, token_ids) if normalize else logits
            outputs[self._upload(indices)] = values.to(outputs.device)
            del logits, values  # Release them before the next pass.
        return outputs

    def _drop_ineffective_entries(self, variants: Variants) -> Variants:
        """Return `variants` without the entries after the last output, or before the first that changes a value.

        A later entry that equals the unedited value is kept, because it undoes the effect of the earlier edits.
        """
        variants = variants.filter_entries(partial(_precedes_output, variants))
        if not variants.operations:
            return variants
        flags = [
            self._upload(chunk)
            for operation in variants.operations
            for chunk in self._flag_changes(variants, operation)
        ]
        entry_variants = np.concatenate([operation.variants for operation in variants.operations])
        entry_positions = np.concatenate([operation.positions for operation in variants.operations])
        is_changed = to_numpy(torch.cat(flags))
        first_changes = np.full(len(variants), np.iinfo(np.int64).max)
        np.minimum.at(first_changes, entry_variants[is_changed], entry_positions[is_changed])
        return variants.filter_entries(lambda operation: operation.positions >= first_changes[operation.variants])

    def _flag_changes(self, variants: Variants, operation: Operation) -> Iterator[Tensor]:
        """Yield, in chunks, whether each entry of `operation` alone would change the unedited activation."""
        activations = self.activations[operation.point].flatten(0, 1)
        upload = partial(to_device, device=activations.device)
        rows = self.find_rows(operation.point, variants.prompts[operation.variants], operation.positions)
        for start in range(0, len(rows), _COMPARISON_CHUNK_SIZE):
            entries = slice(start, start + _COMPARISON_CHUNK_SIZE)
            chunk = operation.select_entries(entries)
            values = chunk.gather_entries(activations, rows[entries], upload)
            yield (chunk.transform_entries(values, upload) != values).any(dim=-1)


def _precedes_output(variants: Variants, operation: Operation) -> Bools:
    """Return whether each entry of `operation` is at or before the last output of its variant."""
    is_before: Bools = operation.positions <= variants.output_positions.max(axis=1)[operation.variants]
    return is_before
