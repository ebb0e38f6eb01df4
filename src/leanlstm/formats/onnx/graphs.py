"""Asks about graphs and copies them, where onnx_ir has no call for it.

Copies share their tensors, types and attributes, so replace one of those, and never change it.
"""

import copy
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from onnx import numpy_helper

from leanlstm.core.arrays import Array
from leanlstm.runtime.onnx_slot import DOMAIN


def is_standard(node: ir.Node, *operators: str) -> bool:
    return not node.domain and node.op_type in operators


def own_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == DOMAIN]


def initializers(model: ir.Model) -> list[ir.Value]:
    return [each for graph in model.graphs() for each in graph.initializers.values()]


def opset_of(model: ir.Model | ir.Function) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))


def attributes(node: ir.Node) -> dict[str, Any]:
    return {key: list(one.value) if isinstance(one.value, tuple) else one.value for key, one in node.attributes.items()}


def to_array(tensor: Any) -> Array:
    """onnx_ir would give zeros for a tensor whose data is missing."""
    return numpy_helper.to_array(tensor.raw) if isinstance(tensor, ir.TensorProtoTensor) else tensor.numpy()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def nested(node: ir.Node) -> list[ir.Node]:
    """It, and all the nodes inside it."""
    return [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]


def reads(node: ir.Node) -> set[ir.Value]:
    """With what its subgraphs read, from inside or outside."""
    return {value for each in nested(node) for value in each.inputs if value}


def needed_for(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Node]:
    """Those of its nodes that these values depend on."""
    needed, found = set(values), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed |= reads(node)
            found.append(node)
    return found[::-1]


def set_inputs(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(values))
    for at, value in enumerate(values):
        node.replace_input_with(at, value)


def drop_unused(model: ir.Model) -> None:
    """onnx_ir's pass keeps what an unused subgraph reads, and cuts off inputs that our operator must be given."""
    for graph in reversed(list(model.graphs())):
        unused = set(graph).difference(needed_for(graph, graph.outputs))
        for node in (inner for each in unused for inner in nested(each)):
            node.resize_inputs(0)
        graph.remove(unused)
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output()):
                del graph.initializers[name]
                if value.is_graph_input() and graph is model.graph:
                    graph.inputs.remove(value)


def with_graph(like: ir.Model, graph: ir.Graph) -> ir.Model:
    """A model of `graph`, which loses its tensors when that model is freed.

    Nodes and values refer to each other, so the weights would otherwise wait for a full run of the garbage collector.
    """
    model = copy.copy(like)
    model.graph = graph
    graph.opset_imports.update(like.opset_imports)
    weakref.finalize(model, _release, list(graph.all_nodes()), [*graph.inputs, *initializers(model)]).atexit = False
    return model


def _release(nodes: list[ir.Node], values: list[ir.Value]) -> None:
    for node in nodes:
        node.attributes.clear()
    for value in values:
        value.const_value = None


def copied(model: ir.Model) -> ir.Model:
    # A value that nothing makes counts as an outer one, and is left for ONNX Runtime to name.
    return with_graph(model, model.graph.clone(allow_outer_scope_values=True))


def cut(like: ir.Model, view: ir.GraphView, types: Sequence[ir.DataType | None]) -> ir.Model:
    """A copy of some of its nodes, whose inputs and then outputs have these types and any shape."""
    model = with_graph(like, view.clone())
    model.ir_version = max(like.ir_version, 4)
    for value, dtype in zip((*model.graph.inputs, *model.graph.outputs), types, strict=True):
        value.type, value.shape = None if dtype is None else ir.TensorType(dtype), None
    return model


def around(node: ir.Node, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> ir.Graph:
    """A graph of that node of ours alone, which gets inputs and outputs like these."""
    taken = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in inputs]
    given = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in outputs]
    whole = ir.Node(DOMAIN, node.op_type, taken, node.attributes, outputs=given, name=node.name)
    return ir.Graph(taken, given, nodes=[whole], opset_imports={DOMAIN: 1}, name="leanlstm")


def fed(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a call must give."""
    return [each for each in graph.inputs if not each.is_initializer()]


def fixed_sizes(value: ir.Value | None) -> list[int | None]:
    """None where the graph leaves one open."""
    return [size if isinstance(size, int) and size >= 0 else None for size in (value and value.shape) or ()]
