"""The witness families of the mountain car's claims. They run under the witness sizes, as rendering is slow."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies
from hypothesis.strategies import just

from graphicl.papers.mountain_car.witnesses import build_car_witness
from graphicl.witness import Family, Witness, linear_range


def _declare_helix_family(description: str, **parameters: strategies.SearchStrategy[Any]) -> Family:
    """Return a family of helices with varied radius, turns and noise, whose strategies `parameters` override."""
    helix = {"radius": linear_range(2.5, 4), "turns": linear_range(1.2, 1.8), "noise": linear_range(0.03, 0.08)}

    def build_member(**design: Any) -> Witness:
        """Return the witness of a synthetic world model whose `LatentDesign` has the fields `design`."""
        return replace(build_car_witness(description, **design), sizes={"car": {"pairs": 8}})

    return Family.of(description, build_member, **helix | parameters).with_own_sizes()


HELICES = _declare_helix_family("a helix that the decoder reads")
UNREADABLE_CODES = _declare_helix_family(
    "a code that no linear probe can read", embedding=strategies.sampled_from(["alternating", "by rollout"])
)
STRAIGHT_CODES = _declare_helix_family("a straight code", turns=just(0), axis_length=linear_range(4, 12))
IGNORED_CURLS = _declare_helix_family("a helix whose decoder reads only its axis", decoding=just("straight"))
