"""Finds the axes of a sample that a model accepts at other sizes, by trying them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_GROUPS = 256  # of the axes of one size

Axis = tuple[int, int]
"""Which tensor, and which of its axes."""


class Resized(NamedTuple):
    """Inputs that the model accepted, in which `axes` differ from the sample's."""

    axes: tuple[Axis, ...]
    tensors: list[Tensor]
    outputs: Any


def resized_samples(call: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor]) -> Iterator[Resized]:
    """Axes of one size may have to change together, as the batch of an input and that of its state do."""
    by_size: dict[int, list[Axis]] = {}
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            by_size.setdefault(size, []).append((index, axis))
    by_size.pop(0, None)
    for size, axes in by_size.items():
        groups = chain.from_iterable(combinations(axes, count) for count in range(1, len(axes)))
        closed = set(axes)
        for group in chain(islice(groups, MOST_GROUPS), [tuple(axes)]):
            # Smaller too, since the sample may be the longest that the model takes.
            for new in (size + 2, size - 1) if closed.intersection(group) else ():
                if (accepted := _tried(call, tensors, group, size, new)) is not None:
                    closed -= set(group)
                    yield accepted


def enlarged_sample(
    call: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor], groups: Iterable[tuple[Axis, ...]]
) -> Resized | None:
    """Longer in as many of `groups` at once as the model accepts, so that there is room for ragged rows."""
    found, done = None, set[Axis]()
    for group in dict.fromkeys(groups):
        size = tensors[group[0][0]].shape[group[0][1]]
        if done.isdisjoint(group) and (accepted := _tried(call, tensors, group, size, size + 2)) is not None:
            done.update(group)
            found, tensors = accepted._replace(axes=tuple(sorted(done))), accepted.tensors
    return found


def _tried(
    call: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor], axes: tuple[Axis, ...], old: int, new: int
) -> Resized | None:
    if not new:
        return None
    # The sample's own values, in their order, so that tokens stay valid and sorted lengths sorted.
    places, changed = torch.arange(new) * old // new, list(tensors)
    for index, axis in axes:
        changed[index] = changed[index].index_select(axis, places)
    try:
        return Resized(axes, changed, call(changed))
    except Exception:  # a model may refuse a shape in any way
        return None
