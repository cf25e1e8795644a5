"""Tests the fast kernels, regardless of which ones a benchmark on the test machine would select."""

from unittest import mock

import pytest
import torch

from graphicl.models.engines import selection
from graphicl.models.runtime import attention, kernels, mixed_precision
from tests.helpers.batches import create_batch
from tests.helpers.forward_passes import PROMPTS, TOKENS, build_edits
from tests.helpers.models import build_tiny_model


@pytest.mark.parametrize("is_compensation_allowed", [False, True])
@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32])
def test_product_with_bfloat16_weights_has_float32_accuracy(is_compensation_allowed, input_dtype, monkeypatch):
    if not is_compensation_allowed:
        monkeypatch.setattr(mixed_precision, "_is_compensated_product_faster", lambda _: False)
    torch.manual_seed(0)
    hidden = torch.randn(2, 5, 64).to(input_dtype)
    weight = torch.randn(2500, 64).bfloat16()
    actual = mixed_precision.apply_linear_float32(hidden, weight, None).double()
    torch.testing.assert_close(actual, hidden.double() @ weight.double().T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_faster", [False, True])
def test_fast_path_is_used_only_if_its_benchmark_is_faster(is_faster, monkeypatch):
    chunked_attention = mock.Mock(wraps=attention._compute_chunked_attention)
    monkeypatch.setattr(kernels, "_is_packing_faster", lambda *_: is_faster)
    monkeypatch.setattr(attention, "_is_chunked_attention_faster", lambda: is_faster)
    monkeypatch.setattr(attention, "_compute_chunked_attention", chunked_attention)
    engine = selection.start_engine(build_tiny_model("llama").bfloat16(), None, "replay", 200)
    assert engine.name == "replay"
    assert chunked_attention.called == is_faster
    assert bool(kernels.build_packed_forwards(build_tiny_model("llama").model.layers)) == is_faster


@pytest.mark.parametrize(("candidate_seconds", "expected"), [(0.9, True), (1.1, False)])
def test_is_faster_compares_the_candidate_with_the_baseline(candidate_seconds, expected, monkeypatch):
    monkeypatch.setattr(kernels.timeit, "timeit", lambda function, number: function())
    assert kernels.is_faster(lambda: candidate_seconds, baseline=lambda: 1) == expected


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "gpt_neox", "qwen3", "mixtral"])
def test_bfloat16_gradients_use_float32_activations_or_add_a_note(architecture):
    engine = selection.start_engine(build_tiny_model(architecture).bfloat16(), None, "replay", 50)
    is_unsupported = architecture == "mixtral"
    assert bool(engine.notes) == is_unsupported
    assert (not engine.network.gradient_forwards) == is_unsupported
    cache = create_batch(engine, PROMPTS).cache([1])
    outputs, backpropagate = cache.differentiate(*build_edits(cache, [1]), TOKENS)
    assert backpropagate(outputs).any()
