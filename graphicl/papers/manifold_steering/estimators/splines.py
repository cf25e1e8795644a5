"""Manifolds as maps from intrinsic coordinates, [..., coordinate], to points, [..., width] (A.3 and A.4)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline, RBFInterpolator, make_interp_spline

from graphicl.common.arrays import Floats
from graphicl.errors import NotApplicable

# A fitted manifold: maps intrinsic coordinates, [..., coordinate], to points, [..., width].
Decode = Callable[[Floats], Floats]

_ARC_SEGMENT_COUNT = 150
_ARC_BATCH_SIZE = 256


@dataclass(frozen=True)
class Chart:
    """The intrinsic coordinate system of a manifold, with the coordinates of each concept.

    Attributes:
        coordinates: [concept, coordinate] intrinsic coordinates.
        periods: The period of each coordinate, or 0 if it is not periodic.
    """

    coordinates: Floats
    periods: tuple[float, ...]

    def compute_offset(self, start: Floats, end: Floats) -> Floats:
        """Return `end - start`, [..., coordinate], with each periodic coordinate wrapped to its shorter direction."""
        periods = np.array(self.periods, dtype=float)
        wrap_counts = np.round((end - start) / np.where(periods > 0, periods, np.inf))
        offset: Floats = end - start - periods * wrap_counts
        return offset

    def interpolate(self, start: Floats, end: Floats, fractions: Floats) -> Floats:
        """Return the coordinates at `fractions` of the shortest line from `start` to `end`.

        Args:
            start: [..., coordinate] coordinates at fraction 0.
            end: [..., coordinate] coordinates at fraction 1.
            fractions: [fraction] values between 0 and 1.

        Returns:
            [..., fraction, coordinate] coordinates.
        """
        line: Floats = start[..., None, :] + fractions[:, None] * self.compute_offset(start, end)[..., None, :]
        return line

    def compute_path(self, start: int, end: int, waypoint_count: int) -> Floats:
        """Return evenly spaced coordinates, [waypoint, coordinate], from concept `start` to concept `end`."""
        return self.interpolate(self.coordinates[start], self.coordinates[end], np.linspace(0, 1, waypoint_count))

    def build_dense_grid(self) -> Floats:
        """Return a regular grid over the chart, [point, coordinate], fine enough for nearest-point search."""
        points_per_axis = max(512, 16 * len(self.coordinates)) if len(self.periods) == 1 else 97
        ranges = zip(self.coordinates.min(axis=0), self.coordinates.max(axis=0), self.periods, strict=True)
        axes = [np.linspace(low, low + period if period else high, points_per_axis) for low, high, period in ranges]
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


def fit_circle_chart(centroids: Floats) -> Chart:
    """Return a chart whose coordinate is each centroid's angle in the standardised first two principal components.

    Args:
        centroids: [concept, width] points.

    Raises:
        NotApplicable: If two centroids have the same angle.
    """
    left_singular_vectors = np.linalg.svd(centroids - centroids.mean(axis=0), full_matrices=False)[0]
    angles = np.arctan2(left_singular_vectors[:, 1], left_singular_vectors[:, 0])
    angle_gaps = np.diff(np.sort(angles), append=angles.min() + 2 * np.pi)
    if angle_gaps.min() < 1e-9:
        raise NotApplicable("two concepts lie at the same angle, so no circle passes through them in turn")
    return Chart(angles[:, None], (2 * np.pi,))


def align_orientation(chart: Chart, reference: Chart) -> Chart:
    """Return the circular `chart`, reflected if its orientation is opposite to that of `reference`.

    A fitted circle can have either orientation, because the sign of a principal component is arbitrary.
    """
    sines = np.sin(chart.coordinates - chart.coordinates.T)
    reference_sines = np.sin(reference.coordinates - reference.coordinates.T)
    if (sines * reference_sines).sum() >= 0:
        return chart
    return Chart(-chart.coordinates, chart.periods)


def _sort_knots(chart: Chart, points: Floats) -> tuple[Floats, Floats]:
    """Return a curve's sorted knots and their points. A periodic curve repeats its first knot one period later."""
    order = np.argsort(chart.coordinates[:, 0])
    knots = chart.coordinates[order, 0]
    period = chart.periods[0]
    if not period:
        return knots, points[order]
    return np.r_[knots, knots[0] + period], points[np.r_[order, order[0]]]


def fit_spline(chart: Chart, points: Floats) -> Decode:
    """Return the spline that interpolates `points`, [concept, width], at the concepts' coordinates in `chart`.

    It is a natural cubic spline on a line, a periodic cubic spline on a circle, and a thin-plate spline on a surface.
    """
    if len(chart.periods) == 1:
        spline = CubicSpline(*_sort_knots(chart, points), bc_type="periodic" if chart.periods[0] else "natural")
        return lambda coordinates: spline(coordinates[..., 0])
    return _fit_thin_plate_spline(chart, points)


def _fit_thin_plate_spline(chart: Chart, points: Floats) -> Decode:
    """Return a thin-plate spline. On a cylinder, the points are repeated one period before and after."""
    periods = np.array(chart.periods, dtype=float)
    origin = chart.coordinates.min(axis=0)
    shifts = (-1, 0, 1) if periods.any() else (0,)
    knots = np.vstack([chart.coordinates + shift * periods for shift in shifts])
    interpolator = RBFInterpolator(knots, np.tile(points, (len(shifts), 1)))

    def decode_coordinates(coordinates: Floats) -> Floats:
        """Return the spline's values, [..., width], at `coordinates`, [..., 2], wrapped on periodic axes."""
        wrap_counts = np.floor((coordinates - origin + 0.5) / np.where(periods > 0, periods, np.inf))
        wrapped = coordinates - periods * wrap_counts
        # Geodesics between lattice points share many coordinates, so deduplicate them as complex numbers.
        unique, inverse = np.unique(wrapped.reshape(-1, 2).round(9) @ [1, 1j], return_inverse=True)
        decoded: Floats = interpolator(np.column_stack([unique.real, unique.imag]))[inverse]
        return decoded.reshape(*coordinates.shape[:-1], -1)

    return decode_coordinates


def fit_polyline(chart: Chart, points: Floats) -> Decode:
    """Return the piecewise linear interpolant of `points`, [concept, width], on a one-dimensional `chart`."""
    polyline = make_interp_spline(*_sort_knots(chart, points), k=1)
    return lambda coordinates: polyline(coordinates[..., 0], extrapolate="periodic" if chart.periods[0] else True)


def apply_log_map(base: Floats, points: Floats) -> Floats:
    """Map `points` on the unit sphere, [..., width], to the tangent plane at `base`, [width].

    log(p) = (p - cos(θ) base) θ / sin(θ), where θ is the angle between p and `base`.
    """
    cosine = np.clip(points @ base, -1, 1)[..., None]
    tangents: Floats = (points - cosine * base) / np.sinc(np.arccos(cosine) / np.pi)
    return tangents


def apply_exp_map(base: Floats, tangents: Floats) -> Floats:
    """Map `tangents` at `base`, [..., width], to the unit sphere. This is the inverse of `apply_log_map`.

    exp(v) = cos(|v|) base + sin(|v|) v / |v|.
    """
    norms = np.linalg.norm(tangents, axis=-1, keepdims=True)
    points: Floats = np.cos(norms) * base + np.sinc(norms / np.pi) * tangents
    return points


def fit_behaviour_manifold(distributions: Floats, fit_tangents: Callable[[Floats], Decode]) -> Decode:
    """Fit a manifold to the square roots of `distributions`, in the tangent plane at their normalised mean (A.4).

    Args:
        distributions: [concept, bin] output distributions.
        fit_tangents: Fits a manifold to the [concept, bin] tangent vectors.

    Returns:
        A map from intrinsic coordinates to square roots of distributions, which lie on the unit sphere.
    """
    roots = np.sqrt(distributions / distributions.sum(axis=-1, keepdims=True))
    base = roots.mean(axis=0) / np.linalg.norm(roots.mean(axis=0))
    decode_tangents = fit_tangents(apply_log_map(base, roots))
    return lambda coordinates: apply_exp_map(base, decode_tangents(coordinates))


def compute_arc_lengths(chart: Chart, decode: Decode, starts: Floats, ends: Floats) -> Floats:
    """Return the length on the manifold of each line in `chart`, as a sum over 150 straight segments (A.5).

    Args:
        chart: The manifold's coordinate system.
        decode: The manifold.
        starts: [pair, coordinate] start of each line.
        ends: [pair, coordinate] end of each line.

    Returns:
        [pair] arc lengths.
    """
    fractions = np.linspace(0, 1, _ARC_SEGMENT_COUNT + 1)
    lengths = []
    for batch_start in range(0, len(starts), _ARC_BATCH_SIZE):
        batch = slice(batch_start, batch_start + _ARC_BATCH_SIZE)
        segments = np.diff(decode(chart.interpolate(starts[batch], ends[batch], fractions)), axis=1)
        lengths.append(np.sqrt(np.einsum("psw,psw->ps", segments, segments)).sum(axis=1))
    return np.concatenate(lengths)
