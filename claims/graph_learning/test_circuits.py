"""Claims about the attention-head ablations that section 7 proposes as future work."""

import pandas as pd

from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators import circuits as estimators
from graphicl.papers.graph_learning.estimators.geometry import Geometry
from graphicl.plugin import Expect, witnesses
from graphicl.verdict import Above

from . import claim
from .test_behaviour import if_it_learns
from .test_geometry import if_it_recovers_graph

pytestmark = if_it_learns
SOURCE = "Kowalyshyn et al., sections 2 and 7, on Arditi's ablations"
# Arditi (2026) measured these accuracies on Llama-3.1-8B, with 32 of its 1,024 heads zeroed. Intact, it has 0.90.
ARDITI_ACCURACY = {"random": 0.88, "induction": 0.39, "previous_token": 0.28}
ARDITI_SOURCE = f"{SOURCE}. The paper's value is from Arditi (2026)"


@claim(
    "circuits.induction-heads-matter",
    source=ARDITI_SOURCE,
    paper=round(ARDITI_ACCURACY["random"] - ARDITI_ACCURACY["induction"], 2),
    revision=2,
)
@witnesses(
    true=[graph_witnesses.INDUCTION, families.INDUCTION_CIRCUITS],
    false=[graph_witnesses.HARMFUL_DECOYS, families.DECOY_HEADS],
    nearest=[graph_witnesses.IDLE_DECOYS],
)
def test_induction_heads_matter(ablation: pd.DataFrame, expect: Expect) -> None:
    """Zeroing the induction heads costs more accuracy than zeroing as many random heads.

    It shows that copying is needed, and not that it is all there is. The random heads are drawn from those of neither
    kind, and a few draws can miss a vital one. On Llama-3.1-8B, Arditi (2026) found an accuracy of 0.90 intact, 0.88
    with 32 random heads zeroed, and 0.39 with the top 32 induction heads zeroed.
    """
    expect(estimators.estimate_ablation_cost(ablation, "induction"), Above(0))


@claim(
    "circuits.previous-token-heads-matter",
    source=ARDITI_SOURCE,
    paper=round(ARDITI_ACCURACY["random"] - ARDITI_ACCURACY["previous_token"], 2),
    revision=2,
)
@witnesses(
    true=[graph_witnesses.INDUCTION, families.INDUCTION_CIRCUITS],
    false=[graph_witnesses.HARMFUL_DECOYS, families.DECOY_HEADS],
    nearest=[graph_witnesses.IDLE_DECOYS],
)
def test_previous_token_heads_matter(ablation: pd.DataFrame, expect: Expect) -> None:
    """Zeroing the previous-token heads costs more accuracy than zeroing as many random heads.

    These heads feed both induction and any mixing of neighbours, so it does not tell the two apart. On Llama-3.1-8B,
    Arditi (2026) found an accuracy of 0.90 intact, 0.88 with 32 random heads zeroed, and 0.28 with the top 32
    previous-token heads zeroed.
    """
    expect(estimators.estimate_ablation_cost(ablation, "previous_token"), Above(0))


@claim("circuits.geometry-survives", source=SOURCE, revision=2)
@witnesses(
    true=[graph_witnesses.INDUCTION, families.INDUCTION_CIRCUITS],
    false=[graph_witnesses.INDUCED_GEOMETRY, families.INDUCED_GEOMETRIES],
    fooled_by={graph_witnesses.BACKUP_INDUCTION_HEAD: "strict.unseen-edges"},
)
@if_it_recovers_graph
def test_geometry_survives_without_induction(geometry: Geometry, ablated_geometry: Geometry, expect: Expect) -> None:
    """With the induction heads zeroed, more than half of the graphs' geometry is left.

    It shows that the geometry does not rest on the top induction heads. Other heads may still copy, in a model that
    fails strict.unseen-edges. The half is our choice.
    """
    expect(estimators.estimate_surviving_share(geometry, ablated_geometry), Above(0.5))


@claim("circuits.geometry-needs-previous-token-heads", source=SOURCE)
@witnesses(
    true=[graph_witnesses.INDUCTION, families.INDUCTION_CIRCUITS, families.INDUCED_GEOMETRIES],
    false=[graph_witnesses.OPPOSING_PREVIOUS_TOKEN_HEAD, families.GEOMETRIES_OF_OTHER_HEADS],
    nearest=[graph_witnesses.IDLE_DECOYS],
)
@if_it_recovers_graph
def test_geometry_needs_previous_token_heads(
    geometry: Geometry, geometry_ablations: estimators.GeometryAblations, expect: Expect
) -> None:
    """Less of the graphs' geometry is left with the previous-token heads zeroed than with as many random heads zeroed.

    It does not show that these heads write the geometry: induction heads that write it need them too. Read it with
    circuits.geometry-survives.
    """
    expect(estimators.estimate_geometry_cost(geometry, geometry_ablations), Above(0))


@claim("circuits.patching-finds-induction-heads", source=SOURCE, revision=2)
@witnesses(
    true=[graph_witnesses.GRADED_HEADS, families.RANKED_HEADS],
    false=[graph_witnesses.INVERTED_HEADS, families.UNRANKED_HEADS],
    nearest=[graph_witnesses.DEPTH_CONFOUNDED_HEADS],
)
def test_head_patches_find_the_induction_heads(head_patching: pd.DataFrame, expect: Expect) -> None:
    """Within a block, the heads whose patch moves the prediction most tend to have the higher induction scores.

    Over all heads it would measure depth alone. Most heads do next to nothing, so the correlation is seldom large, and
    a model with few heads cannot decide it.
    """
    expect(estimators.estimate_patching_agreement(head_patching), Above(0))
