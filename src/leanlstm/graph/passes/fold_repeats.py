"""Makes a transposed convolution of an upsampling and the convolution after it.

Taps that would meet copies of one pixel are added up beforehand, which at a scale of 2 about halves the work.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from leanlstm.core import Affine
from leanlstm.core.arrays import Array
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import Value, values_of
from leanlstm.graph.windows import Window, transposed_convolution

WINOGRAD_WINDOW = [3, 3]  # which saves more
MOST_COPIES = 8  # of a pixel; each needs weights of its own


def fold_repeats(graph: Graph) -> Graph:
    """A layer that is used twice stays as it is, and so does one that is rewritten already."""
    if not {"convolve", "gather"} <= {node.op for node in graph.body.walk()}:
        return graph
    values, uses = values_of(graph), Counter(node.part for node in graph.body.walk())

    def rule(g: GraphBuilder, node: Node, copy: Callable[[Any], Any]) -> list[int] | None:
        part = graph.parts[node.part or ""] if node.op == "convolve" and uses[node.part] == 1 else None
        if not isinstance(part, Affine) or not part.is_plain or part.groups > 1:
            return None
        window, pads = (values[each or 0].constant for each in node.inputs[1:])
        if window is None or pads is None or window.ndim != 2 or (window[:, 1:] != 1).any():
            return None
        sizes, (x, order, counts) = window[:, 0].tolist(), _before_repeats(values, node.inputs[0], len(window) + 2)
        cuts = window[:, 0] - 1 - pads.reshape(2, -1)
        is_spatial = counts[0] == counts[-1] == 1
        if not (is_spatial and 1 < math.prod(counts) <= MOST_COPIES) or sizes == WINOGRAD_WINDOW:
            return None
        if min(*cuts.flat, *pads.flat) < 0:
            return None
        weights, windows = part.map.dense().reshape(part.map.outputs, *sizes, -1).swapaxes(0, -1), []
        for axis, count in enumerate(counts[1:-1], 1):
            weights = _spread(np.flip(weights, axis), axis, count)
            windows.append(Window(weights.shape[axis], count, 1, tuple(cuts[:, axis - 1].tolist())))
        del g.parts[name := node.part or ""]
        return [transposed_convolution(g, name, g("transpose", copy(x), order), windows, weights, part.bias, 1)]

    return rewritten(graph, rule)


def _spread(weights: Array, axis: int, count: int) -> Array:
    """The sum of so many copies, each one place further along the axis."""
    shape = list(weights.shape)
    shape[axis] += count - 1
    total = np.zeros(shape, np.float32)
    for first in range(count):
        np.moveaxis(total, axis, 0)[first : first + weights.shape[axis]] += np.moveaxis(weights, axis, 0)
    return total


def _before_repeats(values: Mapping[int, Value], x: Any, rank: int) -> tuple[int, list[int], list[int]]:
    """What x is made of, the order of its axes in x, and how often each place of those is repeated."""
    order, counts = list(range(rank)), [1] * rank
    while (node := values[x].producer) is not None:
        if node.op == "transpose" and sorted(turned := _numbers(values, node.inputs[1])) == sorted(order):
            order = [turned[axis] for axis in order]
        elif (repeat := _repeat_of(values, node)) and repeat[0] in order:
            counts[order.index(repeat[0])] *= repeat[1]
        else:
            break
        x = node.inputs[0]
    return x, order, counts


def _repeat_of(values: Mapping[int, Value], gather: Node) -> tuple[int, int] | None:
    """Its axis and its count, if `signals.repeated` made it."""
    steps = [gather]
    for op in ("gather", "divide", "count_to", "multiply", "slice"):
        if steps[-1].op != op or (earlier := values[steps[-1].inputs[op == "gather"] or 0].producer) is None:
            return None
        steps.append(earlier)
    _, divide, _, multiply, size, shape = steps
    found = [
        _numbers(values, each) for each in (gather.inputs[2], divide.inputs[1], multiply.inputs[1], *size.inputs[1:])
    ]
    match found:
        case [[axis], [count], [factor], [first], [end], [], []] if (factor, first, end) == (count, axis, axis + 1):
            is_own = (shape.op, shape.inputs, size.inputs[3:]) == ("shape", gather.inputs[:1], (None, None))
            return (axis, count) if is_own and count > 0 else None
    return None


def _numbers(values: Mapping[int, Value], value: int | None) -> list[int]:
    """None at all, unless it is a constant."""
    return [] if value is None or (constant := values[value].constant) is None else constant.ravel().tolist()
