"""A pass is a function from a graph to one that gives the same outputs with less work. Each has a file of its own."""

from leanlstm.graph.passes.fold_norms import fold_norms
from leanlstm.graph.passes.merge_transposes import merge_transposes
from leanlstm.graph.structure import Graph

PASSES = (merge_transposes, fold_norms)


def simplified(graph: Graph) -> Graph:
    for each in (*PASSES, merge_transposes):  # what a pass has removed may have stood between two
        graph = each(graph)
    return graph
