"""Section 5: do the words' mean states take the shape of the graphs?"""

from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators import geometry as estimators
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.papers.graph_learning.estimators.planes import Crossing, estimate_subspace_angle
from graphicl.plugin import Expect, requires, witnesses
from graphicl.verdict import Above

from . import claim
from .test_behaviour import if_it_learns, parametrize_graph

pytestmark = if_it_learns


@claim("geometry.recovers-graph", source="Kowalyshyn et al., section 5.2", revision=3)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.SEPARATE_CODES],
    false=[graph_witnesses.REPELLING_LAYOUT, families.NO_CODES],
    nearest=[graph_witnesses.NO_LAYOUT],
    fooled_by={graph_witnesses.INDUCTION: "strict.unseen-edges"},
)
@parametrize_graph
def test_the_states_recover_the_graph(geometry: Geometry, graph: str, expect: Expect) -> None:
    """A pure walk brings neighbours closer (lower E_norm) than a structureless sequence of the same words does.

    It does not show inference. Mixing each word's state with the previous word's lowers the energy too, in a circuit
    that fails strict.unseen-edges.
    """
    expect(estimators.estimate_graph_recovery(geometry, graph), Above(0))


@claim("geometry.energy-falls", source="Kowalyshyn et al., section 5.2", revision=2)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.SEPARATE_CODES],
    false=[graph_witnesses.FADING_LAYOUT, families.NO_CODES, families.STEADY_CODES],
    nearest=[graph_witnesses.STEADY_LAYOUT],
)
@parametrize_graph
def test_the_energy_falls_with_context(geometry: Geometry, graph: str, expect: Expect) -> None:
    """E_norm is lower at the longest context than at 200 words.

    The paper prints E_norm rising from 0.785 to 0.828, but its argument and its data have it falling, so that is what
    is tested.
    """
    expect(estimators.estimate_energy_decrease(geometry, graph, since=200), Above(0))


@claim("geometry.tracks-behaviour", source="Kowalyshyn et al., section 5.2", revision=2)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.SEPARATE_CODES],
    false=[graph_witnesses.FADING_LAYOUT, families.NO_CODES, families.STEADY_CODES],
    nearest=[graph_witnesses.STEADY_LAYOUT],
)
@parametrize_graph
def test_geometry_and_accuracy_move_together(geometry: Geometry, graph: str, expect: Expect) -> None:
    """Over context lengths, accuracy is higher where E_norm is lower.

    It does not show that one causes the other, since both change with length.
    """
    expect(estimators.estimate_energy_correlation(geometry, graph), Above(0))


@claim("geometry.both-graphs", source="Kowalyshyn et al., section 5.2", revision=2)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.SEPARATE_CODES, families.FAINT_RINGS],
    false=[graph_witnesses.REPELLING_MIXTURE.at(graph="grid"), families.NO_CODES],
    nearest=[graph_witnesses.FAINT_GRID.at(graph="ring")],
    fooled_by={graph_witnesses.BLEND: "strict.not-a-blend", families.BLENDED_CODES: "strict.not-a-blend"},
)
@parametrize_graph
def test_a_mixture_encodes_both_graphs(geometry: Geometry, graph: str, expect: Expect) -> None:
    """At ρ = 0.5, the edges that only this graph has are shorter than on the other graph's pure walk.

    It does not show two separate codes: one blend of the graphs can do it, which strict.not-a-blend tests. To be
    supported, those edges must also be shorter than the pairs that no graph joins, so a ring whose code is much
    weaker than the grid's is left inconclusive. The statistic is our reading of the paper's figure.
    """
    expect(estimators.estimate_mixture_gain(geometry, graph), Above(0))


if_it_recovers_graph = requires(test_the_states_recover_the_graph)
if_it_encodes_both_graphs = requires(test_a_mixture_encodes_both_graphs)


@claim("geometry.orthogonal-subspaces", source="Kowalyshyn et al., section 5.2", revision=2, headline=True)
@witnesses(
    true=[graph_witnesses.BELIEVER, graph_witnesses.HEAT_KERNELS, families.SEPARATE_CODES],
    false=[
        graph_witnesses.ONE_SPACE,
        graph_witnesses.BLEND,
        families.OBLIQUE_CODES,
        families.BLENDED_CODES,
        families.MIXING_COPIERS,
    ],
    nearest=[graph_witnesses.NEARLY_ORTHOGONAL],
)
@if_it_encodes_both_graphs
def test_the_two_graphs_lie_in_orthogonal_planes(crossed: list[Crossing], expect: Expect) -> None:
    """At ρ = 0.5, the smallest angle between the two graphs' planes is near 90°.

    The paper gives no angle, so the statistic and the 70° are our reading. It is about each graph's two lowest modes
    only, and strict.not-a-blend looks at the rest of the code.
    """
    expect(estimate_subspace_angle(crossed), Above(70))


@claim("geometry.alignment-follows-mixture", source="Kowalyshyn et al., section 7, as a next step", revision=2)
@witnesses(
    true=[graph_witnesses.BELIEVER, families.SEPARATE_CODES],
    false=[graph_witnesses.CONTRARY_MIXTURE, families.NO_CODES, families.FIXED_MIXTURES],
    nearest=[graph_witnesses.FIXED_MIXTURE],
    fooled_by={graph_witnesses.BLEND: "strict.not-a-blend"},
)
def test_alignment_follows_the_mixture(geometry: Geometry, expect: Expect) -> None:
    """As ρ grows, learned variance moves from the grid's Laplacian modes to the ring's.

    It does not show inference. Any state that reflects recent neighbours follows the mixture, such as a blend that
    fails strict.not-a-blend.
    """
    expect(estimators.estimate_alignment_slope(geometry), Above(0))
