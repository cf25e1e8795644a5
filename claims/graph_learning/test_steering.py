"""Section 6 and Appendix C.4: does one direction push the prediction from the ring to the grid?"""

import pandas as pd
import pytest

from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators import steering as estimators
from graphicl.plugin import Expect, requires, witnesses
from graphicl.verdict import Above, Below, Between

from . import claim
from .test_behaviour import if_it_learns

pytestmark = if_it_learns


@claim("steering.moves-prediction", source="Kowalyshyn et al., Table 2", paper=0.449, revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.CONTRARY_VECTOR, graph_witnesses.UNSTEERABLE, families.WEAK_VECTORS],
    fooled_by={
        graph_witnesses.FRAGILE: "strict.steering-beats-damage",
        families.RESCALING_VECTORS: "strict.steering-beats-damage",
    },
)
def test_the_vector_moves_the_prediction(steering: pd.DataFrame, expect: Expect) -> None:
    """Adding the grid-minus-ring vector at α = 5 moves a ring prompt towards the grid.

    It does not show that the vector stands for the graph: it may only flatten the prediction, which
    strict.steering-beats-damage takes off. The floor of 0.05 is our reading. Like all patching and steering verdicts,
    it is for the paper's labelling.
    """
    expect(estimators.estimate_steering_effect(steering, alpha=5), Above(0.05))


@claim("steering.reverses", source="Kowalyshyn et al., Table 2", paper=-0.192, revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.CONTRARY_VECTOR, families.CONTRARY_VECTORS, families.FRAGILE_SUBJECTS],
    nearest=[graph_witnesses.FRAGILE, graph_witnesses.UNSTEERABLE],
    fooled_by={families.RESCALING_VECTORS: "strict.steering-beats-damage"},
)
def test_a_negative_strength_reverses_it(steering: pd.DataFrame, expect: Expect) -> None:
    """At α = -5 it moves the prompt away from the grid.

    With moves-prediction, it shows that the vector's sign matters. A vector that only changes the temperature passes
    both, and fails strict.steering-beats-damage.
    """
    expect(estimators.estimate_steering_effect(steering, alpha=-5), Below(0))


@claim("steering.dose-response", source="Kowalyshyn et al., Table 2", paper=0.045, revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.CONTRARY_VECTOR, families.CONTRARY_VECTORS],
    fooled_by={
        graph_witnesses.FRAGILE: "strict.steering-beats-damage",
        families.RESCALING_VECTORS: "strict.steering-beats-damage",
    },
)
def test_a_stronger_push_moves_it_further(steering: pd.DataFrame, expect: Expect) -> None:
    """The effect rises at every step of α from 0.5 to 5.

    Damage to the state also grows with α, so read it beside strict.steering-beats-damage.
    """
    expect(estimators.estimate_min_increase(steering, alphas=[0.5, 1, 2, 5]), Above(0))


@claim(
    "steering.controls-near-zero",
    source="Kowalyshyn et al., Table 2",
    paper={("random", -5): 0.016, ("random", 5): 0.019, ("shuffled", -5): 0.010, ("shuffled", 5): -0.006},
    headline=True,
    revision=3,
)
@witnesses(
    true=[graph_witnesses.LINEAR_RESPONSE, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.FRAGILE, families.FRAGILE_SUBJECTS.at(vector="random")],
    fooled_by={
        graph_witnesses.UNSTEERABLE: "strict.steering-beats-damage",
        families.SENSITIVE_SUBJECTS: "strict.steering-beats-random",
    },
)
@pytest.mark.parametrize("alpha", [-5, 5])
@pytest.mark.parametrize("vector", ["random", "shuffled"])
def test_the_controls_do_nothing(steering: pd.DataFrame, vector: str, alpha: int, expect: Expect) -> None:
    """A random vector of the same norm, or one from shuffled labels, has almost no effect on average.

    Large effects of opposite sign cancel in that mean, which strict.steering-beats-random tests. A model that no vector
    moves passes too, and fails strict.steering-beats-damage. The margin of 0.05 is our reading of "near zero". The norm
    leaves out the real vector's sampling noise. The shuffled vector is nothing but such noise, so it does more with few
    training contexts.
    """
    expect(estimators.estimate_steering_effect(steering, alpha, vector), Between(-0.05, 0.05))


@claim("steering.grows-with-layer", source="Kowalyshyn et al., section 6.2", revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.EARLY_OVERSHOOT, families.IMMEDIATE_DECISIONS],
    nearest=[graph_witnesses.IMMEDIATE_DECISION],
    fooled_by={graph_witnesses.FRAGILE: "strict.steering-beats-damage"},
)
def test_later_layers_steer_better(steering: pd.DataFrame, expect: Expect) -> None:
    """The effect at α = 5 grows from layer 20 to layer 28.

    Later layers' vectors are longer, so mere damage grows too: see strict.steering-beats-damage. It is a straight line
    through nine layers, and says nothing of a peak among them.
    """
    expect(estimators.estimate_layer_slope(steering, alpha=5), Above(0))


@claim("steering.weaker-than-patching", source="Kowalyshyn et al., section 6.2", revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.OVERSTEERED, families.OVERSTEERED_SUBJECTS],
    fooled_by={graph_witnesses.UNSTEERABLE: "strict.steering-beats-damage"},
)
def test_steering_is_weaker_than_a_patch(steering: pd.DataFrame, expect: Expect) -> None:
    """Patching the same layers restores more than steering at α = 5 does.

    It depends on α, whose scale is the paper's choice. A vector that does nothing passes it, and fails
    strict.steering-beats-damage.
    """
    expect(estimators.estimate_patching_advantage(steering, alpha=5), Above(0))


@claim("steering.reverse-weaker", source="Kowalyshyn et al., Figure 5", revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.STRONGER_REVERSE_RESPONSE, families.SYMMETRIC_RESPONSES, families.FRAGILE_SUBJECTS],
    nearest=[graph_witnesses.FRAGILE, graph_witnesses.LINEAR_RESPONSE],
    fooled_by={families.RESCALING_VECTORS: "strict.steering-beats-damage"},
)
def test_the_reverse_direction_is_weaker(steering: pd.DataFrame, expect: Expect) -> None:
    """Ring prompts move further towards the grid than grid prompts do towards the ring.

    Only the part of each effect that is odd in α counts, since a random vector also moves ring prompts further than
    grid prompts. It does not show a preference between the graphs: a change of temperature scales the ring's larger
    contrast more, and fails strict.steering-beats-damage.
    """
    expect(estimators.estimate_direction_asymmetry(steering, alpha=5), Above(0))


@claim("steering.held-out-harder", source="Kowalyshyn et al., Figure 5", revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.OVERSTEERED, families.OVERSTEERED_SUBJECTS],
    fooled_by={graph_witnesses.UNSTEERABLE: "strict.steering-beats-damage"},
)
def test_held_out_edges_are_harder_to_steer(steering: pd.DataFrame, expect: Expect) -> None:
    """Steering lifts the held-out neighbours less than patching the same layers does.

    It follows when steering is the weaker of the two overall, even with a vector that fails
    strict.steering-beats-damage.
    """
    expect(estimators.estimate_held_out_advantage(steering, alpha=5), Above(0))


@claim("strict.steering-beats-damage", source="graphicl's own, after Table 2", headline=True, revision=3)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[
        graph_witnesses.CONTRARY_VECTOR,
        graph_witnesses.UNSTEERABLE,
        families.RESCALING_VECTORS,
        families.FRAGILE_SUBJECTS,
        families.WEAK_VECTORS,
    ],
    nearest=[graph_witnesses.FRAGILE],
)
def test_the_vector_does_more_than_damage(steering: pd.DataFrame, expect: Expect) -> None:
    """(E(5) - E(-5)) / 2 is over 0.05, where E(α) is the steering effect on logits standardised over the graph's words.

    Damage that is equal at both signs cancels, and standardising removes a change of temperature. To be supported, the
    vector must also lift the grid's neighbours above the non-neighbours, which weakening the ring's does not do. It
    does not show that the model uses that direction by itself, and raising the grid's most frequent words can pass.
    """
    expect(estimators.estimate_directed_effect(steering, alpha=5), Above(0.05))


@claim("strict.steering-beats-random", source="graphicl's own, after Table 2")
@witnesses(
    true=[graph_witnesses.RESPONDER, families.STEERABLE_SUBJECTS],
    false=[graph_witnesses.SENSITIVE, families.SENSITIVE_SUBJECTS, families.FRAGILE_SUBJECTS],
    nearest=[graph_witnesses.FRAGILE],
    fooled_by={families.RESCALING_VECTORS: "strict.steering-beats-damage"},
)
@requires(test_the_vector_moves_the_prediction)
def test_one_random_vector_does_less_than_the_real_one(steering: pd.DataFrame, expect: Expect) -> None:
    """At α = 5, the root-mean-square effect of one random vector on one prompt is under half of the real effect.

    Effects of opposite sign do not cancel here, as they do in the paper's mean. It shows that the real direction is
    special, and strict.steering-beats-damage asks what that direction does. The threshold of 0.5 is our choice. The
    shuffled-label vector is left out, because its norm shrinks with the number of training contexts.
    """
    expect(estimators.estimate_control_ratio(steering, alpha=5), Below(0.5))
