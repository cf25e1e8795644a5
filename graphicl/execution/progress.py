"""Reports progress: a bar on a terminal, and a periodic status line in a log."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 30
# Time spent measuring since each console's last status line. It accumulates over tasks, as a run has many short ones.
_seconds_since_status = WeakKeyDictionary[Console, float]()


def print_status(line: str, console: Console) -> None:
    """Print a status `line`, and restart the console's interval between progress lines."""
    console.out(line, highlight=False)
    _seconds_since_status[console] = 0


@contextmanager
def track_progress(label: str, total: int, console: Console) -> Iterator[Callable[[int], None]]:
    """Show the progress of a task with `total` steps.

    A terminal gets a transient bar. In CI, or if `console` is not a terminal, a line is printed every 30 seconds.

    Yields:
        A function to call with the number of newly completed steps.
    """
    columns = [
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    ]
    is_log = not console.is_terminal or bool(os.environ.get("CI"))
    start_time = time.monotonic()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=is_log,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task_id = progress.add_task(label, total=total)
        last_update_time = start_time

        def advance_progress(step_count: int) -> None:
            nonlocal last_update_time
            progress.advance(task_id, step_count)
            now = time.monotonic()
            _seconds_since_status[console] = _seconds_since_status.get(console, 0) + now - last_update_time
            last_update_time = now
            if is_log and _seconds_since_status[console] >= _LOG_INTERVAL_SECONDS:
                completed_count = int(progress.tasks[0].completed)
                remaining_seconds = (now - start_time) * (total / completed_count - 1)
                print_status(f"{label}: {completed_count} of {total}, about {remaining_seconds:.0f} s left", console)

        yield advance_progress
