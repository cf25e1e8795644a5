"""Describes a model from its transformers config and tokenizer, whether its weights are in files or in memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import transformers

from graphicl.errors import SetupError
from graphicl.models.info import ModelInfo, ModelSize, Operations
from graphicl.models.loading.tokenizers import encode_chat, get_start_tokens
from graphicl.models.loading.weights import build_without_weights, get_quantization_method
from graphicl.models.protocol import Engine
from graphicl.models.runtime import precision
from graphicl.models.runtime.patches import list_patches
from graphicl.models.runtime.torch_state import reset_torch_state

_MAX_LENGTH_ATTRIBUTES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "n_ctx")
# Models that derive from RoBERTa number their positions from after the padding token's id.
_OFFSET_POSITION_MODEL_TYPES = ("roberta", "camembert", "xmod", "data2vec-text", "prophetnet")
# Which of these are installed, and in which versions, determines how quantized weights are run.
_QUANTIZATION_LIBRARIES = (
    "bitsandbytes",
    "compressed-tensors",
    "gptqmodel",
    "hqq",
    "kernels",
    "optimum-quanto",
    "torchao",
    "triton",
)


def build_model_info(
    name: str,
    revision: str,
    config: Any,
    tokenizer: Any,
    engine: str,
    device: str,
    dtype: str,
    load_engine: Callable[[int], Engine],
) -> ModelInfo:
    """Return the `ModelInfo` of a transformers model.

    Args:
        name: The model's name in reports.
        revision: The identifier of its weights.
        config: Its transformers config.
        tokenizer: Its transformers tokenizer.
        engine: The name of the requested engine.
        device: The torch device that it runs on.
        dtype: The name of the dtype that it runs in.
        load_engine: The value of `ModelInfo.load`.

    Raises:
        SetupError: If the tokenizer prepends an id that is outside the model's embedding.
    """
    text_config = config.get_text_config()
    quantization = get_quantization_method(config)
    libraries = ["torch", "transformers"]
    if engine == "transformer-lens":
        libraries.append(engine)
    if quantization:
        libraries += _QUANTIZATION_LIBRARIES

    def validate_ids(ids: list[int], description: str = "the id") -> list[int]:
        """Return `ids`, or raise SetupError if one is outside the embedding. `description` names it there."""
        if invalid_ids := [token for token in ids if token >= text_config.vocab_size]:
            raise SetupError(
                f"The tokenizer gives {description} {invalid_ids[0]:,}, and the embedding of '{name}' has only "
                f"{text_config.vocab_size:,} tokens. Give its own tokenizer with --tokenizer."
            )
        return ids

    start_ids = get_start_tokens(tokenizer)
    validate_ids(list(start_ids), "every text the BOS id")
    bos_id = tokenizer.bos_token_id
    note = None
    if bos_id is not None and bos_id >= text_config.vocab_size:
        note = f"Prompts have no BOS, as its id {bos_id:,} is outside the model's embedding"
        bos_id = None
    if start_ids not in ((), (bos_id,)):
        note = f"Prompts start as the tokenizer starts a text: {' '.join(tokenizer.convert_ids_to_tokens(start_ids))}"
    valid_ids = np.arange(min(tokenizer.vocab_size, text_config.vocab_size))
    ordinary_ids = np.setdiff1d(valid_ids, tokenizer.all_special_ids)
    added_tokens = getattr(tokenizer, "added_tokens_decoder", {})
    added_special_ids = [token_id for token_id, token in added_tokens.items() if token.special]
    return ModelInfo(
        name=name,
        revision=revision,
        dtype=dtype,
        device=device,
        engine=engine,
        versions=get_versions(*libraries),
        hardware=precision.describe_hardware(device),
        note=note,
        quantization=quantization,
        tokenizer=tokenizer,
        blocks=text_config.num_hidden_layers,
        width=getattr(text_config, "hidden_size", 0),
        max_sequence_length=_get_max_sequence_length(text_config),
        vocabulary_size=text_config.vocab_size,
        bos_token=bos_id,
        start_tokens=start_ids,
        unknown_token=tokenizer.unk_token_id,
        ordinary_tokens=tuple(ordinary_ids.tolist()),
        encode=lambda text: validate_ids(tokenizer.encode(text, add_special_tokens=False)),
        encode_chat=partial(encode_chat, tokenizer) if tokenizer.chat_template else None,
        decode=tokenizer.decode,
        special_tokens=frozenset({*tokenizer.all_special_ids, *added_special_ids}),
        list_patches=list_patches,
        reset_state=reset_torch_state,
        load=load_engine,
        get_size=lambda: compute_model_size(config),
        time_operations=lambda: _time_operations(config, device, dtype),
    )


def get_versions(*libraries: str) -> dict[str, str]:
    """Return the version of each of `libraries` that is installed."""
    versions = {}
    for library in libraries:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _get_max_sequence_length(text_config: Any) -> int | None:
    """Return the number of positions that a prompt may use, or None if `text_config` sets no limit."""
    values = (getattr(text_config, name, None) for name in _MAX_LENGTH_ATTRIBUTES)
    max_length = next((value for value in values if isinstance(value, int) and value > 0), None)
    if max_length and any(model_type in text_config.model_type for model_type in _OFFSET_POSITION_MODEL_TYPES):
        return int(max_length - 2 - (text_config.pad_token_id or 0))
    return max_length


def reject_non_decoder(name: str, config: Any) -> None:
    """Raise SetupError unless `config`, of the model `name`, is that of a decoder-only language model."""
    config_class = type(config)
    if getattr(config, "is_encoder_decoder", False):
        description = "an encoder-decoder"
    elif config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        description = "an encoder"
    elif _is_bidirectional(config) or _is_bidirectional(config.get_text_config()):
        description = "bidirectional"
    elif (
        config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        return
    else:
        description = "not a language model"
    raise SetupError(
        f"'{name}' is {description} ({config.model_type}). The claims are about predicting the next token from the "
        "earlier ones: choose a decoder-only language model."
    )


def _is_bidirectional(config: Any) -> bool:
    """Return whether `config` declares bidirectional attention. Validation on load detects undeclared cases."""
    settings = vars(config)
    return settings.get("is_causal") is False or settings.get("use_bidirectional_attention") in (True, "all")


@reset_torch_state()
def _time_operations(config: Any, device: str, dtype: str) -> Operations:
    """Return the seconds per operation for the model of `config`, measured without loading its weights."""
    from graphicl.models.engines.timing import time_operations

    return time_operations(build_without_weights(config), _get_head_count(config), device, dtype)


def _get_head_count(config: Any) -> int:
    """Return the number of attention heads in each block, or 0 if `config` gives no single number."""
    text_config = config.get_text_config()
    attribute_name = text_config.attribute_map.get("num_attention_heads", "num_attention_heads")
    head_count = text_config.to_dict().get(attribute_name)
    return head_count if isinstance(head_count, int) else 0


def compute_model_size(config: Any) -> ModelSize:
    """Return the size of the model of `config`.

    The sizes are read from the model's modules, since a config may give a size under any name, or one for each block.
    """
    model = build_without_weights(config)
    text_config = config.get_text_config()
    head_count = _get_head_count(config)
    layer_types = text_config.to_dict().get("layer_types") or ["attention"] * text_config.num_hidden_layers
    attention_block_count = sum("attention" in layer_type and "linear" not in layer_type for layer_type in layer_types)
    cache_value_count = sum(
        getattr(module, "out_features", 0)
        for name, module in model.get_decoder().named_modules()
        if name.endswith((".k_proj", ".v_proj"))
    )
    if not cache_value_count and head_count:  # The projections have other names. Assume full-width keys and values.
        width = model.get_input_embeddings().weight.shape[1]
        cache_value_count = 2 * width * attention_block_count
    return ModelSize(model.num_parameters(), (attention_block_count, head_count), cache_value_count)
