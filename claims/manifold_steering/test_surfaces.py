"""Claims about two-dimensional manifolds (appendices C.1 and C.2)."""

import pandas as pd
import pytest

from graphicl.papers.manifold_steering import families
from graphicl.papers.manifold_steering import witnesses as geometers
from graphicl.papers.manifold_steering.estimators.concepts import (
    estimate_drift_ratio,
    estimate_entropy_slope,
    estimate_neighbour_accuracy,
)
from graphicl.papers.manifold_steering.tasks import PAPER_WALK_NODE_COUNT, SURFACE_TASKS
from graphicl.plugin import Expect, claim, requires, witnesses
from graphicl.verdict import Above, Below

from .test_isometry import requires_known_task
from .test_isometry import test_the_centroids_carry_the_concepts as _knows_task_claim


@claim("manifold.cylinder-learned", source="Wurgaft et al., C.1", control=None, revision=2)
@witnesses(
    true=[geometers.GEOMETER, families.SHARP_OUTPUTS],
    false=[geometers.BLURRED_OUTPUT, families.BLURRED_OUTPUTS],
    fooled_by={geometers.BIGRAM_COUNTER.at(task="cylinder"): "manifold.knows-task"},
)
def test_the_cylinder_is_learned(cylinder_screening: pd.DataFrame, expect: Expect) -> None:
    """After 2,048 nodes of the 9×9 cylinder, more than 80% of the probability is on the current node's neighbours.

    Counting bigrams is enough at that length, with no state that passes manifold.knows-task. A shorter walk can support
    the claim, and cannot contradict it.
    """
    expect(estimate_neighbour_accuracy(cylinder_screening, PAPER_WALK_NODE_COUNT), Above(0.8))


@claim("manifold.factored-control", source="Wurgaft et al., C.1", control=None, revision=3)
@witnesses(
    true=[geometers.GEOMETER, families.CURVED_CODES.at(task="grid")],
    false=[geometers.MIRRORED_OUTPUT.at(task="grid"), families.MIRRORED_OUTPUTS.at(task="grid")],
    fooled_by={geometers.RANDOM_CODE.at(task="grid"): "strict.isometry-beyond-order"},
)
@requires_known_task
@pytest.mark.parametrize("task", SURFACE_TASKS)
def test_one_coordinate_can_be_steered_alone(sweeps: pd.DataFrame, task: str, expect: Expect) -> None:
    """Steering along one coordinate moves the output on the other by less than a quarter as much.

    Any surface through the centroids in their places can do it, even through random ones that fail
    strict.isometry-beyond-order. The output's place is the mean place of the nodes that it predicts. The quarter is our
    reading of "factored".
    """
    expect(estimate_drift_ratio(sweeps), Below(0.25))


@claim("manifold.uncertainty-axis", source="Wurgaft et al., C.2, on Llama-3.1-70B", control=None, revision=3)
@witnesses(
    true=[geometers.DOUBTING, families.INCREASING_ENTROPIES],
    false=[geometers.DECREASING_ENTROPY, families.NON_INCREASING_ENTROPIES],
    nearest=[geometers.GEOMETER],
)
@requires(_knows_task_claim, at={"task": "weekdays"})
def test_larger_increments_are_less_certain(circles: pd.DataFrame, expect: Expect) -> None:
    """Steering round the weekdays of larger increments keeps their order, and gives outputs of higher entropy.

    The paper shows it on Llama-3.1-70B only. It applies where every group's circle keeps most days in order.
    """
    expect(estimate_entropy_slope(circles), Above(0))
