"""Leaves a padding with zeros to the convolution that reads it, which then needs no copy of its input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import values_of


def fold_pads(graph: Graph) -> Graph:
    values = values_of(graph)

    def constant(node: Node, input: int) -> Any:
        return None if (value := node.inputs[input]) is None else values[value].constant

    def rule(g: GraphBuilder, node: Node, copy: Callable[[Any], Any]) -> list[int] | None:
        if node.op not in ("convolve", "depthwise", "pool_sum") or (own := constant(node, 2)) is None:
            return None
        pad, order = values[node.inputs[0] or 0].producer, np.arange(own.size // 2 + 2)
        turns = False
        if pad is not None and pad.op == "transpose" and np.shape(turned := constant(pad, 1)) == order.shape:
            pad, order, turns = values[pad.inputs[0] or 0].producer, turned, True
        if pad is None or pad.op != "pad" or (pad.inputs[2] is not None and np.any(constant(pad, 2) != 0)):
            return None
        if np.shape(constant(pad, 1)) != (2 * len(order),) or sorted(order) != [*range(len(order))]:
            return None
        pads = constant(pad, 1).reshape(2, -1)[:, order]
        if pads[:, [0, -1]].any() or pads.min() < 0 or own.min() < 0:
            return None
        x = g("transpose", copy(pad.inputs[0]), order) if turns else copy(pad.inputs[0])
        inputs = (x, copy(node.inputs[1]), g.constant(own.ravel() + pads[:, 1:-1].ravel()), *map(copy, node.inputs[3:]))
        return g.add_node(node._replace(inputs=inputs), [True])

    return rewritten(graph, rule)
