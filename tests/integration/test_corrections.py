"""Regression tests on subjects for which a simpler statistic gives a wrong verdict or no verdict."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

import graphicl
from graphicl.estimators.patching import compute_unrelated_effect
from graphicl.evaluation.evaluator import ClaimEvaluator, UnconditionalEvaluator
from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators.behaviour import estimate_criterion_difference
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.complexity_prior import estimate_bounded_penalty
from graphicl.papers.manifold_steering.estimators.concepts import estimate_answered_share
from graphicl.papers.manifold_steering.estimators.paths import Paths, estimate_energy_ratio, estimate_recovery_advantage
from graphicl.papers.manifold_steering.estimators.sampling import estimate_from_census, estimate_over_pairs
from graphicl.papers.manifold_steering.tasks import sample_pairs
from graphicl.papers.manifold_steering.witnesses import build_geometer
from graphicl.profile import load_profile
from graphicl.store.memory import MemoryStore
from graphicl.verdict import Above, Below, Verdict, compute_verdict
from tests.helpers.claim_cases import CASES_BY_LABEL
from tests.helpers.models import save_tiny_model
from tests.helpers.synthetic_data import PAPER, Beliefs
from validation import profile_agreement

SUPPORTED, CONTRADICTED, INCONCLUSIVE = Verdict.SUPPORTED, Verdict.CONTRADICTED, Verdict.INCONCLUSIVE


def evaluate_claim(witness, label, profile="quick", seed=0, evaluator_class=ClaimEvaluator):
    """Return the result of the claim `label` on `witness`, measured in an empty store."""
    study = witness.open(seed, MemoryStore(), profile)
    return evaluator_class(study).evaluate(CASES_BY_LABEL[label])


SHARED_CURVE_CLAIM = "behaviour.per-graph-beats-shared[disjoint]"
DAMAGE_CLAIM = "strict.steering-beats-damage"
BLEND_CLAIM = "strict.not-a-blend"
UNSEEN_EDGES_CLAIM = "strict.unseen-edges"
build_curves = families.ONE_CURVE.build
build_code = partial(families.SEPARATE_CODES.build, strength=4)
SIX_OF_SEVEN = build_geometer("six of seven weekdays", confused_share=1 / 7)
SENSITIVE = graph_witnesses.SENSITIVE
# Test id -> (witness, claim label, profile, expected verdict)
VERDICT_CASES = {
    "one log-logistic curve": (
        build_curves(transition=100, shape="log-logistic", p0=0.1, q=0.85, noise=0.13),
        SHARED_CURVE_CLAIM,
        "quick",
        INCONCLUSIVE,
    ),
    "one curve with noise that a walk shares": (
        build_curves(transition=200, p0=0.2, q=0.8, noise=0.13, walk_noise=0.05),
        SHARED_CURVE_CLAIM,
        "thorough",
        INCONCLUSIVE,
    ),
    "a vector that changes the temperature": (
        families.RESCALING_VECTORS.build(slope=0.8),
        DAMAGE_CLAIM,
        "quick",
        CONTRADICTED,
    ),
    "a vector that weakens the counts beside a word bias": (
        families.RESCALING_VECTORS.build(slope=1.5, rescales="counts", word_bias=1, prior_count=1),
        DAMAGE_CLAIM,
        "quick",
        INCONCLUSIVE,
    ),
    "random effects that cancel, on average": (
        SENSITIVE,
        "steering.controls-near-zero[random,5]",
        "thorough",
        SUPPORTED,
    ),
    "random effects that cancel, singly": (SENSITIVE, "strict.steering-beats-random", "quick", CONTRADICTED),
    "a blend weighted 3 to 1": (build_code(layout="blend", ring_weight=3), BLEND_CLAIM, "quick", CONTRADICTED),
    "separate codes weighted 3 to 1": (
        build_code(layout="heat kernel", ring_weight=3),
        BLEND_CLAIM,
        "quick",
        SUPPORTED,
    ),
    **{
        f"a Bayesian learner under {profile}": (
            families.BAYESIAN_LEARNERS.build(),
            UNSEEN_EDGES_CLAIM,
            profile,
            SUPPORTED,
        )
        for profile in ("quick", "paper")
    },
    "a preference for recent words": (graph_witnesses.ECHO, UNSEEN_EDGES_CLAIM, "thorough", CONTRADICTED),
    **{
        f"six of seven weekdays, {claim}": (SIX_OF_SEVEN, f"manifold.{claim}[weekdays]", "quick", SUPPORTED)
        for claim in ("knows-task", "natural-steering")
    },
}


@pytest.mark.parametrize("name", VERDICT_CASES)
def test_subject_gets_the_expected_verdict(name):
    witness, label, profile, expected = VERDICT_CASES[name]
    assert evaluate_claim(witness, label, profile).verdict is expected


@pytest.mark.parametrize(
    ("layout", "expected"), [("blend", 1), ("blend of one step", 1), ("heat kernel", 0), ("two steps", 0)]
)
@pytest.mark.parametrize("ring_weight", [0.3, 3])
def test_blend_interaction_does_not_depend_on_the_weights(layout, ring_weight, expected):
    result = evaluate_claim(
        build_code(layout=layout, ring_weight=ring_weight), BLEND_CLAIM, evaluator_class=UnconditionalEvaluator
    )
    assert result.estimate == pytest.approx(expected, abs=0.2)


def test_long_walks_cannot_contradict_an_inferred_edge():
    witness = replace(families.BAYESIAN_LEARNERS.build(), sizes={"unseen_edges": {"walks": 8, "length": 1400}})
    result = evaluate_claim(witness, UNSEEN_EDGES_CLAIM, "witness", evaluator_class=UnconditionalEvaluator)
    assert (result.verdict, result.point_holds) == (INCONCLUSIVE, False)
    assert "unseen_edges.length is 1400" in result.reason


def test_induction_circuit_gets_no_verdict_from_a_flat_fit(shared_store):
    """Use the paper's lengths and windows with fewer mixture ratios. Accuracy peaks at the first length."""
    profile = {"extends": "paper", "behaviour": {"mixture_ratios": [0, 0.3, 0.7, 1], "walks": 12}}
    study = graphicl.load("reference:induction", profile=profile, device="cpu", store=shared_store)
    evaluator = UnconditionalEvaluator(study)
    for label in ("behaviour.positive-lambda[disjoint]", "behaviour.per-graph-wins[disjoint,BIC]"):
        result = evaluator.evaluate(CASES_BY_LABEL[label])
        assert result.verdict is INCONCLUSIVE
        assert "fitted accuracy rises" in result.reason
    assert evaluator.evaluate(CASES_BY_LABEL[SHARED_CURVE_CLAIM]).verdict is not CONTRADICTED


def test_penalty_at_its_bound_gets_no_verdict():
    """The planted priors differ by 6.4, and the graphs' complexities by 1."""
    table = Beliefs().table(PAPER.behaviour, np.random.default_rng(0))
    estimate = estimate_bounded_penalty(BeliefFits(table.assign(complexity=1 * (table["graph"] == "grid"))))
    verdict, reason = compute_verdict(estimate, Above(0))
    assert (verdict, estimate.value) == (INCONCLUSIVE, 2)
    assert "at its bound of 2" in reason


def test_repeated_rows_leave_the_information_criterion_unchanged():
    table = Beliefs(noise=0.1, walk_noise=0.05).table(PAPER.behaviour, np.random.default_rng(0))
    once, four_times = (
        estimate_criterion_difference(BeliefFits(pd.concat([table] * repeat_count)), "AIC") for repeat_count in (1, 4)
    )
    assert four_times.details["training rows"] == 4 * once.details["training rows"]
    assert four_times.value == pytest.approx(once.value, rel=1e-3)


@pytest.mark.parametrize(("profile", "expected"), [("paper", 91), ("thorough", None), ("quick", None)])
def test_papers_gap_is_shown_only_at_a_comparable_size(profile, expected):
    case = CASES_BY_LABEL["behaviour.per-graph-wins[disjoint,AIC]"]
    assert case.with_profile(load_profile(profile)).initial_result.paper == expected


def test_random_weights_transfer_a_late_patch_between_unrelated_prompts(tmp_path):
    effects = []
    for block_count in (4, 32):
        directory = save_tiny_model("llama", tmp_path / str(block_count), num_hidden_layers=block_count)
        study = graphicl.load(str(directory), profile="smoke", device="cpu", store=tmp_path / "store")
        case = CASES_BY_LABEL["patching.late-layer-transfers[30]"]
        assert not ClaimEvaluator(study).evaluate(case).verdict.is_decided, "a random model has not learned the graphs"
        effects.append(UnconditionalEvaluator(study).evaluate(case).details["between unrelated prompts"])
    assert 0.6 < effects[0] < effects[1] == pytest.approx(0.99, abs=0.02)


def test_unrelated_effect_is_the_planted_share_of_the_decision():
    table = graph_witnesses.COPIER.open(0, MemoryStore()).unrelated_patching()
    assert [compute_unrelated_effect(table, layer) for layer in (16, 30)] == pytest.approx([0.6, 0.987], abs=1e-4)


def test_known_share_does_not_grow_with_the_number_of_base_prompts():
    """The top answer of the mean output would be right for nearly every concept with 16 prompts."""
    witness = build_geometer("a bias in each prompt", prompt_bias=4)
    quick, thorough = (evaluate_claim(witness, "manifold.knows-task[ages]", name) for name in ("quick", "thorough"))
    assert quick.estimate == pytest.approx(thorough.estimate, abs=0.06)
    assert thorough.estimate < 0.8


def test_known_share_keeps_its_interval_under_decide():
    """Every look has the same base prompts, so the looks need not share the error rate."""
    study = build_geometer("a bias in each prompt", prompt_bias=4).open(0, MemoryStore(), "quick")
    estimate = estimate_answered_share(study.concepts("letters"), study.centroid_outputs("letters"))
    assert np.ptp(estimate.interval) > 2 / 24
    assert estimate.with_level(0.99).interval == pytest.approx(estimate.interval)


def build_weekday_paths(pair_count, seed):
    """Return paths with the authors' energies for adjacent days, and their pooled energies of 0.34 and 0.93."""
    rng = np.random.default_rng(seed)
    pairs = sample_pairs(7, pair_count, rng)
    separations = np.minimum((pairs[:, 0] - pairs[:, 1]) % 7, (pairs[:, 1] - pairs[:, 0]) % 7)
    means = {"manifold": np.array([0, 0.347, 0.337, 0.337]), "linear": np.array([0, 0.240, 1.0, 1.55])}
    energies = {
        method: values[separations, None] * rng.lognormal(0, 0.05, (len(pairs), 4)) for method, values in means.items()
    }
    return Paths(pairs, separations, energies, {"manifold": np.zeros((len(pairs), 3, 8))})


def test_energy_ratio_is_pooled_and_reported_by_separation():
    estimate = estimate_energy_ratio(build_weekday_paths(50, seed=0), "linear")
    assert estimate.value == pytest.approx(0.34 / 0.93, rel=0.03)
    assert compute_verdict(estimate, Below(1))[0] is SUPPORTED
    assert estimate.details["ratio for adjacent concepts"] == pytest.approx(0.347 / 0.240, rel=0.05)
    assert estimate.details["ratio for concepts 3 or more steps apart"] == pytest.approx(0.337 / 1.55, rel=0.05)


@pytest.mark.parametrize("pair_count", [12, 20])
def test_sample_of_pairs_covers_the_ratio_over_all_pairs(pair_count):
    intervals = np.array(
        [estimate_energy_ratio(build_weekday_paths(pair_count, seed), "linear").interval for seed in range(200)]
    )
    true_ratio = (0.347 + 2 * 0.337) / (0.240 + 1.0 + 1.55)
    assert ((intervals[:, 0] < true_ratio) & (true_ratio < intervals[:, 1])).mean() >= 0.93


def test_complete_set_of_pairs_has_no_sampling_error():
    pairs = sample_pairs(7, 42, np.random.default_rng(0))
    values = np.random.default_rng(1).normal(size=7)[pairs].sum(axis=1)
    estimate = estimate_over_pairs(lambda rows: values[rows].mean(), pairs, concept_count=7)
    assert estimate.interval == pytest.approx((values.mean(), values.mean()))
    assert (estimate.units, estimate.futility_reason) == (21, "every pair of concepts is already used")


def test_census_allows_for_one_concept():
    values = np.array([1.0, 1, 1, 1, 1, 1, -1])
    estimate = estimate_from_census(lambda rows: values[rows].mean(), np.arange(7)[:, None])
    assert (estimate.value, *estimate.interval) == pytest.approx((5 / 7, 4 / 6, 1))
    assert compute_verdict(estimate, Above(0.5), level=0.99)[0] is SUPPORTED


@pytest.mark.parametrize(("task", "expected"), [("months", True), ("ages", False), ("grid", False)])
def test_centroids_are_exact_only_where_every_prompt_is_run(task, expected, shared_store):
    study = graphicl.load("reference:geometer", profile="quick", store=shared_store)
    assert study.geodesics(task).has_exact_centroids is expected


@pytest.mark.parametrize(("pair_count", "min_supported_count"), [(10, 110), (50, 196)])
def test_pullback_advantage_is_robust_to_outlier_pairs(pair_count, min_supported_count):
    verdicts = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(sample_pairs(12, pair_count, rng), columns=["start", "end"])
        converged = np.minimum(rng.normal(0.75, 0.1, pair_count), 1)
        table["pullback"] = np.where(rng.random(pair_count) < 0.05, -15, converged)
        table["chord"] = rng.normal(0.35, 0.1, pair_count)
        verdicts.append(compute_verdict(estimate_recovery_advantage(table), Above(0))[0])
    assert verdicts.count(SUPPORTED) >= min_supported_count
    assert CONTRADICTED not in verdicts


def test_believer_gets_no_opposite_verdicts_under_quick_and_thorough(shared_store):
    """The believer is still learning at 500 words, where its steering effect is 4 times that at the paper's 1,400."""
    runs = [
        profile_agreement.evaluate_subject("believer", profile, shared_store, pattern="patching|steering|strict")
        for profile in ("quick", "thorough")
    ]
    assert profile_agreement.list_disagreements(runs) == []
