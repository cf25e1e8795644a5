"""Effects of activation patching (Eq. 8), with intervals over prompt pairs.

A patching table has one row for each pair and layer. Its columns `source`, `target` and `edited` hold the logit
contrast of the corrupt, the clean and the patched prompt. Eq. 8 is (edited - source) / (target - source).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, mean_estimate, of_means

PAIRS = "pairs"


def reshape_columns(rows: pd.DataFrame, axes: Sequence[str], columns: Sequence[str]) -> list[Floats]:
    """Return each of `columns` as [pair, *axes]. `rows` must hold every combination of the pair and `axes` once."""
    rows = rows.sort_values(["pair", *axes])
    shape = [rows[axis].nunique() for axis in ["pair", *axes]]
    return [rows[column].to_numpy().reshape(shape) for column in columns]


@dataclass(frozen=True)
class Shifts:
    """The terms of Eq. 8 and the held-out contrast, for each prompt pair.

    Attributes:
        moved: The numerator, edited - source, [pair, ...].
        gap: The denominator, target - source, [pair, ...].
        held_out: The contrast on held-out edges after the edit, [pair, ...].
    """

    moved: Floats
    gap: Floats
    held_out: Floats

    @classmethod
    def from_rows(cls, rows: pd.DataFrame, axes: Sequence[str]) -> "Shifts":
        """Return the shifts as [pair, *axes]. `rows` must hold every combination of the pair and `axes` once.

        Raises:
            NotApplicable: If `target` equals `source` in every row.
        """
        source, target, edited, held_out = reshape_columns(rows, axes, ["source", "target", "edited", "held_out"])
        if (target == source).all():
            raise NotApplicable(
                "the clean and the corrupt prompts give the same contrast, so there is nothing to restore"
            )
        return cls(edited - source, target - source, held_out)

    def stack_terms(self) -> Floats:
        """Return the numerator and denominator as [pair, (moved, gap), ...], for `compute_shift_ratio`."""
        return np.stack([self.moved, self.gap], axis=1)


def compute_shift_ratio(terms: Floats) -> Floats:
    """Return moved / gap, [draw or pair, (moved, gap), ...] -> [draw or pair, ...]."""
    effect: Floats = terms[:, 0] / terms[:, 1]
    return effect


def select_rows(table: pd.DataFrame, **requested_values: Sequence[float | str]) -> pd.DataFrame:
    """Return the rows of `table` in which each named column has one of its `requested_values`.

    Raises:
        NotApplicable: If no row has one of the requested values.
    """
    for column, values in requested_values.items():
        table = table[table[column].isin(values)]
        missing_values = set(values) - set(table[column].unique())
        if missing_values:
            raise NotApplicable(f"the profile does not measure {column} {min(missing_values)}")
    return table


def select_finite_pairs(values: Floats, reason: str) -> Floats:
    """Return the pairs of `values`, [pair, ...], that are entirely finite. If none is, raise NotApplicable(reason)."""
    is_finite = np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    finite_values: Floats = values[is_finite]
    if not len(finite_values):
        raise NotApplicable(reason)
    return finite_values


def select_held_out_pairs(values: Floats) -> Floats:
    """Return the pairs of `values`, [pair, ...], whose corrupt prompt omits a grid edge of its final word.

    The held-out contrast of the other pairs is NaN. With the paper's graphs, every pair is selected.
    """
    return select_finite_pairs(values, "the corrupt prompts show every grid edge of their final words")


def _select_layer_shifts(patching: pd.DataFrame, *layers: int) -> Shifts:
    """Return the shifts at `layers`, [pair, layer], in ascending order of layer."""
    return Shifts.from_rows(select_rows(patching, layer=layers), ["layer"])


def patch_effect(patching: pd.DataFrame, layer: int) -> Estimate:
    """Estimate Eq. 8 at `layer` as mean(edited - source) / mean(target - source), with a bootstrap interval.

    This ratio of means is robust to a pair with a small denominator. The mean of ratios is in the details.
    """
    terms = _select_layer_shifts(patching, layer).stack_terms()
    estimate = of_means(lambda means: compute_shift_ratio(means)[:, 0], terms, PAIRS)
    return estimate.with_details({"mean of ratios": estimate_mean_patch_ratio(patching, layer).value})


def compute_unrelated_effect(unrelated_patching: pd.DataFrame, layer: int) -> float:
    """Return the patch effect between unrelated prompts, mean(moved) / mean(gap). NaN unless mean(gap) is positive."""
    mean_shift, mean_gap = select_rows(unrelated_patching, layer=[layer])[["moved", "gap"]].mean()
    return float(mean_shift / mean_gap) if mean_gap > 0 else np.nan


def estimate_mean_patch_ratio(patching: pd.DataFrame, layer: int) -> Estimate:
    """Estimate Eq. 8 at `layer` as the paper averages it: mean((edited - source) / (target - source))."""
    terms = _select_layer_shifts(patching, layer).stack_terms()
    return mean_estimate(compute_shift_ratio(terms)[:, 0], PAIRS)


def estimate_patch_increase(patching: pd.DataFrame, early: int, late: int) -> Estimate:
    """Estimate E(late) - E(early), where E(layer) is `patch_effect` and the layer `early` precedes `late`.

    Raises:
        NotApplicable: If both layers map to the same block of the model.
    """
    if select_rows(patching, layer=[early, late])["block"].nunique() < 2:
        raise NotApplicable(f"layers {early} and {late} are the same block in this model")
    terms = _select_layer_shifts(patching, early, late).stack_terms()
    return of_means(lambda means: np.diff(compute_shift_ratio(means))[:, 0], terms, PAIRS)


def estimate_held_out_contrast(patching: pd.DataFrame, layer: int) -> Estimate:
    """Estimate the mean held-out contrast after a patch at `layer`.

    The contrast is the mean logit of the grid neighbours whose edges the corrupt prompt never showed, minus the mean
    logit of the ring neighbours.
    """
    contrasts = select_held_out_pairs(_select_layer_shifts(patching, layer).held_out)
    return mean_estimate(contrasts[:, 0], PAIRS)
