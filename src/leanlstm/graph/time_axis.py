"""Finds the axis of time in each value of a graph, by working out its shapes for two lengths."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np

from leanlstm.core import Affine, Network, State
from leanlstm.core.arrays import Array
from leanlstm.graph import reference
from leanlstm.graph.structure import Graph

FRAMES, SAMPLES = 48, 3840  # multiples of the usual strides; the second is for a waveform that must be so long
MOST_GUESSES = 64


@dataclass(frozen=True)
class Probes:
    """All values of some calls, in which the layers give zeros.

    Attributes:
        axes: of time, in those inputs that have it.
        short, long: for `length` steps, and for twice as many.
        wider: like the first, with one more of every other open size, if the graph takes that.
    """

    axes: dict[int, int]
    length: int
    short: Mapping[int, Array]
    long: Mapping[int, Array]
    wider: Mapping[int, Array]

    def growing(self, value: int | None) -> list[int]:
        """Its axes that grow with the length."""
        pairs = () if value is None else zip(self.short[value].shape, self.long[value].shape, strict=True)
        return [axis for axis, (first, second) in enumerate(pairs) if first != second]

    def steps(self, value: int) -> tuple[int, int]:
        """Of a value with time, in the short call: those that stand for that call's, and any further ones."""
        first, second = (each[value].shape[self.growing(value)[0]] for each in (self.short, self.long))
        return second - first, 2 * first - second

    def is_steady(self, value: int | None) -> bool:
        return value is None or np.array_equal(self.short[value], self.long[value])

    def open_shape(self, value: int) -> list[int | None]:
        return [a if a == b else None for a, b in zip(self.short[value].shape, self.wider[value].shape, strict=True)]


def guesses(graph: Graph, sample: Mapping[str, Array], carried: Collection[str]) -> Iterator[Probes]:
    """Each choice of the inputs' axes that a recurrence takes its steps along. Those that are open come first."""
    shapes = [
        port.shape if port.shape is not None or port.name not in sample else (None,) * sample[port.name].ndim
        for port in graph.inputs
    ]
    if None in shapes:
        raise ValueError(f"the shape of {graph.inputs[shapes.index(None)].name!r} is unknown; pass a sample")
    choices = [
        [None, *range(0 if port.name in carried else len(shape or ()))]
        for port, shape in zip(graph.inputs, shapes, strict=True)
    ]

    def doubt(chosen: tuple[int | None, ...]) -> tuple[int, int]:
        sizes = [(shape or ())[axis] for shape, axis in zip(shapes, chosen, strict=True) if axis is not None]
        return sum(size is not None for size in sizes), -len(sizes)

    taken: list[dict[int, int]] = []
    recurrences = [node for node in graph.body.nodes if node.op in ("recurrent", "scan")]
    every = [
        {at: axis for at, axis in enumerate(chosen) if axis is not None}
        for chosen in sorted(islice(product(*choices), 1, MOST_GUESSES**2), key=doubt)[:MOST_GUESSES]
    ]
    for axes, length in [*((each, FRAMES) for each in every), *((each, SAMPLES) for each in every if len(each) == 1)]:
        if length == SAMPLES and axes in taken:
            continue
        try:
            short, long = (_values(graph, feeds_for(graph, sample, axes, steps)) for steps in (length, 2 * length))
        except (ValueError, LookupError):
            continue
        wider = short
        taken.append(axes)
        with suppress(ValueError, LookupError):
            wider = _values(graph, feeds_for(graph, sample, axes, length, 1))
        found = Probes(axes, length, short, long, wider if wider.keys() == short.keys() else short)
        if any(short[each].ndim != long[each].ndim for each in short.keys() & long.keys()):
            continue
        starts = [(node.op, node.inputs[0]) for node in recurrences]
        if any(0 in found.growing(x) if op == "recurrent" else not found.is_steady(x) for op, x in starts):
            yield found


def feeds_for(
    graph: Graph, sample: Mapping[str, Array], axes: Mapping[int, int], steps: int, more: int = 0
) -> dict[str, Array]:
    """Noise, and the sample's whole numbers. Other open sizes are the sample's or 1, and so much `more`."""
    feeds, rng = {}, np.random.default_rng(0)
    for at, port in enumerate(graph.inputs):
        given = sample.get(port.name, np.ones([1] * len(port.shape or ())))
        sizes = zip(port.shape or [None] * given.ndim, given.shape, strict=True)
        shape = [steps if axis == axes.get(at) else size or own + more for axis, (size, own) in enumerate(sizes)]
        is_noise = port.dtype == "float32" and not (port.name in sample and (given % 1 == 0).all())
        feeds[port.name] = np.asarray(rng.random(shape) if is_noise else np.resize(given, shape), port.dtype)
    return feeds


def _values(graph: Graph, feeds: Mapping[str, Array]) -> dict[int, Array]:
    def linear(part: Affine, taps: Array) -> Array:
        if math.prod(taps.shape[-2:]) != part.inputs:
            raise ValueError("it takes other features")
        return np.zeros((*taps.shape[:-2], part.map.outputs), np.float32)

    def recurrent(part: Network, x: Array, first: Any, _: object) -> Any:
        state = reference.filled((None, None), part.state_shapes(x.shape[1]))
        if x.shape[2] != part.inputs or any(
            a is not None and a.shape != b.shape for a, b in zip(first, state, strict=False)
        ):
            raise ValueError("it takes other features or rows")
        return np.zeros((*x.shape[:2], part.outputs), np.float32), State.of(*state)

    layers = {
        name: (lambda *given, part=part: (linear if isinstance(part, Affine) else recurrent)(part, *given))
        for name, part in graph.parts.items()
    }
    return reference.every_value(graph, feeds, layers)
