"""Attention-head experiments, checked against hooks on the output projection and transformers' attention weights."""

import numpy as np
import pandas as pd
import pytest
import torch

import graphicl
from graphicl.edits import Zero
from graphicl.errors import NotApplicable
from graphicl.estimators.estimate import ratio_estimate
from graphicl.measuring import Measurement, Prompt, Trial
from graphicl.papers.graph_learning.estimators.circuits import (
    estimate_ablation_cost,
    estimate_patching_agreement,
    estimate_surviving_share,
)
from graphicl.papers.graph_learning.experiments.circuits import (
    SEQUENCE_LENGTH,
    measure_head_attention,
    measure_head_patches,
    select_top_heads,
)
from graphicl.papers.graph_learning.shared_walks import SharedWalks
from graphicl.papers.graph_learning.vocabulary import Vocabulary
from tests.helpers.forward_passes import LENGTH, PROMPTS, TOKENS, compute_stock_logits, load_eager_model
from tests.helpers.models import save_tiny_model
from tests.helpers.synthetic_data import PAPER, simulate_planes

BLOCKS = [0, 1, 2, 3]


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def study_and_model(request, tmp_path_factory, shared_store):
    """A study of a tiny checkpoint, and the same model with eager attention."""
    directory = save_tiny_model(request.param, tmp_path_factory.mktemp("model"))
    return graphicl.load(directory, profile="smoke", device="cpu", store=shared_store), load_eager_model(directory)


def hook_head_outputs(model, block, callback):
    """Call `callback` on a mutable [prompt, position, head, width] view of the head outputs of `block`."""

    def hook(module, inputs):
        callback(inputs[0].view(*inputs[0].shape[:2], 4, -1))

    return model.model.layers[block].self_attn.o_proj.register_forward_pre_hook(hook)


def test_attention_offsets_match_model_attention_weights(study_and_model):
    study, model = study_and_model
    output = model(torch.tensor(PROMPTS[0].ids)[None], output_attentions=True)
    weights = torch.stack(output.attentions).detach()[:, 0]
    positions = np.arange(LENGTH - SEQUENCE_LENGTH, LENGTH)
    offsets = (SEQUENCE_LENGTH - 1, 1)
    expected = np.stack([weights[..., positions, positions - offset].mean(-1) for offset in offsets], axis=-1)
    chunk, _ = study.measure(
        Measurement(measure_head_attention, blocks=BLOCKS), [Trial([prompt]) for prompt in PROMPTS]
    )
    np.testing.assert_allclose(chunk["scores"], expected, atol=1e-5)


def test_ablation_zeroes_head_at_every_position_of_one_prompt(study_and_model):
    study, model = study_and_model
    actual = study.edited(PROMPTS, [Zero(2, "all", "head", head=[[], [1]])], TOKENS, "all")[:, 0]
    with hook_head_outputs(model, 2, lambda heads: heads[1, :, 1].zero_()):
        expected = compute_stock_logits(model, PROMPTS).log_softmax(-1)[..., TOKENS]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def patch_heads(study, clean, corrupt, sites):
    """Return the [site, token] logits with all heads patched, and the [site, block, head, token] ones with each."""
    measurement = Measurement(measure_head_patches, blocks=BLOCKS, tokens=TOKENS)
    (chunk,) = study.measure(measurement, [Trial([clean, corrupt], {"sites": np.array(sites)})])
    return chunk["logits"][:, 1], chunk["logits"][:, 2:].reshape(len(sites[0]), len(BLOCKS), -1, len(TOKENS))


@pytest.mark.parametrize("block", [0, 3])
def test_head_patch_at_last_position_matches_hook(study_and_model, block):
    study, model = study_and_model
    clean = PROMPTS[0]
    corrupt = Prompt(np.r_[PROMPTS[1].ids[:-1], PROMPTS[0].ids[-1]])
    (all_head_logits,), (single_head_logits,) = patch_heads(study, clean, corrupt, [[-1], [-1]])
    clean_outputs = []
    with hook_head_outputs(model, block, lambda heads: clean_outputs.append(heads[0, -1, 2].clone())):
        np.testing.assert_allclose(all_head_logits, compute_stock_logits(model, [clean])[0, -1, TOKENS], atol=1e-4)
    with hook_head_outputs(model, block, lambda heads: heads[0, -1, 2].copy_(clean_outputs[0])):
        expected = compute_stock_logits(model, [corrupt])[0, -1, TOKENS]
    np.testing.assert_allclose(single_head_logits[block, 2], expected, atol=1e-4)


def test_head_patch_between_different_sites_matches_hook(study_and_model):
    study, model = study_and_model
    clean_sites = [100, 7]
    corrupt_sites = [40, 90]
    logits = patch_heads(study, *PROMPTS, [clean_sites, corrupt_sites])[1][:, 1, 2]
    clean_outputs = []
    with hook_head_outputs(model, 1, lambda heads: clean_outputs.extend(heads[0, clean_sites, 2].clone())):
        compute_stock_logits(model, PROMPTS[:1])
    for actual, output, site in zip(logits, clean_outputs, corrupt_sites, strict=True):
        with hook_head_outputs(model, 1, lambda heads, output=output: heads[0, -1, 2].copy_(output)):
            expected = compute_stock_logits(model, [Prompt(PROMPTS[1].ids[: site + 1])])[0, -1, TOKENS]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_select_top_heads_returns_one_head_in_32():
    indices = np.arange(64)
    scores = pd.DataFrame({"block": indices // 8, "head": indices % 8, "induction": -np.abs(indices - 19.4)})
    assert np.argwhere(select_top_heads(scores, "induction", PAPER.circuits.head_share)).tolist() == [[2, 3], [2, 4]]


def test_estimators_recover_simulated_head_effects():
    rng = np.random.default_rng(0)
    ablation = pd.DataFrame({"none": 0.9, "random": rng.normal(0.85, 0.01, 16), "induction": 0.4, "graph": "grid"})
    assert estimate_ablation_cost(ablation, "induction").value == pytest.approx(0.45, abs=0.01)

    pair, head = np.indices((12, 30)).reshape(2, -1)
    table = pd.DataFrame(
        {"pair": pair, "block": 0, "head": head, "induction": head, "gap": 5, "moved": rng.normal(head, 3)}
    )
    assert estimate_patching_agreement(table).interval[0] > 0.5
    assert estimate_patching_agreement(table.assign(induction=-head)).interval[1] < -0.5

    intact = simulate_planes(90, PAPER.geometry, np.random.default_rng(0), strength=0.53)
    ablated = simulate_planes(90, PAPER.geometry, np.random.default_rng(0), strength=0)
    assert estimate_surviving_share(intact, intact[:4]).value == pytest.approx(1, abs=0.1)
    assert estimate_surviving_share(intact, ablated).value == pytest.approx(0, abs=0.1)


def test_ablation_cost_interval_allows_for_unobserved_random_draw():
    constant_table = pd.DataFrame({"none": 0.5, "random": 0.5, "induction": 0.1, "graph": ["grid", "ring"] * 4})
    assert estimate_ablation_cost(constant_table, "induction").interval == pytest.approx((0.35, 0.45))


def test_scores_shuffled_within_blocks_have_low_false_positive_rate():
    """Effects and scores both grow with depth, and the effects are measured almost without error."""
    rng = np.random.default_rng(0)
    pair, block, head = np.indices((6, 10, 9)).reshape(3, -1)
    true_effects = np.arange(10)[:, None] + rng.normal(size=(10, 9))
    table = pd.DataFrame({"pair": pair, "block": block, "head": head, "gap": 5})
    table["moved"] = rng.normal(true_effects[block, head], 0.01)
    shuffled_tables = (table.assign(induction=rng.permuted(true_effects, axis=1)[block, head]) for _ in range(100))
    assert sum(estimate_patching_agreement(shuffled).interval[0] > 0 for shuffled in shuffled_tables) <= 5
    assert estimate_patching_agreement(table.assign(induction=true_effects[block, head])).interval[0] > 0.7


@pytest.fixture(scope="module")
def circuit_study(shared_store):
    return graphicl.load("reference:induction", profile="smoke", device="cpu", store=shared_store)


def test_reference_circuit_heads_are_detected_and_necessary(circuit_study):
    scores = circuit_study.head_scores().set_index(["block", "head"])
    accuracy = circuit_study.ablation().iloc[:, :4].mean()
    assert scores.idxmax().to_dict() == {"induction": (2, 0), "previous_token": (0, 0)}
    assert scores.max().min() > 0.95
    assert accuracy["none"] == pytest.approx(accuracy["random"])
    # Without the induction head, all 46 tokens are equally likely. Without the previous-token head, the induction head
    # has no keys to match, and favours all tokens that have occurred.
    assert accuracy["induction"] < 4 / 46 < accuracy["previous_token"] < accuracy["none"] / 2
    assert circuit_study.runner.engine_info[:2] == ("replay", None)


def test_reference_circuit_predicts_bigram_frequencies_on_long_prompt(circuit_study):
    ids = np.r_[0, np.random.default_rng(0).integers(1, 46, 4000)]
    log_probabilities = circuit_study.outputs(ids, np.arange(46))[0, 0]
    counts = np.bincount(ids[1:][ids[:-1] == ids[-1]], minlength=46)
    np.testing.assert_allclose(log_probabilities - log_probabilities[0], 16 * counts / counts.sum(), atol=0.02)


def test_each_ablation_column_zeroes_its_head_kind(tiny_llama, shared_store):
    study = graphicl.load(str(tiny_llama), profile="smoke", device="cpu", store=shared_store)
    scores = study.head_scores().set_index(["block", "head"])
    model = load_eager_model(tiny_llama)
    vocabulary = Vocabulary.from_study(study)
    walk = SharedWalks(study).sample_walk(0, 1.0)
    positions = np.arange(40, 80)

    def compute_accuracy():
        logits = compute_stock_logits(model, [vocabulary.build_prompt(walk)])
        probabilities = logits[0, 1 + positions].softmax(-1).numpy()[:, vocabulary.get_token_ids(walk.labelled)]
        return (probabilities * walk.get_neighbour_mask(positions)).sum(axis=1).mean()

    assert study.ablation().loc[1, ["none", "graph"]].tolist() == [pytest.approx(compute_accuracy(), rel=1e-4), "ring"]
    for kind in ("induction", "previous_token"):
        block, head = scores[kind].idxmax()
        with hook_head_outputs(model, block, lambda heads, head=head: heads[:, :, head].zero_()):
            assert study.ablation().loc[1, kind] == pytest.approx(compute_accuracy(), rel=1e-4)


def test_fieller_interval_has_nominal_coverage_and_is_none_for_uncertain_denominator():
    samples = np.random.default_rng(0).normal([[1], [2]], 0.6, (400, 2, 8))
    intervals = np.array([ratio_estimate(*sample, "walks", "it").interval for sample in samples])
    assert ((intervals[:, 0] < 0.5) & (intervals[:, 1] > 0.5)).mean() == pytest.approx(0.95, abs=0.03)
    assert ratio_estimate([1, 1, 1], [-1, 1, 1], "walks", "it").interval is None


def test_ablation_is_not_applicable_without_attention_heads(shared_store):
    with pytest.raises(NotApplicable, match="attention heads"):
        graphicl.load("reference:copier", profile="smoke", store=shared_store).ablation()
