"""Some rows of what a model gives while it is being scored, by which two scored models can be compared."""

from collections.abc import Callable
from typing import Any

from leanlstm.core.arrays import Array

VALUES_PER_ANSWER, ROWS_PER_ANSWER, LONGEST_ROW, MOST_VALUES = 1024, 4, 1 << 15, 1 << 23


class Answers(list[Array]):
    """`copy` makes an array of a slice of an output."""

    def __init__(self, copy: Callable[[Any], Array]) -> None:
        self._copy, self._room = copy, MOST_VALUES

    def add(self, output: Any) -> None:
        """Keeps evenly spaced rows of a floating-point array or tensor."""
        if self._room > 0 and all(output.shape):
            rows = output.reshape(-1, output.shape[-1] if output.ndim else 1)
            wanted = max(VALUES_PER_ANSWER // rows.shape[1], ROWS_PER_ANSWER)
            self.append(self._copy(rows[:: len(rows) // wanted | 1, :LONGEST_ROW]))
            self._room -= max(self[-1].size, VALUES_PER_ANSWER)
