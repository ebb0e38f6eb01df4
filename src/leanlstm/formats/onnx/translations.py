"""ONNX's operators in terms of ours. Each raises ValueError for what it cannot give exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from leanlstm.core.arrays import Array
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder

DTYPES = {
    TensorProto.FLOAT: "float32",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
}
SAME = {b"SAME_UPPER": "end", b"SAME_LOWER": "start"}


def dtype_of(code: Any, subject: str) -> str:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ValueError(f"{subject} has the type {name}, and the engine has only {', '.join(DTYPES.values())}")
    return DTYPES[code]


def array_of(tensor: TensorProto) -> Array:
    dtype_of(tensor.data_type, repr(tensor.name) if tensor.name else "its value")
    return numpy_helper.to_array(tensor)


@dataclass
class Translation:
    """One node. An attribute is taken out as it is read, so those that are left are unknown.

    `linear(x, matrix, bias)` adds a linear layer.
    """

    builder: GraphBuilder
    inputs: list[int | None]
    attributes: dict[str, Any]
    outputs: int
    opset: int
    linear: layers.Linear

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


def _constant(t: Translation) -> int:
    (key,) = t.attributes
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ValueError(f"the engine has no {key}")
    given = t.attribute(key)
    return t.builder.constant(array_of(given) if key == "value" else np.array(given, "f" if "float" in key else "q"))


def _constant_of_shape(t: Translation) -> int:
    given = t.attribute("value")
    return t("expand", 0.0 if given is None else array_of(given).reshape(()), t[0])


def _shape(t: Translation) -> int:
    return t("slice", t("shape", t[0]), [t.attribute("start", 0)], [t.attribute("end", layers.LAST)], None, None)


def _slice(t: Translation) -> int:
    return t("slice", t[0], t.optional(1, "starts"), t.optional(2, "ends"), t.optional(3, "axes"), t.optional(4))


def _squeeze(t: Translation) -> int:
    axes = t.optional(1, "axes")
    return t("squeeze", t[0], None if axes in t.builder.constants and not t.fixed(axes, "axes").size else axes)


def _split(t: Translation) -> list[int]:
    t.attribute("num_outputs")
    return t.builder.add_several("split", [t[0], t.number("axis", 0), t.optional(1, "split")], t.outputs)


def _pad(t: Translation) -> int:
    mode, pads, value = t.attribute("mode", b"constant").decode(), t.optional(1, "pads"), t.optional(2, "value")
    if t.optional(3) is not None or mode not in ("constant", "reflect", "edge"):
        raise ValueError("the engine pads all axes, and only in the modes constant, reflect and edge")
    return t("pad", t[0], pads, value) if mode == "constant" else t(f"pad_{mode}", t[0], pads)


def _cast(t: Translation) -> int:
    t.attribute("saturate")  # only for types of eight bits
    return layers.cast(t.builder, t[0], dtype_of(t.attribute("to"), "its result"))


def _power(t: Translation) -> int:
    exponent = t[1] if t.builder.is_real(t[1]) else t("to_float", t[1])
    if (known := t.builder.constants.get(exponent)) is not None and known.shape == () and known == 2:
        return t("multiply", t[0], t[0])
    return t("power", t[0], exponent)


def _clip(t: Translation) -> int:
    least, most = t.optional(1, "min"), t.optional(2, "max")
    x = t[0] if least is None else t("maximum", t[0], least)
    return x if most is None else t("minimum", x, most)


def _reduce(op: str, t: Translation, x: int | None = None) -> int:
    axes, keeps, idles = t.optional(1, "axes"), t.attribute("keepdims", 1), t.attribute("noop_with_empty_axes", 0)
    if op == ("product" if t.builder.is_real(t[0]) else "mean"):
        raise ValueError("the engine has means only of float32, and products only of whole numbers")
    if axes is None or not t.fixed(axes, "axes").size:
        axes = t.builder.constant(np.zeros(0, np.int64)) if idles else None
    reduced = t(op, t[0] if x is None else x, axes)
    return reduced if keeps else t("squeeze", reduced, axes)


def _softmax(t: Translation, along: Callable[[GraphBuilder, int, int], int]) -> int:
    if t.opset >= 13:
        return along(t.builder, t[0], t.attribute("axis", -1))
    return _shaped_like(t, along(t.builder, t("flatten", t[0], t.number("axis", 1)), 1))


def _top_k(t: Translation) -> list[int]:
    if not t.attribute("sorted", 1):
        raise ValueError("the order of its results is not defined")
    return t.builder.add_several("top_k", [t[0], t.optional(1, "k"), t.number("axis", -1), t.number("largest", 1)], 2)


def _arg_extreme(t: Translation, *, largest: bool) -> int:
    axis, keeps = t.number("axis", 0), t.attribute("keepdims", 1)
    if t.attribute("select_last_index", 0):
        raise ValueError("the engine picks the first of equal values")
    _, places = t.builder.add_several("top_k", [t[0], t.builder.constant(1), axis, t.builder.constant(largest)], 2)
    return places if keeps else t("squeeze", places, axis)


def _layer_norm(t: Translation) -> int:
    if t.attribute("stash_type", 1) != 1:
        raise ValueError("the engine has its sums only in float32")
    rows = layers.normalised(t.builder, t("flatten", t[0], t.number("axis", -1)), [1], t.attribute("epsilon", 1e-5))
    scaled = t("multiply", _shaped_like(t, rows), t[1])
    return scaled if t.optional(2) is None else t("add", scaled, t[2])


def _instance_norm(t: Translation) -> int:
    rows = layers.normalised(t.builder, t("reshape", t[0], [0, 0, -1], None), [2], t.attribute("epsilon", 1e-5))
    return _shaped_like(t, t("add", t("multiply", rows, t("unsqueeze", t[1], [1])), t("unsqueeze", t[2], [1])))


def _shaped_like(t: Translation, x: int) -> int:
    return t("reshape", x, t("shape", t[0]), [1])


def _batch_norm(t: Translation) -> int:
    t.attribute("momentum")
    if t.attribute("training_mode", 0) or not t.attribute("spatial", 1):
        raise ValueError("the engine has it only for inference, by channel")
    gain = t("divide", t[1], t("sqrt", t("add", t[4], t.number("epsilon", 1e-5))))
    offset = t("subtract", t[2], t("multiply", t[3], gain))
    # With the axes reversed, the channels are the last but one, whatever the rank.
    scaled = t("multiply", t("transpose", t[0], None), t("unsqueeze", gain, [1]))
    return t("transpose", t("add", scaled, t("unsqueeze", offset, [1])), None)


def _matmul(t: Translation) -> int:
    matrix = t.builder.constants.get(t[1])
    return t.linear(t[0], matrix.T, None) if matrix is not None and matrix.ndim == 2 else t("matmul", t[0], t[1])


def _gemm(t: Translation) -> int:
    a, b = (
        t("transpose", t[at], None) if t.attribute(key, 0) else t[at] for at, key in enumerate(["transA", "transB"])
    )
    alpha, beta = t.attribute("alpha", 1.0), t.attribute("beta", 1.0)
    c = None if t.optional(2) is None or not beta else t[2] if beta == 1 else t("multiply", t[2], beta)
    if (matrix := t.builder.constants.get(b)) is None:
        product = t("multiply", t("matmul", a, b), alpha)
    elif c in t.builder.constants and (bias := t.fixed(c, "bias")).shape == matrix.shape[1:]:
        return t.linear(a, alpha * matrix.T, bias)
    else:
        product = t.linear(a, alpha * matrix.T, None)
    return product if c is None else t("add", product, c)


def _over_windows(t: Translation, sizes: Sequence[int], layer: Callable[[int, list[layers.Window]], int]) -> int:
    """`layer` takes and gives the features last."""
    count = len(sizes)
    strides, dilations = (t.attribute(key, [1] * count) for key in ("strides", "dilations"))
    pads, automatic = t.attribute("pads", [0] * 2 * count), t.attribute("auto_pad", b"NOTSET")
    if count not in (1, 2) or t.attribute("ceil_mode", 0):
        raise ValueError("the engine has windows along one or two axes, without ceil_mode")
    if automatic != b"NOTSET" and (any(pads) or automatic not in (b"VALID", *SAME)):
        raise ValueError("it has both pads and auto_pad, or an unknown auto_pad")
    pairs = [SAME.get(automatic) or (pads[at], pads[count + at]) for at in range(count)]
    windows = [layers.Window(*each) for each in zip(sizes, strides, dilations, pairs, strict=True)]
    y = layer(t("transpose", t[0], [0, *range(2, count + 2), 1]), windows)
    return t("transpose", y, [0, count + 1, *range(1, count + 1)])


def _convolution(t: Translation) -> int:
    weights, bias = t.fixed(t[1], "weights"), None if t.optional(2) is None else t.fixed(t[2], "bias")
    sizes, groups = weights.shape[2:], t.attribute("group", 1)
    t.attribute("kernel_shape")
    layers.require_small(weights)
    last = np.moveaxis(weights, 1, -1)
    return _over_windows(t, sizes, lambda x, each: layers.convolution(t.builder, x, each, last, bias, groups, t.linear))


def _max_pooling(t: Translation) -> int:
    t.attribute("storage_order")  # of the indices, which we do not give
    return _over_windows(t, t.attribute("kernel_shape"), partial(layers.max_pooling, t.builder))


def _average_pooling(t: Translation) -> int:
    pool = partial(layers.average_pooling, t.builder, counts_pads=bool(t.attribute("count_include_pad", 0)))
    return _over_windows(t, t.attribute("kernel_shape"), pool)


def _global_pooling(op: str, t: Translation) -> int:
    kept, rest = (t("slice", t("shape", t[0]), [a], [b], None, None) for a, b in ((0, 2), (2, layers.LAST)))
    shape = t("concatenate", t.builder.constant(0), kept, t("minimum", rest, [1]))
    return t("reshape", t(op, t("reshape", t[0], [0, 0, -1], None), [2]), shape, [1])


def _range(t: Translation) -> int:
    return layers.count_between(t.builder, *(t("reshape", t[at], np.zeros(0, np.int64), None) for at in range(3)))


def _modulo(t: Translation) -> int:
    if t.builder.is_real(t[0]):
        raise ValueError("the engine has it only for whole numbers")
    return (layers.remainder if t.attribute("fmod", 0) else layers.modulo)(t.builder, t[0], t[1])


def _scatter(t: Translation) -> int:
    if t.attribute("reduction", b"none") != b"none":
        raise ValueError("the engine has it only without a reduction")
    return t("put_along", t[0], t[1], t.number("axis", 0), t[2])


def _gelu(t: Translation) -> int:
    if t.attribute("approximate", b"none") != b"none":
        raise ValueError("the engine has only its exact form")
    return layers.gelu(t.builder, t[0])


def _dropout(t: Translation) -> int:
    t.attribute("ratio")
    t.attribute("seed")
    if t.optional(2) is not None and t.fixed(t[2], "training_mode").any():
        raise ValueError("the engine has it only for inference")
    return t[0]


def _same(op: str) -> Callable[[Translation], int]:
    return lambda t: t(op, *t.inputs)


def _chained(op: str) -> Callable[[Translation], int]:
    return lambda t: reduce(partial(t, op), [t[index] for index in range(len(t.inputs))])


TRANSLATIONS: dict[str, Callable[[Translation], int | list[int]]] = {
    **{name: _same(name.lower()) for name in "Size Expand Add Sigmoid Tanh Exp Sqrt Log Equal Less Where".split()},  # noqa: SIM905
    **{name: _same(name.lower()) for name in ("Erf", "Sin", "Cos", "Floor")},
    "Ceil": lambda t: layers.ceiling(t.builder, t[0]),
    "Mod": _modulo,
    "Sub": _same("subtract"),
    "Mul": _same("multiply"),
    "Div": _same("divide"),
    "And": _same("minimum"),
    "Or": _same("maximum"),
    "Max": _chained("maximum"),
    "Min": _chained("minimum"),
    "Sum": _chained("add"),
    "Identity": lambda t: t[0],
    "Dropout": _dropout,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Reshape": lambda t: t("reshape", t[0], t[1], [1] if t.attribute("allowzero", 0) else None),
    "Flatten": lambda t: t("flatten", t[0], t.number("axis", 1)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda t: t("unsqueeze", t[0], t.optional(1, "axes")),
    "Transpose": lambda t: t("transpose", t[0], t.optional(1, "perm")),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda t: t("concatenate", t.number("axis", None), *t.inputs),
    "Pad": _pad,
    "Gather": lambda t: t("gather", t[0], t[1], t.number("axis", 0)),
    "GatherElements": lambda t: t("take_along", t[0], t[1], t.number("axis", 0)),
    "ScatterElements": _scatter,
    "Range": _range,
    "Tile": lambda t: layers.tile(t.builder, t[0], t[1]),
    "Cast": _cast,
    "Not": lambda t: t("equal", t[0], t.like(0)),
    "Greater": lambda t: t("less", t[1], t[0]),
    "LessOrEqual": lambda t: layers.is_at_most(t.builder, t[0], t[1]),
    "GreaterOrEqual": lambda t: layers.is_at_most(t.builder, t[1], t[0]),
    "Neg": lambda t: layers.negative(t.builder, t[0]),
    "Abs": lambda t: layers.absolute(t.builder, t[0]),
    "Reciprocal": lambda t: t("divide", 1.0, t[0]),
    "Pow": _power,
    "Clip": _clip,
    "Relu": lambda t: t("maximum", t[0], t.like(0)),
    "LeakyRelu": lambda t: layers.leaky_relu(t.builder, t[0], t.number("alpha", 0.01)),
    "PRelu": lambda t: layers.leaky_relu(t.builder, t[0], t[1]),
    "HardSigmoid": lambda t: layers.hard_sigmoid(t.builder, t[0], t.attribute("alpha", 0.2), t.attribute("beta", 0.5)),
    "HardSwish": lambda t: t("multiply", t[0], layers.hard_sigmoid(t.builder, t[0], 1 / 6, 0.5)),
    "Elu": lambda t: layers.elu(t.builder, t[0], t.attribute("alpha", 1.0)),
    "Softplus": lambda t: layers.softplus(t.builder, t[0]),
    "Gelu": _gelu,
    "ReduceSum": partial(_reduce, "sum"),
    "ReduceProd": partial(_reduce, "product"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceMax": partial(_reduce, "largest"),
    "ReduceMin": lambda t: t("multiply", _reduce("largest", t, t("multiply", t[0], t.like(-1))), t.like(-1)),
    "ReduceL2": lambda t: t("sqrt", _reduce("sum", t, t("multiply", t[0], t[0]))),
    "Softmax": partial(_softmax, along=lambda g, x, axis: g("softmax", x, np.array(axis))),
    "LogSoftmax": partial(_softmax, along=layers.log_softmax),
    "TopK": _top_k,
    "ArgMax": partial(_arg_extreme, largest=True),
    "ArgMin": partial(_arg_extreme, largest=False),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "MaxPool": _max_pooling,
    "AveragePool": _average_pooling,
    "GlobalMaxPool": partial(_global_pooling, "largest"),
    "GlobalAveragePool": partial(_global_pooling, "mean"),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _convolution,
}
