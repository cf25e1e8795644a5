"""Simulated results of `paths` and `pullback`, with variation among pairs that no simple concept code produces."""

import numpy as np
import pandas as pd

from graphicl.papers.manifold_steering.estimators.concepts import Concepts
from graphicl.papers.manifold_steering.estimators.paths import Paths
from graphicl.papers.manifold_steering.task_run import ConceptTaskRun


def simulate_paths(
    task_run: ConceptTaskRun, concepts: Concepts, *, ratio: float, concept_spread: float, prompt_spread: float
) -> Paths:
    """Return energies whose pooled ratio, manifold over linear, is exactly `ratio` over all pairs and base prompts.

    Args:
        task_run: Provides the sampled pairs and the number of base prompts.
        concepts: The task's concepts.
        ratio: The true value of the statistic.
        concept_spread: The standard deviation of the logarithm of each concept's fixed factor, for each method.
        prompt_spread: The same for each base prompt's factor, which is drawn from the run's seed.
    """
    sizes = task_run.study.profile.manifold
    concept_count = len(concepts.names)
    pairs = task_run.sample_pairs(sizes.pairs)
    rng = task_run.study.random("planted paths")
    concept_factors = np.random.default_rng(0).lognormal(0, concept_spread, (2, concept_count))
    energies = {}
    for (method, mean), factors in zip({"manifold": ratio, "linear": 1}.items(), concept_factors, strict=True):
        pair_energies = np.outer(factors, factors)
        pair_energies *= mean / pair_energies[np.triu_indices(concept_count, 1)].mean()
        prompt_factors = rng.lognormal(-(prompt_spread**2) / 2, prompt_spread, sizes.base_prompts)
        energies[method] = np.outer(pair_energies[pairs[:, 0], pairs[:, 1]], prompt_factors)
    outputs = np.full((len(pairs), sizes.waypoints, concept_count + 1), 1 / (concept_count + 1))
    return Paths(pairs, concepts.count_steps(pairs), energies, dict.fromkeys(energies, outputs))


def simulate_pullback(
    task_run: ConceptTaskRun, *, r_squared: float, outlier_share: float, outlier: float
) -> pd.DataFrame:
    """Return a `pullback` table of Gaussian R² values, with a standard deviation of 0.1 and clipped above at 1.

    Args:
        task_run: Provides the sampled pairs.
        r_squared: The mean R² of the pullback path. That of the chord is 0.35.
        outlier_share: The probability that a pair's optimisation fails.
        outlier: The pullback R² of such a pair.
    """
    pairs = task_run.sample_pairs(task_run.study.profile.pullback.pairs)
    rng = task_run.study.random("planted pullback")
    pullback, chord = np.minimum(rng.normal([[r_squared], [0.35]], 0.1, (2, len(pairs))), 1)
    pullback[rng.random(len(pairs)) < outlier_share] = outlier
    return pd.DataFrame({"start": pairs[:, 0], "end": pairs[:, 1], "pullback": pullback, "chord": chord})
