"""ModelInfo: the description of a model that is available before its weights are loaded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from graphicl.errors import NotApplicable
from graphicl.models.protocol import Engine

READ_ONLY = 0  # The length to pass to `ModelInfo.load` if nothing will be edited, so that no engine needs validation.


@dataclass(frozen=True)
class ModelSize:
    """The size of a model, computed from its config alone.

    Attributes:
        parameter_count: The number of parameters.
        head_shape: The number of blocks that have attention, and the number of heads in each.
        cache_values_per_token: The number of scalars in one token's keys and values, over all blocks.
    """

    parameter_count: int
    head_shape: tuple[int, int]
    cache_values_per_token: int


class Operations(NamedTuple):
    """The operations that make up a model's run time. The values are either counts, or seconds per operation.

    Attributes:
        tokens: One prompt token through one block.
        token_keys: That token's attention to one key in that block.
        rows: One edited state through one block.
        row_keys: That state's attention to one key in that block.
        outputs: The output head over the whole vocabulary, at one position.
        gradient_rows: One edited state through one block, forward and backward.
        gradient_outputs: The output head at one position, forward and backward.
    """

    tokens: float = 0
    token_keys: float = 0
    rows: float = 0
    row_keys: float = 0
    outputs: float = 0
    gradient_rows: float = 0
    gradient_outputs: float = 0


def _raise_not_a_language_model(_: object) -> NoReturn:
    raise NotApplicable("the subject is no language model")


@dataclass(frozen=True)
class ModelInfo:
    """The description of a model under test, with a function that loads it.

    The attributes from `blocks` on apply only to a model that takes prompts.

    Attributes:
        name: The model's name in reports.
        revision: The identifier of its weights: a commit, a hash, or a unique id for a model in memory.
        engine: The name of the requested engine.
        versions: The version of each library that computes its outputs.
        dtype: The name of the dtype that it runs in.
        device: The torch device that it runs on.
        hardware: The name of that device's hardware.
        directory: The directory of a local model.
        note: A caveat for the reader of its results.
        quantization: The quantization method of its weights.
        tokenizer: The transformers tokenizer, if the model has one.
        tokenizer_name: The tokenizer's directory, or its name and commit, if it is not the model's own.
        is_in_memory: Whether the caller owns the model.
        describe_again: Returns a new description of a model in memory, which may have changed.
        list_patches: Returns the modifications of its libraries in this process.
        reset_state: Returns the context manager to enter around all work on the model.
        current_revision: Returns the revision now, if the model's files can change during a run.
        blocks: The number of blocks.
        width: The width of the residual stream, for memory estimates.
        max_sequence_length: The maximum number of positions, if there is one.
        vocabulary_size: The number of rows in the embedding.
        bos_token: The id of the BOS token.
        unknown_token: The id of the unknown token.
        ordinary_tokens: The ids to draw random text from.
        start_tokens: The ids that the tokenizer itself prepends to a text.
        encode: Returns the ids of a text, without special tokens.
        encode_chat: Returns the ids of a conversation. It is None without a chat template.
        decode: Returns the text of some ids. It is None without a tokenizer.
        special_tokens: The ids of all special tokens.
        load: Loads the weights and returns an engine, given the longest prompt's length or `READ_ONLY`.
        get_size: Returns the model's size, or None if it has no config.
        time_operations: Returns the seconds per operation on `device`, measured without loading the weights.
    """

    name: str
    revision: str
    engine: str
    versions: Mapping[str, str]
    dtype: str = "float32"
    device: str = "cpu"
    hardware: str = "CPU"
    directory: Path | None = None
    note: str | None = None
    quantization: str | None = None
    tokenizer: Any = None
    tokenizer_name: str | None = None
    is_in_memory: bool = False
    describe_again: Callable[[], "ModelInfo"] | None = None
    list_patches: Callable[[], list[str]] = list
    reset_state: Callable[[], AbstractContextManager[None]] = nullcontext
    current_revision: Callable[[], str] | None = None
    blocks: int = 0
    width: int = 0
    max_sequence_length: int | None = None
    vocabulary_size: int = 0
    bos_token: int | None = None
    unknown_token: int | None = None
    ordinary_tokens: Sequence[int] = ()
    start_tokens: tuple[int, ...] = ()
    encode: Callable[[str], list[int]] = _raise_not_a_language_model
    encode_chat: Callable[[Sequence[Mapping[str, Any]]], list[int]] | None = None
    decode: Callable[[Sequence[int]], str] | None = None
    special_tokens: frozenset[int] = frozenset()
    load: Callable[[int], Engine] = _raise_not_a_language_model
    get_size: Callable[[], ModelSize | None] = lambda: None
    time_operations: Callable[[], Operations | None] = lambda: None

    @property
    def start_or_bos(self) -> tuple[int, ...]:
        """The ids that the tokenizer prepends to a text or, if it prepends none, the BOS id if there is one."""
        return self.start_tokens or (() if self.bos_token is None else (self.bos_token,))

    def find_token(self, word: str, joiner: str = " ") -> int | None:
        """Return the id of the single token that encodes `word` after `joiner`, or None if there is no such token.

        If `joiner` is a space, the space is part of that token.
        """
        # Encode after another word, because SentencePiece prepends a space to the start of a text.
        prefix_ids = self.encode(f"the{joiner}".rstrip())
        ids = self.encode(f"the{joiner}{word}")
        is_single_token = ids[:-1] == prefix_ids and ids[-1] != self.unknown_token
        return ids[-1] if is_single_token else None
