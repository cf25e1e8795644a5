"""The pullback experiment (A.8 and A.9). Prompts are replayed from their caches, so gradients reach only the edits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from graphicl.common.arrays import Arrays, Floats, Ints
from graphicl.measuring import Trial
from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.lbfgs import EVALUATIONS_PER_OUTER_STEP
from graphicl.papers.manifold_steering.estimators.paths import compute_path_recovery
from graphicl.papers.manifold_steering.estimators.pullback import (
    OPTIMISED_COMPONENT_COUNT,
    WAYPOINTS,
    ForwardFunction,
    optimise_pullback,
)
from graphicl.papers.manifold_steering.interventions import StateEditor
from graphicl.papers.manifold_steering.prompts import get_answer
from graphicl.papers.manifold_steering.task_run import ConceptTaskRun
from graphicl.profile.values import Count, Section
from graphicl.registry.decorator import experiment

# The paper's norm penalty is in the units of its model's states. Other models have states up to 100 times as large, for
# which the penalty alone would bend the path. The penalty is therefore applied in units where the RMS distance of the
# centroids from the mean is this value, approximately that of Llama-3.1-8B's published class means.
_PAPER_CENTROID_NORM = 10
_MANIFOLD_WAYPOINT_COUNT = 150


class PullbackSizes(Section):
    """The sample sizes of the pullback experiment.

    Attributes:
        pairs: The number of pairs of concepts.
        base_prompts: The maximum number of prompts over which each pair's path is optimised.
        steps: The maximum number of L-BFGS outer steps.
    """

    pairs: Count
    base_prompts: Annotated[int, Field(ge=1, le=256)]
    steps: Annotated[int, Field(ge=1, le=1000)]


def _build_trials(task_run: ConceptTaskRun, sizes: PullbackSizes) -> list[Trial]:
    """Return a trial for each sampled pair, with random prompts whose answer is the pair's start."""
    trials = []
    for pair in task_run.sample_pairs(sizes.pairs).tolist():
        candidates = [prompt for prompt in task_run.prompts if get_answer(prompt) == pair[0]]
        order = task_run.study.random(task_run.task.name, "pullback", *pair).permutation(len(candidates))
        trials.append(Trial(tuple(candidates[index] for index in order[: sizes.base_prompts]), {"pair": pair}))
    return trials


def _count_pullback_work(task_run: ConceptTaskRun, concepts: Concepts, sizes: PullbackSizes) -> pd.DataFrame:
    """Record the optimiser's maximum number of evaluations, since a dry run's random outputs would stop it early."""
    row_count = WAYPOINTS * (1 + EVALUATIONS_PER_OUTER_STEP * sizes.steps)

    def run_all_evaluations(editor: StateEditor, batch: Sequence[Trial]) -> list[Arrays]:
        """Differentiate as many rows as all the optimiser's evaluations would, and return empty chunks."""
        editor.compute_roots_with_gradient(np.zeros((len(editor.prompt_cache.prompts), row_count, 1)))
        return [{} for _ in batch]

    trials = _build_trials(task_run, sizes)
    task_run.measure_edits(
        "pullback", concepts, run_all_evaluations, trials, row_count, has_shared_prompts=False, steps=sizes.steps
    )
    return pd.DataFrame()


def _interpolate_norms(chord: Floats) -> Floats:
    """Return `chord` rescaled so that its waypoints' norms are linear, which minimises the norm penalty."""
    norms = np.maximum(np.linalg.norm(chord, axis=1, keepdims=True), 1e-12)
    rescaled: Floats = chord * np.linspace(norms[0], norms[-1], len(chord)) / norms
    return rescaled


@experiment(sizes=PullbackSizes, grows="pairs", dry_run=_count_pullback_work)
def pullback(task_run: ConceptTaskRun, concepts: Concepts, sizes: PullbackSizes) -> pd.DataFrame:
    """How closely a path that is optimised for natural outputs recovers the activation manifold.

    There is one row for each pair of concepts. The columns `start` and `end` are concept indices. The other columns are
    R² against the manifold path: `pullback` for the optimised path, `chord` for the straight line, and `penalty_alone`
    for the chord as bent by the norm penalty alone.
    """
    mean_squared_norm = float((concepts.centroids**2).sum(axis=1).mean())
    norm_penalty = task_run.task.norm_penalty * _PAPER_CENTROID_NORM**2 / mean_squared_norm

    def optimise_paths(editor: StateEditor, batch: Sequence[Trial]) -> list[Arrays]:
        """Return a chunk for each pair of concepts, with its optimised [waypoint, component] "path"."""

        def build_forward(prompt_indices: Ints) -> ForwardFunction:
            """Return the differentiable map from paths to outputs, for the prompts at `prompt_indices`."""
            prompt_cache = editor.prompt_cache.select_prompts(prompt_indices.tolist())
            return replace(editor, prompt_cache=prompt_cache).compute_roots_with_gradient

        transfer = editor.transfer
        pairs = [trial.parameters["pair"] for trial in batch]
        pair_by_prompt = np.repeat(range(len(batch)), [len(trial.prompts) for trial in batch])
        targets = np.abs([concepts.compute_behaviour_path(start, end, WAYPOINTS) for start, end in pairs])
        endpoints = concepts.centroids[pairs, :OPTIMISED_COMPONENT_COUNT]
        paths = optimise_pullback(
            build_forward, pair_by_prompt, endpoints, targets, sizes.steps, norm_penalty, transfer
        )
        # The remaining components keep each prompt's unedited values. A path records their mean over its prompts.
        fixed_components = transfer.to_host(editor.original_components)[..., OPTIMISED_COMPONENT_COUNT:]
        chunks: list[Arrays] = []
        for pair_index, path in enumerate(paths):
            mean_components = fixed_components[pair_by_prompt == pair_index].mean(axis=0)
            chunks.append({"path": np.hstack([path, mean_components.repeat(WAYPOINTS, axis=0)])})
        return chunks

    trials = _build_trials(task_run, sizes)
    chunks = task_run.measure_edits(
        "pullback",
        concepts,
        optimise_paths,
        trials,
        rows_per_prompt=WAYPOINTS,
        has_shared_prompts=False,
        steps=sizes.steps,
        weight=task_run.task.norm_penalty,
    )
    rows = []
    for trial, chunk in zip(trials, chunks, strict=True):
        start, end = trial.parameters["pair"]
        manifold_path = concepts.activation(concepts.chart.compute_path(start, end, _MANIFOLD_WAYPOINT_COUNT))
        chord = concepts.compute_chord(start, end, WAYPOINTS)
        penalised_chord = _interpolate_norms(chord) if norm_penalty else chord
        r_squared = [compute_path_recovery(path, manifold_path) for path in (chunk["path"], chord, penalised_chord)]
        rows.append((start, end, *r_squared))
    return pd.DataFrame(rows, columns=["start", "end", "pullback", "chord", "penalty_alone"])
