"""The Profile class, which validates each section that the experiments declare. The defaults are in paper.toml."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails

from graphicl.errors import SetupError
from graphicl.profile.values import Length, Lengths, Section
from graphicl.registry import Sizes, get_registry, register_section

FORMAT = 1
MAX_TOKENS = 1_000_000_000
_METADATA_KEYS = ("format", "name", "extends")


@register_section("prompt_format")
class PromptFormat(Section):
    """How the built-in experiments' prompts are given to the model.

    Attributes:
        chat: Whether each prompt is the start of the assistant's reply in the model's chat template.
        instruction: The user's message that it replies to.
    """

    chat: bool = False
    instruction: str = "Continue the text."


@dataclass(frozen=True)
class Profile:
    """The sizes, layers and tasks of a run.

    Attributes:
        name: The profile's name in reports.
        sections: The sections by name. Each is also an attribute, as in `profile.patching.pairs`.
    """

    name: str
    sections: Mapping[str, Section]

    @classmethod
    def from_content(cls, settings: Mapping[str, Any], origin: str = "The profile") -> "Profile":
        """Validate `settings` and return them as a profile.

        Args:
            settings: The parsed TOML, including `name` and all inherited values.
            origin: The prefix of error messages, such as the file's name.

        Raises:
            SetupError: For the first invalid setting, or if the run would exceed `MAX_TOKENS`.
        """
        schemas = get_registry().sections
        _validate_top_level_keys(settings, list(schemas), origin)
        sections = {
            name: _parse_section(name, schema, settings.get(name, {}), origin) for name, schema in schemas.items()
        }
        for name, section in sections.items():
            try:
                section.check_against(sections)
            except ValueError as error:
                raise SetupError(f"{origin}, at {name}: {error}.") from error
        token_count = sum(section.count_tokens() for section in sections.values())
        if token_count > MAX_TOKENS:
            raise SetupError(
                f"{origin}: the run has {token_count:,} tokens, and the limit is {MAX_TOKENS:,}. Use smaller sizes."
            )
        return cls(settings["name"], sections)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("sections", ()):
            raise AttributeError(f"The profile has no section '{name}'")
        return self.sections[name]

    def get_sizes(self, name: str) -> Section:
        """Return the section `name`, validated against its currently registered schema.

        In a notebook, the section may have been declared or redeclared after the profile was loaded.
        """
        schema = get_registry().sections[name]
        section = self.sections.get(name)
        if section is not None and type(section) is schema:
            return section
        explicit_values = section.model_dump(exclude_unset=True) if section is not None else {}
        return _parse_section(name, schema, explicit_values, f"The profile {self.name}")

    def to_content(self) -> dict[str, Any]:
        """Return the settings as plain data, which a report saves and `from_content` accepts."""
        sections = {name: section.model_dump(exclude_none=True) for name, section in self.sections.items()}
        return {"format": FORMAT, "name": self.name, **sections}

    @property
    def max_prompt_length(self) -> int:
        """The maximum prompt length in tokens, excluding the start token."""
        return max(
            length
            for section in self.sections.values()
            for lengths in section.list_prompt_lengths().values()
            for length in lengths
        )

    @property
    def vocabulary(self) -> list[str]:
        """The words that a reference subject must have as tokens."""
        return [word for section in self.sections.values() for word in section.list_words()]

    def scale_sample_sizes(self, factor: int) -> "Profile":
        """Return a copy in which each experiment has `factor` times as many independent units.

        This profile's prompts are a prefix of the copy's.
        """
        sections = dict(self.sections)
        for experiment in get_registry().experiments.values():
            if experiment.section and experiment.grows:
                sizes = self.get_sizes(experiment.section)
                scaled_counts = {key: factor * getattr(sizes, key) for key in experiment.grows}
                section = sections.get(experiment.section, sizes)
                sections[experiment.section] = section.model_copy(update=scaled_counts)
        return replace(self, sections=sections)

    def truncate_to(self, limit: int) -> tuple["Profile", list[str]]:
        """Return a copy whose prompt lengths are capped at `limit`, and a description of each change."""
        changes = []
        for name, section in self.sections.items():
            for key, lengths in section.list_prompt_lengths().items():
                excessive_lengths = [length for length in lengths if length > limit]
                if excessive_lengths:
                    changes.append(f"{name}.{key}: {', '.join(map(str, excessive_lengths))} cut to {limit}")
        sections = {name: section.truncate_to(limit) for name, section in self.sections.items()}
        return replace(self, sections=sections), changes


def _validate_top_level_keys(settings: Mapping[str, Any], section_names: Sequence[str], origin: str) -> None:
    """Raise SetupError if `settings` has an unsupported format version or an unknown section."""
    if settings.get("format", FORMAT) != FORMAT:
        raise SetupError(
            f"{origin}, at format: this version of graphicl reads format {FORMAT}. Upgrade it, or correct `format`."
        )
    for key in settings:
        if key not in section_names and key not in _METADATA_KEYS:
            raise SetupError(
                f"{origin}, at {key}: {_format_unknown_key(key, [*section_names, 'extends'])}. "
                "For a user-defined experiment, load the file that declares it first."
            )


def _parse_section(name: str, schema: Sizes, values: object, origin: str) -> Section:
    """Validate `values` against `schema`, a Section subclass or a mapping of defaults, or raise SetupError."""
    model = schema if isinstance(schema, type) else _create_section_model(name, schema)
    assert issubclass(model, Section)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # Report an unknown key first, because a misspelled key also causes a "missing" error.
        first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise SetupError(f"{origin}, at {name}{_format_validation_error(first_error, model)}.") from error


def _create_section_model(name: str, defaults: Mapping[str, Any]) -> type[Section]:
    """Create a Section subclass with one field for each key of `defaults`, typed like its default."""
    length_types = {"length": Length, "lengths": Lengths}
    fields: Any = {key: (length_types.get(key) or _infer_type(default), default) for key, default in defaults.items()}
    model: type[Section] = create_model(name, __base__=Section, **fields)
    return model


def _infer_type(value: Any) -> Any:
    """Return the type annotation for `value`. A list's element type is that of its first element."""
    if isinstance(value, list) and value:
        return list[_infer_type(value[0])]  # type: ignore[misc]
    return type(value)


def _format_validation_error(error: ErrorDetails, model: type[BaseModel]) -> str:
    """Format a pydantic error as its location in the section and a message, such as ".layers, item 2: ..."."""
    # Drop a name that follows a list index: pydantic adds it to identify a member of a union.
    location = [
        part for previous, part in pairwise(("", *error["loc"])) if isinstance(previous, str) or isinstance(part, int)
    ]
    prefix = "".join(f", item {part + 1}" if isinstance(part, int) else f".{part}" for part in location)
    if error["type"] == "extra_forbidden":
        valid_keys = _list_valid_keys(model, location[:-1])
        return f"{prefix}: {_format_unknown_key(str(location[-1]), valid_keys)}"
    if error["type"] == "missing":
        return f"{prefix}: this key is missing. Add it"
    input_suffix = "" if error["type"] == "value_error" else f", not {error['input']!r:.60}"
    return f"{prefix}: {error['msg'].removeprefix('Value error, ')}{input_suffix}"


def _list_valid_keys(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """Return the valid keys of the nested table at `location` in the section `model`."""
    root_schema = model.model_json_schema()
    table_schema = root_schema
    for part in location:
        field_schema = table_schema.get("properties", {}).get(part) or table_schema["additionalProperties"]
        table_schema = root_schema["$defs"][field_schema["$ref"].rpartition("/")[2]]
    return list(table_schema["properties"])


def _format_unknown_key(key: str, valid_keys: Sequence[str]) -> str:
    """Return the message for an unknown `key`, which suggests the closest valid key or lists them all."""
    matches = difflib.get_close_matches(key, valid_keys, n=1)
    suggestion = f"The nearest is `{matches[0]}`" if matches else f"Use one of {', '.join(valid_keys)}"
    return f"there is no such key. {suggestion}"
