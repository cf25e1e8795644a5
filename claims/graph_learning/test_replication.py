"""Tables 1 and 2: do the paper's own model and protocol give its printed numbers?"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import pytest

from graphicl.errors import NotApplicable
from graphicl.estimators.patching import estimate_held_out_contrast, estimate_mean_patch_ratio
from graphicl.execution.settings import is_papers_model
from graphicl.execution.study import Study
from graphicl.papers.graph_learning import families
from graphicl.papers.graph_learning import witnesses as graph_witnesses
from graphicl.papers.graph_learning.estimators.steering import estimate_mean_steering_ratio
from graphicl.plugin import Expect, requires, witnesses
from graphicl.verdict import Replicating

from . import claim
from .test_behaviour import if_it_learns

# Each printed value, and its standard error. Those of Table 2 are rounded up, since some are printed as 0.000.
TABLE_1 = {16: (0.598, 0.013), 26: (0.860, 0.008), 30: (0.987, 0.001)}
TABLE_2 = {-5: (-0.192, 0.0035), 0.5: (0.042, 0.0005), 1: (0.087, 0.0015), 2: (0.180, 0.0025), 5: (0.449, 0.0045)}
# Table 1 gives no standard error for the held-out contrasts. They rise by 12.4 for each unit of patch effect, so the
# largest standard error of the patch effect is scaled by that slope.
HELD_OUT_CONTRASTS = {layer: (value, 12.4 * 0.013) for layer, value in {16: -2.814, 26: 0.492, 30: 2.0}.items()}


def get_printed_values(table: Mapping[Any, tuple[float, float]]) -> dict[Any, float]:
    return {key: value for key, (value, _) in table.items()}


def require_paper_setup(subject: Study) -> None:
    if not (is_papers_model(subject.model.name) and subject.profile.name == "paper"):
        raise NotApplicable("the printed numbers are for Llama-3.1-8B under --profile=paper")


pytestmark = [requires(require_paper_setup), if_it_learns]
replica_witnesses = witnesses(
    true=[graph_witnesses.REPLICA, families.REPLICAS],
    false=[graph_witnesses.WEAKER_REPLICA, families.WEAKER_REPLICAS],
    nearest=[graph_witnesses.NEAR_REPLICA],
)


@claim("replication.patch-effect", source="Kowalyshyn et al., Table 1", paper=get_printed_values(TABLE_1), revision=2)
@replica_witnesses
@pytest.mark.parametrize("layer", list(TABLE_1))
def test_the_patch_effects_replicate(patching: pd.DataFrame, layer: int, expect: Expect) -> None:
    """The patch effect, averaged as the paper does, is near the printed one.

    The margin is ours: 0.04, or more where the paper's own standard error needs it. It applies only to Llama-3.1-8B
    under the paper profile.
    """
    expect(estimate_mean_patch_ratio(patching, layer), Replicating(*TABLE_1[layer], margin=0.04))


@claim(
    "replication.held-out-contrast", source="Kowalyshyn et al., Table 1", paper=get_printed_values(HELD_OUT_CONTRASTS)
)
@replica_witnesses
@pytest.mark.parametrize("layer", list(HELD_OUT_CONTRASTS))
def test_the_held_out_contrasts_replicate(patching: pd.DataFrame, layer: int, expect: Expect) -> None:
    """The held-out contrast after the patch is near the printed one.

    The paper prints no standard error for it, so the margin of 0.7 logits is carried over from the patch effect's. It
    applies only to Llama-3.1-8B under the paper profile.
    """
    expect(estimate_held_out_contrast(patching, layer), Replicating(*HELD_OUT_CONTRASTS[layer]))


@claim("replication.steering-effect", source="Kowalyshyn et al., Table 2", paper=get_printed_values(TABLE_2))
@replica_witnesses
@pytest.mark.parametrize("alpha", list(TABLE_2))
def test_the_steering_effects_replicate(steering: pd.DataFrame, alpha: float, expect: Expect) -> None:
    """The steering effect, averaged as the paper does, is within 15% of the printed one.

    The margin is ours, and is wider than the paper's own standard errors need. It applies only to Llama-3.1-8B under
    the paper profile.
    """
    effect, standard_error = TABLE_2[alpha]
    expect(
        estimate_mean_steering_ratio(steering, alpha), Replicating(effect, standard_error, margin=0.15 * abs(effect))
    )
