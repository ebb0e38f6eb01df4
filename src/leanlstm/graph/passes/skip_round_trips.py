"""Skips the reshaping after a recurrent layer that ends where it began, as when ONNX adds an axis for the directions.

What reads the layer then need not know its width, and one layer can be seen to follow another.
"""

import math
from contextlib import suppress

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.graph import reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.merge_transposes import merge_transposes
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import values_of

RESHAPING = ("reshape", "squeeze", "unsqueeze", "transpose")
TRIED = ((5, 3), (2, 7))  # steps and rows, where those are open. A constant shape could fit one pair, but not both
ORDERS = ([0, 1, 2], [1, 0, 2])
MOST_NUMBERS = 1 << 22  # a file may declare any size


def skip_round_trips(graph: Graph) -> Graph:
    values = values_of(graph)
    tracks: dict[int | None, tuple[int, list[Array], list[Array]]] = {}  # a layer's y, its numbers, and where they went

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if node.op == "recurrent" and (shape := values[y := node.outputs[0]].shape):
            sizes = [[n if isinstance(n, int) else pair[axis] for axis, n in enumerate(shape)] for pair in TRIED]
            if max(map(math.prod, sizes)) <= MOST_NUMBERS:
                numbers = [np.arange(math.prod(each)).reshape(each) for each in sizes]
                tracks[y] = y, numbers, numbers
        elif node.op in RESHAPING and node.inputs[0] in tracks and {*node.inputs[1:]} <= {None, *graph.constants}:
            y, numbers, moved = tracks[node.inputs[0]]
            settings = [None if each is None else graph.constants[each] for each in node.inputs[1:]]
            with suppress(ValueError, IndexError):
                moved = [reference.apply(node.op, [each, *settings])[0] for each in moved]
                tracks[node.outputs[0]] = y, numbers, moved
                for order in ORDERS:
                    if all(np.array_equal(a.transpose(order), b) for a, b in zip(numbers, moved, strict=True)):
                        return [g("transpose", copy(y), order)]
        return None

    return merge_transposes(rewritten(graph, rule))
