"""Estimators of the effects of ablating and patching attention heads."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import UPPER_QUANTILE, Estimate, estimate_stratified_mean, of_means, ratio_estimate
from graphicl.estimators.trends import compute_pearson
from graphicl.papers.graph_learning.estimators.class_means import Labelling
from graphicl.papers.graph_learning.estimators.geometry import PURE_RATIO_BY_GRAPH, Geometry, compute_recovered_energy

_PERMUTATION_COUNT = 2000
_ROUNDING_SHARE = 1e-6  # Of the gap. A head that never moves more has no effect, and must not be ranked by rounding.


@dataclass(frozen=True)
class GeometryAblations:
    """The first labellings' class means under two ablations.

    Attributes:
        previous_token: With the previous-token heads zeroed.
        random: With as many other heads zeroed, drawn anew for each labelling.
        draw_probability: The probability that a given one of those other heads is in a draw.
    """

    previous_token: Geometry
    random: Geometry
    draw_probability: float


def estimate_ablation_cost(ablation: pd.DataFrame, kind: str) -> Estimate:
    """Return the mean accuracy with random heads zeroed minus that with the heads of `kind` zeroed, on the same walks.

    A random draw of heads rarely includes a critical head, so a few draws underestimate the variance. With n walks,
    the interval includes an extra error of |cost| / n, which allows for one draw in n that costs as much as `kind`.

    Args:
        ablation: The result of the experiment `ablation`.
        kind: "induction" or "previous_token".
    """
    accuracies = {
        f"accuracy with {name.replace('_', '-')} heads zeroed": ablation[name].mean() for name in ("random", kind)
    }
    cost = estimate_stratified_mean(ablation["random"] - ablation[kind], ablation["graph"], "walks")
    return cost.with_error(abs(cost.value) / cost.units).with_details({"intact": ablation["none"].mean(), **accuracies})


def estimate_surviving_share(geometry: Geometry, ablated: Geometry) -> Estimate:
    """Return the mean recovered energy with heads zeroed divided by that of the intact model, on the same walks.

    Args:
        geometry: The intact model's labellings. Only the first `len(ablated)` are used.
        ablated: The same labellings, measured with the heads zeroed.
    """
    ablated_energies = [_sum_recovered_energy(labelling) for labelling in ablated]
    intact_energies = [_sum_recovered_energy(labelling) for labelling in geometry[: len(ablated)]]
    return ratio_estimate(ablated_energies, intact_energies, "labellings", "the energy recovered by the intact model")


def estimate_geometry_cost(geometry: Geometry, ablations: GeometryAblations) -> Estimate:
    """Return (R_random - R_previous_token) / R_intact, where R is the mean recovered energy under that ablation.

    A few random draws can miss a head on which the whole geometry rests. Such a head lowers the mean of R_random by
    `draw_probability` × R_intact, so the interval includes an error of `draw_probability`.

    Args:
        geometry: The intact model's labellings. Only as many as `ablations` has are used.
        ablations: The result of the experiment `geometry_ablations`.
    """
    intact, random, previous_token = (
        np.array([_sum_recovered_energy(labelling) for labelling in labellings])
        for labellings in (geometry[: len(ablations.random)], ablations.random, ablations.previous_token)
    )
    cost = ratio_estimate(random - previous_token, intact, "labellings", "the energy recovered by the intact model")
    shares = {
        "share left with random heads zeroed": random.mean() / intact.mean(),
        "share left with previous-token heads zeroed": previous_token.mean() / intact.mean(),
    }
    return cost.with_error(ablations.draw_probability, is_systematic=True).with_details(shares)


def _sum_recovered_energy(labelling: Labelling) -> float:
    """Return the sum of `compute_recovered_energy` over both graphs."""
    return sum(compute_recovered_energy(labelling, graph) for graph in PURE_RATIO_BY_GRAPH)


def estimate_patching_agreement(head_patching: pd.DataFrame) -> Estimate:
    """Return the within-block rank correlation between a head's patch effect and its induction score.

    Ranks are taken within blocks because both quantities grow with depth. However many pairs are measured, a few heads
    can agree by chance. So the interval includes, besides the sampling error of the pairs, the 95% quantile of the
    absolute correlation when the scores are permuted within each block.

    Args:
        head_patching: The result of the experiment `head_patching`.

    Raises:
        NotApplicable: The induction scores are constant within every block.
    """
    rows = head_patching.sort_values(["pair", "block", "head"])
    shape = [rows[axis].nunique() for axis in ("pair", "block", "head")]
    scores = rows["induction"].to_numpy().reshape(shape)[0]
    if not np.ptp(scores, axis=-1).any():
        raise NotApplicable("no block has heads with different induction scores")
    effects = rows["moved"].to_numpy().reshape(shape) * np.sign(rows["gap"].mean())
    effects *= np.abs(effects).max(axis=0) > _ROUNDING_SHARE * abs(rows["gap"].mean())
    estimate = of_means(lambda means: _correlate_within_blocks(means, scores), effects, "pairs")
    permuted_scores = np.random.default_rng(0).permuted(np.tile(scores, (_PERMUTATION_COUNT, 1, 1)), axis=-1)
    null_correlations = _correlate_within_blocks(effects.mean(axis=0), permuted_scores)
    null_quantile = np.quantile(np.abs(null_correlations), 2 * UPPER_QUANTILE - 1)
    return (
        estimate.with_error(float(null_quantile), is_systematic=True)
        .with_bounds(-1, 1)
        .with_details({"reached by chance": null_quantile})
    )


def _correlate_within_blocks(first: Floats, second: Floats) -> Floats:
    """Return the correlation, [...], of the within-block ranks of two arrays of shape [..., block, head].

    Every block's ranks have the same mean, so pooling them introduces no comparison between blocks.
    """
    first_ranks, second_ranks = (
        rankdata(values, axis=-1).reshape(*values.shape[:-2], -1) for values in (first, second)
    )
    return compute_pearson(first_ranks, second_ranks)
