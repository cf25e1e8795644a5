"""The experiment that steers with the grid-minus-ring vector and with control vectors (Eq. 9, Appendix C.4)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self, cast

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from graphicl.common.arrays import Arrays, Bools, Floats, Ints
from graphicl.edits import Add
from graphicl.measuring import Batch, Measurement, Study, Trial
from graphicl.papers.graph_learning.estimators.contrasts import compute_contrast, standardise_logits
from graphicl.papers.graph_learning.estimators.steering import ALL_FOLDS
from graphicl.papers.graph_learning.experiments import patching
from graphicl.papers.graph_learning.experiments.patching import CLEAN, CORRUPT
from graphicl.papers.graph_learning.figures.steering import draw_steering, tabulate_steering
from graphicl.papers.graph_learning.tasks.walks import Walk
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from graphicl.papers.layers import list_depths
from graphicl.profile.values import Count, Layers, Length, Section, Strengths
from graphicl.registry.decorator import experiment

VECTORS = ("real", "random", "shuffled")


class SteeringSizes(Section):
    """The `steering` section of a profile.

    Attributes:
        pairs: The number of (grid, ring) pairs of walks that are steered.
        length: The number of words in each walk.
        window: The vector is computed from this many final words, and each word is steered at its last visit in them.
        training_contexts: The number of other pairs from which the vector is computed.
        folds: The number of jackknife folds into which the training contexts are split.
        layers: The paper's layers at which to steer.
        alphas: The steering strengths α.
    """

    pairs: Count
    length: Length
    window: Count
    training_contexts: Count
    folds: Annotated[int, Field(ge=3, le=64)]
    layers: Layers
    alphas: Strengths

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        """Require at least one training context in each fold."""
        if self.training_contexts < self.folds:
            raise ValueError(f"`training_contexts` ({self.training_contexts}) must be at least `folds` ({self.folds})")
        return self

    def count_tokens(self) -> int:
        """Return the number of prompt tokens that this section costs."""
        return 2 * (self.pairs + self.training_contexts) * self.length


def measure_training_differences(study: Study, sizes: SteeringSizes, blocks: Ints) -> Floats:
    """Return each training pair's mean grid state minus its mean ring state, with the shape [context, block, width].

    Each mean weights equally the words that both walks visit within the window, so that word identity cancels.
    """
    trials = patching.build_pair_trials(study, sizes.training_contexts, sizes.length, 1, "training")
    positions = np.arange(-min(sizes.window, sizes.length), 0)
    weights = []
    for trial in trials:
        words = np.array([cast(Walk, prompt.metadata).words[positions] for prompt in trial.prompts])
        visit_counts = np.array([np.bincount(walk_words, minlength=words.max() + 1) for walk_words in words])
        is_in_both = visit_counts.min(axis=0) > 0
        weights += list(is_in_both[words] / np.take_along_axis(visit_counts, words, axis=1) / is_in_both.sum())
    means = study.states([prompt for trial in trials for prompt in trial.prompts], blocks, positions, weights)[:, :, 0]
    differences: Floats = means[CLEAN::2] - means[CORRUPT::2]
    return differences


def compute_real_vectors(differences: Floats, fold_count: int) -> Floats:
    """Return the steering vector of Eq. 9, the mean of `differences`, from all contexts and then without each fold.

    Args:
        differences: [context, block, width]. Context i is in fold `i % fold_count`.
        fold_count: The number of folds.

    Returns:
        A float32 array of shape [1 + fold, block, width].
    """
    folds = [differences[fold::fold_count] for fold in range(fold_count)]
    fold_sums = np.stack([fold.sum(axis=0, dtype=float) for fold in folds])
    fold_sizes = np.array([len(fold) for fold in folds])[:, None, None]
    total = fold_sums.sum(axis=0, keepdims=True)
    full_vector = total / len(differences)
    jackknife_vectors = (total - fold_sums) / (len(differences) - fold_sizes)
    return np.concatenate([full_vector, jackknife_vectors]).astype(np.float32)


def estimate_vector_norms(differences: Floats, vectors: Floats) -> Floats:
    """Return the [1 + fold, block] norm that each of `vectors` would have with unlimited training contexts.

    The squared norm is estimated as the mean inner product of two different contexts. A vector's own norm also includes
    its sampling noise, so a random vector of that norm would have more effect under a small profile than a large one.

    Args:
        differences: [context, block, width].
        vectors: [1 + fold, block, width], from `compute_real_vectors`.
    """
    squared_norms = np.einsum("cbw,cbw->cb", differences, differences, dtype=float)
    norms = []
    context_folds = np.arange(len(differences)) % (len(vectors) - 1)
    for fold, vector in enumerate(vectors, start=ALL_FOLDS):
        is_included = context_folds != fold
        context_count = is_included.sum()
        products = context_count * (vector.astype(float) ** 2).sum(axis=-1) - squared_norms[is_included].mean(axis=0)
        norms.append(np.sqrt(np.maximum(products, 0) / (context_count - 1)))
    return np.array(norms, dtype=np.float32)


def draw_control_vectors(differences: Floats, norms: Floats, rngs: Sequence[np.random.Generator]) -> Floats:
    """Draw a Gaussian vector and a shuffled-label vector from each of `rngs`.

    Many draws are needed, because a single shuffle can steer well by chance.

    Args:
        differences: [context, block, width].
        norms: The Gaussian vector's norm at each block.
        rngs: One generator for each draw. A generator that is listed again gives its next draw.

    Returns:
        An array of shape [draw, (random, shuffled), block, width].
    """
    noise_draws, sign_draws = [], []
    for rng in rngs:
        noise_draws.append(rng.standard_normal(differences.shape[1:], dtype=np.float32))
        # Labels are swapped within half of the matched contexts, so the final words stay balanced.
        balanced_signs = np.resize(rng.permutation([1, -1]), len(differences))
        sign_draws.append(rng.permutation(balanced_signs))
    random_vectors = np.array(noise_draws)
    random_vectors *= norms[:, None] / np.linalg.norm(random_vectors, axis=-1, keepdims=True)
    context_weights = np.array(sign_draws, dtype=np.float32) / len(differences)
    shuffled_vectors = np.tensordot(context_weights, differences, 1)
    return np.stack([random_vectors, shuffled_vectors], axis=1)


def assign_folds(pair_index: int, site_count: int, fold_count: int) -> Ints:
    """Return the [site, slot] folds whose jackknife vectors each site is steered with.

    Each site has the fewest slots with which the sites of one pair cover all folds.
    """
    slot_count = math.ceil(fold_count / site_count)
    return (pair_index + np.arange(site_count)[:, None] + site_count * np.arange(slot_count)) % fold_count


def measure_steering(
    batch: Batch,
    differences: Floats,
    real_vectors: Floats,
    norms: Floats,
    alphas: Floats,
    blocks: Ints,
    tokens: Ints,
) -> list[Arrays]:
    """Steer both prompts of each pair, at each site and each of `blocks`.

    The vectors point towards the grid, so they are added to ring prompts and subtracted from grid prompts.

    Args:
        batch: The pairs, each with the parameters "sites", "pair" (its index) and "seed" (of its control vectors).
        differences: [context, block, width], from `measure_training_differences`.
        real_vectors: [1 + fold, block, width], from `compute_real_vectors`.
        norms: The random vector's norm at each block.
        alphas: The non-zero steering strengths.
        blocks: The blocks at which to steer.
        tokens: The token id of each word.

    Returns:
        One chunk for each trial, with "logits" of shape [prompt, site, variant, block, word]. The variants are:
        unedited, patched, each α of each of `VECTORS`, and each α of each slot of `assign_folds`.
    """
    cache = batch.cache(blocks, patching.get_sites(batch))
    pair_count, site_count = len(batch.trials), cache.positions.shape[1]
    site_rngs = []
    for trial in batch.trials:
        site_rngs += [np.random.default_rng(trial.parameters["seed"])] * site_count
    controls = draw_control_vectors(differences, norms, site_rngs)
    folds = np.array([assign_folds(pair, site_count, len(real_vectors) - 1) for pair in batch.stack_parameter("pair")])

    # Each vector is copied to the device once, and there assigned to the sites of both prompts of its pairs.
    to_device, to_host = batch.transfer
    pair_indices = np.arange(pair_count).repeat(2)
    device_real_vectors = to_device(real_vectors)
    site_controls = to_device(controls.reshape(pair_count, site_count, *controls.shape[1:]))[to_device(pair_indices)]
    site_fold_vectors = device_real_vectors[to_device(1 + folds[pair_indices])]
    vectors = [  # [block, width] or [prompt, site, block, width] each.
        device_real_vectors[0],
        *(site_controls[:, :, index] for index in range(2)),
        *(site_fold_vectors[:, :, slot] for slot in range(folds.shape[2])),
    ]
    strengths = alphas[:, None] * np.where(np.arange(2 * pair_count) % 2 == CORRUPT, 1, -1)  # [α, prompt]
    edits: list[Any] = [[], *patching.build_patches(batch, cache, blocks)]
    for vector in vectors:
        block_vectors = {block: vector[..., index, :] for index, block in enumerate(blocks.tolist())}
        edits += [
            Add(block, block_vector, cache.positions, strength=strength)
            for strength in strengths
            for block, block_vector in block_vectors.items()
        ]
    logits = to_host(cache.edited(edits, tokens, "own", normalize=False)).swapaxes(1, 2)  # [prompt, site, edit, word]
    logits = np.concatenate([logits[:, :, :1].repeat(len(blocks) - 1, axis=2), logits], axis=2)
    return [{"logits": pair} for pair in logits.reshape(pair_count, 2, site_count, -1, len(blocks), len(tokens))]


def compute_standardised_shifts(trial: Trial, logits: Floats) -> Arrays:
    """Return Eq. 8's numerator (`moved`) and denominator (`gap`) for two contrasts of the standardised logits.

    The contrast `standardised` is Eq. 7. The contrast `grid_only` compares the words that only the grid joins to the
    current word with those that neither graph joins to it.

    Args:
        trial: The pair of prompts.
        logits: [site, direction, variant, layer, word]. The first variant is unedited.

    Returns:
        Arrays of shape [site, direction, variant, layer], by column name.
    """
    contrasts: dict[str, list[Floats]] = {"standardised": [], "grid_only": []}
    for site_logits, walk in zip(standardise_logits(logits), patching.truncate_corrupt_walk(trial), strict=True):
        grid_neighbours, ring_neighbours = walk.labelled.edges[:, walk.words[-1]]
        is_other_word = np.arange(len(grid_neighbours)) != walk.words[-1]
        non_neighbours = ~(grid_neighbours | ring_neighbours) & is_other_word
        contrasts["standardised"].append(compute_contrast(site_logits, grid_neighbours, ring_neighbours))
        contrasts["grid_only"].append(compute_contrast(site_logits, grid_neighbours & ~ring_neighbours, non_neighbours))
    shifts: Arrays = {}
    for name, site_contrasts in contrasts.items():
        edited = np.array(site_contrasts)
        source = np.broadcast_to(edited[:, :, :1], edited.shape)
        shifts[f"{name}_moved"] = edited - source
        shifts[f"{name}_gap"] = source[:, ::-1] - source
    return shifts


def _average_by_condition(values: Floats, folds: Ints, is_nonzero_alpha: Bools) -> Floats:
    """Average `values` over the sites, and arrange the variants in the row order of `_tabulate_conditions`.

    A jackknife vector is applied at only some sites. Its value is the full vector's mean over all sites, plus the mean
    difference between the two vectors at those sites.

    Args:
        values: [site, direction, variant, layer], with the variants of `measure_steering`.
        folds: [site, slot], from `assign_folds`.
        is_nonzero_alpha: Which of the profile's strengths were measured. At α = 0 every vector has the unedited value.

    Returns:
        An array of shape [direction, condition, layer].
    """
    site_count, direction_count, _, layer_count = values.shape
    vector_count = len(VECTORS) + folds.shape[1]
    steered_shape = (site_count, direction_count, vector_count, len(is_nonzero_alpha), layer_count)
    steered = np.broadcast_to(values[:, :, :1, None], steered_shape).copy()
    if is_nonzero_alpha.any():
        measured_shape = (site_count, direction_count, -1, is_nonzero_alpha.sum(), layer_count)
        steered[:, :, :, is_nonzero_alpha] = values[:, :, 2:].reshape(measured_shape)
    vector_means = patching.average_over_sites(steered[:, :, : len(VECTORS)])  # [direction, vector, α, layer]
    changes = (steered[:, :, len(VECTORS) :] - steered[:, :, :1]).swapaxes(1, 2)  # [site, slot, direction, α, layer]
    jackknife_means = [
        vector_means[:, 0] + np.nan_to_num(patching.average_over_sites(changes[folds == fold]))
        for fold in np.unique(folds)
    ]
    steered_means = np.concatenate([vector_means, np.stack(jackknife_means, axis=1)], axis=1)
    patched_means = patching.average_over_sites(values[:, :, 1:2])
    return np.concatenate([patched_means, steered_means.reshape(direction_count, -1, layer_count)], axis=1)


def _tabulate_conditions(alphas: Sequence[float], fold_count: int) -> pd.DataFrame:
    """Return the (vector, fold, alpha) rows of the patch, then of each of `VECTORS`, then of each jackknife vector."""
    rows = [("patch", ALL_FOLDS, 1.0)]
    rows += [(vector, ALL_FOLDS, alpha) for vector in VECTORS for alpha in alphas]
    rows += [("real", fold, alpha) for fold in range(fold_count) for alpha in alphas]
    return pd.DataFrame(rows, columns=["vector", "fold", "alpha"])


@experiment(
    sizes=SteeringSizes,
    grows=["pairs", "training_contexts"],
    table=tabulate_steering,
    figure=draw_steering,
    shares_prompts_with="patching",
)
def steering(study: Study, sizes: SteeringSizes) -> pd.DataFrame:
    """Logit contrasts after steering, with one row for each pair, direction, vector, fold, α and layer.

    The table has the columns of `patching`, and these. `towards` is "grid" on ring prompts and "ring" on grid prompts,
    and a positive `alpha` steers in that direction. `vector` is "real", "random", "shuffled", or "patch" for the other
    prompt's state. `fold` is the fold of training contexts that is left out, or -1 for none. `norm` is the real
    vector's norm without its sampling noise, which is also the random vector's norm.

    squared_moved is the mean over sites of (edited - source)². standardised_moved and standardised_gap are Eq. 8's
    numerator and denominator on logits that are standardised over the graph's words. grid_only_moved and grid_only_gap
    are the same for the words that only the grid joins to the current word, against those that neither graph does.
    """
    vocabulary = Vocabulary.from_study(study)
    layer_table, blocks, block_indices = patching.tabulate_layers(list_depths(study.model, sizes.layers, []))
    differences = measure_training_differences(study, sizes, blocks)
    real_vectors = compute_real_vectors(differences, sizes.folds)
    norms = estimate_vector_norms(differences, real_vectors)
    alphas = np.array(sizes.alphas)
    is_nonzero_alpha = alphas != 0
    measurement = Measurement(
        measure_steering,
        differences=differences,
        real_vectors=real_vectors,
        norms=norms[0],
        alphas=alphas[is_nonzero_alpha],
        blocks=blocks,
        tokens=vocabulary.get_token_ids(vocabulary.build_graphs("closed")),
    )
    trials = []
    for pair_index, trial in enumerate(patching.build_pair_trials(study, sizes.pairs, sizes.length, sizes.window)):
        seed = study.random("controls", pair_index).integers(2**62)
        trials.append(replace(trial, parameters={**trial.parameters, "pair": pair_index, "seed": seed}))

    def compute_columns(trial: Trial, chunk: Arrays) -> Arrays:
        """Return one pair's contrasts under each condition, averaged over its sites."""
        direction_logits = chunk["logits"][[CORRUPT, CLEAN]]  # Towards the grid, then towards the ring.
        logits = direction_logits[..., block_indices, :].swapaxes(0, 1)  # [site, direction, variant, layer, word]
        source_logits = np.broadcast_to(logits[:, :, :1], logits.shape)
        columns = patching.compute_contrasts(trial, source_logits, source_logits[:, ::-1], logits)
        columns["squared_moved"] = (columns["edited"] - columns["source"]) ** 2
        columns |= compute_standardised_shifts(trial, logits)
        folds = assign_folds(trial.parameters["pair"], len(logits), sizes.folds)
        return {name: _average_by_condition(values, folds, is_nonzero_alpha) for name, values in columns.items()}

    conditions = (
        pd.DataFrame({"towards": ["grid", "ring"]})
        .merge(_tabulate_conditions(sizes.alphas, sizes.folds), how="cross")
        .merge(layer_table, how="cross")
        .astype({"towards": "category", "vector": "category", "fold": "int8", "layer": "int8", "block": "int16"})
    )
    conditions["norm"] = norms[conditions["fold"] - ALL_FOLDS, np.searchsorted(blocks, conditions["block"])]
    chunks = study.measure(measurement, trials, also=patching.build_patch_trials(study))
    return patching.tabulate_pairs(conditions, map(compute_columns, trials, chunks))
