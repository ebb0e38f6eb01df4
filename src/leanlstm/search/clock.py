"""Keeps a search to its time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")


class Clock:
    """No step can be cut short, so the clock learns how long each kind takes, and says whether one more fits.

    Attributes:
        reserved: seconds that are kept back for the last timing and for building the result.
    """

    def __init__(self, minutes: float) -> None:
        self.total, self.reserved = 60 * minutes, 0.0
        self._start = perf_counter()
        self._longest: dict[str, float] = {}

    @property
    def elapsed(self) -> float:
        return perf_counter() - self._start

    @property
    def left(self) -> float:
        return self.total - self.reserved - self.elapsed

    def longest(self, *kinds: str) -> float:
        """The most that one step of each of these kinds has taken, together."""
        return sum(self._longest.get(kind, 0.0) for kind in kinds)

    def fits(self, *kinds: str) -> bool:
        return self.left > self.longest(*kinds)

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._longest[kind] = max(self.longest(kind), perf_counter() - start)


def within(seconds: float, items: Iterable[T]) -> Iterator[T]:
    """The first item, and further ones while the loop's body is likely to end within `seconds` of its start."""
    start = perf_counter()
    for done, item in enumerate(items, 1):
        yield item
        if (perf_counter() - start) * (done + 1) / done > seconds:
            return
