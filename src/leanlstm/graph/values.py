"""What is known of each value of a graph: its type, its shape, what makes it and what reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from leanlstm.core.arrays import Array
from leanlstm.core.network import Part
from leanlstm.graph.shapes import Shape, common, shapes_of
from leanlstm.graph.structure import Block, Graph, Node, Port

WHOLE = ("shape", "size", "equal", "less", "to_int64", "to_int32")


@dataclass(eq=False)
class Value:
    """
    Attributes:
        is_real: whether it is float32, and not int64.
        shape: in any call that succeeds. An open size that follows an input's has a name such as "x.0".
        users: a node for each time that it is read, and None for each time that a block gives it.
    """

    is_real: bool
    shape: Shape
    producer: Node | None = None
    constant: Array | None = None
    users: list[Node | None] = field(default_factory=list)

    @property
    def only_user(self) -> Node | None:
        return self.users[0] if len(self.users) == 1 else None


def values_of(graph: Graph) -> dict[int, Value]:
    values = {
        key: Value(array.dtype.kind == "f", array.shape, constant=array) for key, array in graph.constants.items()
    }
    values |= dict(enumerate(map(value_of_input, graph.inputs)))

    def follow(block: Block) -> None:
        for node in block.nodes:
            for key in node.inputs:
                if key is not None:
                    values[key].users.append(node)
            for branch in node.branches:
                follow(branch)
            values.update(zip(node.outputs, outputs_of(node, values, graph.parts), strict=True))
        for key in block.results:
            values[key].users.append(None)

    follow(graph.body)
    return values


def value_of_input(port: Port) -> Value:
    named = tuple(f"{port.name}.{axis}" if size is None else size for axis, size in enumerate(port.shape or ()))
    return Value(port.dtype == "float32", None if port.shape is None else named)


def outputs_of(node: Node, values: Mapping[int, Value], parts: Mapping[str, Part]) -> list[Value]:
    """`values` has those that it reads, and those of its branches."""
    if node.branches:
        pairs = zip(*([values[key] for key in branch.results] for branch in node.branches), strict=True)
        return [Value(a.is_real, common(a.shape, b.shape), node) for a, b in pairs]
    given = [None if key is None else values[key] for key in node.inputs]
    reals = real_outputs(node.op, [each is not None and each.is_real for each in given], len(node.outputs))
    return [Value(*each, node) for each in zip(reals, shapes_of(node, given, parts.get(node.part or "")), strict=True)]


def real_outputs(op: str, inputs: Sequence[bool], outputs: int) -> list[bool]:
    """Which outputs of an operator are float32, given which inputs are."""
    real = op == "to_float" or (op not in WHOLE and any(inputs) and inputs[op in ("concatenate", "where")])
    return [real and not (op == "top_k" and index) for index in range(outputs)]
