"""Does a world model hold the car's position on a curve, and does steering along that curve move the car?"""

from functools import partial

import pytest

from graphicl.papers.manifold_steering.estimators.isometry import estimate_gain_over_chords
from graphicl.papers.manifold_steering.estimators.paths import estimate_recovery_advantage
from graphicl.papers.mountain_car import families
from graphicl.papers.mountain_car import witnesses as car_witnesses
from graphicl.papers.mountain_car.estimators import (
    END_POINTS_UNIT,
    estimate_manifold_chord_ratio,
    estimate_over_temperatures,
    estimate_probe_fit,
)
from graphicl.papers.mountain_car.experiments import UNTRAINED
from graphicl.papers.mountain_car.run import CarRun
from graphicl.plugin import Expect, claim, requires, witnesses
from graphicl.verdict import Above, Below

car_claim = partial(claim, source="Wurgaft et al., B.1", control=UNTRAINED, marker="vision", revision=2)
BY_DEFINITION = {car_witnesses.BLIND_TO_THE_CURL: "strict.car-frames-follow"}


@car_claim("car.probes", paper={"position": 0.95, "velocity": 0.90})
@witnesses(
    true=[car_witnesses.HELIX, families.HELICES],
    false=[car_witnesses.ALTERNATING, families.UNREADABLE_CODES],
    nearest=[car_witnesses.MEMORISED],
)
@pytest.mark.parametrize("quantity", ["position", "velocity"])
def test_the_latent_holds_the_physics(car: CarRun, quantity: str, expect: Expect) -> None:
    """A ridge probe reads this quantity from the latent on unseen rollouts.

    It is no finding: our model is trained until it is like the authors' in this. It is the precondition of the other
    claims. The regions are our reading of the paper's values.
    """
    expect(estimate_probe_fit(car.tabulate_probes(), quantity), Above({"position": 0.9, "velocity": 0.8}[quantity]))


if_like_the_authors = requires(test_the_latent_holds_the_physics, meaning="our model differs from the authors'")


@car_claim("car.isometry", paper=0.996 - 0.06)
@witnesses(
    true=[car_witnesses.HELIX, families.HELICES],
    false=[car_witnesses.COILED, families.STRAIGHT_CODES],
    fooled_by=BY_DEFINITION,
)
@if_like_the_authors
def test_geodesics_match_better_than_chords(car: CarRun, expect: Expect) -> None:
    """Distances along the latent manifold match those of behaviour better than straight-line distances do.

    Behaviour is defined from the latent manifold itself (Eq. 10), so any curved code passes, even an untrained
    encoder's. Only strict.car-frames-follow asks whether the model uses the curve.
    """
    expect(
        estimate_over_temperatures(
            lambda scale: estimate_gain_over_chords(car.compute_geodesics(scale), END_POINTS_UNIT)
        ),
        Above(0),
    )


@car_claim("car.natural-steering", paper=0.20 / 2.22, revision=3)
@witnesses(
    true=[car_witnesses.HELIX, families.HELICES],
    false=[car_witnesses.SCATTERED, families.STRAIGHT_CODES],
    fooled_by=BY_DEFINITION,
)
@if_like_the_authors
def test_manifold_steering_is_more_natural(car: CarRun, expect: Expect) -> None:
    """The behaviour that the manifold path induces stays closer to its manifold than the chord's does.

    It goes in the same circle, as the manifold path is natural by the definition of behaviour: see
    strict.car-frames-follow. It also turns on τ, so the interval covers half and twice ours.
    """
    expect(
        estimate_over_temperatures(lambda scale: estimate_manifold_chord_ratio(car.tabulate_paths(scale), "energy")),
        Below(1),
    )


@car_claim("car.pullback-recovers", revision=3)
@witnesses(
    true=[car_witnesses.HELIX, families.HELICES],
    false=[car_witnesses.DIFFUSE, families.STRAIGHT_CODES],
    fooled_by=BY_DEFINITION,
)
@if_like_the_authors
def test_pullback_recovers_the_manifold(car: CarRun, expect: Expect) -> None:
    """A path optimised for natural behaviour lies closer to the latent manifold than the chord does.

    It goes in the same circle, and shows that Eq. 10 can be inverted: see strict.car-frames-follow.
    """
    expect(estimate_over_temperatures(lambda scale: estimate_recovery_advantage(car.tabulate_paths(scale))), Above(0))


@car_claim("strict.car-frames-follow", source="graphicl's own, after B.1", revision=3)
@witnesses(
    true=[car_witnesses.HELIX, families.HELICES],
    false=[car_witnesses.LEAKY, families.IGNORED_CURLS, families.STRAIGHT_CODES],
    nearest=[car_witnesses.BLIND_TO_THE_CURL],
)
@if_like_the_authors
def test_the_decoded_car_follows_the_manifold(car: CarRun, expect: Expect) -> None:
    """In the decoded frames, the car is nearer to where it is meant to be along the manifold than along the chord.

    This is the one claim here that does not go through Eq. 10.
    """
    expect(estimate_manifold_chord_ratio(car.tabulate_paths(), "frame_error"), Below(1))
