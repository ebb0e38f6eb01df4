"""Tables as plain text."""

from collections.abc import Iterable


def columns(rows: Iterable[list[str]], *, numbers: bool = True) -> str:
    """Aligns rows of text, the first column to the left. Nothing is wrapped or cut, so it survives a pipe."""
    lines = list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pad = str.rjust if numbers else str.ljust
    padded = ([first.ljust(widths[0]), *map(pad, rest, widths[1:])] for first, *rest in lines)
    return "\n".join("   ".join(cells).rstrip() for cells in padded)
