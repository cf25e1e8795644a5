"""Sections 3 and 4: does accuracy follow a belief with a prior against complex graphs?"""

import pandas as pd
import pytest

from graphicl.errors import NotApplicable
from graphicl.execution.study import Study
from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators import behaviour as estimators
from graphicl.papers.graph_learning.estimators.belief import BeliefFits
from graphicl.papers.graph_learning.estimators.complexity_prior import (
    estimate_bounded_penalty,
    estimate_complexity_penalty,
)
from graphicl.papers.graph_learning.estimators.transitions import estimate_transition_gap, estimate_transition_shift
from graphicl.papers.graph_learning.naming import hide_incomparable_gap
from graphicl.plugin import Expect, requires, witnesses
from graphicl.verdict import Above

from . import claim

parametrize_graph = pytest.mark.parametrize("graph", ["grid", "ring"])
parametrize_vocabulary = pytest.mark.parametrize("vocabulary", ["disjoint", "overlap"])
parametrize_criterion = pytest.mark.parametrize("criterion", ["AIC", "BIC"])


@claim("behaviour.learns-graph", source="Kowalyshyn et al., section 3.2", revision=2, quoted_details=["accuracy"])
@witnesses(
    true=[graph_witnesses.BELIEVER, families.COUNTERS, families.BAYESIAN_LEARNERS],
    false=[graph_witnesses.RECENCY_AVOIDER, families.RECENCY_AVOIDERS],
    nearest=[graph_witnesses.GUESSER],
    fooled_by={
        graph_witnesses.ECHO: "strict.unseen-edges",
        graph_witnesses.COPIER: "strict.unseen-edges",
        families.RECENCY_GUESSERS: "strict.unseen-edges",
    },
)
@parametrize_graph
def test_the_model_learns_the_graph(learning: pd.DataFrame, graph: str, expect: Expect) -> None:
    """Late in a pure walk, the model predicts a neighbour more often than a guess among the graph's words would.

    It does not show how. Counting bigrams is enough, and so is favouring recent words, since the previous word is
    always a neighbour: neither passes strict.unseen-edges. Every other claim of this paper requires this one.
    """
    expect(estimators.estimate_gain_over_chance(learning, graph), Above(0))


def require_paper_graphs(subject: Study) -> None:
    if not subject.profile.graphs.has_paper_graphs:
        raise NotApplicable("it is about the paper's grid and ring, and the profile has other graphs")


if_it_learns = requires(test_the_model_learns_the_graph)
if_grid_and_ring = requires(require_paper_graphs)
PAPER_PENALTIES = {"disjoint": 0.54, "overlap": 0.46}


@claim(
    "behaviour.positive-lambda",
    source="Kowalyshyn et al., section 4.2",
    paper=PAPER_PENALTIES,
    headline=True,
    revision=3,
)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.PENALISED_CURVES],
    false=[graph_witnesses.NEGATIVE_PENALTY, families.REWARDED_CURVES, families.FALLING_CURVES],
    nearest=[graph_witnesses.NO_PENALTY],
    fooled_by={
        graph_witnesses.ONE_STEEP_CURVE: "behaviour.complexity-prior",
        families.ONE_CURVE: "behaviour.complexity-prior",
        families.TWO_RATES: "behaviour.complexity-prior",
    },
)
@if_it_learns
@parametrize_vocabulary
def test_the_papers_fit_gives_a_positive_penalty(belief_fits: BeliefFits, vocabulary: str, expect: Expect) -> None:
    """Fitted as the paper does, and within its bounds, the complexity penalty λ is positive.

    It does not show a prior. The bounds alone can cause it, so a learner with no penalty can pass, and
    behaviour.complexity-prior asks whether the data call for one. There is no verdict where a fitted curve does not
    rise, or where λ is at its bound.
    """
    expect(estimate_bounded_penalty(belief_fits), Above(0))


@claim(
    "behaviour.complexity-prior", source="Kowalyshyn et al., Eq. 2", paper=PAPER_PENALTIES, headline=True, revision=3
)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.PENALISED_CURVES],
    false=[
        graph_witnesses.NEGATIVE_PENALTY,
        families.REWARDED_CURVES,
        families.FALLING_CURVES,
        families.ONE_CURVE,
        families.TWO_RATES,
    ],
    nearest=[graph_witnesses.NO_PENALTY, graph_witnesses.ONE_STEEP_CURVE],
)
@if_it_learns
@parametrize_vocabulary
def test_the_prior_penalises_complexity(belief_fits: BeliefFits, vocabulary: str, expect: Expect) -> None:
    """The data call for a prior that is lower for the more complex graph: λ is positive under wide bounds too.

    It does not show what the prior is about, since the two graphs differ in more than their complexity. On real models
    a curve's prior trades against its rate, and the interval is often the whole range. The interval also covers every
    λ that fits worse only by as much as Eq. 4 misses the data.
    """
    expect(estimate_complexity_penalty(belief_fits), Above(0))


@claim(
    "behaviour.per-graph-wins",
    source="Kowalyshyn et al., section 4.2",
    paper={("disjoint", "AIC"): 91, ("overlap", "AIC"): 93, ("disjoint", "BIC"): 75, ("overlap", "BIC"): 77},
    adapted=hide_incomparable_gap,
    headline=True,
    revision=3,
)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.PENALISED_CURVES, families.DISTINCT_RATES],
    false=[graph_witnesses.UNDILUTED, families.UNDILUTED_CURVES, families.FALLING_CURVES],
    fooled_by={
        graph_witnesses.DILUTED: "behaviour.per-graph-beats-shared",
        families.ONE_CURVE: "behaviour.per-graph-beats-shared",
    },
)
@if_it_learns
@parametrize_criterion
@parametrize_vocabulary
def test_a_curve_for_each_graph_wins(belief_fits: BeliefFits, vocabulary: str, criterion: str, expect: Expect) -> None:
    """The per-graph model beats the mixture-bias model on the information criterion.

    It does not show a prior about structure. Only the per-graph model is told that each graph gets a share of the
    context, which is true of any learner. behaviour.per-graph-beats-shared tells its rival too. The difference grows
    with the number of rows, so the paper's value is shown only at the paper's size. There is no verdict where neither
    model follows the accuracy curves.
    """
    expect(estimators.estimate_criterion_difference(belief_fits, criterion), Above(0))


@claim("behaviour.per-graph-generalises", source="Kowalyshyn et al., section 4.1", revision=3)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.PENALISED_CURVES, families.DISTINCT_RATES],
    false=[graph_witnesses.UNDILUTED, families.UNDILUTED_CURVES, families.FALLING_CURVES],
    fooled_by={graph_witnesses.DILUTED: "behaviour.per-graph-beats-shared"},
)
@if_it_learns
@parametrize_vocabulary
def test_a_curve_for_each_graph_generalises(belief_fits: BeliefFits, vocabulary: str, expect: Expect) -> None:
    """The per-graph model has the lower squared error on walks kept from training.

    As with the criteria, being told each graph's share of the context is enough to win, which
    behaviour.per-graph-beats-shared allows for.
    """
    expect(estimators.estimate_held_out_difference(belief_fits), Above(0))


@claim("behaviour.per-graph-beats-shared", source="graphicl's own, after section 4.2", headline=True, revision=3)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.PENALISED_CURVES, families.DISTINCT_RATES],
    false=[families.ONE_CURVE, families.UNDILUTED_CURVES, families.FALLING_CURVES],
    nearest=[graph_witnesses.DILUTED, graph_witnesses.ONE_STEEP_CURVE],
    fooled_by={graph_witnesses.NO_PENALTY: "behaviour.complexity-prior"},
)
@if_it_learns
@parametrize_vocabulary
def test_a_curve_for_each_graph_beats_a_shared_one(belief_fits: BeliefFits, vocabulary: str, expect: Expect) -> None:
    """On held-out walks, a curve for each graph has a lower squared error than one curve of each graph's evidence.

    It shows that the two graphs need curves of their own, but not why. Two rates are enough, with no penalty that
    behaviour.complexity-prior would find, and a copier can have two since the graphs' degrees differ. Two curves can
    always equal one, so a subject with one curve is left inconclusive, and is never contradicted.
    """
    expect(estimators.estimate_gain_over_shared_curve(belief_fits), Above(0))


@claim("behaviour.transition-shifts", source="Kowalyshyn et al., section 4.2", revision=3)
@witnesses(
    true=[
        graph_witnesses.CONTESTED_EVIDENCE,
        graph_witnesses.DILUTED.at(counting="all tokens"),
        families.CONTESTED_CURVES,
    ],
    false=[
        graph_witnesses.REINFORCED_EVIDENCE,
        families.UNDILUTED_CURVES,
        families.ONE_CURVE.at(counting="grid tokens"),
    ],
    nearest=[
        graph_witnesses.DILUTED.at(counting="grid tokens"),
        graph_witnesses.DILUTED_BY_COUNT.at(counting="grid tokens"),
        graph_witnesses.UNDILUTED,
    ],
    fooled_by={graph_witnesses.COPIER.at(vocabulary="disjoint", counting="all tokens"): "strict.unseen-edges"},
)
@if_it_learns
@pytest.mark.parametrize("counting", ["all tokens", "grid tokens"])
@parametrize_vocabulary
def test_the_ring_delays_the_grid(belief_fits: BeliefFits, vocabulary: str, counting: str, expect: Expect) -> None:
    """The grid's transition comes later as the ring's share grows.

    Counting all tokens, dilution alone does that, in a copier that fails strict.unseen-edges. Only a shift in grid
    tokens shows that the ring interferes. A transition after the last length counts only as later than that.
    """
    expect(estimate_transition_shift(belief_fits, counting), Above(0))


@claim(
    "behaviour.ring-first", source="Kowalyshyn et al., section 4.2", paper={"disjoint": 72, "overlap": 75}, revision=2
)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.DISTINCT_RATES],
    false=[graph_witnesses.NEGATIVE_PENALTY, families.ONE_CURVE, families.REWARDED_CURVES, families.FALLING_CURVES],
    nearest=[graph_witnesses.DILUTED],
    fooled_by={graph_witnesses.NO_PENALTY: "behaviour.complexity-prior"},
)
@if_grid_and_ring
@if_it_learns
@parametrize_vocabulary
def test_the_ring_is_learned_first(belief_fits: BeliefFits, vocabulary: str, expect: Expect) -> None:
    """The pure ring's transition comes before the pure grid's.

    It does not show a preference for simple graphs: a word with fewer neighbours takes fewer visits to count.
    behaviour.complexity-prior asks whether it is the prior that differs.
    """
    expect(estimate_transition_gap(belief_fits), Above(0))
