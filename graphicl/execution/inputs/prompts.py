"""Converts texts, token ids, a tokenizer's output and chat messages to prompts."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from graphicl.common.arrays import Ints
from graphicl.errors import NotApplicable, SetupError, get_first_line
from graphicl.execution.inputs.arrays import convert_tensors, parse_indices, parse_integers
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Prompt

# Keys of a tokenizer's output or a data set's row that would change the model's outputs. graphicl passes ids alone.
_MODEL_INPUTS = ("inputs_embeds", "past_key_values", "pixel_values", "input_features", "position_ids", "token_type_ids")


def parse_prompts(prompts: Any, info: ModelInfo) -> list[Prompt]:
    """Return `prompts`, which is one prompt or several, without padding.

    A prompt is a text, a list of token ids, a mapping with `input_ids`, or a list of chat messages.

    Raises:
        SetupError: If `prompts` has another form, or an id is outside the vocabulary.
        NotApplicable: If a prompt is longer than the model's context.
    """
    parsed_prompts = []
    for index, prompt in enumerate(_split_prompts(prompts)):
        ids = _encode_prompt(prompt, info, f"prompts[{index}]")
        if info.max_sequence_length is not None and len(ids) > info.max_sequence_length:
            raise NotApplicable(
                f"a prompt has {len(ids):,} tokens, and the model has {info.max_sequence_length:,} positions"
            )
        ids = parse_indices(ids, info.vocabulary_size, f"prompts[{index}]", allow_negative=False)
        parsed_prompts.append(prompt if isinstance(prompt, Prompt) else Prompt(ids.astype(np.int32)))
    if not parsed_prompts:
        raise SetupError("`prompts` is empty. Give at least one.")
    return parsed_prompts


def _split_prompts(prompts: Any) -> Iterator[Any]:
    """Yield each prompt of `prompts`."""
    prompts = convert_tensors(prompts)
    if isinstance(prompts, Mapping):
        yield from _split_encoding(prompts)
    elif isinstance(prompts, str) or hasattr(type(prompts), "ids") or isinstance(prompts, Prompt):
        yield prompts
    elif not _is_ordered(prompts):
        raise _build_form_error(prompts, "prompts")
    elif (items := convert_tensors(list(prompts))) and (isinstance(items[0], Number) or _is_message(items[0])):
        yield items
    else:
        for item in items:
            yield from _split_encoding(item) if isinstance(item, Mapping) else [item]


def _is_ordered(value: Any) -> bool:
    """Return whether iterating over `value` gives its items in an order that the caller knows."""
    is_scalar = getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not (is_scalar or isinstance(value, bytes | bytearray | Set | pd.DataFrame))


def _is_message(value: Any) -> bool:
    """Return whether `value` is a chat message."""
    return isinstance(value, Mapping) and "role" in value


def _build_form_error(value: Any, argument: str) -> SetupError:
    """Return the error for a `value` that has none of the accepted forms of a prompt."""
    return SetupError(
        f"`{argument}` is {reprlib.repr(value)}. A prompt is a text, a list of token ids, a tokenizer's output or a "
        "list of chat messages."
    )


def _split_encoding(encoding: Mapping[str, Any]) -> Iterator[Ints]:
    """Yield the ids of each prompt in a tokenizer's output, without those that its attention mask hides."""
    if "input_ids" not in encoding:
        raise _build_form_error(encoding, "prompts")
    for key in _MODEL_INPUTS:
        if encoding.get(key) is not None and (key != "token_type_ids" or any(map(np.any, _list_rows(encoding, key)))):
            raise SetupError(f"`prompts` has `{key}`, and graphicl gives a model only token ids. Remove that key.")
    rows = _list_rows(encoding, "input_ids")
    masks = [None] * len(rows) if encoding.get("attention_mask") is None else _list_rows(encoding, "attention_mask")
    if len(masks) != len(rows):
        raise SetupError(f"`prompts` has {len(rows)} rows of input_ids and {len(masks)} of attention_mask.")
    yield from map(_remove_padding, rows, masks)


def _list_rows(encoding: Mapping[str, Any], key: str) -> list[Any]:
    """Return `encoding[key]` as a list with one row for each prompt."""
    values = convert_tensors(encoding[key])
    if not _is_ordered(values) or isinstance(values, str):
        raise SetupError(f"`prompts` has {reprlib.repr(values)} as its {key}. Give a tokenizer's output.")
    return list(values) if len(values) and _is_ordered(values[0]) else [values]


def _remove_padding(row: Any, mask: Any) -> Ints:
    """Return the ids in `row` whose attention `mask` is nonzero, which must be contiguous."""
    ids = parse_integers(row, "prompts.input_ids")
    if mask is None:
        return ids
    attended = np.flatnonzero(mask)
    if np.shape(mask) != ids.shape or not len(attended) or attended[-1] - attended[0] >= len(attended):
        raise SetupError(
            f"`prompts` has the attention_mask {reprlib.repr(np.asarray(mask).tolist())} for {len(ids)} ids. It must "
            "have their length and one run of ones, with padding only at the ends."
        )
    return ids[attended]


def _encode_prompt(prompt: Any, info: ModelInfo, argument: str) -> Sequence[int] | Ints:
    """Return the token ids of one prompt. A text gets the model's start tokens, unless it has them already."""
    if isinstance(prompt, Prompt):
        return prompt.ids
    if isinstance(prompt, str):
        ids = info.encode(prompt)
        has_start = ids[:1] == list(info.start_tokens[:1])  # As a rendered chat template has.
        return ids if has_start else [*info.start_tokens, *ids]
    if hasattr(type(prompt), "ids"):  # An Encoding of the tokenizers library.
        return _remove_padding(prompt.ids, prompt.attention_mask)
    if not _is_ordered(prompt):
        raise _build_form_error(prompt, argument)
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        return _encode_messages(prompt, info, argument)
    return parse_integers(prompt, argument)


def _encode_messages(messages: Sequence[Mapping[str, Any]], info: ModelInfo, argument: str) -> list[int]:
    """Return the token ids of `messages` under the model's chat template."""
    if info.encode_chat is None:
        raise SetupError(f"`{argument}` is chat messages, and '{info.name}' has no chat template. Give a text.")
    try:
        return info.encode_chat(messages)
    except Exception as error:  # A template can raise anything.
        raise SetupError(f"The chat template rejects `{argument}`: {get_first_line(error)}.") from error
