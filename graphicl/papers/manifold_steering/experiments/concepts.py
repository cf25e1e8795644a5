"""Experiments that run a task's prompts, and measure the subject's accuracy and centroids (A.3 and A.4)."""

from typing import Annotated

import pandas as pd
from pydantic import Field

from graphicl.errors import NotApplicable
from graphicl.measuring import Study
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.task_run import ConceptTaskRun
from graphicl.profile.values import Count, Layer, Length, Section
from graphicl.registry import register_section
from graphicl.registry.decorator import experiment


@register_section("manifold")
class ManifoldSizes(Section):
    """The layer and the sample sizes of the concept tasks.

    Attributes:
        layer: The layer at which states are read and edited.
        most_prompts: The maximum number of prompts of a text task. A larger task is sampled, stratified by concept.
        pairs: The number of pairs of concepts to steer between.
        base_prompts: The number of prompts of a text task that are steered.
        waypoints: The number of points on each steering path.
    """

    layer: Layer
    most_prompts: Annotated[Count, Field(ge=256)]
    pairs: Count
    base_prompts: Annotated[int, Field(ge=1, le=256)]
    waypoints: Annotated[int, Field(ge=3, le=1000)]


@register_section("surfaces")
class SurfacesSizes(Section):
    """The sample sizes of the graph tasks: the grid and the cylinder.

    Attributes:
        walks: The number of walks from which the centroids are computed.
        length: The number of tokens in a walk, counting both nouns and separators.
        window: The number of trailing separators of each walk that are read for the centroids.
        base_prompts: The number of walks that are steered.
    """

    walks: Count
    length: Annotated[Length, Field(ge=4)]
    window: Count
    base_prompts: Annotated[int, Field(ge=1, le=256)]

    def count_tokens(self) -> int:
        """Return the approximate number of prompt tokens for both graph tasks."""
        return 2 * self.walks * self.length


@experiment(sizes=ManifoldSizes, grows=["pairs", "most_prompts"], reads=["surfaces"])
def task_run(study: Study, task: str) -> ConceptTaskRun:
    """The task's prompts, which are run once and cached for the task's other experiments."""
    return ConceptTaskRun(study, task)


@experiment(sizes=SurfacesSizes, grows="walks")
def screening(task_run: ConceptTaskRun) -> pd.DataFrame:
    """The subject's accuracy on each prompt of the task.

    There is one row for each prompt, with the columns `accuracy` and `chance`. A text task also has `answer`, the index
    of the correct concept. A graph task also has `final`, the accuracy at the end of the walk, and `nodes`, its length.
    """
    return task_run.build_screening_table()


@experiment(dry_run=lambda task_run: task_run.compute_concepts())
def concepts(task_run: ConceptTaskRun) -> Concepts:
    """The task's centroids, and its activation and behaviour manifolds.

    The experiment is not applicable if the subject's accuracy is at or below chance.
    """
    accuracy = task_run.accuracy
    chance = task_run.task.space.valid_answers.mean()
    if accuracy <= chance + 1e-9:
        raise NotApplicable(
            f"the model cannot do {task_run.task.name}: accuracy {accuracy:.3g}, and chance is {chance:.3g}"
        )
    return task_run.compute_concepts()


@experiment(reads=["manifold", "surfaces"])
def cylinder_screening(study: Study) -> pd.DataFrame:
    """The result of `screening` for the cylinder task."""
    table: pd.DataFrame = study.screening("cylinder")
    return table
