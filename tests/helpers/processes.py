"""Starts Python processes from a fork server, which saves each of them several seconds of imports.

The processes share one hash seed, and the libraries in `_PRELOADED_MODULES` have already read their environment
variables. A test that depends on either, or on what gets imported, needs a new interpreter.
"""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch

_PRELOADED_MODULES = [
    "jinja2",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "networkx",
    "pandas",
    "pydantic.main",
    "pytest",
    "rich.progress",
    "scipy.interpolate",
    "scipy.stats",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "typer",
]
_INITIAL_ENVIRONMENT = dict(os.environ)  # The test that starts the server may have patched `os.environ`.


@cache
def _start_server():
    """Return the fork server's process, which starts on the first call and stops when this process exits."""
    # macOS's system libraries and CUDA's driver are unusable in a child if they were initialised before the fork.
    can_preload = sys.platform == "linux" and not torch.cuda.is_available()
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    server = subprocess.Popen(
        [*command, *(_PRELOADED_MODULES if can_preload else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=_INITIAL_ENVIRONMENT,
    )
    atexit.register(server.communicate)
    return server


def _send_request(**request):
    """Send `request` to the fork server, and return its response."""
    server = _start_server()
    print(json.dumps(request, default=str), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


class ForkedProcess:
    """A Python process from the fork server, whose `pid`, `returncode`, `poll` and `wait` are as in `Popen`."""

    def __init__(self, *arguments, cwd, max_file_bytes=None):
        """Start `python ARGUMENTS` in `cwd`. `arguments` begin with -m or -c, and `max_file_bytes` is RLIMIT_FSIZE."""
        self.returncode = None
        self._output_files = [NamedTemporaryFile("r", encoding="utf-8") for _ in ("stdout", "stderr")]  # noqa: SIM115
        self.pid = _send_request(
            arguments=list(map(str, arguments)),
            cwd=Path(cwd).absolute(),
            environment=dict(os.environ),
            output_paths=[file.name for file in self._output_files],
            max_file_bytes=max_file_bytes,
        )

    def poll(self):
        """Return the exit status, or None if the process is still running."""
        return self.wait(os.WNOHANG)

    def wait(self, wait_options=0):
        """Return the exit status from `waitpid` with `wait_options`. Once there is one, set `stdout` and `stderr`."""
        if self.returncode is None:
            self.returncode = _send_request(pid=self.pid, wait_options=wait_options)
            if self.returncode is not None:
                self.stdout, self.stderr = (file.read() for file in self._output_files)
                for file in self._output_files:
                    file.close()
        return self.returncode


def run_python(*arguments, cwd, new_interpreter=False):
    """Run `python ARGUMENTS` in `cwd`, and return the finished process, with `returncode`, `stdout` and `stderr`.

    The process is forked from the server unless `new_interpreter` is True.
    """
    if new_interpreter:
        return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    process = ForkedProcess(*arguments, cwd=cwd)
    process.wait()
    return process
