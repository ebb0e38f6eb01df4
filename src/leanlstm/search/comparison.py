"""How far the working model's outputs are from the original's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, tee
from typing import Any

import numpy as np

from leanlstm.calls.outputs import Outputs
from leanlstm.search.clock import OutOfTimeError, timed, within
from leanlstm.search.errors import Error, Tally, largest_of
from leanlstm.search.hosts.protocol import Host

MOST_BYTES = 1 << 30  # of the original's outputs, kept to compare with
LEAST_VALUES = 8  # fewer do not show how much an output varies


class Comparison:
    """Make it while the host runs the original. It keeps as many of the samples as it can run in `seconds`.

    A model that remembers a state is first given the `lead_in`, for as long again. Those outputs do not count.

    Attributes:
        measure: the user's own `error`, if any.
        magnified: by output, the factor by which its guarded error exceeds its plain one.
        seconds: what each sample took when it was last run.
    """

    def __init__(
        self,
        host: Host,
        samples: Iterable[Any],
        seconds: float,
        error: Callable[[Any, Any], Any] | None = None,
        *,
        lead_in: Sequence[Any] = (),
    ) -> None:
        self._host, self.measure = host, error
        self._lead_in: list[Any] = []
        self.magnified: dict[str, float] = {}
        self.seconds: list[float] = []
        self._references: list[Any] = []
        self._moments: dict[str, Any] = {}
        kept, (samples, taken) = 0, tee(samples)
        with suppress(OutOfTimeError), host.streaming():
            for sample in within(seconds, lead_in):
                host.output(sample)
                self._lead_in.append(sample)
            for output in within(seconds, self._run(samples)):
                arrays = host.arrays(output)
                self._references.append(arrays if error is None else output)
                self._note_moments(arrays)
                kept += sum(array.nbytes for array in arrays.values())
                if kept > MOST_BYTES:
                    break
        self.samples = list(islice(taken, len(self._references)))
        self.has_outputs = bool(self._moments) or kept > 0

    def error(self, count: int | None = None) -> Error:
        """On the first `count` samples: the user's error at its worst one, or else that of the worst output."""
        if self.measure is not None:
            return largest_of(self._own_errors(self.measure, count))
        return self.tally(count).error(self.magnified)

    def tally(self, count: int | None = None) -> Tally:
        assert self.measure is None
        tally = Tally()
        with self._streaming():
            for output, references in zip(self._run(self.samples[:count]), self._references, strict=False):
                tally.add(references, self._host.arrays(output))
        return tally

    def distance(self) -> float:
        """Roughly additive over independent changes to the model."""
        if self.measure is None:
            return self.error().guarded ** 2
        return float(np.mean(np.square(self._own_errors(self.measure, None))))

    def variations(self) -> dict[str, float]:
        """For each floating-point output of the original, the share of its norm that is not a constant offset."""
        return {
            name: math.sqrt(max(1 - total**2 / (count * squares), 0.0))
            for name, (count, total, squares) in self._moments.items()
            if count >= LEAST_VALUES and 0 < count * squares < math.inf
        }

    @property
    def size(self) -> float:
        """The root mean square of the original's floating-point outputs."""
        count, _, squares = sum(self._moments.values(), np.zeros(3))
        return math.sqrt(squares / (count or 1))

    @contextmanager
    def _streaming(self) -> Iterator[None]:
        with self._host.streaming():
            for sample in self._lead_in:
                self._host.output(sample)
            yield

    def _run(self, samples: Iterable[Any]) -> Iterator[Any]:
        self.seconds = []
        for sample in samples:
            output, seconds = timed(self._host.output, sample)
            self.seconds.append(seconds)
            yield output

    def _own_errors(self, error: Callable[[Any, Any], Any], count: int | None) -> list[float]:
        with self._streaming():
            pairs = zip(self._run(self.samples[:count]), self._references, strict=False)
            found = [float(error(self._host.keep(reference), output)) for output, reference in pairs]
        return [math.inf if math.isnan(value) else value for value in found]

    def _note_moments(self, arrays: Outputs) -> None:
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                values = array[np.isfinite(array)].astype(np.float64)
                self._moments[name] = self._moments.get(name, 0) + np.array(
                    [values.size, values.sum(), values @ values]
                )
