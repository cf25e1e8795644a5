import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import graphicl
from graphicl.errors import SetupError
from graphicl.execution.settings import SMALL_MODEL
from graphicl.models import resolve_model_info
from graphicl.models.engines import selection
from graphicl.models.loading import locations
from tests.helpers.mock_hub import serve_mock_hub
from tests.helpers.models import build_tiny_model, build_word_tokenizer, save_tiny_model
from tests.helpers.paths import ROOT


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("gated", "needs a token"),
        ("old@step1", "no such revision"),
        ("expired", "token has expired"),
        ("busy", "limiting requests"),
        ("down", "the hub is down"),
    ],
)
def test_hub_error_message_names_the_cause(hub, name, message):
    hub()
    with pytest.raises(SetupError, match=message):
        resolve_model_info(f"owner/{name}")


def test_offline_mode_loads_cached_model_and_rejects_uncached_models(hub, tiny_llama, monkeypatch):
    hub(complete=tiny_llama, partial=tiny_llama)
    resolve_model_info("owner/complete").load(20)
    resolve_model_info("owner/partial")  # Downloads the config and the tokenizer, but no weights.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model_info("owner/complete").load(20).name == "replay"
    for name in ("partial", "uncached"):
        with pytest.raises(SetupError, match="HF_HUB_OFFLINE"):
            resolve_model_info(f"owner/{name}").load(20)


@pytest.mark.slow
def test_inaccessible_model_ends_the_run_with_one_message(tmp_path):
    with serve_mock_hub() as server:
        environment = os.environ | {"HF_ENDPOINT": server.address, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        command = [sys.executable, "-m", "pytest", "claims", "-m", "gpu", "--model=owner/gated"]
        process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert output.count("needs a token") == 1
    assert "Traceback" not in output
    assert "skipped" not in output


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("bert", "is an encoder "), ("t5", "is an encoder-decoder"), ("vit", "not a language model")],
)
def test_non_decoder_is_rejected(model_type, message, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=message):
        resolve_model_info(str(tmp_path))


@pytest.fixture
def model_directory(tiny_llama, tmp_path):
    """Return a copy of the tiny Llama checkpoint that the test may modify."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


def test_checkpoint_with_missing_weights_is_rejected(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, model_directory / "incomplete.safetensors")
    (model_directory / "incomplete.safetensors").replace(model_directory / "model.safetensors")
    with pytest.raises(SetupError, match="lacks 1 weights"):
        resolve_model_info(str(model_directory)).load(20)


def measure_accuracy(model, store, **options):
    """Return the accuracy column of the smoke profile's learning table, as an array."""
    return graphicl.load(model, profile="smoke", device="cpu", store=store, **options).learning()["accuracy"].to_numpy()


def test_pickled_weights_match_safetensors(model_directory, tiny_llama, tmp_path):
    torch.save(load_file(model_directory / "model.safetensors"), model_directory / "pytorch_model.bin")
    (model_directory / "model.safetensors").unlink()
    np.testing.assert_allclose(
        measure_accuracy(model_directory, tmp_path), measure_accuracy(tiny_llama, tmp_path), atol=1e-6
    )


def test_pickle_that_would_run_code_is_rejected(model_directory):
    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(model_directory / "ran"),)

    torch.save(
        load_file(model_directory / "model.safetensors") | {"extra": CreatesDirectoryOnLoad()},
        model_directory / "pytorch_model.bin",
    )
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(SetupError, match="could run code"):
        resolve_model_info(str(model_directory)).load(20)
    assert not (model_directory / "ran").exists()


def create_extra_weight_corruption(name):
    """Return a function that adds the tensor `name` to the checkpoint in a directory."""

    def add_extra_weight(directory):
        save_file(load_file(directory / "model.safetensors") | {name: torch.ones(1)}, directory / "extended")
        (directory / "extended").replace(directory / "model.safetensors")

    return add_extra_weight


def add_conflicting_shards(directory):
    """Save a sharded and a single-file checkpoint with different weights in `directory`."""
    build_tiny_model("llama", seed=1).save_pretrained(directory, max_shard_size="50KB")
    save_file(build_tiny_model("llama").state_dict(), directory / "model.safetensors")


CORRUPTIONS_BY_MESSAGE = {
    "two sets of weights, model.safetensors and model.safetensors.index": add_conflicting_shards,
    "two sets of weights, model.safetensors and pytorch_model.bin": lambda directory: torch.save(
        build_tiny_model("llama", seed=1).state_dict(), directory / "pytorch_model.bin"
    ),
    "git lfs pull": lambda directory: (directory / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec"
    ),
    "truncated": lambda directory: os.truncate(directory / "model.safetensors", 9000),
    "has no weights": lambda directory: (directory / "model.safetensors").unlink(),
    "does not apply its quantization": create_extra_weight_corruption("model.layers.0.mlp.up_proj.weight_scale"),
    "left out, such as score.weight": create_extra_weight_corruption("score.weight"),
    "--tokenizer=": lambda directory: [path.unlink() for path in directory.glob("tokenizer*")],
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_corrupt_directory_is_rejected_with_the_cause(model_directory, message):
    CORRUPTIONS_BY_MESSAGE[message](model_directory)
    with pytest.raises(SetupError, match=message):
        resolve_model_info(str(model_directory)).load(20)


@pytest.mark.parametrize("message", [message for message in CORRUPTIONS_BY_MESSAGE if "lfs" not in message])
def test_corrupt_hub_repository_is_rejected_with_the_cause(model_directory, hub, message):
    CORRUPTIONS_BY_MESSAGE[message](model_directory)
    hub(corrupt=model_directory)
    with pytest.raises(SetupError, match=message):
        resolve_model_info("owner/corrupt").load(20)


@pytest.mark.parametrize(("is_mirror", "status"), [(False, 503), (True, 429)])
def test_cached_model_loads_during_an_outage(is_mirror, status, hub, tiny_llama):
    server = hub(complete=tiny_llama)
    server.is_mirror = is_mirror
    resolve_model_info("owner/complete").load(20)
    server.error_status = status
    assert resolve_model_info("owner/complete").load(20).name == "replay"


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_weights_saved_from_a_wrapper_are_loaded(prefix, model_directory, tiny_llama, tmp_path):
    weights = load_file(tiny_llama / "model.safetensors")
    save_file({prefix + name: tensor for name, tensor in weights.items()}, model_directory / "model.safetensors")
    np.testing.assert_allclose(
        measure_accuracy(model_directory, tmp_path), measure_accuracy(tiny_llama, tmp_path), atol=1e-6
    )


@pytest.mark.parametrize(("name", "message"), [("q4.gguf", "is a GGUF file"), ("config.json", "Give the directory")])
def test_file_path_as_model_is_rejected(name, message, tmp_path):
    (tmp_path / name).write_bytes(b"GGUF")
    with pytest.raises(SetupError, match=message):
        resolve_model_info(str(tmp_path / name))


def test_bos_outside_the_embedding_is_omitted(tmp_path):
    tokenizer = build_word_tokenizer(bos=False)
    row_count = len(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>"})
    study = graphicl.load(
        save_tiny_model("gpt2", tmp_path / "model", tokenizer, vocab_size=row_count), profile="smoke", store=tmp_path
    )
    assert (study.model.start_or_bos, len(study.learning())) == ((), 8)
    assert "is outside the model's embedding" in study.runner.protocol_deviations[0]


def test_tokenizer_loads_from_another_directory(model_directory, tiny_llama, tmp_path):
    CORRUPTIONS_BY_MESSAGE["--tokenizer="](model_directory)
    np.testing.assert_allclose(
        measure_accuracy(model_directory, tmp_path, tokenizer=tiny_llama),
        measure_accuracy(tiny_llama, tmp_path),
        atol=1e-6,
    )


def test_fp8_weights_are_dequantized_and_reported(tmp_path):
    model = build_tiny_model("llama")
    fp8_weights = {}
    for name, weight in model.state_dict().items():
        fp8_weights[name] = weight.clone()
        if name.endswith("proj.weight"):
            scale = weight.abs().max() / 448
            block_scales = scale.repeat(weight.shape[0] // 16, weight.shape[1] // 16)
            fp8_weights |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": block_scales}
            weight.copy_(fp8_weights[name].float() * scale)
    for component in (model, build_word_tokenizer()):
        for name in ("plain", "fp8"):
            component.save_pretrained(tmp_path / name)
    save_file(fp8_weights, tmp_path / "fp8/model.safetensors")
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.config.save_pretrained(tmp_path / "fp8")
    np.testing.assert_allclose(
        measure_accuracy(tmp_path / "fp8", tmp_path), measure_accuracy(tmp_path / "plain", tmp_path), atol=1e-5
    )
    study = graphicl.load(tmp_path / "fp8", profile="smoke", device="cpu", store=tmp_path)
    check_result = graphicl.check(study, "behaviour.learns-graph")
    assert check_result.report.subject.quantization == "fp8"
    assert "quantized (fp8), and were dequantized to float32" in (check_result.save(tmp_path) / "report.md").read_text()


def test_unrelated_files_and_moving_the_directory_keep_the_revision(model_directory, tmp_path):
    original = graphicl.load(model_directory, profile="smoke", store=tmp_path / "store")
    original.learning()
    (model_directory / "notes.md").write_text("Step 500.")
    (model_directory / "trainer_state.json").write_text("{}")
    moved = graphicl.load(shutil.move(model_directory, tmp_path / "moved"), profile="smoke", store=tmp_path / "store")
    moved.learning()
    assert (original.runner.cost.prompts > 0, moved.runner.cost.prompts) == (True, 0)
    assert moved.model.revision == original.model.revision
    assert moved.model.revision.startswith("sha256:")


def test_large_file_hash_is_cached_until_the_file_changes(model_directory, tmp_path, monkeypatch):
    hashed_paths = []
    original_file_digest = hashlib.file_digest

    def record_file_digest(file, algorithm):
        """Record the path of `file`, and return its digest."""
        hashed_paths.append(file.name)
        return original_file_digest(file, algorithm)

    monkeypatch.setattr(locations, "_HASH_CACHE_THRESHOLD_BYTES", 50_000)
    monkeypatch.setattr(hashlib, "file_digest", record_file_digest)
    revisions = [graphicl.load(model_directory, store=tmp_path / "store").model.revision for _ in range(2)]
    assert sum(name.endswith("model.safetensors") for name in hashed_paths) == 1
    save_tiny_model("llama", model_directory, seed=1)
    assert revisions[0] == revisions[1] != graphicl.load(model_directory, store=tmp_path / "store").model.revision


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="an MPS device is available")
@pytest.mark.parametrize(("device", "message"), [("mps", "sees 0 MPS devices"), ("gpu", "no device 'gpu'")])
def test_unavailable_device_is_rejected(tiny_llama, device, message):
    with pytest.raises(SetupError, match=message):
        resolve_model_info(str(tiny_llama), device=device)


def test_remote_code_is_not_run(model_directory):
    (model_directory / "custom.py").write_text(f"open({str(model_directory / 'ran')!r}, 'w')")
    (model_directory / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    with pytest.raises(SetupError, match="remote code"):
        resolve_model_info(str(model_directory))
    assert not (model_directory / "ran").exists()


def test_lengths_are_truncated_to_max_sequence_length(tmp_path):
    study = graphicl.load(
        str(save_tiny_model("gpt2", tmp_path, max_position_embeddings=200)), profile="smoke", store=tmp_path / "store"
    )
    assert study.runner.protocol_deviations == [
        "learning.length: 250 cut to 199",
        "geometry.lengths: 200, 210 cut to 199",
        "surfaces.length: 200 cut to 199",
    ]
    assert study.geometry()[0].max_length == 199


def test_replay_engine_supports_and_preserves_accelerate_hooks(tiny_llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)
    for module in [*model.model.layers, model.lm_head]:
        add_hook_to_module(module, AlignDevicesHook(execution_device="cpu"))
    original_forwards = [module.forward for module in model.model.layers]
    assert selection.start_engine(model, None, "replay", 100).name == "replay"
    assert [module.forward for module in model.model.layers] == original_forwards


@pytest.mark.network
def test_hub_revision_resolves_to_its_commit():
    latest_commit = resolve_model_info(SMALL_MODEL).revision
    assert (
        resolve_model_info(f"{SMALL_MODEL}@{latest_commit}").revision
        == resolve_model_info(f"{SMALL_MODEL}@main").revision
        == latest_commit
    )
    assert len(latest_commit) == 40


@pytest.mark.parametrize(
    ("template", "expected_start", "expected_start_or_bos"),
    [("$A", [], [1]), ("<s> $A", [1], [1]), ("<unk> <s> $A <s>", [0, 1], [0, 1])],
)
def test_start_tokens_follow_the_tokenizer_template(template, expected_start, expected_start_or_bos, tmp_path):
    tokenizer = build_word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<unk>", 0), ("<s>", 1)])
    info = resolve_model_info(str(save_tiny_model("llama", tmp_path, tokenizer)))
    assert (list(info.start_tokens), list(info.start_or_bos)) == (expected_start, expected_start_or_bos)
