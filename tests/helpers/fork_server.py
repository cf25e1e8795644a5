"""A server that imports third-party libraries once, and then forks a process for each Python command.

Usage: `python -P fork_server.py MODULE...`. Each line of stdin is a JSON request, and gets one JSON line on stdout.
The server never imports graphicl, so each process has its own registry and reads graphicl's source anew.
"""

import atexit
import gc
import json
import os
import resource
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType


def serve_requests():
    """Handle requests until stdin closes, and then return None. In a forked child, return the child's request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "pid" in request:
            pid, wait_status = os.waitpid(request["pid"], request["wait_options"])
            response = os.waitstatus_to_exitcode(wait_status) if pid else None
        elif (response := os.fork()) == 0:
            return request
        print(json.dumps(response), flush=True)
    return None


def run_command(arguments, cwd, environment, output_paths, max_file_bytes):
    """Run `arguments` as `python -m MODULE ...` or `python -c CODE ...` would. See `ForkedProcess` for the others."""
    for descriptor, path in enumerate([os.devnull, *output_paths]):
        with Path(path).open("r+b") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    option, target, *program_arguments = arguments
    sys.argv = [option, *program_arguments]
    sys.path.insert(0, cwd)
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main_module = ModuleType("__main__")
        exec(target, vars(main_module))


def exit_without_teardown(exit_statuses):
    """Exit with the status in `exit_statuses`, if any, because unloading the preloaded modules takes a second."""
    if exit_statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_statuses[0])


def main():
    """Import the modules in `sys.argv`, and serve requests. In a forked child, run its command."""
    exit_statuses = []
    atexit.register(exit_without_teardown, exit_statuses)  # It is registered first, so it runs last.
    gc.disable()
    for module_name in sys.argv[1:]:
        import_module(module_name)
    gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
    gc.enable()
    try:
        if child_request := serve_requests():
            run_command(**child_request)
        exit_statuses.append(0)
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            exit_statuses.append(system_exit.code)
        raise


if __name__ == "__main__":
    main()
