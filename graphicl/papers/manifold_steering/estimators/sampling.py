"""Confidence intervals for a task's statistics. Pairs and base prompts are sampled, and concepts are a census."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphicl.common.arrays import Bools, Ints
from graphicl.estimators.estimate import (
    MIN_SAMPLE_SIZE,
    Estimate,
    compute_jackknife_error,
    compute_t_interval,
    compute_t_quantile,
)
from graphicl.estimators.jackknife import ALL_CONCEPTS_USED

Statistic = Callable[[Bools], float]  # Computes a statistic from the rows that a mask selects.
BASE_PROMPTS = "base prompts"


def estimate_over_pairs(statistic: Statistic, pairs: Ints, concept_count: int | None = None) -> Estimate:
    """Return `statistic` with a jackknife interval over the sampled pairs. A pair and its reverse are one unit.

    The pairs are a simple random sample of a fixed set, so the interval is valid although they share concepts.

    Args:
        statistic: Takes a mask over the rows of `pairs`.
        pairs: [row, (start, end)] concept indices.
        concept_count: Pass it if a pair's value has no sampling error of its own. The variance is then multiplied by
            the finite population correction, 1 - (pairs sampled) / C(concept_count, 2).
    """
    unit_index = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)[1].ravel()
    unit_count = int(unit_index.max()) + 1
    value = statistic(np.ones(len(pairs), dtype=bool))
    if unit_count < MIN_SAMPLE_SIZE:
        return Estimate(value, None, unit_count, "pairs")
    leave_one_out_values = [statistic(unit_index != unit) for unit in range(unit_count)]
    unsampled_fraction = 1 if concept_count is None else 1 - unit_count / math.comb(concept_count, 2)
    standard_error = compute_jackknife_error(leave_one_out_values) * unsampled_fraction**0.5
    estimate = compute_t_interval(value, standard_error, unit_count, "pairs")
    estimate = estimate.with_influence(leave_one_out_values, -((unsampled_fraction * (1 - 1 / unit_count)) ** 0.5))
    # Without `concept_count`, three pairs of three concepts may be a sample from a larger task.
    has_every_pair = unit_count == math.comb(concept_count or max(len(np.unique(pairs)), 4), 2)
    return replace(estimate, futility_reason="every pair of concepts is already used") if has_every_pair else estimate


def add_prompt_error(estimate: Estimate, statistic: Statistic, prompt_count: int) -> Estimate:
    """Return `estimate` with the jackknife error over base prompts added in quadrature.

    `statistic` takes a mask over the `prompt_count` base prompts. `--decide` adds no base prompts, so it
    cannot reduce this error.
    """
    if prompt_count < MIN_SAMPLE_SIZE:
        reason = f"an interval needs {MIN_SAMPLE_SIZE} base prompts, and the profile's `base_prompts` is {prompt_count}"
        return replace(estimate, interval=None).without_verdict(reason)
    leave_one_out_values = [statistic(mask) for mask in ~np.eye(prompt_count, dtype=bool)]
    half_width = compute_t_quantile(prompt_count - 1) * compute_jackknife_error(leave_one_out_values)
    return estimate.with_error(half_width, is_systematic=True).with_details({BASE_PROMPTS: prompt_count})


def mark_prompts_fixed(estimate: Estimate) -> Estimate:
    """Return `estimate`, whose units are base prompts, with an interval that `--decide` neither narrows nor widens."""
    reason = "--decide adds no base prompts. Raise the profile's `base_prompts`"
    return replace(estimate, irreducible_interval=estimate.interval, futility_reason=reason)


def estimate_from_census(statistic: Statistic, concepts_by_row: Ints) -> Estimate:
    """Return `statistic` of a complete set of concepts. Its interval is the range with any one concept left out.

    Args:
        statistic: Takes a mask over the rows.
        concepts_by_row: [row, ...] indices of the concepts that each row depends on.
    """
    concepts = np.unique(concepts_by_row)
    value = statistic(np.ones(len(concepts_by_row), dtype=bool))
    values = [value, *(statistic((concepts_by_row != concept).all(axis=1)) for concept in concepts)]
    interval = min(values), max(values)
    return Estimate(
        value, interval, len(concepts), "concepts", futility_reason=ALL_CONCEPTS_USED, irreducible_interval=interval
    )
