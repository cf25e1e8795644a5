"""Distances along a task's two manifolds. They take seconds to compute on a large surface, so they are stored."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from graphicl.common.arrays import Arrays, Floats
from graphicl.measuring import Study
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.isometry import Distances, compute_distances, count_interior_points
from graphicl.papers.manifold_steering.estimators.splines import fit_spline
from graphicl.papers.manifold_steering.figures import draw_manifolds, tabulate_scaling
from graphicl.registry import register_control
from graphicl.registry.decorator import experiment

RANDOM_CENTROIDS = "random centroids"


def _get_or_compute_distances(study: Study, concepts: Concepts, centroids: Floats) -> Distances:
    """Return the distances for `concepts`, with the activation manifold fitted to `centroids`, [concept, component]."""
    # The QR decomposition preserves distances, and leaves at most as many dimensions as there are centroids.
    reduced_centroids = np.linalg.qr(centroids.T)[1].T
    activation = fit_spline(concepts.chart, reduced_centroids)
    interior_count = count_interior_points(len(centroids))

    def compute_arrays() -> Arrays:
        """Return the array fields of the `Distances`, which are what the store holds."""
        fields = asdict(compute_distances(concepts.charts, activation, concepts.behaviour, interior_count))
        return {name: values for name, values in fields.items() if isinstance(values, np.ndarray)}

    key_inputs = ("geodesics", concepts.chart, centroids, concepts.distributions)
    arrays: Any = study.get_or_compute(key_inputs, compute_arrays)
    return replace(Distances(**arrays), has_exact_centroids=concepts.has_exact_centroids)


@experiment(table=tabulate_scaling, figure=draw_manifolds)
def geodesics(study: Study, concepts: Concepts) -> Distances:
    """Geodesic and straight-line distances between pairs of points, on the activation and behaviour manifolds."""
    return _get_or_compute_distances(study, concepts, concepts.centroids)


@register_control(RANDOM_CENTROIDS, "a spline through random centroids")
def with_random_centroids(study: Study) -> Study:
    """Return a copy of `study` whose `geodesics` fit the activation manifold to Gaussian random centroids.

    The subject and the order of the concepts are unchanged.
    """

    def compute_random_geodesics(study: Study, concepts: Concepts, task: str) -> Distances:
        """Return the result of `geodesics`, with the activation manifold through seeded Gaussian centroids."""
        centroids = study.random(RANDOM_CENTROIDS, task).normal(size=concepts.centroids.shape)
        return _get_or_compute_distances(study, concepts, centroids)

    return study.override_experiments(geodesics=compute_random_geodesics)
