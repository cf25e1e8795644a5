"""Digests of code, so that a stored value is never reused after the code that computed it has changed.

graphicl's code is hashed by module, including the module's transitive imports from graphicl. User code is hashed by
function, including everything that the function references, so that editing a claim does not invalidate a measurement
in the same file. Comments and docstrings are ignored in both cases.
"""

import ast
import dis
import hashlib
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from graphicl.errors import SetupError
from graphicl.store.keys import compute_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_SCALAR_TYPES = (bool, int, float, str)
_IGNORED_CLASS_ATTRIBUTES = {
    "__doc__",
    "__module__",
    "__firstlineno__",
    "__annotations__",
    "__dataclass_fields__",
    "_abc_impl",
}


def _read_module_sources() -> dict[str, bytes]:
    """Return the source of every module of graphicl, by qualified name."""
    sources = {}
    for path in _PACKAGE_DIRECTORY.rglob("*.py"):
        name_parts = path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts
        sources[".".join(name_parts).removesuffix(".__init__")] = path.read_bytes()
    return sources


# Read at import time, because a file that is edited during a run no longer matches the running code.
_MODULE_SOURCES = _read_module_sources()


@cache
def _parse_module(module_name: str) -> tuple[str, set[str]]:
    """Return the digest of a graphicl module without comments and docstrings, and the graphicl modules it imports."""
    tree = ast.parse(_MODULE_SOURCES[module_name])
    imported_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imported_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            member_names = (f"{node.module}.{alias.name}" for alias in node.names)
            imported_names |= {name if name in _MODULE_SOURCES else str(node.module) for name in member_names}
    # Exclude figure modules: an experiment's module imports its figures only to register them.
    dependencies = {name for name in imported_names & set(_MODULE_SOURCES) if "figures" not in name.split(".")}
    return compute_digest(ast.unparse(tree)), dependencies


def list_modules(package: str) -> list[str]:
    """Return the names of all modules in graphicl's `package`, including those that nothing imports by name."""
    return [module_name for module_name in _MODULE_SOURCES if f"{module_name}.".startswith(f"{package}.")]


@cache
def fingerprint_modules(*module_names: str) -> str:
    """Return a digest of the named graphicl modules and their transitive imports from graphicl."""
    digests = {}
    pending_names = list(module_names)
    while pending_names:
        module_name = pending_names.pop()
        if module_name not in digests:
            digests[module_name], dependencies = _parse_module(module_name)
            pending_names += dependencies
    return compute_digest(digests)


def compute_fingerprint(value: object) -> str:
    """Return a digest of a function or any other object, including the code and data that it references.

    Raises:
        SetupError: If `value` references an object that cannot be pickled.
    """
    buffer = io.BytesIO()
    try:
        user_package = str(getattr(value, "__module__", "")).partition(".")[0]
        _Fingerprinter(buffer, user_package).dump(value)
    except (pickle.PicklingError, TypeError, RecursionError, ValueError) as error:
        raise SetupError(
            f"{getattr(value, '__qualname__', 'A measurement function')} references an object that cannot be part of "
            f"the store's key ({error}). Create that object inside the function, from plain values."
        ) from error
    return hashlib.sha256(buffer.getvalue()).hexdigest()


class _Fingerprinter(pickle.Pickler):
    """A pickler that serializes functions, classes and modules by content, where pickle would write only a name."""

    def __init__(self, file: io.BytesIO, user_package: str) -> None:
        super().__init__(file)
        self._user_package = user_package  # Treated as user code even if it is installed in site-packages.
        # Maps id(definition) to (visit index, definition). The reference keeps the id from being reused.
        self._visited: dict[int, tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> Any:
        """Return a deterministic substitute to pickle for `value`, or None to pickle `value` itself."""
        # Bypass pickle's memo. It records object identity, which for constants depends on whether the module was
        # loaded from cached bytecode.
        if type(value) in (str, tuple):
            return value.encode(errors="backslashreplace") if isinstance(value, str) else [None, *value]
        if isinstance(value, FunctionType | type | ModuleType):
            if id(value) in self._visited:
                return self._visited[id(value)][0]
            self._visited[id(value)] = len(self._visited), value
            return self._describe_definition(value)
        if isinstance(value, CodeType):
            parameter_names = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return list(_iterate_instructions(value)), parameter_names
        if isinstance(value, set | frozenset):
            return sorted(map(compute_fingerprint, value))
        if isinstance(value, MappingProxyType):
            return [dict(value)]
        if isinstance(value, property | cached_property):
            return [getattr(value, "fget", None) or value.func]  # type: ignore[union-attr]
        if hasattr(type(value), "get_key_parts"):
            return [value.get_key_parts()]
        if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):
            # A pickled tensor contains a memory address.
            return compute_digest(str(value.dtype), np.asarray(value.detach().cpu().double()))
        wrapped = getattr(value, "__wrapped__", None)
        if callable(wrapped) and not hasattr(value, "__self__"):
            return [type(value), wrapped]  # A functools cache, a staticmethod or a classmethod.
        return None

    def _describe_definition(self, definition: FunctionType | type | ModuleType) -> Any:
        """Return picklable data that determines the behaviour of a function, class or module."""
        module_name = _get_defining_module(definition)
        qualified_name = getattr(definition, "__qualname__", "")
        if module_name in _MODULE_SOURCES and not module_name.startswith("graphicl.claims"):
            # The data that a graphicl closure captures is also in its measurement's settings. Captured code is not.
            functions = [value for value in _get_closure_values(definition) if isinstance(value, FunctionType)]
            return qualified_name, fingerprint_modules(module_name), functions
        if self._is_library(module_name):
            return module_name, qualified_name, _fingerprint_library(module_name), _get_decorator_inputs(definition)
        if isinstance(definition, FunctionType):
            defaults = definition.__defaults__, definition.__kwdefaults__
            attributes = {name: value for name, value in vars(definition).items() if name != "pytestmark"}
            closure_values = _get_closure_values(definition)
            return definition.__code__, defaults, attributes, closure_values, list(self._iterate_references(definition))
        if isinstance(definition, type):
            slot_types = GetSetDescriptorType | MemberDescriptorType
            members = [
                (name, value)
                for name, value in vars(definition).items()
                if name not in _IGNORED_CLASS_ATTRIBUTES and not isinstance(value, slot_types)
            ]
            return definition.__bases__, members
        return [module_name]  # A user module's members are hashed with the functions that reference them.

    def _is_library(self, module_name: str) -> bool:
        """Return whether the module is in the standard library or in an installed package other than the user's."""
        module_path = getattr(sys.modules.get(module_name), "__file__", None)
        package = module_name.partition(".")[0]
        if module_path is None:
            return package in sys.stdlib_module_names
        is_installed = any(map(Path(module_path).is_relative_to, _LIBRARY_DIRECTORIES))
        return is_installed and (package != self._user_package or self._user_package in sys.stdlib_module_names)

    def _iterate_references(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        """Yield (name, value) for the globals, modules and members of user modules that `function` references."""
        code_objects = list(_iterate_code_objects(function.__code__))
        used_names = {name for code in code_objects for name in code.co_names}
        has_dynamic_lookup = not used_names.isdisjoint({"getattr", "vars"})
        instructions = [
            instruction
            for code in code_objects
            for instruction in dis.get_instructions(code)
            if instruction.opname != "EXTENDED_ARG"
        ]
        references = _get_loaded_globals(function, instructions)
        references += _resolve_local_imports(function, instructions)
        bound_values = [*_get_closure_values(function), *(function.__defaults__ or ())]
        references += [("", value) for value in bound_values if isinstance(value, ModuleType)]
        expanded_modules = set()
        for name, value in references:  # The loop appends to `references`, so that it also reaches submodules.
            yield name, value
            if isinstance(value, ModuleType) and value not in expanded_modules and not self._is_library(value.__name__):
                expanded_modules.add(value)
                references += [
                    (member_name, member)
                    for member_name, member in vars(value).items()
                    if member_name in used_names or (has_dynamic_lookup and not member_name.startswith("__"))
                ]


def _get_loaded_globals(function: FunctionType, instructions: Sequence[dis.Instruction]) -> list[tuple[str, object]]:
    """Return (name, value) for each global of `function` that `instructions` load, in order of first use."""
    global_names = dict.fromkeys(
        instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return [(name, function.__globals__[name]) for name in global_names if name in function.__globals__]


def _resolve_local_imports(function: FunctionType, instructions: Sequence[dis.Instruction]) -> list[tuple[str, object]]:
    """Import each module that an import statement in the body of `function` names, and return (name, module) pairs."""
    package = function.__globals__.get("__package__")
    modules: list[tuple[str, object]] = []
    # The two instructions before IMPORT_NAME load the relative import level and the from-list.
    for level, from_list, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if instruction.opname != "IMPORT_NAME":
            continue
        submodule_names = [f"{instruction.argval}.{member}".lstrip(".") for member in from_list.argval or ()]
        for name in (instruction.argval, *submodule_names):
            with suppress(ImportError):  # A name in the from-list need not be a module.
                modules.append((name, import_module("." * level.argval + name, package)))
    return modules


def _get_defining_module(definition: FunctionType | type | ModuleType) -> str:
    """Return the name of the module that contains the source of `definition`."""
    if isinstance(definition, FunctionType):
        # A wrapper copies `__module__` from the wrapped function, but keeps the globals of its defining module.
        return str(definition.__globals__.get("__name__"))
    return definition.__name__ if isinstance(definition, ModuleType) else definition.__module__


def _get_closure_values(definition: object) -> list[object]:
    """Return the values that a function's closure captures, or an empty list for any other object."""
    if not isinstance(definition, FunctionType):
        return []
    closure_values = []
    for cell in definition.__closure__ or ():
        with suppress(ValueError):  # The cell's variable has not been assigned yet.
            closure_values.append(cell.cell_contents)
    return closure_values


def _get_decorator_inputs(definition: object) -> list[object]:
    """Return the callables and scalars that a library function captures, directly or as the values of a dict.

    The function may be a decorator's wrapper, whose closure holds the user's functions and arguments.
    """
    captured_values: list[object] = []
    for value in _get_closure_values(definition):
        if type(value) is dict:
            captured_values.extend(value.values())
        else:
            captured_values.append(value)
    return [value for value in captured_values if callable(value) or type(value) in _SCALAR_TYPES]


@cache
def _fingerprint_library(module_name: str) -> str:
    """Return a digest of a library module's package version and, if it has one, its Python source file."""
    module_path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    version = getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", "")
    source = Path(module_path).read_bytes().hex() if module_path.endswith(".py") else ""
    return compute_digest(str(version), source)


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and, recursively, the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _iterate_instructions(code: CodeType) -> Iterator[object]:
    """Yield the exception table, then (opcode, argument) for each instruction.

    A constant is represented by its value, because adding a docstring would shift its index.
    """
    yield code.co_exceptiontable
    for instruction in dis.get_instructions(code):
        is_constant = instruction.opcode in dis.hasconst
        argument = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
        yield instruction.opcode, argument
