"""An engine that returns noise without running a model, so that an experiment can be run only to count its cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from graphicl.common.arrays import HOST_TRANSFER, Floats, Ints
from graphicl.models.info import ModelInfo, Operations
from graphicl.models.protocol import Prompt, PromptCache, Reading, ReadSpec, SiteInfo, UsageCounters, get_lengths
from graphicl.models.variants import HookPoint, Variants

_WIDTH = 4  # The width of the activations that the engine returns, for each head at the site "head".


class DryRunEngine:
    """An `Engine` that counts the operations that the replay engine would run, if every edit changed something.

    Attributes:
        usage: The counts so far. Its `model_seconds` is the sum of each operation's count × its duration.
        block_count: The model's number of blocks.
    """

    fallback: str | None = None
    can_truncate = True
    transfer = HOST_TRANSFER

    def __init__(self, info: ModelInfo, seconds: Operations | None = None) -> None:
        """Simulate the model of `info`, on which each operation takes the given `seconds` (0 by default)."""
        self.name = info.engine
        self.usage = UsageCounters()
        self.notes: list[str] = []
        self.block_count = info.blocks
        self._site_info = SiteInfo()
        if info.engine != "transformer-lens" and (size := info.get_size()):
            attention_blocks = list(range(size.head_shape[0])) if size.head_shape[1] else []
            blocks = dict.fromkeys(("attention", "head", "pattern"), attention_blocks)
            self._site_info = SiteInfo({**blocks, "mlp": list(range(info.blocks))}, size.head_shape[1])
        self._seconds_per_operation = seconds or Operations()
        self._rng = np.random.default_rng(0)

    def describe_sites(self) -> SiteInfo:
        """Return the sites that the model's config suggests, with its attention blocks first."""
        return self._site_info

    def draw_noise(self, *shape: int) -> Floats:
        """Return uniform noise between -9 and -8, which is low enough to serve as log-probabilities."""
        return -8 - self._rng.random(shape, dtype=np.float32)

    def get_width(self, point: HookPoint) -> int:
        """Return the width of the noise that stands for the activation at `point`."""
        return _WIDTH * (self._site_info.head_count if point.site == "head" else 1)

    def add_model_time(self, counts: Operations) -> None:
        """Add the expected duration of the operation `counts` to `usage`."""
        self.usage.model_seconds += float(np.dot(counts, self._seconds_per_operation))

    def _count_forward_pass(self, prompts: Sequence[Prompt], block_count: int, output_count: int = 0) -> None:
        """Count a pass of `prompts` through `block_count` blocks, with `output_count` positions of logits in all."""
        self.usage.add_prompts(prompts)
        lengths = get_lengths(prompts)
        token_count, key_count = block_count * lengths.sum(), block_count * (lengths**2).sum() / 2
        self.add_model_time(Operations(tokens=token_count, token_keys=key_count, outputs=output_count))

    def get_batch_token_limit(self) -> int:
        """Return 1, so that each trial runs alone and its cost does not depend on the other trials in a batch."""
        return 1

    def read(self, prompts: Sequence[Prompt], spec: ReadSpec) -> Reading:
        """Count a pass up to the last block that `spec` needs, and return noise in the requested shapes."""
        output_count = spec.output_positions.size
        self._count_forward_pass(
            prompts, self.block_count if output_count else max(spec.points).block + 1, output_count
        )
        log_probabilities = self.draw_noise(*spec.output_positions.shape, len(spec.tokens))
        width = self.get_width(spec.points[0]) if spec.points else 0
        states = self.draw_noise(len(prompts), len(spec.points), spec.state_positions.shape[1], width)
        return Reading(log_probabilities, states)

    def read_patterns(self, prompts: Sequence[Prompt], blocks: Sequence[int], positions: Ints) -> Floats:
        """Count a pass up to the last of `blocks`, and return [prompt, block, head, position, key] noise."""
        self._count_forward_pass(prompts, max(blocks) + 1)
        head_count = self._site_info.head_count
        return self.draw_noise(len(prompts), len(blocks), head_count, positions.shape[1], get_lengths(prompts).max())

    def cache(self, prompts: Sequence[Prompt], points: Sequence[HookPoint], positions: Ints) -> PromptCache:
        """Count a pass through all blocks, and return a cache whose activations are noise."""
        self._count_forward_pass(prompts, self.block_count)
        return _DryRunCache(self, positions)

    def read_and_cache(self, prompts: Sequence[Prompt], spec: ReadSpec) -> tuple[Reading, PromptCache]:
        """Return the result of `read`, and a cache of the last positions at no further cost."""
        return self.read(prompts, spec), _DryRunCache(self, get_lengths(prompts)[:, None] - 1)

    def concatenate_caches(self, caches: Sequence[PromptCache]) -> PromptCache:
        """Return one cache for all `caches`."""
        return _DryRunCache(self, np.vstack([cast(_DryRunCache, cache).positions for cache in caches]))


@dataclass(frozen=True)
class _DryRunCache:
    """A `PromptCache` of the [prompt, position] `positions`, which counts each edit on `engine` and returns noise."""

    engine: DryRunEngine
    positions: Ints

    def get_activations(self, point: HookPoint) -> Floats:
        """Return [prompt, position, width] noise."""
        return self.engine.draw_noise(*self.positions.shape, self.engine.get_width(point))

    def compute_outputs(self, variants: Variants, tokens: Ints, normalize: bool) -> Floats:
        """Count the time that `variants` would take, and return [variant, output, token] noise."""
        row_counts = self._count_rows(variants)
        key_count = row_counts @ variants.output_positions.max(axis=1)
        output_count = variants.output_positions.size if normalize else 0
        self.engine.add_model_time(Operations(rows=row_counts.sum(), row_keys=key_count, outputs=output_count))
        return self.engine.draw_noise(*variants.output_positions.shape, len(tokens))

    def compute_with_gradient(self, variants: Variants, tokens: Ints) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Count a forward and a backward pass of `variants`, and return noise and a function that returns zeros."""
        row_count = self._count_rows(variants).sum()
        self.engine.add_model_time(Operations(gradient_rows=row_count, gradient_outputs=variants.output_positions.size))
        log_probabilities = self.engine.draw_noise(*variants.output_positions.shape, len(tokens))
        return log_probabilities, lambda _: np.zeros(variants.operations[0].vectors.shape)

    def select_prompts(self, indices: Sequence[int]) -> PromptCache:
        """Return a cache of the prompts at `indices`."""
        return _DryRunCache(self.engine, self.positions[list(indices)])

    def _count_rows(self, variants: Variants) -> Ints:
        """Return each variant's number of tokens times its number of blocks."""
        block_counts = self.engine.block_count - variants.find_first_blocks(self.engine.block_count)
        row_counts: Ints = variants.find_spans()[1] * block_counts
        return row_counts
