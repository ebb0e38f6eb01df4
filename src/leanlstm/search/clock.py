"""Keeps a search to its time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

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

    def longest(self, *kinds: str) -> float:
        """The most that one step of each of these kinds has taken, together."""
        return sum(self._largest[kind][1] for kind in kinds if kind in self._largest)

    def fits(self, *kinds: str) -> bool:
        return self.left > self.longest(*kinds)

    def expected(self, kind: str, work: float = 1.0, guess: float = 0.0) -> float:
        """Seconds for so much `work`. `guess` is the seconds for each unit of it, until a like step has been timed."""
        known, seconds = self._largest.get(kind, (0.0, 0.0))
        return work * (seconds / known if known and known >= COMPARABLE * work else guess)

    @contextmanager
    def timing(self, kind: str, work: float = 1.0) -> Iterator[None]:
        start = perf_counter()
        yield
        self._largest[kind] = max(self._largest.get(kind, (0.0, 0.0)), (work, perf_counter() - start))

    @contextmanager
    def step(self, kind: str, work: float = 1.0, guess: float = 0.0) -> Iterator[None]:
        """Times a step that is likely to fit, and raises `OutOfTimeError` in place of any other."""
        if self.expected(kind, work, guess) >= self.left:
            raise OutOfTimeError
        with self.timing(kind, work):
            yield

    @contextmanager
    def at_most(self, share: float) -> Iterator[None]:
        """Inside, only that share of the time that is now left counts as left."""
        with self._keeping((1 - share) * max(self.left, 0.0)):
            yield

    def unlimited(self) -> AbstractContextManager[None]:
        """For work that keeps its own time, and must not be broken off."""
        return self._keeping(-math.inf)

    @contextmanager
    def _keeping(self, seconds: float) -> Iterator[None]:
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
