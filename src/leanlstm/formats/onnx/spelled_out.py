"""Puts a standard node in the place of each LSTM or GRU cell that a graph writes as products and gates.

The graph's `Equations` find them. They become nodes, so that they gain also where ONNX Runtime runs all around them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from leanlstm.core import Cell, Network
from leanlstm.formats.onnx.builder import Builder
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import attributes, drop_unused, fed, fixed_sizes, is_standard, opset_of
from leanlstm.formats.onnx.layers import write_network
from leanlstm.formats.onnx.protos import described, holders
from leanlstm.formats.onnx.translations import TRANSLATIONS, Translation
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.equations import single_steps

LEAST_OPSET = 8  # the first with Expand
SPELLING = ("Gemm", "MatMul", "Add", "Sub", "Mul", "Split", "Slice", "Sigmoid", "Tanh")


class SpelledCell(NamedTuple):
    """The standard node goes where the first of the `replaced` nodes is. They make any c, and then h."""

    cell: Cell
    x: ir.Value
    state: tuple[ir.Value, ...]
    replaced: tuple[ir.Node, ...]


def find_cells(model: ir.Model) -> list[SpelledCell]:
    """Those in a loop are left to the passes that make a layer of all its steps."""
    graphs = model.graphs() if opset_of(model) >= LEAST_OPSET else ()
    spelling = [
        [node for node in each if is_standard(node, *SPELLING) and {*holders(node)} <= {"If"}] for each in graphs
    ]
    gated = [nodes for nodes in spelling if {"Sigmoid", "Tanh"} <= {node.op_type for node in nodes}]
    inferred = described(model) if gated else {}
    return [cell for nodes in gated for cell in _cells_among(model, nodes, inferred)]


def _cells_among(
    model: ir.Model, nodes: Sequence[ir.Node], inferred: Mapping[str | None, ir.Value]
) -> Iterator[SpelledCell]:
    g, numbers = GraphBuilder([]), dict[ir.Value, int]()
    rows = {node.inputs[0] for node in nodes if node.op_type == "Gemm" and node.inputs}

    def number_of(value: ir.Value) -> int:
        if value not in numbers:
            try:
                numbers[value] = g.constant(evaluate(model, nodes[0], [value])[0][0])
            except ValueError:
                shape = tuple(size or None for size in fixed_sizes(inferred.get(value.name)))
                numbers[value] = g.unknown(real=True, shape=shape or ((None, None) if value in rows else None))
        return numbers[value]

    for each in filter(fixed_sizes, fed(model.graph)):  # in their order, which tells an input from a state
        number_of(each)
    makers: dict[int, ir.Node] = {}
    for node in nodes:
        with suppress(ValueError, TypeError, LookupError, AttributeError):  # ONNX Runtime names a damaged node
            inputs = [number_of(each) if each else None for each in node.inputs]
            made = TRANSLATIONS[node.op_type](
                Translation(g, inputs, attributes(node), len(node.outputs), opset_of(model), "")
            )
            numbers.update(zip(node.outputs, made if isinstance(made, list) else [made], strict=True))
            makers[numbers[node.outputs[0]]] = node
    values = {number: value for value, number in numbers.items()}
    for found in single_steps(g.values, g.parts, lambda number: number not in values or _reads(values[number]) < 2):
        given, replaced = [found.x.value, *found.state], [makers.get(each) for each in found.outputs[::-1]]
        if (last := replaced[-1]) and all(replaced) and values.keys() >= {*given} and _reads(last.outputs[0]):
            x, *state = map(values.__getitem__, given)
            yield SpelledCell(found.cell, x, tuple(state), tuple(filter(None, replaced)))


def _reads(value: ir.Value) -> int:
    return value.is_graph_output() + sum(not is_standard(use.node, "Shape") for use in value.uses())


def fuse(model: ir.Model, cells: Sequence[SpelledCell]) -> None:
    edits = []
    for cell, source, old, replaced in cells:
        first, hidden = replaced[0], cell.hidden
        graph, outputs = Builder(f"leanlstm/{first.outputs[0].name}"), [node.outputs[0] for node in replaced]
        # The state may be one row that all of a batch share.
        batch = graph.add("Mul", graph.add("Shape", source), graph.integers([1, 0]))
        state = [graph.add("Expand", each, graph.add("Add", batch, graph.integers([0, hidden]))) for each in old]
        x, *given = (
            graph.add("Reshape", each, graph.integers([1, -1, width]))
            for each, width in [(source, cell.input.inputs), *((each, hidden) for each in state)]
        )
        _, *last = write_network(graph, Network(((cell,),)), x, None, *given)
        graph.nodes[-1].name = first.name or first.outputs[0].name
        shape = graph.add("Shape", state[-1])
        edits.append(partial(graph.replace, first, outputs, [graph.add("Reshape", each, shape) for each in last[::-1]]))
    for edit in edits:  # only now, as one cell may read another
        edit()
    model.graph.sort()
    drop_unused(model)
