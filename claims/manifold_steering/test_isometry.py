"""Claims that the activation manifold and the behaviour manifold are isometric (appendix A.5).

The paper's values here are those reported for its main text, which graphicl has not checked.
"""

import pandas as pd

from graphicl.common.arrays import Floats
from graphicl.papers.manifold_steering import families
from graphicl.papers.manifold_steering import witnesses as geometers
from graphicl.papers.manifold_steering.custom_tasks import list_task_names
from graphicl.papers.manifold_steering.estimators import isometry
from graphicl.papers.manifold_steering.estimators.concepts import (
    Concepts,
    estimate_accuracy_over_chance,
    estimate_answered_share,
)
from graphicl.papers.manifold_steering.estimators.isometry import Distances
from graphicl.papers.manifold_steering.experiments.geodesics import RANDOM_CENTROIDS
from graphicl.plugin import Expect, claim, for_each, requires, witnesses
from graphicl.verdict import Above

for_each_task = for_each("task", list_task_names)
ONE_TASK_PER_SHAPE = ["months", "letters", "grid"]


@claim("manifold.beats-chance", source="graphicl's own", control=None, quoted_details=["accuracy"])
@witnesses(
    true=[geometers.GEOMETER, families.PARTLY_CONFUSED.at(task=["weekdays", "letters"])],
    false=[geometers.WRONG_ANSWERS.at(task=["weekdays", "months"]), families.GUESSERS.at(task=["weekdays", "letters"])],
    nearest=[geometers.RANDOM_GUESSER.at(task=["weekdays", "next-month"])],
)
@for_each_task
def test_the_model_can_do_the_task(screening: pd.DataFrame, task: str, expect: Expect) -> None:
    """Accuracy is above that of a uniform guess among the task's concepts.

    It shows only that the model is not guessing. It is the first precondition of the task's other claims.
    """
    expect(estimate_accuracy_over_chance(screening), Above(0))


@claim("manifold.knows-task", source="graphicl's own", control=None, revision=3, quoted_details=["accuracy"])
@witnesses(
    true=[geometers.GEOMETER, families.PARTLY_CONFUSED.at(task=["weekdays", "letters"])],
    false=[
        geometers.UNREAD_CODE.at(task=["months", "letters"]),
        families.MOSTLY_CONFUSED.at(task=["months", "letters"]),
        families.UNREAD_CODES.at(task="weekdays"),
    ],
    nearest=[geometers.RANDOM_GUESSER.at(task="weekdays"), geometers.BIGRAM_COUNTER.at(task="grid")],
)
@requires(test_the_model_can_do_the_task, same=["task"])
@for_each_task
def test_the_centroids_carry_the_concepts(
    concepts: Concepts, centroid_outputs: Floats, task: str, expect: Expect
) -> None:
    """Writing in a concept's centroid makes it the top answer, or on a graph one of its neighbours.

    It shows that this layer holds the answer, and nothing of its shape. It is the second precondition of the task's
    other claims. Every concept is measured, so the interval allows one concept more or fewer, and the base prompts'
    sampling error.
    """
    expect(estimate_answered_share(concepts, centroid_outputs), Above(0.5))


requires_known_task = requires(test_the_centroids_carry_the_concepts, same=["task"])


@claim(
    "manifold.isometry",
    source="Wurgaft et al., A.5",
    paper={"weekdays": 0.99, "months": 0.89, "letters": 0.999, "ages": 0.999, "grid": 0.99, "cylinder": 0.99},
    control=RANDOM_CENTROIDS,
    revision=3,
)
@witnesses(
    true=[geometers.GEOMETER.at(task=ONE_TASK_PER_SHAPE), families.CURVED_CODES.at(task=ONE_TASK_PER_SHAPE)],
    false=[geometers.PERMUTED_CIRCLE.at(task="months"), families.PERMUTED_CIRCLES.at(task="months")],
    nearest=[geometers.RANDOM_CODE.at(task="months")],
    fooled_by={
        geometers.RANDOM_CODE.at(task="letters"): "strict.isometry-beyond-order",
        families.RANDOM_CODES.at(task="letters"): "strict.isometry-beyond-order",
    },
)
@requires_known_task
@for_each_task
def test_the_manifolds_are_isometric(geodesics: Distances, task: str, expect: Expect) -> None:
    """Distances along the activation manifold correlate strongly with distances along the behaviour manifold.

    It shows little more than that the concepts come in the same order. On a line or a surface that order is given, and
    random centroids pass: see strict.isometry-beyond-order. The 0.8 is our reading.
    """
    expect(isometry.estimate_isometry(geodesics), Above(0.8))


@claim(
    "manifold.beats-chord-distance",
    source="Wurgaft et al., A.5",
    paper={"weekdays": 0.10, "months": 0.36, "letters": 0.289, "ages": 0.639, "grid": 0.09, "cylinder": 0.18},
    control=RANDOM_CENTROIDS,
    revision=3,
)
@witnesses(
    true=[geometers.GEOMETER.at(task=ONE_TASK_PER_SHAPE), families.CURVED_CODES.at(task=ONE_TASK_PER_SHAPE)],
    false=[geometers.LINE_WITH_UNREAD_ZIGZAG.at(task="letters"), families.STRAIGHT_CODES.at(task=["letters", "grid"])],
    fooled_by={geometers.RANDOM_CODE.at(task="letters"): "strict.isometry-beyond-order"},
)
@requires_known_task
@for_each_task
def test_geodesics_match_better_than_chords(geodesics: Distances, task: str, expect: Expect) -> None:
    """That correlation is higher than the one of straight-line distances.

    A spline through random centroids passes this too, and not strict.isometry-beyond-order.
    """
    expect(isometry.estimate_gain_over_chords(geodesics), Above(0))


@claim("strict.isometry-beyond-order", source="graphicl's own, after A.5", control=RANDOM_CENTROIDS, revision=2)
@witnesses(
    true=[geometers.MATCHED_GAPS.at(task=ONE_TASK_PER_SHAPE), families.MATCHED_GAPS.at(task=["months", "letters"])],
    false=[geometers.ANTICORRELATED_GAPS.at(task="letters"), families.RANDOM_CODES.at(task=["letters", "grid"])],
    nearest=[geometers.RANDOM_CODE.at(task=["letters", "grid"])],
)
@requires_known_task
@for_each_task
def test_the_gaps_match_too(concepts: Concepts, geodesics: Distances, task: str, expect: Expect) -> None:
    """Adjacent concepts that lie further apart in the activations lie further apart in the outputs.

    Unlike the two claims above, it cannot be passed on the order of the concepts alone.
    """
    expect(isometry.estimate_gap_correlation(geodesics, concepts.adjacency), Above(0))
