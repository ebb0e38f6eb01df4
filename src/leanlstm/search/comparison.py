"""How far the working model's outputs are from the original's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.search.clock import within
from leanlstm.search.host import Host

MOST_BYTES = 1 << 30  # of the original's outputs, kept to compare with


class Error(NamedTuple):
    """An error, and its standard error: how much it would differ on other samples of the same kind."""

    value: float
    spread: float = 0.0


class Comparison:
    """Make it while the host runs the original. It keeps as many of the samples as it can run in `seconds`."""

    def __init__(
        self, host: Host, samples: list[Any], seconds: float, error: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self._host, self._error = host, error
        self.samples: list[Any] = []
        self._references: list[Any] = []
        kept = 0
        for sample in within(seconds, samples):
            arrays = host.outputs(sample)
            self.samples.append(sample)
            self._references.append(arrays if error is None else host.output(sample))
            kept += sum(array.nbytes for array in arrays)
            if kept > MOST_BYTES:
                break
        self.has_floats = kept > 0

    def error(self) -> Error:
        """The user's error at its worst sample; or else the relative L2 over all samples, at its worst output."""
        if self._error is not None:
            return Error(max(self._own_errors(self._error)))
        squares: dict[int, list[tuple[float, float]]] = {}
        for sample, references in zip(self.samples, self._references, strict=True):
            outputs = self._host.outputs(sample)
            if [array.shape for array in outputs] != [array.shape for array in references]:
                return Error(math.inf)
            for position, pair in enumerate(zip(references, outputs, strict=True)):
                squares.setdefault(position, []).append(_squares(*pair))
        return max((_relative(np.array(found)) for found in squares.values()), default=Error(0.0))

    def distance(self) -> float:
        """Roughly additive over independent changes to the model."""
        if self._error is None:
            return self.error().value ** 2
        return float(np.mean(np.square(self._own_errors(self._error))))

    def _own_errors(self, error: Callable[[Any, Any], Any]) -> list[float]:
        pairs = zip(self.samples, self._references, strict=True)
        found = [float(error(self._host.keep(reference), self._host.output(sample))) for sample, reference in pairs]
        return [math.inf if math.isnan(value) else value for value in found]


def _squares(reference: Array, output: Array) -> tuple[float, float]:
    """The squared norms of the difference and of the reference. Masked outputs, such as -inf, must match."""
    finite = np.isfinite(reference)
    if not finite.all():
        if not np.array_equal(reference[~finite], output[~finite], equal_nan=True):
            return math.inf, 0.0
        reference, output = reference[finite], output[finite]
    wide = reference.astype(np.float64).ravel()
    difference = output.ravel() - wide
    return float(difference @ difference), float(wide @ wide)


def _relative(squares: Array) -> Error:
    differences, norms = squares.T
    if not np.isfinite(differences).all():
        return Error(math.inf)
    total = norms.sum() or 1.0
    ratio, count = differences.sum() / total, len(norms)
    if count < 2 or not ratio:
        return Error(math.sqrt(ratio))
    spread_of_ratio = np.linalg.norm(differences - ratio * norms) / total * math.sqrt(count / (count - 1))
    return Error(math.sqrt(ratio), float(spread_of_ratio) / (2 * math.sqrt(ratio)))
