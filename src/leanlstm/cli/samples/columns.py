"""Decides which columns of a table feed the model, and says so. That their count fits does not make them right."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from leanlstm.cli.common import CommandError
from leanlstm.cli.samples.table import Table, read_table
from leanlstm.cli.terminal import say
from leanlstm.core.arrays import Array

PLACES = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
FEWEST_ROWS = 4  # fewer often rise by chance
REMEDY = "name the model's inputs, in its order, with --columns"


class Columns:
    """Reads the tables of one run, so that all feed the same columns. `picks` are the items of --columns."""

    def __init__(self, picks: Sequence[str] = ()) -> None:
        self._picks = picks
        self._first: tuple[list[str], list[int]] | None = None  # with a header: its names, and the columns read
        self._files: dict[tuple[str, bool], list[Path]] = defaultdict(list)  # by what to say, and whether to warn

    def read(self, path: Path, fits: Callable[[int], bool], wanted: str) -> Array:
        """`fits` says whether the model can take so many columns, and `wanted` says in words how many it takes."""
        table = read_table(path)
        has_names = any(name and not name.isdecimal() for name in table.names)  # pandas' 0,1,2 tells nothing
        if has_names and self._first is not None:
            names, earlier = self._first
            columns = earlier if names == table.names else [_named(table, names[at]) for at in earlier]
        else:
            columns = [at for pick in self._picks for at in _picked(table, pick)]
        is_chosen = bool(columns)
        if fits(1) and columns != [1] and table.may_be_one_column:
            example = ",".join(table.rows[-1].cells)[:40]
            raise ValueError(f"a line such as {example} may be one number or two; use decimal points, or add a header")
        # Under a header, a first column without a name is pandas' index.
        columns = columns or [at for at in table.numeric if at or table.names[:1] != [""]]
        if twice := [at for at, count in Counter(columns).items() if count > 1]:
            raise ValueError(f"--columns names {table.shown(twice)} twice")
        if not (columns and fits(len(columns))):
            raise ValueError(f"{len(columns)} column(s) are to be read, {table.shown(columns)}, and {wanted}; {REMEDY}")
        values = table.numbers(columns)
        counting = [at for at, column in zip(columns, values.T, strict=True) if _counts_rows(column)]
        if not is_chosen and 0 < len(counting) < len(columns):
            raise ValueError(f"{table.shown(counting)} may be a time or an index, and no input; {REMEDY}")
        if has_names and self._first is None:
            self._first = table.names, columns
        others = sorted(set(range(table.width)) - set(columns))
        line = f"read {table.shown(columns)}; left out {table.shown(others)}"
        self._files[line, not self._picks and bool(has_names or others)].append(path)
        return values

    def report(self) -> None:
        if self._picks and not self._files:
            raise CommandError("--columns picks from CSV files, and the samples have none")
        for (line, is_doubtful), paths in self._files.items():
            files = paths[0].name + (f" and {len(paths) - 1:,} more file(s)" if paths[1:] else "")
            if is_doubtful:
                warnings.warn(f"{files}: {line}. To confirm or change that, {REMEDY}", stacklevel=1)
            else:
                say(f"leanlstm: {files}: {line}")


def _counts_rows(column: Array) -> bool:
    """Whether it is whole numbers that only rise or only fall."""
    return len(column) >= FEWEST_ROWS and not (column % 1).any() and abs(np.sign(np.diff(column)).mean()) == 1


def _picked(table: Table, pick: str) -> Sequence[int]:
    # Under a header such as 0,1,2, a number would be a name for one column and the place of another.
    if pick in table.names or not (found := PLACES.fullmatch(pick)):
        return [_named(table, pick)]
    first, last = int(found[1]), int(found[2] or found[1])
    if any(name.isdecimal() for name in table.names):
        if last < first or last - first >= table.width:
            raise ValueError(f"--columns {pick} does not fit; it has {table.shown(range(table.width))}")
        return [_named(table, str(name)) for name in range(first, last + 1)]
    if not 1 <= first <= last <= table.width:
        raise ValueError(f"--columns {pick} does not fit; its columns are numbered from 1 to {table.width}")
    return range(first - 1, last)


def _named(table: Table, name: str) -> int:
    found = [at for at, each in enumerate(table.names) if each == name]
    found = found or [at for at, each in enumerate(table.names) if each.casefold() == name.casefold()]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{table.shown(found)} have the same name; rename one, or give --columns by number")
    if not table.names:
        raise ValueError(f"it has no header to find {name!r} in; give --columns by number, from 1 to {table.width}")
    raise ValueError(f"it has no column named {name!r}; it has {table.shown(range(table.width))}")
