"""What is known of each value of a graph: its type, its shape, what makes it and what reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.network import Part
from leanlstm.graph.shapes import MOST_AXES, Shape, common, numbers_of, shapes_of
from leanlstm.graph.structure import LOOPS, Block, Graph, Node, Port

WHOLE = ("shape", "size", "equal", "less", "to_int64", "to_int32")
MOVING = ("require", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "expand", "slice", "gather", "take_at")


@dataclass(eq=False)
class Value:
    """
    Attributes:
        is_real: whether it is float32, and not int64.
        shape: in any call that succeeds. An open size that follows an input's has a name such as "x.0".
        numbers: of a few whole numbers, such as a shape, what is known of each.
        is_flag: whether it is sure to hold only 0 and 1.
        users: a node for each time that it is read, and None for each time that a block gives it.
    """

    is_real: bool
    shape: Shape
    producer: Node | None = None
    constant: Array | None = None
    numbers: Shape = None
    is_flag: bool = False
    users: list[Node | None] = field(default_factory=list)

    @classmethod
    def of(cls, constant: Array) -> Self:
        is_real = constant.dtype.kind == "f"
        is_few = not is_real and constant.ndim < 2 and constant.size <= MOST_AXES
        return cls(is_real, constant.shape, None, constant, tuple(constant.ravel().tolist()) if is_few else None)

    @property
    def scalar(self) -> float | None:
        """If it is a constant of one number."""
        return self.constant.item() if self.constant is not None and self.constant.size == 1 else None

    @property
    def only_user(self) -> Node | None:
        return self.users[0] if len(self.users) == 1 else None


def values_of(graph: Graph) -> dict[int, Value]:
    values = {key: Value.of(array) for key, array in graph.constants.items()}
    values |= dict(enumerate(map(value_of_input, graph.inputs)))

    def follow(block: Block) -> None:
        for node in block.nodes:
            for key in node.inputs:
                if key is not None:
                    values[key].users.append(node)
            for branch in node.branches:
                values.update(zip(branch.arguments, arguments_of(node, values), strict=True))
                follow(branch)
            values.update(zip(node.outputs, outputs_of(node, values, graph.parts), strict=True))
        for key in block.results:
            values[key].users.append(None)

    follow(graph.body)
    return values


def is_zero(values: Mapping[int, Value], value: int | None) -> bool:
    """Whether it is absent, or zeros in every call."""
    while value is not None and (node := values[value].producer) is not None and node.op in MOVING:
        value = node.inputs[0]
    return value is None or (values[value].constant is not None and not np.any(values[value].constant))


def value_of_input(port: Port) -> Value:
    named = tuple(f"{port.name}.{axis}" if size is None else size for axis, size in enumerate(port.shape or ()))
    return Value(port.dtype == "float32", None if port.shape is None else named, is_flag=port.dtype == "bool")


def carried_by(loop: Node, values: Mapping[int, Value]) -> int:
    """How many values."""
    return len(loop.inputs) - 1 if loop.op == "while" else int(values[loop.inputs[1] or 0].scalar or 0)


def arguments_of(node: Node, values: Mapping[int, Value]) -> list[Value]:
    """Of its body, if it is a loop. A carried value keeps its shape."""
    given = [values[key or 0] for key in node.inputs[1 + (node.op == "scan") :]] if node.op in LOOPS else []
    count = carried_by(node, values) if given else 0
    rows = [Value(each.is_real, each.shape and each.shape[1:], is_flag=each.is_flag) for each in given[count:]]
    return [Value(each.is_real, each.shape) for each in given[:count]] + rows


def outputs_of(node: Node, values: Mapping[int, Value], parts: Mapping[str, Part]) -> list[Value]:
    """`values` has those that it reads, and those of its branches."""
    if node.op in LOOPS:
        (body,), count, (steps,) = (
            node.branches,
            carried_by(node, values),
            values[node.inputs[0] or 0].numbers or [None],
        )
        last, rows = ([values[key] for key in keys] for keys in (body.arguments[:count], body.results[count:]))
        stacked = [Value(each.is_real, None if each.shape is None else (steps, *each.shape), node) for each in rows]
        return [Value(each.is_real, each.shape, node) for each in last] + stacked
    if node.branches:
        pairs = zip(*([values[key] for key in branch.results] for branch in node.branches), strict=True)
        return [Value(a.is_real, common(a.shape, b.shape), node) for a, b in pairs]
    given = [None if key is None else values[key] for key in node.inputs]
    reals = real_outputs(node.op, [each is not None and each.is_real for each in given], len(node.outputs))
    shapes, numbers = (
        shapes_of(node, given, None if node.part is None else parts.get(node.part)),
        numbers_of(node, given),
    )
    return [Value(*each, node, None, numbers, _is_flag(node.op, given)) for each in zip(reals, shapes, strict=True)]


def _is_flag(op: str, inputs: Sequence[Any]) -> bool:
    if op in ("minimum", "maximum", "multiply"):
        return all(each.is_flag for each in inputs)
    if op == "subtract":
        return inputs[0].scalar == 1 and inputs[1].is_flag
    return op in ("equal", "less") or (op in (*MOVING, "to_float", "to_int64", "to_int32") and inputs[0].is_flag)


def real_outputs(op: str, inputs: Sequence[bool], outputs: int) -> list[bool]:
    """Which outputs of an operator are float32, given which inputs are."""
    real = op == "to_float" or (op not in WHOLE and any(inputs) and inputs[op in ("concatenate", "where")])
    return [real and not (op == "top_k" and index) for index in range(outputs)]
