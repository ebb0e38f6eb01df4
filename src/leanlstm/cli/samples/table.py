"""Reads a table of numbers from CSV as people save it. Whatever is not plainly a number is refused, or mentioned."""

import array
import codecs
import csv
import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leanlstm.core.arrays import Array

MOST_BYTES = 1 << 30
LOOKED_AT = 200  # rows, from which the layout is decided
MOST_SHOWN = 24  # columns in a message
NUMBER = re.compile(r"[-+\u2212]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)|#?n/?a|null|none|#.*[!?]", re.IGNORECASE)
ACCOUNTING = re.compile(rf"\(({NUMBER.pattern})\)|({NUMBER.pattern})-?")  # negatives as (1.5) or 1.5-
SUMMARY_NAME = re.compile(r"(grand |sub)?total:?|sum|mean|average", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """`names` is empty without a header. `numeric` are the columns that have a number in one of the first rows."""

    names: list[str]
    width: int
    numeric: list[int]
    separator: str
    rows: Iterator[Row]

    def name(self, column: int) -> str:
        return self.names[column] if column < len(self.names) else ""

    def besides(self, columns: Sequence[int]) -> list[int]:
        return sorted(set(range(self.width)) - set(columns))

    def shown(self, columns: Sequence[int]) -> str:
        items = [f"{at + 1} ({self.name(at)[:40]!r})" if self.name(at) else str(at + 1) for at in columns]
        if len(items) > MOST_SHOWN:
            items[MOST_SHOWN // 2 : -2] = [f"{len(items) - MOST_SHOWN // 2 - 2:,} more"]
        return f"column{'s' if items[1:] else ''} {', '.join(items)}" if items else "none"

    def numbers(self, columns: list[int]) -> Array:
        """Uses up the rows. The other columns may hold anything."""
        values, marks = array.array("d"), dict[str, str]()
        surely_decimal = self.separator == ";"
        for row in self.rows:
            if (count := len(row.cells)) > self.width:
                raise ValueError(f"line {row.line} has {count} cells, and the others {self.width}; mend or delete it")
            if SUMMARY_NAME.fullmatch(row.cells[0]):
                raise ValueError(f"line {row.line}, {row.cells[0]!r}, sums up the others; delete it")
            for at in columns:
                cell = row.cell(at)
                plain = cell.replace(",", ".").replace("\u2212", "-")
                if not NUMBER.fullmatch(cell) or not math.isfinite(value := float(plain)):
                    problem = f"{cell[:40]!r} is not a plain, finite number" if cell else "a value is missing"
                    raise ValueError(
                        f"line {row.line}, {self.shown([at])}: {problem}; "
                        "put a number there, delete the line, or leave the column out with --columns"
                    )
                values.append(value)
                if (mark := "," if "," in cell else "." if "." in cell else "") and mark not in marks:
                    marks[mark] = f"{cell!r} on line {row.line}"
                surely_decimal = surely_decimal or (mark == "," and not MAY_BE_THOUSANDS.fullmatch(cell))
        if len(marks) > 1 or ("," in marks and not surely_decimal):
            raise ValueError(
                f"with {' and '.join(marks.values())}, it is open which mark is decimal and which groups thousands; "
                "save it with decimal points and no grouping"
            )
        return np.frombuffer(values).reshape(-1, len(columns))


def open_table(path: Path, fits: Callable[[int], bool]) -> Table:
    """`fits` says whether so many columns are expected, which tells whether a line such as 1,5 has one or two."""
    text = _text(path)
    separator = _separator(text, fits)
    rows = _rows(text, separator)
    headings, body = _split_headings(list(islice(rows, LOOKED_AT)))
    numeric = _number_columns(body)
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    names = _names(headings, width)
    if any(cell[:1].isdigit() for row in headings for cell in row.cells):
        warnings.warn(f"what is above line {body[0].line} is taken for a heading", stacklevel=1)
    return Table(names, max(width, numeric[-1] + 1, len(names)), numeric, separator, chain(body, rows))


def _names(headings: list[Row], width: int) -> list[str]:
    """The heading that tells most columns apart. Units come below names; above them, a narrow table's title may fit."""
    full = [row.cells for row in headings if len(row.cells) == width or (row is headings[-1] and row.cells[width:])]
    ordered = full if width > 2 else full[::-1]
    return max(ordered, key=lambda cells: len({cell for cell in cells if cell[:1].isalpha()}), default=[])


def _text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"a CSV file may have {MOST_BYTES >> 30} GiB; a few hundred samples are enough")
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", "replace")  # numbers are the same in any code page
    if "\0" in text:
        raise ValueError("it is neither .npy, .npz nor text in UTF-8; save it as one of those")
    return text


def _lines(text: str) -> Iterator[str]:
    """A comment is blanked and not dropped, so that lines keep their numbers."""
    return ("\n" if line.startswith("# ") else line for line in io.StringIO(text, newline=None))


def _separator(text: str, fits: Callable[[int], bool]) -> str:
    """csv.Sniffer is misled by title lines and decimal commas."""
    lines = list(islice(filter(None, (line.strip().rstrip(";").strip() for line in _lines(text))), LOOKED_AT))
    unquoted = [re.sub(r'"[^"]*"', "0", line) for line in lines[len(lines) // 2 :]]
    for separator in ";\t|":
        if 2 * sum(separator in line for line in unquoted) > len(unquoted):
            return separator
    if not all(NUMBER.fullmatch(cell) for line in unquoted for cell in line.split()):
        return "," if any("," in line for line in unquoted) else " "
    if any(" " in line for line in unquoted):
        return " "
    if not any("," in line for line in unquoted):
        return ";"
    # A line such as 1,5 is one number or two. A header tells, or else the model.
    if headings := [line for line in lines if not NUMBER.fullmatch(line.strip('"'))]:
        return "," if "," in headings[-1] else ";"
    if fits(2) or not fits(1):
        return ","
    firsts = [line.partition(",")[0] for line in lines]
    if firsts[2:] and all(a.isdigit() and b.isdigit() and int(b) == int(a) + 1 for a, b in pairwise(firsts)):
        raise ValueError(f"a line such as {lines[-1]} may be one number, or an index and a number; add a header line")
    warnings.warn(f"a line such as {lines[-1]} is read as one number with a decimal comma", stacklevel=1)
    return ";"


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)
    try:
        for found in reader:
            cells = [cell.strip() for cell in found]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV ({error}); look for an unclosed quote") from None


def _number_columns(rows: list[Row]) -> list[int]:
    return sorted({at for row in rows for at, cell in enumerate(row.cells) if NUMBER.fullmatch(cell)})


def _split_headings(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Titles and the header, and the rest. A faulty first row of numbers belongs to the rest, to be refused there."""
    numeric = [row for row in rows if any(map(NUMBER.fullmatch, row.cells))]
    if not numeric:
        example = f"; line {rows[-1].line} has {rows[-1].cells[0][:40]!r}" if rows else ""
        raise ValueError(f"it has no rows of plain numbers{example}")
    columns = _number_columns(numeric[len(numeric) // 2 :])
    first = 0
    for index, row in enumerate(rows):
        cells = [row.cell(at) for at in columns]
        if all(NUMBER.fullmatch(cell) or NOT_FINITE.fullmatch(cell) for cell in cells):
            break
        if len(row.cells) == len(numeric[-1].cells) and all(map(ACCOUNTING.fullmatch, row.cells)):
            break
        title = columns[0] == 0 and cells[0][:2].isalpha() and not cells[-1]  # such as: Readings, 2024
        if title or not any(NUMBER.fullmatch(cell) or NOT_FINITE.fullmatch(cell) for cell in cells):
            first = index + 1
    # pandas names the columns 0, 1, 2 and so on, with a blank above its index.
    names = rows[min(first, len(rows) - 1)].cells
    numbered = names[1:] if not names[0] and 0 in columns else names if len(names) > 1 else []
    if numbered and numbered == list(map(str, range(len(numbered)))) and not first and rows[1:]:
        first = 1
    first = min(first, rows.index(numeric[-1]))
    return rows[:first], rows[first:]
