"""Witness families for the graph-learning claims.

Each family fixes the parameters that determine a claim's truth, and varies the nuisance parameters. The explicit
examples are subjects on which a simpler statistic gives the wrong verdict.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies

from graphicl.models.reference import circuit
from graphicl.models.reference.circuit import Head
from graphicl.papers.graph_learning import witnesses
from graphicl.papers.graph_learning.learners.bayesian import BayesianLearner
from graphicl.papers.graph_learning.learners.copier import Copier, RescalingCopier
from graphicl.papers.graph_learning.learners.guesser import Guesser
from graphicl.papers.graph_learning.learners.layouts import BLENDS
from graphicl.witness import Family, Witness, linear_range, log_range

Strategies = dict[str, strategies.SearchStrategy[Any]]
_TEMPERATURE: Strategies = {"inverse_temperature": log_range(0.5, 2)}


def _create_learner_family(
    description: str, learner_class: Any, **parameters: strategies.SearchStrategy[Any]
) -> Family:
    """Return a family of instances of `learner_class`, with a strategy for each field in `parameters`."""

    def build_member(**member: Any) -> Witness:
        """Return the witness of a learner with the parameters `member`."""
        return witnesses.build_learner(description, partial(learner_class, **member))

    return Family.of(description, build_member, **parameters)


# Learners that read only the prompt's tokens, and a Bayesian learner that infers unseen edges.
_COUNTER_PARAMETERS: Strategies = {"prior_count": log_range(0.01, 1), "word_bias": linear_range(0, 1), **_TEMPERATURE}
COUNTERS = _create_learner_family(
    "counters of the current word's successors", Copier, sharpness=linear_range(0, 2), **_COUNTER_PARAMETERS
).with_example(prior_count=1, inverse_temperature=0.7)
SKIP_GRAM_COUNTERS = _create_learner_family(
    "counters of the words that follow within several positions",
    Copier,
    lags=strategies.integers(1, 8),
    lag_decay=linear_range(0.3, 1),
    is_symmetric=strategies.booleans(),
    **_COUNTER_PARAMETERS,
)
RECENCY_GUESSERS = _create_learner_family(
    "guessers that favour recent words", Guesser, recency=linear_range(2, 8), memory=log_range(1, 30)
).with_example(recency=4, memory=4)
RECENCY_AVOIDERS = _create_learner_family(
    "guessers that ignore or avoid recent words", Guesser, recency=linear_range(-6, 0), memory=log_range(1, 30)
).with_example(recency=0)
BAYESIAN_LEARNERS = _create_learner_family(
    "Bayesian learners whose prior is the true graph",
    BayesianLearner,
    flip_rate=log_range(0.001, 0.02),
    lapse_rate=log_range(0.01, 0.1),
    **_TEMPERATURE,
).with_example(flip_rate=0.02, lapse_rate=0.05)


# Accuracy curves. Both vocabularies give a believer the same curves.
def _build_curve_witness(
    transition: float, grid_delay: float = 1, p0: float = 0.25, ring_p0_offset: float = 0, **belief_fields: Any
) -> Witness:
    """Return a believer whose ring transition is at `transition` words, and grid transition `grid_delay` times that.

    The grid's initial accuracy is `p0`, and the ring's is `p0 + ring_p0_offset`. The penalty defaults to 0.
    """
    transitions = (transition * grid_delay, transition)
    initial_accuracies = (p0, p0 + ring_p0_offset)
    return witnesses.build_believer(
        "curves", **{"penalty": 0, **belief_fields}, transitions=transitions, p0=initial_accuracies
    )


def _create_curve_family(description: str, **parameters: strategies.SearchStrategy[Any]) -> Family:
    """Return a family of `_build_curve_witness` witnesses, which applies only to the disjoint vocabulary."""
    return Family.of(description, _build_curve_witness, **parameters).at(vocabulary="disjoint")


_ACCURACY_LEVELS: Strategies = {"p0": linear_range(0.25, 0.45), "q": linear_range(0.75, 0.95)}
_RING_P0_OFFSET: Strategies = {"ring_p0_offset": linear_range(-0.1, 0.1)}
_NOISE: Strategies = {"noise": log_range(0.01, 0.15), "walk_noise": linear_range(0, 0.05)}
_SHAPES: Strategies = {
    "shape": strategies.sampled_from(["Eq. 4", "log-logistic", "exponential"]),
    "steepness": linear_range(1, 4),
    "b_ring": linear_range(-12, -4),
}
# λ is identified only where Eq. 4 is exact and the noise is low.
_EXACT_CURVES: Strategies = {
    "alpha": linear_range(0, 0.3),
    "noise": log_range(0.002, 0.01),
    **_ACCURACY_LEVELS,
    **_RING_P0_OFFSET,
}
PENALISED_CURVES = _create_curve_family(
    "Eq. 4 with a positive λ",
    penalty=linear_range(0.1, 0.25),
    b_ring=linear_range(-10, -7),
    transition=linear_range(500, 700),
    grid_delay=linear_range(1.2, 1.5),
    **_EXACT_CURVES,
)
REWARDED_CURVES = _create_curve_family(
    "Eq. 4 with a negative λ, and the grid learned first",
    penalty=linear_range(-0.1, -0.02),
    b_ring=linear_range(-11, -8),
    transition=linear_range(500, 800),
    grid_delay=linear_range(0.6, 0.95),
    **_EXACT_CURVES,
)
TWO_RATES = _create_curve_family(
    "curves of one shape, with the grid's slower",
    transition=log_range(150, 500),
    grid_delay=linear_range(1.1, 2.5),
    **_SHAPES,
    **_ACCURACY_LEVELS,
    **_RING_P0_OFFSET,
    **_NOISE,
).with_example(transition=200, grid_delay=2, shape="log-logistic", steepness=2, noise=0.01)
DISTINCT_RATES = (
    _create_curve_family(
        "curves of one shape, with the grid's 1.5 to 2.5 times slower",
        transition=log_range(200, 500),
        grid_delay=linear_range(1.5, 2.5),
        **_SHAPES | {"steepness": linear_range(2, 4)},
        **_ACCURACY_LEVELS,
        **_RING_P0_OFFSET,
        **_NOISE | {"walk_noise": linear_range(0, 0.01)},
    )
    .with_example(transition=480, grid_delay=1.125, p0=0.2, q=0.8, noise=0.13)
    .with_example(transition=1300, grid_delay=1.5, b_ring=-12, noise=0.15)
)
ONE_CURVE = (
    _create_curve_family(
        "one curve of each graph's share of the evidence",
        transition=log_range(50, 600),
        **_SHAPES,
        **_ACCURACY_LEVELS,
        **_RING_P0_OFFSET,
        **_NOISE,
    )
    .with_example(transition=100, shape="log-logistic", steepness=2, p0=0.1, q=0.85, noise=0.13)
    .with_example(transition=200, p0=0.2, q=0.8, noise=0.13, walk_noise=0.05)
    .with_example(transition=150, p0=0.3, ring_p0_offset=-0.1, noise=0.01)
)
UNDILUTED_CURVES = _create_curve_family(
    "one curve of the whole context, whatever the mixture",
    transition=log_range(100, 600),
    dilution=strategies.just(0),
    **_SHAPES,
    **_ACCURACY_LEVELS,
    **_NOISE,
)
FALLING_CURVES = _create_curve_family(
    "accuracy that starts at its highest, and stays or falls",
    transition=log_range(200, 1000),
    p0=linear_range(0.94, 0.98),
    q=linear_range(0.85, 0.94),
    **_NOISE,
).with_example(transition=200, p0=0.98, q=0.85, noise=0.01)
CONTESTED_CURVES = _create_curve_family(
    "evidence that the other graph also takes away",
    transition=log_range(150, 300),
    dilution=linear_range(1.8, 2.5),
    **_SHAPES,
    **_ACCURACY_LEVELS,
    **_NOISE,
)
EARLY_RINGS = _create_curve_family(
    "beliefs about the whole graph, with the ring's learned far sooner",
    transition=linear_range(200, 400),
    grid_delay=linear_range(1.6, 2.5),
    **_SHAPES,
    **_ACCURACY_LEVELS,
    **_NOISE,
)


# Geometry.
def _create_geometry_family(description: str, **parameters: strategies.SearchStrategy[Any]) -> Family:
    """Return a family of believers with a strategy for each `GraphCode` field in `parameters`."""
    default_parameters = {"strength": linear_range(3, 6), "walk_noise": linear_range(0, 0.3)}
    return Family.of(
        description, partial(witnesses.build_geometry_witness, description), **(default_parameters | parameters)
    )


_LAYOUTS = strategies.sampled_from(["two modes", "heat kernel", "narrow heat kernel"])
SEPARATE_CODES = _create_geometry_family(
    "a code for each graph, in orthogonal spaces", layout=_LAYOUTS, ring_weight=log_range(1, 3)
).with_example(layout="heat kernel", strength=4, ring_weight=3)
FAINT_RINGS = _create_geometry_family(
    "separate codes, with the ring's the weaker", layout=_LAYOUTS, ring_weight=log_range(0.3, 1)
)
OBLIQUE_CODES = _create_geometry_family(
    "a code for each graph, in planes at most 70° apart",
    layout=_LAYOUTS,
    shared=linear_range(0.42, 1),
    ring_weight=log_range(0.5, 2),
)
BLENDED_CODES = _create_geometry_family(
    "one code of the mixed walk's steps, with any weight on the ring's",
    layout=strategies.sampled_from(list(BLENDS)),
    ring_weight=log_range(0.25, 4),
).with_example(layout="blend", strength=4, ring_weight=3)
MIXING_COPIERS = _create_learner_family(
    "counters that mix each word with those seen next to it",
    Copier,
    rounds=strategies.integers(1, 3),
    mixing_power=linear_range(0.5, 3),
)
NO_CODES = _create_geometry_family(
    "right answers with no layout", strength=strategies.just(0), walk_noise=linear_range(0, 1)
)
STEADY_CODES = _create_geometry_family("layouts that do not grow", layout=_LAYOUTS, over_time=strategies.just("stays"))
FIXED_MIXTURES = _create_geometry_family(
    "both graphs laid out alike at every ρ",
    layout=_LAYOUTS,
    ring_weight=log_range(0.5, 2),
    in_mixtures=strategies.just("alike"),
)


# Patching.
def _build_patching_witness(middle: float, late: float, last: float, **responder_fields: Any) -> Witness:
    """Return a responder that has made these fractions of its decision after layers 16, 26 and 30."""
    return witnesses.build_responder("patching", {0: 0, 10: 0.05, 16: middle, 26: late, 30: last}, **responder_fields)


def _build_constant_witness(share: float, **responder_fields: Any) -> Witness:
    """Return a responder that makes the fraction `share` of its decision in layer 0, and no more until layer 31."""
    return witnesses.build_responder("constant", {0: share, 30: share}, **responder_fields)


_RESPONSE_NOISE: Strategies = {"spread": linear_range(0, 0.05), "scatter": linear_range(0, 0.05), **_TEMPERATURE}
GRADUAL_DECISIONS = Family.of(
    "a decision that builds up with depth",
    _build_patching_witness,
    middle=linear_range(0.2, 0.7),
    late=linear_range(0.88, 0.94),
    last=linear_range(0.95, 1.05),
    **_RESPONSE_NOISE,
)
LATE_DECISIONS = Family.of(
    "a decision that the last block makes much of",
    _build_patching_witness,
    middle=linear_range(0, 0.1),
    late=linear_range(0.1, 0.8),
    last=linear_range(0.1, 0.8),
    **_RESPONSE_NOISE,
)
INCOMPLETE_TRANSFERS = Family.of(
    "a late patch that restores just under 90%, or just over 110%",
    _build_patching_witness,
    middle=linear_range(0.2, 0.7),
    late=linear_range(0.7, 0.8),
    last=linear_range(0.85, 0.9) | linear_range(1.1, 1.15),
    **_RESPONSE_NOISE,
)
IMMEDIATE_DECISIONS = Family.of(
    "a decision made in the first block", _build_constant_witness, share=linear_range(0.85, 1), **_RESPONSE_NOISE
)


# Steering. At α = ±5 the real vector moves a responder's graph preference by about ±0.25.
def _build_steering_witness(gain: float, reverse_gain: float | None = None, **responder_fields: Any) -> Witness:
    """Return a responder whose effect has the slope `gain` on ring prompts, and `reverse_gain` on grid prompts."""
    reverse_gain = gain if reverse_gain is None else reverse_gain
    knots = ((-0.3, -0.3 * gain), (0.3, 0.3 * gain), (0.6, 0.6), (0.7, 1 - 0.3 * reverse_gain), (1, 1))
    return witnesses.build_responder("steering", response=knots, **responder_fields)


def _create_steering_family(description: str, **parameters: strategies.SearchStrategy[Any]) -> Family:
    """Return a family of `_build_steering_witness` witnesses that also vary in their spread and temperature."""
    return Family.of(description, _build_steering_witness, spread=linear_range(0, 0.2), **_TEMPERATURE, **parameters)


STEERABLE_SUBJECTS = _create_steering_family(
    "a vector that lifts the grid's neighbours",
    gain=linear_range(1, 1.8),
    reverse_gain=linear_range(0.3, 0.7),
    sensitivity=linear_range(0, 0.5),
    state_noise=linear_range(0, 0.01),
).with_example(gain=1, reverse_gain=0.5, state_noise=0.02)
WEAK_VECTORS = _create_steering_family(
    "a vector that does little, or pushes the wrong way", gain=linear_range(-1, 0.15)
)
SYMMETRIC_RESPONSES = _create_steering_family(
    "a response that is the same in both directions", gain=linear_range(0.5, 1.3)
)
CONTRARY_VECTORS = _create_steering_family(
    "a vector that does nothing, or pushes the wrong way", gain=linear_range(-1, 0)
)
OVERSTEERED_SUBJECTS = _create_steering_family("a vector that does more than a patch", gain=linear_range(4, 8))
SENSITIVE_SUBJECTS = _create_steering_family(
    "a subject that any random vector moves, with a random sign",
    gain=strategies.just(1),
    sensitivity=linear_range(1.5, 8),
).with_example(gain=1, sensitivity=4)
FRAGILE_SUBJECTS = _create_steering_family(
    "a prediction that any vector flattens",
    gain=strategies.just(1),
    reads_state=strategies.just(False),
    fragility=linear_range(0.05, 0.3),
)
RESCALING_VECTORS = (
    _create_learner_family(
        "counters whose vector changes only their confidence",
        RescalingCopier,
        slope=linear_range(0.2, 1.5),
        rescales=strategies.sampled_from(["temperature", "counts", "lapse rate"]),
        word_bias=linear_range(0, 1),
        prior_count=log_range(0.01, 1),
    )
    .with_example(slope=0.8, rescales="temperature")
    .with_example(slope=1.5, rescales="counts", word_bias=1, prior_count=1)
)

# Replication. These witnesses set the paper's sample sizes themselves.
REPLICAS = Family.of(
    "Tables 1 and 2, to within 1%", partial(witnesses.build_replica, "replica"), scale=linear_range(0.99, 1.01)
).with_own_sizes()
WEAKER_REPLICAS = Family.of(
    "the tables' shape, with smaller effects",
    partial(witnesses.build_replica, "replica"),
    scale=linear_range(0.4, 0.84),
).with_own_sizes()

# Circuits. These are real transformers, which take minutes under the larger profiles.
_PREVIOUS_TOKEN_HEAD, _INDUCTION_HEAD = circuit.INDUCTION


def _build_induction_circuit(sharpness: float, mixing: float, block: int) -> Witness:
    """Return an induction circuit whose previous-token head writes the geometry with the weight `mixing`."""
    previous_token_head = replace(_PREVIOUS_TOKEN_HEAD, to_current=mixing)
    induction_head = replace(_INDUCTION_HEAD, sharpness=sharpness, block=block)
    return witnesses.build_circuit("induction", previous_token_head, induction_head)


def _build_decoy_circuit(sharpness: float, harm: float) -> Witness:
    """Return a soft circuit, plus sharper heads of both kinds that oppose the prediction with the weight `harm`."""
    functional_heads = (
        replace(_PREVIOUS_TOKEN_HEAD, sharpness=sharpness + 2),
        replace(_INDUCTION_HEAD, sharpness=sharpness),
    )
    decoy_heads = Head("previous-token", 1, to_predicted=-harm / 3), Head("induction", 1, to_predicted=-harm)
    return witnesses.build_circuit("decoys", *functional_heads, *decoy_heads)


def _build_induced_geometry(sharpness: float, mixing: float) -> Witness:
    """Return a circuit in which only the induction head writes the geometry, with the weight `mixing`."""
    induction_head = replace(_INDUCTION_HEAD, sharpness=sharpness, to_current=mixing)
    return witnesses.build_circuit("induced geometry", replace(_PREVIOUS_TOKEN_HEAD, to_current=0), induction_head)


def _build_divided_geometry(sharpness: float, mixing: float, top_share: float) -> Witness:
    """Return a circuit in which the top previous-token head writes `top_share` of the `mixing` that a softer one does.

    A negative share weakens the geometry. The softer head is among those that are drawn at random.
    """
    soft_head = replace(_PREVIOUS_TOKEN_HEAD, sharpness=sharpness, to_current=mixing)
    top_head = Head("previous-token", 0, to_current=top_share * mixing)
    return witnesses.build_circuit("divided geometry", soft_head, top_head, _INDUCTION_HEAD)


def _build_ranked_heads(depth_gain: int, ranks: list[int], is_mirrored: bool = False) -> Witness:
    """Return two blocks of heads with gains in the order of `ranks`, which are `depth_gain` higher in the second.

    If `is_mirrored`, the second block's ranks are inverted, so that the two blocks' correlations cancel.
    """
    second_ranks = [5 - rank for rank in ranks] if is_mirrored else ranks
    return witnesses.build_graded_heads("heads", first=ranks, second=[rank + depth_gain for rank in second_ranks])


_HEAD_PARAMETERS: Strategies = {"sharpness": linear_range(8, 14), "mixing": linear_range(0.5, 1.2)}
INDUCTION_CIRCUITS = Family.of(
    "a previous-token head and an induction head",
    _build_induction_circuit,
    block=strategies.integers(1, 2),
    **_HEAD_PARAMETERS,
).with_own_sizes()
DECOY_HEADS = Family.of(
    "top-scoring heads that are idle or harmful",
    _build_decoy_circuit,
    sharpness=linear_range(5, 7),
    harm=linear_range(0, 0.3),
).with_own_sizes()
INDUCED_GEOMETRIES = Family.of(
    "a geometry that the induction head writes", _build_induced_geometry, **_HEAD_PARAMETERS
).with_own_sizes()
GEOMETRIES_OF_OTHER_HEADS = Family.of(
    "a geometry to which the top previous-token head adds next to nothing, or which it weakens",
    _build_divided_geometry,
    sharpness=linear_range(7, 9),
    mixing=linear_range(0.5, 1.2),
    top_share=linear_range(-0.5, 0.05),
).with_own_sizes()
RANKED_HEADS = Family.of(
    "heads whose effects rise with their scores",
    partial(_build_ranked_heads, ranks=[*range(6)]),
    depth_gain=strategies.integers(5, 7),
).with_own_sizes()
UNRANKED_HEADS = Family.of(
    "heads whose effects and scores share only a rise with depth",
    partial(_build_ranked_heads, is_mirrored=True),
    depth_gain=strategies.integers(5, 7),
    ranks=strategies.permutations(range(6)),
).with_own_sizes()
