"""A task's centroids and their two manifolds, and the statistics of accuracy and of steering along them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from graphicl.common.arrays import Bools, Floats, Ints
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, mean_estimate, ratio_estimate
from graphicl.estimators.jackknife import ALL_CONCEPTS_USED, jackknife_concepts, transform_estimate
from graphicl.estimators.trends import compute_slope
from graphicl.papers.manifold_steering.estimators.matched import Charts
from graphicl.papers.manifold_steering.estimators.sampling import BASE_PROMPTS, mark_prompts_fixed
from graphicl.papers.manifold_steering.estimators.splines import (
    Chart,
    Decode,
    align_orientation,
    fit_behaviour_manifold,
    fit_circle_chart,
    fit_spline,
)

# In nats per group. Each group of increments has its own 35 prompts, whose wording alone changes the entropy.
_SLOPE_TOLERANCE = 0.005


@dataclass(frozen=True)
class Concepts:
    """A task's centroids in the residual stream and in output space, and the manifold fitted to each set.

    Attributes:
        names: The name of each concept.
        layout: The concepts' ground-truth coordinates.
        valid_answers: [concept, answer] mask of the correct answers for each concept.
        accuracy: The subject's mean accuracy on the task.
        whole: [concept, width] centroids in the full residual stream.
        mean: [width] mean state, which is the origin of the principal components.
        axes: [component, width] principal axes of the states.
        distributions: [concept, bin] mean output distributions, with one bin per concept and one for all other tokens.
        has_exact_centroids: Whether the centroids are means over every prompt of the task rather than a sample.
    """

    names: tuple[str, ...]
    layout: Chart
    valid_answers: Bools
    accuracy: float
    full_centroids: Floats
    mean: Floats
    axes: Floats
    distributions: Floats
    has_exact_centroids: bool = False

    @cached_property
    def centroids(self) -> Floats:
        """The centroids in the principal subspace, [concept, component]."""
        projected: Floats = (self.full_centroids - self.mean) @ self.axes.T
        return projected

    def compute_chord(self, start: int, end: int, waypoint_count: int) -> Floats:
        """Return the straight line, [waypoint, component], between the centroids of concepts `start` and `end`."""
        return np.linspace(self.centroids[start], self.centroids[end], waypoint_count)

    def count_steps(self, pairs: Ints) -> Ints:
        """Return the number of steps between adjacent concepts from each pair's start to its end, [pair]."""
        offsets = self.layout.compute_offset(self.layout.coordinates[pairs[:, 0]], self.layout.coordinates[pairs[:, 1]])
        step_counts: Ints = np.abs(offsets).sum(axis=1).round().astype(int)
        return step_counts

    @property
    def is_curve(self) -> bool:
        """Whether the concepts have one intrinsic coordinate: a line or a circle."""
        return len(self.layout.periods) == 1

    @property
    def is_circle(self) -> bool:
        """Whether the concepts have one intrinsic coordinate, which is periodic."""
        return self.is_curve and self.layout.periods[0] > 0

    @cached_property
    def chart(self) -> Chart:
        """The chart of the activation manifold: fitted angles on a circle, and otherwise `layout`."""
        return fit_circle_chart(self.centroids) if self.is_circle else self.layout

    @cached_property
    def activation(self) -> Decode:
        """The activation manifold, which maps coordinates in `chart` to the principal subspace."""
        return fit_spline(self.chart, self.centroids)

    @cached_property
    def charts(self) -> Charts:
        """The charts of both manifolds. On a circle each is fitted separately, and they have the same orientation."""
        if not self.is_circle:
            return Charts(self.layout, self.layout)
        return Charts(self.chart, align_orientation(fit_circle_chart(np.sqrt(self.distributions)), self.chart))

    @cached_property
    def behaviour(self) -> Decode:
        """The behaviour manifold, which maps coordinates in `charts.behaviour` to square roots of distributions."""
        return fit_behaviour_manifold(self.distributions, partial(fit_spline, self.charts.behaviour))

    def compute_behaviour_path(self, start: int, end: int, waypoint_count: int) -> Floats:
        """Return the behaviour geodesic from concept `start` to `end`, as [waypoint, bin] square roots."""
        fractions = np.linspace(0, 1, waypoint_count)
        _, coordinates = self.charts.interpolate_geodesics(np.array([start]), np.array([end]), fractions)
        return self.behaviour(coordinates[0])

    @property
    def adjacency(self) -> Bools:
        """A [concept, concept] mask of the concepts that are adjacent on the fitted activation manifold."""
        if not self.is_curve:
            return self.valid_answers
        rank = self.chart.coordinates[:, 0].argsort().argsort()
        adjacent_rank_differences = [1, len(rank) - 1] if self.is_circle else [1]
        return np.isin(np.abs(rank[:, None] - rank), adjacent_rank_differences)


def _estimate_proportion(success_count: int, trial_count: int, unit: str) -> Estimate:
    """Return `success_count / trial_count` with its Wilson score interval."""
    low, high = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    return Estimate(success_count / trial_count, (float(low), float(high)), trial_count, unit)


def estimate_accuracy_over_chance(screening: pd.DataFrame) -> Estimate:
    """Return mean accuracy minus chance accuracy, from the result of the `screening` experiment.

    On a graph task, the sampling unit is the walk. On a text task, prompts with the same answer have correlated errors,
    so the interval covers both the Wilson interval over prompts and the jackknife interval over concepts.
    """
    accuracy = screening["accuracy"].to_numpy()
    chance = screening["chance"].mean()
    if "nodes" in screening:
        estimate = mean_estimate(accuracy, "walks")
    else:
        by_concept = jackknife_concepts(lambda rows: float(accuracy[rows].mean()), screening[["answer"]].to_numpy())
        by_prompt = _estimate_proportion(int(accuracy.sum()), len(accuracy), "prompts")
        # More prompts do not increase the number of concepts.
        estimate = replace(by_concept.with_covering_interval(by_prompt), futility_reason=ALL_CONCEPTS_USED)
    estimate = transform_estimate(estimate.with_bounds(0, 1), lambda values: values - chance)
    return estimate.with_details({"accuracy": accuracy.mean()})


def estimate_answered_share(concepts: Concepts, outputs: Floats) -> Estimate:
    """Return the share of concepts whose centroid gives a correct top answer, as a mean over the base prompts.

    Every concept is measured, so only the base prompts are a sample. The interval is the union of their t interval and
    of one concept more or fewer, since a count moves in steps that a few prompts may not show. The top answer is taken
    in each prompt, because that of the mean output would improve with the number of prompts.

    Args:
        concepts: The task's concepts.
        outputs: [base prompt, concept, bin] output distributions.
    """
    concept_count = len(concepts.names)
    top_answers = outputs[..., :concept_count].argmax(axis=-1)
    is_correct = concepts.valid_answers[np.arange(concept_count), top_answers]
    estimate = mean_estimate(is_correct.mean(axis=1), BASE_PROMPTS)
    estimate = estimate.with_wider_interval(estimate.value - 1 / concept_count, estimate.value + 1 / concept_count)
    estimate = replace(
        mark_prompts_fixed(estimate), futility_reason=f"{ALL_CONCEPTS_USED}, and --decide adds no base prompts"
    )
    return estimate.with_bounds(0, 1).with_details({"accuracy": concepts.accuracy})


def estimate_neighbour_accuracy(screening: pd.DataFrame, required_node_count: int) -> Estimate:
    """Return the mean probability on the current node's neighbours after a walk of `required_node_count` nodes.

    Accuracy increases with the length of the walk, so shorter walks give only a lower bound. The interval then extends
    to 1.
    """
    estimate = mean_estimate(screening["final"], "walks").with_bounds(0, 1)
    node_count = screening["nodes"].min()
    if node_count >= required_node_count:
        return estimate
    reason = f"the walks have {node_count:,} nodes, and only one of {required_node_count:,} can contradict it"
    return replace(estimate.with_wider_interval(estimate.value, 1), futility_reason=reason)


def estimate_drift_ratio(sweeps: pd.DataFrame) -> Estimate:
    """Return mean(drift) / mean(movement) over base prompts, from the result of the `sweeps` experiment (C.1).

    Drift is the range of the output's mean coordinate on the fixed axis. Movement is its change on the steered axis.
    """
    by_prompt = sweeps.groupby("base_prompt")[["drift", "movement"]].mean()
    estimate = ratio_estimate(
        by_prompt["drift"], by_prompt["movement"], BASE_PROMPTS, "the movement along the steered coordinate"
    )
    return mark_prompts_fixed(estimate)


def estimate_entropy_slope(circles: pd.DataFrame) -> Estimate:
    """Return the least-squares slope of mean entropy on the increment group, averaged over base prompts (C.2).

    Args:
        circles: The result of the `circles` experiment.

    Raises:
        NotApplicable: If steering preserves the order of the days on at most half of some group's arcs.
    """
    ordered_fractions = circles.groupby("group")["order_kept"].mean()
    if ordered_fractions.min() <= 0.5:
        raise NotApplicable(
            f"steering keeps the days' order in only {ordered_fractions.min():.0%} "
            f"of group {ordered_fractions.idxmin()}'s circle"
        )
    entropy = circles.pivot_table(index="base_prompt", columns="group", values="entropy")
    slopes = compute_slope(entropy.to_numpy(), entropy.columns.to_numpy())
    return mark_prompts_fixed(mean_estimate(slopes, BASE_PROMPTS).with_tolerance(_SLOPE_TOLERANCE))
