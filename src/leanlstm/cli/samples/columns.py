"""Decides which columns of a table feed the model, and says so. That their count fits does not make them right."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from leanlstm.cli.common import CommandError
from leanlstm.cli.samples.table import Table, open_table
from leanlstm.cli.terminal import say
from leanlstm.core.arrays import Array

PLACES = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # of user_id, userID and Time (s)
INDEX_NAME = re.compile(r"|#|index|idx|row|unnamed: 0", re.IGNORECASE)
KEY_WORD = re.compile(r"(date|unix)?time(stamp|step)?s?|ts|date|year|epoch|index|idx|row|id|unnamed", re.IGNORECASE)
LABEL_WORD = re.compile(r"(label|target)s?|class|category", re.IGNORECASE)
UNIX_TIME = 5e8  # seconds, in 1985
MOST_CLASSES = 20
FEWEST_ROWS = 4  # fewer often rise by chance
REMEDY = "name the model's inputs, in its order, with --columns"


class Columns:
    """Reads the tables of one run, so that all feed the same columns. `picks` are the items of --columns."""

    def __init__(self, picks: Sequence[str] = ()) -> None:
        self._picks = picks
        self._first: tuple[Path, list[str], list[int]] | None = None  # with a header: its names, and the columns read
        # The files of which each is true, so that a folder gets a line for each layout and not for each file.
        self._lines: dict[str, list[Path]] = defaultdict(list)
        self._doubts: dict[str, list[Path]] = defaultdict(list)

    def read(self, path: Path, fits: Callable[[int], bool], wanted: str) -> Array:
        """`fits` says whether the model can take so many columns, and `wanted` says in words how many it takes."""
        table = open_table(path, fits if list(self._picks) in ([], ["1"]) else lambda count: count > 1)
        # The header 0,1,2 of pandas tells nothing about a column, and is longer for a longer sample.
        has_names = any(name and not name.isdecimal() for name in table.names)
        columns, remark = self._as_in_first(table) if has_names else ([], "")
        columns = columns or [at for pick in self._picks for at in _picked(table, pick)]
        if len(set(columns)) < len(columns):
            twice = next(at for at in columns if columns.count(at) > 1)
            raise ValueError(f"--columns names {table.shown([twice])} twice")
        if columns:
            if not fits(len(columns)):
                raise ValueError(f"{len(columns)} column(s) are to be read, and {wanted}; {REMEDY}")
            values = table.numbers(columns)
        else:
            columns, values, doubts = _unaided(table, fits, wanted)
            if doubts:
                self._doubts[f"{'; '.join(doubts)}. To confirm or change that, {REMEDY}"].append(path)
        if has_names and self._first is None:
            self._first = path, table.names, columns
        self._lines[f"read {table.shown(columns)}{remark}; left out {table.shown(table.besides(columns))}"].append(path)
        return values

    def report(self) -> None:
        if self._picks and not self._lines:
            raise CommandError("--columns picks from CSV files, and the samples have none")
        for line, paths in self._lines.items():
            say(f"leanlstm: {_files(paths)}: {line}")
        for doubt, paths in self._doubts.items():
            warnings.warn(f"{_files(paths)}: {doubt}", stacklevel=1)

    def _as_in_first(self, table: Table) -> tuple[list[int], str]:
        """The columns that an earlier file with this header gave, if there was one, and what to say about it."""
        if self._first is None:
            return [], ""
        path, names, columns = self._first
        if table.names == names:
            return columns, ""
        ours, theirs = (list(filter(None, each)) for each in (table.names, names))
        if sorted(ours) == sorted(theirs):
            remark = f", put in the order of {path.name} by name" if ours != theirs else ""
            return [_named(table, names[at]) for at in columns], remark
        if self._picks:
            return [], ""
        odd = ", ".join(repr(name[:40]) for name in sorted(set(ours) ^ set(theirs))[:10]) or "a repeated name"
        raise ValueError(f"its header differs from that of {path.name} in {odd}; make them alike, or {REMEDY}")


def _files(paths: list[Path]) -> str:
    return paths[0].name + (f" and {len(paths) - 1:,} more file(s)" if paths[1:] else "")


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


def _unaided(table: Table, fits: Callable[[int], bool], wanted: str) -> tuple[list[int], Array, list[str]]:
    """Without --columns: the columns of numbers but for an index, their values, and what is doubtful about that."""
    columns, values, doubts = table.numeric, table.numbers(table.numeric), []
    if text := table.besides(columns):
        doubts.append(f"left out {table.shown(text)}, without plain numbers")
    if _has_index(table, values, fits):
        doubts.append(f"left out {table.shown(columns[:1])} as an index or a time")
        columns, values = columns[1:], values[:, 1:]

    keys, labels, certain = [], [], False
    for at, column in zip(columns, values.T, strict=True):
        words, outermost = WORD.findall(table.name(at)), at in (columns[0], columns[-1])
        steps, named = np.diff(column), any(map(KEY_WORD.fullmatch, words))
        runs = len(column) >= FEWEST_ROWS and bool((steps > 0).all() or (steps < 0).all())
        if named or (runs and (_rises_evenly(column) or column.min() > UNIX_TIME)):
            keys.append(at)
            certain = certain or (named and runs)
        elif any(map(LABEL_WORD.fullmatch, words)) or (outermost and not words and _is_classes(column, values)):
            labels.append(at)
    kinds = {"a time, an index or an id": keys, "a label": labels}
    doubts += [f"{table.shown(found)} may be {kind} and no input" for kind, found in kinds.items() if found]

    if not fits(len(columns)):
        counted = f"it has {len(columns)} column(s) of numbers, {table.shown(columns)}, and {wanted}"
        raise ValueError("; ".join([counted, *doubts, REMEDY]))
    if certain:
        raise ValueError("; ".join([*doubts, REMEDY]))
    if keys or labels:
        doubts.append("it is fed to the model all the same")
    return columns, values, doubts


def _rises_evenly(column: Array) -> bool:
    steps = np.diff(column)
    return bool(len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _is_classes(column: Array, values: Array) -> bool:
    """Whether it has a few whole numbers, each more than once on average, in a table of fractions."""
    few = len(np.unique(column)) <= min(MOST_CLASSES, len(column) // 2)
    return bool(few and not (column % 1).any() and (values[:MOST_CLASSES] % 1).any())


def _has_index(table: Table, values: Array, fits: Callable[[int], bool]) -> bool:
    """Whether the first column of numbers is headed as an index, or rises evenly and is not needed for the count."""
    width, first = values.shape[1], values[:, 0]
    if width == 1 or (table.names and table.numeric[0] == 0 and INDEX_NAME.fullmatch(table.name(0))):
        return width > 1
    return _rises_evenly(first) and fits(width - 1) and (not fits(width) or first[:2].tolist() in ([0, 1], [1, 2]))
