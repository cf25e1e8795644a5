"""The estimators of the geometry's cost and of the heads' ranks, on simulated results."""

import numpy as np
import pandas as pd
import pytest

from graphicl.papers.graph_learning.estimators.circuits import (
    GeometryAblations,
    estimate_geometry_cost,
    estimate_patching_agreement,
)
from graphicl.papers.graph_learning.experiments.circuits import draw_random_heads, select_top_heads
from tests.helpers.synthetic_data import PAPER, simulate_planes


def test_geometry_cost_is_the_difference_of_the_surviving_shares():
    intact, erased = (simulate_planes(90, PAPER.geometry, np.random.default_rng(0), strength=s) for s in (0.53, 0))
    assert estimate_geometry_cost(intact, GeometryAblations(erased, intact, 0)).value == pytest.approx(1, abs=0.1)
    assert estimate_geometry_cost(intact, GeometryAblations(intact, erased, 0)).value == pytest.approx(-1, abs=0.1)
    unchanged = estimate_geometry_cost(intact, GeometryAblations(intact, intact, draw_probability=0.2))
    assert unchanged.interval == pytest.approx((-0.2, 0.2)), "the draws may have missed a head that holds it all"


@pytest.mark.parametrize(("head_share", "head_count"), [(1 / 32, 2), (1 / 8, 8), (0.001, 1)])
def test_head_share_sets_the_number_of_top_and_random_heads(head_share, head_count):
    indices = np.arange(64)
    scores = pd.DataFrame(
        {"block": indices // 8, "head": indices % 8, "induction": indices, "previous_token": -indices}
    )
    top_heads = select_top_heads(scores, "induction", head_share) | select_top_heads(
        scores, "previous_token", head_share
    )
    random_heads = draw_random_heads(scores, head_share, np.random.default_rng(0))
    assert (top_heads.sum(), random_heads.sum(), (top_heads & random_heads).sum()) == (2 * head_count, head_count, 0)


def test_rounding_errors_of_idle_heads_do_not_change_the_rank_correlation():
    pair, block, head = np.indices((4, 3, 2)).reshape(3, -1)
    is_active = (block == 2) & (head == 1)
    table = pd.DataFrame({"pair": pair, "block": block, "head": head, "induction": head, "gap": 5.0})
    estimates = [
        estimate_patching_agreement(table.assign(moved=np.where(is_active, 5, error * head)))
        for error in (-1e-7, 0, 1e-7)
    ]
    assert estimates[0] == estimates[1] == estimates[2]
