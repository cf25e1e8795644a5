"""Loads all weights of a checkpoint, or rejects it and names the weights that would be unused or missing."""

import copy
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict

from graphicl.errors import SetupError
from graphicl.models.loading.load_errors import translate_load_errors
from graphicl.models.loading.locations import CONFIG, Location
from graphicl.models.runtime import precision

# Each format's single weight file, and its index of shards.
_SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# The prefixes that torch.compile and DistributedDataParallel add to the names in a state dict.
WRAPPER_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+|_orig_mod\.")
# Modules that a forward pass over text never runs: other modalities, and multi-token prediction heads.
_NON_TEXT_MODULES = re.compile(r"(^|\.)(\w*(vision|visual|audio)\w*|multi_modal_projector|mtp\w*)\.")
# Constant buffers that older releases of transformers saved with the weights.
_CONSTANT_BUFFERS = re.compile(r"\.(inv_freq|masked_bias|position_ids)$|\.(attn|attention)\.(bias|causal_mask)$")


def get_model_loader(config: Any) -> Any:
    """Return the transformers auto class that loads the model of `config` with its language-model head."""
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText


def get_quantization_method(config: Any) -> str | None:
    """Return the quantization method that `config` or its text config declares, or None if there is none."""
    for candidate_config in (config, config.get_text_config()):
        if quantization_config := getattr(candidate_config, "quantization_config", None):
            settings = quantization_config if isinstance(quantization_config, dict) else quantization_config.to_dict()
            method = settings.get("quant_method") or "bitsandbytes"  # Its oldest checkpoints name no method.
            return str(getattr(method, "value", method))
    return None


def describe_quantization(model: Any, method: str | None) -> list[str]:
    """Return a note on whether the weights of `model` run quantized by `method`, or no note if `method` is None.

    Without the required hardware or package, transformers dequantizes the weights with only a warning.
    """
    if method is None:
        return []
    dtype = str(model.dtype).removeprefix("torch.")
    outcome = "run as they are" if _is_quantized(model) else f"were dequantized to {dtype}"
    return [f"The weights are quantized ({method}), and {outcome}"]


def _is_quantized(model: Any) -> bool:
    """Return whether the weights of `model` are still quantized after loading."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer is not None and not getattr(quantizer.quantization_config, "dequantize", False)


def build_without_weights(config: Any) -> Any:
    """Return the model of `config` on the meta device."""
    with torch.device("meta"):
        return get_model_loader(config).from_config(copy.deepcopy(config))


def has_weights(location: Location) -> bool:
    """Return whether `location` holds a model's weights."""
    return any(map(location.fetch_file, (*_SAFETENSORS_FILES, *_PICKLE_FILES)))


def read_shapes(path: Path) -> dict[str, torch.Size]:
    """Return the shape of each tensor in a weight file, without reading the values."""
    return {name: tensor.shape for name, tensor in load_state_dict(str(path), "meta", weights_only=True).items()}


def _list_shard_names(path: Path) -> list[str]:
    """Return the file names that the index at `path` lists, or the name of `path` if it is not an index."""
    if path.suffix != ".json":
        return [path.name]
    weight_map = json.loads(path.read_bytes())["weight_map"]
    return sorted(set(weight_map.values()))


def _fetch_shard(location: Location, name: str) -> Path:
    """Return the path of the shard `name`, downloaded if necessary, or raise SetupError if it does not exist."""
    if (path := location.fetch_file(name)) is None:
        raise SetupError(f"The model '{location.source}' lacks its shard {name}. {_get_missing_file_remedy(location)}.")
    return path


def _get_missing_file_remedy(location: Location) -> str:
    if location.local_directory:
        return "Give all files that save_pretrained wrote"
    return "Check the repository's files, and that HF_HUB_OFFLINE is not set"


def _choose_weight_file(location: Location) -> Path:
    """Return the single weight file, or the index of the shards. safetensors is preferred to an equal pickle.

    Raises:
        SetupError: If there are no weights, or two sets that may differ. Saving in another format or with other
            sharding leaves the earlier files in place, and transformers may load those.
    """
    safetensors_paths = list(filter(None, map(location.fetch_file, _SAFETENSORS_FILES)))
    pickle_paths = list(filter(None, map(location.fetch_file, _PICKLE_FILES)))
    candidates = safetensors_paths or pickle_paths
    if not candidates:
        raise SetupError(
            f"The model '{location.source}' has no weights ({_SAFETENSORS_FILES[0]} or {_PICKLE_FILES[0]}). "
            f"{_get_missing_file_remedy(location)}."
        )
    if (
        len(safetensors_paths) == 1
        and pickle_paths
        and not _have_equal_tensors(location, candidates[0], pickle_paths[0])
    ):
        candidates.append(pickle_paths[0])
    if len(candidates) > 1:
        remedy = "Remove the older" if location.local_directory else "Download it to a directory, and remove the older"
        raise SetupError(
            f"'{location.source}' holds two sets of weights, {candidates[0].name} and {candidates[1].name}. {remedy}."
        )
    return candidates[0]


def _have_equal_tensors(location: Location, *paths: Path) -> bool:
    """Return whether the first shards of two sets of weights agree, to half precision, on the tensors in both."""
    shards = (_fetch_shard(location, _list_shard_names(path)[0]) for path in paths)
    first_tensors, second_tensors = (load_state_dict(str(shard), weights_only=True) for shard in shards)
    return all(
        first_tensors[name].shape == second_tensors[name].shape
        and torch.allclose(first_tensors[name].float(), second_tensors[name].float(), rtol=1e-2, atol=1e-6)
        for name in first_tensors.keys() & second_tensors.keys()
    )


def load_weights(location: Location, config: Any, device: str, dtype: str) -> Any:
    """Return the model at `location`, in evaluation mode and without any adapter that is saved beside it.

    Raises:
        SetupError: If the weights cannot be loaded, or do not match the modules of `config`.
    """
    is_soft_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with translate_load_errors(location.source), tempfile.TemporaryDirectory() as temporary_directory:
        weights_path = _choose_weight_file(location)
        shards = [_fetch_shard(location, name) for name in _list_shard_names(weights_path)]
        # Link only these files, because transformers would silently load any adapter in the same directory.
        for path in {location.directory / CONFIG, weights_path, *shards}:
            link = Path(temporary_directory, path.relative_to(location.directory))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        has_wrapper_prefixes = any(map(WRAPPER_PREFIXES.search, read_shapes(shards[0])))
        model, loading_info = get_model_loader(config).from_pretrained(
            temporary_directory,
            dtype=dtype,  # Set on load, because a later .to() would also round the rotary frequencies.
            attn_implementation="eager" if is_soft_capped else None,  # SDPA has no soft cap.
            key_mapping={WRAPPER_PREFIXES.pattern: ""} if has_wrapper_prefixes else None,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            **precision.get_placement_options(device),
        )
    model.name_or_path = model.config.name_or_path = str(location.directory)
    unused_names = [
        name
        for name in loading_info["unexpected_keys"]
        if not (_NON_TEXT_MODULES.search(name) or _CONSTANT_BUFFERS.search(name))
    ]
    reject_unmatched_weights(
        f"The model '{location.source}'", loading_info["missing_keys"], unused_names, get_quantization_method(config)
    )
    return model.eval().requires_grad_(False)


def reject_unmatched_weights(
    description: str, missing_names: Iterable[str], unused_names: Iterable[str], quantization: str | None
) -> None:
    """Raise SetupError if a checkpoint has unused weights, or lacks weights that the model needs.

    Args:
        description: The start of the error message, such as "The model 'gpt2'".
        missing_names: The model's weights that the checkpoint lacks.
        unused_names: The checkpoint's weights that the model did not load.
        quantization: The checkpoint's quantization method, if it declares one.
    """
    if unused_names := sorted(unused_names):
        remedy = "Save it for a causal language model, with the config or the base model that it was trained with"
        if quantization or re.search("scale|quant|qweight|qzeros", unused_names[0]):
            method = f" ({quantization})" if quantization else ""
            remedy = f"transformers does not apply its quantization{method}. Use a dequantized copy, or another format"
        raise SetupError(
            f"{description} has {len(unused_names)} weights that would be left out, such as {unused_names[0]}. "
            f"{remedy}."
        )
    if missing_names := sorted(missing_names):
        raise SetupError(
            f"{description} lacks {len(missing_names)} weights, such as {missing_names[0]}, which would keep their "
            "random initialisation. Use a complete checkpoint with its language-model head."
        )
