"""Rendering of the Jinja templates. Every value is escaped, so user input is never interpreted as markup."""

import base64
import hashlib
import mimetypes
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from graphicl.report import formatting
from graphicl.report.gauge import Gauge
from graphicl.report.outline import build_anchor


def escape_markdown(value: object) -> str:
    """Return `value` as one line of text, with Markdown and HTML syntax escaped."""
    single_line = " ".join(str(value).split())
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", single_line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def encode_data_url(file_name: str, content: bytes | str) -> str:
    """Return `content` as a base64 data URL, which keeps a page self-contained.

    The extension of `file_name` determines the MIME type.
    """
    extension = "." + file_name.rpartition(".")[2]
    mime_type = mimetypes.types_map.get(extension, "text/plain")
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
    return f"data:{mime_type};base64,{encoded}"


@cache
def _get_environment(is_markdown: bool) -> Environment:
    """Return the Jinja environment that escapes values as Markdown or as HTML. It compiles each template once."""
    environment = Environment(
        loader=PackageLoader("graphicl.report"),
        autoescape=not is_markdown,
        finalize=escape_markdown if is_markdown else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        formatting=formatting, Gauge=Gauge, build_anchor=build_anchor, encode_data_url=encode_data_url
    )
    return environment


def render_template(template_name: str, **context: Any) -> str:
    """Render templates/`template_name`.j2 with the variables in `context`.

    Values are escaped as Markdown if `template_name` ends in ".md", and otherwise as HTML.
    """
    script = files("graphicl.report").joinpath("templates/page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _get_environment(template_name.endswith(".md")).get_template(f"{template_name}.j2")
    return template.render(script=script, script_hash=script_hash, **context)
