"""Describes a model that the caller has already loaded.

No store key can capture such a model's state, so it is described and measured again at each call.
"""

import uuid
from dataclasses import replace
from typing import Any

import torch
import transformers
from accelerate.utils import extract_model_from_parallel

from graphicl.errors import SetupError
from graphicl.models.engines import selection
from graphicl.models.info import ModelInfo
from graphicl.models.loading import adapters, tokenizers, weights
from graphicl.models.loading.configs import build_model_info, reject_non_decoder
from graphicl.models.loading.locations import Location
from graphicl.models.protocol import Engine
from graphicl.models.runtime.hooked_model import unwrap_adapter


def describe_in_memory_model(
    wrapped_model: Any, tokenizer: Any, engine: str, device: str | None, dtype: str | None
) -> ModelInfo:
    """Return the description of `wrapped_model` as it is now. Its revision is unique to this description.

    Args:
        wrapped_model: A transformers model, possibly wrapped by peft, torch.compile or DistributedDataParallel.
        tokenizer: A tokenizer, its name or directory, or None to load it from the model's `name_or_path`.
        engine: The fastest engine to try.
        device: None, or the device that the model is already on.
        dtype: None, or the dtype that the model already has.

    Raises:
        SetupError: If the model is unsupported, has no tokenizer, or would have to be moved, cast or modified.
    """
    outer_model = _remove_wrappers(wrapped_model)
    model = unwrap_adapter(outer_model)
    name = f"{model.name_or_path or type(model).__name__} (in memory)"
    model_device = str(model.device)
    model_dtype = str(model.dtype).removeprefix("torch.")
    if dtype not in (None, model_dtype) or device not in (None, model_device, model.device.type):
        raise SetupError(
            f"The model is on {model_device} in {model_dtype}, and is run as it is. Move it yourself, or omit "
            "`device` and `dtype`."
        )
    if engine == "transformer-lens":
        raise SetupError("TransformerLens would rewrite the model in place. Save it, and give its directory.")
    reject_non_decoder(name, model.config)
    tokenizer = _resolve_tokenizer(tokenizer, model.name_or_path)

    def load_engine(length: int) -> Engine:
        loaded_engine = selection.start_engine(outer_model, tokenizer, engine, length, is_in_memory=True)
        loaded_engine.notes += weights.describe_quantization(model, weights.get_quantization_method(model.config))
        if hasattr(outer_model, "_original_forward"):
            loaded_engine.notes.append("The model runs under the mixed precision that accelerate has given it")
        return loaded_engine

    revision = f"in-memory:{uuid.uuid4().hex[:12]}"
    return replace(
        build_model_info(name, revision, model.config, tokenizer, engine, model_device, model_dtype, load_engine),
        describe_again=lambda: describe_in_memory_model(wrapped_model, tokenizer, engine, None, None),
        is_in_memory=True,
    )


def _remove_wrappers(model: Any) -> Any:
    """Return `model` without DistributedDataParallel and torch.compile. peft's wrapper is kept."""
    if isinstance(model, torch.nn.Module):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "active_peft_config"):
        adapters.reject_prompt_learning(model.active_peft_config)
    inner_model = unwrap_adapter(model)
    if not isinstance(inner_model, transformers.PreTrainedModel) or inner_model.get_output_embeddings() is None:
        raise SetupError(
            f"`model` is a {type(model).__name__}, which is not a language model with a head. Give a name, a "
            "directory, or a model from AutoModelForCausalLM."
        )
    if any(parameter.is_meta for parameter in inner_model.parameters()):
        raise SetupError("Some of the model's weights are offloaded or not loaded. Put them all on a device.")
    return model


def _resolve_tokenizer(tokenizer: Any, model_name: str) -> Any:
    """Return `tokenizer` if it is loaded already. Otherwise load the one that it names, or that of `model_name`."""
    if isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return tokenizer
    if not isinstance(tokenizer, str | None):
        raise SetupError(
            f"`tokenizer` is a {type(tokenizer).__name__}. Give a name, a directory, or a tokenizer from AutoTokenizer."
        )
    if not (source := tokenizer or model_name):
        raise SetupError("The model has no `name_or_path` to load a tokenizer from. Give one with tokenizer=.")
    location = Location.resolve(source, tokenizers.MARKER_FILES, "tokenizer of")
    return tokenizers.load_tokenizer(source, [location])
