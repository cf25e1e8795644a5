"""Finds a Hugging Face model, on the hub or in a directory, and describes it without loading its weights."""

import sys
from dataclasses import replace

import transformers

from graphicl.models.info import ModelInfo
from graphicl.models.loading import adapters, tokenizers, weights
from graphicl.models.loading.configs import build_model_info, get_versions, reject_non_decoder
from graphicl.models.loading.load_errors import translate_load_errors
from graphicl.models.loading.locations import ADAPTER_CONFIG, CONFIG, Location
from graphicl.models.protocol import Engine
from graphicl.models.runtime import precision
from graphicl.models.runtime.torch_state import reset_torch_state
from graphicl.store.disk import Store
from graphicl.store.keys import compute_digest


@reset_torch_state()
def describe_checkpoint(
    name: str,
    engine: str,
    device: str | None,
    dtype: str | None,
    tokenizer_name: str | None,
    store: Store,
    commit: str | None = None,
) -> ModelInfo:
    """Return the description of a checkpoint or a PEFT adapter, without loading its weights.

    Args:
        name: A directory, or a hub repository with an optional `@revision`.
        engine: The fastest engine to try.
        device: The torch device, or None to choose one.
        dtype: The dtype to run in, or None to choose one from the saved dtype and the device.
        tokenizer_name: The name or directory of a tokenizer to use instead of the model's.
        store: The store that caches the hashes of large local files.
        commit: A commit hash that overrides the revision in a hub `name`.

    Raises:
        SetupError: If the model or its tokenizer cannot be read, or the model is not a decoder-only language model.
    """
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    device = precision.choose_device(device)

    location = Location.resolve(name, (CONFIG, ADAPTER_CONFIG), commit=commit)
    adapter_settings = adapters.read_settings(location)
    base_location = location if adapter_settings is None else adapters.locate_base(location, adapter_settings)
    model_locations = list(dict.fromkeys([location, base_location]))
    tokenizer_locations = model_locations
    pinned_tokenizer_name = tokenizer_name
    if tokenizer_name:
        tokenizer_location = Location.resolve(tokenizer_name, tokenizers.MARKER_FILES, "tokenizer")
        tokenizer_locations = [tokenizer_location]
        if tokenizer_location.commit:
            pinned_tokenizer_name = f"{tokenizer_location.source}@{tokenizer_location.commit}"
    initial_file_stats = _read_file_stats(model_locations)
    revision = _compute_combined_revision(model_locations, store)

    config = base_location.load_pretrained(transformers.AutoConfig)
    reject_non_decoder(name, config)
    if adapter_settings is not None:
        config = adapters.adapt_config(config, location, adapter_settings)
    tokenizer = tokenizers.load_tokenizer(tokenizer_name or name, tokenizer_locations)
    saved_dtype = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    run_dtype = dtype or precision.choose_dtype(saved_dtype, device, precision.has_fast_bfloat16(device))

    @reset_torch_state()
    def load_engine(length: int) -> Engine:
        from graphicl.models.engines.selection import start_engine

        model = weights.load_weights(base_location, config, device, run_dtype)
        notes = weights.describe_quantization(model, weights.get_quantization_method(config))
        if adapter_settings is not None:
            model = adapters.load_adapter(model, location, config.get_text_config().vocab_size)
            base_description = "the weights beside it" if base_location == location else base_location.source
            notes.append(f"This is an adapter on {base_description}")
        loaded_engine = start_engine(model, tokenizer, engine, length)
        loaded_engine.notes += notes
        return loaded_engine

    def compute_current_revision() -> str:
        if _read_file_stats(model_locations) == initial_file_stats:
            return revision
        return _compute_combined_revision(model_locations, store)

    with translate_load_errors(name):
        info = build_model_info(name, revision, config, tokenizer, engine, device, run_dtype, load_engine)
    versions = dict(info.versions)
    if adapter_settings is not None:
        versions |= get_versions("peft")
    return replace(
        info,
        tokenizer_name=pinned_tokenizer_name,
        directory=location.local_directory,
        current_revision=compute_current_revision,
        versions=versions,
    )


def _read_file_stats(locations: list[Location]) -> list[dict[str, tuple[int, ...]]]:
    """Return the file metadata of all `locations`, which changes whenever a local file does."""
    return [location.read_file_stats() for location in locations]


def _compute_combined_revision(locations: list[Location], store: Store) -> str:
    """Return the revision of a single location, or a hash of the revisions of an adapter and its base model."""
    revisions = [location.compute_revision(store) for location in locations]
    return revisions[0] if len(locations) == 1 else f"sha256:{compute_digest(revisions)[:32]}"
