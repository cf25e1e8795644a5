"""Finds the git commit of this copy of graphicl. setup.py also runs this file, so it must not import graphicl."""

import subprocess
from pathlib import Path

COMMIT_FILE = "COMMIT"  # A wheel includes this file in the package directory.


def get_commit(package_directory: Path) -> str | None:
    """Return the package's commit hash, with the suffix "-dirty" if there are uncommitted changes; None if unknown."""
    commit_path = package_directory / COMMIT_FILE
    if commit_path.is_file():
        return commit_path.read_text(encoding="ascii")
    if not (package_directory.parent / ".git").exists():  # A repository in a higher directory is the user's.
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        process = subprocess.run(command, cwd=package_directory, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return process.stdout.strip()
