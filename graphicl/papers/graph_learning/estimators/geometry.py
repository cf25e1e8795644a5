"""The geometry estimators (section 5). Each is computed within a labelling, with a t interval over labellings."""

from collections.abc import Callable, Sequence

from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import Estimate, mean_estimate
from graphicl.estimators.trends import compute_slope, compute_spearman
from graphicl.papers.graph_learning.estimators.class_means import Labelling
from graphicl.papers.graph_learning.estimators.energy import compute_edge_gain, compute_normalised_energy
from graphicl.papers.graph_learning.estimators.planes import compute_variance_share

Geometry = Sequence[Labelling]  # The first labelling is the paper's.
PURE_RATIO_BY_GRAPH = {"grid": 0.0, "ring": 1.0}  # The mixture ratio of a walk that stays on one graph.
# A walk visits the grid's corners less often, so their means are noisier. That lowers E_norm by this much even if the
# states do not represent the graph.
_RECOVERY_TOLERANCE = 0.002
_OTHER_GRAPH = {"grid": "ring", "ring": "grid"}


def average_over_labellings(geometry: Geometry, statistic: Callable[[Labelling], float]) -> Estimate:
    """Return the mean of `statistic` over the labellings, with its value in the paper's labelling as a detail."""
    values = [statistic(labelling) for labelling in geometry]
    return mean_estimate(values, "labellings").with_details({"in the paper's labelling": values[0]})


def compute_pure_energy(labelling: Labelling, graph: str, length: int | None = None) -> float:
    """Return E_norm of `graph` on its pure walks of `length` words, which defaults to the longest length."""
    means = labelling.get_class_means(PURE_RATIO_BY_GRAPH[graph], length).pooled
    return compute_normalised_energy(means, labelling.edges[graph])


def compute_recovered_energy(labelling: Labelling, graph: str) -> float:
    """Return E_norm of `graph` on the structureless sequence minus that on its longest pure walks."""
    structureless_energy = compute_normalised_energy(labelling.structureless.pooled, labelling.edges[graph])
    return structureless_energy - compute_pure_energy(labelling, graph)


def estimate_graph_recovery(geometry: Geometry, graph: str) -> Estimate:
    """Return E_norm of `graph` on the structureless sequence minus that on its pure walks, averaged over labellings."""
    estimate = average_over_labellings(geometry, lambda labelling: compute_recovered_energy(labelling, graph))
    return estimate.with_tolerance(_RECOVERY_TOLERANCE)


def estimate_energy_decrease(geometry: Geometry, graph: str, since: int) -> Estimate:
    """Return E_norm of `graph` on its pure walks at a length of `since` words, minus that at the longest length.

    Raises:
        NotApplicable: The run has no walks of `since` words, or no longer ones.
    """
    if geometry[0].max_length <= since:
        raise NotApplicable(f"it needs walks of more than {since} words")

    def compute_decrease(labelling: Labelling) -> float:
        """Return E_norm at a length of `since` words minus E_norm at the longest length."""
        return compute_pure_energy(labelling, graph, since) - compute_pure_energy(labelling, graph)

    return average_over_labellings(geometry, compute_decrease)


def estimate_energy_correlation(geometry: Geometry, graph: str) -> Estimate:
    """Return the Spearman correlation, over lengths, between accuracy and -E_norm on the pure walks of `graph`.

    Raises:
        NotApplicable: Fewer than six lengths were measured.
    """
    pure_ratio = PURE_RATIO_BY_GRAPH[graph]
    lengths = [length for ratio, length in geometry[0].accuracy if ratio == pure_ratio]
    if len(lengths) < 6:
        raise NotApplicable(f"it needs accuracy and class means at six lengths, and the run has {len(lengths)}")

    def compute_correlation(labelling: Labelling) -> float:
        """Return Spearman's correlation between accuracy and -E_norm, over `lengths`."""
        accuracies = [labelling.accuracy[pure_ratio, length] for length in lengths]
        negative_energies = [-compute_pure_energy(labelling, graph, length) for length in lengths]
        return float(compute_spearman(accuracies, negative_energies))

    estimate = average_over_labellings(geometry, compute_correlation)
    # A rank correlation is discrete, so all n labellings can give the same value. By the rule of three, a share of
    # 3 / n of the population might still differ by one increment.
    increment = 12 / (len(lengths) ** 3 - len(lengths))
    half_width = 3 / estimate.units * increment
    estimate = estimate.with_wider_interval(
        estimate.value - half_width, estimate.value + half_width, is_systematic=False
    )
    return estimate.with_bounds(-1, 1)


def estimate_mixture_gain(geometry: Geometry, graph: str) -> Estimate:
    """Return the edge gain of `graph` at ρ = 0.5 minus its edge gain on the other graph's pure walks.

    That baseline is far from zero, because the ring's exclusive edges span long distances on the grid. A mixture with
    a weaker representation of the other graph, and none of `graph`, has a gain between the baseline and zero. So the
    interval also covers a baseline of zero.
    """
    other_graph = _OTHER_GRAPH[graph]

    def compute_gain(labelling: Labelling, mixture_ratio: float) -> float:
        """Return the edge gain of `graph` against `other_graph`, in the learned means at `mixture_ratio`."""
        return compute_edge_gain(
            labelling.compute_learned_means(mixture_ratio), labelling.edges[graph], labelling.edges[other_graph]
        )

    def compute_gain_over_baseline(labelling: Labelling) -> float:
        """Return gain(ρ = 0.5) - gain(the ρ of the other graph's pure walks)."""
        return compute_gain(labelling, 0.5) - compute_gain(labelling, PURE_RATIO_BY_GRAPH[other_graph])

    estimate = average_over_labellings(geometry, compute_gain_over_baseline)
    raw_gain = average_over_labellings(geometry, lambda labelling: compute_gain(labelling, 0.5))
    return estimate.with_covering_interval(raw_gain).with_details({"edge gain at ρ = 0.5": raw_gain.value})


def estimate_alignment_slope(geometry: Geometry) -> Estimate:
    """Return the slope, with respect to ρ, of the ring's share of the learned variance minus the grid's share.

    A graph's share is the part of the variance that lies on its two lowest Laplacian modes.
    """
    ratios = geometry[0].mixture_ratios

    def compute_share_difference(labelling: Labelling, mixture_ratio: float) -> float:
        """Return the ring's share of the learned variance minus the grid's, at `mixture_ratio`."""
        learned_means = labelling.compute_learned_means(mixture_ratio)
        ring_share = compute_variance_share(learned_means, labelling.edges["ring"])
        grid_share = compute_variance_share(learned_means, labelling.edges["grid"])
        return ring_share - grid_share

    def compute_labelling_slope(labelling: Labelling) -> float:
        """Return the least-squares slope of the share difference with respect to ρ."""
        differences = [compute_share_difference(labelling, ratio) for ratio in ratios]
        return float(compute_slope(differences, on=ratios))

    return average_over_labellings(geometry, compute_labelling_slope)
