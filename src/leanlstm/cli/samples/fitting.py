"""Splits a file's arrays into the calls of a model, and puts back the axes of size 1 that they lack."""

from collections.abc import Iterator, Mapping
from itertools import combinations, islice, product
from typing import NamedTuple

import numpy as np

from leanlstm.calls.feeds import Feeder, Feeds, Input, inputs_of
from leanlstm.calls.sessions import Runnable
from leanlstm.cli.samples.probe import oddness
from leanlstm.core.arrays import Array

MOST_READINGS = 64
MOST_CALLS = 1 << 20  # of all clips together
LARGE, TRIED_ROWS = 1 << 18, 8  # to try a large array as one call, a few of its rows tell as much as all

Shape = tuple[int, ...]


class Way(NamedTuple):
    """Of reading one array: how many of its first axes count samples or calls, and where a call gets axes of 1."""

    leading: int
    added: Shape


Reading = dict[str, Way]


class Stack(NamedTuple):
    """Each array is (samples, calls, ...), but those that all calls share."""

    samples: int
    calls: int
    arrays: Feeds
    shared: Feeds

    def clip(self, index: int) -> list[Feeds]:
        return [
            {name: array[index, call, ...] for name, array in self.arrays.items()} | self.shared
            for call in range(self.calls)
        ]


class Fitter:
    def __init__(self, session: Runnable, state: Mapping[str, str] | None) -> None:
        self.feeder, self.inputs = Feeder(session, state), inputs_of(session)
        self._session, self._calls = session, 0
        self._settled: dict[str, Reading] = {}  # so that a folder of like files is tried once

    def fit(self, given: Mapping[str, Array]) -> Stack:
        arrays = {name: _typed(self.inputs[name], array) for name, array in given.items()}
        readings = self._readings(arrays)
        if (
            key := repr((readings, [[size == 1 for size in each.shape] for each in arrays.values()]))
        ) not in self._settled:
            self._settled[key] = self._best(arrays, readings)
        stack = self._stack(arrays, self._settled[key])
        self._calls += stack.samples * stack.calls if self.feeder.state else 0
        if self._calls > MOST_CALLS:
            raise ValueError(f"the clips have more than {MOST_CALLS:,} calls together; some thousands are enough")
        return stack

    def _readings(self, arrays: Feeds) -> list[Reading]:
        """All that the shapes allow. The arrays that are not shared must count the same samples and calls."""
        readings: list[Reading] = []
        for leading in (1, 2) if self.feeder.state else (0, 1):
            for counts in dict.fromkeys(each.shape[:leading] for each in arrays.values() if each.ndim >= leading):
                ways = []
                for name, array in arrays.items():
                    depths = {leading, 0} if array.shape[:leading] == counts else {0}
                    ways.append([way for depth in depths for way in _ways(self.inputs[name], array.shape, depth)])
                found = (each for each in product(*ways) if any(way.leading == leading for way in each))
                readings += [dict(zip(arrays, each, strict=True)) for each in islice(found, MOST_READINGS)]
        if not readings:
            pairs = (
                f"{each.shape} for the input {name} {self.inputs[name].shown_shape}" for name, each in arrays.items()
            )
            first = "the calls of a clip, or clips and then calls" if self.feeder.state else "the samples"
            raise ValueError(
                f"its shapes do not fit the model: {', '.join(pairs)}. Every array needs a first axis for {first}, "
                "of one length; to cut a long series into samples, give --window STEPS"
            )
        return readings

    def _best(self, arrays: Feeds, readings: list[Reading]) -> Reading:
        ranked: dict[tuple[int, ...], dict[str, Reading]] = {}
        problem = ""
        for reading in readings:
            stack = self._stack(arrays, reading)
            first = stack._replace(calls=1).clip(0)[0]
            tried = {name: self._trimmed(name, array) for name, array in first.items()} if readings[1:] else first
            try:
                odd = oddness(self._session, self.feeder.calls([tried] if self.feeder.state else tried)[0])
            except ValueError as error:
                problem = problem or str(error)
                continue
            rank = (*odd, max(way.leading for way in reading.values()), len(stack.shared))
            ranked.setdefault(rank, {})[", ".join(f"{name} {each.shape}" for name, each in first.items())] = reading
        if not ranked:
            raise ValueError(f"the model does not run on it: {problem}")
        if len(best := ranked[min(ranked)]) > 1:
            raise ValueError(
                f"a call could be {' or '.join(islice(best, 2))}; "
                "save an .npy or .npz file with an axis for the samples and then every axis of the input"
            )
        return next(iter(best.values()))

    def _trimmed(self, name: str, array: Array) -> Array:
        return array[:TRIED_ROWS] if array.size > LARGE and self.inputs[name].shape[:1] == (None,) else array

    def _stack(self, arrays: Feeds, reading: Reading) -> Stack:
        counts, stacked, shared = (1, 1), {}, {}
        for name, (leading, added) in reading.items():
            array = np.expand_dims(arrays[name], [leading + at for at in added])
            if not leading:
                shared[name] = array.reshape(()) if array.size == 1 and not self.inputs[name].shape else array
                continue
            stacked[name] = array if leading == 2 else array[None] if self.feeder.state else array[:, None]
            counts = stacked[name].shape[:2]
        return Stack(*counts, stacked, shared)


def _ways(wanted: Input, shape: Shape, leading: int) -> Iterator[Way]:
    """An axis of 1 may be added wherever the input fixes one, and at one place that it leaves open."""
    call = shape[leading:]
    if not wanted.shape:  # a scalar, or a shape that the graph does not give
        yield from (Way(leading, added) for added in ([(), (0,), (1,)] if len(call) > 1 else [()]))
        return
    places, seen = [at for at, size in enumerate(wanted.shape) if size in (1, None)], set()
    for added in combinations(places, len(wanted.shape) - len(call)) if len(call) <= len(wanted.shape) else ():
        sizes = iter(call)
        full = tuple(1 if at in added else next(sizes) for at in range(len(wanted.shape)))
        fits = all(size in (None, found) for size, found in zip(wanted.shape, full, strict=True))
        if fits and sum(wanted.shape[at] is None for at in added) <= 1 and full not in seen:
            seen.add(full)
            yield Way(leading, added)


def _typed(wanted: Input, array: Array) -> Array:
    """In the input's type, if that changes no whole number. CSV has only floats, and NumPy's default is float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(wanted.dtype, copy=False)
    good = np.isfinite(cast) if wanted.dtype.kind == "f" else cast == array
    if not good.all():
        place = tuple(map(int, np.unravel_index(np.argmin(good), array.shape)))
        raise ValueError(f"the value at {place} is {array[place]}, and {wanted.name} takes finite {wanted.dtype} ones")
    return cast
