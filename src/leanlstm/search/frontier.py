"""Shares one budget among all maps: for every time, the choices that do the least harm."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from leanlstm.search.sites import Selection

RESOLUTION = 0.003  # of the time; partial sums that are closer count as one, which bounds the work
WORTHWHILE = 0.03  # a smaller share of the whole call's time is not worth any more error


class Option(NamedTuple):
    """Choices for some maps, with their time and the distance from the original that they add."""

    seconds: float
    distance: float
    selection: Selection


def pareto(options: Iterable[Option], step: float = 0.0) -> list[Option]:
    """From the most accurate to the fastest, each faster than the last by more than the share `step`."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda option: (option.distance, option.seconds)):
        if math.isfinite(option.distance) and (not kept or option.seconds < kept[-1].seconds * (1 - step)):
            kept.append(option)
    return kept


def combine(first: list[Option], second: list[Option]) -> list[Option]:
    """The best ways to take one of each."""
    sums = [
        Option(one.seconds + other.seconds, one.distance + other.distance, {**one.selection, **other.selection})
        for one in first
        for other in second
    ]
    return pareto(sums, RESOLUTION)


def ladder(groups: Iterable[list[Option]], fixed_seconds: float) -> list[Option]:
    """Whole models. `fixed_seconds` is the part of a call that no choice changes."""
    return pareto(reduce(combine, map(pareto, groups), [Option(fixed_seconds, 0.0, {})]), WORTHWHILE)
