"""Loads a profile from a built-in name, a TOML file, a JSON string or a mapping."""

import json
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from graphicl.errors import SetupError
from graphicl.profile.schema import Profile

BUILT_IN_PROFILES = ("smoke", "quick", "thorough", "paper")
_CUSTOM_PROFILE_NAME = "own"  # The name in reports of a user-defined profile that has no file.


def load_profile(name: str | Mapping[str, Any]) -> Profile:
    """Load and validate a profile.

    Args:
        name: The name of a built-in profile, or settings that extend one (by default `quick`). The settings are a
            mapping, a JSON object as a string, or the path of a TOML file.

    Raises:
        SetupError: If the profile cannot be read or is invalid.
    """
    if not isinstance(name, str):
        return Profile.from_content(_resolve_inheritance(dict(name), "The profile", _CUSTOM_PROFILE_NAME))
    origin = "The profile" if name.startswith("{") else name
    return Profile.from_content(read_settings(name), origin)


def read_settings(name: str) -> dict[str, Any]:
    """Return a profile's unvalidated settings, including inherited ones.

    Args:
        name: The name of a built-in profile, a JSON object as a string, or the path of a TOML file.

    Raises:
        SetupError: If the settings cannot be read or parsed, or extend an unknown profile.
    """
    if name in BUILT_IN_PROFILES:
        return {**read_built_in_profile(name), "name": name}
    if name.startswith("{"):
        return _parse_json_settings(name)
    return _read_toml_settings(name)


def _read_toml_settings(filename: str) -> dict[str, Any]:
    """Return the settings of a user's TOML file, including inherited ones."""
    path = Path(filename).expanduser()
    built_in_names = ", ".join(BUILT_IN_PROFILES)
    try:
        overrides = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(
            f"Cannot read the profile '{filename}': {error.strerror}. Use {built_in_names} or a TOML file."
        ) from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{filename} is not TOML in UTF-8: {error}. Fix the file and save it as UTF-8.") from error
    if not overrides:
        raise SetupError(f"{filename} is empty. Add settings to it, or use {built_in_names}.")
    # The suffix distinguishes the file from a built-in profile of the same name, whose baselines do not apply to it.
    return _resolve_inheritance(overrides, filename, f"{path.stem}.toml")


def _parse_json_settings(text: str) -> dict[str, Any]:
    """Return the settings of a JSON string, the form in which a report's command gives a user-defined profile."""
    try:
        overrides = json.loads(text)
    except ValueError as error:
        raise SetupError(
            f"The profile is not JSON: {error}. Copy the entire string, including its quotes, or pass a TOML file."
        ) from error
    name = str(overrides.pop("name", _CUSTOM_PROFILE_NAME))
    if name in BUILT_IN_PROFILES:
        name = _CUSTOM_PROFILE_NAME
    return _resolve_inheritance(overrides, "The profile", name)


def _resolve_inheritance(overrides: dict[str, Any], origin: str, name: str) -> dict[str, Any]:
    """Pop `extends` from `overrides`, and merge the rest into that built-in profile. Errors start with `origin`."""
    base_name = overrides.pop("extends", "quick")
    if base_name not in BUILT_IN_PROFILES:
        raise SetupError(
            f"{origin}, at `extends`: '{base_name}' is not a built-in profile. "
            f"Use one of {', '.join(BUILT_IN_PROFILES)}."
        )
    return {**merge_settings(read_built_in_profile(base_name), overrides), "name": name}


def read_built_in_profile(name: str) -> dict[str, Any]:
    """Return the unvalidated settings of the packaged file `name`.toml, including inherited ones."""
    settings = tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))
    if "extends" not in settings:
        return settings
    base_settings = read_built_in_profile(settings.pop("extends"))
    return merge_settings(base_settings, settings)


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Sections merge by key; a nested table, such as a graph, is replaced."""
    section_names = [name for name in base if isinstance(base[name], dict) and isinstance(overrides.get(name), dict)]
    merged_sections = {name: base[name] | overrides[name] for name in section_names}
    return base | overrides | merged_sections
