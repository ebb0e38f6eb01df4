"""Reads a table of numbers from CSV. Whatever is not plainly a number is refused with its line."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leanlstm.core.arrays import Array

MOST_BYTES = 1 << 27
MOST_SHOWN = 24  # columns in a message
SEPARATORS = ";\t|, "  # a later one may stand within the cells of an earlier one, as a decimal comma does
NUMBER = re.compile(r"[-+\u2212]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
NO_NAME = re.compile(r"[-+($]*([\d.,]+\W*(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
TOTAL = re.compile(r"(grand |sub)?total:?|sum|mean|average", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """`names` is empty without a header."""

    names: list[str]
    rows: list[Row]
    separator: str

    @property
    def width(self) -> int:
        return max(len(self.names), len(self.rows[0].cells))

    @property
    def numeric(self) -> list[int]:
        """The columns that hold any number."""
        cells = ([row.cells[at] for row in self.rows if row.cells[at:]] for at in range(self.width))
        return [at for at, column in enumerate(cells) if any(map(NUMBER.fullmatch, column))]

    @property
    def may_be_one_column(self) -> bool:
        """Whether its commas may be decimal ones."""
        return (
            self.separator == "," and not self.names and all(NUMBER.fullmatch(",".join(row.cells)) for row in self.rows)
        )

    def shown(self, columns: Sequence[int]) -> str:
        names = {at: f" ({name[:40]!r})" for at, name in enumerate(self.names) if name}
        items = [f"{at + 1}{names.get(at, '')}" for at in columns]
        if len(items) > MOST_SHOWN:
            items[MOST_SHOWN // 2 : -2] = [f"{len(items) - MOST_SHOWN // 2 - 2:,} more"]
        return f"column{'s' if items[1:] else ''} {', '.join(items)}" if items else "none"

    def numbers(self, columns: Sequence[int]) -> Array:
        """The other columns may hold anything."""
        values, marks, is_decimal = np.empty((len(self.rows), len(columns))), dict[str, str](), self.separator == ";"
        for (line, cells), row in zip(self.rows, values, strict=True):
            if len(cells) > self.width:
                raise ValueError(f"line {line} has {len(cells)} cells, and the first {self.width}; mend or delete it")
            if TOTAL.fullmatch(cells[0]):
                raise ValueError(f"line {line}, {cells[0]!r}, sums up the others; delete it")
            for place, at in enumerate(columns):
                cell = cells[at] if at < len(cells) else ""
                row[place] = cell.replace(",", ".").replace("\u2212", "-") if NUMBER.fullmatch(cell) else math.nan
                if not math.isfinite(row[place]):
                    problem = f"{cell[:40]!r} is not a plain, finite number" if cell else "a value is missing"
                    remedy = "put a number there, delete the line, or leave the column out with --columns"
                    raise ValueError(f"line {line}, {self.shown([at])}: {problem}; {remedy}")
                for mark in {",", "."}.intersection(cell).difference(marks):
                    marks[mark] = f"{cell!r} on line {line}"
                is_decimal |= "," in cell and not THOUSANDS.fullmatch(cell)
        if len(marks) > 1 or ("," in marks and not is_decimal):
            raise ValueError(
                f"with {' and '.join(marks.values())}, it is open which mark is decimal and which groups thousands; "
                "save it with decimal points and no grouping"
            )
        return values


def read_table(path: Path) -> Table:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"a CSV file may have {MOST_BYTES >> 20} MiB; a few hundred samples are enough")
    text = path.read_text("utf-8-sig", "replace")  # numbers are the same in any code page
    if "\0" in text:
        raise ValueError("it is neither .npy, .npz nor text in UTF-8; save it as one of those")
    lines = [
        "" if line.startswith("# ") else line for line in text.split("\n")
    ]  # blank, so that they keep their numbers
    last = next((line.strip() for line in reversed(lines) if re.search(r"\d", line)), "")
    separator = next((each for each in SEPARATORS if each in re.sub(r'"[^"]*"', "", last)), ";")
    rows = _rows(lines, separator)
    # Titles, names and units come before the first row that has a value. A title has fewer cells than the data.
    width = max((len(row.cells) for row in rows[-1:]), default=0)
    headings = list(takewhile(lambda row: _is_heading(row.cells, width), rows))
    first = next((row.cells for row in rows[len(headings) : -1]), [])
    if not headings and first[1:] and [*filter(None, first)] == [str(at) for at in range(len(first) - (not first[0]))]:
        headings = rows[:1]  # pandas names its columns 0, 1, 2
    names = next((row.cells for row in headings if len(row.cells) >= width), [])
    if len(headings) == len(rows):
        raise ValueError(
            "it has no rows of plain numbers" + "".join(f"; line {n} has {c[0][:40]!r}" for n, c in rows[-1:])
        )
    return Table(names, rows[len(headings) :], separator)


def _rows(lines: list[str], separator: str) -> list[Row]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    try:
        for found in reader:
            cells = [cell.strip() for cell in found]
            while cells and not cells[-1]:
                cells.pop()
            rows += [Row(reader.line_num, cells)] * bool(cells)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV ({error}); look for an unclosed quote") from None
    return rows


def _is_heading(cells: list[str], width: int) -> bool:
    return not any(map(NO_NAME.fullmatch, cells)) or (len(cells) < width and cells[0][:2].isalpha())
