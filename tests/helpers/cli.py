"""Runs the graphicl command in another process."""

import sys

from tests.helpers.processes import run_python

GRAPHICL_COMMAND = [sys.executable, "-m", "graphicl"]


def run_cli(*arguments, cwd, status=0, new_interpreter=False):
    """Run graphicl with `run_python`, assert that it exits with `status`, and return stdout followed by stderr."""
    process = run_python("-m", "graphicl", *arguments, cwd=cwd, new_interpreter=new_interpreter)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout + process.stderr
