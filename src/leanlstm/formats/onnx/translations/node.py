"""What the translation of one node works with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.formats.onnx.graphs import to_array
from leanlstm.graph.builder import GraphBuilder

DTYPES: dict[Any, str] = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.INT32: "int32",
    ir.DataType.INT64: "int64",
    ir.DataType.BOOL: "bool",
}


def dtype_of(code: Any, subject: str) -> str:
    if code not in DTYPES:
        name = ir.DataType(code).name.lower() if code in list(ir.DataType) else code
        raise ValueError(f"{subject} has the type {name}, and the engine has only {', '.join(DTYPES.values())}")
    return DTYPES[code]


def array_of(tensor: ir.TensorProtocol) -> Array:
    dtype_of(tensor.dtype, repr(tensor.name) if tensor.name else "its value")
    return to_array(tensor)


@dataclass
class Translation:
    """One node. An attribute is taken out as it is read, so those that are left are unknown.

    `name` is for a part that it makes, and `stored` is the one of that name in a saved session.
    """

    builder: GraphBuilder
    inputs: list[int | None]
    attributes: dict[str, Any]
    outputs: int
    opset: int
    name: str
    stored: Part | None = None

    def __getitem__(self, index: int) -> int:
        if (value := self.optional(index)) is None:
            raise ValueError(f"it lacks input {index + 1}")
        return value

    def __call__(self, op: str, *inputs: Any) -> int:
        return self.builder(op, *inputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.pop(name, default)

    def number(self, name: str, default: float | None) -> int:
        """An attribute as a value."""
        if (found := self.attribute(name, default)) is None:
            raise ValueError(f"it lacks the attribute {name}")
        return self.builder.constant(found)

    def optional(self, index: int, attribute: str = "") -> int | None:
        """An input, which in older operator sets is that `attribute`."""
        if attribute in self.attributes:
            found = self.attribute(attribute)
            return self.builder.constant(np.array(found, np.int64) if isinstance(found, list) else found)
        return self.inputs[index] if index < len(self.inputs) else None

    def fixed(self, value: int | None, what: str) -> Array:
        if value not in self.builder.constants:
            raise ValueError(f"its {what} must be constant")
        return self.builder.constants[value]

    def like(self, number: float) -> int:
        return self.builder.like(self[0], number)

    def layer(self, build: Callable[..., int], *inputs: Any, **options: Any) -> int:
        return build(self.builder, *inputs, **options)

    def shaped_like(self, x: int) -> int:
        """In the shape of the first input."""
        return self("reshape", x, self("shape", self[0]), [1])


Translator: TypeAlias = Callable[[Translation], int | list[int]]
