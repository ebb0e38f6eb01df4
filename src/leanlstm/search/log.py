"""What a search tells the user: what it is doing, on standard error, and what they should know of the result."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from leanlstm.core.text import escaped
from leanlstm.search.clock import Clock


class Log:
    """
    Attributes:
        notes: whole sentences.
        width_reasons: for each layer, why it is no narrower.
    """

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce = announce
        self.notes: list[str] = []
        self.width_reasons: dict[str, str] = {}

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def warn(self, message: str) -> None:
        """For what kept the search from doing as it was asked, or makes its result less than sure."""
        self.note(f"{message}.")
        warnings.warn(f"leanlstm: {message}", stacklevel=2)


@contextmanager
def logging(clock: Clock) -> Iterator[Log]:
    """A stage is announced beside a bar on a terminal, and elsewhere on a line of its own."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield Log(lambda stage: console.out(f"leanlstm {clock.elapsed:4.0f} s  {escaped(stage)}", highlight=False))
        return
    stages = [""]

    def line() -> Table:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(clock.total, clock.elapsed, width=20)
        grid.add_row(bar, f"{clock.elapsed:.0f} of at most {clock.total:.0f} s", Text(escaped(stages[-1])))
        return grid

    # Redrawn seldom, since drawing takes the interpreter from the calls that are being timed.
    with Live(console=console, get_renderable=line, refresh_per_second=2, transient=True, redirect_stdout=False):
        yield Log(stages.append)
