"""Layers that frameworks have, in a graph's operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.graph.builder import GraphBuilder

LAST = 2**63 - 1  # an end beyond any axis
MOST_PLANAR_WEIGHTS = 1024  # of a convolution over two axes; a host runs larger ones better than we would
Linear: TypeAlias = Callable[[int, Array, Array | None], int]
"""Adds a linear layer: of x, its matrix and its bias."""


class Window(NamedTuple):
    """How a convolution or a pooling moves along one axis.

    `pads` are before and after it. Or they keep its length over the stride, with an odd one at the "end" or "start".
    """

    size: int
    stride: int
    dilation: int
    pads: tuple[int, int] | str

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def convolution(
    g: GraphBuilder, x: int, windows: Sequence[Window], weights: Array, bias: Array | None, groups: int, linear: Linear
) -> int:
    """x has its features last, and `weights` are (outputs, *sizes, a group's features)."""
    outputs, padded = len(weights), _padded(g, x, windows, 0.0)
    if groups == outputs and weights.shape[-1] == 1:  # each feature by itself, which is no matrix product
        terms = map(partial(g, "multiply"), _taps(g, padded, windows), weights.reshape(outputs, -1).T)
        total = reduce(partial(g, "add"), terms)
        return total if bias is None else g("add", total, bias)
    own = np.eye(groups, dtype=weights.dtype).repeat(outputs // groups, axis=0)
    matrix = np.einsum("og,oki->okgi", own, weights.reshape(outputs, -1, weights.shape[-1])).reshape(outputs, -1)
    if len(windows) > 1:
        return linear(g("concatenate", g.constant(-1), *_taps(g, padded, windows)), matrix, bias)
    overlapping = g("windows", padded, list(windows[0][:3]))  # these need no copy
    return linear(g("reshape", overlapping, [0, 0, matrix.shape[1]], None), matrix, bias)


def require_small(weights: Array) -> None:
    """Of a convolution, with the outputs and the features first."""
    if weights.ndim > 3 and min(weights.shape[2:]) > 1 and weights.size > MOST_PLANAR_WEIGHTS:
        raise ValueError(f"the engine leaves a 2-D convolution of over {MOST_PLANAR_WEIGHTS} weights to its host")


def max_pooling(g: GraphBuilder, x: int, windows: Sequence[Window]) -> int:
    return reduce(partial(g, "maximum"), _taps(g, _padded(g, x, windows, -math.inf), windows))


def average_pooling(g: GraphBuilder, x: int, windows: Sequence[Window], *, counts_pads: bool = False) -> int:
    def total(of: int) -> int:
        return reduce(partial(g, "add"), _taps(g, _padded(g, of, windows, 0.0), windows))

    if counts_pads or all(each.pads == (0, 0) for each in windows):
        return g("divide", total(x), float(math.prod(each.size for each in windows)))
    return g("divide", total(x), total(g("expand", 1.0, g("minimum", g("shape", x), [1, *[LAST] * len(windows), 1]))))


def _padded(g: GraphBuilder, x: int, windows: Sequence[Window], value: float) -> int:
    pairs = [g.constant([0, 0]), *(_pads(g, x, axis, each) for axis, each in enumerate(windows, 1)), g.constant([0, 0])]
    stacked = g("concatenate", g.constant(1), *(g("unsqueeze", each, [1]) for each in pairs))
    return g("pad", x, g("reshape", stacked, [-1], None), value)


def _pads(g: GraphBuilder, x: int, axis: int, window: Window) -> int:
    if min(window[:3]) < 1:
        raise ValueError(f"its window has a size, stride and dilation of {window[:3]}")
    if not isinstance(window.pads, str):
        return g.constant(list(window.pads))
    steps, stride = g("slice", g("shape", x), [axis], [axis + 1], None, None), [window.stride]
    last_start = g("multiply", g("divide", g("subtract", steps, [1]), stride), stride)
    total = g("maximum", g("subtract", g("add", last_start, [window.span]), steps), [0])
    return g("divide", g("add", total, [0, 1] if window.pads == "end" else [1, 0]), [2])


def _taps(g: GraphBuilder, x: int, windows: Sequence[Window]) -> list[int]:
    """For each place in the window, a view of what lies there in every window."""
    axes, strides = list(range(1, len(windows) + 1)), [each.stride for each in windows]
    taps = []
    for starts in product(*(range(0, each.span, each.dilation) for each in windows)):
        ends = [start + 1 - each.span or LAST for start, each in zip(starts, windows, strict=True)]
        taps.append(g("slice", x, list(starts), ends, axes, strides))
    return taps


def embedding(g: GraphBuilder, table: int, ids: int) -> int:
    return g("gather", table, from_the_start(g, ids), np.array(0))


def from_the_start(g: GraphBuilder, ids: int) -> int:
    """For an operator that refuses a negative id, where ours would count it from the end."""
    return g.require(ids, ids, f"the ids of {g.label!r} cannot be negative, and one is")


def normalised(g: GraphBuilder, x: int, axes: list[int], epsilon: float) -> int:
    centred = g("subtract", x, g("mean", x, axes))
    return g("divide", centred, g("sqrt", g("add", g("mean", g("multiply", centred, centred), axes), float(epsilon))))


def leaky_relu(g: GraphBuilder, x: int, slope: int) -> int:
    return g("add", g("maximum", x, 0.0), g("multiply", g("minimum", x, 0.0), slope))


def elu(g: GraphBuilder, x: int, alpha: float) -> int:
    return g("add", g("maximum", x, 0.0), g("multiply", expm1(g, g("minimum", x, 0.0)), float(alpha)))


def gelu(g: GraphBuilder, x: int) -> int:
    return g("multiply", g("multiply", x, 0.5), g("add", g("erf", g("multiply", x, math.sqrt(0.5))), 1.0))


def softplus(g: GraphBuilder, x: int) -> int:
    return g("add", g("maximum", x, 0.0), log1p(g, g("exp", g("minimum", x, g("multiply", x, -1.0)))))


def log1p(g: GraphBuilder, x: int) -> int:
    """With what rounding 1 + x lost, which is all of a small x. At the ends of `near`, nothing is lost."""
    near = g("maximum", g("minimum", x, 1.0), -0.5)
    rounded = g("add", near, 1.0)
    lost = g("subtract", near, g("subtract", rounded, 1.0))
    return g("add", g("log", g("add", x, 1.0)), g("divide", lost, rounded))


def expm1(g: GraphBuilder, x: int) -> int:
    """In a form that subtracts nothing, and so keeps the digits of a small x."""
    return g("multiply", g("tanh", g("multiply", x, 0.5)), g("add", g("exp", x), 1.0))


def hard_sigmoid(g: GraphBuilder, x: int, slope: float, offset: float) -> int:
    return g("maximum", g("minimum", g("add", g("multiply", x, float(slope)), float(offset)), 1.0), 0.0)


def log_softmax(g: GraphBuilder, x: int, axis: int) -> int:
    shifted = g("subtract", x, g("largest", x, [axis]))
    return g("subtract", shifted, g("log", g("sum", g("exp", shifted), [axis])))


def remainder(g: GraphBuilder, a: int, b: int) -> int:
    """Of whole numbers, with the sign of a."""
    return g("subtract", a, g("multiply", g("divide", a, b), b))


def modulo(g: GraphBuilder, a: int, b: int) -> int:
    """With the sign of b."""
    return remainder(g, g("add", remainder(g, a, b), b), b)


def floor_divide(g: GraphBuilder, a: int, b: int) -> int:
    return g("floor", g("divide", a, b)) if g.is_real(a) else g("divide", g("subtract", a, modulo(g, a, b)), b)


def ceiling(g: GraphBuilder, x: int) -> int:
    return g("multiply", g("floor", g("multiply", x, -1.0)), -1.0)


def negative(g: GraphBuilder, x: int) -> int:
    return g("multiply", x, g.like(x, -1))


def absolute(g: GraphBuilder, x: int) -> int:
    return g("add", g("maximum", x, negative(g, x)), g.like(x, 0))  # the sum mends -0


def count_between(g: GraphBuilder, start: int, end: int, step: int) -> int:
    """As Python's range, of three scalars of one type."""
    span = g("subtract", end, start)
    if g.is_real(start):
        counted = g("to_float", g("count_to", g("to_int64", ceiling(g, g("divide", span, step)))))
    else:
        direction = g("maximum", g("minimum", step, g.constant(1)), g.constant(-1))
        counted = g("count_to", g("divide", g("add", span, g("subtract", step, direction)), step))
    return g("add", g("multiply", counted, step), start)


def cast(g: GraphBuilder, x: int, dtype: str) -> int:
    if dtype == "bool":
        return is_unequal(g, x, g.like(x, 0))
    if dtype == "float32":
        return x if g.is_real(x) else g("to_float", x)
    whole = g("to_int64", x) if g.is_real(x) else x
    return g("to_int32", whole) if dtype == "int32" else whole


def tile(g: GraphBuilder, x: int, repeats: int) -> int:
    """A new axis of 1 before each, expanded to its repeats."""
    shape, counts = (g("unsqueeze", each, [1]) for each in (g("shape", x), repeats))

    def between(sizes: int) -> int:
        return g("reshape", g("concatenate", g.constant(1), sizes, shape), [-1], None)

    spread = g("expand", g("reshape", x, between(g("expand", [1], g("shape", shape))), [1]), between(counts))
    return g("reshape", spread, g("multiply", g("shape", x), repeats), [1])


def is_at_most(g: GraphBuilder, a: int, b: int) -> int:
    return g("maximum", g("less", a, b), g("equal", a, b))


def is_unequal(g: GraphBuilder, a: int, b: int) -> int:
    return g("equal", g("equal", a, b), g.constant(0))
