"""Tells the user, on standard error, what a search is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from leanlstm.core.text import escaped
from leanlstm.search.clock import Clock


@contextmanager
def progress(clock: Clock) -> Iterator[Callable[[str], None]]:
    """Gives a function that announces a stage: beside a bar on a terminal, and elsewhere on a line of its own."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda stage: console.out(f"leanlstm {clock.elapsed:4.0f} s  {escaped(stage)}", highlight=False)
        return
    stages = [""]

    def line() -> Table:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(clock.total, clock.elapsed, width=20)
        grid.add_row(bar, f"{clock.elapsed:.0f} of at most {clock.total:.0f} s", Text(escaped(stages[-1])))
        return grid

    # Redrawn seldom, since drawing takes the interpreter from the calls that are being timed.
    with Live(console=console, get_renderable=line, refresh_per_second=2, transient=True, redirect_stdout=False):
        yield stages.append
