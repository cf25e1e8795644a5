"""Finds a user's fixtures, so that a precondition or a control can call them outside pytest."""

import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest

Fixture = Callable[..., Any]


@pytest.fixture
def _sample_fixture() -> None:
    """Provide an instance of pytest's fixture definition class, which is not public."""


def find_fixture(name: str, claim: Callable[..., None], plugins: Iterable[object]) -> Fixture | None:
    """Return the undecorated function of the user-defined fixture `name`, or None if there is none.

    The search order is the module of `claim`, each conftest.py above it from the nearest, and then the other
    `plugins`, except those of graphicl and pytest.
    """
    claim_module = sys.modules.get(claim.__module__)
    visible_plugins = _list_visible_plugins(plugins, Path(inspect.getfile(claim)).parent)
    for module in (claim_module, *visible_plugins):
        if module is None:
            continue
        for member in vars(module).values():
            if isinstance(member, type(_sample_fixture)) and member.name == name:
                function: Fixture = inspect.unwrap(member)
                return function
    return None


def _list_visible_plugins(plugins: Iterable[object], directory: Path) -> list[object]:
    """Return the user's `plugins` whose fixtures apply in `directory`, with the deepest conftest.py first."""
    plugins_with_depth = []
    for plugin in plugins:
        path = Path(getattr(plugin, "__file__", None) or "")
        if path.name == "conftest.py":
            if directory.is_relative_to(path.parent):
                plugins_with_depth.append((len(path.parts), plugin))
        elif inspect.ismodule(plugin) and not plugin.__name__.startswith(("graphicl.", "_pytest.")):
            plugins_with_depth.append((0, plugin))
    return [plugin for _, plugin in sorted(plugins_with_depth, key=lambda entry: -entry[0])]
