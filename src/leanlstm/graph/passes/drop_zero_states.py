"""Leaves out a first state of zeros. Exporters make one from the input's shape, which hides where that input goes."""

from leanlstm.core.network import networks_in
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import is_zero, values_of


def drop_zero_states(graph: Graph) -> Graph:
    values, networks = values_of(graph), networks_in(graph.parts)

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if node.op != "recurrent" or node.part not in networks:
            return None
        x, lengths, *states, mask = node.inputs
        if not (shape := values[x or 0].shape) or len(shape) != 3 or shape[1] is None:
            return None
        # One that may not fit must go on refusing the call.
        fitting = [(cells, shape[1], width) for cells, _, width in networks[node.part].state_shapes(1)]
        given = [(each, wanted) for each, wanted in zip(states, fitting, strict=False) if each is not None]
        if not given or not all(is_zero(values, each) and values[each].shape == wanted for each, wanted in given):
            return None
        return g.add_layer("recurrent", node.part, list(map(copy, (x, lengths, None, None, mask))), len(node.outputs))

    return rewritten(graph, rule)
