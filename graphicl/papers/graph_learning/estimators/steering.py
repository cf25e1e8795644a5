"""Estimators of the effects of steering (Eq. 9).

Each takes `steering`, the result of the experiment of that name. E(α) is the normalised effect (Eq. 8) of steering
ring prompts towards the grid with strength α: the mean over pairs of (edited - source), divided by that of
(target - source), and then averaged over layers. Intervals include the sampling error of the pairs, by the bootstrap,
and that of the steering vector, by a jackknife over folds of its training contexts.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, compute_jackknife_error, compute_t_quantile, of_means
from graphicl.estimators.patching import (
    PAIRS,
    Shifts,
    compute_shift_ratio,
    reshape_columns,
    select_finite_pairs,
    select_held_out_pairs,
    select_rows,
)
from graphicl.estimators.trends import compute_slope

# The value of the column `fold` for the vector from all training contexts. Any other value is the excluded fold.
ALL_FOLDS = -1


def _select_shifts(
    steering: pd.DataFrame, alphas: Sequence[float], vector: str = "real", towards: str = "grid"
) -> Shifts:
    """Return the shifts for one vector and direction, as arrays of shape [pair, fold, alpha, layer]."""
    rows = select_rows(steering, vector=[vector], towards=[towards], alpha=alphas)
    return Shifts.from_rows(rows, ["fold", "alpha", "layer"])


def _select_patching_shifts(steering: pd.DataFrame) -> Shifts:
    """Return the shifts from patching the same pairs at the same layers, as arrays of shape [pair, 1, 1, layer]."""
    return _select_shifts(steering, [1], "patch")


def _estimate_with_fold_error(statistic: Callable[..., Floats], *arrays: Floats, fold_axis: int = 2) -> Estimate:
    """Return a function of means over pairs, with the pairs' bootstrap error and the folds' jackknife error.

    Args:
        statistic: Takes the means of each array, [draw, ...] without the fold axis, and returns [draw].
        *arrays: [pair, ...], with equal shapes except that the fold axis may have length 1. Index 0 on that axis is
            `ALL_FOLDS`.
        fold_axis: The index of the fold axis.
    """
    fold_axis_length = max(array.shape[fold_axis] for array in arrays)
    shape = list(arrays[0].shape)
    shape[fold_axis] = fold_axis_length
    stacked = np.stack([np.broadcast_to(array, shape) for array in arrays], axis=-1)
    values_by_fold = np.moveaxis(stacked, fold_axis, 0)

    def apply_statistic(stacked_means: Floats) -> Floats:
        """Call `statistic` with one argument for each index on the last axis of `stacked_means`."""
        return statistic(*np.moveaxis(stacked_means, -1, 0))

    estimate = of_means(apply_statistic, values_by_fold[0], PAIRS)
    if fold_axis_length == 1:
        return estimate
    jackknife_values = apply_statistic(values_by_fold[1:].mean(axis=1))
    half_width = compute_t_quantile(len(jackknife_values) - 1) * compute_jackknife_error(jackknife_values)
    return estimate.with_error(half_width)


def _compute_mean_effect(means: Floats) -> Floats:
    """Return E at the first α, [draw], from `means` of shape [draw, (moved, gap), alpha, layer]."""
    effect: Floats = compute_shift_ratio(means)[:, 0].mean(axis=-1)
    return effect


def estimate_steering_effect(steering: pd.DataFrame, alpha: float, vector: str = "real") -> Estimate:
    """Return E(α), the normalised effect of steering ring prompts: a ratio of means over pairs, averaged over layers.

    Args:
        steering: The result of the experiment `steering`.
        alpha: The steering strength α.
        vector: "real", or one of the controls "random" and "shuffled".
    """
    terms = _select_shifts(steering, [alpha], vector).stack_terms()
    estimate = _estimate_with_fold_error(_compute_mean_effect, terms)
    estimate = estimate.with_details({"mean of ratios": float(compute_shift_ratio(terms)[:, 0].mean())})
    return estimate.without_verdict(_explain_zero_norm(steering)) if vector == "random" else estimate


def _explain_zero_norm(steering: pd.DataFrame) -> str | None:
    """Return why the random vectors are uninformative, or None. Their norm is 0 where the real vector is all noise."""
    norms = steering[steering["fold"] == ALL_FOLDS].groupby("layer")["norm"].first()
    if (norms > 0).all():
        return None
    return f"the real vector at layer {norms.idxmin()} is only sampling noise. Raise steering.training_contexts"


def estimate_mean_steering_ratio(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return the effect at `alpha` as the paper averages it: the mean over pairs and layers of each pair's ratio."""
    ratios = compute_shift_ratio(_select_shifts(steering, [alpha]).stack_terms())
    return _estimate_with_fold_error(lambda means: means.mean(axis=(1, 2)), ratios, fold_axis=1)


def estimate_min_increase(steering: pd.DataFrame, alphas: Sequence[float]) -> Estimate:
    """Return the minimum of E(αᵢ₊₁) - E(αᵢ) over consecutive values of `alphas`."""
    return _estimate_with_fold_error(
        lambda means: np.diff(compute_shift_ratio(means).mean(axis=-1)).min(axis=-1),
        _select_shifts(steering, alphas).stack_terms(),
    )


def estimate_layer_slope(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return the least-squares slope of the effect at `alpha` with respect to the paper's layer number.

    Raises:
        NotApplicable: All steered layers map to the same block of the model.
    """
    if steering["block"].nunique() < 2:
        raise NotApplicable("the steered layers are all one block in this model")
    layers = np.unique(steering["layer"])
    return _estimate_with_fold_error(
        lambda means: compute_slope(compute_shift_ratio(means)[:, 0], on=layers),
        _select_shifts(steering, [alpha]).stack_terms(),
    )


def estimate_patching_advantage(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return the effect of patching the same pairs at the same layers, minus E(α)."""
    return _estimate_with_fold_error(
        lambda patched, steered: _compute_mean_effect(patched) - _compute_mean_effect(steered),
        _select_patching_shifts(steering).stack_terms(),
        _select_shifts(steering, [alpha]).stack_terms(),
    )


def _compute_odd_part(means: Floats) -> Floats:
    """Return (E(α) - E(-α)) / 2, [draw], from `means` of shape [draw, (moved, gap), (-α, α), layer].

    Non-specific damage to the state is equal at both signs, so it cancels.
    """
    odd_part: Floats = np.diff(compute_shift_ratio(means).mean(axis=-1))[:, 0] / 2
    return odd_part


def _stack_columns(
    steering: pd.DataFrame, columns: Sequence[str], alphas: Sequence[float], vector: str = "real"
) -> Floats:
    """Return `columns` for the steered ring prompts, as [pair, column, fold, alpha, layer]."""
    rows = select_rows(steering, vector=[vector], towards=["grid"], alpha=alphas)
    return np.stack(reshape_columns(rows, ["fold", "alpha", "layer"], columns), axis=1)


def _average_over_pairs(values: Floats) -> Floats:
    """Return the mean of `values`, [pair, column, fold, alpha, layer], at `ALL_FOLDS`, as [1, column, alpha, layer]."""
    means: Floats = values[:, :, 0].mean(axis=0, keepdims=True)
    return means


def estimate_directed_effect(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return (E(α) - E(-α)) / 2, where E is computed from logits that are standardised over the graph's words.

    Damage that is equal at both signs cancels, and standardising removes a change of temperature. A vector that only
    suppresses the ring's neighbours still changes the contrast of Eq. 7. So the interval also covers the same statistic
    for another contrast: the current word's neighbours in the grid alone, against its neighbours in neither graph.

    Raises:
        NotApplicable: That second contrast is undefined for every pair.
    """
    alphas = [-alpha, alpha]
    raw_terms = _select_shifts(steering, alphas).stack_terms()
    raw_effect = float(_compute_odd_part(_average_over_pairs(raw_terms))[0])
    standardised_terms = _stack_columns(steering, ["standardised_moved", "standardised_gap"], alphas)
    estimate = _estimate_with_fold_error(_compute_odd_part, standardised_terms)
    grid_only_terms = select_finite_pairs(
        _stack_columns(steering, ["grid_only_moved", "grid_only_gap"], alphas),
        "no steered word has both a neighbour that only the grid gives it and a non-neighbour",
    )
    grid_only_estimate = _estimate_with_fold_error(_compute_odd_part, grid_only_terms)
    details = {"without standardising": raw_effect, "grid neighbours against non-neighbours": grid_only_estimate.value}
    return estimate.with_covering_interval(grid_only_estimate).with_details(details)


def estimate_control_ratio(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return the root-mean-square (RMS) effect of one random vector at one site, divided by the real vector's E(α).

    At each layer, the RMS of Eq. 8's numerator is divided by the mean denominator. Both effects are means over layers.
    The random vector's norm is also an estimate, so the jackknife over folds scales the RMS in proportion to it.
    """
    real_terms = _select_shifts(steering, [alpha]).stack_terms()
    # The column is repeated to match the shape of `real_terms`.
    squared_shifts = _stack_columns(steering, ["squared_moved", "squared_moved"], [alpha], "random")
    norms = _stack_columns(steering, ["norm"], [alpha])
    all_folds_norms = norms[:, :, :1]
    squared_shifts = squared_shifts * (norms / np.where(all_folds_norms > 0, all_folds_norms, np.inf)) ** 2

    def compute_rms(real_means: Floats, squared_means: Floats) -> Floats:
        """Return the mean over layers of √mean(moved²) / |mean(gap)|, of shape [draw]."""
        rms: Floats = (np.sqrt(squared_means[:, 0]) / np.abs(real_means[:, 1]))[:, 0].mean(axis=-1)
        return rms

    def compute_ratio(real_means: Floats, squared_means: Floats) -> Floats:
        """Return RMS / max(E(α), 1e-6), of shape [draw]."""
        ratio: Floats = compute_rms(real_means, squared_means) / np.maximum(_compute_mean_effect(real_means), 1e-6)
        return ratio

    estimate = _estimate_with_fold_error(compute_ratio, real_terms, squared_shifts)
    rms = compute_rms(_average_over_pairs(real_terms), _average_over_pairs(squared_shifts))[0]
    estimate = estimate.without_verdict(_explain_zero_norm(steering))
    return estimate.with_bounds(0, np.inf).with_details({"RMS effect of a random vector": rms})


def estimate_direction_asymmetry(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return (E(α) - E(-α)) / 2 for ring prompts steered towards the grid, minus that for the reverse direction."""
    return _estimate_with_fold_error(
        lambda towards_grid, towards_ring: _compute_odd_part(towards_grid) - _compute_odd_part(towards_ring),
        _select_shifts(steering, [-alpha, alpha], towards="grid").stack_terms(),
        _select_shifts(steering, [-alpha, alpha], towards="ring").stack_terms(),
    )


def estimate_held_out_advantage(steering: pd.DataFrame, alpha: float) -> Estimate:
    """Return the mean held-out logit contrast (Appendix C.2) after patching, minus that after steering at `alpha`."""
    differences = _select_patching_shifts(steering).held_out - _select_shifts(steering, [alpha]).held_out
    return _estimate_with_fold_error(
        lambda means: means.mean(axis=(1, 2)), select_held_out_pairs(differences), fold_axis=1
    )
