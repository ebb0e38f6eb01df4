"""Keeps a search to its time. All the shares of that time, and all guesses at it, are here.

A stage does not ask what time it is. It names its slow steps, and the clock refuses one that would not fit.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

# The most of the time left that each stage may take.
SHARES = {
    "reading": 0.1,
    "holding back": 0.08,
    "varying": 0.25,
    "variations": 0.025,  # in each check
    "visibility": 0.5,
    "tracing": 0.2,
    "calibration": 0.1,
    "importance": 0.02,
    "sizes": 0.85,
    "timing": 0.15,
    "sensitivity": 0.55,
    "distances": 0.05,  # for running the model; fitting and packing the forms come on top
    "race": 0.03,
}
LONGEST = {"variations": 1.5, "race": 1.5}  # seconds; more would not change the answer
# Generous seconds for a unit of work, which the clock goes by until it has timed a like step.
GUESSES = {
    "packing": 3e-8,  # these are for a weight
    "rounding": 4e-8,
    "compensating": 2e-7,
    "pruning": 2e-7,
    "cp": 2e-8,
    "spectrum": 5e-10,
    "showing": 1e-7,
    "making up": 2e-8,
    "narrowing": 3e-9,  # for the cube of a width
    "detector": 2.0,
}
COMPARABLE = 0.1  # a step with less than this share of another's work is mostly overhead, and tells nothing of it


class OutOfTimeError(Exception):
    """A step was not begun, since it would not end in time."""


class Clock:
    """No step can be cut short, so the clock learns how long each kind takes, and says whether one more fits.

    Attributes:
        reserved: seconds that are kept back for later stages.
    """

    def __init__(self, minutes: float, start: float | None = None) -> None:
        self.total, self.reserved = 60 * minutes, 0.0
        self._start = perf_counter() if start is None else start
        self._largest: dict[str, tuple[float, float]] = {}  # by kind, the most work and the longest that it took

    @property
    def elapsed(self) -> float:
        return perf_counter() - self._start

    @property
    def left(self) -> float:
        return self.total - self.reserved - self.elapsed

    def allowance(self, stage: str) -> float:
        """In seconds."""
        return min(SHARES[stage] * max(self.left, 0.0), LONGEST.get(stage, math.inf))

    def longest(self, *kinds: str) -> float:
        """The most that one step of each of these kinds has taken, together."""
        return sum(self._largest[kind][1] for kind in kinds if kind in self._largest)

    def expected(self, kind: str, work: float = 1.0, guess: float = 0.0) -> float:
        """Seconds for so much `work`. `guess` is for each unit of it, where the kind has none of its own."""
        known, seconds = self._largest.get(kind, (0.0, 0.0))
        return work * (seconds / known if known and known >= COMPARABLE * work else GUESSES.get(kind, guess))

    def fits(self, seconds: float) -> bool:
        return seconds < self.left

    def require(self, seconds: float) -> None:
        if not self.fits(seconds):
            raise OutOfTimeError

    @contextmanager
    def timing(self, kind: str, work: float = 1.0) -> Iterator[None]:
        start = perf_counter()
        yield
        self._largest[kind] = max(self._largest.get(kind, (0.0, 0.0)), (work, perf_counter() - start))

    @contextmanager
    def step(self, kind: str, work: float = 1.0, guess: float = 0.0) -> Iterator[None]:
        """Times a step that is likely to fit, and raises `OutOfTimeError` in place of any other."""
        self.require(self.expected(kind, work, guess))
        with self.timing(kind, work):
            yield

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Inside, only its allowance counts as left."""
        return self.keeping(max(self.left, 0.0) - self.allowance(name))

    @contextmanager
    def keeping(self, seconds: float) -> Iterator[None]:
        """Inside, so many more are reserved. Minus infinity is for work that keeps its own time."""
        earlier, self.reserved = self.reserved, self.reserved + seconds
        try:
            yield
        finally:
            self.reserved = earlier


def within(seconds: float, items: Iterable[T]) -> Iterator[T]:
    """The first item, and further ones while the loop's body is likely to end within `seconds` of its start."""
    start = perf_counter()
    for done, item in enumerate(items, 1):
        yield item
        if (perf_counter() - start) * (done + 1) / done > seconds:
            return


def timed(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Its result, and the seconds that it took."""
    start = perf_counter()
    return function(*arguments), perf_counter() - start
