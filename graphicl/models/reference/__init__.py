"""Reference models with a known mechanism, which measure a claim's power to distinguish mechanisms."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from graphicl.errors import SetupError
from graphicl.models.info import ModelInfo, ModelSize
from graphicl.models.protocol import Engine
from graphicl.models.reference import circuit
from graphicl.models.reference.circuit import Circuit
from graphicl.models.reference.scripted_engine import BLOCKS, DEFAULT_SCHEDULE, WIDTH, Learner, Schedule, ScriptedEngine
from graphicl.profile import Profile
from graphicl.registry import get_registry
from graphicl.store.fingerprint import compute_fingerprint, fingerprint_modules
from graphicl.store.keys import compute_digest

PREFIX = "reference:"
INDUCTION = f"{PREFIX}induction"
SCRIPTED_NOTE = "This subject is scripted. Its numbers are planted, and are no finding about any model"
CIRCUIT_NOTE = "This model's weights are set by hand. Which block holds which head is graphicl's choice"
LearnerFactory = Callable[[dict[str, int]], Learner]  # Takes each word's token id.


def describe_reference_model(name: str, profile: Profile, engine: str, device: str | None) -> ModelInfo:
    """Return the description of the model `reference:NAME`, whose tokens are the words of `profile`.

    `engine` and `device` apply only to the induction circuit, as the other reference models are scripted.

    Raises:
        SetupError: If no learner is registered under `name`.
    """
    if name == INDUCTION:
        return describe_circuit_model(name, profile.vocabulary, circuit.INDUCTION, engine, device)
    learners = get_registry().learners
    describe_learner = learners.get(name.removeprefix(PREFIX))
    if describe_learner is None:
        valid_names = [INDUCTION, *(PREFIX + learner_name for learner_name in learners)]
        raise SetupError(f"There is no learner '{name}'. Use one of {', '.join(valid_names)}.")
    info: ModelInfo = describe_learner(name, profile)
    return info


def describe_scripted_model(
    name: str, words: Sequence[str], create_learner: LearnerFactory, schedule: Schedule = DEFAULT_SCHEDULE
) -> ModelInfo:
    """Return the description of a learner that runs on a `ScriptedEngine`.

    Args:
        name: The model's name in reports.
        words: The vocabulary. Each word is one token.
        create_learner: Returns the learner, given each word's token id.
        schedule: The fraction of the decision that is in the residual stream after each block.
    """
    token_ids = _assign_token_ids(words)
    learner = create_learner(token_ids)
    info = _build_reference_info(name, token_ids, (learner, schedule), lambda _: ScriptedEngine(learner, schedule))
    return replace(info, note=SCRIPTED_NOTE)


def describe_circuit_model(
    name: str, words: Sequence[str], heads: Circuit, engine: str = "replay", device: str | None = "cpu"
) -> ModelInfo:
    """Return the description of a Llama with constructed weights, which runs on the same engines as a checkpoint.

    It always runs in float32, which its large weights need.

    Args:
        name: The model's name in reports.
        words: The vocabulary. Each word is one token.
        heads: The attention heads that the weights implement.
        engine: The fastest engine to try.
        device: The torch device, or None to choose one.

    Raises:
        SetupError: If `engine` is transformer-lens, which needs a tokenizer.
    """
    from graphicl.models.runtime import patches, precision, torch_state

    if engine == "transformer-lens":
        raise SetupError(f"'{name}' has no tokenizer for TransformerLens. Use another --engine.")
    token_ids = _assign_token_ids(words)
    device = precision.choose_device(device)
    vocabulary_size = max(len(token_ids) + 1, circuit.MIN_VOCABULARY_SIZE)

    def load_engine(length: int) -> Engine:
        from graphicl.models.engines.selection import start_engine
        from graphicl.models.reference.llama import build_circuit_llama

        return start_engine(build_circuit_llama(heads, vocabulary_size).to(device), None, engine, length)

    def compute_size() -> ModelSize:
        from graphicl.models.loading.configs import compute_model_size
        from graphicl.models.reference.llama import build_circuit_llama

        return compute_model_size(build_circuit_llama(heads, vocabulary_size).config)

    return replace(
        _build_reference_info(name, token_ids, heads, load_engine),
        get_size=torch_state.reset_torch_state()(compute_size),
        list_patches=patches.list_patches,
        reset_state=torch_state.reset_torch_state,
        device=device,
        engine=engine,
        versions={library: version(library) for library in ("torch", "transformers")},
        blocks=circuit.BLOCKS,
        width=3 * vocabulary_size,  # Exact to within a few dimensions.
        vocabulary_size=vocabulary_size,
        bos_token=0,  # Without a BOS, the first word would be its own previous word.
        ordinary_tokens=range(1, vocabulary_size),
        hardware=precision.describe_hardware(device),
        note=CIRCUIT_NOTE,
    )


def _assign_token_ids(words: Sequence[str]) -> dict[str, int]:
    """Return an id from 1 upwards for each of `words` and for "the". The id 0 is reserved for any other text."""
    return {word: index for index, word in enumerate(sorted({"the", *words}), start=1)}


def _build_reference_info(
    name: str, token_ids: dict[str, int], mechanism: object, load_engine: Callable[[int], Engine]
) -> ModelInfo:
    """Return a description with a word-level tokenizer, a scripted model's sizes, and a revision from `mechanism`."""
    word_patterns = [rf"(?<!\w){re.escape(word)}(?!\w)" for word in sorted(token_ids, key=len, reverse=True)]
    token_pattern = re.compile("|".join([*word_patterns, r"\w+|\S"]))
    # A learner has no weights, so its code determines its revision.
    digest = compute_digest(fingerprint_modules(__name__), compute_fingerprint(mechanism), token_ids)
    vocabulary_size = len(token_ids) + 1
    return ModelInfo(
        name=name,
        revision=digest[:16],
        engine="reference",
        versions={"numpy": np.__version__},
        blocks=BLOCKS,
        width=WIDTH + vocabulary_size,
        vocabulary_size=vocabulary_size,
        ordinary_tokens=range(1, vocabulary_size),
        unknown_token=0,
        encode=lambda text: [token_ids.get(word, 0) for word in token_pattern.findall(text)],
        load=load_engine,
    )
