"""Builds the command that repeats a run on any machine, with every default explicit and the weights pinned."""

import json
from collections.abc import Sequence
from typing import Any

from graphicl.execution.runner import Runner
from graphicl.models.reference import PREFIX
from graphicl.profile import Profile, load_profile
from graphicl.profile.loader import BUILT_IN_PROFILES
from graphicl.registry import get_registry


def build_rerun_command(runner: Runner, selection: Sequence[str], decide: object = None) -> list[str]:
    """Return the `graphicl check` command that repeats a run, as a list of arguments.

    Args:
        runner: The run's runner.
        selection: The pytest arguments that select the claims.
        decide: The value of --decide, or None.
    """
    info = runner.info
    options: dict[str, object] = {}
    if not get_registry().find_marker(info.name):
        options["model"] = info.name
        if not info.name.startswith(PREFIX):  # A reference subject is graphicl's own code, which its commit pins.
            options["revision"] = info.revision
    options |= {
        "tokenizer": info.tokenizer_name,
        "profile": _format_profile_option(runner.requested_profile),
        "device": info.device,
        "seed": runner.seed,
        "decide": decide,
    }
    if not get_registry().find_source(info.name):
        options |= {"dtype": info.dtype, "engine": None if info.engine == "reference" else info.engine}
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return ["graphicl", "check", *arguments, *selection]


def _format_profile_option(profile: Profile) -> str:
    """Return the value of --profile: a built-in profile's name, or else the shortest JSON that extends one.

    A custom profile is inlined because its file may change, or be missing on another machine.
    """
    if profile.name in BUILT_IN_PROFILES:
        return profile.name
    content = profile.to_content()

    def serialize_extension(base_name: str) -> str:
        """Return JSON that extends the profile `base_name` with the values in which `profile` differs from it."""
        base_content = load_profile(base_name).to_content()
        extension: dict[str, Any] = {"extends": base_name, "name": profile.name}
        for section in profile.sections:
            base_values = base_content.get(section, {})
            changed_values = {key: value for key, value in content[section].items() if base_values.get(key) != value}
            if changed_values:
                extension[section] = changed_values
        return json.dumps(extension, ensure_ascii=False, separators=(",", ":"))

    return min(map(serialize_extension, BUILT_IN_PROFILES), key=len)
