"""The forms of a study's arguments, and the memory that a large request takes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import graphicl
from graphicl.edits import Add
from graphicl.errors import SetupError
from graphicl.execution import requests
from graphicl.execution.settings import SMALL_MODEL
from tests.helpers.forward_passes import compute_expected
from tests.helpers.models import build_tiny_model, save_tiny_model
from tests.helpers.paths import ROOT
from tests.helpers.variations import INPUT_FORMS, build_chat_tokenizer

TEXTS = ["apple bird car egg the", "house the"]


def load_study(model, store, **options):
    return graphicl.load(model, profile="smoke", device="cpu", store=store, **options)


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_each_prompt_form_matches_a_plain_forward_pass(form, tmp_path):
    model = build_tiny_model("gpt2")
    tokenizer = build_chat_tokenizer()
    study = load_study(model, tmp_path, tokenizer=tokenizer)
    outputs = study.outputs(INPUT_FORMS[form](tokenizer, TEXTS), positions=[1, -1])
    np.testing.assert_allclose(outputs, compute_expected(model, tokenizer(TEXTS)["input_ids"], [1, -1]), atol=1e-4)


def test_single_prompt_is_accepted_without_a_list(tmp_path):
    tokenizer = build_chat_tokenizer()
    study = load_study(build_tiny_model("llama"), tmp_path, tokenizer=tokenizer)
    ids = tokenizer.encode("apple the")
    messages = [{"role": "user", "content": "apple"}]
    for prompt in (
        ids,
        torch.tensor(ids),
        tokenizer("apple the"),
        messages,
        tokenizer.apply_chat_template(messages, add_generation_prompt=True),
    ):
        np.testing.assert_array_equal(study.outputs(prompt), study.outputs(["apple the"]))


def test_tensors_of_any_dtype_equal_lists(tiny_llama, shared_store):
    study = load_study(tiny_llama, shared_store)
    vector = torch.arange(32).bfloat16().requires_grad_()
    edit = Add(torch.tensor(1), vector, torch.tensor(-2, dtype=torch.int8))
    actual = study.edited(torch.tensor([[3, 4, 5]], dtype=torch.uint8), edit, torch.tensor([7, 8]), torch.tensor(-1))
    np.testing.assert_array_equal(actual, study.edited([[3, 4, 5]], [Add(1, list(range(32)), -2)], [7, 8]))


@pytest.fixture(scope="module")
def byte_level_study(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer, and that tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    root = tmp_path_factory.mktemp("bytes")
    model_directory = save_tiny_model("llama", root / "model", tokenizer, vocab_size=len(tokenizer))
    return load_study(model_directory, root), tokenizer


@pytest.mark.parametrize(
    ("prompt", "word", "continuation"),
    [
        ("The answer is", "Yes", " Yes"),
        ("Answer:\n", "Yes", "Yes"),
        ("Answer:\n", " Yes", " Yes"),
        ("Answer: (", "A", "A"),
        ('He said "', "Yes", "Yes"),
        ('He said "no"', "and", " and"),
        ("<|im_start|>", "user", "user"),
        ("The end", ".", "."),
        ("The end", "\n", "\n"),
        ("The end", "<|im_end|>", "<|im_end|>"),
    ],
)
def test_word_is_the_token_that_continues_the_prompt(prompt, word, continuation, byte_level_study):
    study, tokenizer = byte_level_study
    np.testing.assert_array_equal(
        study.outputs(prompt, [word, 5]), study.outputs(prompt, [*tokenizer.encode(continuation), 5])
    )


def test_word_is_encoded_for_each_position(byte_level_study):
    study, tokenizer = byte_level_study
    expected = study.outputs("Answer:\n", tokenizer.encode(" Yes") + tokenizer.encode("Yes"), [-2, -1])[0].diagonal()
    np.testing.assert_allclose(study.outputs("Answer:\n", "Yes", [-2, -1])[0, :, 0], expected, atol=1e-5)
    edited = study.edited("Answer:\n", [Add(0, np.zeros(32))], "Yes", [-2, -1])
    np.testing.assert_allclose(edited[0, 0, :, 0], expected, atol=1e-4)


@pytest.mark.parametrize("engine", ["replay", "cache", "full-passes"])
def test_zero_edit_changes_nothing_where_rotary_frequencies_depend_on_length(engine, tmp_path):
    limit = {"original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, **limit}
    study = load_study(
        save_tiny_model("phi3", tmp_path / "model", rope_parameters=rope, **limit), tmp_path, engine=engine
    )
    for length, edit_position, output_position in ((100, 20, 30), (100, 30, 30), (65, 64, 64)):
        prompts = [([1, 5, 9, 7, 12] * 20)[:length]]
        edited = study.edited(prompts, [Add(1, np.zeros(32), edit_position)], positions=output_position)
        np.testing.assert_allclose(edited[:, 0], study.outputs(prompts, positions=output_position), atol=1e-4)


@pytest.mark.parametrize("prompt_count", [1, 3, 20])
def test_tiled_result_equals_untiled_result(prompt_count, tiny_llama, tmp_path, monkeypatch):
    prompts = np.random.default_rng(0).integers(3, 40, (prompt_count, 12))
    edits = [Add(block, np.ones(32), 3 + block) for block in range(4)]

    def measure_all(store):
        study = load_study(tiny_llama, store)
        return [
            study.edited(prompts, edits[:2], positions=range(12)),
            study.states(prompts, range(4), range(12)),
            study.states(prompts, range(4), [1, 2], weights=[1, -1]),
            study.outputs(prompts, positions=range(12)),
            study.edited(prompts, edits),
        ]

    expected = measure_all(tmp_path / "untiled")
    monkeypatch.setattr(requests, "_MIN_TILE_BYTES", 1)
    for tiled, untiled in zip(measure_all(tmp_path / "tiled"), expected, strict=True):
        np.testing.assert_allclose(tiled, untiled, atol=1e-4)


def test_each_prompt_is_read_at_its_own_positions(tiny_llama, shared_store):
    prompts = np.random.default_rng(0).integers(3, 40, (24, 12))
    positions = np.arange(24)[:, None] % 12
    study = load_study(tiny_llama, shared_store)
    expected = np.take_along_axis(study.outputs(prompts, positions=range(12)), positions[..., None], axis=1)
    np.testing.assert_allclose(study.outputs(prompts, positions=positions), expected, atol=1e-4)


def test_result_larger_than_memory_is_rejected_before_measuring(byte_level_study):
    study, _ = byte_level_study
    prompts = np.full((4000, 500), 5)
    prompt_count = study.cost.prompts
    with pytest.raises(SetupError, match=r"take 393\.2 GB, as 4,000 × 500 × 49,152 .* Narrow `tokens` or `prompts`"):
        study.outputs(prompts, positions=range(500))
    assert study.cost.prompts == prompt_count


PEAK_MEMORY_SCRIPT = """
import sys, threading, time
from pathlib import Path
import numpy as np
import psutil
import graphicl
from graphicl.edits import Add
from tests.helpers.models import build_tiny_model, build_word_tokenizer

def sample_memory():
    while True:
        samples.append(process.memory_info().rss)
        time.sleep(0.002)

process = psutil.Process()
samples = []
threading.Thread(target=sample_memory, daemon=True).start()
root = Path(sys.argv[1])
model = build_tiny_model("llama", vocab_size=49_152, max_position_embeddings=2048)
model.save_pretrained(root / "model")
build_word_tokenizer().save_pretrained(root / "model")
ids = np.random.default_rng(0).integers(3, 999, 1280)
for source in (root / "model", model):
    study = graphicl.load(source, tokenizer=str(root / "model"), profile="smoke", device="cpu", store=root / "store")
    study.edited([[3, 4]], [Add(0, np.ones(32))])
    for measure in (
        lambda: study.outputs(ids.reshape(80, 16), positions=range(16)),
        lambda: study.outputs(ids, positions=range(1280)),
        lambda: study.edited(ids[:16], [Add(0, np.full(32, alpha), 0) for alpha in range(80)], positions=range(16)),
    ):
        samples = [process.memory_info().rss]
        result_bytes = measure().nbytes
        print((max(samples) - samples[0]) / result_bytes)
"""


@pytest.mark.slow
def test_peak_memory_is_under_twice_the_result_size(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path], cwd=ROOT, text=True)
    ratios = list(map(float, output.split()))
    assert len(ratios) == 6
    assert max(ratios) < 2
