"""Rendering of the figures that experiments declare, from saved tables."""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Self

import matplotlib
from PIL import Image
from pydantic import BaseModel, StringConstraints

from graphicl.figures import STYLE, Drawing, Tables
from graphicl.registry import convert_to_kebab_case, get_figure_name, get_registry, get_required_parameters

_DPI = 120
_CSS_PIXELS_PER_INCH = 96
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]


class RenderedFigure(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """A figure rendered to image files.

    Attributes:
        name: The file name, without an extension.
        title: The figure's title.
        caption: The text below the figure.
        png: The contents of the PNG file.
        svg: The contents of the SVG file, or empty if there is none.
        tables: The names of the tables that the figure is drawn from.
    """

    name: FileName
    title: str
    caption: str
    png: bytes
    svg: bytes = b""
    tables: list[FileName] = []

    @classmethod
    def from_drawing(cls, draw: Callable[..., Any], drawing: Drawing, table_names: Iterable[str] = ()) -> Self:
        """Render `drawing` to PNG and SVG.

        Args:
            draw: The figure function that returned `drawing`. It determines the file name.
            drawing: The matplotlib figure, with its title and caption.
            table_names: The names of the tables that it is drawn from.
        """
        png_buffer = io.BytesIO()
        drawing.figure.savefig(png_buffer, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})
        svg_buffer = io.BytesIO()
        drawing.figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
        return cls(
            name=get_figure_name(draw),
            title=drawing.title,
            caption=drawing.caption,
            png=png_buffer.getvalue(),
            svg=svg_buffer.getvalue(),
            tables=list(table_names),
        )

    @property
    def width(self) -> int:
        """The width in CSS pixels at which the figure's text has its nominal font size."""
        return round(Image.open(io.BytesIO(self.png)).width * _CSS_PIXELS_PER_INCH / _DPI)

    @property
    def files(self) -> dict[str, bytes]:
        """The contents of each non-empty image by file name, with the SVG first."""
        images = {"svg": self.svg, "png": self.png}
        return {f"{self.name}.{extension}": content for extension, content in images.items() if content}


def apply_style() -> AbstractContextManager[None]:
    """Return a context manager that applies graphicl's matplotlib style."""
    return matplotlib.rc_context(STYLE)


def render_figures(tables: Tables, built_in: bool) -> tuple[list[RenderedFigure], list[str]]:
    """Render each registered figure whose first table is in `tables`.

    Args:
        tables: The saved tables by name.
        built_in: True for the figures of graphicl's experiments, and False for those of user-defined experiments.

    Returns:
        The rendered figures, and an error message for each figure that raised an exception.
    """
    figures: list[RenderedFigure] = []
    errors: list[str] = []
    experiments = [
        experiment for experiment in get_registry().experiments.values() if experiment.is_built_in == built_in
    ]
    for experiment in sorted(experiments, key=lambda experiment: experiment.function.__module__):
        for draw in experiment.figures:
            base_names = [convert_to_kebab_case(name) for name in get_required_parameters(draw)]
            parameter_values = _list_parameter_values(base_names[0], tables) if experiment.parameters else []
            has_table = bool(parameter_values) if experiment.parameters else base_names[0] in tables
            if not has_table:
                continue
            try:
                figures.append(_render_figure(draw, tables, base_names, parameter_values))
            except Exception as error:  # A failing figure must not prevent the report from being written.
                errors.append(describe_figure_error(error))
    return figures, errors


def _render_figure(
    draw: Callable[..., Drawing], tables: Tables, base_names: Sequence[str], parameter_values: Sequence[str]
) -> RenderedFigure:
    """Call `draw` with one argument for each of `base_names`, and render its drawing.

    An argument is the table of that name or, if there are `parameter_values`, a dict of tables by parameter value.
    """
    arguments: list[object]
    if parameter_values:
        arguments = [{value: tables[f"{name}-{value}"] for value in parameter_values} for name in base_names]
        table_names = [f"{name}-{value}" for name in base_names for value in parameter_values]
    else:
        arguments = [tables[name] for name in base_names]
        table_names = list(base_names)
    with apply_style():
        return RenderedFigure.from_drawing(draw, draw(*arguments), table_names)


def _list_parameter_values(base_name: str, table_names: Iterable[str]) -> list[str]:
    """Return the sorted parameter values for which a table "{base_name}-{value}" was saved.

    A table with the name of an experiment is excluded, although it may start with the same prefix.
    """
    experiment_names = {convert_to_kebab_case(name) for name in get_registry().experiments}
    prefix = f"{base_name}-"
    return sorted(
        name.removeprefix(prefix) for name in table_names if name.startswith(prefix) and name not in experiment_names
    )


def describe_figure_error(error: Exception) -> str:
    """Return a short description of an `error` raised by a figure function. A KeyError means missing data."""
    if isinstance(error, KeyError):
        return f"no table or column {error}"
    return f"{type(error).__name__}: {error}"
