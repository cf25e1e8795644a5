"""Estimators for the strict claims, which a learner that only copies from its context should fail."""

from dataclasses import replace

import numpy as np
import pandas as pd

from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, compute_bootstrap_interval, draw_bootstrap_weights, ratio_estimate

_MAX_UNBIASED_LENGTH = 150  # Longer walks bias the unseen neighbour's lift downwards.


def estimate_matched_count_difference(own_counts: pd.DataFrame) -> Estimate:
    """Return the accuracy at ring words minus that at grid corners, at equal position bins and successor counts.

    It is a weighted mean of the differences within strata. A stratum with n₁ ring and n₂ grid observations has the
    weight n₁n₂ / (n₁ + n₂). The interval resamples each graph's walks.

    Args:
        own_counts: The result of the experiment `own_counts`.

    Raises:
        NotApplicable: No stratum contains both graphs, in the sample or in some bootstrap draw.
    """
    walks = own_counts.groupby(["graph", "walk"])
    walk_indices = walks.ngroup().to_numpy()
    stratum_indices = own_counts.groupby(["bin", "fewer", "more"]).ngroup().to_numpy()
    is_ring = (walks["graph"].first() == "ring").to_numpy()
    totals = np.zeros((2, len(is_ring), stratum_indices.max() + 1))  # [(count, sum of accuracy), walk, stratum]
    np.add.at(totals[0], (walk_indices, stratum_indices), 1)
    np.add.at(totals[1], (walk_indices, stratum_indices), own_counts["accuracy"].to_numpy())

    weights = draw_bootstrap_weights(is_ring.astype(int), 1000, np.random.default_rng(0))
    ring_counts, ring_sums = (weights * is_ring) @ totals
    grid_counts, grid_sums = (weights * ~is_ring) @ totals
    combined_counts = np.maximum(ring_counts + grid_counts, 1e-300)
    total_weights = (ring_counts * grid_counts / combined_counts).sum(axis=1)
    if not total_weights.all():
        raise NotApplicable("too few words match between the graphs. Raise own_counts.walks or own_counts.length")
    differences = ((ring_sums * grid_counts - grid_sums * ring_counts) / combined_counts).sum(axis=1) / total_weights
    walk_count = int(min(is_ring.sum(), (~is_ring).sum()))
    return compute_bootstrap_interval(differences, walk_count, "walks of each graph")


def estimate_unseen_share(unseen_edges: pd.DataFrame) -> Estimate:
    """Return the mean lift of the unseen neighbour divided by the mean lift of the seen neighbours.

    A word's lift is its logit minus that of a matched non-neighbour. The longer a walk avoids an edge, the stronger
    the evidence that the edge does not exist. Walks of over `_MAX_UNBIASED_LENGTH` words therefore give only a lower
    bound, and the interval then extends to 1.

    Args:
        unseen_edges: The result of the experiment `unseen_edges`.
    """
    estimate = ratio_estimate(
        unseen_edges["unseen"], unseen_edges["seen"], "twin walks", "the lift of the seen neighbours"
    )
    length = unseen_edges["length"].max()
    if length <= _MAX_UNBIASED_LENGTH:
        return estimate
    reason = f"unseen_edges.length is {length}, and only walks of up to {_MAX_UNBIASED_LENGTH} words can contradict it"
    return replace(estimate.with_wider_interval(estimate.value, 1), futility_reason=reason)
