"""Layers that frameworks have, in a graph's operators."""

import math

import numpy as np

from leanlstm.core import Affine, LinearMap
from leanlstm.core.arrays import Array
from leanlstm.graph.builder import GraphBuilder

LAST = 2**63 - 1  # an end beyond any axis
ROUNDER = 2.0**23  # adding it leaves a float32 no fraction
SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale


def sizes(g: GraphBuilder, x: int, first: int, end: int) -> int:
    """Of those of its axes, as a vector."""
    return g("slice", g("shape", x), [first], [end], None, None)


def scalar(g: GraphBuilder, x: int) -> int:
    """Of one number."""
    return x if g.values[x].shape == () else g("reshape", x, np.zeros(0, np.int64), None)


def moved(g: GraphBuilder, x: int, source: int, target: int) -> int:
    """With one axis in another place."""
    if source == target:
        return x
    order = list(range(g.rank(x)))
    order.insert(target % len(order), order.pop(source))
    return g("transpose", x, order)


def linear(g: GraphBuilder, name: str, x: int, matrix: Array, bias: Array | None = None) -> int:
    return g.add_affine(name, Affine(LinearMap.of(matrix), bias), x)


def embedding(g: GraphBuilder, table: int, ids: int) -> int:
    return g("gather", table, from_the_start(g, ids), np.array(0))


def from_the_start(g: GraphBuilder, ids: int) -> int:
    """For an operator that refuses a negative id, where ours would count it from the end."""
    return g.require(ids, ids, f"the ids of {g.label!r} cannot be negative, and one is")


def normalised(g: GraphBuilder, x: int, axes: list[int], epsilon: float) -> int:
    centred = g("subtract", x, g("mean", x, axes))
    return g("divide", centred, g("sqrt", g("add", g("mean", g("multiply", centred, centred), axes), float(epsilon))))


def elu(g: GraphBuilder, x: int, alpha: float) -> int:
    return g("elu", x) if alpha == 1 else g("leaky_relu", g("elu", x), float(alpha))


def gelu(g: GraphBuilder, x: int) -> int:
    return g("multiply", g("multiply", x, 0.5), g("add", g("erf", g("multiply", x, math.sqrt(0.5))), 1.0))


def tanh_gelu(g: GraphBuilder, x: int) -> int:
    inner = g("multiply", x, g("add", g("multiply", g("multiply", x, x), 0.044715), 1.0))
    return g("multiply", x, g("sigmoid", g("multiply", inner, 2 * math.sqrt(2 / math.pi))))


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


def log_sum_exp(g: GraphBuilder, x: int, axes: int | None) -> int:
    peak = g("maximum", g("minimum", g("largest", x, axes), 1e38), -1e38)  # infinity less itself is no number
    return g("add", g("log", g("sum", g("exp", g("subtract", x, peak)), axes)), peak)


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


def rounded(g: GraphBuilder, x: int) -> int:
    """Ties go to the even number."""
    shift = g("where", g("less", x, 0.0), -ROUNDER, ROUNDER)
    return g("where", g("less", absolute(g, x), ROUNDER), g("subtract", g("add", x, shift), shift), x)


def sign(g: GraphBuilder, x: int) -> int:
    whole = g("subtract", g("less", g.like(x, 0), x), g("less", x, g.like(x, 0)))
    return g("to_float", whole) if g.is_real(x) else whole


def triangle(g: GraphBuilder, x: int, diagonal: int, *, upper: bool) -> int:
    """Zeros on the other side of that diagonal of its last two axes."""
    rows, columns = (g("count_to", sizes(g, x, *ends)) for ends in ((-2, -1), (-1, LAST)))
    edge = g("unsqueeze", g("add", rows, diagonal), [1])
    return g("where", g("less", columns, edge) if upper else g("less", edge, columns), g.like(x, 0), x)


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
