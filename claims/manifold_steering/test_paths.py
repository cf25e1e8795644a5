"""Claims that steering along the manifold outperforms linear steering (appendices A.6 to A.9).

The paper's values here are those reported for its main text, which graphicl has not checked.
"""

import pandas as pd

from graphicl.papers.manifold_steering import families
from graphicl.papers.manifold_steering import witnesses as geometers
from graphicl.papers.manifold_steering.custom_tasks import list_curve_names
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.paths import (
    Paths,
    estimate_energy_ratio,
    estimate_order_advantage,
    estimate_recovery_advantage,
)
from graphicl.plugin import Expect, claim, for_each, witnesses
from graphicl.verdict import Above, Below

from .test_isometry import ONE_TASK_PER_SHAPE, for_each_task, requires_known_task

pytestmark = requires_known_task
for_each_curve = for_each("task", list_curve_names)
REPORTED_R_SQUARED = {
    task: {"the paper's R², pullback": pullback, "the paper's R², chord": chord}
    for task, pullback, chord in [
        ("weekdays", 0.77, 0.42),
        ("months", 0.75, 0.32),
        ("letters", 0.78, 0.23),
        ("ages", 0.47, 0.24),
    ]
}


@claim(
    "manifold.natural-steering",
    source="Wurgaft et al., A.6 and A.7",
    paper={"weekdays": 0.34 / 0.93, "months": 0.36 / 1.09, "letters": 2.42 / 6.95, "ages": 5.21 / 13.49},
    control=None,
    revision=3,
)
@witnesses(
    true=[
        geometers.GEOMETER.at(task=ONE_TASK_PER_SHAPE),
        families.CURVED_CODES.at(task=ONE_TASK_PER_SHAPE),
        families.LOWER_ENERGIES.at(task="weekdays"),
    ],
    false=[
        geometers.ONE_HOT_CODE.at(task="letters"),
        families.STRAIGHT_CODES.at(task="letters"),
        families.LINES_WITH_UNREAD_CURVES.at(task="letters"),
        families.EQUAL_ENERGIES.at(task=["weekdays", "letters"]),
    ],
    nearest=[geometers.LINE_WITH_UNREAD_CURVE.at(task="letters")],
    fooled_by={geometers.CONTEXTUAL_CODE.at(task="ages"): "strict.manifold-beats-projected-chord"},
)
@for_each_task
def test_manifold_steering_is_more_natural(paths: Paths, task: str, expect: Expect) -> None:
    """The outputs stay closer to the behaviour manifold under manifold steering than under linear steering.

    The two methods also differ in how much of the state they replace, which strict.manifold-beats-projected-chord
    controls for. Distant pairs dominate the pooled energies, so the report also gives the ratio by separation: the line
    can be the more natural path between adjacent concepts.
    """
    expect(estimate_energy_ratio(paths, "linear"), Below(1))


@claim("manifold.ordered-transitions", source="Wurgaft et al., section 3.2", control=None, revision=3)
@witnesses(
    true=[geometers.GEOMETER.at(task=["months", "letters"]), families.CURVED_CODES.at(task=["months", "letters"])],
    false=[
        geometers.LOW_VARIANCE_CODE.at(task="ages"),
        families.LINES_WITH_UNREAD_CURVES.at(task="letters"),
        families.UNORDERED_CODES.at(task="months"),
    ],
    nearest=[geometers.LINE_WITH_UNREAD_CURVE.at(task="letters"), geometers.UNORDERED_CODE.at(task="months")],
    fooled_by={geometers.ONE_HOT_CODE.at(task="letters"): "strict.manifold-beats-polyline"},
)
@for_each_curve
def test_it_passes_through_the_concepts_between(concepts: Concepts, paths: Paths, task: str, expect: Expect) -> None:
    """More of the concepts between the ends become the top answer, in order, than under linear steering.

    Any path through the centroids in their order does this, curved or not. strict.manifold-beats-polyline asks whether
    the curve matters.
    """
    expect(estimate_order_advantage(paths, len(concepts.names), concepts.is_circle), Above(0))


@claim(
    "manifold.pullback-recovers",
    source="Wurgaft et al., A.8 and A.9",
    control=None,
    revision=4,
)
@witnesses(
    true=[
        geometers.GEOMETER.at(task=["months", "letters"]),
        families.CURVED_CODES.at(task=["months", "letters"]),
        families.OUTLYING_PAIRS.at(task="months"),
    ],
    false=[
        geometers.NORM_PENALTY_ARTEFACT.at(task="letters"),
        families.STRAIGHT_CODES.at(task="letters"),
        families.EQUAL_RECOVERIES.at(task="months"),
    ],
    nearest=[geometers.STRAIGHT_CODE.at(task="letters")],
    fooled_by={geometers.LINE_WITH_UNREAD_CIRCLE.at(task="letters"): "manifold.natural-steering"},
)
@for_each_curve
def test_pullback_recovers_the_manifold(pullback: pd.DataFrame, task: str, expect: Expect) -> None:
    """A path optimised for natural outputs lies closer to the activation manifold than the chord does.

    It shows that the optimised path bends the way the manifold does, and not that it ends on it. The paper's penalty on
    the norm bends a chord outwards by itself, towards a curve that the outputs may ignore, and
    manifold.natural-steering tells that apart. The statistic is (R²p - R²c) / (2 - R²p - R²c) for the pullback p and
    the chord c, which one failed optimisation cannot dominate. The report gives the paper's statistic, the mean R² of
    each path, and that of a chord which only the penalty bends.
    """
    expect(estimate_recovery_advantage(pullback).with_details(REPORTED_R_SQUARED.get(task, {})), Above(0))


@claim("strict.manifold-beats-projected-chord", source="graphicl's own, after A.6", control=None, revision=3)
@witnesses(
    true=[geometers.GEOMETER.at(task=["months", "grid"]), families.CURVED_CODES.at(task=["months", "grid"])],
    false=[
        geometers.ONE_HOT_CODE.at(task="grid"),
        families.CONTEXTUAL_CODES.at(task="ages"),
        families.STRAIGHT_CODES.at(task="grid"),
    ],
    nearest=[geometers.CONTEXTUAL_CODE.at(task="ages")],
)
@for_each_task
def test_it_beats_a_chord_in_the_same_subspace(paths: Paths, task: str, expect: Expect) -> None:
    """Manifold steering is also more natural than a chord that leaves the same part of the state untouched.

    It shows that the path's shape matters, and not just the subspace. It does not apply to a task of up to 65 prompts,
    where the subspace spans them all and the chord is linear steering.
    """
    expect(estimate_energy_ratio(paths, "chord"), Below(1))


@claim("strict.manifold-beats-polyline", source="graphicl's own, after A.6", control=None, revision=3)
@witnesses(
    true=[geometers.CIRCULAR_CODE.at(task="months"), families.CIRCULAR_CODES.at(task="months")],
    false=[
        geometers.ONE_HOT_CODE.at(task="letters"),
        families.STRAIGHT_CODES.at(task="letters"),
        families.LINES_WITH_UNREAD_CURVES.at(task="letters"),
    ],
    nearest=[geometers.LINE_WITH_UNREAD_CURVE.at(task="letters")],
)
@for_each_curve
def test_it_beats_a_polyline(paths: Paths, task: str, expect: Expect) -> None:
    """The spline is more natural than straight lines from each centroid to the next.

    It shows that the curve between centroids matters, and not just passing through them.
    """
    expect(estimate_energy_ratio(paths, "polyline"), Below(1))
