"""Atomic file writes and inter-process locks."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLock, Timeout

from graphicl.errors import SetupError

_LOCK_TIMEOUT_SECONDS = 300


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError in the block to a SetupError that names `directory` and the remedy."""
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"Cannot write in {directory}: {error.strerror}. Make room there, or choose another directory with "
            "--store or --report-dir, and run again. What was already measured is kept."
        ) from error


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically."""
    write_files({path: content.encode() if isinstance(content, str) else content})


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all of the files, or none if one cannot be written."""
    with stage_files(contents):
        pass


@contextmanager
def stage_files(contents: Mapping[Path, bytes]) -> Iterator[None]:
    """Write each file under a temporary name, and rename them all on exit unless a write or the block raises."""
    temporary_paths = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, content in contents.items():
            with translate_write_errors(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_paths[path].write_bytes(content)
        yield
        for path, temporary_path in temporary_paths.items():
            with translate_write_errors(path.parent):
                temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):  # The file was already renamed, or was never written.
                temporary_path.unlink()


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an inter-process lock on `path`. The lock is a sibling file, so it also works on NFS without lock support.

    Raises:
        SetupError: If the lock file cannot be created, or the timeout expires.
    """
    lock_file = path.with_name(f".{path.name}.lock")
    with translate_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = SoftFileLock(lock_file).acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise SetupError(f"Another run has locked {path}. If none is running, delete {lock_file}.") from None
    with lock:
        yield
