"""The mountain car's manifolds (B.1), and the statistics of its probes and frames."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline, make_smoothing_spline
from scipy.special import softmax

from graphicl.common.arrays import Floats, Ints
from graphicl.estimators.estimate import Estimate, of_means
from graphicl.papers.manifold_steering.estimators.paths import estimate_ratio_over_pairs
from graphicl.papers.manifold_steering.estimators.splines import Chart, Decode, fit_behaviour_manifold

ACTIVATION_BINS, BEHAVIOUR_BINS = 100, 128
# Multiples of τ, starting with 1. The paper's τ = 0.5 belongs to the scale of its latent, and verdicts depend on τ.
TEMPERATURE_SCALES = (1.0, 0.5, 2.0)
END_POINTS, END_POINTS_UNIT = 24, "end points"
_RIDGE_PENALTY = 1.0
_SMOOTHING_PENALTIES = np.geomspace(1e-3, 1e3, 19)  # For knots about 1 apart.


def average_in_bins(coordinates: Floats, values: Floats | Ints, bin_count: int) -> tuple[Floats, Floats, Floats]:
    """Return the centre, the mean of `values` and the count of each occupied bin of [0, 1].

    Args:
        coordinates: [point] values in [0, 1].
        values: [point, width].
        bin_count: The number of equal bins.
    """
    bins = np.minimum((coordinates * bin_count).astype(int), bin_count - 1)
    occupied_bins, bin_index, counts = np.unique(bins, return_inverse=True, return_counts=True)
    sums = np.add.reduceat(values[np.argsort(bin_index, kind="stable")], counts.cumsum() - counts, dtype=float)
    return (occupied_bins + 0.5) / bin_count, sums / counts[:, None], counts.astype(float)


def _fit_smoothing_spline(centres: Floats, points: Floats, counts: Floats) -> Decode:
    """Return a smoothing spline for each column of `points`, with its penalty chosen by generalised cross-validation.

    scipy's own search takes one column at a time, and seconds for all. A smoother is a matrix, so each penalty is
    tried here on every column at once. The spline is the natural cubic through its own fitted values.
    """
    knot_count, weights = len(centres), np.sqrt(counts)
    knots = centres * knot_count
    smoothers = np.array(
        [make_smoothing_spline(knots, np.eye(knot_count), weights, penalty)(knots) for penalty in _SMOOTHING_PENALTIES]
    )
    fitted = smoothers @ points
    residual_degrees = knot_count - np.trace(smoothers, axis1=1, axis2=2)
    scores = weights @ (points - fitted) ** 2 / residual_degrees[:, None] ** 2
    cubic = CubicSpline(centres, fitted[scores.argmin(axis=0), :, np.arange(points.shape[1])].T, bc_type="natural")
    return lambda coordinates: cubic(coordinates[..., 0])


@dataclass(frozen=True)
class Track:
    """The activation and behaviour manifolds of the car's position.

    Attributes:
        latents: [step, width] latents of the training rollouts.
        positions: [step] true positions.
        temperature_scale: The multiple of τ to use in Eq. 10.
    """

    latents: Floats
    positions: Floats
    temperature_scale: float = 1

    @cached_property
    def coordinates(self) -> Floats:
        """The positions, rescaled to [0, 1]."""
        coordinates: Floats = (self.positions - self.positions.min()) / np.ptp(self.positions)
        return coordinates

    @property
    def chart(self) -> Chart:
        """The coordinates of the evenly spaced end points between which paths run."""
        return Chart(np.linspace(0.01, 0.99, END_POINTS)[:, None], (0,))

    @cached_property
    def activation(self) -> Decode:
        """The activation manifold: a spline from a coordinate to the mean latent there."""
        return _fit_smoothing_spline(*average_in_bins(self.coordinates, self.latents, ACTIVATION_BINS))

    @cached_property
    def temperature(self) -> float:
        """τ of Eq. 10: the latents' root-mean-square distance from the spline at their own position, scaled."""
        scatter = ((self.latents - self.activation(self.coordinates[:, None])) ** 2).sum(axis=1).mean() ** 0.5
        return self.temperature_scale * float(scatter)

    @cached_property
    def behaviour(self) -> Decode:
        """The behaviour manifold: a spline through the centroids of Eq. 11."""
        centres, centroids, counts = average_in_bins(
            self.coordinates, self.compute_distributions(self.latents), BEHAVIOUR_BINS
        )
        return fit_behaviour_manifold(centroids, lambda tangents: _fit_smoothing_spline(centres, tangents, counts))

    @cached_property
    def _bin_latents(self) -> Floats:
        """The point of the activation manifold that stands for each behaviour bin, [bin, width]."""
        return self.activation(np.linspace(0, 1, BEHAVIOUR_BINS)[:, None])

    def _compute_bin_distances(self, latents: Floats) -> Floats:
        """Return the [..., bin] distances from [..., width] `latents` to each bin's latent."""
        centres = self._bin_latents
        squares = (latents**2).sum(axis=-1, keepdims=True) - 2 * latents @ centres.T + (centres**2).sum(axis=1)
        distances: Floats = np.sqrt(np.maximum(squares, 1e-12))
        return distances

    def compute_distributions(self, latents: Floats) -> Floats:
        """Return Eq. 10 for [..., width] `latents` z: the softmax over bins b of -‖z - c_b‖ / τ, [..., bin]."""
        distributions: Floats = softmax(-self._compute_bin_distances(latents) / self.temperature, axis=-1)
        return distributions

    def backpropagate(self, latents: Floats, root_gradient: Floats) -> Floats:
        """Return the gradient with respect to `latents`, from that of Eq. 10's square roots, [latent, bin]."""
        distributions = self.compute_distributions(latents)
        weighted = root_gradient * np.sqrt(distributions) / 2
        distance_gradient = (distributions * weighted.sum(axis=1, keepdims=True) - weighted) / self.temperature
        coefficients = distance_gradient / self._compute_bin_distances(latents)
        gradient: Floats = coefficients.sum(axis=1, keepdims=True) * latents - coefficients @ self._bin_latents
        return gradient


def predict_ridge(latents: Floats, targets: Floats, unseen_latents: Floats) -> Floats:
    """Return the predictions for `unseen_latents` of a ridge regression of `targets` on `latents`."""
    mean = latents.mean(axis=0, dtype=float)
    centred = latents - mean
    weights = np.linalg.solve(centred.T @ centred + _RIDGE_PENALTY * np.eye(latents.shape[1]), centred.T @ targets)
    predictions: Floats = (unseen_latents - mean) @ weights + targets.mean(axis=0)
    return predictions


def estimate_probe_fit(probes: pd.DataFrame, quantity: str) -> Estimate:
    """Return R² = 1 - Σ(y - ŷ)² / Σ(y - ȳ)² of the probe for `quantity`, with a bootstrap over unseen rollouts."""
    true_values = probes[quantity]
    errors = true_values - probes[f"probed_{quantity}"]
    terms = pd.DataFrame({"steps": 1, "true": true_values, "square": true_values**2, "error": errors**2})

    def compute_r_squared(means: Floats) -> Floats:
        step_count, total, squared_total, squared_error = means.T
        r_squared: Floats = 1 - squared_error / (squared_total - total**2 / step_count)
        return r_squared

    sums = terms.groupby(probes["rollout"]).sum().to_numpy()
    return of_means(compute_r_squared, sums, "rollouts").with_bounds(-np.inf, 1)


def find_nearest_frame(frames: Floats, templates: Floats) -> Ints:
    """Return for each of the `frames` the index of the template with the highest cosine similarity."""
    flat_templates = templates.reshape(len(templates), -1)
    unit_templates = flat_templates / np.linalg.norm(flat_templates, axis=1, keepdims=True)
    indices: Ints = (frames.reshape(len(frames), -1) @ unit_templates.T).argmax(axis=1)
    return indices


def estimate_manifold_chord_ratio(paths: pd.DataFrame, measure: str) -> Estimate:
    """Return the mean `measure` along the manifold over that along the chord: "energy" (E_BC) or "frame_error"."""
    manifold, chord = (paths[f"{path}_{measure}"].to_numpy() for path in ("manifold", "chord"))
    estimate = estimate_ratio_over_pairs(paths[["start", "end"]].to_numpy(), manifold, chord, END_POINTS)
    return estimate.with_details({"along the manifold": manifold.mean(), "along the chord": chord.mean()})


def estimate_over_temperatures(statistic: Callable[[float], Estimate]) -> Estimate:
    """Return the estimate at τ, with an interval that also covers half and twice τ. `statistic` takes the multiple."""
    at_tau, at_half, at_twice = map(statistic, TEMPERATURE_SCALES)
    estimate = at_tau.with_covering_interval(at_half, at_twice)
    estimate = estimate.with_details({"at half of τ": at_half.value, "at twice τ": at_twice.value})
    return replace(estimate, futility_reason="the interval covers half and twice τ")
