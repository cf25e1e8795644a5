"""Compares every engine with plain transformers forward passes, which share no code with the engines."""

import numpy as np
import pytest
import torch

from graphicl.edits import Replace, Zero
from graphicl.errors import SetupError
from graphicl.models import resolve_model_info
from graphicl.models.engines import selection
from graphicl.models.runtime.precision import choose_dtype
from tests.helpers.batches import create_batch
from tests.helpers.forward_passes import (
    LENGTH,
    PROMPTS,
    TOKENS,
    build_edits,
    compute_edited_logits,
    compute_expected_logits,
    compute_outputs_and_gradient,
    compute_stock_logits,
    get_last_states,
    load_eager_model,
)
from tests.helpers.models import ARCHITECTURES, save_tiny_model
from validation import architectures

CACHE_ENGINE_ARCHITECTURES = {"lfm2", "falcon_h1", "bloom"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma3"])
@pytest.mark.slow
def test_selected_engine_matches_stock_passes(architecture, device, tmp_path):
    directory = save_tiny_model(architecture, tmp_path)
    engine = resolve_model_info(str(directory), device=device).load(LENGTH)
    model = load_eager_model(directory)
    assert engine.name == ("cache" if architecture in CACHE_ENGINE_ARCHITECTURES else "replay"), engine.fallback
    assert bool(engine.fallback) == (architecture in CACHE_ENGINE_ARCHITECTURES)
    blocks = [2, 0, 3, 1]
    batch = create_batch(engine, PROMPTS)
    cache = batch.cache(blocks)
    edits = build_edits(cache, blocks)
    for _ in range(2):  # The second iteration shows that replay does not modify the cached keys and values.
        np.testing.assert_allclose(
            compute_edited_logits(cache, edits, TOKENS),
            compute_expected_logits(model, PROMPTS, edits, TOKENS),
            atol=1e-4,
        )
    positions = np.array([0, 70, -1])
    result = batch.read(tokens=TOKENS, positions=positions, blocks=[1], state_positions=positions)
    expected = compute_stock_logits(model, PROMPTS).log_softmax(-1)[:, positions][..., TOKENS]
    np.testing.assert_allclose(result.log_probabilities, expected, atol=1e-4)
    np.testing.assert_allclose(result.states[:, 0, -1], get_last_states(cache, 1), atol=1e-4)


def test_state_is_the_output_of_its_block(tiny_llama):
    ids = torch.tensor(PROMPTS[0].ids)[None]
    hidden_states = load_eager_model(tiny_llama)(ids, output_hidden_states=True).hidden_states
    expected = torch.cat([hidden_states[1][:, -1], hidden_states[3][:, -1]]).detach()
    engine = resolve_model_info(str(tiny_llama), device="cpu").load(LENGTH)
    result = create_batch(engine, PROMPTS[:1]).read(blocks=[0, 2])
    np.testing.assert_allclose(result.states[0, :, 0], expected, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_bfloat16_replay_is_as_accurate_as_full_passes(architecture, device, tmp_path):
    directory = str(save_tiny_model(architecture, tmp_path, dtype=torch.bfloat16))
    expected = compute_stock_logits(load_eager_model(directory), PROMPTS).log_softmax(-1)[..., TOKENS].numpy()
    full_pass_engine = resolve_model_info(directory, "full-passes", device, "bfloat16").load(LENGTH)
    replay_engine = resolve_model_info(directory, "replay", device, "bfloat16").load(LENGTH)
    assert replay_engine.name == "replay"
    full_pass_error, replay_error = (
        np.std(create_batch(engine, PROMPTS).read(tokens=TOKENS, positions="all").log_probabilities - expected)
        for engine in (full_pass_engine, replay_engine)
    )
    assert replay_error < 1.3 * full_pass_error
    cache = create_batch(replay_engine, PROMPTS).cache([1])
    logits = compute_edited_logits(cache, build_edits(cache, [1]), TOKENS)
    assert (torch.tensor(logits).bfloat16().float().numpy() != logits).mean() > 0.9, "logits are computed in float32"


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_text", "gemma4_text", "nemotron_h", "mamba2", "glm_moe_dsa", "codegen"]
)
@pytest.mark.slow
def test_sampled_architectures_get_an_accurate_fast_engine(model_type):
    result = architectures.check_architecture(model_type)
    assert result.engine in ("replay", "cache"), result.remarks
    assert result.is_accurate, result.max_error


@pytest.mark.parametrize(
    ("model_type", "refused_sites"),
    [
        ("openai-gpt", ("pattern",)),
        *((name, ()) for name in ("zamba2", "kimi_linear", "ctrl", "modernbert-decoder", "doge")),
    ],
)
@pytest.mark.slow
def test_sites_are_accurate_in_blocks_with_unusual_names_outputs_or_masks(model_type, refused_sites):
    result = architectures.check_architecture(model_type)
    assert result.engine not in ("refused", "not built"), result.remarks
    assert result.refused_sites == refused_sites
    assert result.is_accurate, result.max_error


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "falcon_h1"])
@pytest.mark.slow
def test_cache_engine_matches_full_passes_on_gradients_and_suffix_edits(architecture, tmp_path):
    directory = str(save_tiny_model(architecture, tmp_path))
    results = {}
    for engine_name in ("cache", "full-passes"):
        engine = resolve_model_info(directory, engine_name, "cpu").load(LENGTH)
        assert engine.name == engine_name
        batch = create_batch(engine, PROMPTS)
        outputs, gradient = compute_outputs_and_gradient(batch.cache([1]), 1, TOKENS)
        cache = batch.cache([1], [-3, -2, -1])
        suffix_outputs = cache.edited([Replace(1, cache.get_states(1).flip(0), cache.positions)], TOKENS)
        results[engine_name] = [outputs, gradient, suffix_outputs]
    for actual, expected in zip(results["cache"], results["full-passes"], strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_hybrid_model_exposes_the_heads_of_its_attention_blocks(tmp_path):
    directory = save_tiny_model("lfm2", tmp_path)
    engine = resolve_model_info(str(directory), device="cpu").load(LENGTH)
    site_info = engine.describe_sites()
    assert (site_info.blocks["head"], site_info.head_count) == ([1, 3], 4)
    actual = create_batch(engine, PROMPTS).read(tokens=TOKENS, edits=Zero(3, "all", "head", 1)).log_probabilities
    model = load_eager_model(directory)
    model.model.layers[3].self_attn.out_proj.weight.data[:, 8:16] = 0
    np.testing.assert_allclose(actual, compute_stock_logits(model, PROMPTS).log_softmax(-1)[:, -1:, TOKENS], atol=1e-4)


def test_hooks_are_removed_after_an_exception(tiny_llama):
    engine = selection.start_engine(load_eager_model(tiny_llama), None, "replay", LENGTH)
    batch = create_batch(engine, PROMPTS)
    expected = batch.read(tokens=TOKENS).log_probabilities
    edit = Replace(1, np.zeros(7))
    with pytest.raises(SetupError, match="width 7"):
        batch.read(tokens=TOKENS, edits=edit)
    with pytest.raises(SetupError, match="width 7"):  # `edited` would raise before the replay pass installs its hooks.
        batch.cache([1]).differentiate(edit, TOKENS)
    np.testing.assert_array_equal(batch.read(tokens=TOKENS).log_probabilities, expected)


@pytest.mark.parametrize(
    ("checkpoint_dtype", "device", "is_bfloat16_fast", "expected"),
    [
        ("bfloat16", "cpu", True, "bfloat16"),
        ("bfloat16", "cpu", False, "float32"),
        ("bfloat16", "cuda", False, "float32"),
        ("float16", "cpu", True, "float32"),
        ("float16", "cuda", True, "float16"),
        ("float32", "cuda", True, "float32"),
        ("None", "cuda", True, "float32"),
    ],
)
def test_choose_dtype_keeps_half_precision_only_where_it_is_fast(checkpoint_dtype, device, is_bfloat16_fast, expected):
    assert choose_dtype(checkpoint_dtype, device, is_bfloat16_fast) == expected


def test_rotary_frequencies_stay_in_float32(tiny_llama):
    engine = resolve_model_info(str(tiny_llama), device="cpu", dtype="bfloat16").load(LENGTH)
    assert engine.backend.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_transformer_lens_matches_replay_on_reads_edits_and_gradients(architecture, tmp_path):
    directory = str(save_tiny_model(architecture, tmp_path))
    results = {}
    for engine_name in ("replay", "transformer-lens"):
        info = resolve_model_info(directory, engine_name, "cpu")
        batch = create_batch(info.load(LENGTH), PROMPTS, info)
        result = batch.read(tokens=TOKENS, positions=[0, 70, -1], blocks=[1], keep=[0, 1])
        outputs, gradient = compute_outputs_and_gradient(batch.get_kept_cache([1]), 1, TOKENS)
        results[engine_name] = [result.log_probabilities, result.states, outputs, gradient]
    for actual, expected in zip(results["replay"], results["transformer-lens"], strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)
