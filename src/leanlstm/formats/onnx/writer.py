"""Writes a graph as ONNX. Values keep the graph's two types, float32 and int64, between the inputs and the outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from leanlstm.core import Affine, Part
from leanlstm.formats.onnx.builder import IR_VERSION, OPSET, Builder, float_value
from leanlstm.formats.onnx.graphs import drop_unused, reads, walk
from leanlstm.formats.onnx.layers import side_by_side, write_network
from leanlstm.formats.onnx.products import write_affine
from leanlstm.graph import Block, Graph, Node, Port
from leanlstm.graph.loops import Loop
from leanlstm.graph.structure import LOOPS
from leanlstm.graph.values import values_of
from leanlstm.runtime.onnx_slot import DOMAIN

Layer: TypeAlias = Callable[[Builder, str, Part, Sequence[str]], list[str]]
"""Writes a part, given its name and the inputs of its node."""

NARROW = ("bool", "int32")
ALIKE = {  # with the same inputs
    **{
        name: name.capitalize()
        for name in ("shape", "size", "expand", "slice", "add", "sigmoid", "tanh", "exp", "sqrt")
    },
    **{name: name.capitalize() for name in ("log", "erf", "sin", "cos", "floor", "squeeze", "unsqueeze", "pad")},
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
    """Writes the nodes of the operator "foreign". They may read the nodes, initializers and functions of `shared`."""

    shared: ModelProto

    def __call__(self, builder: Builder, node: Node, inputs: Sequence[str]) -> list[str]: ...


def standard_layer(builder: Builder, name: str, part: Part, inputs: Sequence[str]) -> list[str]:
    if isinstance(part, Affine):
        return [write_affine(builder, part, inputs[0])]
    x, lengths, *state = inputs[: 2 + len(part.kind.state)]
    y, *last = write_network(builder, part, x, lengths and builder.cast(lengths, "int32"), *state)
    return [side_by_side(builder, y, len(part.layers[-1])), *last]


def declared(port: Port) -> ValueInfoProto:
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), port.shape)


def model_of(graph: Graph, layer: Layer, foreign: ForeignNodes | None = None) -> ModelProto:
    builder = Builder("leanlstm")
    names = {value: builder.constant(array) for value, array in graph.constants.items()}
    for value, port in enumerate(graph.inputs):
        names[value] = builder.cast(port.name, "int64") if port.dtype in NARROW else port.name

    def block(of: Block, *arguments: str) -> list[str]:
        names.update(zip(of.arguments, arguments, strict=True))
        for node in of.nodes:
            inputs = ["" if value is None else names[value] for value in node.inputs]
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
            names.update(zip(node.outputs, made, strict=False))  # a kind of cell without a c leaves one unused
        return [names[value] for value in of.results]

    for name, port in zip(block(graph.body), graph.outputs, strict=True):
        builder.give(builder.cast(name, port.dtype) if port.dtype in NARROW else name, port.name)
    inputs, outputs = (list(map(declared, ports)) for ports in (graph.inputs, graph.outputs))
    for each in inputs:
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if not size.HasField("dim_value"):
                size.dim_param = f"{each.name}_axis_{axis}"
    shared = ModelProto() if foreign is None else foreign.shared
    nodes, constants = [*shared.graph.node, *builder.nodes], [*shared.graph.initializer, *builder.constants]
    body = helper.make_graph(nodes, "leanlstm", inputs, outputs, constants)
    drop_unused(body)
    for each in [each for each in body.input if not any(each.name in reads(node) for node in body.node)]:
        body.input.remove(each)  # ONNX Runtime would demand it
    versions = {"": OPSET} | {each.domain: each.version for each in shared.opset_import}
    for placed in [each for each in walk(body) if each.node.domain == DOMAIN]:
        versions[DOMAIN] = 1
        placed.graph.value_info.extend(map(float_value, placed.node.output))  # ONNX Runtime cannot infer their types
    opsets = [helper.make_opsetid(*each) for each in versions.items()]
    return helper.make_model(
        body, opset_imports=opsets, functions=shared.functions, ir_version=IR_VERSION, producer_name="leanlstm"
    )


def _branch(builder: Builder, condition: str, ways: Sequence[Callable[[], list[str]]]) -> list[str]:
    flag, outer, bodies = builder.cast(condition, "bool"), builder.nodes, []
    for way in ways:
        builder.nodes = []
        results = [ValueInfoProto(name=builder.add("Identity", name)) for name in way()]
        bodies.append(helper.make_graph(builder.nodes, builder.name("branch"), [], results))
    builder.nodes = outer
    return builder.add_several("If", len(results), flag, then_branch=bodies[0], else_branch=bodies[1])


def _loop(b: Builder, node: Node, inputs: list[str], graph: Graph, body: Callable[..., list[str]]) -> list[str]:
    values, outer, stops = values_of(graph), b.nodes, node.op == "while"
    loop = Loop(node, values)
    given, count = inputs[2 - stops :], len(loop.firsts)

    def flag(name: str) -> str:
        return b.cast(b.add("Reshape", name, b.integers([])), "bool")

    def typed(name: str, value: int) -> ValueInfoProto:
        return helper.make_tensor_value_info(
            name, TensorProto.FLOAT if values[value].is_real else TensorProto.INT64, None
        )

    most, starts = b.add("Reshape", inputs[0], b.integers([])), flag(given[0]) if stops else ""
    b.nodes, (step, go, *carried) = [], (b.name("argument") for _ in range(2 + count))
    results = [
        b.add("Identity", each) for each in body(*carried, *(b.add("Gather", each, step) for each in given[count:]))
    ]
    ends = [helper.make_tensor_value_info(flag(results[0]) if stops else b.add("Identity", go), TensorProto.BOOL, [])]
    firsts = [helper.make_tensor_value_info(*each, []) for each in ((step, TensorProto.INT64), (go, TensorProto.BOOL))]
    firsts += map(typed, carried, loop.firsts)
    ends += map(typed, results, node.branches[0].results)
    nodes, b.nodes = b.nodes, outer
    graph_of_body = helper.make_graph(nodes, b.name("step"), firsts, ends)
    return b.add_several("Loop", len(results), most, starts, *given[:count], body=graph_of_body)


def _operator(b: Builder, node: Node, inputs: list[str], graph: Graph) -> list[str]:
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
