"""Inputs that the samples do not show but that a model is likely to meet: other levels, more noise, longer runs.

What an input means is not known. So it is varied in the way in which the samples vary already, only further.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.search.clock import timed, within
from leanlstm.search.hosts.protocol import Host

FRAME = 256  # values that have one level: 16 ms of a waveform, or about one row of its spectrum
# A level that varies by less than 12 dB, or by less than half a frame's own spread, belongs to a normalised input.
LEAST_FACTOR, LEAST_OFFSET = 4, 0.5
MOST_FACTOR = 1e4  # 40 dB, should the input be a power
# In ranges of the samples' own level, which for speech is 30 to 40 dB. A detector errs most at some level in between.
LEVELS = {
    "much quieter": -1.25,
    "much louder": 1.25,
    "quieter": -0.85,
    "louder": 0.85,
    "a little quieter": -0.45,
    "a little louder": 0.45,
}
EXTREMES, SILENT, LONG = ("much quieter", "much louder"), "silent", "longer"
LONG_LEVELS = ("quieter", "louder")
NOISE = 0.25  # of the loud frames' size, which is 12 dB below them
LONGER, LEAST_STEPS = 10, 500  # times the samples; and steps, in which even a forget gate of 0.99 fills its cell
LONG_RUNS = 8  # a model that sums a run up in one vector shows little in a single one


class Level(NamedTuple):
    """How the frames of one input vary: by a factor, as in a waveform, or by an offset, as in a log spectrum.

    One of `factor` and `offset` leads from its quiet frames to its loud ones, and the other changes nothing.
    """

    factor: float
    offset: float
    noise: float
    signed: bool

    def moved(self, array: Array, ranges: float) -> Array:
        return array * self.factor**ranges + ranges * self.offset

    def silent(self, array: Array) -> Array:
        return self.moved(array, 2 * min(LEVELS.values())) if self.offset else np.zeros_like(array)

    def noisier(self, array: Array, chance: np.random.Generator) -> Array:
        noisy = array + self.noise * chance.standard_normal(array.shape)
        return noisy if self.signed else abs(noisy)


def level_of(values: Array) -> Level | None:
    """None for ids, counts and masks, and where the level hardly varies."""
    values = values[np.isfinite(values)].astype(np.float64)
    frames = values[: len(values) // FRAME * FRAME].reshape(-1, FRAME)
    frames = frames[np.ptp(frames, axis=1) > 0]  # padding and digital silence have no level
    if not len(frames) or np.isin(values, (values.min(), values.max())).all():
        return None
    if not (signed := bool(values.min() < 0)) and (values == np.rint(values)).all():
        return None
    lows, highs = np.percentile([frames.std(axis=1), frames.mean(axis=1), frames.max(axis=1)], (5, 95), axis=1)
    spreads, means, peaks = highs - lows
    factor, shift = highs[0] / lows[0], means / highs[0]
    if factor > LEAST_FACTOR and math.log(factor) > shift:
        return Level(min(factor, MOST_FACTOR), 0.0, NOISE * spreads, signed)
    # The logarithm of a frame's energy goes with its peak.
    return Level(1.0, peaks, NOISE * spreads, signed) if shift > LEAST_OFFSET else None


class Variations:
    """Making one runs the model, to find out how to make its input longer. It takes a few times `seconds`."""

    def __init__(self, host: Host, samples: Sequence[Any], seconds: float) -> None:
        self._host, self._order = host, {id(sample): index for index, sample in enumerate(samples)}
        values = defaultdict(list)
        for sample in within(seconds, samples):
            for path, array in host.arrays(sample).items():
                if array.dtype.kind == "f" and array.ndim:
                    values[_input_of(sample, path, array)].append(array.ravel())
        self._levels = {key: level for key, each in values.items() if (level := level_of(np.concatenate(each)))}
        self._axis, self._times = self._longest_run(samples, seconds)

    def of(self, samples: Sequence[Any]) -> dict[str, Iterator[Any]]:
        """By what they are like. Each is made only when it is asked for."""
        changes: dict[str, Callable[[Level, Array], Array]] = {
            **{name: partial(Level.moved, ranges=ranges) for name, ranges in LEVELS.items()},
            "noisier": partial(Level.noisier, chance=np.random.default_rng(0)),
            SILENT: Level.silent,
        }
        found: dict[str, Iterator[Any]] = {
            name: map(partial(self._changed, change), samples) for name, change in changes.items() if self._levels
        }
        if self._host.remembers or self._times > 1:
            found[LONG] = self._long_runs(samples)
            # A stream runs long at whatever level it meets, and errs most where both come together.
            for name in LONG_LEVELS if self._levels and self._axis is None else ():
                found[f"{LONG} and {name}"] = map(partial(self._changed, changes[name]), self._long_runs(samples))
        return found

    def _long_runs(self, samples: Sequence[Any]) -> Iterator[Any]:
        if self._host.remembers:
            return islice(cycle(samples), max(LONGER * len(samples), LEAST_STEPS))
        given = sorted(samples, key=lambda sample: self._order[id(sample)])  # neighbours often belong together
        starts = range(0, len(given), math.ceil(len(given) / LONG_RUNS))
        return (self._joined(given[k:] + given[:k], self._axis, self._times) for k in starts)

    def _changed(self, change: Callable[[Level, Array], Array], sample: Any) -> Any:
        arrays = self._host.arrays(sample)
        levels = {path: self._levels.get(_input_of(sample, path, array)) for path, array in arrays.items()}
        return self._host.with_arrays(sample, {key: change(each, arrays[key]) for key, each in levels.items() if each})

    def _longest_run(self, samples: Sequence[Any], seconds: float) -> tuple[int | None, int]:
        """The axis along which samples join to a longer run, and how many to join.

        It doubles them while the model takes that and there is time, since the cost may grow with the square.
        """
        steps = self._steps(samples[0])
        wanted = max(LONGER, LEAST_STEPS // steps)
        rank = max((array.ndim for array in self._host.arrays(samples[0]).values()), default=0)
        for axis in () if self._host.remembers else [None] * isinstance(samples[0], list) + [*range(rank)]:
            times, took = 1, 0.0
            with suppress(Exception):  # the model may refuse all sizes but its own
                if self._steps(self._joined(samples[:1], axis, 2)) > steps:
                    times = 2
                while 1 < times < wanted and took < seconds / 2:
                    _, took = timed(self._host.output, self._joined(samples, axis, more := min(2 * times, wanted)))
                    times = more
            if times > 1:
                return axis, times
        return None, 1

    def _steps(self, sample: Any) -> int:
        """The most that a layer takes."""
        captured = self._host.capture(sample).values()
        return max(1, *(sum(len(call.x) if call.x.ndim == 3 else 1 for call in calls) for calls in captured))

    def _joined(self, samples: Sequence[Any], axis: int | None, times: int) -> Any:
        """One sample of so many, end to end along that `axis` of its largest array. Without one they are lists."""
        if axis is None:
            return [call for sample in islice(cycle(samples), times) for call in sample]
        first, *_ = pieces = [self._host.arrays(sample) for sample in samples[:times]]
        size = max(first.values(), key=np.size).shape[axis]
        axes = {path: axis for path, array in first.items() if array.shape[axis : axis + 1] == (size,)}
        axes = {path: array.shape.index(size) for path, array in first.items() if 1 < size in array.shape} | axes

        def other_sizes(arrays: Mapping[str, Array]) -> list[Any]:
            return [path in arrays and np.delete(arrays[path].shape, at).tolist() for path, at in axes.items()]

        fitting = list(islice(cycle(each for each in pieces if other_sizes(each) == other_sizes(first)), times))
        joined = {path: np.concatenate([each[path] for each in fitting], at) for path, at in axes.items()}
        total = min(joined[path].shape[at] for path, at in axes.items())
        lengths = [path for path, each in first.items() if each.ndim == 1 and each.dtype.kind == "i" and size in each]
        return self._host.with_arrays(samples[0], {path: np.full_like(first[path], total) for path in lengths} | joined)


def share_of(name: str, names: Collection[str]) -> float:
    """Of the time and the weight that all those variations have. Long runs count as much as the others together."""
    kinds = Counter(each.startswith(LONG) for each in names)
    return 1 / kinds[name.startswith(LONG)] / len(kinds)


def _input_of(sample: Any, path: str, array: Array) -> tuple[str, int]:
    """The calls or frames in a list feed one input."""
    return re.sub(r"^\[\d+\]", "", path) if isinstance(sample, list) else path, array.ndim
