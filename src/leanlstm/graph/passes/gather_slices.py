"""Makes a gather of a slice that moves from step to step of a loop. A plan must know a slice's ends, but not ids."""

import numpy as np

from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.equations import Equations, plus
from leanlstm.graph.loops import Loop
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import LOOPS, Graph, Node
from leanlstm.graph.values import values_of

LONGEST = 1 << 16


def gather_slices(graph: Graph) -> Graph:
    """A slice that an end of its axis would cut short is then refused, as its shape would change."""
    values, loops = values_of(graph), [node for node in graph.body.walk() if node.op in LOOPS]
    moving = {
        node
        for loop in (Loop(each, values) for each in loops)
        for node in loop.nodes
        if node.op == "slice" and loop.ancestors([node.inputs[1] or 0]).intersection(loop.node.branches[0].arguments)
    }

    def same(value: int) -> int | None:
        node = values[value].producer
        return node.inputs[0] if node is not None and node.op in ("unsqueeze", "reshape", "to_int32") else None

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if node not in moving:
            return None
        x, start, end, axis, stride = node.inputs
        terms = Equations(values, {}, same).terms
        length = plus(terms(end), terms(start), -1)
        is_plain = values[start or 0].shape == (1,) and (stride is None or values[stride].scalar == 1)
        if not is_plain or list(length) != [()] or not 0 < length[()] <= LONGEST:
            return None
        ids = g("add", layers.from_the_start(g, copy(start)), np.arange(int(length[()])))
        return [g("gather", copy(x), ids, np.array(0) if axis is None else layers.scalar(g, copy(axis)))]

    return rewritten(graph, rule)
