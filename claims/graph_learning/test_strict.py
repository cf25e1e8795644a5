"""Stricter forms of the paper's claims, which a bigram-counting model does not pass."""

import pandas as pd

from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators import strict as estimators
from graphicl.papers.graph_learning.estimators.blends import estimate_blend_interaction
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.plugin import Expect, witnesses
from graphicl.verdict import Above, Below

from . import claim
from .test_behaviour import if_grid_and_ring, if_it_learns
from .test_geometry import if_it_encodes_both_graphs

pytestmark = [if_grid_and_ring, if_it_learns]


@claim("strict.beyond-own-counts", source="graphicl's own, after section 4.2", revision=3)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.EARLY_RINGS],
    false=[graph_witnesses.COPIER, families.COUNTERS],
    nearest=[graph_witnesses.TWO_WAY_COPIER],
    fooled_by={graph_witnesses.ECHO: "strict.unseen-edges"},
)
def test_the_ring_is_easier_at_equal_counts(own_counts: pd.DataFrame, expect: Expect) -> None:
    """A ring word is predicted better than a grid corner that has been followed by its neighbours just as often.

    It shows that the model uses more than the current word's successor counts, which need not be the graph. Favouring
    recent words does it, as a ring walk stays closer to where it has been, and that fails strict.unseen-edges. The
    margin of 0.02 is above what simulated copiers reach.
    """
    expect(estimators.estimate_matched_count_difference(own_counts), Above(0.02))


@claim("strict.unseen-edges", source="graphicl's own, after Appendix C.2", headline=True, revision=2)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.BAYESIAN_LEARNERS],
    false=[graph_witnesses.COPIER, families.SKIP_GRAM_COUNTERS, families.RECENCY_GUESSERS],
    nearest=[graph_witnesses.TWO_WAY_COPIER, graph_witnesses.ECHO, graph_witnesses.INDUCTION],
)
def test_an_edge_that_was_never_shown_is_inferred(unseen_edges: pd.DataFrame, expect: Expect) -> None:
    """A grid neighbour whose edge no prompt has shown gets over a fifth of the lift of those that were shown.

    This is the test of inference, since the controls look just like the far end in the graph that was shown. The walks
    have 120 words, because after a longer one without a crossing a Bayesian learner rightly drops the edge. Failing it
    does not rule out beliefs about edges that were shown.
    """
    expect(estimators.estimate_unseen_share(unseen_edges), Above(0.2))


@claim("strict.not-a-blend", source="graphicl's own, after section 5.2", headline=True, revision=3)
@witnesses(
    true=[graph_witnesses.BELIEVER, graph_witnesses.HEAT_KERNELS, families.SEPARATE_CODES],
    false=[graph_witnesses.BLEND, families.BLENDED_CODES, families.MIXING_COPIERS],
    nearest=[graph_witnesses.TWO_ROUND_COPIER, graph_witnesses.ONE_SPACE],
)
@if_it_encodes_both_graphs
def test_the_mixture_is_two_codes_and_not_one_blend(geometry: Geometry, expect: Expect) -> None:
    """At ρ = 0.5, the distances between words have under half of the interaction that one blend of the graphs gives.

    The interaction is the part of the distances that is no sum of a grid term and a ring term. Separate codes read 0
    whatever their strengths, and a blend reads about 1 whatever its weights. The threshold of 0.5 is our choice. Two
    codes that are added in one space interact too, and read about 0.7. One code of only the edges that the graphs share
    reads near 0, and is stopped by the precondition geometry.both-graphs.
    """
    expect(estimate_blend_interaction(geometry), Below(0.5))
