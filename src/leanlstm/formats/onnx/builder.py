"""Collects new nodes and their constants."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir import Value

OPSET, IR_VERSION = 18, 8  # of the graphs that start here; PyTorch's exporter writes no older ones
Input: TypeAlias = Value | None
"""None stands for one that is left out."""


class Builder:
    """The names of its nodes and values begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self.constants: list[Value] = []
        self._prefix = prefix
        self._numbers: Iterator[int] = count()

    def name(self, stem: str) -> str:
        return f"{self._prefix}/{stem}_{next(self._numbers)}"

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        """Inside, names go on with this one after the prefix."""
        outer, self._prefix = self._prefix, f"{self._prefix}/{name}"
        try:
            yield
        finally:
            self._prefix = outer

    def floats(self, values: ArrayLike) -> Value:
        return self.constant(np.asarray(values, np.float32))

    def integers(self, values: ArrayLike) -> Value:
        return self.constant(np.asarray(values, np.int64))

    def constant(self, values: Any) -> Value:
        self.constants.append(Value(name=self.name("constant"), const_value=ir.Tensor(values)))
        return self.constants[-1]

    def add(self, operator: str, *inputs: Input, **attributes: Any) -> Value:
        return self.add_several(operator, 1, *inputs, **attributes)[0]

    def add_several(self, operator: str, outputs: int, *inputs: Input, **attributes: Any) -> list[Value]:
        name, given = self.name(operator), list(inputs)
        while not given[-1]:
            given.pop()
        made = [Value(name=f"{name}:{index}") for index in range(outputs)]
        self.nodes.append(ir.node(operator, given, attributes, outputs=made, name=name))
        return made

    def give(self, value: Value, output: Value) -> Value:
        """Puts `value` out as one that is declared already."""
        self.nodes.append(ir.node("Identity", [value], outputs=[output], name=self.name("Identity")))
        return output

    def pick(self, value: Input, places: ArrayLike, axis: int) -> Value:
        """By Gather, which unlike Slice and Squeeze has one form in every operator set."""
        return self.add("Gather", value, self.integers(places), axis=axis)

    def join(self, values: Sequence[Value], axis: int) -> Value:
        return self.add("Concat", *values, axis=axis) if values[1:] else values[0]

    def cast(self, value: Input, dtype: str) -> Value:
        return self.add("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def require(self, value: Input, checked: Input, reason: str) -> Value:
        """`value`, unless one of `checked` is negative. ONNX has no assertion, so an index is then out of range."""
        least = self.add("Min", self.add("ReduceMin", checked, keepdims=0), self.integers(0))
        passed = self.add("Gather", self.add("Unsqueeze", value, self.integers([0])), self.add("Add", least, least))
        self.nodes[-1].name = f"{self.nodes[-1].name}: {reason}".removesuffix(": ")
        return passed

    def graph(self, name: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Graph:
        return ir.Graph(inputs, outputs, nodes=self.nodes, initializers=self.constants, name=name)

    def replace(self, node: ir.Node, old: Sequence[Value], new: Sequence[Value]) -> None:
        """Moves what it holds to after `node`. The `new` values take over the names and users of the `old`."""
        assert node.graph is not None
        old, new = old[: len(new)], [self.add("Identity", each) for each in new[: len(old)]]
        ir.convenience.replace_nodes_and_values(node.graph, node, (), self.nodes, old, new)
        for each in old:
            each.name = self.name("unused")
        node.graph.initializers.update({str(each.name): each for each in self.constants})
        self.nodes, self.constants = [], []


def float_value(name: str, shape: Sequence[int | str | None] | None = None) -> Value:
    return ir.val(name, ir.DataType.FLOAT, shape)


def new_model(graph: ir.Graph, **options: Any) -> ir.Model:
    graph.opset_imports.setdefault("", OPSET)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="leanlstm", **options)
