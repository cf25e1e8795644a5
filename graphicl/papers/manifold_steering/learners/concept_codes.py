"""The concept codes of a `Geometer`: maps from a task's concepts to states, each with a known geometry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphicl.common.arrays import Floats
from graphicl.models.reference.scripted_engine import WIDTH
from graphicl.papers.manifold_steering.tasks import ConceptSpace


@dataclass(frozen=True)
class ConceptCode:
    """The state that represents each concept.

    Attributes:
        states: [concept, WIDTH] states.
        causal_states: `states` with zeros in the dimensions that the output does not depend on.
    """

    states: Floats
    causal_states: Floats

    @classmethod
    def from_features(cls, causal: Floats, ignored: Floats | None = None) -> "ConceptCode":
        """Return a code whose states concatenate two sets of features, zero-padded to `WIDTH`.

        Args:
            causal: [concept, feature] features that the output depends on.
            ignored: [concept, feature] features that it does not depend on.
        """
        features = causal if ignored is None else np.hstack([causal, ignored])
        return cls(_pad_to_width(features), _pad_to_width(causal))


def _pad_to_width(features: Floats) -> Floats:
    """Return the [concept, feature] `features` padded with zeros to [concept, WIDTH]."""
    return np.pad(features, ((0, 0), (0, WIDTH - features.shape[1])))


def compute_kernel(space: ConceptSpace, perturbation: float = 0) -> Floats:
    """Return the Gaussian kernel exp(-d² / 2) of the distance d between concepts, [concept, concept].

    Args:
        space: The concepts' coordinates. A periodic coordinate uses the shorter direction.
        perturbation: Each coordinate x is first moved by `perturbation` × sin(1.7 x), which makes the gaps uneven.
    """
    coordinates = space.coordinates + perturbation * np.sin(1.7 * space.coordinates)
    periods = np.array(space.periods)
    offsets = np.abs(coordinates[:, None] - coordinates)
    offsets = np.minimum(offsets, np.where(periods > 0, periods - offsets, np.inf))
    kernel: Floats = np.exp(-(offsets**2).sum(axis=-1) / 2)
    return kernel


def _embed_on_circle(indices: Floats) -> Floats:
    """Return [concept, 2] points on the unit circle, at the angles 2π × `indices` / len(`indices`)."""
    angles = 2 * np.pi * indices / len(indices)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _build_permuted_circle_code(space: ConceptSpace) -> ConceptCode:
    """Return a causal circle in the true order, with a larger, ignored circle that advances 5 steps per concept.

    The larger circle determines the first two principal components.
    """
    indices = space.coordinates[:, 0]
    return ConceptCode.from_features(2 * _embed_on_circle(indices), ignored=8 * _embed_on_circle(5 * indices))


def _build_zigzag_code(space: ConceptSpace) -> ConceptCode:
    """Return a straight code with an ignored feature that alternates in sign over the first half of the concepts."""
    indices = space.coordinates[:, :1]
    is_first_half = indices < len(indices) / 2
    return ConceptCode.from_features(indices, ignored=1.5 * (-1) ** indices * is_first_half)


def draw_random_code(space: ConceptSpace, seed: int) -> ConceptCode:
    """Return a code with an independent 64-dimensional Gaussian vector, of norm about 1, for each concept."""
    return ConceptCode.from_features(np.random.default_rng(seed).normal(0, 0.125, (len(space.coordinates), 64)))


# The keys are values of `Geometer.code`.
CODE_BUILDERS: dict[str, Callable[[ConceptSpace], ConceptCode]] = {
    "bump": lambda space: ConceptCode.from_features(compute_kernel(space)),
    "uneven bump": lambda space: ConceptCode.from_features(compute_kernel(space, perturbation=0.25)),
    "straight": lambda space: ConceptCode.from_features(space.coordinates),
    "one-hot": lambda space: ConceptCode.from_features(np.eye(len(space.coordinates))),
    # A straight code with an ignored curve.
    "decorated": lambda space: ConceptCode.from_features(space.coordinates, ignored=3 * compute_kernel(space)),
    "round": lambda space: ConceptCode.from_features(2 * _embed_on_circle(space.coordinates[:, 0])),
    # A straight code with too little variance to enter the principal components.
    "faint": lambda space: ConceptCode.from_features(1e-5 * space.coordinates),
    # A straight code with a large ignored circle.
    "hooped": lambda space: ConceptCode.from_features(
        space.coordinates, ignored=20 * _embed_on_circle(space.coordinates[:, 0])
    ),
    "scrambled": _build_permuted_circle_code,
    "wiggly": _build_zigzag_code,
}
