"""An operator on many inputs at once, which lie along a new first axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.shapes import ELEMENTWISE
from leanlstm.graph.structure import Node

SHAPE_READERS = ("shape", "size")
AXES_AT = {  # which input names axes
    **dict.fromkeys(["softmax", "running_sum", "split", "squeeze", "unsqueeze"], 1),
    **dict.fromkeys(["sum", "mean", "largest", "product"], 1),
    **{"gather": 2, "top_k": 2, "slice": 3, "concatenate": 0},
}


def batched(g: GraphBuilder, node: Node, has_axis: Sequence[bool], count: int) -> list[int]:
    """Adds `node`, of whose inputs some have the new axis of that size. So have its outputs, unless it reads a shape.

    Raises ValueError if no rule is known.
    """
    op, inputs = node.op, list[Any](node.inputs)
    x, only_first = inputs[0], not any(has_axis[1:])
    if op in ELEMENTWISE or op == "matmul":
        ranks = [g.rank(each) - own for each, own in zip(inputs, has_axis, strict=True)]
        if op == "matmul" and min(ranks) < 2:
            raise ValueError("a vector has no axes of a batch")
        given = zip(inputs, has_axis, strict=True)
        return [g(op, *(_with_rank(g, each, max(ranks)) if own else each for each, own in given))]
    if op == "gather" and not has_axis[0]:
        return [layers.moved(g, g(op, *inputs), _axes(g, inputs[2]).item() % g.rank(x), 0)]
    if op == "concatenate":
        inputs[1:] = [each if own else repeated(g, each, count) for each, own in zip(inputs, has_axis, strict=True)][1:]
    elif op == "require" and has_axis[0] and not has_axis[2]:
        return [g.require(x, inputs[1], node.label, inputs[2])]
    elif not only_first:
        raise ValueError("only its first input may have the axis")
    if op in AXES_AT and (op != "squeeze" or inputs[1] is not None):
        given = inputs[AXES_AT[op]]
        axes = (
            np.arange(int(g.shape(inputs[1])[0] or 0) if op == "slice" else g.rank(x) - 1)
            if given is None
            else _axes(g, given)
        )
        inputs[AXES_AT[op]] = g.constant(axes + (axes >= 0))
        return g.add_several(op, inputs, len(node.outputs))
    if op == "linear":
        return g.add_layer(op, node.part or "", inputs, 1)
    if op == "transpose":
        order = np.arange(g.rank(x) - 1)[::-1] if inputs[1] is None else _axes(g, inputs[1])
        return [g(op, x, [0, *(order + 1).tolist()])]
    # The operator on a view of the shape of one input, which costs a call nothing.
    if op not in (*SHAPE_READERS, "reshape", "flatten", "expand", "squeeze"):
        raise ValueError(f"{op} has no rule")
    one = g(op, g("expand", 0.0, layers.sizes(g, x, 1, layers.LAST)), *inputs[1:])
    if op in SHAPE_READERS:
        return [one]
    shape = _shape_for(g, one, count)
    return [g(op, _with_rank(g, x, g.rank(one)), shape) if op == "expand" else g("reshape", x, shape, [1])]


def repeated(g: GraphBuilder, x: int, count: int) -> int:
    """Along a new first axis."""
    return g("expand", x, _shape_for(g, x, count))


def _shape_for(g: GraphBuilder, x: int, count: int) -> int:
    return g("concatenate", np.array(0), g("reshape", count, [1], None), g("shape", x))


def _with_rank(g: GraphBuilder, x: int, rank: int) -> int:
    """So that it broadcasts as it would without its first axis."""
    return g("unsqueeze", x, list(range(1, 2 + rank - g.rank(x)))) if g.rank(x) <= rank else x


def _axes(g: GraphBuilder, given: int) -> Any:
    if given not in g.constants:
        raise ValueError("its axes are not constant")
    return g.constants[given]
