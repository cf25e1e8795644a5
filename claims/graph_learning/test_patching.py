"""Section 6 and Appendix C.3: does the final position's state carry the graph to the prediction?"""

import pandas as pd
import pytest

from graphicl.estimators.patching import (
    compute_unrelated_effect,
    estimate_held_out_contrast,
    estimate_patch_increase,
    patch_effect,
)
from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.plugin import Expect, witnesses
from graphicl.verdict import Above, Below, Between

from . import claim
from .test_behaviour import if_it_learns

pytestmark = if_it_learns


@claim("patching.late-layer-transfers", source="Kowalyshyn et al., Table 1", paper=0.987, headline=True, revision=2)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.GRADUAL_DECISIONS],
    false=[graph_witnesses.LATE_DECISION, families.INCOMPLETE_TRANSFERS, families.LATE_DECISIONS],
    fooled_by={graph_witnesses.INDUCTION: "strict.unseen-edges", families.SKIP_GRAM_COUNTERS: "strict.unseen-edges"},
)
@pytest.mark.parametrize("layer", [30])
def test_a_late_patch_transfers_the_graph(
    patching: pd.DataFrame, unrelated_patching: pd.DataFrame, layer: int, expect: Expect
) -> None:
    """Patching the final position at a late layer restores the clean prompt's preference.

    It shows that the prediction is settled by then, whatever made it: an induction circuit passes, and fails
    strict.unseen-edges. With few blocks left, a patch transfers almost any output, so the report also gives the effect
    between unrelated prompts. The margin of 0.1 is our reading of "almost fully".
    """
    details = {"between unrelated prompts": compute_unrelated_effect(unrelated_patching, layer)}
    expect(patch_effect(patching, layer).with_details(details), Between(0.9, 1.1))


@claim("patching.rises-with-depth", source="Kowalyshyn et al., section 6.2", revision=2)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.GRADUAL_DECISIONS],
    false=[graph_witnesses.EARLY_OVERSHOOT, families.IMMEDIATE_DECISIONS],
    nearest=[graph_witnesses.IMMEDIATE_DECISION],
    fooled_by={graph_witnesses.INDUCTION: "strict.unseen-edges"},
)
def test_the_effect_rises_with_depth(patching: pd.DataFrame, expect: Expect) -> None:
    """A patch at layer 30 restores more than one at layer 14.

    Any model that builds its prediction over several layers passes it, whether or not it passes strict.unseen-edges.
    """
    expect(estimate_patch_increase(patching, early=14, late=30), Above(0))


@claim("patching.held-out-edges", source="Kowalyshyn et al., Table 1", paper={26: 0.492, 30: 2.0}, revision=2)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.GRADUAL_DECISIONS],
    false=[graph_witnesses.LATE_DECISION, families.LATE_DECISIONS],
    fooled_by={graph_witnesses.INDUCTION: "strict.unseen-edges"},
)
@pytest.mark.parametrize("layer", [26, 30])
def test_a_late_patch_lifts_held_out_edges(patching: pd.DataFrame, layer: int, expect: Expect) -> None:
    """After a late patch, grid neighbours that the corrupt prompt never showed outscore the ring's.

    It does not show generalisation. The edges are held out of the corrupt prompt only, and the patch comes from a clean
    prompt that shows them many times. strict.unseen-edges holds them out of every prompt.
    """
    expect(estimate_held_out_contrast(patching, layer), Above(0))


@claim("patching.held-out-delayed", source="Kowalyshyn et al., Table 1", paper=-2.814, revision=2)
@witnesses(
    true=[graph_witnesses.RESPONDER, families.GRADUAL_DECISIONS],
    false=[graph_witnesses.EARLY_OVERSHOOT, families.IMMEDIATE_DECISIONS],
    fooled_by={graph_witnesses.INDUCTION: "strict.unseen-edges"},
)
@pytest.mark.parametrize("layer", [16])
def test_an_earlier_patch_does_not(patching: pd.DataFrame, layer: int, expect: Expect) -> None:
    """After a patch at a middle layer, those neighbours still score below the ring's.

    It follows from the patch effect being partial at that depth, as it is in an induction circuit that fails
    strict.unseen-edges.
    """
    expect(estimate_held_out_contrast(patching, layer), Below(0))
