"""Export of results as a LaTeX table, which pdflatex compiles with only the longtable package."""

import re
import unicodedata
from collections.abc import Iterable

from graphicl.report import formatting
from graphicl.report.schema import Report
from graphicl.results import Result

# Characters that are written with the command \text<name>.
_SYMBOL_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
    "{": "braceleft",
    "}": "braceright",
    "`": "asciigrave",
    "'": "quotesingle",
}
# By heading, as a fraction of \linewidth.
_COLUMN_WIDTHS = {
    "Claim": 0.25,
    "Verdict": 0.125,
    "Estimate": 0.125,
    "Interval": 0.15,
    "Region": 0.09,
    "Paper": 0.09,
    "Null model": 0.09,
}


def _escape_character(character: str) -> str:
    """Return the LaTeX source for one character."""
    if character in _SYMBOL_NAMES:
        return rf"\text{_SYMBOL_NAMES[character]}{{}}"
    if character in "_%&#$":
        return f"\\{character}"
    if character == '"':
        return r"\texttt{\char34}"
    if character == "λ":  # Its Unicode name is spelt LAMDA.
        return r"$\lambda$"
    if "α" <= character <= "ω" and character not in "ος":
        letter_name = unicodedata.name(character).split()[-1].lower()
        return f"$\\{letter_name}$"
    is_latin = character < "\u0100" and " " <= unicodedata.normalize("NFD", character)[0] <= "~"
    return character if is_latin else f"[U+{ord(character):04X}]"


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, and collapse its whitespace. A character that the standard fonts lack is [U+XXXX]."""
    escaped = "".join(map(_escape_character, " ".join(text.split())))
    return re.sub("-(?=-)", "-{}", escaped)  # LaTeX would join two hyphens into a dash.


def _format_math(text: str) -> str:
    """Convert numbers that graphicl has formatted, such as "> -1.5e-3", to math mode. `text` is not escaped."""
    if not text:
        return ""
    math_text = re.sub(r"e\+?(-?\d+)", lambda match: rf"{{\times}}10^{{{int(match[1])}}}", text)
    return f"${math_text}$".replace(" to ", "$ to $").replace(", ", "$, $")


def _format_row(cells: Iterable[str]) -> str:
    """Join already escaped `cells` into one left-aligned table row."""
    return " & ".join(rf"\raggedright {cell}" for cell in cells) + r" \tabularnewline"


def _format_cells(result: Result) -> list[str]:
    """Return the cells of `result`, in the order of `_COLUMN_WIDTHS`."""
    return [
        escape_latex(result.label).replace("[", r"\allowbreak["),
        result.verdict.value,
        _format_math(formatting.format_number(result.estimate)),
        _format_math(formatting.format_interval(result)),
        _format_math(str(result.bounds or "")),
        _format_math(formatting.format_number(result.paper)),
        formatting.format_control(result),
    ]


def format_latex_table(report: Report) -> str:
    """Return a longtable with one row for each result in `report` that has an estimate."""
    rows = [_format_row(_format_cells(result)) for result in report.claims if result.estimate is not None]
    conditions = f"profile {report.profile_name}, seed {report.seed}, {formatting.format_level(report)} intervals"
    caption = f"Claims on {report.subject.title} ({conditions})."
    column_specification = "".join(rf"p{{{width}\linewidth}}" for width in _COLUMN_WIDTHS.values())
    return "\n".join(
        [
            r"% Needs \usepackage{longtable}.",
            r"{\scriptsize\setlength{\tabcolsep}{2pt}",
            r"\begin{longtable}{@{}" + column_specification + "@{}}",
            rf"\caption[]{{{escape_latex(caption)}}} \\",
            rf"\hline {_format_row(_COLUMN_WIDTHS.keys())} \hline \endhead",
            r"\hline \endfoot",
            *rows,
            "\\end{longtable}}\n",
        ]
    )
