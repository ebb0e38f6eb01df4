"""Resampling and Fourier transforms in a graph's operators. A complex value has a last axis of two."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.layers import LAST, sizes


def nearest(g: GraphBuilder, x: int, axis: int, places: int) -> int:
    """At those whole places along the axis, which may lie beyond its ends."""
    last = g("subtract", sizes(g, x, axis, axis + 1), [1])
    return g("gather", x, g("maximum", g("minimum", g("to_int64", places), last), [0]), np.array(axis))


def repeated(g: GraphBuilder, x: int, axis: int, count: int) -> int:
    """With each place of that axis so many times, in the form that `fold_repeats` knows."""
    places = g("count_to", g("multiply", sizes(g, x, axis, axis + 1), [count]))
    return x if count == 1 else g("gather", x, g("divide", places, [count]), np.array(axis))


def interpolated(g: GraphBuilder, x: int, axis: int, rank: int, places: int) -> int:
    """Likewise, in a line between the two neighbours of each place."""
    low = g("floor", places)
    share = g("reshape", g("subtract", places, low), [-1, *[1] * (rank - axis - 1)], None)
    first, second = (nearest(g, x, axis, each) for each in (low, g("add", low, 1.0)))
    return g("add", g("multiply", first, g("subtract", 1.0, share)), g("multiply", second, share))


def overlap_add(g: GraphBuilder, x: int, length: int, step: int) -> int:
    """From (rows, frames, length) to (rows, samples), where the frames begin `step` apart."""
    count = -(-length // step)
    pieces = g("reshape", g("pad", x, [0, 0, 0, 0, 0, count * step - length], None), [0, 0, count, step], None)
    shifted = [
        g("pad", g("gather", pieces, np.array(at), np.array(2)), [0, at, 0, 0, count - 1 - at, 0], None)
        for at in range(count)
    ]
    total = g("flatten", reduce(partial(g, "add"), shifted), np.array(1))
    return g("slice", total, [0], [length - count * step or LAST], [1], None)


def folded(g: GraphBuilder, x: int, image: int, axes: Sequence[tuple[int, int, int, int]]) -> int:
    """Adds the blocks of (rows, features x block, places) into (rows, features, *image).

    Each of `axes` has the block's size, its stride, and the pads before and after.
    """
    join, count = partial(g, "concatenate", g.constant(0)), len(axes)
    blocks, strides, before, after = (list(each) for each in zip(*axes, strict=True))
    padded = g("add", g("add", image, before), after)
    places = g("add", g("divide", g("subtract", padded, blocks), strides), [1])
    x = g("reshape", x, join([0, -1, *blocks], places), None)
    x = g("transpose", x, [0, 1, *(at for axis in range(2, count + 2) for at in (axis + count, axis))])
    for axis in reversed(range(count)):  # each that is done goes before the pairs that are left
        rank, own = count + axis + 3, sizes(g, x, -2, LAST)
        y = overlap_add(g, g("reshape", x, join([-1], own), None), blocks[axis], strides[axis])
        y = fitted(g, y, -1, g("slice", padded, [axis], [axis + 1], None, None))
        y = g("slice", y, [before[axis]], [-after[axis] or LAST], [1], None)
        y = g("reshape", y, join(sizes(g, x, 0, -2), [-1]), None)
        x = g("transpose", y, [0, 1, rank - 2, *range(2, rank - 2)])
    return x


def as_complex(g: GraphBuilder, x: int) -> int:
    """Of a value whose last axis has its real part, and perhaps its imaginary one."""
    return fitted(g, x, -1, g.constant([2]))


def fitted(g: GraphBuilder, x: int, axis: int, size: int) -> int:
    """Cut or padded with zeros to that size, a vector of one, along an axis that counts from the end."""
    shape = g("shape", x)
    zeros, missing = g("multiply", shape, [0]), g("subtract", size, sizes(g, x, axis, axis + 1 or LAST))
    return g("pad", x, g("concatenate", g.constant(0), zeros, g("put_at", zeros, [[axis]], missing)), None)


def fourier(g: GraphBuilder, x: int, *, one_sided: bool = False) -> int:
    """Along the axis before the last. That has one value for a real signal, and two for a complex one."""
    y = g("fourier", x)
    bins = g("add", g("divide", sizes(g, x, -2, -1), [2]), [1])
    return g("slice", y, [0], bins, [-2], None) if one_sided else y


def inverse_fourier(g: GraphBuilder, x: int) -> int:
    conjugate = np.array([1, -1], np.float32)
    scale = g("divide", conjugate, g("to_float", sizes(g, x, -2, -1)))
    return g("multiply", g("fourier", g("multiply", as_complex(g, x), conjugate)), scale)


def real_signal(g: GraphBuilder, x: int, length: int) -> int:
    """That has the one-sided spectrum x. `length` is a vector of one. The result has no last axis of two."""
    bins = g("add", g("divide", length, [2]), [1])
    places = g("count_to", bins)
    # A bin stands for its mirror image too, unless it is its own.
    is_alone = g("maximum", g("equal", places, [0]), g("equal", g("multiply", places, [2]), length))
    doubled = g("multiply", fitted(g, x, -2, bins), g("unsqueeze", g("where", is_alone, 1.0, 2.0), [1]))
    return g("gather", inverse_fourier(g, fitted(g, doubled, -2, length)), np.array(0), np.array(-1))


def short_time_fourier(g: GraphBuilder, x: int, window: int, step: int, *, one_sided: bool) -> int:
    """From (rows, samples, 1 or 2) to (rows, frames, bins, 2)."""
    frames = g("windows", x, g("concatenate", g.constant(0), g("shape", window), g("reshape", step, [1], None), [1]))
    return fourier(g, g("multiply", frames, g("unsqueeze", window, [1])), one_sided=one_sided)
