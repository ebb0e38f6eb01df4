"""What is known of each value of a graph: its type, its shape, what makes it and what reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from leanlstm.core.arrays import Array
from leanlstm.graph.shapes import Shape, common, shapes_of
from leanlstm.graph.structure import Block, Graph, Node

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
    for key, (name, dtype, shape) in enumerate(graph.inputs):
        named = tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(shape or ()))
        values[key] = Value(dtype == "float32", None if shape is None else named)

    def follow(block: Block) -> list[Value]:
        for node in block.nodes:
            given = [None if key is None else values[key] for key in node.inputs]
            for each in filter(None, given):
                each.users.append(node)
            if node.branches:
                made = [(a.is_real, common(a.shape, b.shape)) for a, b in zip(*map(follow, node.branches), strict=True)]
            else:
                reals = real_outputs(node.op, [each is not None and each.is_real for each in given], len(node.outputs))
                made = list(zip(reals, shapes_of(node, given, graph.parts.get(node.part or "")), strict=True))
            values.update({key: Value(*each, node) for key, each in zip(node.outputs, made, strict=True)})
        for key in block.results:
            values[key].users.append(None)
        return [values[key] for key in block.results]

    follow(graph.body)
    return values


def real_outputs(op: str, inputs: Sequence[bool], outputs: int) -> list[bool]:
    """Which outputs of an operator are float32, given which inputs are."""
    real = op == "to_float" or (op not in WHOLE and inputs[op in ("concatenate", "where")])
    return [real and not (op == "top_k" and index) for index in range(outputs)]
