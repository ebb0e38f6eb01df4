"""Times calls against each other on a machine whose speed drifts."""

import math
import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TypeVar

K = TypeVar("K")

SHORTEST_SAMPLE = 50e-6  # quicker calls are timed several at once, or the clock's own cost would count
LONG_CALL = 0.1  # to refill the caches adds next to nothing to a call this long, so it needs no second warm-up


def race(
    calls: Mapping[K, Callable[[], object]],
    *,
    seconds: float,
    rounds: int = 5,
    prepare: Callable[[K], object] | None = None,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[K, float]:
    """Seconds per call of each contestant: the `summary` over `rounds` turns of its median within a turn.

    Contestants take turns, so that drift hits all alike. `seconds` is the budget of the whole race. Slow calls get
    fewer rounds to stay within it, but each is made at least twice: once to warm up and once to be timed.
    `prepare` is called before each turn, and is not timed.
    """
    if not 0 < seconds < math.inf or rounds < 1:
        raise ValueError(f"a race needs a positive time and at least one round, not {seconds} s and {rounds} round(s)")
    deadline = perf_counter() + seconds
    medians: dict[K, list[float]] = {key: [] for key in calls}
    for rounds_left in range(rounds, 0, -1):
        # A turn cannot be shorter than its calls; what that leaves of the budget is shared out evenly.
        needed = sum(_shortest_turn(found[-1]) for found in medians.values() if found)
        left = deadline - perf_counter()
        if rounds_left < rounds and needed > left:
            break
        share = (left / rounds_left - needed) / max(len(calls), 1)
        for key, call in calls.items():
            if prepare is not None:
                prepare(key)
            medians[key].append(_turn(call, share, medians[key][-1] if medians[key] else None))
    return {key: summary(found) for key, found in medians.items()}


def _shortest_turn(per_call: float) -> float:
    return per_call if per_call >= LONG_CALL else 2 * per_call


def _turn(call: Callable[[], object], seconds: float, last: float | None) -> float:
    """The median time of a call over about `seconds`. `last` is the result of this contestant's previous turn."""
    end = perf_counter() + seconds
    if last is None or last < LONG_CALL:
        call()  # the other contestants have pushed this one out of the caches
    samples = []
    while True:
        repeats = range(1 if last is None else math.ceil(SHORTEST_SAMPLE / max(last, 1e-8)))
        start = perf_counter()
        for _ in repeats:
            call()
        now = perf_counter()
        last = (now - start) / len(repeats)
        samples.append(last)
        if now + last > end:
            return statistics.median(samples)
