"""Puts the commit into a wheel, for reports to name. All else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class WithCommit(build_py):
    def run(self) -> None:
        super().run()
        module = runpy.run_path("graphicl/common/commit.py")
        if not self.editable_mode and (commit := module["get_commit"](Path("graphicl").absolute())):
            Path(self.build_lib, "graphicl", module["COMMIT_FILE"]).write_text(commit, encoding="ascii")


setup(cmdclass={"build_py": WithCommit})
