"""Witnesses for the graph-learning claims: synthetic subjects on which a claim is known to be true or false."""

from dataclasses import replace
from functools import partial
from typing import Any

from graphicl.models.reference import LearnerFactory, circuit, describe_scripted_model
from graphicl.models.reference.circuit import Head
from graphicl.models.reference.scripted_engine import DEFAULT_SCHEDULE, Schedule
from graphicl.papers.graph_learning.learners.believer import Beliefs, Believer, GraphCode
from graphicl.papers.graph_learning.learners.copier import Copier
from graphicl.papers.graph_learning.learners.guesser import Guesser
from graphicl.papers.graph_learning.learners.responder import Responder
from graphicl.sources import PAPER_MODEL
from graphicl.witness import Witness


def build_learner(
    description: str, factory: LearnerFactory, schedule: Schedule = DEFAULT_SCHEDULE, **sizes: Any
) -> Witness:
    """Return a witness that runs a scripted learner.

    Args:
        description: The witness's description in reports.
        factory: Builds the learner from the token id of each word.
        schedule: The fraction of the decision that is made by the end of each listed block.
        **sizes: Overrides of the sections of witness.toml.
    """
    return Witness.of(
        description,
        lambda profile, _: describe_scripted_model(description, profile.vocabulary, factory, schedule),
        **sizes,
    )


def build_believer(description: str, **belief_fields: Any) -> Witness:
    """Return a witness of a `Believer` whose accuracy curves are set by these fields of `Beliefs`."""
    return build_learner(description, partial(Believer, beliefs=Beliefs(**belief_fields)))


def build_geometry_witness(description: str, **code_fields: Any) -> Witness:
    """Return a witness of a `Believer` whose geometry is set by these fields of `GraphCode`."""
    return build_learner(description, partial(Believer, code=GraphCode(**code_fields)))


def build_responder(description: str, schedule: Schedule = DEFAULT_SCHEDULE, **responder_fields: Any) -> Witness:
    """Return a witness of a `Responder` with these fields, whose decision builds up over the blocks by `schedule`."""
    return build_learner(description, partial(Responder, **responder_fields), schedule)


def build_circuit(description: str, *heads: Head) -> Witness:
    """Return a witness of a small transformer that has only these attention `heads`, with reduced sample sizes."""
    sizes = {
        "learning": {"length": 200},
        "geometry": {"lengths": [200], "window": 100, "labellings": 4, "walks": 2, "structureless_walks": 4},
        "unseen_edges": {"length": 200},
    }
    return Witness.circuit(description, *heads, **sizes)


BELIEVER = build_learner("the paper's account, planted", Believer)
COPIER = build_learner("a counter of bigrams", Copier)
TWO_ROUND_COPIER = build_learner("a counter of bigrams, with two rounds of mixing", partial(Copier, rounds=2))
TWO_WAY_COPIER = build_learner("a counter of bigrams in both directions", partial(Copier, is_symmetric=True))
GUESSER = build_learner("a uniform guess among the words that have come up", Guesser)
ECHO = build_learner("a guess that favours recent words", partial(Guesser, recency=4))
RECENCY_AVOIDER = build_learner("a guess that avoids recent words", partial(Guesser, recency=-4))

# Accuracy curves.
_IDENTICAL_CURVES: dict[str, Any] = {"penalty": 0, "transitions": (500, 500), "p0": (0.2, 0.2)}
NEGATIVE_PENALTY = build_believer(
    "λ = -0.08, and the grid learned first", penalty=-0.08, b_ring=-9, transitions=(500, 700), noise=0.003
)
NO_PENALTY = build_believer("λ = 0, with a rate for each graph", penalty=0)
ONE_STEEP_CURVE = build_believer(
    "one steep curve for both graphs, with λ = 0", **_IDENTICAL_CURVES, b_ring=-30, alpha=0, noise=0.0005
)
DILUTED = build_believer("one curve for both graphs, delayed by dilution alone", **_IDENTICAL_CURVES, noise=0.03)
DILUTED_BY_COUNT = build_believer(
    "the same, with the evidence counted in each walk", **_IDENTICAL_CURVES, noise=0.03, uses_observed_share=True
)
UNDILUTED = build_believer("one curve of the whole context, whatever the mixture", **_IDENTICAL_CURVES, dilution=0)
CONTESTED_EVIDENCE = build_believer("evidence that the other graph also takes away", transitions=(300, 200), dilution=2)
REINFORCED_EVIDENCE = build_believer("evidence that the other graph adds to", dilution=-0.5)

# Geometry.
HEAT_KERNELS = build_geometry_witness("heat kernels in orthogonal spaces", layout="heat kernel", strength=4)
ONE_SPACE = build_geometry_witness("heat kernels in one space", layout="heat kernel", shared=1, strength=4)
NEARLY_ORTHOGONAL = build_geometry_witness(
    "heat kernels whose planes are 68° apart", layout="heat kernel", shared=0.448, strength=4
)
BLEND = build_geometry_witness("one blend of the mixed walk's steps", layout="blend", strength=4)
REPELLING_LAYOUT = build_geometry_witness("a code that puts neighbours far apart", layout="highest modes", strength=4)
NO_LAYOUT = build_geometry_witness("right answers with no layout", strength=0)
FADING_LAYOUT = build_geometry_witness("a layout that fades as accuracy rises", over_time="fades", strength=3)
STEADY_LAYOUT = build_geometry_witness("a layout that is whole from the start", over_time="stays")
REPELLING_MIXTURE = build_geometry_witness("mixtures that put neighbours far apart", in_mixtures="repelled", strength=4)
FAINT_GRID = build_geometry_witness("mixtures that hold the grid alone, faintly", in_mixtures="grid", strength=4)
CONTRARY_MIXTURE = build_geometry_witness("each graph laid out by the other's share", in_mixtures="swapped")
FIXED_MIXTURE = build_geometry_witness("both graphs laid out alike at every ρ", in_mixtures="alike")

# Patching and steering.
_STEERABLE_RESPONSE = ((-1, -0.9), (0, 0), (0.3, 0.5), (0.6, 0.6), (1, 1))
RESPONDER = replace(
    build_responder("a decision that builds up with depth, and can be steered", response=_STEERABLE_RESPONSE),
    sizes={"patching": {"pairs": 48}},
)
LINEAR_RESPONSE = build_responder("a response that is the same in both directions")
LATE_DECISION = build_responder("a decision made in the last block", {0: 0, 30: 0.1})
EARLY_OVERSHOOT = build_responder("a decision that overshoots early, and falls back", {0: 0, 10: 1.6, 30: 1.05})
IMMEDIATE_DECISION = build_responder("a decision made in the first block", {0: 1})
CONTRARY_VECTOR = build_responder(
    "a vector that pushes the wrong way", response=((-1, 1), (0, 0), (0.3, -0.3), (0.6, 0.6), (1, 1))
)
OVERSTEERED = build_responder(
    "a vector that does more than a patch", response=((0, 0), (0.2, 1.5), (0.4, 1.5), (0.6, 0.6), (1, 1))
)
STRONGER_REVERSE_RESPONSE = build_responder(
    "grid prompts that move further than ring prompts", response=((0, 0), (0.6, 0.2), (1, 1))
)
UNSTEERABLE = build_responder(
    "patches that work, and a vector that does nothing", response=((-1, 0), (0.4, 0), (0.6, 0.6), (1, 1))
)
SENSITIVE = build_responder("a prediction that any random vector moves, with a random sign", sensitivity=4)
FRAGILE = build_responder(
    "a prediction that any vector flattens, as a random one would", reads_state=False, fragility=0.1
)


def build_replica(description: str, scale: float) -> Witness:
    """Return a responder whose patching and steering effects are `scale` times those of the paper's Tables 1 and 2.

    It has the names of the paper's model and profile, so that the replication claims apply to it. It also has the
    paper's numbers of pairs and its standard errors.
    """
    effects_by_alpha = {-5: -0.192, 0: 0, 0.5: 0.042, 1: 0.087, 2: 0.18, 5: 0.449}
    # Each knot is (preference, effect). A steering knot's preference is the mean that α reaches over layers 20 to 28.
    steering_knots = [(alpha * 0.8138 / 16, effect) for alpha, effect in effects_by_alpha.items()]
    patching_knots = [(0.6, 0.598), (0.86, 0.86), (0.987, 0.987)]
    scaled_knots = [(preference, scale * effect) for preference, effect in steering_knots + patching_knots]
    factory = partial(Responder, response=(*scaled_knots, (1, 1)), spread=0, scatter=0.1)
    return Witness.of(
        description,
        lambda profile, _: replace(describe_scripted_model(description, profile.vocabulary, factory), name=PAPER_MODEL),
        name="paper",
        patching={"pairs": 200, "length": 20, "window": 1},
        steering={"pairs": 192, "length": 20, "window": 1, "training_contexts": 64},
    )


REPLICA = build_replica("Tables 1 and 2, planted", 1)
WEAKER_REPLICA = build_replica("the tables' shape, at 0.6 times their effects", 0.6)
NEAR_REPLICA = build_replica("the same, at 0.84 times their effects", 0.84)

# Circuits: real transformers.
_PREVIOUS_TOKEN_HEAD, _INDUCTION_HEAD = circuit.INDUCTION
INDUCTION = build_circuit("a previous-token head and an induction head", *circuit.INDUCTION)
_SOFT_HEADS = replace(_PREVIOUS_TOKEN_HEAD, sharpness=8), replace(_INDUCTION_HEAD, sharpness=6)
IDLE_DECOYS = build_circuit(
    "top-scoring heads that write nothing", *_SOFT_HEADS, Head("previous-token", 1), Head("induction", 1)
)
HARMFUL_DECOYS = build_circuit(
    "top-scoring heads that work against the prediction",
    *_SOFT_HEADS,
    Head("previous-token", 1, to_predicted=-0.1),
    Head("induction", 1, to_predicted=-0.3),
)
INDUCED_GEOMETRY = build_circuit(
    "a geometry that the induction head writes",
    replace(_PREVIOUS_TOKEN_HEAD, to_current=0),
    replace(_INDUCTION_HEAD, to_current=1),
)
OPPOSING_PREVIOUS_TOKEN_HEAD = build_circuit(
    "a top-scoring previous-token head that weakens the geometry",
    *_SOFT_HEADS,
    Head("previous-token", 0, to_current=-0.5),
)
BACKUP_INDUCTION_HEAD = build_circuit(
    "a geometry that a second induction head writes",
    replace(_PREVIOUS_TOKEN_HEAD, to_current=0),
    replace(_INDUCTION_HEAD, block=1),
    replace(_INDUCTION_HEAD, sharpness=6, to_current=1),
)


def build_graded_heads(description: str, **gains_by_block: list[int]) -> Witness:
    """Return a circuit of induction heads whose scores rise within each block and from block to block.

    Args:
        description: The witness's description in reports.
        **gains_by_block: One list for each block from block 1 on, under any name, with one gain for each head. A head's
            effect on the prediction is proportional to 1.5 to the power of its gain.
    """
    heads = [
        Head("induction", block, sharpness=2 + block + head_index / 8, to_predicted=1.5**gain / 200)
        for block, gains in enumerate(gains_by_block.values(), start=1)
        for head_index, gain in enumerate(gains)
    ]
    return build_circuit(description, _PREVIOUS_TOKEN_HEAD, *heads)


_RANKS = list(range(6))
_UNCORRELATED_RANKS = [2, 5, 0, 3, 1, 4]
GRADED_HEADS = build_graded_heads(
    "heads whose effects rise with their scores", first=_RANKS, second=[rank + 5 for rank in _RANKS]
)
INVERTED_HEADS = build_graded_heads(
    "effects that fall with the scores in a block", first=_RANKS[::-1], second=[10 - rank for rank in _RANKS]
)
DEPTH_CONFOUNDED_HEADS = build_graded_heads(
    "effects and scores that both rise with depth alone",
    first=_UNCORRELATED_RANKS,
    second=[10 - rank for rank in _UNCORRELATED_RANKS],
)
