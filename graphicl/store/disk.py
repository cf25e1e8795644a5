"""The on-disk store of measurements: one checksummed safetensors file for each key."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.numpy import load, save

from graphicl.common.arrays import Arrays
from graphicl.common.files import translate_write_errors, write_file
from graphicl.errors import MeasurementError
from graphicl.store.keys import compute_digest

FORMAT = 1
_CHECKSUM_KEY = "__checksum__"
_SECONDS_PER_DAY = 86_400
# The names of the files that graphicl writes: locks, chunks and temporary files.
_STORE_FILE_PATTERN = re.compile(r"[0-9a-f]{64}(\.safetensors)?|\.[0-9a-f]{32}\.partial")


def validate_finite(arrays: Arrays) -> Arrays:
    """Return C-contiguous copies of `arrays`, or raise MeasurementError if any contains NaN or infinity."""
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise MeasurementError(
                f"The model returned a value that is not finite (in '{name}'), so nothing was stored. "
                "Half precision can overflow: try --dtype=float32."
            )
    return arrays


def _acquire_lock(lock: BaseFileLock, on_wait: Callable[[], None]) -> AbstractContextManager[object]:
    """Acquire `lock`, calling `on_wait` first if another process holds it.

    On a file system without locks, such as some NFS mounts, continue unlocked: the lock only avoids duplicate work.
    """
    try:
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            return lock.acquire()
    except NotImplementedError:  # Older releases of filelock raise this for ENOSYS.
        return nullcontext()
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS):
            return nullcontext()
        raise


class Store:
    """A persistent key-value store of chunks. A chunk is a dict of named arrays.

    Writes are atomic and reads are verified, so processes can share a store and can be killed at any point.

    Attributes:
        directory: The absolute path of the store's root. The default is the user's cache directory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = (directory or user_cache_path("graphicl")).expanduser().absolute()

    def get(self, key: str) -> Arrays | None:
        """Return the chunk for `key`, or None if it is missing or corrupted."""
        path = self._get_chunk_path(key)
        try:
            arrays = load(path.read_bytes())
        except (OSError, SafetensorError):
            return None
        with suppress(OSError):  # The store may be read-only.
            os.utime(path)  # `prune` treats the modification time as the time of last use.
        checksum = arrays.pop(_CHECKSUM_KEY, None)
        if checksum is None or checksum.tobytes().hex() != compute_digest(key, arrays):
            return None
        return arrays

    def put(self, key: str, arrays: Arrays) -> None:
        """Write `arrays` atomically as the chunk for `key`.

        Raises:
            MeasurementError: If a value is not finite.
            SetupError: If the file cannot be written.
        """
        arrays = validate_finite(arrays)
        checksum = np.frombuffer(bytes.fromhex(compute_digest(key, arrays)), dtype=np.uint8)
        write_file(self._get_chunk_path(key), save({**arrays, _CHECKSUM_KEY: checksum}))

    @contextmanager
    def lock(self, key: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold an inter-process lock on `key`, so that other processes wait for a measurement and do not repeat it.

        The operating system releases the lock if its holder dies.

        Args:
            key: The key to lock.
            on_wait: Called before blocking, if another process holds the lock.
        """
        lock_directory = self.directory / "locks"
        with translate_write_errors(lock_directory):
            lock_directory.mkdir(parents=True, exist_ok=True)
            acquired_lock = _acquire_lock(FileLock(lock_directory / key), on_wait)
        with acquired_lock:
            yield

    def list_files(self) -> Iterator[tuple[Path, int, float]]:
        """Yield (path, size in bytes, days since last use) for each file that graphicl wrote in the store."""
        now = time.time()
        for path in (*self.directory.glob("format-*/??/*"), *self.directory.glob("locks/*")):
            if _STORE_FILE_PATTERN.fullmatch(path.name):
                with suppress(FileNotFoundError):  # Another process has renamed or deleted the file.
                    file_status = path.stat()
                    yield path, file_status.st_size, (now - file_status.st_mtime) / _SECONDS_PER_DAY

    def prune(self, days: float) -> int:
        """Delete the files that have not been used for at least `days` days, and return the number of bytes freed."""
        expired_files = [(path, size) for path, size, age_days in self.list_files() if age_days >= days]
        with translate_write_errors(self.directory):
            for path, _ in expired_files:
                path.unlink(missing_ok=True)
        return sum(size for _, size in expired_files)

    def _get_chunk_path(self, key: str) -> Path:
        """Return the path of the chunk for `key`, in a subdirectory named after its first two digits."""
        return self.directory / f"format-{FORMAT}" / key[:2] / f"{key}.safetensors"
