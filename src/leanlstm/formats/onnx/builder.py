"""Collects new nodes and their constants."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 18, 8  # of the graphs that start here; PyTorch's exporter writes no older ones


class Builder:
    """Values go by their names, which begin with `prefix`. The empty name stands for an input that is left out."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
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

    def floats(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.float32))

    def integers(self, values: ArrayLike) -> str:
        return self.constant(np.asarray(values, np.int64))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(operator, 1, *inputs, **attributes)[0]

    def add_several(self, operator: str, outputs: int, *inputs: str, **attributes: Any) -> list[str]:
        name, given = self.name(operator), list(inputs)
        while not given[-1]:
            given.pop()
        made = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, given, made, name, **attributes))
        return made

    def give(self, value: str, name: str) -> None:
        """Puts `value` out under a name that is set already."""
        self.nodes.append(helper.make_node("Identity", [value], [name], self.name("Identity")))

    def pick(self, value: str, places: ArrayLike, axis: int) -> str:
        """By Gather, which unlike Slice and Squeeze has one form in every operator set."""
        return value and self.add("Gather", value, self.integers(places), axis=axis)

    def join(self, values: list[str], axis: int) -> str:
        return self.add("Concat", *values, axis=axis) if values[1:] else values[0]

    def cast(self, value: str, dtype: str) -> str:
        return self.add("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def require(self, value: str, checked: str, reason: str) -> str:
        """`value`, unless one of `checked` is negative. ONNX has no assertion, so an index is then out of range."""
        least = self.add("Min", self.add("ReduceMin", checked, keepdims=0), self.integers(0))
        passed = self.add("Gather", self.add("Unsqueeze", value, self.integers([0])), self.add("Add", least, least))
        self.nodes[-1].name += f": {reason}" if reason else ""
        return passed

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(values, self.name("constant")))
        return self.constants[-1].name


def float_value(name: str, shape: list[int | str | None] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
