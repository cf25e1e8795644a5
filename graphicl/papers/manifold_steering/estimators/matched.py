"""The charts of the activation manifold and the behaviour manifold of one set of concepts."""

from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Floats, Ints
from graphicl.papers.manifold_steering.estimators.splines import Chart


@dataclass(frozen=True)
class Charts:
    """One chart for each of the two manifolds.

    They differ only on a circle, where a shared angle would make any order of the concepts appear isometric.
    """

    activation: Chart
    behaviour: Chart

    def interpolate_geodesics(self, starts: Ints, ends: Ints, fractions: Floats) -> tuple[Floats, Floats]:
        """Return coordinates along the geodesic between each pair of concepts, in both charts.

        For opposite concepts on a circle, noise determines which direction is shorter. The behaviour geodesic then
        takes the direction of the activation geodesic.

        Args:
            starts: [pair] index of each start concept.
            ends: [pair] index of each end concept.
            fractions: [fraction] values from 0, the start, to 1, the end.

        Returns:
            The activation coordinates and the behaviour coordinates, each [pair, fraction, coordinate].
        """
        activation, behaviour = self.activation, self.behaviour
        activation_offset = activation.compute_offset(activation.coordinates[starts], activation.coordinates[ends])
        behaviour_offset = behaviour.compute_offset(behaviour.coordinates[starts], behaviour.coordinates[ends])
        period = activation.periods[0]
        if len(activation.periods) == 1 and period:
            rank = activation.coordinates.argsort(axis=0).argsort(axis=0)
            is_opposite = 2 * np.abs(rank[starts] - rank[ends]) == len(rank)
            is_reversed = activation_offset * behaviour_offset < 0
            complementary_offset = behaviour_offset - np.sign(behaviour_offset) * period
            behaviour_offset = np.where(is_opposite & is_reversed, complementary_offset, behaviour_offset)
        return (
            activation.coordinates[starts, None] + fractions[:, None] * activation_offset[:, None],
            behaviour.coordinates[starts, None] + fractions[:, None] * behaviour_offset[:, None],
        )
