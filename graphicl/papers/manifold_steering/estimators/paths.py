"""Statistics of steering paths: the naturalness of their outputs and their distance from the manifold (A.7 and A.9)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from array_api_compat import array_namespace

from graphicl.common.arrays import Bools, DeviceArray, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate
from graphicl.estimators.jackknife import jackknife_concepts, transform_estimate
from graphicl.papers.manifold_steering.estimators.sampling import add_prompt_error, estimate_over_pairs

# Two methods with equal outputs still differ by rounding and by the noise in the centroids, which no resampling of
# pairs or prompts detects. Intervals are widened by these tolerances.
_LOG_RATIO_TOLERANCE = 0.02
_ADVANTAGE_TOLERANCE = 0.02
# A.9 discards the last 1% of the reference path's variance, so it cannot rank two paths that both have R² > 0.99.
_MIN_RESIDUAL = 0.01


def compute_hellinger(first: Floats, second: Floats) -> Floats:
    """Return the Hellinger distance, |√first - √second| / √2, between distributions on the last axis."""
    distance: Floats = np.linalg.norm(np.sqrt(first) - np.sqrt(second), axis=-1) / np.sqrt(2)
    return distance


def compute_nearest_bhattacharyya(manifold: DeviceArray, distributions: DeviceArray) -> DeviceArray:
    """Return the Bhattacharyya distance, D_BC = -log Σ √(p q), from each distribution to the nearest manifold point.

    Args:
        manifold: [point, bin] square roots of the distributions on the behaviour manifold.
        distributions: [..., bin] output distributions.

    Returns:
        [...] distances.
    """
    xp = array_namespace(manifold)
    max_coefficients = xp.max(xp.sqrt(distributions) @ xp.abs(manifold).T, axis=-1)
    return -xp.log(xp.clip(max_coefficients, 1e-12, 1))


def compute_path_recovery(path: Floats, reference: Floats) -> float:
    """Return the R² of `path` against the `reference` path (A.9). Both are [waypoint, component].

    R² = 1 - Σ (distance from a waypoint to the reference polyline)² / Σ (distance from a waypoint to the path's mean)²,
    in the principal components that hold 99% of the reference's variance.
    """
    _, singular_values, axes = np.linalg.svd(reference - reference.mean(axis=0), full_matrices=False)
    explained_variance = np.cumsum(singular_values**2) / (singular_values**2).sum()
    basis = axes[: np.searchsorted(explained_variance, 0.99) + 1].T
    path, reference = path @ basis, reference @ basis

    segments = np.diff(reference, axis=0)
    offsets = path[:, None] - reference[:-1]  # [waypoint, segment, component]
    squared_lengths = np.maximum((segments**2).sum(axis=-1), 1e-300)
    nearest_fractions = np.clip((offsets * segments).sum(axis=-1) / squared_lengths, 0, 1)
    squared_distances = ((offsets - nearest_fractions[..., None] * segments) ** 2).sum(axis=-1)
    residual = squared_distances.min(axis=1).sum()
    return float(1 - residual / ((path - path.mean(axis=0)) ** 2).sum())


def compute_ordered_fraction(answers: Ints, intermediate_concepts: Ints) -> float:
    """Return the largest fraction of `intermediate_concepts` that occur in `answers` in the same order.

    This is the length of their longest common subsequence, divided by the number of intermediate concepts.

    Args:
        answers: [waypoint] top answer at each waypoint.
        intermediate_concepts: The indices of the concepts strictly between a path's endpoints, in order.
    """
    # Element i is the length of the longest common subsequence with the first i intermediate concepts.
    lengths = np.zeros(len(intermediate_concepts) + 1, dtype=int)
    for answer in answers:
        for index in np.flatnonzero(intermediate_concepts == answer):
            lengths[index + 1 :] = np.maximum(lengths[index + 1 :], lengths[index] + 1)
    return float(lengths[-1] / len(intermediate_concepts))


@dataclass(frozen=True)
class Paths:
    """The results of steering between pairs of concepts, for each steering method.

    Attributes:
        pairs: [pair, (start, end)] concept indices.
        separations: [pair] number of steps between adjacent concepts from the start to the end.
        prompt_energies: By method, the [pair, base prompt] energy E_BC: the sum over waypoints of the Bhattacharyya
            distance from the output to the behaviour manifold.
        outputs: By method, the [pair, waypoint, bin] output distribution, averaged over base prompts.
    """

    pairs: Ints
    separations: Ints
    prompt_energies: Mapping[str, Floats]
    outputs: Mapping[str, Floats]

    @property
    def energies(self) -> dict[str, Floats]:
        """The [pair] energy E_BC of each method, averaged over base prompts."""
        return {method: energies.mean(axis=1) for method, energies in self.prompt_energies.items()}


def _compute_log_ratio(numerators: Floats, denominators: Floats) -> float:
    """Return log(mean(`numerators`) / mean(`denominators`))."""
    return float(np.log((numerators.mean() + 1e-12) / (denominators.mean() + 1e-12)))


def estimate_ratio_over_pairs(pairs: Ints, numerators: Floats, denominators: Floats, concept_count: int) -> Estimate:
    """Return mean(`numerators`) / mean(`denominators`), with an interval that is taken on the logarithm.

    Both arrays are [pair], or [pair, base prompt], in which case the interval includes the base prompts' error.
    """
    estimate = estimate_over_pairs(
        lambda rows: _compute_log_ratio(numerators[rows], denominators[rows]), pairs, concept_count
    )
    if numerators.ndim == 2:
        estimate = add_prompt_error(
            estimate,
            lambda prompts: _compute_log_ratio(numerators[:, prompts], denominators[:, prompts]),
            numerators.shape[1],
        )
    return transform_estimate(estimate.with_tolerance(_LOG_RATIO_TOLERANCE), np.exp)


def estimate_energy_ratio(paths: Paths, baseline: str) -> Estimate:
    """Return the mean energy E_BC of manifold steering divided by that of the `baseline` method.

    Each energy is proportional to the number of waypoints, which cancels in the ratio. The details give the ratio by
    the pairs' separation, since distant pairs dominate the pooled means.

    Args:
        paths: The steering results.
        baseline: "linear", "chord" or "polyline".

    Raises:
        NotApplicable: If the task has no path for `baseline`.
    """
    if baseline not in paths.prompt_energies:
        raise NotApplicable(
            "the task has so few prompts that the subspace spans them, and its chord is linear steering itself"
            if baseline == "chord"
            else f"there is no {baseline} path on this task"
        )
    manifold_energies, baseline_energies = paths.prompt_energies["manifold"], paths.prompt_energies[baseline]
    details = {"E_BC, manifold": manifold_energies.mean(), f"E_BC, {baseline}": baseline_energies.mean()}
    separation_groups: dict[str, Bools] = {
        "adjacent concepts": paths.separations == 1,
        "concepts 2 steps apart": paths.separations == 2,
        "concepts 3 or more steps apart": paths.separations >= 3,
    }
    for name, rows in separation_groups.items():
        if rows.any():
            details[f"ratio for {name}"] = np.exp(_compute_log_ratio(manifold_energies[rows], baseline_energies[rows]))
    concept_count = paths.outputs["manifold"].shape[-1] - 1
    estimate = estimate_ratio_over_pairs(paths.pairs, manifold_energies, baseline_energies, concept_count)
    return estimate.with_details(details)


def _list_routes(start: int, end: int, concept_count: int, is_circle: bool) -> list[Ints]:
    """Return the concepts strictly between `start` and `end`: one array on a line, one per direction on a circle."""
    offsets = [(end - start) % concept_count, -((start - end) % concept_count)] if is_circle else [end - start]
    return [(start + np.sign(offset) * np.arange(1, abs(offset))) % concept_count for offset in offsets]


def _is_adjacent_or_opposite(routes: list[Ints]) -> bool:
    """Return True if one of a pair's `routes` is empty, or both have the same length."""
    lengths = [len(route) for route in routes]
    return 0 in lengths or len(set(lengths)) < len(lengths)


def estimate_order_advantage(paths: Paths, concept_count: int, is_circle: bool) -> Estimate:
    """Return the mean over pairs of `compute_ordered_fraction` for manifold steering minus that for linear steering.

    Adjacent and opposite pairs are excluded. On a circle the better of the two directions counts, since the shorter
    direction in the activations need not be the shorter one in the concepts' true order.

    A path through the concepts in any order visits some of the intermediate ones by chance. The interval therefore also
    covers a penalised statistic, in which each other concept on the manifold path cancels one that occurred in order.
    That statistic tests against chance in the order of the concepts, so its sampling unit is the concept.

    Raises:
        NotApplicable: If every pair is adjacent or opposite.
    """
    routes_by_pair = [_list_routes(start, end, concept_count, is_circle) for start, end in paths.pairs.tolist()]
    pair_indices = [index for index, routes in enumerate(routes_by_pair) if not _is_adjacent_or_opposite(routes)]
    if not pair_indices:
        raise NotApplicable("no pair has concepts between its ends. Raise manifold.pairs")

    def compute_fractions(method: str, pair_index: int) -> Floats:
        """Return the ordered fraction and the penalised fraction, each maximised over the pair's routes."""
        answers = paths.outputs[method][pair_index, :, :concept_count].argmax(axis=-1)
        visited_count = len(np.setdiff1d(answers, paths.pairs[pair_index]))
        fractions = []
        for route in routes_by_pair[pair_index]:
            ordered_fraction = compute_ordered_fraction(answers, route)
            fractions.append((ordered_fraction, max(2 * ordered_fraction - visited_count / len(route), -1)))
        max_fractions: Floats = np.max(fractions, axis=0)
        return max_fractions

    advantages, penalised_advantages = np.array(
        [compute_fractions("manifold", index) - compute_fractions("linear", index)[0] for index in pair_indices]
    ).T
    pairs = paths.pairs[pair_indices]
    estimate = estimate_over_pairs(lambda rows: float(advantages[rows].mean()), pairs)
    penalised_estimate = jackknife_concepts(lambda rows: float(penalised_advantages[rows].mean()), pairs)
    return estimate.with_covering_interval(penalised_estimate).with_bounds(-1, 1)


def estimate_recovery_advantage(pullback: pd.DataFrame) -> Estimate:
    """Return the mean over pairs of (R²p - R²c) / (2 - R²p - R²c), for the pullback path p and the chord c.

    This is the difference of the two residuals, 1 - R², over their sum, so it lies between -1 and 1. R² has no lower
    bound, and one failed optimisation would dominate a plain difference. The details give the mean R² of each path.
    """
    pullback_residual = np.maximum(1 - pullback["pullback"].to_numpy(), _MIN_RESIDUAL)
    chord_residual = np.maximum(1 - pullback["chord"].to_numpy(), _MIN_RESIDUAL)
    advantages = (chord_residual - pullback_residual) / (chord_residual + pullback_residual)
    estimate = estimate_over_pairs(lambda rows: float(advantages[rows].mean()), pullback[["start", "end"]].to_numpy())
    means = pullback.filter(["pullback", "chord", "penalty_alone"]).mean()
    details = {f"R², {str(path).replace('_', ' ')}": value for path, value in means.items()}
    return estimate.with_tolerance(_ADVANTAGE_TOLERANCE).with_bounds(-1, 1).with_details(details)
