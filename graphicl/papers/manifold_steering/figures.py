"""The tables and figures of the second paper's language tasks."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from graphicl.common.arrays import Floats
from graphicl.figures import (
    BLUE,
    GREY,
    VERMILION,
    Drawing,
    Tables,
    add_shared_legend,
    create_wrapped_panels,
    label_points,
    panels,
)
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.isometry import Distances
from graphicl.papers.manifold_steering.estimators.paths import Paths

_MAX_PLOTTED_CONCEPTS = 24
_MAX_POINT_LABELS = 26


def compute_classical_mds(distances: Floats) -> Floats:
    """Return the [point, 2] classical multidimensional scaling of a [point, point] distance matrix."""
    centring = np.eye(len(distances)) - 1 / len(distances)
    eigenvalues, eigenvectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    coordinates: Floats = eigenvectors[:, :-3:-1] * np.sqrt(np.maximum(eigenvalues[:-3:-1], 0))
    return coordinates


def tabulate_scaling(distances: Distances, concepts: Concepts) -> Tables:
    """Return the table "scaling": a 2-D embedding of the geodesic distances between centroids on each manifold.

    Args:
        distances: The result of the `geodesics` experiment.
        concepts: Provides the concept names.

    Returns:
        One table, with the columns `x`, `y`, `space` ("activations" or "behaviour") and `label`.
    """
    rows = distances.is_centroid_pair
    concept_count = len(concepts.names)
    frames = []
    for space, lengths in {"activations": distances.activation, "behaviour": distances.behaviour}.items():
        upper_triangle = np.zeros((concept_count, concept_count))
        upper_triangle[distances.involved[rows, 0], distances.involved[rows, 2]] = lengths[rows]
        coordinates = compute_classical_mds(upper_triangle + upper_triangle.T)
        frames.append(pd.DataFrame(coordinates, columns=["x", "y"]).assign(space=space, label=concepts.names))
    return {"scaling": pd.concat(frames, ignore_index=True)}


def tabulate_paths(paths: Paths, concepts: Concepts) -> Tables:
    """Return the tables "paths" and "outputs" for the pair of concepts that is furthest apart."""
    offsets = concepts.layout.compute_offset(*concepts.layout.coordinates[paths.pairs.T])
    pair_index = int(np.linalg.norm(offsets, axis=1).argmax())
    start, end = paths.pairs[pair_index]
    return {
        "paths": _tabulate_projected_paths(concepts, start, end),
        "outputs": _tabulate_path_outputs(paths, concepts, pair_index),
    }


def _tabulate_projected_paths(concepts: Concepts, start: int, end: int) -> pd.DataFrame:
    """Return the centroids and both paths from `start` to `end`, in the centroids' first two principal components."""
    projection = np.linalg.svd(concepts.centroids - concepts.centroids.mean(axis=0))[2][:2].T
    points_by_kind = {
        "centroid": concepts.centroids,
        "manifold": concepts.activation(concepts.chart.compute_path(start, end, 100)),
        "linear": concepts.centroids[[start, end]],
    }
    frames = []
    for kind, points in points_by_kind.items():
        coordinates = np.pad(points @ projection, ((0, 0), (0, 2 - projection.shape[1])))
        labels = concepts.names if kind == "centroid" else ""
        frames.append(pd.DataFrame(coordinates, columns=["x", "y"]).assign(kind=kind, label=labels))
    return pd.concat(frames, ignore_index=True)


def _tabulate_path_outputs(paths: Paths, concepts: Concepts, pair_index: int) -> pd.DataFrame:
    """Return the probabilities along one pair's manifold and linear paths, for the concepts with the highest peaks."""
    outputs = {method: paths.outputs[method][pair_index, :, :-1] for method in ("manifold", "linear")}
    peak_probabilities = np.maximum(*outputs.values()).max(axis=0)
    concept_indices = np.sort(np.argsort(-peak_probabilities)[:_MAX_PLOTTED_CONCEPTS])
    frames = [
        pd.DataFrame(
            {
                "method": method,
                "concept": concepts.names[concept_index],
                "fraction": np.linspace(0, 1, len(probabilities)),
                "probability": probabilities[:, concept_index],
            }
        )
        for method, probabilities in outputs.items()
        for concept_index in concept_indices
    ]
    return pd.concat(frames, ignore_index=True)


def _label_concepts(panel: Axes, points: pd.DataFrame) -> None:
    """Label the `points` that have a label, subsampled evenly to at most `_MAX_POINT_LABELS`."""
    labelled_points = points[points["label"] != ""]
    stride = math.ceil(len(labelled_points) / _MAX_POINT_LABELS)
    labelled_points = labelled_points.iloc[::stride]
    panel.margins(0.12)
    label_points(panel, labelled_points["label"], labelled_points["x"], labelled_points["y"])


def draw_manifolds(scaling: Mapping[str, pd.DataFrame]) -> Drawing:
    """Draw the embedding of both manifolds, from each task's "scaling" table."""
    figure, axes = create_wrapped_panels(2, len(scaling), 4, 2.6, 2.4, hspace=0.2)
    for column, task in enumerate(scaling):
        for panel, (space, points) in zip(axes[:, column], scaling[task].groupby("space"), strict=True):
            panel.scatter(points["x"], points["y"], c=range(len(points)), cmap="cividis", s=14)
            panel.set(title=f"{task}: {space}", xticks=[], yticks=[])
            panel.set_aspect("equal", adjustable="datalim")
            _label_concepts(panel, points)
    caption = (
        "Classical multidimensional scaling of the distances between centroids along the activation manifold (upper) "
        "and the behaviour manifold (lower). If they are isometric, the pictures match up to a turn or a mirror."
    )
    return Drawing("The two manifolds", caption, figure)


def _plot_projected_paths(panel: Axes, points: pd.DataFrame, task: str) -> None:
    """Plot the centroids and both steering paths from one task's "paths" table."""
    centroids, manifold, linear = (points[points["kind"] == kind] for kind in ("centroid", "manifold", "linear"))
    panel.plot(centroids["x"], centroids["y"], "o", color=GREY, markersize=3)
    panel.plot(manifold["x"], manifold["y"], color=BLUE, label="manifold path")
    panel.plot(linear["x"], linear["y"], "--", color=VERMILION, label="linear path")
    _label_concepts(panel, centroids)
    panel.set(title=task, xticks=[], yticks=[])


def _plot_path_outputs(panel: Axes, outputs: pd.DataFrame, method: str) -> None:
    """Plot each concept's probability along the path of `method`, from one task's "outputs" table."""
    concept_names = list(outputs["concept"].unique())
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(concept_names)))
    max_probability = outputs["probability"].max()
    method_rows = outputs[outputs["method"] == method]
    for concept, colour in zip(concept_names, colours, strict=True):
        rows = method_rows[method_rows["concept"] == concept]
        panel.plot(rows["fraction"], rows["probability"], color=colour)
    panel.set(title=f"outputs along the {method} path", ylim=(0, 1.15 * max_probability))
    probable_rows = method_rows[method_rows["probability"] > 0.15 * max_probability]
    peaks = probable_rows.sort_values("probability", ascending=False).drop_duplicates("concept")
    label_points(panel, peaks["concept"], peaks["fraction"], peaks["probability"])


def draw_paths(paths: Mapping[str, pd.DataFrame], outputs: Mapping[str, pd.DataFrame]) -> Drawing:
    """Draw both steering paths and the outputs along them, from each task's "paths" and "outputs" tables."""
    figure, axes = panels(len(paths), 3, 3.3, 2.1, wspace=0.25, hspace=0.4)
    for (path_panel, manifold_panel, linear_panel), task in zip(axes, paths, strict=True):
        _plot_projected_paths(path_panel, paths[task], task)
        _plot_path_outputs(manifold_panel, outputs[task], "manifold")
        _plot_path_outputs(linear_panel, outputs[task], "linear")
    add_shared_legend(figure)
    caption = (
        "For the pair furthest apart in each task: both paths over the centroids, in their first two principal "
        "components, and the probability of each concept from the start of the path (0) to its end (1)."
    )
    return Drawing("Steering along the manifold and along the chord", caption, figure)
