"""The witness families of the second paper's claims about language models.

A claim's `task` determines the number of concepts and their geometry. Each `with_example` adds a subject on which a
simpler statistic gives the wrong verdict, or no verdict.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from hypothesis import strategies
from hypothesis.strategies import just

from graphicl.measuring import Study
from graphicl.papers.manifold_steering.synthetic_tables import simulate_paths, simulate_pullback
from graphicl.papers.manifold_steering.witnesses import GEOMETER, build_geometer
from graphicl.profile import Profile
from graphicl.sources import Store
from graphicl.witness import Family, Witness, linear_range, log_range


def _build_geometer_family(description: str, **parameters: strategies.SearchStrategy[Any]) -> Family:
    """Return a family of geometers whose fields are drawn from `parameters` and from default noise ranges."""
    nuisance_parameters = {
        "uniform_share": linear_range(0, 0.15),
        "state_noise": log_range(0.001, 0.01),
        "prompt_bias": linear_range(0, 0.3),
    }
    return Family.of(description, partial(build_geometer, description), **nuisance_parameters | parameters)


CURVED_CODES = _build_geometer_family("a curved code that the output reads", sharpness=linear_range(3, 8))
PARTLY_CONFUSED = _build_geometer_family(
    "a code that gives the wrong answer for up to a quarter of the concepts",
    sharpness=linear_range(3, 8),
    confused_share=linear_range(0, 0.25),
).with_example(confused_share=1 / 7)
MOSTLY_CONFUSED = _build_geometer_family(
    "a code that gives the wrong answer for half of the concepts or more",
    sharpness=linear_range(3, 8),
    confused_share=linear_range(0.5, 0.8),
    prompt_bias=linear_range(0, 3),
)
UNREAD_CODES = _build_geometer_family("right answers that do not come from this layer", output_source=just("prompt"))
GUESSERS = _build_geometer_family(
    "answers that are guessed or wrong", answers=strategies.sampled_from(["guessed", "wrong"])
)
SHARP_OUTPUTS = _build_geometer_family(
    "outputs of which at most 10% is spread evenly", uniform_share=linear_range(0, 0.1), sharpness=linear_range(4, 8)
)
BLURRED_OUTPUTS = _build_geometer_family(
    "outputs of which 21% or more is spread evenly", uniform_share=linear_range(0.21, 0.6)
)

STRAIGHT_CODES = _build_geometer_family("a straight code", code=just("straight"), sharpness=log_range(0.5, 8))
LINES_WITH_UNREAD_CURVES = _build_geometer_family(
    "a straight code, beside a curve that the output ignores", code=just("decorated"), sharpness=log_range(0.5, 8)
)
PERMUTED_CIRCLES = _build_geometer_family(
    "activations that go round the circle in another order", code=just("scrambled"), sharpness=log_range(0.5, 4)
)
CIRCULAR_CODES = _build_geometer_family(
    "a true circle, whose inside is less certain than its rim",
    code=just("round"),
    # With sharper outputs, the behaviour spline through 12 centroids deviates from the outputs on the circle.
    sharpness=linear_range(0.3, 0.5),
    prompt_bias=just(0),
    state_noise=log_range(0.001, 0.003),
)
RANDOM_CODES = _build_geometer_family(
    "a random vector for each concept", code=just("random"), sharpness=log_range(30, 200), uneven=linear_range(0.1, 0.3)
)
UNORDERED_CODES = _build_geometer_family(
    "random vectors, with outputs that have no order either", code=just("random"), sharpness=log_range(30, 200)
)
MATCHED_GAPS = _build_geometer_family(
    "uneven gaps that the outputs share",
    code=just("uneven bump"),
    sharpness=linear_range(10, 16),
    uneven=linear_range(0.15, 0.3),
)
CONTEXTUAL_CODES = _build_geometer_family(
    "a straight code that needs the rest of the prompt's state",
    code=just("straight"),
    disrupted_by=just("erasure"),
    sharpness=log_range(1, 8),
)
MIRRORED_OUTPUTS = _build_geometer_family(
    "outputs that also move across the diagonal", mirrored=linear_range(0.21, 0.45)
)
INCREASING_ENTROPIES = _build_geometer_family(
    "doubt that grows with the increment", uniform_share_step=linear_range(0.02, 0.08)
)
NON_INCREASING_ENTROPIES = _build_geometer_family(
    "doubt that stays or shrinks with the increment",
    uniform_share=linear_range(0.2, 0.4),
    uniform_share_step=linear_range(-0.05, 0),
).with_example(uniform_share_step=0)


def _build_simulated_family(
    description: str, experiment: str, simulate: Callable[..., object], **parameters: strategies.SearchStrategy[Any]
) -> Family:
    """Return a family of geometers whose result of `experiment` is replaced by that of `simulate`."""

    def build_member(**member_parameters: Any) -> Witness:
        """Return a witness whose experiment is simulated with `member_parameters`."""

        def open_study(profile: Profile, seed: int, store: Store) -> Study:
            study = GEOMETER.study_factory(profile, seed, store)
            return study.override_experiments(**{experiment: partial(simulate, **member_parameters)})

        return Witness(description, open_study)

    return Family.of(description, build_member, **parameters)


_SPREAD_RANGES = {"concept_spread": linear_range(0, 0.5), "prompt_spread": linear_range(0, 0.15)}
LOWER_ENERGIES = _build_simulated_family(
    "a manifold path with lower energy, by a factor that varies among concepts",
    "paths",
    simulate_paths,
    ratio=linear_range(0.3, 0.7),
    **_SPREAD_RANGES,
).with_example(ratio=0.7, concept_spread=0.5, prompt_spread=0.05)
EQUAL_ENERGIES = _build_simulated_family(
    "paths with equal mean energy, which varies among concepts",
    "paths",
    simulate_paths,
    ratio=just(1),
    **_SPREAD_RANGES,
)
_OUTLIER_RANGES = {"outlier_share": linear_range(0, 0.06), "outlier": linear_range(-100, -1)}
OUTLYING_PAIRS = _build_simulated_family(
    "a pullback that beats the chord, but for a few failed optimisations",
    "pullback",
    simulate_pullback,
    r_squared=linear_range(0.7, 0.9),
    **_OUTLIER_RANGES,
).with_example(r_squared=0.75, outlier_share=0.05, outlier=-15)
EQUAL_RECOVERIES = _build_simulated_family(
    "a pullback that is no better than the chord",
    "pullback",
    simulate_pullback,
    r_squared=just(0.35),
    **_OUTLIER_RANGES,
)
