"""The caller's torch settings, monkeypatches and mutations affect neither stored values nor later verdicts."""

import numpy as np
import pytest
import torch

import graphicl
from graphicl.models.runtime.torch_state import reset_torch_state
from graphicl.papers.mountain_car.world_model import LATENT, Car
from tests.helpers.claim_factories import read_reports
from tests.helpers.forward_passes import compute_expected
from tests.helpers.models import build_tiny_model, build_word_tokenizer
from tests.helpers.variations import MODEL_CHANGES, TORCH_STATES

TOKEN_IDS = [[1, 5, 9, 7, 5, 12]]


def read_torch_state():
    """Return torch's global precision, autograd, default dtype, default device and attention settings."""
    backends = torch.backends
    precisions = [
        backend.fp32_precision
        for backend in (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    ]
    modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    return precisions, modes, torch.get_default_dtype(), torch.get_default_device(), backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("state", TORCH_STATES)
def test_torch_state_is_reset_for_a_pass_and_restored(state, tiny_llama, tmp_path):
    with TORCH_STATES[state]():
        state_before = read_torch_state()
        with reset_torch_state():
            assert read_torch_state() == (["ieee"] * 4, (False,) * 3, torch.float32, torch.device("cpu"), False)
        outputs = graphicl.load(tiny_llama, profile="smoke", device="cpu", store=tmp_path).outputs(TOKEN_IDS)
        assert read_torch_state() == state_before
    np.testing.assert_allclose(outputs, compute_expected(build_tiny_model("llama"), TOKEN_IDS), atol=1e-4)


@pytest.mark.parametrize("state", ["tf32", "autocast", "bfloat16 by default"])
def test_car_ignores_the_torch_state(state):
    latents = np.ones((2, LATENT), dtype=np.float32)
    with TORCH_STATES[state]():
        frames = Car(0, "cpu").decode(latents)
    np.testing.assert_array_equal(frames, Car(0, "cpu").decode(latents))


def test_pullback_under_inference_mode_is_unchanged(tmp_path):
    concepts = ["apple", "bird", "car", "egg"]
    entities = ["house", "milk", "plane", "opera", "box", "sand", "sun", "rock"]
    answers = {entity: concepts[index % 4] for index, entity in enumerate(entities)}
    model = build_tiny_model("llama", hidden_size=128)
    tokenizer = build_word_tokenizer()
    for entity, answer in answers.items():
        entity_id, answer_id = tokenizer.convert_tokens_to_ids([entity, answer])
        model.model.embed_tokens.weight.data[entity_id] += 200 * model.lm_head.weight.data[answer_id]
    for component in (model, tokenizer):
        component.save_pretrained(tmp_path / "model")
    task = {"shape": "circle", "concepts": concepts, "templates": ["the {entity}", "code {entity}"], "answers": answers}
    options = {"profile": {"extends": "smoke", "tasks": {"toy": task}}, "device": "cpu"}
    expected = graphicl.load(tmp_path / "model", store=tmp_path / "first", **options).pullback("toy")
    with torch.inference_mode():
        actual = graphicl.load(tmp_path / "model", store=tmp_path / "second", **options).pullback("toy")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("change", ["global hook", "patched class"])
def test_patched_process_neither_reads_nor_writes_the_store(change, tiny_llama, tmp_path):
    model = build_tiny_model("llama")
    study = graphicl.load(tiny_llama, profile="smoke", device="cpu", store=tmp_path)
    unpatched_outputs = study.outputs(TOKEN_IDS)
    stored_files = set(tmp_path.rglob("*"))
    with MODEL_CHANGES[change](model):
        np.testing.assert_allclose(study.outputs(TOKEN_IDS), compute_expected(model, TOKEN_IDS), atol=1e-4)
        assert "so nothing is stored" in study.runner.protocol_deviations[0]
    np.testing.assert_array_equal(study.outputs(TOKEN_IDS), unpatched_outputs)
    assert (set(tmp_path.rglob("*")), study.runner.cost.prompts) == (stored_files, 0)


def test_mutating_a_result_does_not_affect_later_results(shared_store):
    study = graphicl.load("reference:believer", profile="smoke", store=shared_store)
    accessors = [
        lambda: study.learning()["accuracy"],
        lambda: study.geometry()[0].structureless.sums,
        lambda: study.belief_fits("disjoint").table["accuracy"],
    ]
    expected = [np.array(accessor()) for accessor in accessors]
    for table in (study.learning(), study.belief_fits("disjoint").table):
        table["accuracy"] *= 100
    study.geometry()[0].structureless.sums[:] = 0
    study.geometry().clear()
    for accessor, expected_values in zip(accessors, expected, strict=True):
        np.testing.assert_array_equal(accessor(), expected_values)


def test_claim_that_mutates_a_fixture_does_not_affect_later_claims(check, pytester):
    source = """
@claim("made.accuracy", control="reference:copier")
@pytest.mark.parametrize("repetition", [1, 2])
def test_accuracy(learning, repetition, expect):
    learning["accuracy"] += 5
    expect(near(learning["accuracy"].mean()), Above(0))
"""
    check(source).assert_outcomes(passed=2)
    first_estimates, second_estimates = (
        (result["estimate"], result["control"]["estimate"]) for result in read_reports(pytester)[0]["claims"]
    )
    assert first_estimates == second_estimates
