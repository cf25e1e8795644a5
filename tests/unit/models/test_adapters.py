"""An adapter must give the same outputs as peft's own model."""

import copy
import shutil

import numpy as np
import peft
import pytest

import graphicl
from graphicl.errors import SetupError
from graphicl.models.loading import adapters
from tests.helpers.forward_passes import compute_expected, save_checkpoint
from tests.helpers.models import build_tiny_model, build_word_tokenizer

LORA_OPTIONS = {"target_modules": ["v_proj", "down_proj"], "r": 4, "init_lora_weights": False}
ADAPTER_CONFIGS = {
    "lora": peft.LoraConfig(**LORA_OPTIONS),
    "dora with its own head": peft.LoraConfig(**LORA_OPTIONS, use_dora=True, modules_to_save=["lm_head"]),
    "ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
}


def measure_patching(model, store, **options):
    """Return the float columns of the smoke profile's patching table, as an array."""
    table = graphicl.load(model, profile="smoke", device="cpu", store=store, **options).patching()
    return table.select_dtypes("float").to_numpy()


def build_adapted_model(base_name, kind="lora"):
    """Return a tiny Llama with the adapter `ADAPTER_CONFIGS[kind]`, whose base model is named `base_name`."""
    model = build_tiny_model("llama")
    model.name_or_path = str(base_name)
    model = peft.get_peft_model(model, copy.deepcopy(ADAPTER_CONFIGS[kind]))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data *= 1.5
    return model


def measure_merged_patching(model, directory):
    """Save `model` under `directory` with its adapter merged, and return its `measure_patching`."""
    for component in (copy.deepcopy(model).merge_and_unload(), build_word_tokenizer()):
        component.save_pretrained(directory / "merged")
    return measure_patching(directory / "merged", directory)


@pytest.mark.parametrize("kind", ADAPTER_CONFIGS)
@pytest.mark.slow
def test_adapter_matches_merged_model_when_saved_alone_with_base_or_in_memory(kind, tiny_llama, tmp_path):
    model = build_adapted_model(tiny_llama, kind)
    expected = measure_merged_patching(model, tmp_path)
    assert not np.allclose(measure_patching(tiny_llama, tmp_path), expected, atol=1e-2, equal_nan=True)
    model.save_pretrained(tmp_path / "alone")
    model.peft_config["default"].base_model_name_or_path = "/nonexistent"
    model.save_pretrained(shutil.copytree(tiny_llama, tmp_path / "beside"))
    for source in (tmp_path / "alone", tmp_path / "beside", model):
        np.testing.assert_allclose(measure_patching(source, tmp_path, tokenizer=tiny_llama), expected, atol=1e-4)


def test_adapter_and_base_model_load_from_the_hub(hub, tiny_llama, tmp_path):
    hub(base=tiny_llama, adapter=tmp_path / "adapter")
    model = build_adapted_model("owner/base")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    np.testing.assert_allclose(
        measure_patching("owner/adapter", tmp_path), measure_merged_patching(model, tmp_path), atol=1e-4
    )


def test_disabled_in_memory_adapter_gives_base_model_results(tiny_llama, tmp_path):
    model = build_adapted_model(tiny_llama)
    study = graphicl.load(model, profile="smoke", store=tmp_path)
    enabled_accuracy = study.learning()["accuracy"]
    with model.disable_adapter():
        disabled_accuracy = study.learning()["accuracy"]
    base_accuracy = graphicl.load(tiny_llama, profile="smoke", store=tmp_path).learning()["accuracy"]
    np.testing.assert_allclose(disabled_accuracy, base_accuracy, rtol=1e-4)
    assert not np.allclose(enabled_accuracy, disabled_accuracy)


def test_adapter_for_a_deeper_model_is_rejected(tiny_llama, tmp_path):
    model = peft.get_peft_model(build_tiny_model("llama", num_hidden_layers=5), copy.deepcopy(ADAPTER_CONFIGS["lora"]))
    model.peft_config["default"].base_model_name_or_path = str(tiny_llama)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SetupError, match=r"would be left out, such as .*layers\.4"):
        measure_patching(tmp_path / "adapter", tmp_path)


def test_prompt_tuning_adapter_is_rejected(tiny_llama, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(build_tiny_model("llama"), config)
    model.peft_config["default"].base_model_name_or_path = str(tiny_llama)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SetupError, match="acts through the prompt"):
        measure_patching(tmp_path / "adapter", tmp_path)


def test_missing_peft_error_gives_install_command(tiny_llama, tmp_path, monkeypatch):
    build_adapted_model(tiny_llama).save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match="pip install peft"):
        measure_patching(tmp_path / "adapter", tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("adapter_name", "is_tied", "vocabulary_size", "saves_embeddings"),
    [
        ("on the head", True, 256, "auto"),
        ("on the embedding", True, 256, "auto"),
        ("saved embedding and head", False, 264, "auto"),
        ("saved embedding and head", False, 256, True),
        ("plain", True, 200, "auto"),
        ("trainable tokens", True, 256, True),
        ("replicated layers", False, 256, "auto"),
    ],
)
def test_adapter_equals_the_unmerged_model(adapter_name, is_tied, vocabulary_size, saves_embeddings, tmp_path):
    directory, model = save_checkpoint(
        tmp_path, "llama", is_tied, adapter_name, vocabulary_size, save_embedding_layers=saves_embeddings
    )
    study = graphicl.load(directory, profile="smoke", store=tmp_path)
    token_ids = [[1, 5, 9, 5, vocabulary_size - 1]]
    np.testing.assert_allclose(study.outputs(token_ids), compute_expected(model, token_ids), atol=1e-4)
    assert (study.model.blocks, study.runner.engine_info.name) == (model.config.num_hidden_layers, "replay")


def test_small_adapter_on_the_head_is_kept_in_half_precision(tiny_llama, tmp_path):
    model = peft.get_peft_model(
        build_tiny_model("llama").bfloat16(), peft.LoraConfig(**LORA_OPTIONS | {"target_modules": ["lm_head"]})
    )
    study = graphicl.load(model, tokenizer=build_word_tokenizer(), profile="smoke", store=tmp_path)
    adapted_outputs = study.outputs([[1, 5, 9]])
    with model.disable_adapter():
        assert np.abs(study.outputs([[1, 5, 9]]) - adapted_outputs).max() > 0.1


def test_transformer_lens_runs_an_adapter(tiny_llama, tmp_path):
    build_adapted_model(tiny_llama).save_pretrained(tmp_path / "adapter")
    expected = measure_patching(tmp_path / "adapter", tmp_path)
    np.testing.assert_allclose(
        measure_patching(tmp_path / "adapter", tmp_path, engine="transformer-lens"), expected, atol=1e-4
    )


@pytest.mark.parametrize("dropped_prefix", ["adapter_config", "adapter_model", "tokenizer_config"])
def test_dropped_connection_is_not_read_as_an_absent_file(dropped_prefix, hub, tiny_llama, tmp_path):
    directory = shutil.copytree(tiny_llama, tmp_path / "both")
    build_adapted_model(tiny_llama).save_pretrained(directory)
    hub(both=directory).dropped_prefix = dropped_prefix
    with pytest.raises(SetupError, match="the connection to the hub failed"):
        measure_patching("owner/both", tmp_path)
