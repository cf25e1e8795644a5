"""The papers' use of the public interface, the graph task's public parts, and the chat prefix of built-in prompts."""

import ast

import numpy as np
import pytest

import graphicl
from graphicl.edits import Zero
from graphicl.errors import SetupError
from graphicl.graph_task import GRID, GraphTask, compute_dirichlet_energy, sample_pure_walk
from graphicl.models import INDUCTION
from tests.helpers.forward_passes import load_eager_model
from tests.helpers.hooked_passes import run_hooked_pass
from tests.helpers.models import save_tiny_model
from tests.helpers.paths import ROOT
from tests.helpers.variations import build_chat_tokenizer

CHAT_PROFILE = {"extends": "smoke", "prompt_format": {"chat": True, "instruction": "apple bird"}}


def test_papers_never_reach_the_runner_through_a_study():
    """import-linter sees imports, but not attributes."""
    private_names = {"runner", "loaded_engine", "run_spec", "run_variants"}
    paths = [*(ROOT / "graphicl/papers").rglob("*.py"), *(ROOT / "claims").rglob("*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    attribute_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert "measure" in attribute_names
    assert not attribute_names & private_names


@pytest.mark.parametrize("edits", [[], [Zero(0, "all", "mlp"), Zero(1, -3)]], ids=["unedited", "edited"])
def test_graph_task_measurements_match_a_hooked_pass(edits, tiny_llama, shared_store):
    study = graphicl.load(tiny_llama, profile="smoke", device="cpu", store=shared_store)
    task = GraphTask(study)
    labelling = task.sample_labelling(1)
    walk = sample_pure_walk(labelling, GRID, 300, study.random("walk"))
    model = load_eager_model(tiny_llama)
    outputs, (states,) = run_hooked_pass(model, task.build_prompt(walk).ids.tolist(), edits, recorded=[(2, "residual")])
    words = walk.words[-250:]
    expected_accuracy = (np.exp(outputs[-250:, task.tokens]) * labelling.edges[GRID, words]).sum(axis=1)
    expected_means = np.array([states[-250:][words == word].mean(axis=0) for word in range(16)])
    means = task.measure_class_means([walk], 250, 2, edits)
    np.testing.assert_allclose(task.measure_accuracy([walk], 250, edits)[0], expected_accuracy, atol=1e-5)
    np.testing.assert_allclose(means, expected_means, atol=1e-4)
    laplacian = np.diag(labelling.edges[GRID].sum(axis=1)) - labelling.edges[GRID]
    assert compute_dirichlet_energy(means, labelling.edges[GRID]) == pytest.approx(
        np.trace(means.T @ laplacian @ means)
    )
    with pytest.raises(SetupError, match="`window` is 301"):
        task.measure_accuracy([walk], 301)


def test_chat_profile_puts_walks_in_the_assistants_reply(tmp_path):
    tokenizer = build_chat_tokenizer()
    directory = save_tiny_model("llama", tmp_path / "model", tokenizer, max_position_embeddings=64)
    study = graphicl.load(directory, profile=CHAT_PROFILE, device="cpu", store=tmp_path)
    messages = [{"role": "user", "content": "apple bird"}]
    prefix = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    task = GraphTask(study)
    walk = sample_pure_walk(task.sample_labelling(0), GRID, 5, study.random("walk"))
    assert task.build_prompt(walk).ids.tolist() == [*prefix, *task.tokens[walk.words]]
    assert study.model.tokenizer.get_vocab() == tokenizer.get_vocab()
    assert study.profile.max_prompt_length == 64 - len(prefix)
    assert np.isfinite(study.patching()["edited"]).all()
    assert study.create_control(INDUCTION).chat_prefix == ()


def test_chat_profile_rejects_a_model_without_a_template(tiny_llama, tmp_path):
    with pytest.raises(SetupError, match=r"`prompt_format\.chat`.*has no chat template"):
        graphicl.load(tiny_llama, profile=CHAT_PROFILE, device="cpu", store=tmp_path)
