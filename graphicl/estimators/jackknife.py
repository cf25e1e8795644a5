"""Jackknife intervals for statistics of concept pairs. Pairs share concepts, so the jackknife leaves out concepts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.estimators.estimate import MIN_SAMPLE_SIZE, Estimate, compute_jackknife_error, compute_t_interval

ALL_CONCEPTS_USED = "every concept is already used"


def jackknife_concepts(statistic: Callable[[Bools], float], row_concepts: Ints, unit: str = "concepts") -> Estimate:
    """Return `statistic` of all rows, with a t interval from the leave-one-concept-out jackknife.

    Args:
        statistic: Computes the statistic from a mask of the rows to include, [row].
        row_concepts: The concepts that each row depends on, [row, concept of the row].
        unit: The plural name of the independent unit.

    Returns:
        The estimate. It has no interval if there are too few rows, or if one concept occurs in every row.
    """
    row_masks = [(row_concepts != concept).all(axis=1) for concept in np.unique(row_concepts)]
    row_count = len(row_concepts)
    concept_count = len(row_masks)
    value = statistic(np.ones(row_count, dtype=bool))
    if row_count < MIN_SAMPLE_SIZE or not all(row_mask.any() for row_mask in row_masks):
        return Estimate(value, None, row_count, "pairs with no concept in common")
    replicates = [statistic(row_mask) for row_mask in row_masks]
    estimate = compute_t_interval(value, compute_jackknife_error(replicates), min(concept_count, row_count), unit)
    estimate = estimate.with_influence(replicates, -((1 - 1 / concept_count) ** 0.5))
    if row_count >= concept_count:
        # Once concepts occur in several rows, they determine the error, and more rows do not reduce it.
        return replace(estimate, futility_reason=ALL_CONCEPTS_USED)
    return estimate


def transform_estimate(estimate: Estimate, transform: Callable[[Floats], Floats]) -> Estimate:
    """Return `estimate` mapped through the increasing function `transform`.

    This converts an estimate back from the scale on which its interval was computed.
    """
    value, *endpoints = transform(np.array([estimate.value, *(estimate.interval or ())])).tolist()
    return replace(
        estimate,
        value=value,
        interval=(endpoints[0], endpoints[1]) if endpoints else None,
        irreducible_interval=tuple(transform(np.array(estimate.asymptotic_interval)).tolist()),
        bounds=tuple(transform(np.array(estimate.bounds)).tolist()),
        influence=tuple((transform(estimate.value + np.array(estimate.influence)) - value).tolist()),
    )
