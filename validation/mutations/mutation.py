"""The Mutation class, and its installation in the running process."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pkgutil import resolve_name
from unittest import mock

from graphicl.registry import get_registry

_REBOUND_PACKAGES = ("graphicl", "tests")


@dataclass(frozen=True)
class Mutation:
    """A deliberate fault, and the tests of which at least one must fail when it is installed.

    Attributes:
        name: A unique description of the fault.
        target: The function, method, property or constant to replace, as "module:qualified.name".
        mutate: Takes the original object and returns its replacement. For a property, both are getter functions.
        test_file: The path of a test file, relative to the repository root.
        keyword: The -k expression that selects tests from `test_file`.
    """

    name: str
    target: str
    mutate: Callable
    test_file: str
    keyword: str


def _resolve_owner(target):
    """Return the module or class that holds `target`, and the name of the attribute."""
    module_name, _, qualified_name = target.partition(":")
    class_name, _, attribute_name = qualified_name.rpartition(".")
    return resolve_name(f"{module_name}:{class_name}"), attribute_name


def resolve_target(target):
    """Return the object that `target` names, or its getter function if it is a property.

    Raises:
        ImportError: If the module does not exist.
        AttributeError: If the module or class has no such attribute.
    """
    attribute = inspect.getattr_static(*_resolve_owner(target))
    if isinstance(attribute, property):
        return attribute.fget
    if isinstance(attribute, cached_property):
        return attribute.func
    return attribute


@contextmanager
def replace_target(target, mutate):
    """Replace `target` with `mutate(original)` in the whole process, and restore it on exit."""
    registry = get_registry()  # Imports every experiment, so that its references to the original can be rebound.
    owner, attribute_name = _resolve_owner(target)
    original = resolve_target(target)
    replacement = mutate(original)
    with ExitStack() as patches:
        if inspect.isclass(owner):
            patches.enter_context(_patch_class(owner, attribute_name, replacement))
        else:
            for module in _find_modules_with_global(attribute_name, original):
                patches.enter_context(mock.patch.object(module, attribute_name, replacement))
            for entries in (registry.experiments, registry.controls):
                patches.enter_context(_patch_registry_entries(entries, original, replacement))
        yield


def _patch_class(owner, attribute_name, replacement):
    """Return a patch of a class attribute. If that is a property, `replacement` is its new getter."""
    attribute = inspect.getattr_static(owner, attribute_name)
    if isinstance(attribute, property):
        replacement = attribute.getter(replacement)
    elif isinstance(attribute, cached_property):
        replacement = cached_property(replacement)
        replacement.__set_name__(owner, attribute_name)
    return mock.patch.object(owner, attribute_name, replacement)


def _find_modules_with_global(name, value):
    """Return the imported modules of `_REBOUND_PACKAGES` in which the global `name` is `value`."""
    return [
        module
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] in _REBOUND_PACKAGES and vars(module).get(name) is value
    ]


def _patch_registry_entries(entries, original, replacement):
    """Return a patch of `entries`, a dict of frozen dataclasses, that sets each field that is `original`."""
    mutated_entries = {}
    for name, entry in entries.items():
        changes = {field.name: replacement for field in fields(entry) if getattr(entry, field.name) is original}
        if changes:
            mutated_entries[name] = replace(entry, **changes)
    return mock.patch.dict(entries, mutated_entries) if mutated_entries else ExitStack()
