"""Other values for one input, whose meaning is unknown: it may hold lengths, a mask, a flag, tokens or features.

A model often accepts what it was never meant for, such as an empty row, and ONNX need not agree with it there. So the
values stay near the given ones, and no row is emptied.
"""

from collections.abc import Iterator

import numpy as np

from leanlstm.core.arrays import Array

PADDING_TOKENS = (0, 1)


def other_values(given: Array) -> Iterator[Array]:
    """Each has the shape and the type of `given`, and differs from it and from the others."""
    seen = [given]
    for values in _candidates(given) if given.size and given.dtype.kind in "biuf" else ():
        candidate = np.asarray(values).astype(given.dtype, order="C").reshape(given.shape)
        if not any(np.array_equal(candidate, each) for each in seen):
            seen.append(candidate)
            yield candidate


def _candidates(given: Array) -> Iterator[Array]:
    binary = bool(np.isin(given, (0, 1)).all())
    # A row of ones may be lengths, which must not become 0.
    if binary and (given.ndim > 1 or given.size == 1 or given.dtype.kind == "b" or not given.all()):
        yield from _masks(given.astype(bool))
    if given.dtype.kind != "b" and not (binary and given.ndim > 1):
        yield from _features(given) if given.dtype.kind == "f" else _counts(given)


def _masks(given: Array) -> Iterator[Array]:
    if given.size == 1:
        yield ~given
    elif given.all() or not given.any():
        yield given ^ _padding(given.shape)
    else:  # which of the two values marks padding is unknown, so they only change places
        yield from (np.flip(given, axis) for axis in range(given.ndim))


def _counts(given: Array) -> Iterator[Array]:
    top = int(given.max())
    top += top <= 1
    falling = np.linspace(top, (top + 1) // 2, given.size).round()
    yield falling  # sorted, as packing may demand
    yield falling[::-1]
    yield np.minimum(falling, max(top - 1, 1))
    for token in PADDING_TOKENS if given.ndim > 1 else ():
        yield np.where(_padding(given.shape), token, np.where(given == token, top, given))


def _features(given: Array) -> Iterator[Array]:
    shares = np.linspace(1, 0.5, given.size).reshape(given.shape)
    yield given * shares * (-0.75 if given.min() < 0 < given.max() else 0.75)
    if given.ndim == 1:  # lengths as shares of the longest
        yield given * shares
    elif given.ndim > 2:
        yield np.where(_padding(given.shape[:2]).reshape(given.shape[:2] + (1,) * (given.ndim - 2)), 0, given)


def _padding(shape: tuple[int, ...]) -> Array:
    """The far corner, so that the rows are ragged and keep their first step, whichever axis is time."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if len(long) < 2 and shape[-1] == 1:  # a column may be a batch of single steps
        return np.zeros(shape, bool)
    places = np.indices(shape, sparse=True)
    corner: Array = sum(places[axis] / shape[axis] for axis in long) >= np.full(shape, len(long) / 2)
    for axis in long:
        corner &= places[axis] > 0
    return corner
