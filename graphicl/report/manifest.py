"""The manifest of the files that graphicl wrote in a directory. Only these managed files are replaced or removed."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from graphicl.common.files import stage_files, translate_write_errors, write_files

# Each line has a SHA-256 checksum and a relative path. Version 0.1.0 wrote only the file name.
MANIFEST_NAME = ".written"


def _format_entry(relative_path: str, content: bytes) -> str:
    """Return the manifest line for a file."""
    return f"{hashlib.sha256(content).hexdigest()} {relative_path}"


def _read_entries(directory: Path) -> list[str]:
    """Return the lines of the manifest in `directory`, or an empty list if it has no manifest."""
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.is_file():
        return []
    return manifest_path.read_text(encoding="utf-8", errors="replace").splitlines()


def _is_managed(directory: Path, relative_path: str, entries: list[str]) -> bool:
    """Return whether the file matches one of the manifest `entries`. A file that was edited belongs to the user."""
    path = directory / relative_path
    return path.is_file() and (path.name in entries or _format_entry(relative_path, path.read_bytes()) in entries)


def find_conflicting_files(directory: Path, files: Mapping[str, bytes], managed_paths: Iterable[str] = ()) -> list[str]:
    """Return the sorted relative paths of the unmanaged files and directories that writing `files` would change.

    Args:
        directory: The output directory.
        files: The contents to write, by relative path.
        managed_paths: Relative paths to treat as managed, whether or not the manifest lists them.
    """
    entries = _read_entries(directory)
    conflicts = []
    with translate_write_errors(directory):
        for relative_path in files.keys() - set(managed_paths):
            path = directory / relative_path
            if not path.exists() or _is_managed(directory, relative_path, entries):
                continue
            if path.is_dir() or path.read_bytes() != files[relative_path]:
                conflicts.append(relative_path)
    return sorted(conflicts)


def write_managed_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, given by relative path, to `directory` and record them in its manifest.

    Managed figures and tables that are not in `files` are removed, as they would be mistaken for this run's.
    """
    manifest_path = directory / MANIFEST_NAME
    previous_entries = _read_entries(directory)
    new_entries = [_format_entry(relative_path, content) for relative_path, content in files.items()]
    with stage_files({manifest_path: "\n".join(new_entries).encode()}):
        # During the write the manifest lists both runs' files, so that all stay managed if the process is killed.
        interim_manifest = {manifest_path: "\n".join(previous_entries + new_entries).encode()}
        write_files(interim_manifest | {directory / relative_path: content for relative_path, content in files.items()})
        with translate_write_errors(directory):
            for path in (*directory.glob("figures/*"), *directory.glob("tables/*")):
                relative_path = path.relative_to(directory).as_posix()
                if relative_path not in files and _is_managed(directory, relative_path, previous_entries):
                    path.unlink()
