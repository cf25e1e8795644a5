"""Optimisation of the path in activation space whose outputs follow the behaviour manifold (A.8)."""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace
from scipy.interpolate import CubicSpline

from graphicl.common.arrays import HOST_TRANSFER, ArrayTransfer, DeviceArray, Floats, Ints
from graphicl.papers.manifold_steering.estimators.lbfgs import Loss, minimize_lbfgs

CONTROL_POINT_COUNT = 10
WAYPOINTS = 20
OPTIMISED_COMPONENT_COUNT = 32

# Maps a path for each prompt, [prompt, waypoint, component], to the square roots of its output distributions,
# [prompt, waypoint, bin], and a function that backpropagates a gradient from those square roots to the paths.
ForwardFunction = Callable[[DeviceArray], tuple[DeviceArray, Callable[[DeviceArray], DeviceArray]]]


def optimise_pullback(
    build_forward: Callable[[Ints], ForwardFunction],
    pair_by_prompt: Ints,
    endpoints: Floats,
    targets: Floats,
    steps: int,
    norm_penalty: float = 0,
    transfer: ArrayTransfer = HOST_TRANSFER,
) -> Floats:
    """Return, for each pair of concepts, the path whose outputs best match `targets`.

    Each path is a natural cubic spline that is initialised to the chord, and whose control points are fitted by L-BFGS.
    Its loss is a sum over waypoints of two terms: the squared Hellinger distance from the target, averaged over the
    pair's prompts, and `norm_penalty` × (|waypoint| - n)², where n interpolates linearly between the endpoints' norms.

    Args:
        build_forward: Returns the forward function for the prompts with the given indices.
        pair_by_prompt: [prompt] index of each prompt's pair.
        endpoints: [pair, (start, end), component] endpoints of each chord.
        targets: [pair, waypoint, bin] square roots of the target distributions.
        steps: The maximum number of L-BFGS outer steps.
        norm_penalty: The weight of the penalty on the waypoints' norms.
        transfer: Moves arrays to and from the device of the forward function.

    Returns:
        [pair, waypoint, component] optimised paths.
    """
    knots = np.linspace(0, 1, CONTROL_POINT_COUNT)
    fractions = np.linspace(0, 1, targets.shape[1])
    # Control points are in units of the chord's length, so that the first L-BFGS step has that length.
    chord_lengths = np.linalg.norm(np.diff(endpoints, axis=1), axis=-1, keepdims=True)
    spline_bases = chord_lengths * CubicSpline(knots, np.eye(CONTROL_POINT_COUNT), bc_type="natural")(fractions)
    endpoint_norms = np.linalg.norm(endpoints, axis=-1, keepdims=True)
    all_target_norms = np.linspace(endpoint_norms[:, 0], endpoint_norms[:, 1], len(fractions), axis=1)

    def build_loss(pair_indices: Ints) -> Loss:
        """Return the loss function of the pairs at `pair_indices`, with its constants on the device."""
        prompt_indices = np.flatnonzero(np.isin(pair_by_prompt, pair_indices))
        membership = pair_by_prompt[prompt_indices] == pair_indices[:, None]  # [pair, prompt]
        run_forward = build_forward(prompt_indices)
        basis = transfer.to_device(spline_bases[pair_indices])
        target_norms = transfer.to_device(all_target_norms[pair_indices])
        target_roots = transfer.to_device(targets[pair_by_prompt[prompt_indices]])
        path_by_prompt = transfer.to_device(membership.argmax(axis=0))
        mean_weights = transfer.to_device(membership / membership.sum(axis=1, keepdims=True))
        xp = array_namespace(basis)

        def compute_loss(control_points: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
            """Return Σ |roots - targets|² / 2 + `norm_penalty` Σ (|waypoint| - n)², [pair, 1], and its gradient."""
            paths = basis @ control_points.reshape(len(pair_indices), CONTROL_POINT_COUNT, -1)
            roots, backpropagate = run_forward(paths[path_by_prompt])
            residuals = roots - target_roots
            norms = xp.linalg.vector_norm(paths, axis=-1, keepdims=True).clip(min=1e-12)
            hellinger_loss = mean_weights @ xp.sum(residuals**2, axis=(1, 2)) / 2
            loss = hellinger_loss + norm_penalty * xp.sum((norms - target_norms) ** 2, axis=(1, 2))
            prompt_gradients = backpropagate(residuals).reshape(len(prompt_indices), -1)
            path_gradient = (mean_weights @ prompt_gradients).reshape(paths.shape)
            path_gradient = path_gradient + 2 * norm_penalty * (1 - target_norms / norms) * paths
            return loss[:, None], (basis.mT @ path_gradient).reshape(control_points.shape)

        return compute_loss

    initial_points = np.linspace(endpoints[:, 0], endpoints[:, 1], CONTROL_POINT_COUNT, axis=1) / chord_lengths
    fitted_points = minimize_lbfgs(build_loss, initial_points.reshape(len(endpoints), -1), steps, transfer)
    fitted_paths: Floats = spline_bases @ fitted_points.reshape(initial_points.shape)
    return fitted_paths
