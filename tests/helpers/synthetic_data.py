"""Synthetic measurements with a known ground truth, in the formats that the experiments return."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import subspace_angles
from scipy.special import expit

from graphicl.papers.graph_learning.estimators.class_means import ClassMeans, Labelling
from graphicl.papers.graph_learning.estimators.planes import Crossing, compute_lowest_modes
from graphicl.papers.graph_learning.learners.layouts import LAYOUTS, normalise_layout
from graphicl.papers.graph_learning.tasks.graphs import GRAPHS, LabelledGraphs
from graphicl.profile import load_profile

PAPER = load_profile("paper")
QUICK = load_profile("quick")
CLOSED = LabelledGraphs.from_adjacency(
    [PAPER.graphs.grid.build_adjacency(), PAPER.graphs.ring.build_adjacency()], [PAPER.words.grid] * 2
)
GRID_EDGES, RING_EDGES = CLOSED.edges
COMPLEXITY_BITS = np.array([96, 64])  # Eq. 3 for the grid and the ring.


@dataclass(frozen=True)
class Beliefs:
    """The true parameters of Eq. 2 and 4, and the noise in the simulated accuracy.

    Attributes:
        penalty: The complexity penalty λ.
        b_ring: The ring's prior log-odds.
        alpha: The exponent α of both curves.
        transitions: N* of the grid and of the ring.
        p0: The initial accuracy on the grid and on the ring.
        q: The ceiling of both curves.
        noise: The standard deviation of each row's independent noise.
        walk_noise: The standard deviation of the noise that all rows of a walk share.
        is_diluted: Whether a graph's evidence is its share of the context length, rather than the whole length.
    """

    penalty: float = 0.2
    b_ring: float = -8
    alpha: float = 0.2
    transitions: tuple = (800, 600)
    p0: tuple = (0.2, 0.15)
    q: float = 0.93
    noise: float = 0.01
    walk_noise: float = 0
    is_diluted: bool = True

    def table(self, sizes, rng):
        """Return a simulated result of the experiment `behaviour` for the profile section `sizes`."""
        axes = np.meshgrid(sizes.mixture_ratios, range(sizes.walks), sizes.lengths, indexing="ij")
        ratio, walk, length = (axis.ravel() for axis in axes)
        walk_ids = np.searchsorted(sizes.mixture_ratios, ratio) * sizes.walks + walk
        walk_count = walk_ids.max() + 1
        segment_draws = rng.random((walk_count, sizes.lengths[-1] // sizes.segment + 1))
        graph = (segment_draws[walk_ids, (length - 1) // sizes.segment] < ratio).astype(int)
        b = (self.b_ring - self.penalty * (COMPLEXITY_BITS - COMPLEXITY_BITS[1]))[graph]
        evidence = np.where(graph, ratio, 1 - ratio) * length if self.is_diluted else length
        belief = expit(b - b * (evidence / np.array(self.transitions)[graph]) ** (1 - self.alpha))
        p0 = np.array(self.p0)[graph]
        noise = rng.normal(0, self.noise, len(graph)) + rng.normal(0, self.walk_noise, walk_count)[walk_ids]
        columns = {"mixture_ratio": ratio, "walk": walk, "training": walk < sizes.training_walks, "length": length}
        return pd.DataFrame(columns).assign(
            graph=np.array(GRAPHS)[graph],
            complexity=COMPLEXITY_BITS[graph],
            accuracy=p0 + (self.q - p0) * belief + noise,
            stratum=ratio,
            chance=np.array([19 / 96, 1 / 8])[graph],
            into_segment=(length - 1) % sizes.segment + 1,
        )


# Zero penalty, with the early transition and the large noise of Llama-3.1-8B.
EARLY = Beliefs(penalty=0, b_ring=-50, alpha=0.96, transitions=(130, 130), p0=(0.42, 0.5), noise=0.13)


def simulate_planes(angle, sizes, rng, width=512, strength=0.53, noise_norm=1.0):
    """Return labellings in which both principal angles between the graphs' planes are `angle` degrees.

    Each word's identity vector has norm 1, and the default `strength` gives an E_norm of about 0.92. Each position adds
    noise of norm `noise_norm`, whose default is somewhat more than the published means of Llama-3.1-8B imply.
    """
    identity = rng.normal(0, width**-0.5, (16, width))

    def sample_class_means(true_means, walk_count):
        """Return noisy class means around `true_means`, with the word counts of `walk_count` windows."""
        counts = rng.multinomial(walk_count * sizes.window, np.full(16, 1 / 16)).astype(float)
        noise = rng.normal(0, noise_norm * width**-0.5, (16, width)) * np.sqrt(counts)[:, None]
        return ClassMeans(counts[:, None] * true_means + noise, counts)

    structureless = sample_class_means(identity, sizes.structureless_walks)
    labellings = []
    for _ in range(sizes.labellings):
        labelled = CLOSED.with_random_labelling(rng)
        basis = np.linalg.qr(rng.normal(size=(width, 4)))[0].T
        grid_plane = basis[:2]
        ring_plane = np.cos(np.radians(angle)) * grid_plane + np.sin(np.radians(angle)) * basis[2:]
        grid_modes, ring_modes = (8**0.5 * strength * compute_lowest_modes(edges) for edges in labelled.edges)
        walks = {}
        for ratio in (0.0, 0.5, 1.0):
            learned = ((2 - 2 * ratio) * grid_modes @ grid_plane + 2 * ratio * ring_modes @ ring_plane) / 2**0.5
            walks[ratio, 1400] = sample_class_means(identity + learned, sizes.walks)
        labellings.append(Labelling(labelled.words, labelled.by_name, walks, structureless, {}))
    return labellings


def simulate_crossings(encode, sizes, rng, width=256, noise_norm=0.17):
    """Return a simulated result of the experiment `crossed`.

    `encode` maps the grid's and the ring's adjacency matrices to a representation, [word, dimension]. Each word's
    identity vector has norm 1, and each class mean has noise of norm `noise_norm`.
    """
    identity = rng.normal(0, width**-0.5, (16, width))
    crossings = []
    for _ in range(sizes.crossings):
        labellings = [CLOSED.with_random_labelling(rng) for _ in range(2)]
        edges = np.stack([labelled.edges for labelled in labellings], axis=1)
        learned = np.array([[2 * normalise_layout(encode(grid, ring)) for ring in edges[1]] for grid in edges[0]])
        learned = np.pad(learned, ((0, 0),) * 3 + ((0, width - learned.shape[-1]),))
        means = identity + learned + rng.normal(0, noise_norm * width**-0.5, (2, *learned.shape))
        crossings.append(Crossing(edges, means))
    return crossings


def simulate_two_codes(layout, cosine):
    """Represent both graphs in the same `layout`, in two subspaces whose principal angles have this `cosine`.

    Returns:
        The `encode` function for `simulate_crossings`, and the true angle between the graphs' planes, in degrees.
    """

    def encode_each_graph(grid_edges, ring_edges):
        """Return the grid's and the ring's [word, width] representations, whose planes meet at the set angle."""
        grid, ring = LAYOUTS[layout](grid_edges), LAYOUTS[layout](ring_edges)
        return np.hstack([grid, 0 * grid]), np.hstack([cosine * ring, np.sqrt(1 - cosine**2) * ring])

    def encode(grid_edges, ring_edges):
        """Return the sum of the two graphs' [word, width] representations."""
        return sum(encode_each_graph(grid_edges, ring_edges))

    grid_representation, ring_representation = encode_each_graph(GRID_EDGES, RING_EDGES)
    grid_plane = grid_representation.T @ compute_lowest_modes(GRID_EDGES)
    ring_plane = ring_representation.T @ compute_lowest_modes(RING_EDGES)
    return encode, np.degrees(subspace_angles(grid_plane, ring_plane).min())


def _sample_gaps(pair_count, rng):
    """Return each pair's denominator of Eq. 8. The distribution is right-skewed, as in real models."""
    return rng.gamma(4, 1.5, pair_count)


def _sample_skewed_noise(shape, rng):
    """Return right-skewed noise with mean 0 and standard deviation 1."""
    return (rng.gamma(4, 1, shape) - 4) / 2


def simulate_patching(effects, spread, pair_count, rng):
    """Return a simulated result of the experiment `patching`.

    `effects` maps each layer to its true ratio of means. `spread` is the standard deviation of one pair's effect.
    """
    source = rng.normal(-4, 1, pair_count)
    gap = _sample_gaps(pair_count, rng)
    frames = []
    for layer, effect in effects.items():
        columns = {
            "pair": range(pair_count),
            "layer": layer,
            "block": layer,
            "source": source,
            "target": source + gap,
            "edited": source + gap * (effect + spread * _sample_skewed_noise(pair_count, rng)),
            "held_out": rng.normal(4 * effect - 2, 1, pair_count),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames)


def simulate_steering(effect, sizes, rng, spread=0.27, vector_spread=1.0, alpha=5.0, vector="real", towards="grid"):
    """Return a simulated result of the experiment `steering`, for one `alpha`, `vector` and direction.

    `effect` is the true effect: a scalar, or one value for each layer. `spread` is the standard deviation of one pair's
    effect, and `vector_spread` is that of the effect of a vector that is estimated from one training context.
    """
    is_real = vector == "real"
    fold_errors = rng.normal(0, vector_spread * np.sqrt(sizes.folds / sizes.training_contexts), sizes.folds)
    leave_one_out_errors = (fold_errors.sum() - fold_errors) / (sizes.folds - 1)
    vector_errors = np.r_[fold_errors.mean(), leave_one_out_errors] if is_real else np.zeros(1)
    pair, fold, layer_index = (
        axis.ravel() for axis in np.indices((sizes.pairs, len(vector_errors), len(sizes.layers)))
    )
    gap = _sample_gaps(sizes.pairs, rng)[pair]
    true_effect = np.broadcast_to(effect, len(sizes.layers))[layer_index]
    observed_effect = true_effect + vector_errors[fold] + spread * _sample_skewed_noise(sizes.pairs, rng)[pair]
    layer = np.array(sizes.layers)[layer_index]
    return pd.DataFrame(
        {"pair": pair, "fold": fold - 1, "layer": layer, "block": layer, "source": 0.0, "target": gap}
    ).assign(edited=gap * observed_effect, held_out=observed_effect, alpha=alpha, vector=vector, towards=towards)
