"""A store key covers exactly the code that can change the stored value."""

import ast
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from typing import NamedTuple

import numpy as np
import pytest

import graphicl
from graphicl.errors import SetupError
from graphicl.execution.measurement import Measurement, Trial
from graphicl.models.protocol import Prompt
from graphicl.store.fingerprint import compute_fingerprint
from tests.helpers.paths import ROOT
from tests.helpers.processes import run_python

USER_MODULE_SOURCE = """
import functools
import numpy as np
import top_level_dependency
from graphicl.verdict import Above

SCALE, TABLE, WORDS = 2, np.arange(3), {"a", "b", "c"}

class Reader:
    offset = 1

    @property
    def gain(self):
        return 5

@functools.cache
def compute_cached(depth, power=2):
    return compute_cached(depth - 1) if depth else SCALE**power + TABLE.sum() + len(WORDS)

@functools.singledispatch
def compute_generic(value):
    return 11

def measure(subject, trials):
    from local_dependency import get_bias
    terms = [compute_cached(1), compute_generic(0), Reader().gain, top_level_dependency.get_shift(), get_bias()]
    return [{"value": np.mean(terms, axis=None)} for _ in trials]

def test_claim(expect):
    expect(measure, Above(0))
"""
MODULE_SOURCES = {
    "user_module": USER_MODULE_SOURCE,
    "top_level_dependency": "def get_shift():\n    return 7\nUNUSED = 1",
    "local_dependency": "def get_bias():\n    return 9",
}


@pytest.fixture
def fingerprint_after_edit(tmp_path, monkeypatch):
    """A function that applies one replacement to the user's modules, and fingerprints their measurement function."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_edited_fingerprint(old="", new=""):
        """Return the fingerprint of `user_module.measure` after replacing `old` with `new` in the sources."""
        assert not old or sum(source.count(old) for source in MODULE_SOURCES.values()) == 1
        for name, source in MODULE_SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        invalidate_caches()
        try:
            return compute_fingerprint(import_module("user_module").measure)
        finally:
            for name in MODULE_SOURCES:
                sys.modules.pop(name, None)

    return compute_edited_fingerprint


@pytest.mark.parametrize(
    "edit",
    [
        ("np.mean", "np.sum"),
        ("axis=None", "dtype=None"),
        ("SCALE**power", "SCALE*power"),
        ("= 2, np", "= 3, np"),
        ("arange(3)", "arange(4)"),
        ('"c"', '"c", "d"'),
        ("power=2", "power=3"),
        ("offset = 1", "offset = 2"),
        ("return 11", "return 12"),
        ("return 5", "return 6"),
        ("return 7", "return 8"),
        ("return 9", "return 10"),
    ],
    ids=lambda edit: edit[1],
)
def test_editing_referenced_code_or_data_changes_the_fingerprint(fingerprint_after_edit, edit):
    assert fingerprint_after_edit(*edit) != fingerprint_after_edit()


@pytest.mark.parametrize(
    "edit",
    [
        ("import functools", "# A comment.\n\nimport functools"),
        ("    from local_dependency", '    """A docstring."""\n    from local_dependency'),
        ("    offset", '    """A docstring."""\n    offset'),
        ("Above(0)", "Above(1)"),
        ("UNUSED = 1", "UNUSED = 2"),
    ],
    ids=lambda edit: edit[1],
)
def test_editing_comments_docstrings_or_unreferenced_code_preserves_the_fingerprint(fingerprint_after_edit, edit):
    assert fingerprint_after_edit(*edit) == fingerprint_after_edit()


def test_fingerprint_is_deterministic_across_processes(fingerprint_after_edit, tmp_path):
    script = (
        "import user_module\n"
        "from graphicl.store.fingerprint import compute_fingerprint\n"
        "print(compute_fingerprint(user_module.measure))"
    )
    expected = fingerprint_after_edit()
    for hash_seed in ("1", "2"):  # The second process loads the modules from cached bytecode.
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.stdout.strip() == expected, process.stderr


def test_functions_with_the_same_name_have_separate_keys(tmp_path):
    study = graphicl.load("reference:copier", profile="smoke", store=tmp_path)

    def create_closure(value):
        """Return a measurement function that captures `value`."""
        return lambda batch: [{"value": np.array(value + study.seed)}]

    functions = [lambda *_: [{"value": np.array(1)}], lambda *_: [{"value": np.array(2)}], *map(create_closure, (3, 4))]
    chunks = [next(study.measure(Measurement(function), [Trial((Prompt(np.arange(3)),))])) for function in functions]
    assert [chunk["value"] for chunk in chunks] == [1, 2, 3, 4]


def test_unpicklable_reference_raises_an_error_that_names_its_type():
    lock = threading.Lock()
    with pytest.raises(SetupError, match=r"cannot be part of the store's key \(cannot pickle '_thread.lock'"):
        Measurement(lambda batch: lock)


MEASUREMENT_SCRIPT = """
import graphicl
study = graphicl.load("reference:copier", profile="smoke", store="store")
print(study.learning()["accuracy"].mean(), study.runner.cost.prompts)
"""
PACKAGE_DIRECTORY = ROOT / "graphicl"
ENGINE_MODULE_PATHS = sorted(
    path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in (PACKAGE_DIRECTORY / "models/engines").rglob("*.py")
)
NEW_STATEMENT = "ADDED_CONSTANT = 1"


class RunSummary(NamedTuple):
    accuracy: float
    prompt_count: float  # The prompts that were run, and not read from the store.


def run_measurement(directory, new_interpreter=False):
    """Run one experiment in a new process, with the copy of graphicl and the store that are in `directory`."""
    process = run_python("-c", MEASUREMENT_SCRIPT, cwd=directory, new_interpreter=new_interpreter)
    assert process.returncode == 0, process.stderr
    return RunSummary(*map(float, process.stdout.split()))


def append_line(path, line):
    path.write_text(f"{path.read_text(encoding='utf-8')}\n{line}\n", encoding="utf-8")


@contextmanager
def edit_syntax_tree(path):
    """Yield the syntax tree of the module at `path`, and write it back on exit."""
    tree = ast.parse(path.read_bytes())
    yield tree
    path.write_text(ast.unparse(tree), encoding="utf-8")


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    """Return a directory with an unedited copy of graphicl."""
    directory = tmp_path_factory.mktemp("original")
    shutil.copytree(PACKAGE_DIRECTORY, directory / "graphicl")
    return directory


@pytest.fixture(scope="module")
def first_run(original_directory):
    """Return the summary of a run on the unedited copy. Its hash seed differs from that of the later runs."""
    summary = run_measurement(original_directory, new_interpreter=True)
    assert summary.prompt_count > 0
    return summary


@pytest.fixture
def package_copy(original_directory, first_run, tmp_path):
    """An editable copy of graphicl in `tmp_path`, next to a store that contains the chunks of `first_run`."""
    shutil.copytree(original_directory, tmp_path, dirs_exist_ok=True)
    return tmp_path / "graphicl"


@pytest.mark.slow
def test_comments_docstrings_and_unrelated_modules_do_not_invalidate_the_store(package_copy, first_run, tmp_path):
    with edit_syntax_tree(package_copy / "execution/measurement_functions.py") as tree:
        documented_nodes = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node)
        ]
        assert documented_nodes
        for node in documented_nodes:
            node.body[0].value = ast.Constant("A different docstring.")
    for path in package_copy.rglob("*.py"):
        append_line(path, "# A new comment.")
    append_line(package_copy / "report/templates/report.md.j2", "## A new heading")
    append_line(package_copy / "papers/graph_learning/estimators/steering.py", NEW_STATEMENT)
    append_line(package_copy / "figures.py", NEW_STATEMENT)
    assert run_measurement(tmp_path) == RunSummary(first_run.accuracy, prompt_count=0)


@pytest.mark.slow
def test_editing_a_measurement_function_invalidates_the_store(package_copy, first_run, tmp_path):
    with edit_syntax_tree(package_copy / "papers/graph_learning/shared_walks.py") as tree:
        ((chunk_literal, index),) = [
            (node, index)
            for node in ast.walk(tree)
            if isinstance(node, ast.Dict)
            for index, key in enumerate(node.keys)
            if isinstance(key, ast.Constant) and key.value == "accuracy"
        ]
        chunk_literal.values[index] = ast.BinOp(chunk_literal.values[index], ast.Div(), ast.Constant(2))
    assert run_measurement(tmp_path) == (pytest.approx(first_run.accuracy / 2), first_run.prompt_count)


@pytest.mark.slow
@pytest.mark.parametrize("module_path", [*ENGINE_MODULE_PATHS, "models/runtime/attention.py"])
def test_editing_an_engine_module_invalidates_the_store(package_copy, first_run, tmp_path, module_path):
    assert ENGINE_MODULE_PATHS
    append_line(package_copy / module_path, NEW_STATEMENT)
    assert run_measurement(tmp_path).prompt_count == first_run.prompt_count
