"""A pass is a function from a graph to one that gives the same outputs with less work. Each has a file of its own."""

from collections.abc import Callable, Sequence

from leanlstm.graph.passes.count_steps import count_steps
from leanlstm.graph.passes.drop_zero_states import drop_zero_states
from leanlstm.graph.passes.fold_norms import fold_norms
from leanlstm.graph.passes.fold_pads import fold_pads
from leanlstm.graph.passes.fold_repeats import fold_repeats
from leanlstm.graph.passes.fuse_cells import fuse_cells
from leanlstm.graph.passes.gather_slices import gather_slices
from leanlstm.graph.passes.join_steps import join_steps
from leanlstm.graph.passes.lift_from_loops import lift_from_loops
from leanlstm.graph.passes.merge_transposes import merge_transposes
from leanlstm.graph.passes.skip_round_trips import skip_round_trips
from leanlstm.graph.passes.split_products import split_products
from leanlstm.graph.structure import LOOPS, Graph

FOR_LOOPS = (gather_slices, count_steps, split_products, lift_from_loops, join_steps)
KEEPING_PARTS = (skip_round_trips, drop_zero_states, fold_pads)
"""These leave the weights as they are, so that a session's saved parts still fit the graph that it reads again."""
PASSES = (*KEEPING_PARTS, fold_norms, fuse_cells)


def with_settled_parts(graph: Graph) -> Graph:
    """These passes make or reshape parts, so they come before anything that names parts."""
    has_loops = any(node.op in LOOPS for node in graph.body.walk())
    return fold_repeats(simplified(graph, FOR_LOOPS) if has_loops else graph)


def simplified(graph: Graph, passes: Sequence[Callable[[Graph], Graph]] = PASSES) -> Graph:
    for each in (*passes, merge_transposes):  # what a pass has removed may have stood between two
        graph = each(graph)
    return graph
