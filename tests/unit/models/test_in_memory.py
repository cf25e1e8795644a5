"""Tests of models that the caller has already loaded, and of `graphicl.check`."""

import numpy as np
import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32, extract_model_from_parallel

import graphicl
from graphicl.edits import Add
from graphicl.errors import SetupError
from graphicl.report.schema import Report
from tests.helpers.forward_passes import compute_expected
from tests.helpers.models import build_tiny_model, build_word_tokenizer, save_tiny_model
from tests.helpers.variations import MODEL_CHANGES


def load_study(model, store):
    """Return a smoke study of the in-memory `model` on the CPU, with the word-level tokenizer."""
    return graphicl.load(model, tokenizer=build_word_tokenizer(), profile="smoke", device="cpu", store=store)


def snapshot_model_state(model):
    """Return what a study must not change: modes, hooks, weights, gradients, config and the RNG state."""
    modules = [
        (module.training, len(module._forward_hooks), len(module._forward_pre_hooks), sorted(vars(module)))
        for module in model.modules()
    ]
    weights = [
        (weight.requires_grad, weight.data_ptr(), weight.tolist(), weight.grad is None or weight.grad.tolist())
        for weight in model.parameters()
    ]
    return modules, weights, model.config._attn_implementation, model.config.to_dict(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "lfm2"])
@pytest.mark.slow
def test_model_in_training_mode_matches_its_checkpoint_and_is_not_modified(architecture, tmp_path):
    directory = save_tiny_model(architecture, tmp_path / "saved")
    checkpoint_study = graphicl.load(directory, profile="smoke", device="cpu", store=tmp_path)
    model = build_tiny_model(architecture).train()
    model.get_input_embeddings().eval().requires_grad_(False)
    token_ids = torch.arange(3, 20)[None]
    model(token_ids, labels=token_ids).loss.backward()
    state_before = snapshot_model_state(model)
    study = load_study(model, tmp_path)
    actual_tables = [study.patching(), study.steering(), study.learning()]
    assert snapshot_model_state(model) == state_before
    expected_tables = [checkpoint_study.patching(), checkpoint_study.steering(), checkpoint_study.learning()]
    for actual, expected in zip(actual_tables, expected_tables, strict=True):
        np.testing.assert_allclose(actual.select_dtypes("float"), expected.select_dtypes("float"), atol=1e-4)


def run_optimiser_step(model):
    """Update the weights of `model` in place with one SGD step."""
    token_ids = torch.arange(3, 20)[None]
    model(token_ids, labels=token_ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


PERMANENT_CHANGES = {
    "an optimiser's step": run_optimiser_step,
    "an edit through .data": lambda model: model.model.layers[1].self_attn.o_proj.weight.data[:, :8].zero_(),
    "the head": lambda model: model.lm_head.weight.data.mul_(2),
    "a hook": lambda model: model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 0 * output),
}


@pytest.mark.parametrize("change", PERMANENT_CHANGES)
def test_modified_model_is_measured_again(change, tmp_path):
    model = build_tiny_model("llama")
    study = load_study(model, tmp_path / "store")
    accuracy_before = study.learning()["accuracy"]
    PERMANENT_CHANGES[change](model)
    accuracy_after = study.learning()["accuracy"]
    assert not np.allclose(accuracy_after, accuracy_before)
    np.testing.assert_allclose(accuracy_after, load_study(model, tmp_path / "empty").learning()["accuracy"], atol=1e-6)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("change", [change for change in MODEL_CHANGES if change != "none"])
@pytest.mark.slow
def test_outputs_and_edits_follow_a_change_and_its_removal(change, tmp_path):
    model = build_tiny_model("llama")
    study = load_study(model, tmp_path)
    token_ids = [[1, 5, 9, 7, 5, 12]]
    unchanged_outputs = study.outputs(token_ids, positions=[2, -1])
    with MODEL_CHANGES[change](model):
        expected = compute_expected(model, token_ids, [2, -1])
        np.testing.assert_allclose(study.outputs(token_ids, positions=[2, -1]), expected, atol=1e-4)
        edits = [Add(0, np.zeros(32), position) for position in (1, 2, 5)]
        np.testing.assert_allclose(
            study.edited(token_ids, edits, positions=[2, -1])[0], expected.repeat(3, 0), atol=1e-4
        )
    assert np.abs(expected - unchanged_outputs).max() > 0.1
    np.testing.assert_allclose(study.outputs(token_ids, positions=[2, -1]), unchanged_outputs, atol=1e-5)


def test_hook_that_fits_only_the_callers_prompt_is_measured(tmp_path):
    model = build_tiny_model("llama")
    shifts = torch.randn(1, 6, 32)
    token_ids = [[1, 5, 9, 7, 5, 12]]
    model.model.layers[1].register_forward_hook(lambda _, __, hidden: hidden + shifts)
    study = load_study(model, tmp_path)
    np.testing.assert_allclose(study.outputs(token_ids), compute_expected(model, token_ids), atol=1e-4)
    with pytest.raises(RuntimeError, match="must match the size"):
        study.outputs([[1, 5]])


def test_model_from_mixed_precision_gives_float32_once_unwrapped(tmp_path):
    model = build_tiny_model("llama")
    token_ids = [[1, 5, 9, 7, 5, 12]]
    study = load_study(model, tmp_path)
    expected = compute_expected(model, token_ids)
    # Wrap `forward` as Accelerator.prepare does, without setting its process-wide state.
    model._original_forward = model.forward
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert np.abs(study.outputs(token_ids) - expected).max() > 1e-3
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    np.testing.assert_allclose(study.outputs(token_ids), expected, atol=1e-4)


def test_python_api_gives_the_same_estimates_as_pytest(check, pytester, tiny_llama, shared_store):
    check_result = graphicl.check(load_study(build_tiny_model("llama"), shared_store), "behaviour.learns-graph")
    check("from graphicl.claims.graph_learning.test_behaviour import *", "-k", "behaviour.learns-graph")
    (path,) = pytester.path.glob("reports/runs/*/report.json")
    expected = {result.label: result.estimate for result in Report.read(path).claims}
    assert len(expected) == 2
    assert check_result.table["estimate"].to_dict() == pytest.approx(expected, abs=1e-5)
    for rendered_text in (
        repr(check_result),
        check_result._repr_html_(),
        (check_result.save("mine") / "report.md").read_text(),
    ):
        assert "behaviour.learns-graph" in rendered_text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: graphicl.load(model), "tokenizer="),
        (
            lambda model: graphicl.load(model.model, tokenizer=build_word_tokenizer()),
            "not a language model with a head",
        ),
        (lambda model: graphicl.load(model, dtype="bfloat16"), "run as it is"),
        (lambda model: graphicl.check(graphicl.load("reference:copier"), "pathcing"), "nearest ids are patching."),
        (lambda model: graphicl.check(model), "`study` is a LlamaForCausalLM"),
        (lambda model: graphicl.check(graphicl.load("reference:copier"), [3]), r"`claims` is \[3\]"),
        (lambda model: graphicl.load(model, tokenizer=3), "`tokenizer` is a int"),
        (lambda model: graphicl.load(model, seed="1"), "`seed` is '1'"),
        (lambda model: graphicl.load(model, profile=3), "`profile` is 3"),
        (lambda model: graphicl.load(model, store=""), "`store` is ''"),
        (lambda model: graphicl.load(model, dtype=torch.bfloat16), "run as it is"),
    ],
)
def test_invalid_argument_raises_setup_error(call, message):
    with pytest.raises(SetupError, match=message):
        call(build_tiny_model("llama"))
