"""The witnesses of the second paper's claims about language models: geometers whose correct verdicts are known."""

from dataclasses import replace
from typing import Any

from graphicl.papers.manifold_steering.sources import describe_geometer
from graphicl.witness import Witness


def build_geometer(description: str, **fields: Any) -> Witness:
    """Return a witness that runs a `Geometer` with the given `fields`. The report shows its `description`."""
    return Witness.of(description, lambda profile, seed: describe_geometer(description, profile, seed=seed, **fields))


GEOMETER = build_geometer("the paper's account, planted in a curved code")
WRONG_ANSWERS = build_geometer("always the next concept's answer", answers="wrong")
RANDOM_GUESSER = build_geometer("a guess for each prompt", answers="guessed")
UNREAD_CODE = build_geometer("right answers that do not come from this layer", output_source="prompt")
BIGRAM_COUNTER = build_geometer("a counter of bigrams", output_source="counts")
BLURRED_OUTPUT = build_geometer("half of the output spread evenly", uniform_share=0.5)

STRAIGHT_CODE = build_geometer("a straight code", code="straight")
LINE_WITH_UNREAD_CURVE = build_geometer("a straight code, beside a curve that the output ignores", code="decorated")
PERMUTED_CIRCLE = build_geometer("activations that go round the circle in another order", code="scrambled", sharpness=1)
LINE_WITH_UNREAD_ZIGZAG = build_geometer("a straight code, with a zigzag that the output ignores", code="wiggly")
CIRCULAR_CODE = build_geometer("a true circle, whose inside is less certain than its rim", code="round", sharpness=0.5)
NORM_PENALTY_ARTEFACT = replace(
    build_geometer(
        "a nearly straight code, from which the penalty on the norm pushes a path", code="wiggly", sharpness=0.5
    ),
    sizes={"pullback": {"pairs": 24}},
)
LINE_WITH_UNREAD_CIRCLE = replace(
    build_geometer(
        "a straight code, inside a hoop that the output ignores", code="hooped", sharpness=0.3, uniform_share=0.5
    ),
    sizes={"pullback": {"pairs": 24}},
)
LOW_VARIANCE_CODE = build_geometer("a straight code outside the principal components", code="faint", sharpness=4e10)
RANDOM_CODE = build_geometer("a random vector for each concept", code="random", sharpness=100, uneven=0.25)
UNORDERED_CODE = build_geometer("the same, with outputs that have no order either", code="random", sharpness=100)
MATCHED_GAPS = build_geometer("uneven gaps that the outputs share", code="uneven bump", sharpness=12, uneven=0.25)
ANTICORRELATED_GAPS = build_geometer(
    "outputs that are most alike where the gaps are widest", code="uneven bump", sharpness=12, uneven=-0.25
)
ONE_HOT_CODE = build_geometer(
    "one-hot codes, between which a spline overshoots", code="one-hot", sharpness=200, disrupted_by="negatives"
)
CONTEXTUAL_CODE = build_geometer(
    "a straight code that needs the rest of the prompt's state", code="straight", disrupted_by="erasure"
)
MIRRORED_OUTPUT = build_geometer("outputs that also move across the diagonal", mirrored=0.45)

DOUBTING = build_geometer("doubt that grows with the increment", uniform_share=0.1, uniform_share_step=0.05)
DECREASING_ENTROPY = build_geometer(
    "doubt that shrinks with the increment", uniform_share=0.3, uniform_share_step=-0.05
)
