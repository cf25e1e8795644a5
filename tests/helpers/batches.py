"""A `Batch` over an engine, for tests and benchmarks that start the engine without a study."""

from graphicl.execution.batch import LoadedModel
from graphicl.measuring import Batch, ModelInfo, Trial


def create_batch(engine, prompts, info=None):
    """Return a batch that runs `prompts` on `engine`. `info` is required unless its backend is a `HookedModel`."""
    if info is None:
        vocabulary_size = len(engine.backend.model.get_input_embeddings().weight)
        info = ModelInfo("", "", engine.name, {}, blocks=len(engine.backend.blocks), vocabulary_size=vocabulary_size)
    return Batch(LoadedModel(info, engine, {}), [Trial([prompt]) for prompt in prompts])
