"""Does a model use the plane in which it lays out the grid? Project it out, against the plane of another labelling.

graphicl check examples/graph_plane -k plane.
"""

import numpy as np
import pandas as pd
from graphicl.claims.graph_learning.test_behaviour import if_it_learns

import graphicl
from graphicl.edits import Project
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import mean_estimate
from graphicl.estimators.paired import estimate_paired_difference
from graphicl.figures import Drawing, panels
from graphicl.graph_task import GRID, GraphTask, compute_lowest_modes, sample_pure_walk
from graphicl.plugin import claim
from graphicl.verdict import Above

CONDITIONS = {"intact": "intact", "control_plane": "another labelling's plane", "graph_plane": "the graph's plane"}


def draw_plane_projection(plane_projection):
    figure, ((panel,),) = panels(1, 1, width=5, height=2.6)
    panel.plot(list(CONDITIONS.values()), plane_projection[list(CONDITIONS)].T, "o-", color="grey", alpha=0.5)
    panel.set(xlabel="projected out", ylabel="neighbour accuracy")
    return Drawing("Projecting out a plane", "Accuracy on a held-out walk, with one line for each labelling.", figure)


@graphicl.experiment(
    sizes={"labellings": 8, "length": 400, "relative_depth": 0.75}, grows="labellings", figure=draw_plane_projection
)
def plane_projection(study, sizes):
    """Accuracy on a held-out grid walk with a plane projected out at every position, with one row for each labelling.

    A plane is spanned by the class means' coefficients on the grid's two lowest Laplacian modes. The control takes the
    same class means, and the modes of another labelling.
    """
    task = GraphTask(study)
    block = int(sizes.relative_depth * (study.model.blocks - 1))
    window = sizes.length // 2
    rows = []
    for index in range(sizes.labellings):
        labellings = {
            "graph_plane": task.sample_labelling(2 * index + 1),
            "control_plane": task.sample_labelling(2 * index + 2),
        }
        rng = study.random("plane projection", index)
        test_walk, *training_walks = (
            sample_pure_walk(labellings["graph_plane"], GRID, sizes.length, rng) for _ in range(3)
        )
        means = task.measure_class_means(training_walks, window, block)
        if np.isnan(means).any():
            raise NotApplicable("a word never occurred. Raise plane_projection.length")
        row = {"labelling": index, "intact": task.measure_accuracy([test_walk], window).mean()}
        for name, labelling in labellings.items():
            plane = compute_lowest_modes(labelling.edges[GRID]).T @ means
            row[name] = task.measure_accuracy([test_walk], window, [Project(block, plane, "all")]).mean()
        rows.append(row)
    return pd.DataFrame(rows)


@claim("plane.projection-costs-accuracy", source="an example")
@if_it_learns
def test_projecting_out_the_plane_costs_accuracy(plane_projection, expect):
    """Projecting out the graph's plane lowers the accuracy more than projecting out another labelling's plane.

    The graph's plane holds more of the states' variance, so its removal is also the larger edit.
    """
    control_accuracy = mean_estimate(plane_projection["control_plane"], "labellings")
    projected_accuracy = mean_estimate(plane_projection["graph_plane"], "labellings")
    expect(estimate_paired_difference(control_accuracy, projected_accuracy), Above(0))
