"""Makes one step of a recurrent layer of each LSTM or GRU cell that is spelled out in products and gates."""

import numpy as np

from leanlstm.core import Network
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.equations import single_steps
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import values_of


def fuse_cells(graph: Graph) -> Graph:
    """In a loop that could not become a layer, a cell is faster with its input's product lifted out."""
    values, outermost = values_of(graph), {value for node in graph.body.nodes for value in node.outputs}
    found = single_steps(values, graph.parts, lambda value: len(values[value].users) < 2)
    cells = {each.outputs[-1]: each for each in found if outermost.issuperset(each.outputs)}
    names, fused = dict[bytes, str](), dict[int, int]()

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if cell := cells.get(node.outputs[0]):
            key = b"".join(
                each.tobytes() for each in (cell.cell.input.dense(), cell.cell.recurrent.dense(), *cell.cell.bias_pair)
            )
            if key not in names:  # the steps of an unrolled decoder share one
                names[key] = g.add_part(cell.name or "cell", Network(((cell.cell,),)))
            x = copy(cell.x.value)
            shape = g("concatenate", np.array(0), [1], layers.sizes(g, x, 0, 1), [1])
            h, c = [*(g("expand", copy(each), shape) for each in cell.state), None][:2]
            _, *state = g.add_layer("recurrent", names[key], [g("unsqueeze", x, [0]), None, h, c, None], 3)
            fused.update(zip(cell.outputs, (g("squeeze", each, [0]) for each in state), strict=False))
        return [fused[node.outputs[0]]] if node.outputs[0] in fused else None

    return rewritten(graph, rule) if cells else graph
