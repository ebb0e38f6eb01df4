"""What `fit` shows on stderr: a line for each epoch and, on a terminal, a bar below them."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from leanlstm.core.text import escaped


class Display:
    def __init__(self, steps: int, *, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        # What the user's own code prints must stay on stdout.
        self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def advance(self, done: int, description: str) -> None:
        self._bar.update(self._task, completed=done, description=description)

    def note(self, line: str) -> None:
        self._console.print(escaped(line), soft_wrap=True)
