"""Runs pytest on the built-in claims and the user's, isolated from the user's pytest configuration."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import pytest


def run_claims(arguments: Sequence[str], *plugins: object) -> int:
    """Run pytest in-process on the built-in claims, with more `arguments` and `plugins`. Return its exit status."""
    claims_directory = Path(str(files("graphicl.claims")))
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    # A -m in `arguments` overrides this one.
    default_arguments = ["-c", str(claims_directory / "check.ini"), f"--rootdir={Path.cwd()}", "-m", "gpu"]
    return pytest.main([str(claims_directory), *default_arguments, *arguments], list(plugins))
