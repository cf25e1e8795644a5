"""Locates a checkpoint's files, on the hub or in a directory, and computes the revision that identifies them."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub import errors as hub_errors

from graphicl.errors import SetupError
from graphicl.models.loading.load_errors import get_http_status, reject_lfs_pointers, translate_load_errors
from graphicl.store.disk import Store
from graphicl.store.keys import compute_digest

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = re.compile(
    r"(tokenizer|vocab|merges|special_tokens|added_tokens|tekken).*\.(json|txt)|.*\.(model|spm|tiktoken)(\.v\d+)?"
)
_MODEL_FILES = re.compile(r"(adapter_)?config\.json|.*\.safetensors(\.index\.json)?|.*_model.*\.bin(\.index\.json)?")
_HASH_CACHE_THRESHOLD_BYTES = 2**24  # The hashes of larger files are cached in the store.


@dataclass(frozen=True)
class Location:
    """A local directory, or a hub repository at one commit.

    Attributes:
        source: The repository's name, or the local directory's absolute path.
        directory: The local directory, or the repository's snapshot in the hub cache, into which `fetch_file`
            downloads.
    """

    source: str
    directory: Path

    @classmethod
    def resolve(
        cls, name: str, marker_files: tuple[str, ...], component: str = "model", commit: str | None = None
    ) -> "Location":
        """Return the location that `name` refers to.

        Args:
            name: A directory, or a hub repository with an optional `@revision`.
            marker_files: File names of which the location must have at least one.
            component: The noun for the location's content in error messages, such as "tokenizer".
            commit: A full commit hash that overrides the revision in `name`. Any other value is ignored.

        Raises:
            SetupError: If the location does not exist, cannot be accessed, or has none of `marker_files`.
        """
        local_path = Path(name).expanduser()
        if local_path.is_dir():
            location = cls(str(local_path.absolute()), local_path.absolute())
            with translate_load_errors(name, component):
                reject_lfs_pointers(location.list_files())
            if any(map(location.fetch_file, marker_files)):
                return location
            raise SetupError(
                f"The directory {name} has no {marker_files[0]}. Give the directory that save_pretrained wrote."
            )
        if local_path.is_file():
            raise SetupError(_explain_file_argument(name, component))
        repository, _, revision = name.partition("@")
        if commit and re.fullmatch("[0-9a-f]{40}", commit):
            revision = commit
        with translate_load_errors(name, component):
            for marker_file in marker_files:
                if path := _download_file(repository, marker_file, revision or None):
                    return cls(repository, path.parent)
            # Repeat the request to raise the hub's exception, which gives the cause.
            hf_hub_download(repository, marker_files[0], revision=revision or None)
        raise SetupError(f"'{name}' changed on the hub between two requests. Run again.")

    @property
    def local_directory(self) -> Path | None:
        """The local directory, or None for a hub repository."""
        return self.directory if self.source == str(self.directory) else None

    @property
    def commit(self) -> str | None:
        """The hub repository's commit hash, or None for a local directory."""
        return None if self.local_directory else self.directory.name

    def fetch_file(self, name: str) -> Path | None:
        """Return the path of the file `name`, downloaded if necessary, or None if it does not exist."""
        if (path := self.directory / name).is_file():
            return path
        if self.local_directory or try_to_load_from_cache(self.source, name, revision=self.commit) is _CACHED_NO_EXIST:
            return None
        with translate_load_errors(self.source):
            downloaded_path = _download_file(self.source, name, self.commit)
        if downloaded_path is None and not is_offline_mode():
            self._record_absence(name)
        return downloaded_path

    def _record_absence(self, name: str) -> None:
        """Write the hub cache's record of a 404. Its client omits that where a mirror's response names no commit."""
        record = self.directory.parents[1] / ".no_exist" / self.directory.name / name
        with suppress(OSError):  # The cache may be read-only.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()

    def list_files(self) -> list[Path]:
        """Return a local directory's weight, config and tokenizer files, or an empty list for a hub repository.

        Other files, such as notes, logs and optimiser state, are excluded.
        """
        paths = sorted(self.local_directory.iterdir()) if self.local_directory else []
        return [
            path
            for path in paths
            if path.is_file() and (_MODEL_FILES.fullmatch(path.name) or TOKENIZER_FILES.fullmatch(path.name))
        ]

    def read_file_stats(self) -> dict[str, tuple[int, ...]]:
        """Return the size, mtime, ctime and inode of each of `list_files`, by file name.

        Only the operating system sets ctime, so this also detects a copy that preserves size and mtime.
        """
        stats = {path.name: path.stat() for path in self.list_files()}
        return {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats.items()}

    def compute_revision(self, store: Store) -> str:
        """Return the commit, or a hash of the local files' contents. `store` caches each large file's hash."""
        if not self.local_directory:
            return str(self.commit)
        hashes = {}
        for name, file_stats in self.read_file_stats().items():
            path = self.local_directory / name
            key = compute_digest("sha256", str(path.resolve()), file_stats)
            is_large = file_stats[0] > _HASH_CACHE_THRESHOLD_BYTES
            chunk = store.get(key) if is_large else None
            if chunk is None:
                with translate_load_errors(self.source), path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").digest()
                chunk = {"sha256": np.frombuffer(digest, dtype=np.uint8)}
                if is_large:
                    with suppress(SetupError):  # The store may be read-only.
                        store.put(key, chunk)
            hashes[name] = chunk["sha256"]
        return f"sha256:{compute_digest(hashes)[:32]}"

    def load_pretrained(self, loader: Any, component: str = "model", **options: Any) -> Any:
        """Return `loader.from_pretrained(directory, **options)`. Call `fetch_file` first for the files that it needs.

        Raises:
            SetupError: If loading fails. The message calls the location's content a `component`.
        """
        with translate_load_errors(self.source, component):
            return loader.from_pretrained(str(self.directory), trust_remote_code=False, **options)


def _download_file(repository: str, name: str, revision: str | None) -> Path | None:
    """Return the file's path, or None after a 404. Under HF_HUB_OFFLINE, an uncached file counts as absent."""
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except hub_errors.EntryNotFoundError as error:
        if get_http_status(error) == 404 or is_offline_mode():
            return None
        raise


def _explain_file_argument(name: str, component: str) -> str:
    """Return the error message for a `name` that is a file where a directory is expected."""
    if name.lower().endswith(".gguf"):
        return f"The {component} '{name}' is a GGUF file, which graphicl cannot load. Give it in transformers' format."
    return f"The {component} '{name}' is a file. Give the directory that save_pretrained wrote."
