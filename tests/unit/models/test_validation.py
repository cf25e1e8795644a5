"""Tests load-time validation: with a fault injected into a model or an engine, only the faulty part may fall back."""

import numpy as np
import pytest
import torch

from graphicl.edits import Add, Replace, Sweep
from graphicl.errors import NotApplicable, SetupError
from graphicl.measuring import Prompt
from graphicl.models import resolve_model_info
from graphicl.models.engines import replay, replay_pass, selection
from graphicl.models.runtime import kernels
from tests.helpers.batches import create_batch
from tests.helpers.forward_passes import (
    LENGTH,
    PROMPTS,
    TOKENS,
    build_edits,
    compute_edited_logits,
    compute_expected_logits,
    compute_stock_logits,
    get_last_states,
)
from tests.helpers.models import build_tiny_model, save_tiny_model
from validation import architectures


def start_checked_engine(model):
    """Return the engine selected for `model`, after asserting that its patching and steering match stock passes."""
    engine = selection.start_engine(model.requires_grad_(False), None, "replay", LENGTH)
    cache = create_batch(engine, PROMPTS).cache([0, 2])
    edits = build_edits(cache, [0, 2])
    np.testing.assert_allclose(
        compute_edited_logits(cache, edits, TOKENS), compute_expected_logits(model, PROMPTS, edits, TOKENS), atol=1e-4
    )
    return engine


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replay_is_rejected_if_it_ignores_the_sliding_window(dtype, tmp_path, monkeypatch):
    directory = save_tiny_model("mistral", tmp_path)
    find_window_starts = replay._find_window_starts
    monkeypatch.setattr(replay, "_find_window_starts", lambda mask: find_window_starts(torch.ones_like(mask).tril()))
    engine = resolve_model_info(str(directory), device="cpu", dtype=dtype).load(LENGTH)
    assert engine.name == "cache"
    assert "off by" in engine.fallback


def test_replay_runs_all_blocks_if_a_late_block_reads_an_early_one():
    model = build_tiny_model("llama")
    mlp_outputs = {}
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: mlp_outputs.update(early=output))
    model.model.layers[3].mlp.register_forward_hook(lambda _, __, output: output + mlp_outputs["early"])
    assert start_checked_engine(model).name == "replay"


def test_output_head_with_a_custom_forward_is_not_bypassed():
    class TanhLinear(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.tanh())

    model = build_tiny_model("llama")
    model.lm_head.__class__ = TanhLinear
    engine = start_checked_engine(model)
    assert engine.name == "replay"
    assert len(engine.notes) == 1
    actual = create_batch(engine, PROMPTS).read(tokens=TOKENS).log_probabilities
    np.testing.assert_allclose(actual, compute_stock_logits(model, PROMPTS).log_softmax(-1)[:, -1:, TOKENS], atol=1e-4)


@pytest.mark.parametrize("faulty_forward", [lambda hidden: 0 * hidden, lambda hidden: 1 / 0], ids=["wrong", "raising"])
def test_replay_discards_a_faulty_packed_projection(faulty_forward, monkeypatch):
    monkeypatch.setattr(kernels, "build_packed_forwards", lambda blocks: {blocks[1].self_attn.q_proj: faulty_forward})
    assert start_checked_engine(build_tiny_model("llama")).name == "replay"


def test_gradients_are_not_applicable_if_quantized_activations_block_them():
    class DetachedLinear(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.detach())

    model = build_tiny_model("llama")
    model.model.layers[3].mlp.down_proj.__class__ = DetachedLinear
    engine = start_checked_engine(model)
    assert engine.name == "replay"
    cache = create_batch(engine, PROMPTS).cache([1])
    with pytest.raises(NotApplicable, match=r"needs gradients.*3\.mlp\.down_proj"):
        cache.differentiate(*build_edits(cache, [1]), TOKENS)


def test_bidirectional_model_is_rejected():
    model = build_tiny_model("llama")
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, output: output + output.mean(dim=1, keepdim=True))
    with pytest.raises(SetupError, match="bidirectional"):
        start_checked_engine(model)


@pytest.mark.parametrize("model_type", ["gemma3n_text", "deepseek_v4"])
def test_patch_replaces_all_residual_streams(model_type):
    engine = selection.start_engine(architectures.build_tiny_architecture(model_type), None, "replay", LENGTH)
    prompts = [PROMPTS[0], Prompt(np.append(PROMPTS[1].ids[:-1], PROMPTS[0].ids[-1]))]
    cache = create_batch(engine, prompts).cache([3])
    edits = [Sweep(Replace(3, get_last_states(cache, 3)))]
    unchanged_logits, patched_logits = compute_edited_logits(cache, edits, TOKENS)[0]
    expected = compute_stock_logits(engine.backend.model, prompts)[:, -1, TOKENS].numpy()
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    np.testing.assert_allclose([unchanged_logits, patched_logits], expected, atol=1e-4)


@pytest.mark.parametrize("can_select_rows", [True, False])
def test_steering_is_accurate_if_a_block_takes_one_value_per_prompt(can_select_rows, monkeypatch):
    """X-MOD's blocks take language ids. Its positions start after the padding id, so replay must skip its embedding."""
    if not can_select_rows:
        monkeypatch.setattr(replay_pass, "_select_rows", lambda *_: 1 / 0)
    model = architectures.build_tiny_architecture("xmod")
    engine = selection.start_engine(model, None, "replay", LENGTH)
    assert (engine.name == "replay") == can_select_rows
    batch = create_batch(engine, PROMPTS)
    edit = Add(1, np.linspace(-1, 1, 64))
    expected = batch.read(tokens=TOKENS, edits=edit).log_probabilities
    np.testing.assert_allclose(batch.cache([1]).edited([edit], TOKENS)[:, 0], expected, atol=1e-4)


def test_cache_engine_is_rejected_if_slightly_inaccurate():
    """As in Zamba 2, which clamps its time step in a full pass, but not in a step from its cache."""
    model = build_tiny_model("lfm2")
    convolution = model.model.layers[2].conv
    convolution.register_forward_hook(lambda _, __, output: output * (1.002 if output.shape[1] == 1 else 1))
    assert start_checked_engine(model).name == "full-passes"


def test_replay_is_accepted_for_a_model_that_amplifies_rounding():
    model = build_tiny_model("llama", num_hidden_layers=12, hidden_size=192).requires_grad_(False)
    assert selection.start_engine(model, None, "replay", LENGTH).name == "replay"


def test_sparse_attention_is_accurate_beyond_the_validated_length():
    """The validation prompts are too short for the model to leave out any key."""
    model = architectures.build_tiny_architecture("deepseek_v32", index_topk=LENGTH // 3)
    engine = selection.start_engine(model, None, "replay", 20)
    batch = create_batch(engine, PROMPTS)
    cache = batch.cache([0, 2])
    edits = build_edits(cache, [0, 2])
    expected = compute_expected_logits(model, PROMPTS, edits, TOKENS)
    assert engine.name == "replay"
    np.testing.assert_allclose(compute_edited_logits(cache, edits, TOKENS), expected, atol=1e-4)
    assert (batch.read_attention([1]) > 0).sum(axis=-1).max() == LENGTH // 3
