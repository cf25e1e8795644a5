"""The models under test: their descriptions, loaders and engines. Only the modules that run a model import torch."""

from graphicl.errors import SetupError
from graphicl.models import reference
from graphicl.models.info import ModelInfo
from graphicl.models.reference import INDUCTION
from graphicl.profile import Profile, load_profile
from graphicl.store.disk import Store

__all__ = ["DTYPES", "ENGINES", "INDUCTION", "resolve_model_info"]

ENGINES = ("replay", "cache", "full-passes", "transformer-lens")
DTYPES = ("float32", "bfloat16", "float16")


def resolve_model_info(
    name: object,
    engine: str = "replay",
    device: str | None = None,
    dtype: str | None = None,
    profile: Profile | None = None,
    tokenizer: object = None,
    store: Store | None = None,
    revision: str | None = None,
) -> ModelInfo:
    """Return the description of a checkpoint, a reference model or a model in memory, without loading any weights.

    Args:
        name: A value of --model (a hub name, a directory or `reference:NAME`), or a transformers model in memory.
        engine: The fastest engine to try, one of `ENGINES`.
        device: The torch device, or None to choose one.
        dtype: One of `DTYPES`, or None to choose one.
        profile: The profile whose words are a reference model's tokens. The default is `paper`.
        tokenizer: The name or directory of a tokenizer to use instead of the model's. For a model in memory, it may
            also be a tokenizer object.
        store: The store that caches the hashes of large local files.
        revision: A commit hash that overrides the branch in a hub name.

    Raises:
        SetupError: If the model or its tokenizer cannot be found or is unsupported.
    """
    if not isinstance(name, str):
        from graphicl.models.loading import in_memory

        return in_memory.describe_in_memory_model(name, tokenizer, engine, device, dtype)
    if not isinstance(tokenizer, str | None):
        raise SetupError(
            f"`tokenizer` is a {type(tokenizer).__name__}, but the model is given by name. Give the tokenizer by its "
            "name or directory too."
        )
    if name.startswith(reference.PREFIX):
        return reference.describe_reference_model(name, profile or load_profile("paper"), engine, device)
    from graphicl.models.loading import checkpoint

    return checkpoint.describe_checkpoint(name, engine, device, dtype, tokenizer, store or Store(), revision)
