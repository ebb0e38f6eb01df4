"""Makes two products of a loop's one on its input and its state side by side, so that the first can be lifted out."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from leanlstm.core import Affine
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.loops import Loop
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import Value, values_of


def split_products(graph: Graph) -> Graph:
    """A layer that is compressed already stays as it is."""
    values = values_of(graph)
    loops = [Loop(node, values) for node in graph.body.walk() if node.op == "scan"]
    inside = {node: loop for loop in loops for node in loop.nodes if node.op == "linear"}

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        part = graph.parts.get(node.part or "")
        if node not in inside or not isinstance(part, Affine) or not part.is_plain or part.groups > 1:
            return None
        pieces, widths = _pieces(values, inside[node], node.inputs[0] or 0, part.map.inputs)
        recurs = np.array([node.outputs[0] in inside[node].ancestors([each]) for each in pieces], bool)
        if recurs.all() or not recurs.any():
            return None

        def product(name: str, chosen: np.ndarray, bias: np.ndarray | None) -> int:
            first, *more = map(copy, compress(pieces, chosen))
            x = g("concatenate", np.array(-1), first, *more) if more else first
            return layers.linear(g, f"{node.part}.{name}", x, part.map.dense()[:, chosen.repeat(widths)], bias)

        return [g("add", product("input", ~recurs, part.bias), product("recurrent", recurs, None))]

    return rewritten(graph, rule)


def _pieces(values: Mapping[int, Value], loop: Loop, x: int, features: int) -> tuple[list[int], list[int]]:
    """What it is joined of along its last axis, and their widths."""
    while (node := values[x].producer) is not None and node.op == "require":  # the products check their own shapes
        x = node.inputs[0] or 0
    if node is None or node.op != "concatenate":
        return [], []
    if values[node.inputs[0] or 0].scalar not in (-1, len(values[x].shape or ()) - 1):
        return [], []
    pieces = [each or 0 for each in node.inputs[1:]]
    sizes = [[(values[own].shape or [None])[-1] for own in (each, loop.nexts.get(each, each))] for each in pieces]
    widths = [next((size for size in pair if isinstance(size, int)), 0) for pair in sizes]
    if widths.count(0) == 1:
        widths[widths.index(0)] = features - sum(widths)
    return (pieces, widths) if min(widths) > 0 and sum(widths) == features else ([], [])
