"""Writes a graph as ONNX. Values keep the graph's two types, float32 and int64, between the inputs and the outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from leanlstm.core import Affine, Part
from leanlstm.formats.onnx.builder import Builder, Input, new_model
from leanlstm.formats.onnx.graphs import drop_unused, own_nodes
from leanlstm.formats.onnx.layers import side_by_side, write_network
from leanlstm.formats.onnx.products import write_affine
from leanlstm.graph import Block, Graph, Node, Port
from leanlstm.graph.loops import Loop
from leanlstm.graph.structure import LOOPS
from leanlstm.graph.values import values_of
from leanlstm.runtime.onnx_slot import DOMAIN

Layer: TypeAlias = Callable[[Builder, str, Part, Sequence[Input]], list[ir.Value]]
"""Writes a part, given its name and the inputs of its node."""

NARROW = ("bool", "int32")
ALIKE = {  # with the same inputs
    **{
        name: name.capitalize()
        for name in ("shape", "size", "expand", "slice", "add", "sigmoid", "tanh", "exp", "sqrt")
    },
    **{name: name.capitalize() for name in ("log", "erf", "elu", "sin", "cos", "floor", "squeeze", "unsqueeze", "pad")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"},
    **{"power": "Pow", "matmul": "MatMul", "running_sum": "CumSum", "take_at": "GatherND", "put_at": "ScatterND"},
    **{"sum": "ReduceSum", "mean": "ReduceMean", "largest": "ReduceMax", "product": "ReduceProd"},
}
WITH_AXIS = {  # which input is the axis
    "concatenate": ("Concat", 0),
    "softmax": ("Softmax", 1),
    "gather": ("Gather", 2),
    "take_along": ("GatherElements", 2),
    "put_along": ("ScatterElements", 2),
}


class ForeignNodes(Protocol):
    """Writes the nodes of the operator "foreign"."""

    def begin(self, builder: Builder) -> ir.Model:
        """Writes what they share, and gives a model with the operator sets and functions that they need."""

    def __call__(self, builder: Builder, node: Node, inputs: Sequence[Any]) -> list[ir.Value]: ...


def standard_layer(builder: Builder, name: str, part: Part, inputs: Sequence[Any]) -> list[ir.Value]:
    if isinstance(part, Affine):
        return [write_affine(builder, part, inputs[0])]
    x, lengths, *state = inputs[: 2 + len(part.kind.state)]
    y, *last = write_network(builder, part, x, lengths and builder.cast(lengths, "int32"), *state)
    return [side_by_side(builder, y, len(part.layers[-1])), *last]


def declared(port: Port, *, with_names: bool = False) -> ir.Value:
    """`with_names` gives one to each open size."""
    sizes = [f"{port.name}_axis_{axis}" if with_names and n is None else n for axis, n in enumerate(port.shape or ())]
    return ir.val(port.name, ir.DataType.from_numpy(np.dtype(port.dtype)), None if port.shape is None else sizes)


def model_of(graph: Graph, layer: Layer, foreign: ForeignNodes | None = None) -> ir.Model:
    builder = Builder("leanlstm")
    shared, fed = foreign and foreign.begin(builder), [declared(port, with_names=True) for port in graph.inputs]
    written = {value: builder.constant(array) for value, array in graph.constants.items()}
    for value, port in enumerate(graph.inputs):
        written[value] = builder.cast(fed[value], "int64") if port.dtype in NARROW else fed[value]

    def block(of: Block, *arguments: ir.Value) -> list[ir.Value]:
        written.update(zip(of.arguments, arguments, strict=True))
        for node in of.nodes:
            inputs = [None if value is None else written[value] for value in node.inputs]
            if node.op in LOOPS:
                made = _loop(builder, node, inputs, graph, partial(block, node.branches[0]))
            elif node.branches:
                made = _branch(builder, inputs[0], [partial(block, each) for each in node.branches])
            elif node.part is not None and node.op != "convolve":
                with builder.named(node.part or "model"):
                    made = layer(builder, node.part, graph.parts[node.part], inputs)
            elif node.op == "foreign" and foreign is not None:
                made = foreign(builder, node, inputs)
            else:
                made = _operator(builder, node, inputs, graph)
            written.update(zip(node.outputs, made, strict=False))  # a kind of cell without a c leaves one unused
        return [written[value] for value in of.results]

    outputs = [
        builder.give(builder.cast(value, port.dtype) if port.dtype in NARROW else value, declared(port))
        for value, port in zip(block(graph.body), graph.outputs, strict=True)
    ]
    model = new_model(builder.graph("leanlstm", fed, outputs), functions=shared.functions.values() if shared else ())
    drop_unused(model)
    model.graph.inputs[:] = [each for each in fed if each.uses()]  # ONNX Runtime would demand the others too
    model.opset_imports.update(shared.opset_imports if shared else {}, **{DOMAIN: 1} if own_nodes(model) else {})
    return model


def _branch(builder: Builder, condition: Input, ways: Sequence[Callable[[], list[ir.Value]]]) -> list[ir.Value]:
    flag, outer, bodies = builder.cast(condition, "bool"), builder.nodes, []
    for way in ways:
        builder.nodes = []
        results = [builder.add("Identity", each) for each in way()]
        bodies.append(ir.Graph([], results, nodes=builder.nodes, name=builder.name("branch")))
    builder.nodes = outer
    return builder.add_several("If", len(results), flag, then_branch=bodies[0], else_branch=bodies[1])


def _loop(b: Builder, node: Node, inputs: list[Input], graph: Graph, body: Callable[..., Any]) -> list[ir.Value]:
    values, outer, stops = values_of(graph), b.nodes, node.op == "while"
    loop = Loop(node, values)
    given, count = inputs[2 - stops :], len(loop.firsts)

    def flag(value: Input) -> ir.Value:
        return b.cast(b.add("Reshape", value, b.integers([])), "bool")

    most, starts = b.add("Reshape", inputs[0], b.integers([])), flag(given[0]) if stops else None
    b.nodes, (step, go) = [], (ir.val(b.name("argument"), kind, []) for kind in (ir.DataType.INT64, ir.DataType.BOOL))
    carried = [ir.Value(name=b.name("argument")) for _ in range(count)]
    results = [
        b.add("Identity", each) for each in body(*carried, *(b.add("Gather", each, step) for each in given[count:]))
    ]
    for each, value in zip(carried + results, (*loop.firsts, *node.branches[0].results), strict=True):
        each.dtype = ir.DataType.FLOAT if values[value].is_real else ir.DataType.INT64
    goes_on = b.give(flag(results[0]) if stops else go, ir.val(b.name("result"), ir.DataType.BOOL, []))
    steps, b.nodes = ir.Graph([step, go, *carried], [goes_on, *results], nodes=b.nodes, name=b.name("step")), outer
    return b.add_several("Loop", len(results), most, starts, *given[:count], body=steps)


def _operator(b: Builder, node: Node, inputs: list[Input], graph: Graph) -> list[ir.Value]:
    def fixed(at: int) -> list[int]:
        return graph.constants[node.inputs[at] or 0].ravel().tolist()

    op, x = node.op, inputs[0]
    if op in ALIKE:
        return [b.add(ALIKE[op], *inputs)]
    if op in WITH_AXIS:
        name, at = WITH_AXIS[op]
        return [b.add(name, *inputs[:at], *inputs[at + 1 :], axis=fixed(at)[0])]
    match op:
        case "reshape":
            return [b.add("Reshape", *inputs[:2], allowzero=int(bool(inputs[2])))]
        case "transpose":
            return [b.add("Transpose", x, **({"perm": fixed(1)} if inputs[1] else {}))]
        case "pad_reflect" | "pad_edge":
            return [b.add("Pad", *inputs, mode=op.removeprefix("pad_"))]
        case "count_to":
            return [b.add("Range", b.integers(0), b.add("Squeeze", x), b.integers(1))]
        case "equal" | "less":
            return [b.cast(b.add(op.capitalize(), *inputs), "int64")]
        case "leaky_relu":
            return [b.add("PRelu", *inputs)]
        case "where":
            return [b.add("Where", b.cast(x, "bool"), *inputs[1:])]
        case "to_float" | "to_int64":
            return [b.cast(x, "float32" if op == "to_float" else "int64")]
        case "to_int32":
            return [b.cast(b.cast(x, "int32"), "int64")]
        case "top_k":
            count = b.add("Reshape", inputs[1], b.integers([1]))
            return b.add_several("TopK", 2, x, count, axis=fixed(2)[0], largest=fixed(3)[0])
        case "require":
            return [b.require(x, inputs[1], node.label)]
    raise ValueError(f"the operator {op} has no form in ONNX")
