"""The graphicl command. Each subcommand imports what it needs, so that --help is fast."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from graphicl.common.malloc_tuning import tune_malloc
from graphicl.common.options import OPTION_HELP, check_arguments, expand_argument_files
from graphicl.errors import MeasurementError, SetupError

app = typer.Typer(
    help="Do these papers' claims hold for this model?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
Paths = Annotated[list[Path] | None, typer.Argument(help="files or directories of your own claims, to add to ours")]
Keyword = Annotated[str, typer.Option("-k", help="selects claims by name, as in pytest", show_default=False)]
Marker = Annotated[str, typer.Option("-m", help="selects claims by marker, as in pytest")]
Models = Annotated[list[str] | None, typer.Option("--model", metavar="ID", help=OPTION_HELP["model"])]
Revision = Annotated[str | None, typer.Option(help=OPTION_HELP["revision"])]
Tokenizer = Annotated[str | None, typer.Option(metavar="ID", help=OPTION_HELP["tokenizer"])]
Profile = Annotated[str | None, typer.Option(help=OPTION_HELP["profile"])]
Engine = Annotated[str, typer.Option(help=OPTION_HELP["engine"], show_default=False)]
Device = Annotated[str | None, typer.Option(help=OPTION_HELP["device"])]
Dtype = Annotated[str | None, typer.Option(help=OPTION_HELP["dtype"])]
Seed = Annotated[int, typer.Option(help=OPTION_HELP["seed"], show_default=False)]
Store = Annotated[Path | None, typer.Option(metavar="DIR", help=OPTION_HELP["store"])]
_USAGE_ERROR_STATUS = 4  # As in pytest.
_CHECK_OPTIONS_HELP = "\b\n" + "\n".join(f"--{name:14} {help_text}" for name, help_text in OPTION_HELP.items())


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, epilog=_CHECK_OPTIONS_HELP)
def check(context: typer.Context) -> None:
    """Run the claims and write the report.

    Takes the options below, pytest's own (-k, -m, --junitxml), and directories of your own claims to run beside ours.
    """
    from graphicl.cli.pytest_runner import run_claims

    raise typer.Exit(run_claims(context.args))


@app.command()
def plan(
    paths: Paths = None,
    keyword: Keyword = "",
    marker: Marker = "gpu",
    models: Models = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    profile: Profile = None,
    engine: Engine = "replay",
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    store: Store = None,
) -> None:
    """Show what a run will measure and how long it will take, before any weights load."""
    from graphicl.cli.collection import Selection
    from graphicl.cli.plan_command import format_plan
    from graphicl.execution.settings import Settings

    selection = Selection.collect(paths, keyword, marker, profile)
    settings = Settings(profile, engine, device, dtype, seed, store, tokenizer, revision)
    selection.run_on_subjects(
        models or [None], lambda model, cases: print(format_plan(settings.open_study(model), cases, selection.plugins))
    )


@app.command()
def measure(
    paths: Paths = None,
    keyword: Keyword = "",
    marker: Marker = "gpu",
    models: Models = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    profile: Profile = None,
    engine: Engine = "replay",
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    decide: Annotated[str | None, typer.Option(metavar="TOKENS", help=OPTION_HELP["decide"])] = None,
    store: Store = None,
) -> None:
    """Fill the store for a later check. Under torchrun, the ranks share the prompts."""
    from graphicl.cli.collection import Selection
    from graphicl.cli.measure_command import fill_store
    from graphicl.execution.settings import Settings

    settings = Settings(profile, engine, device, dtype, seed, store, tokenizer, revision)
    fill_store(settings, models or [None], Selection.collect(paths, keyword, marker, profile), decide)


@app.command()
def witness(
    paths: Paths = None,
    keyword: Keyword = "",
    marker: Marker = "gpu",
    seed: Seed = 0,
    members: Annotated[int, typer.Option(min=0, max=1000, help="how many members to draw from each family")] = 2,
) -> None:
    """Test the claims themselves, on their witnesses and witness families."""
    from graphicl.cli.collection import Selection
    from graphicl.cli.witness_command import count_wrong_verdicts

    selection = Selection.collect(paths, keyword, marker, None)
    wrong_count = count_wrong_verdicts(selection, seed, members)
    raise typer.Exit(1 if wrong_count else 0)


@app.command(name="store")
def show_store(
    store: Store = None,
    prune: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="first delete what was not used for so many days")
    ] = None,
) -> None:
    """Show the store's size, or prune it."""
    from rich.filesize import decimal

    from graphicl.cli.store_command import format_store_usage
    from graphicl.store import disk

    disk_store = disk.Store(store)
    if prune is not None:
        print(f"freed {decimal(disk_store.prune(prune))}")
    print(format_store_usage(disk_store))


@app.command()
def report(run: Annotated[Path, typer.Argument(help="a subject's directory under the report directory")]) -> None:
    """Draw a run's report again, from its saved results and tables."""
    from graphicl.report.output_directory import redraw_run

    print(f"report: {redraw_run(run) / 'report.html'}")


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="subjects' directories, report.json files or baselines")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="the HTML page")] = Path("reports/runs/compare.html"),
) -> None:
    """Show what changes between runs, or over a series of checkpoints."""
    from graphicl.comparison.run_comparison import Comparison

    comparison = Comparison.from_paths(runs)
    comparison.write_page(output)
    print(comparison.format_table(colour=sys.stdout.isatty()), f"page: {output}", sep="\n")


def main() -> None:
    """Run the command in `sys.argv`. Exit with 4 on a usage or setup error, and with 1 on a measurement error."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    tune_malloc()
    usage_error_class: Any = typer.BadParameter.__base__  # typer does not export click's UsageError.
    usage_error_class.exit_code = _USAGE_ERROR_STATUS
    try:
        arguments = expand_argument_files(sys.argv[1:])
        check_arguments(arguments)
        app(arguments, prog_name="graphicl")
    except (SetupError, MeasurementError) as error:
        print(f"ERROR: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR_STATUS if isinstance(error, SetupError) else 1)
