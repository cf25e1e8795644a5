"""Loads a model's tokenizer, and verifies that it is the one that the files define."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import transformers

from graphicl.errors import SetupError
from graphicl.models.loading.locations import TOKENIZER_FILES, Location

MARKER_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")
_COMMON_FILES = (
    *MARKER_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
)
# Read only where there is no tokenizer.json.
_VOCABULARY_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
)
_SAMPLE_TEXT = "the apple bird"
_MAX_PLACEHOLDER_TOKEN_COUNT = 16  # A tokenizer with no more non-special tokens than this counts as empty.


def load_tokenizer(name: str, locations: Sequence[Location]) -> Any:
    """Return the tokenizer from the first of `locations` that has one.

    Where the files are missing, transformers would create an empty tokenizer. That is never returned.

    Raises:
        SetupError: If no location has a tokenizer. The message refers to the model as `name`.
    """
    for location in filter(fetch_tokenizer_files, locations):
        tokenizer = location.load_pretrained(transformers.AutoTokenizer, "tokenizer of")
        # For some model types, AutoTokenizer reads only the file's vocabulary, and splits text by the type's rules.
        if not _is_round_trip_correct(tokenizer) and location.fetch_file("tokenizer.json"):
            with suppress(SetupError):
                generic_tokenizer = location.load_pretrained(transformers.PreTrainedTokenizerFast)
                if _is_round_trip_correct(generic_tokenizer):
                    return generic_tokenizer
        if len(tokenizer.get_vocab()) > len(tokenizer.all_special_ids) + _MAX_PLACEHOLDER_TOKEN_COUNT:
            return tokenizer
    raise SetupError(
        f"'{name}' has no tokenizer, or its files are not downloaded. Give the model that it was trained from as "
        "--tokenizer=NAME_OR_DIRECTORY."
    )


def fetch_tokenizer_files(location: Location) -> bool:
    """Download the tokenizer files that `location` has, and return whether it has any."""
    vocabulary_files = () if location.fetch_file("tokenizer.json") else _VOCABULARY_FILES
    for name in _COMMON_FILES + vocabulary_files:
        location.fetch_file(name)
    return any(TOKENIZER_FILES.fullmatch(path.name) for path in location.directory.iterdir())


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the ids of a conversation, as transformers' text-generation pipeline would prompt with it."""
    is_prefilled = messages[-1]["role"] == "assistant"
    ids: list[int] = tokenizer.apply_chat_template(
        list(messages), add_generation_prompt=not is_prefilled, continue_final_message=is_prefilled, return_dict=False
    )
    return ids


def _is_round_trip_correct(tokenizer: Any) -> bool:
    """Return whether encoding and decoding a sample text preserves its words."""
    decoded_text: str = tokenizer.decode(tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False))
    return decoded_text.split() == _SAMPLE_TEXT.split()


def get_start_tokens(tokenizer: Any) -> tuple[int, ...]:
    """Return the ids of the special tokens that `tokenizer` prepends to a text."""
    encoding = tokenizer("the", return_special_tokens_mask=True)
    start_token_count = len(list(takewhile(bool, encoding["special_tokens_mask"])))
    return tuple(encoding["input_ids"][:start_token_count])
