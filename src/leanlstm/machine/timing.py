"""Times calls against each other on a machine whose speed drifts, and which other processes share."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from leanlstm.core.confidence import student_factor
from leanlstm.machine.stopwatch import Stopwatch

K = TypeVar("K")

SHORTEST_SAMPLE = 50e-6  # quicker calls are timed several at once, or the clock's own cost would count
LONG_CALL = 0.1  # to refill the caches adds next to nothing to a call this long, so it needs no second warm-up
TIME_SLICE = 2e-3  # shorter calls on a shared core run from cold caches so often that their ratio can be off by half
UNKNOWN_NOISE = 0.25  # assumed of a ratio that was measured only once
MOST_NOISE = 0.2  # of a ratio that still counts as reliable
ROBUST_FROM = 5  # rounds; among fewer, an odd one cannot be told from the rest


class Gain(NamedTuple):
    """How many times as fast one contestant is as another. The truth likely lies within a factor of 1 + `noise`."""

    ratio: float
    noise: float = UNKNOWN_NOISE
    reliable: bool = False

    def exceeds(self, least: float) -> bool:
        return self.ratio > max(least, 1 + self.noise)


@dataclass(frozen=True)
class Laps(Generic[K]):
    """Each contestant's seconds per call in each round. It was `disturbed` if other processes distorted those."""

    seconds: dict[K, list[float]]
    disturbed: bool = False

    def median(self, key: K) -> float:
        return statistics.median(self.seconds[key])

    def gain(self, key: K, over: K) -> Gain:
        """From the ratios within rounds, which drift leaves alone."""
        logs = [math.log(other / own) for own, other in zip(self.seconds[key], self.seconds[over], strict=True)]
        middle, count = statistics.median(logs), len(logs)
        if count == 1:
            return Gain(math.exp(middle))
        if count < ROBUST_FROM:
            spread = statistics.stdev(logs)
        else:  # 1.48 makes it a standard deviation, and a median is 1.25 times as uncertain as a mean
            spread = 1.85 * statistics.median(abs(each - middle) for each in logs)
        width = student_factor(count - 1) * spread / math.sqrt(count)
        # Student's interval for two or three rounds is so wide that it would count them as worse than one.
        noise = min(math.expm1(min(width, 9.0)), UNKNOWN_NOISE + math.expm1(min(max(logs) - min(logs), 9.0)))
        return Gain(math.exp(middle), noise, noise <= MOST_NOISE and not self.disturbed)


def race(
    calls: Mapping[K, Callable[[], object]],
    *,
    seconds: float,
    rounds: int = 5,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[K, float]:
    """Seconds per call of each contestant: the `summary` of its `laps`."""
    return {key: summary(found) for key, found in laps(calls, seconds=seconds, rounds=rounds).seconds.items()}


def laps(
    calls: Mapping[K, Callable[[], object]],
    *,
    seconds: float,
    rounds: int,
    prepare: Callable[[K], object] | None = None,
    warm: bool = False,
) -> Laps[K]:
    """Contestants take turns, so that drift hits all alike. A turn's time is the median of its calls.

    `seconds` is the budget of the whole race. Slow calls get fewer rounds to stay within it, but each is timed at least
    once, after one call to warm up unless they are `warm`. `prepare` is called before each turn, and is not timed.
    """
    if not 0 < seconds < math.inf or rounds < 1:
        raise ValueError(f"a race needs a positive time and at least one round, not {seconds} s and {rounds} round(s)")
    deadline, needed = perf_counter() + seconds, 0.0
    medians: dict[K, list[float]] = {key: [] for key in calls}
    with Stopwatch() as stopwatch:
        for rounds_left in range(rounds, 0, -1):
            # A round cannot be shorter than its calls; what that leaves of the budget is shared out evenly.
            left = deadline - perf_counter()
            if rounds_left < rounds and needed > left:
                break
            share, needed = (left / rounds_left - needed) / max(len(calls), 1), 0.0
            for key, call in calls.items():
                start, last = perf_counter(), medians[key][-1] if medians[key] else None
                if prepare is not None:
                    prepare(key)
                prepared = perf_counter()
                # The other contestants have pushed this one out of the caches.
                warm_up = not warm if last is None else last < LONG_CALL
                took, made = _turn(stopwatch, call, share, last, warm_up=warm_up)
                medians[key].append(took)
                needed += prepared - start + (perf_counter() - prepared) / made * (1 + (took < LONG_CALL))
        brief = all(statistics.median(each) < TIME_SLICE for each in medians.values())
        return Laps(medians, stopwatch.disturbed or (brief and stopwatch.shared))


def _turn(
    stopwatch: Stopwatch, call: Callable[[], object], seconds: float, last: float | None, *, warm_up: bool
) -> tuple[float, int]:
    """The median time of a call over about `seconds`, and the calls made. `last` is that of the previous turn."""
    end, made = perf_counter() + seconds, int(warm_up)
    if warm_up:
        call()
    samples = []
    while True:
        repeats = 1 if last is None else math.ceil(SHORTEST_SAMPLE / last)
        last = max(stopwatch.time(call, repeats), 1e-8)
        samples.append(last)
        made += repeats
        if perf_counter() + last > end:
            return statistics.median(samples), made
