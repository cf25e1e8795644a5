"""Bounded least-squares fits of the belief curve p0 + (q - p0) σ(b + γ x^(1 - α)) of Eq. 1, 4 and 11.

Here x is the evidence in words, b the prior log-odds, p0 the initial accuracy and q the ceiling. A run needs thousands
of fits, for the restarts, the bootstrap and the profile likelihood. scipy's `least_squares` solves one at a time, so
this module implements the same damped Gauss-Newton method, vectorised over a leading axis of fits.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from graphicl.common.arrays import Arrays, Bools, Floats, Ints

_MAX_TRANSITION = 1e9
_RESTART_COUNT = 48
_MAX_ITERATIONS = 300
# Fits × cells in one thread's batch. It is independent of the number of cores, so the results are too.
_VALUES_PER_BATCH = 2**16
_MAX_THREADS = 8


def _compute_sigmoid(log_odds: Floats) -> Floats:
    """Return the logistic function of `log_odds`. This form is several times as fast as scipy's `expit`."""
    probability: Floats = 0.5 + 0.5 * np.tanh(0.5 * log_odds)
    return probability


@dataclass(frozen=True)
class Curves:
    """A model of the cells' accuracy that consists of one or more belief curves.

    The methods take `parameters` of shape [fit, parameter]. Its columns are the linear coefficients, then each curve's
    log γ, then each curve's α, then each curve's q.

    Attributes:
        evidence: [cell], the evidence x.
        curve_indices: [cell], the index of the curve whose γ, α and q apply to the cell.
        design: [cell, coefficient], the design matrix of the prior: b = design @ coefficients.
        coefficient_limits: The upper bound on each coefficient's absolute value.
        max_gamma: The upper bound on γ.
        p0_design: [cell, coefficient], or None if p0 is fixed. p0_design @ coefficients is added to p0.
    """

    evidence: Floats
    curve_indices: Ints
    design: Floats
    coefficient_limits: tuple[float, ...]
    max_gamma: float = 50
    p0_design: Floats | None = None

    @cached_property
    def curve_count(self) -> int:
        """The number of curves."""
        return int(self.curve_indices.max()) + 1

    @property
    def coefficient_count(self) -> int:
        """The number of linear coefficients, which are the first parameters."""
        return len(self.coefficient_limits)

    @property
    def parameter_count(self) -> int:
        """The number of parameters: the coefficients, and three for each curve."""
        return self.coefficient_count + 3 * self.curve_count

    @cached_property
    def _curve_columns(self) -> Ints:
        """The column of each cell's log γ, α and q in the parameters, of shape [3, cell]."""
        return self.coefficient_count + self.curve_count * np.arange(3)[:, None] + self.curve_indices

    @cached_property
    def _log_evidence(self) -> Floats:
        """The logarithm of `evidence`, of shape [cell]."""
        return np.log(self.evidence)

    @cached_property
    def _jacobian_factors(self) -> Floats:
        """The factor of the Jacobian that is the same for all fits, of shape [parameter, cell]."""
        is_on_curve = self.curve_indices == np.arange(self.curve_count)[:, None]
        return np.vstack([self.design.T, is_on_curve, -self._log_evidence * is_on_curve, is_on_curve])

    def unpack_parameters(self, parameters: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return b, log γ, α and q, each of shape [fit, cell]."""
        # The columns are always in range, and "clip" is twice as fast as the default mode's bounds check.
        log_gamma, alpha, q = (parameters.take(columns, axis=1, mode="clip") for columns in self._curve_columns)
        return parameters[:, : self.coefficient_count] @ self.design.T, log_gamma, alpha, q

    def _add_fitted_p0(self, parameters: Floats, p0: Floats) -> Floats:
        """Return `p0` plus its fitted term, if the model has one."""
        if self.p0_design is None:
            return p0
        return p0 + parameters[:, : self.coefficient_count] @ self.p0_design.T

    def predict_accuracy(self, parameters: Floats, p0: Floats) -> Floats:
        """Return p0 + (q - p0) σ(b + γ x^(1 - α)), of shape [fit, cell] like `p0`."""
        b, log_gamma, alpha, q = self.unpack_parameters(parameters)
        p0 = self._add_fitted_p0(parameters, p0)
        belief = _compute_sigmoid(b + np.exp(log_gamma + (1 - alpha) * self._log_evidence))
        predicted: Floats = p0 + (q - p0) * belief
        return predicted

    def predict_with_jacobian(self, parameters: Floats, p0: Floats) -> tuple[Floats, Floats]:
        """Return the predicted accuracy, [fit, cell], and its Jacobian, [fit, parameter, cell]."""
        b, log_gamma, alpha, q = self.unpack_parameters(parameters)
        p0 = self._add_fitted_p0(parameters, p0)
        evidence_term = np.exp(log_gamma + (1 - alpha) * self._log_evidence)
        belief = _compute_sigmoid(b + evidence_term)
        rise = (q - p0) * belief
        b_derivative = rise * (1 - belief)
        jacobian = np.empty((len(b), *self._jacobian_factors.shape))
        jacobian[:, : self.coefficient_count] = b_derivative[:, None]
        jacobian[:, self.coefficient_count : -self.curve_count] = (b_derivative * evidence_term)[:, None]  # log γ and α
        jacobian[:, -self.curve_count :] = belief[:, None]  # q
        jacobian *= self._jacobian_factors
        if self.p0_design is not None:
            jacobian[:, : self.coefficient_count] += (1 - belief)[:, None] * self.p0_design.T
        return p0 + rise, jacobian

    def compute_transitions(self, parameters: Floats) -> Floats:
        """Return the transition N* = (-b / γ)^(1 / (1 - α)) of Eq. 1, of shape [fit, cell].

        It is 0 where b ≥ 0. It is capped at `_MAX_TRANSITION`, so it is finite for a curve that never rises.
        """
        b, log_gamma, alpha, _ = self.unpack_parameters(parameters)
        log_transition = (np.log(np.maximum(-b, 1e-300)) - log_gamma) / (1 - alpha)
        return np.where(b < 0, np.exp(np.minimum(log_transition, np.log(_MAX_TRANSITION))), 0)

    def average_by_curve(self, values: Floats) -> Floats:
        """Return the mean of `values`, [fit, cell], over each curve's cells, as [fit, curve]."""
        is_on_curve = self.curve_indices[:, None] == np.arange(self.curve_count)
        means: Floats = values @ (is_on_curve / np.maximum(is_on_curve.sum(axis=0), 1))
        return means

    def compute_bounds(self, cells: "Cells") -> tuple[Floats, Floats]:
        """Return the lower and the upper bounds of the parameters (Appendix A), each of shape [fit, parameter].

        q is bounded below by its curve's mean p0, or is fixed at `cells.ceiling` if that is set.
        """
        fit_count = len(cells.p0)
        curve_minima = np.repeat([np.log(1e-6), 0, 0], self.curve_count)
        curve_maxima = np.repeat([np.log(self.max_gamma), 0.99, 1], self.curve_count)
        lower = np.tile(np.r_[np.negative(self.coefficient_limits), curve_minima], (fit_count, 1))
        upper = np.tile(np.r_[self.coefficient_limits, curve_maxima], (fit_count, 1))
        q_columns = slice(-self.curve_count, None)
        lower[:, q_columns] = self.average_by_curve(cells.p0)
        if cells.ceiling is not None:
            lower[:, q_columns] = upper[:, q_columns] = cells.ceiling[:, None]
        return lower, upper

    def build_initial_parameters(self, coefficients: Floats, transition: Floats, slope: Floats, q: Floats) -> Floats:
        """Return parameters, [fit, parameter], whose curves have the given transitions and slopes.

        Args:
            coefficients: [fit, coefficient], the linear coefficients.
            transition: Each curve's N*. This, `slope` and `q` are broadcast to [fit, curve].
            slope: The approximate derivative of the log-odds with respect to log x, at the transition.
            q: Each curve's ceiling.
        """
        negative_b = np.maximum(-self.average_by_curve(coefficients @ self.design.T), 0.1)
        exponent = np.clip(slope / negative_b, 0.01, 1)
        log_gamma = np.log(negative_b) - exponent * np.log(transition)
        return np.hstack([coefficients, log_gamma, 1 - exponent, np.broadcast_to(q, negative_b.shape)])

    def build_restart_parameters(self, fitted: Floats, coefficients: Floats, slope: float | None = None) -> Floats:
        """Return initial parameters, [fit, parameter], with new coefficients and a fit's transitions and ceilings.

        Args:
            fitted: [1, parameter], the parameters of the fit.
            coefficients: [fit, coefficient], the new linear coefficients.
            slope: As in `build_initial_parameters`. None keeps the slopes of the fit.
        """
        b, _, alpha, q = (self.average_by_curve(values) for values in self.unpack_parameters(fitted))
        transition = np.clip(self.average_by_curve(self.compute_transitions(fitted)), 1, 10 * self.evidence.max())
        slopes = np.maximum(-b, 0.1) * (1 - alpha) if slope is None else np.array(slope)
        return self.build_initial_parameters(coefficients, transition, slopes, q)


@dataclass(frozen=True)
class Cells:
    """Observations reduced to cell means, which have the same least-squares fit as the observations.

    Each row is one weighting of the observations, such as a bootstrap draw, and is fitted separately.

    Attributes:
        counts: [fit, cell], the weighted number of observations.
        means: [fit, cell], their mean accuracy.
        p0: [fit, cell], the initial accuracy.
        within_cell_error: [fit], the sum of squared deviations from the cell means, which no curve can reduce.
        ceiling: [fit], a fixed value of q, or None if q is fitted.
    """

    counts: Floats
    means: Floats
    p0: Floats
    within_cell_error: Floats
    ceiling: Floats | None = None

    def select_rows(self, indices: Ints) -> "Cells":
        """Return the rows at `indices`, which may repeat."""
        ceiling = None if self.ceiling is None else self.ceiling[indices]
        return Cells(
            self.counts[indices], self.means[indices], self.p0[indices], self.within_cell_error[indices], ceiling
        )

    def repeat_first_row(self, row_count: int) -> "Cells":
        """Return `row_count` copies of row 0, the original sample."""
        return self.select_rows(np.zeros(row_count, dtype=int))

    def with_p0(self, p0: Floats) -> "Cells":
        """Return a copy with the initial accuracy `p0`, of shape [fit, cell]."""
        return replace(self, p0=p0)

    def compute_squared_error(self, predicted: Floats) -> Floats:
        """Return the observations' sum of squared errors, [fit], given the `predicted` accuracy, [fit, cell]."""
        squared_error: Floats = self.within_cell_error + (self.counts * (predicted - self.means) ** 2).sum(axis=1)
        return squared_error


def fit_levenberg_marquardt(
    curves: Curves, cells: Cells, initial_parameters: Floats, fixed_index: int | None = None
) -> tuple[Floats, Floats]:
    """Minimise the squared error of each row of `cells` by Levenberg-Marquardt, within the parameters' bounds.

    Args:
        curves: The model.
        cells: The observations, with one row for each fit.
        initial_parameters: [fit, parameter], the starting points.
        fixed_index: The index of a parameter that keeps its initial value, if any.

    Returns:
        The fitted parameters, [fit, parameter], and their sum of squared errors, [fit].
    """
    lower, upper = curves.compute_bounds(cells)
    if fixed_index is not None:
        lower[:, fixed_index] = upper[:, fixed_index] = initial_parameters[:, fixed_index]
    parameters = np.clip(initial_parameters, lower, upper)
    errors = cells.compute_squared_error(curves.predict_accuracy(parameters, cells.p0))
    damping = np.full(len(parameters), 1e-3)

    def update_batch(indices: Ints) -> Ints:
        """Take one step in the fits at `indices`, in place, and return the indices of those that have not converged."""
        batch = cells.select_rows(indices)
        proposal = _propose_parameters(
            curves, batch, parameters[indices], lower[indices], upper[indices], damping[indices]
        )
        reduction = errors[indices] - batch.compute_squared_error(curves.predict_accuracy(proposal, batch.p0))
        is_improved = reduction > 0
        improved_indices = indices[is_improved]
        parameters[improved_indices] = proposal[is_improved]
        errors[improved_indices] -= reduction[is_improved]
        # A reduction this small changes the deviance by under 0.001 in a run of the paper's size.
        is_negligible = np.abs(reduction) <= 5e-7 * errors[indices] + 1e-16
        has_converged = (is_negligible & (damping[indices] <= 1e-4)) | (damping[indices] > 1e4)
        damping[indices] = np.maximum(damping[indices] * np.where(is_improved, 0.2, 5), 1e-10)
        return indices[~has_converged]

    batch_size = max(1, _VALUES_PER_BATCH // len(curves.curve_indices))
    active_indices: Ints = np.arange(len(parameters))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor:
        for _ in range(_MAX_ITERATIONS):
            if len(active_indices) <= batch_size:
                active_indices = update_batch(active_indices)
            else:
                batches = np.array_split(active_indices, 1 + (len(active_indices) - 1) // batch_size)
                active_indices = np.concatenate(list(executor.map(update_batch, batches)))
            if not len(active_indices):
                break
    return parameters, np.maximum(errors, 1e-300)


def _propose_parameters(
    curves: Curves, cells: Cells, current: Floats, lower: Floats, upper: Floats, damping: Floats
) -> Floats:
    """Return the parameters, [fit, parameter], after one damped Gauss-Newton step from `current`, within the bounds."""
    predicted, jacobian = curves.predict_with_jacobian(current, cells.p0)
    weighted_jacobian = jacobian * cells.counts[:, None]
    gradient = np.einsum("fpc,fc->fp", weighted_jacobian, predicted - cells.means)
    hessian = weighted_jacobian @ jacobian.mT
    identity = np.eye(curves.parameter_count)
    diagonal = np.einsum("fpp->fp", hessian)  # A writeable view.
    diagonal += damping[:, None] * (diagonal + 1e-3) + 1e-12
    is_fixed = ((current <= lower) & (gradient > 0)) | ((current >= upper) & (gradient < 0)) | (lower == upper)
    target = current
    unclipped = np.empty_like(current)
    rows = np.arange(len(current))
    # The loss has a long ridge, which clipping one parameter alone would leave. So a second pass fixes the clipped
    # parameters at their bounds and solves for the others again, in the rows that have any.
    for _ in range(2):
        matrix = np.where(is_fixed[rows, :, None], identity, hessian[rows])
        right_hand_side = np.where(is_fixed, target - current, -gradient)[rows, :, None]
        unclipped[rows] = current[rows] + np.linalg.solve(matrix, right_hand_side)[..., 0]
        target = np.where(is_fixed, target, unclipped).clip(lower, upper)
        is_clipped = ~is_fixed & ((unclipped < lower) | (unclipped > upper))
        is_fixed |= is_clipped
        if not len(rows := is_clipped.any(axis=1).nonzero()[0]):
            break
    return _correct_for_ridge_curvature(curves, hessian, current, target, is_fixed).clip(lower, upper)


def _correct_for_ridge_curvature(
    curves: Curves, hessian: Floats, current: Floats, target: Floats, is_fixed: Bools
) -> Floats:
    """Return `target` with log γ and α adjusted so that the step from `current` follows the loss's curved ridge.

    A straight step leaves the ridge. Along the ridge, the log-odds and their slope at the transition are constant. So
    log γ and α are set to the values at which these two quantities change by what the linearised model predicts.
    """
    gamma_columns = slice(curves.coefficient_count, -2 * curves.curve_count)
    alpha_columns = slice(-2 * curves.curve_count, -curves.curve_count)
    step = target - current
    alpha_step = step[:, alpha_columns]
    # The mean of log x over the cells where the curve is steep.
    gamma_rows = hessian[:, gamma_columns]
    cross_terms = gamma_rows[..., alpha_columns].diagonal(axis1=1, axis2=2)
    mean_log_evidence = -cross_terms / gamma_rows[..., gamma_columns].diagonal(axis1=1, axis2=2)
    # The predicted relative change of γ x^(1 - α) at that x.
    relative_change = np.maximum(step[:, gamma_columns] - alpha_step * mean_log_evidence, -0.8)
    is_either_fixed = is_fixed[:, alpha_columns] | is_fixed[:, gamma_columns]
    corrected_alpha_step = np.where(is_either_fixed, alpha_step, alpha_step / (1 + relative_change))
    log_gamma = current[:, gamma_columns] + np.log1p(relative_change) + corrected_alpha_step * mean_log_evidence
    corrected = target.copy()
    corrected[:, alpha_columns] = current[:, alpha_columns] + corrected_alpha_step
    corrected[:, gamma_columns] = np.where(is_fixed[:, gamma_columns], target[:, gamma_columns], log_gamma)
    return corrected


def find_best_fit(curves: Curves, cells: Cells) -> tuple[Floats, float]:
    """Fit row 0 of `cells` from `_RESTART_COUNT` seeded random starting points.

    Returns:
        The best fit's parameters, [1, parameter], and its sum of squared errors.
    """
    rng = np.random.default_rng(0)
    shape = (_RESTART_COUNT, curves.curve_count)
    negative_b = np.exp(rng.uniform(-1, 4, shape))
    # Half of the restarts use one prior for all curves, which is always within the bounds.
    negative_b[::2] = negative_b[::2, :1]
    coefficients = -negative_b[:, curves.curve_indices] @ np.linalg.pinv(curves.design).T
    coefficients = np.clip(coefficients, np.negative(curves.coefficient_limits), curves.coefficient_limits)
    transition = np.exp(rng.uniform(np.log(curves.evidence.min() / 2), np.log(2 * curves.evidence.max()), shape))
    slope = np.exp(rng.uniform(-0.5, 2.5, shape))
    q = rng.uniform(0.6, 1, shape)
    initial_parameters = curves.build_initial_parameters(coefficients, transition, slope, q)
    parameters, errors = fit_levenberg_marquardt(curves, cells.repeat_first_row(_RESTART_COUNT), initial_parameters)
    return parameters[[errors.argmin()]], float(errors.min())


def fit_draws(curves: Curves, cells: Cells) -> Arrays:
    """Fit every row of `cells`, warm-started from the best fit to row 0.

    Returns:
        The fields of a `Fit`: "parameters", [draw, parameter], and "squared_error", [draw].
    """
    best_parameters, _ = find_best_fit(curves, cells)
    # A steep curve has almost no gradient when a draw shifts its transition, so each draw also starts from a curve of
    # slope 1, and keeps the better of the two fits.
    best_coefficients = best_parameters[:, : curves.coefficient_count]
    shallow_parameters = curves.build_restart_parameters(best_parameters, best_coefficients, slope=1.0)
    draw_count = len(cells.means)
    initial_parameters = np.vstack([best_parameters, shallow_parameters]).repeat(draw_count, axis=0)
    duplicated_cells = cells.select_rows(np.tile(np.arange(draw_count), 2))
    parameters, errors = fit_levenberg_marquardt(curves, duplicated_cells, initial_parameters)
    best_indices = errors.reshape(2, draw_count).argmin(axis=0) * draw_count + np.arange(draw_count)
    return {"parameters": parameters[best_indices], "squared_error": errors[best_indices]}


@dataclass(frozen=True)
class Fit:
    """A model fitted to a sample (row 0) and to its bootstrap draws (the other rows, warm-started from row 0).

    Attributes:
        curves: The model.
        cells: The observations, with one row for each draw.
        parameters: [draw, parameter], in the order that `Curves` defines.
        squared_error: [draw], the sum of squared errors.
    """

    curves: Curves
    cells: Cells
    parameters: Floats
    squared_error: Floats

    @property
    def mse(self) -> Floats:
        """The mean squared error per observation, of shape [draw]."""
        mse: Floats = self.squared_error / self.cells.counts.sum(axis=1)
        return mse

    def predict_accuracy(self) -> Floats:
        """Return the fitted accuracy, of shape [draw, cell]."""
        return self.curves.predict_accuracy(self.parameters, self.cells.p0)

    @property
    def transition(self) -> Floats:
        """The transition N* of the first curve, of shape [draw]."""
        return self.curves.compute_transitions(self.parameters)[:, 0]

    def compute_criterion(self, name: str, observation_count: float) -> Floats:
        """Return the information criterion n (log(2π MSE) + 1) + c k of Eq. 13, for k parameters, of shape [draw].

        Args:
            name: "AIC" (c = 2) or "BIC" (c = log n).
            observation_count: n, the number of independent observations.
        """
        penalty = {"AIC": 2, "BIC": np.log(observation_count)}[name] * self.curves.parameter_count
        values: Floats = observation_count * (np.log(2 * np.pi * self.mse) + 1) + penalty
        return values

    def find_parameters_at_bounds(self) -> Ints:
        """Return the indices of the parameters that are within 1e-6 of a bound in the fit to the sample."""
        lower, upper = self.curves.compute_bounds(self.cells.repeat_first_row(1))
        distances = np.minimum(self.parameters[0] - lower[0], upper[0] - self.parameters[0])
        return np.flatnonzero(distances < 1e-6)
