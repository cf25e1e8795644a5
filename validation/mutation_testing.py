"""Mutation testing (`make faults`): installs each deliberate fault in a pytest process, where an assertion must fail.

Usage: python -m validation.mutation_testing [NAME_FILTER]

General mutation libraries (mutmut, cosmic-ray) do not fit: they edit syntax, and these faults are semantic.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from validation.mutations import plugin
from validation.mutations.catalogue import MUTATIONS

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Outcome:
    """Whether an assertion caught a mutation. `detail` is the failed test's name, or else the reason why not."""

    is_caught: bool
    detail: str

    def __str__(self):
        return self.detail if self.is_caught else f"NOT CAUGHT ({self.detail})"


def run_mutation(mutation):
    """Run the mutation's tests in a new process, up to the first failure, and return the Outcome."""
    command = [sys.executable, "-m", "pytest", "-p", plugin.__name__, f"--mutation={mutation.name}"]
    # Disable the cache, so that `pytest --last-failed` does not select these deliberate failures.
    command += [mutation.test_file, "-k", mutation.keyword, "-xq", "--tb=line", "-p", "no:cacheprovider"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")
    if process.returncode == pytest.ExitCode.OK:
        return Outcome(False, "no selected test failed")
    if process.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        return Outcome(False, f"-k '{mutation.keyword}' selects no test in {mutation.test_file}")
    for line in process.stdout.splitlines():
        if line.startswith(plugin.CRASHED_PREFIX):
            return Outcome(False, line)
        if line.startswith(plugin.CAUGHT_PREFIX) and process.returncode == pytest.ExitCode.TESTS_FAILED:
            return Outcome(True, line.removeprefix(plugin.CAUGHT_PREFIX))
    last_line = (process.stdout + process.stderr).strip().rpartition("\n")[2]
    return Outcome(False, f"pytest exited with code {process.returncode}: {last_line}")


def main(name_filter=""):
    """Run each mutation whose name contains `name_filter`, and return the exit code: 0 if all were caught."""
    mutations = [mutation for mutation in MUTATIONS if name_filter in mutation.name]
    if not mutations:
        print(f"No mutation's name contains '{name_filter}'", file=sys.stderr)
        return 2
    caught_count = 0
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        for mutation, outcome in zip(mutations, executor.map(run_mutation, mutations), strict=True):
            caught_count += outcome.is_caught
            print(f"{mutation.name}: {outcome}", flush=True)
    print(f"{caught_count} of {len(mutations)} faults were caught")
    return int(caught_count < len(mutations))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
