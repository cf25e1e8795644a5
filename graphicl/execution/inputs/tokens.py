"""Converts the ids and words whose probabilities are read."""

import re
import reprlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from graphicl.common.arrays import Ints
from graphicl.errors import NotApplicable, SetupError
from graphicl.execution.inputs.arrays import broadcast_to_prompts, convert_tensors, parse_indices, parse_integers
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Prompt

_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # Thai, Lao, Chinese and Japanese.
# A text after which the next word has no space: whitespace, an opening bracket or quote, or a hyphen within a word.
_ENDS_WITHOUT_SPACE = re.compile(rf"""(\s|[(\[{{\u201c\u2018{_UNSPACED_SCRIPTS}]|(\A|[\s(\[{{])["'`]|\w[-/])\Z""")
_STARTS_WITHOUT_SPACE = re.compile(rf"[\s.,;:!?)\]}}%'\u2019\u201d{_UNSPACED_SCRIPTS}]")
_CONTEXT_TOKENS = 4  # Enough for one character in a byte-level vocabulary.


def parse_tokens(tokens: Any, prompts: Sequence[Prompt], positions: Ints, info: ModelInfo) -> list[Ints]:
    """Return each prompt's token ids: [token], or [position, token] where a word's id depends on the position.

    Args:
        tokens: Ids or words, in one list or in one for each prompt. None is the whole vocabulary.
        prompts: The prompts that the words continue.
        positions: [prompt, position] indices after which the tokens are read.
        info: The model.
    """
    if tokens is None:
        return [np.arange(info.vocabulary_size)] * len(prompts)
    items = np.atleast_1d(np.array(convert_tensors(tokens), dtype=object))
    if not any(isinstance(item, str) for item in items.flat):
        ids = parse_integers(tokens, "tokens")
        parse_indices(ids.ravel(), info.vocabulary_size, "tokens", allow_negative=False)
        return list(broadcast_to_prompts(ids, len(prompts), "tokens"))
    if not all(isinstance(item, str | int | np.integer) for item in items.flat):
        raise SetupError(f"`tokens` must be ids or words; got {reprlib.repr(tokens)}.")

    @cache
    def encode_row(row: tuple[str | int, ...], context: str) -> Ints:
        """Return the ids of one prompt's `row` of ids and words, where the words follow the text `context`."""
        ids = [_encode_word(item, context, info) if isinstance(item, str) else item for item in row]
        return parse_indices(ids, info.vocabulary_size, "tokens", allow_negative=False)

    token_ids = []
    rows = broadcast_to_prompts(items, len(prompts), "tokens")
    for row, prompt, prompt_positions in zip(rows, prompts, positions, strict=True):
        contexts = [_choose_context(prompt.ids[: position + 1], info) for position in prompt_positions]
        by_position = np.array([encode_row(tuple(row), context) for context in contexts])
        token_ids.append(by_position[0] if len(set(contexts)) == 1 else by_position)
    return token_ids


def _choose_context(ids: Ints, info: ModelInfo) -> str:
    """Return a short text after which a word is tokenised as it would be after `ids`."""
    if info.decode is None:
        return "the "
    if ids[-1] in info.special_tokens:
        return info.decode(ids[-1:].tolist())
    return "the\n" if _ENDS_WITHOUT_SPACE.search(info.decode(ids[-_CONTEXT_TOKENS:].tolist())) else "the "


def _encode_word(word: str, context: str, info: ModelInfo) -> int:
    """Return the one token that spells `word` after `context`. Punctuation and a leading space are kept as written."""
    ids = info.encode(word)
    if len(ids) == 1 and ids[0] in info.special_tokens and info.decode and info.decode(ids) == word:
        return ids[0]
    if _STARTS_WITHOUT_SPACE.match(word):
        context = "the"
    prefix, continued = info.encode(context.rstrip(" ")), info.encode(context + word)
    if not continued or continued[:-1] != prefix or continued[-1] == info.unknown_token:
        spelling = f" {word}" if context.endswith(" ") else word
        raise NotApplicable(f"the tokenizer has no single token for {spelling!r} in `tokens`")
    return continued[-1]
