"""Makes one transposition of several in a row, or none. Layers that each want their features last leave many."""

from collections.abc import Callable
from typing import Any

from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import rewritten
from leanlstm.graph.shapes import order_of
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import values_of


def merge_transposes(graph: Graph) -> Graph:
    values = values_of(graph)
    sources: dict[int | None, tuple[int | None, list[int]]] = {}  # of each transposed value, with its whole order

    def rule(g: GraphBuilder, node: Node, copy: Callable[[Any], Any]) -> list[int] | None:
        if node.op != "transpose" or (shape := values[node.outputs[0]].shape) is None:
            return None
        own = order_of(*(None if each is None else values[each] for each in node.inputs))
        source, earlier = sources.get(node.inputs[0], (node.inputs[0], sorted(own)))
        if len(values[node.inputs[0] or 0].shape or ()) != len(shape) or sorted(own) != list(range(len(earlier))):
            return None  # it may refuse a call, and must go on doing so
        sources[node.outputs[0]] = source, (order := [earlier[axis] for axis in own])
        return [copy(source) if order == sorted(order) else g("transpose", copy(source), order)]

    return rewritten(graph, rule)
