"""The embeddings of a graph that may be given other rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from leanlstm.core.arrays import Array
from leanlstm.graph.structure import Graph
from leanlstm.graph.values import values_of


def embeddings_of(graph: Graph) -> dict[str, int]:
    """Each real matrix that one lookup alone reads, by the label of that node."""
    values, found = values_of(graph), {}
    labels = Counter(node.label for node in graph.body.walk() if node.op == "gather")
    for node in graph.body.nodes:
        if node.op == "gather" and labels[node.label] == 1 and node.label not in graph.parts:
            table, _, axis = (values[each or 0] for each in node.inputs)
            is_matrix = table.is_real and table.constant is not None and table.constant.ndim == 2
            if is_matrix and table.only_user is node and axis.scalar == 0:
                found[node.label] = node.inputs[0] or 0
    return found


def with_embeddings(graph: Graph, rows: Mapping[str, Array]) -> Graph:
    tables = embeddings_of(graph)
    return replace(graph, constants={**graph.constants, **{tables[name]: each for name, each in rows.items()}})
