"""Reads the code blocks in the docs."""

import re

from tests.helpers.paths import ROOT


def read_code_blocks(page, language):
    """Return the contents of the fenced `language` code blocks in docs/`page`."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
