"""The belief-dynamics models of section 3, fitted to one vocabulary's accuracy table."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from graphicl.common.arrays import Arrays, Bools, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, compute_bootstrap_interval, draw_bootstrap_weights
from graphicl.papers.graph_learning.estimators.sigmoids import Cells, Curves, Fit, fit_draws

MAX_P0_LENGTH = 100  # p0 is the mean accuracy at context lengths up to this.
BOOTSTRAP_DRAW_COUNT = 200
PER_GRAPH_PARAMETERS = ("b0", "λ", "γ_grid", "γ_ring", "α_grid", "α_ring", "q_grid", "q_ring")
LAMBDA_INDEX = 1
WIDE_PRIOR_LIMIT = 200  # A relaxed bound on |b|. The paper's is 15, or 30 for a single curve.
WIDE_GAMMA_LIMIT = 500  # A relaxed bound on γ. The paper's is 50.


class BootstrapSample:
    """The walks of one split (training or held-out), reduced to cell means under a stratified bootstrap over walks.

    Attributes:
        cells: The cell statistics. Row 0 is the sample, and the other rows are its bootstrap draws. Their p0 is a
            placeholder, which each model replaces.
        walk_count: The number of walks.
        degrees_of_freedom: The number of walks minus the number of strata.
        walks_per_stratum: The median number of walks in a stratum.
    """

    def __init__(self, table: pd.DataFrame, cell_indices: Ints, cell_count: int, rng: np.random.Generator) -> None:
        """Draw the bootstrap weights and compute the cell statistics.

        Args:
            table: The split's rows, with the columns stratum, walk and accuracy.
            cell_indices: [row], the cell of each row.
            cell_count: The number of cells, including any that are empty in this split.
            rng: The source of the bootstrap draws.
        """
        walks = table.groupby(["stratum", "walk"])
        walk_indices = walks.ngroup().to_numpy()
        accuracy = table["accuracy"].to_numpy()
        strata = pd.factorize(walks["stratum"].first())[0]
        weights = draw_bootstrap_weights(strata, BOOTSTRAP_DRAW_COUNT, rng)
        power_sums = np.zeros((3, len(strata), cell_count))  # [(count, sum, sum of squares), walk, cell]
        for power, power_sum in enumerate(power_sums):
            np.add.at(power_sum, (walk_indices, cell_indices), accuracy**power)
        counts, sums, sums_of_squares = weights @ power_sums
        means = sums / np.maximum(counts, 1e-300)
        within_cell_errors = sums_of_squares - sums * means
        self.cells = Cells(counts, means, means, np.maximum(within_cell_errors.sum(axis=1), 0))
        self._within_cell_errors = np.maximum(within_cell_errors, 0)
        self._counts_and_sums_by_walk = power_sums[:2]
        self.walk_count = len(strata)
        self.degrees_of_freedom = len(strata) - len(set(strata))
        self.walks_per_stratum = int(np.median(np.bincount(strata)))

    def compute_design_effect(self, predicted: Floats) -> float:
        """Return how many observations are equivalent to an independent one, as a walk's residuals are correlated.

        The design effect is Σ_walks (Σ residuals)² / Σ residuals², and at least 1.

        Args:
            predicted: [draw, cell], the fitted accuracy. Only row 0 affects the result.
        """
        counts, sums = self._counts_and_sums_by_walk
        clustered_error = ((sums - counts * predicted[0]).sum(axis=1) ** 2).sum()
        squared_error = self.cells.compute_squared_error(predicted)[0]
        return max(1.0, float(clustered_error / max(squared_error, 1e-300)))

    def select_cells(self, mask: Bools) -> Cells:
        """Return the statistics of the cells where `mask`, of shape [cell], is True."""
        means = self.cells.means[:, mask]
        return Cells(self.cells.counts[:, mask], means, means, self._within_cell_errors[:, mask].sum(axis=1))


class BeliefFits:
    """The belief-dynamics models of one accuracy table. Each is fitted to the training walks on first use.

    A cell is one combination of mixture ratio ρ, graph and context length N.

    Attributes:
        cell_table: One row for each cell, with the columns mixture_ratio, graph, length and complexity.
        training: The training walks.
        held_out: The other walks.
        mixture_ratios: [cell], ρ.
        lengths: [cell], N.
        is_ring: [cell], True for the ring and False for the grid.
        graph_evidence: [cell], the expected number of words from the cell's graph: ρ N or (1 - ρ) N.
    """

    def __init__(self, table: pd.DataFrame, fitter: Callable[[Curves, Cells], Arrays] = fit_draws) -> None:
        """Split `table` into training and held-out walks, and resample both.

        Args:
            table: The result of the experiment `behaviour`.
            fitter: `fit_draws`, or an equivalent function such as a cached version.
        """
        self._table = table
        self._fitter = fitter
        cell_groups = table.groupby(["mixture_ratio", "graph", "length"])
        self.cell_table = cell_groups["complexity"].first().reset_index()
        cell_indices = cell_groups.ngroup().to_numpy()
        cell_count = len(self.cell_table)
        is_training = table["training"].to_numpy()
        rng = np.random.default_rng(0)
        self.training = BootstrapSample(table[is_training], cell_indices[is_training], cell_count, rng)
        self.held_out = BootstrapSample(table[~is_training], cell_indices[~is_training], cell_count, rng)
        self.mixture_ratios: Floats = self.cell_table["mixture_ratio"].to_numpy(dtype=float)
        self.lengths: Floats = self.cell_table["length"].to_numpy(dtype=float)
        self.is_ring: Bools = (self.cell_table["graph"] == "ring").to_numpy()
        self.graph_evidence = np.where(self.is_ring, self.mixture_ratios, 1 - self.mixture_ratios) * self.lengths

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the accuracy table."""
        return self._table.copy()

    @cached_property
    def per_graph(self) -> Fit:
        """The fit of Eq. 2 and 4: each graph has its own prior, rate and ceiling, and x is its `graph_evidence`."""
        design = _build_prior_design(self.cell_table["complexity"].to_numpy(dtype=float))
        curves = Curves(self.graph_evidence, self.is_ring.astype(int), design, coefficient_limits=(15, 2))
        return self._fit_curves(curves, self.training.cells.with_p0(self._p0_by_graph))

    @cached_property
    def from_chance(self) -> Fit:
        """The per-graph model with p0 at chance accuracy, fitted to the sample without bootstrap draws.

        The paper's p0 already includes what the model has learned from the first 100 words.
        """
        chance_by_graph = self._table.groupby("graph")["chance"].mean()
        chance = self.cell_table["graph"].map(chance_by_graph).to_numpy(dtype=float)
        return self._fit_curves(self.per_graph.curves, self.training.cells.repeat_first_row(1).with_p0(chance[None]))

    @cached_property
    def mixture_bias(self) -> Fit:
        """The fit of section 3.2's ablation: one curve with x = N, whose prior and p0 are interpolated by ρ."""
        ratios = self.mixture_ratios
        complexity = self.cell_table.groupby("graph")["complexity"].first()
        design = _build_prior_design((1 - ratios) * complexity["grid"] + ratios * complexity["ring"])
        # Where one graph has no p0, it takes the other graph's.
        grid_p0, ring_p0 = self._p0_by_ratio
        filled_grid_p0 = np.where(np.isnan(grid_p0), ring_p0, grid_p0)
        filled_ring_p0 = np.where(np.isnan(ring_p0), grid_p0, ring_p0)
        p0 = self._fill_missing_p0((1 - ratios) * filled_grid_p0 + ratios * filled_ring_p0)
        curves = Curves(self.lengths, np.zeros(len(design), dtype=int), design, coefficient_limits=(15, 2))
        return self._fit_curves(curves, self.training.cells.with_p0(p0))

    @cached_property
    def is_mirrored(self) -> Bools:
        """Whether the table also has the mixture ratio 1 - ρ, of shape [cell].

        Within these cells, both graphs have the same set of evidence values.
        """
        return np.isin(self.mixture_ratios.round(9), (1 - self.mixture_ratios).round(9))

    @cached_property
    def nested_fits(self) -> tuple[Fit, Fit]:
        """The fits, to the cells in `is_mirrored`, of one shared curve of `graph_evidence` and of one for each graph.

        The models differ in nothing else. Both have relaxed bounds and both fit a p0 for each graph, because a wrongly
        fixed p0, or a bound that only one model reaches, would also favour two curves.
        """
        graph_indices = self.is_ring[self.is_mirrored].astype(int)
        cells = self.training.select_cells(self.is_mirrored)
        fits = []
        for curve_indices in (np.zeros_like(graph_indices), graph_indices):
            curve_indicators = np.eye(curve_indices.max() + 1)[curve_indices]
            graph_indicators = np.eye(2)[graph_indices]
            # The coefficients are each curve's b, then each graph's p0.
            curves = Curves(
                self.graph_evidence[self.is_mirrored],
                curve_indices,
                design=np.hstack([curve_indicators, 0 * graph_indicators]),
                coefficient_limits=(*[WIDE_PRIOR_LIMIT] * curve_indicators.shape[1], 1, 1),
                max_gamma=WIDE_GAMMA_LIMIT,
                p0_design=np.hstack([0 * curve_indicators, graph_indicators]),
            )
            fits.append(self._fit_curves(curves, cells.with_p0(np.zeros(cells.means.shape))))
        return fits[0], fits[1]

    def fit_single_curve(
        self, graph: str, mixture_ratio: float, ceiling: Floats | None = None, use_pooled_p0: bool = False
    ) -> Fit:
        """Fit Eq. 11, one curve with x = N, to one graph at one mixture ratio.

        Args:
            graph: "grid" or "ring".
            mixture_ratio: ρ.
            ceiling: [draw], a fixed value of q, or None to fit q.
            use_pooled_p0: Whether to use the graph's mean p0 over all ρ in place of its p0 at this ρ.

        Raises:
            NotApplicable: No walk at `mixture_ratio` is on `graph`.
        """
        mask = (self.is_ring == (graph == "ring")) & (self.mixture_ratios == mixture_ratio)
        if not mask.any():
            raise NotApplicable(f"no walk at ρ = {mixture_ratio:g} is on the {graph}")
        p0_at_ratio = self._p0_by_ratio[int(graph == "ring")]
        p0 = np.where(np.isnan(p0_at_ratio) | use_pooled_p0, self._p0_by_graph, p0_at_ratio)[:, mask]
        cells = replace(self.training.select_cells(mask), p0=p0, ceiling=ceiling)
        return self._fit_curves(_build_single_curve(self.lengths[mask]), cells)

    def list_mixture_ratios(self, graph: str) -> list[float]:
        """Return, in ascending order, the values of ρ at which some training walk is on `graph`."""
        mask = (self.is_ring == (graph == "ring")) & (self.training.cells.counts[0] > 0)
        return sorted(set(self.mixture_ratios[mask].tolist()))

    def estimate_from_draws(self, values: Floats, degrees_of_freedom: int) -> Estimate:
        """Return a statistic with its bootstrap interval over the training walks.

        Args:
            values: [draw], the statistic in the sample and then in each bootstrap draw.
            degrees_of_freedom: Of the t distribution that widens the interval.
        """
        return compute_bootstrap_interval(
            values, self.training.walks_per_stratum, "training walks at each ρ", degrees_of_freedom
        )

    def _fit_curves(self, curves: Curves, cells: Cells) -> Fit:
        """Fit `curves` to each row of `cells` with the configured fitter."""
        return Fit(curves, cells, **self._fitter(curves, cells))

    def _compute_p0(self, mask: Bools) -> Floats:
        """Return the mean training accuracy in `mask` up to `MAX_P0_LENGTH`, [draw], or NaN where there is none."""
        cells = self.training.select_cells(mask & (self.lengths <= MAX_P0_LENGTH))
        counts = cells.counts.sum(axis=1)
        p0: Floats = (cells.counts * cells.means).sum(axis=1) / np.where(counts > 0, counts, np.nan)
        return p0

    def _fill_missing_p0(self, p0: Floats) -> Floats:
        """Return `p0`, [draw, cell], with each NaN replaced by the p0 pooled over both graphs and all ρ."""
        pooled_p0 = self._compute_p0(np.ones_like(self.is_ring))
        return np.where(np.isnan(p0), pooled_p0[:, None], p0)

    @cached_property
    def _p0_by_ratio(self) -> Floats:
        """Each graph's p0 at the cell's ρ, of shape [graph, draw, cell]."""
        ratios, ratio_indices = np.unique(self.mixture_ratios, return_inverse=True)
        p0 = [
            [self._compute_p0(is_on_graph & (self.mixture_ratios == ratio)) for ratio in ratios]
            for is_on_graph in (~self.is_ring, self.is_ring)
        ]
        return np.array(p0).mT[:, :, ratio_indices]

    @cached_property
    def _p0_by_graph(self) -> Floats:
        """The p0 of the cell's graph, averaged over ρ, of shape [draw, cell]."""
        _, first_cell_indices = np.unique(self.mixture_ratios, return_index=True)
        p0 = self._p0_by_ratio[:, :, first_cell_indices]  # [graph, draw, ρ]
        valid_counts = (~np.isnan(p0)).sum(axis=-1)
        mean_p0 = np.nansum(p0, axis=-1) / np.where(valid_counts, valid_counts, np.nan)
        return self._fill_missing_p0(mean_p0[self.is_ring.astype(int)].T)


def _build_prior_design(complexity: Floats) -> Floats:
    """Return the design matrix, [cell, (b0, λ)], of the prior b = b0 - λ × `complexity` (Eq. 2)."""
    return np.column_stack([np.ones(len(complexity)), -complexity])


def _build_single_curve(evidence: Floats) -> Curves:
    """Return the model of Eq. 11: one curve for all cells, with |b| ≤ 30."""
    cell_count = len(evidence)
    return Curves(evidence, np.zeros(cell_count, dtype=int), np.ones((cell_count, 1)), coefficient_limits=(30,))
