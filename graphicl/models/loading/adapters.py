"""Loads PEFT adapters as peft does. They are never merged, since merging changes tied and rounded weights."""

import copy
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from graphicl.errors import SetupError
from graphicl.models.loading import tokenizers, weights
from graphicl.models.loading.load_errors import translate_load_errors
from graphicl.models.loading.locations import ADAPTER_CONFIG, CONFIG, Location

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A copy of a module that `modules_to_save` replaces. peft saves it with the embedding layers, and never runs it.
_REPLACED_WEIGHTS = re.compile(r"\.original_module\.|\.modules_to_save\.(\w+\.)?(weight|bias)$")


def read_settings(location: Location) -> dict[str, Any] | None:
    """Return the content of adapter_config.json, or None if `location` holds no adapter."""
    if (path := location.fetch_file(ADAPTER_CONFIG)) is None:
        return None
    if not find_spec("peft"):
        raise SetupError(f"'{location.source}' holds a PEFT adapter, which needs peft. Install it: pip install peft")
    with translate_load_errors(location.source, "adapter"):
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def locate_base(adapter: Location, settings: dict[str, Any]) -> Location:
    """Return the base model's location: `adapter` if it also has full weights, or the model that `settings` names.

    Raises:
        SetupError: If `settings` names no base model, or the base model is itself an adapter.
    """
    if adapter.fetch_file(CONFIG) and weights.has_weights(adapter):
        return adapter
    if not (name := settings.get("base_model_name_or_path")):
        raise SetupError(
            f"The adapter '{adapter.source}' names no base model. Set base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    revision = settings.get("revision")
    is_pinned = revision and not Path(name).is_dir()
    base_name = f"{name}@{revision}" if is_pinned else name
    base = Location.resolve(base_name, (CONFIG,), "adapter's base model")
    if base.fetch_file(ADAPTER_CONFIG):
        raise SetupError(
            f"The base model of the adapter '{adapter.source}' is another adapter, {name}. Merge that adapter into its "
            "own base model."
        )
    return base


def adapt_config(config: Any, adapter: Location, settings: dict[str, Any]) -> Any:
    """Return a copy of the base model's `config` with the adapted model's vocabulary size and number of blocks."""
    adapted_config = copy.deepcopy(config)
    text_config = adapted_config.get_text_config()
    with translate_load_errors(adapter.source, "adapter"):
        text_config.vocab_size = _find_vocabulary_size(config, adapter)
        if layer_ranges := settings.get("layer_replication"):
            text_config.num_hidden_layers = sum(end - start for start, end in layer_ranges)
    return adapted_config


def _find_vocabulary_size(config: Any, adapter: Location) -> int:
    """Return the number of rows in the adapter's saved embedding, or else the size to which peft would resize it."""
    model = weights.build_without_weights(config)
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding_names = [re.escape(name) for name, module in model.named_modules() if module in embeddings]
    pattern = re.compile(rf"\.({'|'.join(embedding_names)})(\.token_adapter)?(\.base_layer)?\.weight$")
    for name, shape in weights.read_shapes(_fetch_weights(adapter)).items():
        if pattern.search(name):
            return shape[0]
    base_size: int = config.get_text_config().vocab_size
    if tokenizers.fetch_tokenizer_files(adapter):
        return max(base_size, len(adapter.load_pretrained(transformers.AutoTokenizer, "tokenizer of")))
    return base_size


def _fetch_weights(adapter: Location) -> Path:
    """Return the path of the adapter's weight file, downloaded if necessary."""
    for name in _WEIGHT_FILES:
        if path := adapter.fetch_file(name):
            return path
    raise SetupError(f"The adapter '{adapter.source}' has no {_WEIGHT_FILES[0]}. Give all files that peft saved.")


def load_adapter(model: Any, adapter: Location, vocabulary_size: int) -> Any:
    """Return peft's wrapper around `model`, with the embedding resized to `vocabulary_size`.

    Raises:
        SetupError: If the adapter acts through the prompt, or its weights do not match the modules of `model`.
    """
    import peft

    # Seeded: new rows of the embedding and some initialisations are random, and the adapter may not replace them.
    with translate_load_errors(adapter.source, "adapter"), torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(0)
        config = peft.PeftConfig.from_peft_type(**read_settings(adapter) or {})
        reject_prompt_learning(config)
        if vocabulary_size != model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(vocabulary_size)
        config.inference_mode = True
        adapted_model = peft.PeftModel(model, config)
        weight_names = weights.read_shapes(_fetch_weights(adapter))
        key_mapping = dict(getattr(model, "_checkpoint_conversion_mapping", None) or {})
        if any(map(weights.WRAPPER_PREFIXES.search, weight_names)):
            raise SetupError(
                f"The adapter '{adapter.source}' was saved from torch.compile's or DistributedDataParallel's wrapper, "
                f"as in {next(iter(weight_names))}, and peft would load none of it. Save it from the unwrapped model."
            )
        load_result = adapted_model.load_adapter(
            str(adapter.directory), "default", torch_device=str(model.device), key_mapping=key_mapping
        )
    unused_names = [name for name in load_result.unexpected_keys if not _REPLACED_WEIGHTS.search(name)]
    if getattr(model.config, "tie_word_embeddings", False):  # peft also saves the embedding's delta under the head.
        head_name = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        unused_names = [
            name for name in unused_names if not (f".{head_name}." in name and "trainable_tokens_delta" in name)
        ]
    weights.reject_unmatched_weights(f"The adapter '{adapter.source}'", load_result.missing_keys, unused_names, None)
    return adapted_model.eval().requires_grad_(False)


def reject_prompt_learning(config: Any) -> None:
    """Raise SetupError if the adapter of this peft `config` adds to the prompt or depends on tokens in it."""
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        peft_type = getattr(config.peft_type, "value", config.peft_type)
        raise SetupError(
            f"The adapter ({peft_type}) acts through the prompt and not through the weights, so the papers' prompts "
            "would not be the ones measured. Use an adapter that changes the weights, such as LoRA."
        )
