"""A pass is a function from a graph to one that gives the same outputs with less work. Each has a file of its own."""

from collections.abc import Callable, Sequence

from leanlstm.graph.passes.fold_norms import fold_norms
from leanlstm.graph.passes.fold_pads import fold_pads
from leanlstm.graph.passes.merge_transposes import merge_transposes
from leanlstm.graph.structure import Graph

KEEPING_PARTS = (merge_transposes, fold_pads)
"""These leave the weights as they are, so that a session's saved parts still fit the graph that it reads again."""
PASSES = (*KEEPING_PARTS, fold_norms)


def simplified(graph: Graph, passes: Sequence[Callable[[Graph], Graph]] = PASSES) -> Graph:
    for each in (*passes, merge_transposes):  # what a pass has removed may have stood between two
        graph = each(graph)
    return graph
