"""Plain text for a terminal. Names come from files that anyone may have written, and must not steer it."""

import sys
from collections.abc import Iterable


def columns(rows: Iterable[list[str]], *, numbers: bool = True) -> str:
    """Aligns rows of text, the first column to the left. Nothing is wrapped or cut, so it survives a pipe."""
    lines = [list(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pad = str.rjust if numbers else str.ljust
    padded = ([first.ljust(widths[0]), *map(pad, rest, widths[1:])] for first, *rest in lines)
    return "\n".join("   ".join(cells).rstrip() for cells in padded)


def escaped(text: str) -> str:
    """With escapes for control characters, and for whatever the encoding of standard output lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return without_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def without_controls(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
