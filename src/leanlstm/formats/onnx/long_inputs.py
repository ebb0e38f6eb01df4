"""Made-up inputs that are long, since the fastest way to run a short one may be far slower on those."""

from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from leanlstm.calls.feeds import Feeds
from leanlstm.formats.onnx.session import Session

SIZES = (16, 64, 256, 1024)
LONG_CALL = 0.04  # seconds; the next size takes four times as long, or more
Axes = frozenset[tuple[str, int]]


def long_inputs(session: Session, short: Feeds) -> Iterator[Feeds]:
    """For each size that the graph leaves open, `short` with that as large as is quickly run."""
    for axes in _open_sizes(session):
        found = None
        for size in SIZES:
            feeds, start = _stretched(short, axes, size), perf_counter()
            try:
                session.call(feeds)
            except ValueError:  # such as a length beyond a table of positions
                break
            found = feeds
            if perf_counter() - start > LONG_CALL:
                break
        if found is not None:
            yield found


def _open_sizes(session: Session) -> list[Axes]:
    """The axes that share a name. Files often name one size in two ways, so those that share a place are tried too."""
    groups: dict[object, set[tuple[str, int]]] = defaultdict(set)
    for each in session.get_inputs():
        for axis, size in enumerate(each.shape):
            if not isinstance(size, int):
                for key in (size or (each.name, axis), axis):
                    groups[key].add((each.name, axis))
    return list(dict.fromkeys(map(frozenset, groups.values())))


def _stretched(short: Feeds, axes: Axes, size: int) -> Feeds:
    feeds = dict(short)
    for name, axis in axes:
        if (array := feeds.get(name)) is not None:
            feeds[name] = array.take(np.arange(max(size, array.shape[axis])), axis, mode="wrap")
    return feeds
