"""Puts a standard node in the place of each LSTM or GRU cell that a graph writes as products and gates.

The graph's `Equations` find them. They become nodes, so that they gain also where ONNX Runtime runs all around them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from leanlstm.core import Cell, Network
from leanlstm.formats.onnx.builder import Builder
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import Placed, attributes, drop_unused, fixed_sizes, opset_of, splice, walk
from leanlstm.formats.onnx.layers import write_network
from leanlstm.formats.onnx.translations import TRANSLATIONS, Translation
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.equations import single_steps

LEAST_OPSET = 8  # the first with Expand
SPELLING = ("Gemm", "MatMul", "Add", "Sub", "Mul", "Split", "Slice", "Sigmoid", "Tanh")


class SpelledCell(NamedTuple):
    """The standard node goes where the first of the `replaced` nodes is. They make any c, and then h."""

    placed: Placed
    cell: Cell
    x: str
    state: tuple[str, ...]
    replaced: tuple[NodeProto, ...]


def find_cells(model: ModelProto) -> list[SpelledCell]:
    """Those in a loop are left to the passes that make a layer of all its steps."""
    everywhere, graphs = list(walk(model.graph)), dict[int, list[Placed]]()
    for placed in everywhere if opset_of(model) >= LEAST_OPSET else ():
        if placed.is_standard(*SPELLING) and {*placed.inside} <= {"If"}:
            graphs.setdefault(id(placed.graph), []).append(placed)
    gated = [own for own in graphs.values() if {"Sigmoid", "Tanh"} <= {each.node.op_type for each in own}]
    reads = Counter(name for each in everywhere if not each.is_standard("Shape") for name in each.node.input)
    reads.update(
        value.name for graph in {id(each.graph): each.graph for each in everywhere}.values() for value in graph.output
    )
    sizes = fixed_sizes(model) if gated else {}
    return [cell for own in gated for cell in _cells_among(model, own, sizes, reads)]


def _cells_among(
    model: ModelProto, nodes: Sequence[Placed], sizes: Mapping[str, list[int]], reads: Counter[str]
) -> Iterator[SpelledCell]:
    g, values, scope = GraphBuilder([]), dict[str, int](), nodes[0].scope
    rows = {each.node.input[0] for each in nodes if each.node.op_type == "Gemm" and each.node.input}

    def value_of(name: str) -> int:
        if name not in values:
            try:
                if isinstance(stored := scope.get(name), TensorProto):
                    values[name] = g.constant(numpy_helper.to_array(stored))
                else:
                    values[name] = g.constant(evaluate(model, scope, [name])[0][0])
            except ValueError:
                shape = tuple(size or None for size in sizes.get(name, ()))
                values[name] = g.unknown(real=True, shape=shape or ((None, None) if name in rows else None))
        return values[name]

    for each in model.graph.input:  # in their order, which tells an input from a state
        if sizes.get(each.name) and scope.get(each.name) is None:
            value_of(each.name)
    makers: dict[int, Placed] = {}
    for placed in nodes:
        node = placed.node
        with suppress(ValueError, TypeError, LookupError, AttributeError):  # ONNX Runtime names a damaged node
            inputs = [value_of(name) if name else None for name in node.input]
            made = TRANSLATIONS[node.op_type](
                Translation(g, inputs, attributes(node), len(node.output), opset_of(model), "")
            )
            values.update(zip(node.output, made if isinstance(made, list) else [made], strict=True))
            makers[values[node.output[0]]] = placed
    names = {value: name for name, value in values.items()}
    for found in single_steps(g.values, g.parts, lambda value: reads[names.get(value, "")] < 2):
        given, replaced = [found.x.value, *found.state], [makers.get(each) for each in found.outputs[::-1]]
        if (last := replaced[-1]) and all(replaced) and names.keys() >= {*given} and reads[last.node.output[0]]:
            x, *state = map(names.__getitem__, given)
            yield SpelledCell(last, found.cell, x, tuple(state), tuple(each.node for each in replaced if each))


def fuse(model: ModelProto, cells: Sequence[SpelledCell]) -> None:
    for placed, cell, source, old, replaced in cells:
        first, hidden = replaced[0], cell.hidden
        graph = Builder(f"leanlstm/{first.output[0]}")
        # The state may be one row that all of a batch share.
        batch = graph.add("Mul", graph.add("Shape", source), graph.integers([1, 0]))
        state = [graph.add("Expand", name, graph.add("Add", batch, graph.integers([0, hidden]))) for name in old]
        x, *given = (
            graph.add("Reshape", name, graph.integers([1, -1, width]))
            for name, width in [(source, cell.input.inputs), *((name, hidden) for name in state)]
        )
        _, *last = write_network(graph, Network(((cell,),)), x, "", *given)
        graph.nodes[-1].name = first.name or first.output[0]
        shape = graph.add("Shape", state[-1])
        for value, node in zip(last[::-1], replaced, strict=True):
            graph.nodes.append(helper.make_node("Reshape", [value, shape], node.output, graph.name("Reshape")))
        splice(placed.graph, first, graph.nodes, ())
        for node in replaced:
            placed.graph.node.remove(node)
        placed.graph.initializer.extend(graph.constants)
    drop_unused(model.graph)
