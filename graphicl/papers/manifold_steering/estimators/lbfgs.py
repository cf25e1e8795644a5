"""Batched L-BFGS with a strong Wolfe line search (Nocedal and Wright, algorithms 7.4 and 3.5).

scipy and torch minimise one problem at a time. Here, each iteration evaluates every unfinished problem once, at the
current trial point of its own line search. The state stays on the device that computes the loss, and each iteration
copies only the mask of finished problems to the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from graphicl.common.arrays import ArrayTransfer, DeviceArray, Floats, Ints

STEPS_PER_OUTER_STEP = 5
EVALUATIONS_PER_OUTER_STEP = 6  # torch's evaluation limit for 5 steps.
_HISTORY_SIZE = 10
_MAX_LINE_SEARCH_EVALUATIONS = 6
_RELATIVE_DECREASE_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-5
_WOLFE_DECREASE = 1e-4  # c1, of the sufficient decrease condition.
_WOLFE_CURVATURE = 0.9  # c2, of the curvature condition.
_RELATIVE_ROUNDING_ERROR = 0.02  # Of a loss that is computed in half precision.
_EPSILON = 1e-30

# Maps points, [problem, variable], to their losses, [problem, 1], and gradients, [problem, variable].
Loss = Callable[[DeviceArray], tuple[DeviceArray, DeviceArray]]


class _OptimizerState(NamedTuple):
    """The state of all unfinished problems. The first axis of each array is the problem."""

    point: DeviceArray
    loss: DeviceArray
    gradient: DeviceArray
    point_deltas: DeviceArray  # [problem, _HISTORY_SIZE, variable]: the accepted steps, most recent last.
    gradient_deltas: DeviceArray  # The change in the gradient over each of those steps.
    step_count: DeviceArray
    loss_decrease: DeviceArray  # Since the end of the last outer step.
    # The remaining fields are the line search. Each end of its bracket is [problem, (step size, loss change, slope)].
    direction: DeviceArray
    step_size: DeviceArray
    bracket_low: DeviceArray
    bracket_high: DeviceArray  # Its step size is 0 until an upper bound is found.
    evaluation_count: DeviceArray


def minimize_lbfgs(
    build_loss: Callable[[Ints], Loss], initial_points: Floats, max_outer_steps: int, transfer: ArrayTransfer
) -> Floats:
    """Minimise a batch of independent problems.

    A problem is finished when an outer step decreases its loss by less than 0.1%, when its gradient vanishes, or when a
    line search along the negative gradient fails.

    Args:
        build_loss: Returns the loss function for the problems with the given indices.
        initial_points: [problem, variable] starting points.
        max_outer_steps: The limit on outer steps, each of which is `STEPS_PER_OUTER_STEP` L-BFGS steps. The limit on
            loss evaluations after the first is `EVALUATIONS_PER_OUTER_STEP` times this.
        transfer: Moves arrays to and from the device that computes the loss.

    Returns:
        [problem, variable] final points.
    """
    solutions = initial_points.copy()
    active_problems = np.arange(len(initial_points))
    compute_loss = build_loss(active_problems)
    point = transfer.to_device(initial_points)
    loss, gradient = compute_loss(point)
    empty_history = transfer.to_device(np.zeros((len(initial_points), _HISTORY_SIZE, initial_points.shape[1])))
    state = _start_line_search(
        point, loss, gradient, empty_history, empty_history, step_count=0 * loss, loss_decrease=0 * loss
    )
    for _ in range(max_outer_steps * EVALUATIONS_PER_OUTER_STEP):
        trial_loss, trial_gradient = compute_loss(state.point + state.step_size * state.direction)
        state, has_terminated = _update_state(state, trial_loss, trial_gradient)
        is_at_step_limit = state.step_count >= max_outer_steps * STEPS_PER_OUTER_STEP
        is_finished = transfer.to_host(has_terminated | is_at_step_limit)[:, 0]
        if is_finished.any():
            solutions[active_problems] = transfer.to_host(state.point)
            active_problems = active_problems[~is_finished]
            if not len(active_problems):
                return solutions
            active_rows = transfer.to_device(np.flatnonzero(~is_finished))
            compute_loss = build_loss(active_problems)
            state = _OptimizerState(*(array[active_rows] for array in state))
    solutions[active_problems] = transfer.to_host(state.point)
    return solutions


def _compute_dot(first: DeviceArray, second: DeviceArray) -> DeviceArray:
    """Return the dot product over the last axis, which is kept with size 1."""
    return (first * second).sum(axis=-1, keepdims=True)


def _compute_direction(gradient: DeviceArray, point_deltas: DeviceArray, gradient_deltas: DeviceArray) -> DeviceArray:
    """Return the search direction by the two-loop recursion. With an empty history, it is -gradient / |gradient|."""
    xp = array_namespace(gradient)
    curvatures = _compute_dot(point_deltas, gradient_deltas)
    scaled_deltas = point_deltas / curvatures.clip(min=_EPSILON)
    direction = -gradient
    alphas = {}
    for index in reversed(range(_HISTORY_SIZE)):
        alphas[index] = _compute_dot(scaled_deltas[:, index], direction)
        direction = direction - alphas[index] * gradient_deltas[:, index]
    scale = curvatures[:, -1] / (_compute_dot(gradient_deltas[:, -1], gradient_deltas[:, -1]) + _EPSILON)
    direction = direction * xp.where(scale > 0, scale, (_compute_dot(gradient, gradient) + _EPSILON) ** -0.5)
    for index in range(_HISTORY_SIZE):
        projection = _compute_dot(gradient_deltas[:, index], direction)
        direction = direction + alphas[index] * point_deltas[:, index] - projection * scaled_deltas[:, index]
    return direction


def _start_line_search(
    point: DeviceArray,
    loss: DeviceArray,
    gradient: DeviceArray,
    point_deltas: DeviceArray,
    gradient_deltas: DeviceArray,
    step_count: DeviceArray,
    loss_decrease: DeviceArray,
) -> _OptimizerState:
    """Return the state at the start of a line search from `point`, with a step size of 1."""
    xp = array_namespace(point)
    direction = _compute_direction(gradient, point_deltas, gradient_deltas)
    zeros = xp.zeros_like(loss)
    bracket_origin = xp.concat([zeros, zeros, _compute_dot(gradient, direction)], axis=1)
    return _OptimizerState(
        point=point,
        loss=loss,
        gradient=gradient,
        point_deltas=point_deltas,
        gradient_deltas=gradient_deltas,
        step_count=step_count,
        loss_decrease=loss_decrease,
        direction=direction,
        step_size=zeros + 1,
        bracket_low=bracket_origin,
        bracket_high=bracket_origin,
        evaluation_count=zeros,
    )


def _update_state(
    state: _OptimizerState, trial_loss: DeviceArray, trial_gradient: DeviceArray
) -> tuple[_OptimizerState, DeviceArray]:
    """Return the state after an evaluation at `state.step_size`, and a [problem, 1] mask of the finished problems."""
    xp = array_namespace(trial_loss)
    initial_slope = _compute_dot(state.gradient, state.direction)
    trial_slope = _compute_dot(trial_gradient, state.direction)
    # In half precision a small change in the loss is mostly rounding error, so integrate the two slopes instead.
    loss_change = xp.where(
        xp.abs(trial_loss - state.loss) > _RELATIVE_ROUNDING_ERROR * state.loss,
        trial_loss - state.loss,
        state.step_size * (initial_slope + trial_slope) / 2,
    )
    has_sufficient_decrease = loss_change <= _WOLFE_DECREASE * state.step_size * initial_slope
    has_small_slope = xp.abs(trial_slope) <= -_WOLFE_CURVATURE * initial_slope
    is_last_evaluation = state.evaluation_count + 1 >= _MAX_LINE_SEARCH_EVALUATIONS
    is_accepted = has_sufficient_decrease & (is_last_evaluation | has_small_slope)
    # After a failed line search, a problem restarts with an empty history, or terminates if it was already empty.
    has_failed = is_last_evaluation & ~is_accepted

    def update_history(history: DeviceArray, delta: DeviceArray) -> DeviceArray:
        """Append `delta` after an accepted step with positive curvature, and clear `history` after a failed search."""
        appended = xp.concat([history[:, 1:], delta[:, None]], axis=1)
        has_positive_curvature = trial_slope > initial_slope
        return xp.where((is_accepted & has_positive_curvature)[:, None], appended, history * ~has_failed[:, None])

    point_delta = state.step_size * state.direction
    step_count = xp.where(is_accepted, state.step_count + 1, state.step_count)
    is_outer_step_end = is_accepted & (step_count % STEPS_PER_OUTER_STEP == 0)
    loss_decrease = xp.where(is_accepted, state.loss_decrease - loss_change, state.loss_decrease)
    next_state = _start_line_search(
        point=xp.where(is_accepted, state.point + point_delta, state.point),
        loss=xp.where(is_accepted, trial_loss, state.loss),
        gradient=xp.where(is_accepted, trial_gradient, state.gradient),
        point_deltas=update_history(state.point_deltas, point_delta),
        gradient_deltas=update_history(state.gradient_deltas, trial_gradient - state.gradient),
        step_count=step_count,
        loss_decrease=loss_decrease * ~is_outer_step_end,
    )

    has_converged = is_outer_step_end & (loss_decrease < _RELATIVE_DECREASE_TOLERANCE * trial_loss)
    is_stationary = xp.max(xp.abs(next_state.gradient), axis=-1, keepdims=True) <= _GRADIENT_TOLERANCE
    has_empty_history = _compute_dot(state.point_deltas[:, -1], state.point_deltas[:, -1]) == 0
    has_terminated = has_converged | is_stationary | (has_failed & has_empty_history)

    # The problems whose step was neither accepted nor the last to try continue their current line search.
    trial = xp.concat([state.step_size, loss_change, trial_slope], axis=1)
    continued_search = _narrow_bracket(state, trial, is_upper_bound=~has_sufficient_decrease | (trial_slope > 0))
    line_search = {
        name: xp.where(is_accepted | has_failed, getattr(next_state, name), continued_value)
        for name, continued_value in continued_search.items()
    }
    return next_state._replace(**line_search), has_terminated


def _narrow_bracket(state: _OptimizerState, trial: DeviceArray, is_upper_bound: DeviceArray) -> dict[str, DeviceArray]:
    """Return the line search's fields after `trial`, [problem, (step size, loss change, slope)], replaces one bound.

    The next step size minimises a parabola through the bracket, clipped to its middle 80%. Until there is an upper
    bound, the step size is multiplied by 4.
    """
    xp = array_namespace(trial)
    low = xp.where(is_upper_bound, state.bracket_low, trial)
    high = xp.where(is_upper_bound, trial, state.bracket_high)
    width = high[:, :1] - low[:, :1]
    loss_change = high[:, 1:2] - low[:, 1:2]
    linear_change = low[:, 2:] * width
    fraction = (-linear_change / (2 * (loss_change - linear_change)).clip(min=_EPSILON)).clip(0.1, 0.9)
    return {
        "step_size": xp.where(high[:, :1] > 0, low[:, :1] + fraction * width, 4 * state.step_size),
        "bracket_low": low,
        "bracket_high": high,
        "evaluation_count": state.evaluation_count + 1,
    }
