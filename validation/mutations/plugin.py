"""A pytest plugin that installs the mutation named by --mutation, and reports whether an assertion caught it.

Usage: python -m pytest -p validation.mutations.plugin --mutation=NAME TEST_FILE
"""

from contextlib import ExitStack

import pytest

from graphicl.verdict import Verdict
from validation.mutations.catalogue import MUTATIONS_BY_NAME
from validation.mutations.mutation import replace_target
from validation.mutations.wrappers import transform_result

CAUGHT_PREFIX = "mutation caught by: "
CRASHED_PREFIX = "mutation crashed: "


def pytest_addoption(parser):
    parser.addoption("--mutation", required=True, choices=MUTATIONS_BY_NAME, metavar="NAME", help="mutation to install")


def pytest_configure(config):
    """Install the mutation before collection, so that tests and claims import the replacement."""
    mutation = MUTATIONS_BY_NAME[config.getoption("mutation")]
    recorder = FailureRecorder()
    config.pluginmanager.register(recorder)
    patches = ExitStack()
    config.add_cleanup(patches.close)
    patches.enter_context(replace_target(mutation.target, mutation.mutate))
    patches.enter_context(
        replace_target("graphicl.evaluation.evaluator:create_error_result", transform_result(recorder.record_result))
    )


class FailureRecorder:
    """Separates failed assertions from crashes, which show nothing about the strength of the assertions."""

    def __init__(self):
        self.failed_test_names = []
        self.crash_messages = []

    def record_result(self, result):
        """Record a claim's exception, which reaches the test as an assertion on the verdict, and return `result`."""
        if result.verdict is Verdict.ERROR:
            self.crash_messages.append(f"{result.label}: {result.reason}")
        return result

    def pytest_exception_interact(self, node, call):
        if call.when == "call" and _is_test_assertion(call.excinfo, node.config.rootpath / "tests"):
            self.failed_test_names.append(node.name)
        else:
            self.crash_messages.append(f"{node.name}: {call.excinfo.exconly()}")

    def pytest_terminal_summary(self, terminalreporter):
        if self.crash_messages:
            terminalreporter.write_line(CRASHED_PREFIX + self.crash_messages[0])
        elif self.failed_test_names:
            terminalreporter.write_line(CAUGHT_PREFIX + self.failed_test_names[0])


def _is_test_assertion(excinfo, test_directory):
    """Return whether the exception is an assertion by code in `test_directory`, directly or through numpy.testing."""
    if not excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
        return False
    visible_entries = excinfo.traceback.filter(excinfo)  # Assertion helpers set `__tracebackhide__`.
    return str(visible_entries[-1].path).startswith(str(test_directory))
