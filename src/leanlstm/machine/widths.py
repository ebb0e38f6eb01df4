"""How a layer's latency goes with its width on this machine, and which widths are worth having."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from leanlstm.core import LSTM, Cell, Dense, LinearMap, Network
from leanlstm.machine import cache
from leanlstm.machine.timing import race
from leanlstm.runtime import PackedNetwork

INPUTS, STEPS = 16, 32  # few inputs, since it is the recurrence that the width governs
SECONDS_PER_WIDTH = 0.02
ROUNDS = 100
MATCH = 0.01  # a larger width matches a smaller one if it is slower by less than this share
LEAST_PROFILE, MOST_PROFILE = 64, 2048

_known: dict[str, dict[int, float]] = {}


def profile(most: int, *, threads: int = 1, refresh: bool = False) -> dict[int, float]:
    """Seconds for one row's step through an int8 layer, by width, up to `most`. It is measured once per machine."""
    top = min(max(1 << (most - 1).bit_length(), LEAST_PROFILE), MOST_PROFILE)
    name = cache.file_name("widths", threads, top)
    times = None if refresh else _known.get(name) or cache.read(name, partial(_parse, top))
    if times is None:
        times = time_widths(_grid(top), threads)
        cache.write(name, json.dumps(times))
    _known[name] = times
    return {width: seconds for width, seconds in times.items() if width <= most}


def good_widths(times: Mapping[int, float]) -> list[int]:
    """Those that no larger width matches in speed, rising."""
    good, fastest_above = [], math.inf
    for width in sorted(times, reverse=True):
        if times[width] * (1 + MATCH) < fastest_above:
            good.append(width)
        fastest_above = min(fastest_above, times[width])
    return good[::-1]


def next_good_width(width: int, most: int) -> int:
    """The first good one from `width` up, or else `most`."""
    if width > MOST_PROFILE:  # no tile is wide enough to matter there
        return width
    return min((good for good in good_widths(profile(most)) if good >= width), default=most)


def time_widths(widths: Iterable[int], threads: int = 1) -> dict[int, float]:
    rng = np.random.default_rng(0)

    def linear(outputs: int, inputs: int) -> LinearMap:
        levels = rng.integers(-64, 65, (outputs, inputs), np.int8)
        return LinearMap((Dense(levels, np.full(outputs, 0.01 / inputs**0.5, np.float32)),))

    x, calls = rng.standard_normal((STEPS, 1, INPUTS), np.float32), {}
    for width in widths:
        cell = Cell(
            linear(LSTM.gate_count * width, INPUTS),
            linear(LSTM.gate_count * width, width),
            np.zeros(LSTM.gate_count * width, np.float32),
        )
        calls[width] = partial(PackedNetwork(Network(((cell,),)), threads=threads).run, x)
    # Neighbours differ by less than a busy machine drifts, so each gets many short turns, and its best counts.
    times = race(calls, seconds=SECONDS_PER_WIDTH * len(calls), rounds=ROUNDS, summary=min)
    return {width: seconds / STEPS for width, seconds in times.items()}


def _grid(top: int) -> Iterator[int]:
    """Every fourth width up to 256, and then sixteen to each doubling."""
    width = 4
    while width <= top:
        yield width
        width += 4 if width < 256 else 1 << width.bit_length() - 5


def _parse(top: int, text: str) -> dict[int, float]:
    times = {int(width): float(seconds) for width, seconds in json.loads(text).items()}
    if list(times) != list(_grid(top)) or not all(0 < seconds < math.inf for seconds in times.values()):
        raise ValueError("not a profile of these widths")
    return times
