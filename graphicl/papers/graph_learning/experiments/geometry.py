"""Experiments on each word's mean hidden state (its class mean) over a range of mixture ratios (section 5)."""

from collections.abc import Sequence
from itertools import product, starmap
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from graphicl.common.arrays import Arrays, Bools
from graphicl.measuring import Study
from graphicl.papers.graph_learning.estimators.class_means import ClassMeans, Labelling
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.papers.graph_learning.estimators.planes import Crossing
from graphicl.papers.graph_learning.figures.angle import draw_angle, tabulate_angles
from graphicl.papers.graph_learning.figures.geometry import (
    draw_components,
    draw_depth,
    tabulate_components,
    tabulate_depths,
)
from graphicl.papers.graph_learning.shared_walks import PURE_RATIOS, SharedWalks, sum_class_means
from graphicl.papers.graph_learning.tasks.sections import MixtureRatios
from graphicl.papers.graph_learning.tasks.walks import Walk, sample_stepwise_walk
from graphicl.papers.layers import map_layer_to_block
from graphicl.profile.values import Blocks, Count, Layer, Length, Lengths, Section
from graphicl.registry import register_section
from graphicl.registry.decorator import experiment

_GEOMETRY_WINDOW, _CROSSED_WINDOW = 0, 1  # The indices of the windows of `SharedWalks.measure_mixed_walks`.


@register_section("geometry")
class GeometrySizes(Section):
    """The `geometry` section of a profile.

    Attributes:
        mixture_ratios: The probabilities ρ that a step is on the ring.
        lengths: The context lengths at which pure walks are read. Mixed walks are read at the longest.
        window: The number of words before each length over which the states are averaged.
        layer: The paper's layer that the claims are about.
        layers: More of the paper's layers to read.
        blocks: More of the model's blocks to read, or "all".
        labellings: The number of assignments of words to nodes.
        walks: The number of walks for each labelling and mixture ratio.
        structureless_walks: The number of sequences of uniform random words, which give the baseline class means.
    """

    mixture_ratios: MixtureRatios
    lengths: Lengths
    window: Length
    layer: Layer
    layers: list[Layer]
    blocks: Blocks
    labellings: Count
    walks: Annotated[Count, Field(ge=2)]
    structureless_walks: Annotated[Count, Field(ge=2)]

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        """Require `window` to fit within the shortest length."""
        if self.window > self.lengths[0]:
            raise ValueError(f"`window` ({self.window}) must not exceed the shortest of `lengths` ({self.lengths[0]})")
        return self

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs."""
        return (len(self.mixture_ratios) * self.labellings * self.walks + self.structureless_walks) * self.lengths[-1]

    def truncate_to(self, limit: int) -> Self:
        """Return a copy whose lengths and window are at most `limit` words."""
        return super().truncate_to(limit).model_copy(update={"window": min(self.window, limit)})


class CrossedSizes(Section):
    """The `crossed` section of a profile.

    Attributes:
        crossings: The number of crossings. Each has four mixtures: the grid and the ring under each of two labellings.
        walks: The number of walks in each of a mixture's two independent halves.
        length: The number of words in a walk.
        window: The number of words at the end of a walk over which the states are averaged.
    """

    crossings: Count
    walks: Count
    length: Length
    window: Length

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        """Require `window` to fit within `length`."""
        if self.window > self.length:
            raise ValueError(f"`window` ({self.window}) must not exceed `length` ({self.length})")
        return self

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs."""
        return 8 * self.crossings * self.walks * self.length

    def truncate_to(self, limit: int) -> Self:
        """Return a copy whose length is at most `limit` words.

        The window shrinks in proportion, so that it excludes the start of the walk, where nothing is learned yet.
        """
        truncated = super().truncate_to(limit)
        return truncated.model_copy(update={"window": max(2, self.window * truncated.length // self.length)})


def _measure_class_means(study: Study, sizes: GeometrySizes) -> dict[int, Geometry]:
    """Return the class means of each labelling, keyed by block.

    Pure walks are measured at every length of `sizes`, and mixed walks at the longest.
    """
    shared_walks = SharedWalks(study)
    mixed_ratios = [ratio for ratio in sizes.mixture_ratios if ratio not in PURE_RATIOS]

    def sample_walks(ratios: Sequence[float]) -> list[Walk]:
        """Return the walks of every labelling at each of `ratios`."""
        return list(starmap(shared_walks.sample_walk, product(range(sizes.labellings), ratios, range(sizes.walks))))

    pure_chunks = shared_walks.measure_pure_walks(sample_walks(PURE_RATIOS))
    mixed_chunks = shared_walks.measure_mixed_walks(sample_walks(mixed_ratios)) if mixed_ratios else iter(())
    structureless_walks = shared_walks.sample_structureless_walks(sizes.structureless_walks)
    structureless_totals = sum_class_means(
        shared_walks.measure_mixed_walks(structureless_walks), len(structureless_walks)
    )

    geometries: dict[int, list[Labelling]] = {block: [] for block in shared_walks.blocks}
    for graphs in map(shared_walks.sample_labelling, range(sizes.labellings)):
        # Maps (mixture ratio, length) to the totals over the walks, and the index of that length's window in them.
        windows: dict[tuple[float, int], tuple[Arrays, int]] = {}
        accuracies = {}
        for ratio in mixed_ratios:
            windows[ratio, shared_walks.length] = sum_class_means(mixed_chunks, sizes.walks), _GEOMETRY_WINDOW
        for ratio in PURE_RATIOS:
            totals = sum_class_means(pure_chunks, sizes.walks)
            for window_index, length in enumerate(sizes.lengths):
                windows[ratio, length] = totals, window_index
                accuracies[ratio, length] = totals["accuracy"][length - sizes.window : length].mean() / sizes.walks
        for block_index, block in enumerate(shared_walks.blocks):
            walk_means = {
                key: _select_class_means(totals, block_index, window_index)
                for key, (totals, window_index) in windows.items()
            }
            structureless_means = _select_class_means(structureless_totals, block_index, _GEOMETRY_WINDOW)
            labelling = Labelling(graphs.words, graphs.by_name, walk_means, structureless_means, accuracies)
            geometries[block].append(labelling)
    return dict(geometries)


def measure_ablated_labellings(study: Study, ablation_masks: Sequence[Bools]) -> Geometry:
    """Return the first labellings' class means at the claims' layer, on pure walks of the longest length.

    Args:
        study: The subject, whose profile's `geometry` section gives the sizes.
        ablation_masks: For each labelling, the [block, head] mask of the heads to zero.
    """
    shared_walks = SharedWalks(study)
    sizes = study.profile.geometry
    structureless_walks = shared_walks.sample_structureless_walks(sizes.structureless_walks)
    walks, walk_masks = [], []
    for index, mask in enumerate(ablation_masks):
        pure_walks = [shared_walks.sample_walk(index, *key) for key in product(PURE_RATIOS, range(sizes.walks))]
        walks += [*pure_walks, *structureless_walks]
        walk_masks += [mask] * (len(pure_walks) + len(structureless_walks))
    chunks = shared_walks.measure_mixed_walks(walks, walk_masks)
    block_index = shared_walks.blocks.index(map_layer_to_block(study.model, sizes.layer))

    def pool_next_walks(walk_count: int) -> ClassMeans:
        """Consume the next `walk_count` chunks, and return their class means."""
        return _select_class_means(sum_class_means(chunks, walk_count), block_index, _GEOMETRY_WINDOW)

    labellings = []
    for graphs in map(shared_walks.sample_labelling, range(len(ablation_masks))):
        walk_means = {(ratio, shared_walks.length): pool_next_walks(sizes.walks) for ratio in PURE_RATIOS}
        structureless_means = pool_next_walks(len(structureless_walks))
        labellings.append(Labelling(graphs.words, graphs.by_name, walk_means, structureless_means, accuracy={}))
    return labellings


def _select_class_means(totals: Arrays, block_index: int, window_index: int) -> ClassMeans:
    """Return the class means of one block and one window from the result of `sum_class_means`."""
    return ClassMeans(totals["sums"][block_index, window_index], totals["counts"][window_index])


@experiment(sizes=GeometrySizes, grows=["labellings", "structureless_walks"], table=tabulate_depths, figure=draw_depth)
def geometry_by_block(study: Study, sizes: GeometrySizes) -> dict[int, Geometry]:
    """Class means at each depth that the profile lists, keyed by block, from one forward pass for each walk."""
    return _measure_class_means(study, sizes)


@experiment(sizes=GeometrySizes, table=tabulate_components, figure=draw_components)
def geometry(study: Study, sizes: GeometrySizes, geometry_by_block: dict[int, Geometry]) -> Geometry:
    """Class means for each labelling, at the layer that the claims are about."""
    return geometry_by_block[map_layer_to_block(study.model, sizes.layer)]


@experiment(sizes=CrossedSizes, grows="crossings", table=tabulate_angles, figure=draw_angle, reads=["geometry"])
def crossed(study: Study, sizes: CrossedSizes) -> list[Crossing]:
    """Class means at ρ = 0.5 with each graph under each of two labellings, for two independent halves of the walks."""
    shared_walks = SharedWalks(study)

    def sample_crossed_walk(crossing: int, half: int, grid_side: int, ring_side: int, walk_index: int) -> Walk:
        """Return a walk with each graph under the crossing's first (side 0) or second (side 1) labelling."""
        if grid_side == ring_side and sizes.length == shared_walks.length:  # Reuse a walk of the `geometry` experiment.
            return shared_walks.sample_walk(2 * crossing + grid_side, 0.5, 2 * walk_index + half)
        grid_labelling = shared_walks.sample_labelling(2 * crossing + grid_side)
        ring_labelling = shared_walks.sample_labelling(2 * crossing + ring_side)
        rng = study.random("crossed", crossing, half, grid_side, ring_side, walk_index)
        return sample_stepwise_walk(grid_labelling.with_ring_of(ring_labelling), 0.5, sizes.length, rng)

    walk_keys = product(range(sizes.crossings), range(2), range(2), range(2), range(sizes.walks))
    chunks = shared_walks.measure_mixed_walks(list(starmap(sample_crossed_walk, walk_keys)))
    block_index = shared_walks.blocks.index(map_layer_to_block(study.model, study.profile.geometry.layer))
    crossings = []
    for crossing in range(sizes.crossings):
        cell_totals = (sum_class_means(chunks, sizes.walks) for _ in range(8))  # 2 halves × 4 mixtures.
        means = np.array([_select_class_means(totals, block_index, _CROSSED_WINDOW).pooled for totals in cell_totals])
        edges = np.stack([shared_walks.sample_labelling(2 * crossing + side).edges for side in range(2)], axis=1)
        crossings.append(Crossing(edges, means.reshape(2, 2, 2, *means.shape[1:])))
    return crossings
