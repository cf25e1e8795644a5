"""Mutations that replace a claim's statistic with a simpler one. A witness family's example must catch each."""

import numpy as np

from graphicl.estimators.estimate import ratio_estimate
from graphicl.estimators.jackknife import jackknife_concepts
from graphicl.papers.graph_learning.estimators.belief import _build_single_curve
from graphicl.papers.graph_learning.estimators.class_means import centre_means
from graphicl.papers.graph_learning.estimators.planes import compute_transition_matrix
from graphicl.papers.graph_learning.estimators.steering import estimate_steering_effect
from graphicl.papers.manifold_steering.estimators.concepts import _estimate_proportion
from graphicl.papers.manifold_steering.estimators.paths import _ADVANTAGE_TOLERANCE, _MIN_RESIDUAL
from graphicl.papers.manifold_steering.estimators.sampling import estimate_over_pairs
from graphicl.profile.loader import merge_settings
from validation.mutations.mutation import Mutation, replace_target
from validation.mutations.wrappers import (
    combine_mutations,
    intercept_call,
    patch_collaborator,
    replace_body,
    skip_estimate_method,
)

_GRAPH_ESTIMATORS = "graphicl.papers.graph_learning.estimators"
_MANIFOLD_ESTIMATORS = "graphicl.papers.manifold_steering.estimators"
_FAMILY_TESTS = "tests/integration/test_families.py"


def _compare_over_all_rows(fits, alternative_fit, criterion):
    """Estimate `criterion` of `alternative_fit` minus that of the per-graph fit, as if all rows were independent."""
    row_count = fits.per_graph.cells.counts[0].sum()
    differences = alternative_fit.compute_criterion(criterion, row_count) - fits.per_graph.compute_criterion(
        criterion, row_count
    )
    return fits.estimate_from_draws(differences, fits.training.degrees_of_freedom)


def _compare_shared_curve_by_aic(fits):
    shared_fit = fits._fit_curves(_build_single_curve(fits.graph_evidence), fits.per_graph.cells)
    return _compare_over_all_rows(fits, shared_fit, "AIC")


def _use_raw_logits(original, steering, alpha):
    raw_shifts = {
        "standardised_moved": steering["edited"] - steering["source"],
        "standardised_gap": steering["target"] - steering["source"],
    }
    return original(steering.assign(**raw_shifts), alpha)


def _compute_noisy_norms(differences, vectors):
    """Return the norm of the vector from all contexts, including its sampling noise, for each of `vectors`."""
    return np.linalg.norm(vectors[[0] * len(vectors)], axis=-1)


def _estimate_path_weight_ratio(geometry):
    """Estimate the weight of two-step paths across both graphs, relative to one weight for paths within either."""
    weights = []
    for labelling in geometry:
        grid, ring = map(compute_transition_matrix, labelling.edges.values())
        means = centre_means(labelling.compute_learned_means(0.5))
        identity = np.eye(len(means))
        terms = [identity, grid + grid.T, ring + ring.T, grid @ grid.T + ring @ ring.T, grid @ ring.T + ring @ grid.T]
        centring = identity - 1 / len(means)
        is_off_diagonal = identity == 0
        design = np.column_stack([(centring @ term @ centring)[is_off_diagonal] for term in terms])
        weights.append(np.linalg.lstsq(design, (means @ means.T)[is_off_diagonal])[0][-2:])
    within_weights, across_weights = np.transpose(weights)
    # Subtract 0.2, because the ratio's threshold is 0.7 and the claim's is 0.5.
    numerators = across_weights - 0.2 * within_weights
    return ratio_estimate(numerators, within_weights, "labellings", "the weight within one graph")


def _lengthen_unseen_edge_walks(original, name):
    settings = original(name)
    if name != "paper":
        return settings
    return merge_settings(settings, {"unseen_edges": {"walks": 64, "length": 1400}})


def _use_wilson_interval(original, concepts, outputs):
    """Replace the t interval over base prompts with Wilson's interval over the first base prompt's concepts."""
    concept_count = len(concepts.names)

    def estimate_first_share(shares, _):
        return _estimate_proportion(round(shares[0] * concept_count), concept_count, "concepts")

    with replace_target("graphicl.estimators.estimate:mean_estimate", replace_body(estimate_first_share)):
        return original(concepts, outputs)


def _estimate_r_squared_difference(pullback):
    """Estimate the difference of the chord's and the pullback's residuals, without dividing by their sum."""
    pullback_residuals = np.maximum(1 - pullback["pullback"].to_numpy(), _MIN_RESIDUAL)
    chord_residuals = np.maximum(1 - pullback["chord"].to_numpy(), _MIN_RESIDUAL)
    differences = chord_residuals - pullback_residuals
    estimate = estimate_over_pairs(lambda rows: float(differences[rows].mean()), pullback[["start", "end"]].to_numpy())
    return estimate.with_tolerance(_ADVANTAGE_TOLERANCE).with_bounds(-1, 1)


MUTATIONS = [
    Mutation(
        "simpler: AIC against a shared curve within the paper's bounds",
        f"{_GRAPH_ESTIMATORS}.behaviour:estimate_gain_over_shared_curve",
        replace_body(_compare_shared_curve_by_aic),
        _FAMILY_TESTS,
        "test_example and share and log-logistic",
    ),
    Mutation(
        "simpler: information criteria over all rows, regardless of the fit",
        f"{_GRAPH_ESTIMATORS}.behaviour:estimate_criterion_difference",
        replace_body(lambda fits, criterion: _compare_over_all_rows(fits, fits.mixture_bias, criterion)),
        _FAMILY_TESTS,
        "test_example and slower and grid_delay and b_ring",
    ),
    Mutation(
        "simpler: a verdict on λ from any fit",
        f"{_GRAPH_ESTIMATORS}.complexity_prior:estimate_bounded_penalty",
        skip_estimate_method("without_verdict"),
        _FAMILY_TESTS,
        "test_example and highest",
    ),
    Mutation(
        "simpler: the odd steering effect on raw logits",
        f"{_GRAPH_ESTIMATORS}.steering:estimate_directed_effect",
        combine_mutations(intercept_call(_use_raw_logits), skip_estimate_method("with_covering_interval")),
        _FAMILY_TESTS,
        "test_example and confidence",
    ),
    Mutation(
        "simpler: the odd steering effect on standardised logits alone",
        f"{_GRAPH_ESTIMATORS}.steering:estimate_directed_effect",
        skip_estimate_method("with_covering_interval"),
        _FAMILY_TESTS,
        "test_example and confidence and counts",
    ),
    Mutation(
        "simpler: the mean effect of random vectors",
        f"{_GRAPH_ESTIMATORS}.steering:estimate_control_ratio",
        replace_body(lambda steering, alpha: estimate_steering_effect(steering, alpha, "random")),
        _FAMILY_TESTS,
        "test_example and sensitivity",
    ),
    Mutation(
        "simpler: a random vector with the norm of the noisy real one",
        "graphicl.papers.graph_learning.experiments.steering:estimate_vector_norms",
        replace_body(_compute_noisy_norms),
        _FAMILY_TESTS,
        "test_example and reverse_gain",
    ),
    Mutation(
        "simpler: one weight for the paths within both graphs",
        f"{_GRAPH_ESTIMATORS}.blends:estimate_blend_interaction",
        replace_body(_estimate_path_weight_ratio),
        _FAMILY_TESTS,
        "test_example and mixed",
    ),
    Mutation(
        "simpler: an unseen edge after 1,400 words",
        "graphicl.profile.loader:read_built_in_profile",
        intercept_call(_lengthen_unseen_edge_walks),
        _FAMILY_TESTS,
        "test_example and Bayesian",
    ),
    Mutation(
        "simpler: Wilson's interval over the concepts",
        f"{_MANIFOLD_ESTIMATORS}.concepts:estimate_answered_share",
        intercept_call(_use_wilson_interval),
        _FAMILY_TESTS,
        "test_example and quarter",
    ),
    Mutation(
        "simpler: a jackknife over concepts for the energies",
        f"{_MANIFOLD_ESTIMATORS}.paths:estimate_ratio_over_pairs",
        combine_mutations(
            patch_collaborator(
                f"{_MANIFOLD_ESTIMATORS}.sampling:estimate_over_pairs",
                replace_body(lambda statistic, pairs, _: jackknife_concepts(statistic, pairs)),
            ),
            patch_collaborator(
                f"{_MANIFOLD_ESTIMATORS}.sampling:add_prompt_error", replace_body(lambda estimate, *_: estimate)
            ),
        ),
        _FAMILY_TESTS,
        "test_example and energy",
    ),
    Mutation(
        "simpler: the plain difference of R²",
        f"{_MANIFOLD_ESTIMATORS}.paths:estimate_recovery_advantage",
        replace_body(_estimate_r_squared_difference),
        _FAMILY_TESTS,
        "test_example and optimisations",
    ),
]
