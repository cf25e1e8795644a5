"""Declares, validates and reads the plugin's command-line options."""

import os
import shlex
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import pytest

from graphicl.common.options import OPTION_HELP, check_arguments, expand_argument_files
from graphicl.comparison.regression import BaselineMode
from graphicl.errors import SetupError
from graphicl.execution.settings import Settings
from graphicl.registry import get_registry

# The keyword arguments of `addoption`, for the options that are not plain strings without a default.
_OPTION_KWARGS: dict[str, dict[str, Any]] = {
    "model": {"action": "append", "metavar": "ID"},
    "engine": {"default": "replay"},
    "seed": {"type": int, "default": 0},
    "decide": {"metavar": "TOKENS"},
    "store": {"type": Path, "metavar": "DIR"},
    "report-dir": {"type": Path, "metavar": "DIR"},
    "baseline": {"metavar": "FILE"},
    "baseline-mode": {"choices": [mode.value for mode in BaselineMode], "default": BaselineMode.CHANGE.value},
    "save-baseline": {"action": "store_true"},
    "require": {"action": "append", "metavar": "EXPR"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add graphicl's options to pytest."""
    group = parser.getgroup("graphicl", "checking the papers' claims")
    for name, help_text in OPTION_HELP.items():
        group.addoption(f"--{name}", help=help_text, **_OPTION_KWARGS.get(name, {}))


def check_options(config: pytest.Config) -> None:
    """Raise pytest.UsageError for an option that would be ignored. The command line may override `addopts`."""
    argument_lists = (
        config.getini("addopts"),
        shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        config.invocation_params.args,
    )
    try:
        for arguments in argument_lists:
            check_arguments(expand_argument_files(map(str, arguments)))
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None
    if config.option.baseline == "none" and config.option.baseline_mode != BaselineMode.CHANGE:
        raise pytest.UsageError("--baseline-mode needs a baseline, and --baseline=none turns it off. Omit one.")


def read_settings_options(config: pytest.Config) -> Settings:
    """Return the `Settings` that pytest's options specify."""
    option = config.option
    return Settings(
        profile=option.profile,
        engine=option.engine,
        device=option.device,
        dtype=option.dtype,
        seed=option.seed,
        store=option.store,
        tokenizer=option.tokenizer,
        revision=option.revision,
    )


def build_selection_arguments(config: pytest.Config, subject_name: str) -> list[str]:
    """Return the arguments of `graphicl check` that select this session's claims about the subject `subject_name`.

    That command always collects all built-in claims, so paths among those are translated to a -k expression.
    """
    arguments, path_expression = _translate_collection_arguments(config.args)
    source_marker = get_registry().find_marker(subject_name)
    marker_expression = source_marker or config.option.markexpr
    if marker_expression not in ("", "gpu"):
        arguments += ["-m", marker_expression]
    option_expression = config.option.keyword
    if path_expression and option_expression:
        arguments += ["-k", f"({path_expression}) and ({option_expression})"]
    elif path_expression or option_expression:
        arguments += ["-k", path_expression or option_expression]
    if not source_marker:
        arguments += [f"--require={expression}" for expression in config.option.require or ()]
    return arguments


def _translate_collection_arguments(arguments: Sequence[str]) -> tuple[list[str], str]:
    """Translate pytest's paths and node ids for `graphicl check`.

    Returns:
        The paths of the user's claims with any --ignore-glob options, and a -k expression, which may be empty.
    """
    built_in_directory = Path(str(files("graphicl.claims"))).resolve()
    papers = sorted(path.parent.name for path in built_in_directory.glob("*/__init__.py"))
    user_claims_expression = " and ".join(f"not {paper}" for paper in papers)
    user_paths = []
    expressions = []
    for argument in arguments:
        path, *keywords = argument.split("::")
        resolved_path = Path(path).resolve()
        if resolved_path.is_relative_to(built_in_directory):
            keywords = [*resolved_path.relative_to(built_in_directory).parts, *keywords]
        else:
            user_paths.append(path)
            if not built_in_directory.is_relative_to(resolved_path):
                keywords = [resolved_path.name, *keywords] if keywords else [user_claims_expression]
        expressions.append(" and ".join(keywords))
    if set(expressions) == {user_claims_expression}:  # Avoid -k, as all of the user's claims are not a partial run.
        return [*user_paths, *(f"--ignore-glob=/*/claims/{paper}" for paper in papers)], ""
    if not all(expressions):  # An empty expression selects every claim.
        return user_paths, ""
    return user_paths, " or ".join(expressions)


def is_verbose(config: pytest.Config) -> bool:
    """Return whether -v was given, disregarding any -q in `addopts`."""
    return bool(config.get_verbosity() + config.getini("addopts").count("-q") > 0)
