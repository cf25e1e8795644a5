"""Directories that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "compatibility" / "released" / "0.1.0"
SECOND_RELEASE = RELEASED.with_name("ed73551")
