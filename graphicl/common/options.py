"""Help text and validation for the options that the pytest plugin and the command line share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from graphicl.errors import SetupError

OPTION_HELP = {
    "model": "a hub name, NAME@REVISION, a directory, reference:NAME or published:DIR; repeatable",
    "revision": "the commit to load, or the hash that a directory must have, as a report's command gives it",
    "tokenizer": "a hub name or a directory, for a checkpoint that was saved without one",
    "profile": "smoke, quick, thorough, paper or FILE.toml (default: quick; on a GPU thorough, or paper for Llama)",
    "engine": "replay (default), cache, full-passes or transformer-lens",
    "device": "cpu, cuda, cuda:N, mps or another accelerator (default: cuda if there is one)",
    "dtype": "float32, bfloat16 or float16 (default: the checkpoint's if that is fast, else float32)",
    "seed": "seeds every prompt (default: 0)",
    "decide": "tokens to spend, beyond the profile's own, on undecided claims, such as 500k",
    "store": "the directory for cached measurements (default: the user's cache directory)",
    "report-dir": "the directory for reports (default: reports/runs)",
    "baseline": "a saved report to compare the run with, or none (default: the one in reports/baselines)",
    "baseline-mode": "change (default) fails any move from the baseline; regression, only one away from the region",
    "save-baseline": "record this run's verdicts as the baseline",
    "require": "results that must be supported, as an expression like -k's; repeatable",
}
_REPEATABLE_OPTIONS = ("--model", "--require")
_SHORT_OPTIONS = ("-k", "-m")
_OPTIONS_WITH_VALUE = {
    *(f"--{name}" for name in OPTION_HELP if name != "save-baseline"),
    "--members",
    "--output",
    "--prune",
    *_SHORT_OPTIONS,
}


def expand_argument_files(arguments: Iterable[str]) -> list[str]:
    """Return `arguments` with each @FILE replaced by the file's non-blank lines, one argument per line as in pytest.

    Raises:
        SetupError: If a file cannot be read as UTF-8.
    """
    expanded = []
    for argument in arguments:
        if not argument.startswith("@"):
            expanded.append(argument)
            continue
        try:
            lines = Path(argument[1:]).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"Cannot read {argument}: {error}. Use a UTF-8 file, one argument per line.") from error
        expanded += filter(None, map(str.strip, lines))
    return expanded


def check_arguments(arguments: Sequence[str]) -> None:
    """Raise SetupError if a long option is empty, or a non-repeatable option is repeated with a different value."""
    values_by_option: dict[str, str] = {}
    for argument, next_argument in zip(arguments, [*arguments[1:], None], strict=False):
        name, value = _parse_option(argument, next_argument)
        if name not in _OPTIONS_WITH_VALUE or value is None:
            continue
        if name.startswith("--") and not value.strip():
            raise SetupError(f"{name} is empty, possibly from an unset variable. Pass a value, or omit the option.")
        previous_value = values_by_option.get(name, value)
        # `make claims` passes -m gpu, which already includes every language-model claim that a later -m can select.
        is_overridable = name in _REPEATABLE_OPTIONS or (name, previous_value) == ("-m", "gpu")
        if previous_value != value and not is_overridable:
            raise SetupError(f"{name} is given twice, as '{previous_value}' and '{value}'. Pass one value per run.")
        values_by_option[name] = value


def _parse_option(argument: str, next_argument: str | None) -> tuple[str, str | None]:
    """Return an option's name and value. The value is `next_argument` unless it is attached, as in -kx or --seed=1."""
    if argument[:2] in _SHORT_OPTIONS and len(argument) > 2:
        return argument[:2], argument[2:].removeprefix("=")
    name, separator, attached_value = argument.partition("=")
    return name, attached_value if separator else next_argument
