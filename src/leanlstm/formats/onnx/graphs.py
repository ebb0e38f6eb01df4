"""Walks and edits graphs, with the subgraphs of If, Loop and Scan."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

Scope: TypeAlias = Mapping[str, NodeProto | TensorProto | None]
"""What makes each value that a node can see. None stands for an input."""

STANDARD_DOMAINS = ("", "ai.onnx")
M = TypeVar("M", bound=Message)


class Placed(NamedTuple):
    """`inside` lists the operators whose subgraphs hold the node, the outermost first."""

    node: NodeProto
    graph: GraphProto
    scope: Scope
    inside: tuple[str, ...]

    def is_standard(self, *operators: str) -> bool:
        return self.node.domain in STANDARD_DOMAINS and self.node.op_type in operators


def walk(graph: GraphProto, outer: Scope | None = None, inside: tuple[str, ...] = ()) -> Iterator[Placed]:
    own: dict[str, Any] = {each.name: None for each in graph.input}
    own |= {each.name: each for each in graph.initializer if not (inside and each.name in own)}
    own |= {name: node for node in graph.node for name in node.output}
    own |= dict.fromkeys(own.keys() & (outer or {}).keys())  # a name with two meanings is not followed
    scope = {**(outer or {}), **own}
    for node in graph.node:
        yield Placed(node, graph, scope, inside)
        for inner in subgraphs(node):
            yield from walk(inner, scope, (*inside, node.op_type))


def fields_of(message: Message, kind: type[M]) -> Iterator[M]:
    """Wherever they are: in initializers, sparse ones, attributes, subgraphs and functions."""
    if isinstance(message, kind):
        yield message
    elif not isinstance(message, TensorProto | ValueInfoProto if kind is TensorProto else TensorProto):
        for field, value in message.ListFields():
            for inner in () if field.message_type is None else [value] if isinstance(value, Message) else value:
                yield from fields_of(inner, kind)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for each in node.attribute for g in ([each.g] if each.type == AttributeProto.GRAPH else each.graphs)]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def padded(names: Sequence[str], count: int) -> list[str]:
    """Inputs and outputs that are left out at the end, as the empty names that stand for them elsewhere."""
    return [*names, *[""] * (count - len(names))]


def splice(graph: GraphProto, node: NodeProto, before: Iterable[NodeProto], after: Iterable[NodeProto]) -> None:
    place = next(index for index, each in enumerate(graph.node) if each is node)
    for offset, each in enumerate(after, place + 1):
        graph.node.insert(offset, each)
    for offset, each in enumerate(before, place):
        graph.node.insert(offset, each)


def needed_for(graph: GraphProto, names: Iterable[str]) -> list[NodeProto]:
    """The nodes that these values depend on."""
    # ONNX Runtime also takes nodes that are out of order, so one pass from the end is not enough.
    makers = {name: node for node in graph.node for name in node.output if name}
    waiting = list(needed := set(names))
    while waiting:
        if (node := makers.get(waiting.pop())) is not None:
            waiting += (fresh := reads(node) - needed)
            needed |= fresh
    return [node for node in graph.node if any(name in needed for name in node.output if name)]


def drop_unused(graph: GraphProto, *, outermost: bool = True) -> None:
    """Removes the nodes and initializers that no output depends on."""
    for inner in (inner for each in graph.node for inner in subgraphs(each)):
        drop_unused(inner, outermost=False)
    outputs = [each.name for each in graph.output]
    needed = set(outputs).union(*map(reads, needed_for(graph, outputs)))
    unused = {each.name for each in graph.initializer} - needed
    _keep(graph.node, [any(name in needed for name in node.output if name) for node in graph.node])
    _keep(graph.initializer, [each.name not in unused for each in graph.initializer])
    _keep(graph.value_info, [each.name in needed for each in graph.value_info])
    if outermost:
        _keep(graph.input, [each.name not in unused for each in graph.input])


def alone(like: ModelProto, graph: GraphProto) -> ModelProto:
    """A model of `graph`, in the operator sets of `like`."""
    return helper.make_model(graph, opset_imports=like.opset_import, ir_version=max(like.ir_version, 4))


def opset_of(model: ModelProto | onnx.FunctionProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), default=0)


def copied(model: ModelProto) -> ModelProto:
    other = ModelProto()
    other.CopyFrom(model)
    return other


def described(model: ModelProto) -> dict[str, ValueInfoProto]:
    """What is declared or can be inferred of each value."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    graphs = {id(placed.graph): placed.graph for placed in walk(model.graph)}.values()
    return {each.name: each for graph in graphs for each in (*graph.output, *graph.input, *graph.value_info)}


def fixed_sizes(model: ModelProto) -> dict[str, list[int]]:
    """The sizes of each value, with 0 where the graph leaves one open."""
    shapes = {name: each.type.tensor_type.shape for name, each in described(model).items()}
    return {name: [max(size.dim_value, 0) for size in shape.dim] for name, shape in shapes.items()}


def reads(node: NodeProto) -> set[str]:
    """With what its subgraphs read, from inside or outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        names.update((each.name for each in graph.output), *map(reads, graph.node))
    return names


def _keep(items: Any, flags: list[bool]) -> None:
    for index in reversed(range(len(flags))):
        if not flags[index]:
            del items[index]
