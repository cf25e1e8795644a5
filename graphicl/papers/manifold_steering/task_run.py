"""One concept task on one subject. Each prompt is run once, and cached for all later edits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from graphicl.common.arrays import Arrays, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.estimators.components import compute_principal_axes
from graphicl.measuring import Batch, Measurement, Prompt, Study, Trial
from graphicl.papers.layers import map_layer_to_block
from graphicl.papers.manifold_steering.custom_tasks import get_task
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.splines import Chart
from graphicl.papers.manifold_steering.interventions import StateEditor
from graphicl.papers.manifold_steering.prompts import (
    Bins,
    build_bins,
    build_text_prompts,
    build_walk_prompts,
    get_answer,
    get_question,
)
from graphicl.papers.manifold_steering.tasks import sample_pairs

MAX_COMPONENT_COUNT = 64
# The numbers of trailing separators over which a walk's accuracy and its final accuracy are averaged.
_SCREENING_WINDOW = 512
_FINAL_WINDOW = 64


def sum_by_concept(positions: Ints, prompt: Prompt, states: Floats, distributions: Floats) -> Arrays:
    """Reduce one prompt's states and outputs to the chunk that is stored for it.

    Args:
        positions: [position] token positions that were read.
        prompt: A prompt with a `Question` as its metadata.
        states: [position, width] states.
        distributions: [position, bin] output distributions.

    Returns:
        "concepts", the indices of the concepts that occur at `positions`, and for each of them its "counts" and its
        summed "states" and "distributions". Also three scalars: "mass", the mean probability of a correct answer;
        "final", that mean over the last 64 positions; and "top", the fraction of top answers that are correct.
    """
    question = get_question(prompt)
    concept_by_position = question.concept_indices[positions]
    concepts, inverse, counts = np.unique(concept_by_position, return_inverse=True, return_counts=True)

    def sum_rows(values: Floats) -> Floats:
        """Return the sum of the [position, ...] `values` for each concept that occurs."""
        return np.stack([values[inverse == index].sum(axis=0) for index in range(len(concepts))])

    valid_answers = question.space.valid_answers
    correct_probability = (distributions[:, :-1] * valid_answers[concept_by_position]).sum(axis=1)
    is_top_correct = valid_answers[concept_by_position, distributions[:, :-1].argmax(axis=1)]
    return {
        "concepts": concepts,
        "counts": counts,
        "mass": correct_probability.mean(),
        "final": correct_probability[-_FINAL_WINDOW:].mean(),
        "top": is_top_correct.mean(),
        "states": sum_rows(states),
        "distributions": sum_rows(distributions),
    }


class ConceptTaskRun:
    """Runs a task's prompts on one subject, and measures edits of their states at the profile's `manifold.layer`.

    Attributes:
        study: The subject.
        task: The task.
        block: The index of the block whose output is read and edited.
        bins: The bins of the output distribution.
    """

    def __init__(self, study: Study, task_name: str) -> None:
        self.study = study
        self.task = get_task(task_name, study.profile)
        self.block = map_layer_to_block(study.model, study.profile.manifold.layer)
        self.bins: Bins = build_bins(study, self.task)

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The candidate base prompts: all sampled prompts of a text task, or `surfaces.base_prompts` walks."""
        if self.task.prompts:
            return build_text_prompts(self.study, self.task)
        return build_walk_prompts(self.study, self.task, self.bins, self.study.profile.surfaces.base_prompts)

    @cached_property
    def base_prompts(self) -> list[Prompt]:
        """The random sample of `prompts` that is steered for every pair of concepts (A.6)."""
        indices = self.study.random(self.task.name, "base prompts").permutation(len(self.prompts))
        if self.task.prompts:
            indices = indices[: self.study.profile.manifold.base_prompts]
        return [self.prompts[index] for index in indices]

    @cached_property
    def readings(self) -> list[Arrays]:
        """The result of `sum_by_concept` for each prompt that is used for screening."""
        if self.task.prompts:
            return list(self._read_prompts(self.prompts, window=1))
        sizes = self.study.profile.surfaces
        walk_count = sizes.base_prompts
        if sizes.window == _SCREENING_WINDOW:
            # The walks for the centroids are read at the same positions, so screening can use them at no extra cost.
            walk_count = max(walk_count, sizes.walks)
        walks = build_walk_prompts(self.study, self.task, self.bins, walk_count)
        return list(self._read_prompts(walks, _SCREENING_WINDOW))

    def sample_pairs(self, pair_count: int) -> Ints:
        """Return up to `pair_count` pairs of concepts, [pair, (start, end)]. A smaller sample is a prefix."""
        return sample_pairs(len(self.bins.names), pair_count, self.study.random(self.task.name, "pairs"))

    def build_screening_table(self) -> pd.DataFrame:
        """Return one row for each prompt in `readings`, with its `accuracy` and the accuracy by `chance`.

        For a text task, `accuracy` is 1 if the top answer is correct, and `answer` is the correct concept's index. For
        a graph task, `accuracy` is the mean probability on neighbours over the screening window, `final` is that mean
        at the end of the walk, and `nodes` is the length of the walk.
        """
        scores = pd.DataFrame(
            [{name: float(reading[name]) for name in ("top", "mass", "final")} for reading in self.readings]
        )
        if self.task.prompts:
            columns = {"accuracy": scores["top"], "answer": list(map(get_answer, self.prompts))}
        else:
            columns = {
                "accuracy": scores["mass"],
                "final": scores["final"],
                "nodes": self.study.profile.surfaces.length // 2,
            }
        return pd.DataFrame(columns).assign(chance=self.task.space.valid_answers.mean())

    @cached_property
    def accuracy(self) -> float:
        """The mean `accuracy` in the screening table."""
        return float(self.build_screening_table()["accuracy"].mean())

    @property
    def subspace_spans_prompts(self) -> bool:
        """Whether the principal components are fitted to so few states that they span those of all base prompts."""
        if self.task.prompts:
            return len(self.prompts) <= MAX_COMPONENT_COUNT + 1
        sizes = self.study.profile.surfaces
        return bool(sizes.window == 1 and sizes.base_prompts <= sizes.walks <= MAX_COMPONENT_COUNT + 1)

    def compute_concepts(self) -> Concepts:
        """Return the centroids over all sampled prompts of a text task, or over `surfaces.walks` walks."""
        if self.task.prompts:
            has_all_prompts = len(self.prompts) == len(self.task.prompts)
            return replace(self.pool_readings(self.readings), has_exact_centroids=has_all_prompts)
        sizes = self.study.profile.surfaces
        walks = build_walk_prompts(self.study, self.task, self.bins, sizes.walks)
        return self.pool_readings(list(self._read_prompts(walks, sizes.window)))

    def pool_readings(self, readings: Sequence[Arrays]) -> Concepts:
        """Return the centroids and the principal subspace of `readings`, which are results of `sum_by_concept`.

        Raises:
            NotApplicable: If a concept never occurs, or the states have too few dimensions for the task's manifold.
        """
        space = self.task.space
        rows = {
            name: np.concatenate([reading[name] for reading in readings])
            for name in ("concepts", "counts", "states", "distributions")
        }
        membership = (rows["concepts"] == np.arange(len(space.coordinates))[:, None]).astype(float)  # [concept, row]
        counts = membership @ rows["counts"]
        if not counts.all():
            raise NotApplicable(
                f"some nodes of the {self.task.name} are never read. Raise surfaces.walks or surfaces.window"
            )
        mean, axes = compute_principal_axes(rows["states"] / rows["counts"][:, None], MAX_COMPONENT_COUNT)
        min_dimension_count = len(space.periods) + any(space.periods)  # A periodic coordinate needs two dimensions.
        if len(axes) < min_dimension_count:
            raise NotApplicable(f"the states of {self.task.name} have too few dimensions for its manifold")
        return Concepts(
            names=self.bins.names,
            layout=Chart(space.coordinates, space.periods),
            valid_answers=space.valid_answers,
            accuracy=self.accuracy,
            full_centroids=membership @ rows["states"] / counts[:, None],
            mean=mean,
            axes=axes,
            distributions=membership @ rows["distributions"] / counts[:, None],
        )

    def measure_edits(
        self,
        label: str,
        concepts: Concepts,
        measure_batch: Callable[[StateEditor, Sequence[Trial]], list[Arrays]],
        trials: list[Trial],
        rows_per_prompt: int,
        has_shared_prompts: bool = True,
        **settings: object,
    ) -> Iterator[Arrays]:
        """Run `measure_batch` on the cached prompts of each batch of `trials`, and yield one stored chunk per trial.

        The store's key covers `readings` rather than `concepts`, whose rounding errors can differ between runs.

        Args:
            label: The measurement's name in the key.
            concepts: Provides the principal subspace.
            measure_batch: Takes an editor of a batch's prompts and the batch's trials. Returns a chunk for each trial.
            trials: The trials to measure.
            rows_per_prompt: The number of edits of each prompt in one trial, which determines the batch size.
            has_shared_prompts: Whether all trials have the same prompts. The editor then holds them only once.
            **settings: Further values that the result depends on, for the key.
        """

        def measure_kept_prompts(batch: Batch, **_: object) -> list[Arrays]:
            """Return the chunks of `measure_batch`, on the kept passes of the batch's prompts."""
            cache = (batch.select_trials([0]) if has_shared_prompts else batch).get_kept_cache([self.block])
            return measure_batch(StateEditor(cache, batch.transfer, self.block, self.bins, concepts), batch.trials)

        task_definition = self.task.prompts or dict(self.study.profile.surfaces)
        origin = (label, self.block, self.bins, self.readings, task_definition)
        measurement = Measurement(measure_kept_prompts, origin=origin, **settings).set_edit_count(rows_per_prompt)
        return self.study.measure(measurement, trials)

    def _read_prompts(self, prompts: Sequence[Prompt], window: int) -> Iterator[Arrays]:
        """Yield `sum_by_concept` over `window` positions of each prompt, and keep the passes of `self.prompts`."""
        candidate_ids = {prompt.ids.tobytes() for prompt in self.prompts}

        def read_concepts(batch: Batch, bins: Bins, block: int, positions: Ints) -> list[Arrays]:
            """Return the `sum_by_concept` of each prompt, and keep the passes of the candidate base prompts."""
            candidates = [index for index, prompt in enumerate(batch.prompts) if prompt.ids.tobytes() in candidate_ids]
            reading = batch.read(
                tokens=bins.tokens, positions=positions, blocks=[block], state_positions=positions, keep=candidates
            )
            distributions = bins.compute_distributions(reading.log_probabilities)
            return list(map(partial(sum_by_concept, positions), batch.prompts, reading.states[:, 0], distributions))

        # Every second position from the end, which in a walk is a separator, within the second half of the prompt.
        position_count = min(window, max(1, (len(prompts[0].ids) - len(self.study.chat_prefix)) // 4))
        positions = -1 - 2 * np.arange(position_count)[::-1]
        measurement = Measurement(read_concepts, bins=self.bins, block=self.block, positions=positions)
        return self.study.measure(measurement, [Trial((prompt,)) for prompt in prompts])
