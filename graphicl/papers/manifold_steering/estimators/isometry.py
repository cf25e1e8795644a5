"""Statistics that compare distances along the activation manifold with those along the behaviour manifold (A.5)."""

from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.estimators.estimate import Estimate
from graphicl.estimators.jackknife import jackknife_concepts, transform_estimate
from graphicl.estimators.trends import compute_pearson
from graphicl.papers.manifold_steering.estimators.matched import Charts
from graphicl.papers.manifold_steering.estimators.sampling import Statistic, estimate_from_census
from graphicl.papers.manifold_steering.estimators.splines import Chart, Decode, compute_arc_lengths

_MAX_CORRELATION = 1 - 1e-12
# On a straight code, the correlations of geodesics and of chords still differ by the noise in the centroids.
_GAIN_TOLERANCE = 0.002


@dataclass(frozen=True)
class Distances:
    """The distances between pairs of vertices in the isometry test.

    A vertex is a centroid, or an interior point of the geodesic between two centroids.

    Attributes:
        involved: [pair, 4] concept indices: the two endpoints of the first vertex's geodesic, then those of the second.
            For a centroid, both endpoints are its own concept.
        activation: [pair] distance along the activation manifold.
        behaviour: [pair] Hellinger distance along the behaviour manifold.
        chord: [pair] Euclidean distance in activation space.
        behaviour_chord: [pair] direct Hellinger distance.
        has_exact_centroids: Whether the centroids are means over every prompt of the task rather than a sample.
    """

    involved: Ints
    activation: Floats
    behaviour: Floats
    chord: Floats
    behaviour_chord: Floats
    has_exact_centroids: bool = False

    @property
    def is_centroid_pair(self) -> Bools:
        """A [pair] mask of the pairs in which both vertices are centroids."""
        mask: Bools = (self.involved[:, 0] == self.involved[:, 1]) & (self.involved[:, 2] == self.involved[:, 3])
        return mask


def count_interior_points(concept_count: int) -> int:
    """Return the paper's K, the interior points per geodesic: 4 for 7 concepts, 1 for 12 to 25, 0 for 81 or more."""
    if concept_count < 10:
        return 4
    return 1 if concept_count < 50 else 0


def compute_distances(charts: Charts, activation: Decode, behaviour: Decode, interior_count: int) -> Distances:
    """Return the distances between all pairs of vertices, on both manifolds.

    Two vertices on the same geodesic are excluded, unless both are centroids.

    Args:
        charts: The coordinate systems of both manifolds.
        activation: The activation manifold.
        behaviour: The behaviour manifold, which decodes to square roots of distributions.
        interior_count: The number of interior points on the geodesic between each pair of centroids.
    """
    concept_count = len(charts.activation.coordinates)
    concepts = np.arange(concept_count)
    concept_pairs = np.column_stack(np.triu_indices(concept_count, 1))
    fractions = np.linspace(0, 1, interior_count + 2)[1:-1]
    activation_interior, behaviour_interior = charts.interpolate_geodesics(
        concept_pairs[:, 0], concept_pairs[:, 1], fractions
    )

    # [vertex, 2]. Centroids come first, so in a pair of a centroid and an interior point, the latter is `second`.
    endpoints = np.vstack([np.column_stack([concepts, concepts]), concept_pairs.repeat(interior_count, axis=0)])
    first, second = np.triu_indices(len(endpoints), 1)
    is_same_geodesic = (endpoints[first, :, None] == endpoints[second, None, :]).any(axis=2).all(axis=1)
    first, second = first[~is_same_geodesic], second[~is_same_geodesic]

    activation_arcs, activation_chords = _compute_arcs_and_chords(
        charts.activation, activation, activation_interior, first, second
    )
    behaviour_arcs, behaviour_chords = _compute_arcs_and_chords(
        charts.behaviour, behaviour, behaviour_interior, first, second
    )
    return Distances(
        involved=np.hstack([endpoints[first], endpoints[second]]),
        activation=activation_arcs,
        behaviour=behaviour_arcs / np.sqrt(2),
        chord=activation_chords,
        behaviour_chord=behaviour_chords / np.sqrt(2),
    )


def _compute_arcs_and_chords(
    chart: Chart, decode: Decode, interior_coordinates: Floats, first: Ints, second: Ints
) -> tuple[Floats, Floats]:
    """Return the arc length and the Euclidean distance between the vertices with indices `first` and `second`.

    The vertices are the chart's concepts followed by `interior_coordinates`. Many coincide, so each unique pair of
    coordinates is computed once.
    """
    vertices = np.vstack([chart.coordinates, *interior_coordinates])
    coordinates, vertex_inverse = np.unique(vertices.round(9), axis=0, return_inverse=True)
    low, high = np.sort([vertex_inverse.ravel()[first], vertex_inverse.ravel()[second]], axis=0)
    pair_keys, pair_inverse = np.unique(low * len(coordinates) + high, return_inverse=True)
    starts, ends = divmod(pair_keys, len(coordinates))
    points = decode(coordinates)
    arc_lengths = compute_arc_lengths(chart, decode, coordinates[starts], coordinates[ends])
    chord_lengths = np.linalg.norm(points[starts] - points[ends], axis=1)
    return arc_lengths[pair_inverse], chord_lengths[pair_inverse]


def _compute_fisher_z(first: Floats, second: Floats) -> float:
    """Return arctanh of Pearson's r between `first` and `second`, with r clipped so that the result is finite."""
    return float(np.arctanh(np.clip(compute_pearson(first, second), -_MAX_CORRELATION, _MAX_CORRELATION)))


def _estimate_over_distances(statistic: Statistic, distances: Distances, unit: str) -> Estimate:
    """Return `statistic` of all the distances. No pair is sampled, so the only sampling error is in the centroids.

    Each centroid has its own sample of states, so leaving out one concept at a time bounds that error from above.
    """
    if distances.has_exact_centroids:
        return estimate_from_census(statistic, distances.involved)
    return jackknife_concepts(statistic, distances.involved, unit)


def estimate_isometry(distances: Distances) -> Estimate:
    """Return Pearson's r between the geodesic distances on the two manifolds, with an interval on Fisher's z."""
    estimate = _estimate_over_distances(
        lambda rows: _compute_fisher_z(distances.activation[rows], distances.behaviour[rows]), distances, "concepts"
    )
    return transform_estimate(estimate, np.tanh)


def estimate_gain_over_chords(distances: Distances, unit: str = "concepts") -> Estimate:
    """Return r(activation geodesics, behaviour geodesics) - r(activation chords, behaviour geodesics).

    Args:
        distances: The distances between vertices.
        unit: The report's name for the jackknife's sampling unit.
    """

    def compute_gain(rows: Bools) -> float:
        """Return r(geodesic, behaviour) - r(chord, behaviour), with Pearson's r over the distances in `rows`."""
        geodesic_correlation, chord_correlation = compute_pearson(
            [distances.activation[rows], distances.chord[rows]], distances.behaviour[rows]
        )
        return float(geodesic_correlation - chord_correlation)

    details = {
        "r of geodesics": float(compute_pearson(distances.activation, distances.behaviour)),
        "r of chords": float(compute_pearson(distances.chord, distances.behaviour)),
    }
    return _estimate_over_distances(compute_gain, distances, unit).with_tolerance(_GAIN_TOLERANCE).with_details(details)


def estimate_gap_correlation(distances: Distances, adjacency: Bools) -> Estimate:
    """Return Pearson's r between the activation and behaviour distances of adjacent centroids.

    The order of the concepts alone does not determine these gaps. They are chord lengths, so that no structure common
    to the two splines affects them. Gaps share centroids, so the jackknife leaves out one concept at a time.

    Args:
        distances: The distances between vertices.
        adjacency: [concept, concept] mask of adjacent concepts.
    """
    is_gap = distances.is_centroid_pair & adjacency[distances.involved[:, 0], distances.involved[:, 2]]
    activation_gaps = distances.chord[is_gap]
    behaviour_gaps = distances.behaviour_chord[is_gap]
    estimate = jackknife_concepts(
        lambda rows: _compute_fisher_z(activation_gaps[rows], behaviour_gaps[rows]), distances.involved[is_gap]
    )
    return transform_estimate(estimate, np.tanh)
