"""The functions of `keras.ops` in which Keras 3 writes out masks, and plain arithmetic. None hands on a mask."""

from functools import partial
from types import EllipsisType, NoneType
from typing import Any

from leanlstm.formats.keras.flows import Flow, Translator, Use
from leanlstm.formats.keras.merging import concatenate
from leanlstm.formats.keras.settings import UnsupportedError
from leanlstm.formats.keras.translations import axes_of, softmax
from leanlstm.graph import layers


def _arithmetic(op: str, use: Use) -> Flow:
    a, b = use.g.alike(use.exactly(2))
    dtype = b.dtype if a.dtype == "bool" else a.dtype
    return Flow(use.g("maximum" if (op, dtype) == ("add", "bool") else op, a.value, b.value), _rank(use), None, dtype)


def _compare(op: str, use: Use) -> Flow:
    g, (a, b) = use.g, (each.value for each in use.g.alike(use.exactly(2)))
    value = layers.is_unequal(g, a, b) if op == "unequal" else g("less", b, a) if op == "greater" else g(op, a, b)
    return Flow(value, _rank(use), None, "bool")


def _logical(op: str, use: Use) -> Flow:
    return Flow(use.g(op, *map(use.g.truth, use.exactly(2))), _rank(use), None, "bool")


def _rank(use: Use) -> int:
    return max(each.rank for each in use.inputs)


def _negated(use: Use, x: Flow) -> Flow:
    return Flow(use.g("equal", use.g.truth(x), use.g.constant(0)), x.rank, None, "bool")


def _any(use: Use, *, axis: int | list[int] | None = None, keepdims: bool = False) -> Flow:
    axes = list(range(use.x.rank)) if axis is None else axes_of(axis, use.x.rank)
    found = use.g("largest", use.g.truth(use.x), axes)
    if keepdims:
        return Flow(found, use.x.rank, None, "bool")
    return Flow(use.g("squeeze", found, axes), use.x.rank - len(axes), None, "bool")


def _all(use: Use, *, axis: int | list[int] | None = None, keepdims: bool = False) -> Flow:
    use.inputs = [_negated(use, use.x)]
    return _negated(use, _any(use, axis=axis, keepdims=keepdims))


def _expand_dims(use: Use, *, axis: int) -> Flow:
    return Flow(use.g("unsqueeze", use.x.value, axes_of(axis, use.x.rank + 1)), use.x.rank + 1, None, use.x.dtype)


def _broadcast(use: Use, *, shape: list[int | None]) -> Flow:
    return Flow(use.g("expand", use.x.value, [size or 1 for size in shape]), len(shape), None, use.x.dtype)


def _filled(number: int, use: Use, *, dtype: str | None = None) -> Flow:
    value = use.g.cast(use.g.flow(number), dtype or use.x.dtype).value
    return Flow(use.g("expand", value, use.g("shape", use.x.value)), use.x.rank, None, dtype or use.x.dtype)


def _item(use: Use, *, key: Any) -> Flow:
    g, x, keys = use.g, use.x, key if isinstance(key, list) else [key]
    parts = [
        part for each in keys for part in ((each.start, each.stop, each.step) if isinstance(each, slice) else [each])
    ]
    if any(type(part) not in (int, NoneType, EllipsisType) for part in parts):
        raise UnsupportedError("it is an index of something else than whole numbers and slices of them")
    value, axis, rank = x.value, 0, x.rank
    for each in keys:
        if each is None:
            value, axis, rank = g("unsqueeze", value, [axis]), axis + 1, rank + 1
        elif each is ...:
            axis += x.rank - sum(isinstance(other, int | slice) for other in keys)
        elif isinstance(each, int):
            value, rank = g("gather", value, g.constant(each), g.constant(axis)), rank - 1
        else:
            step = each.step or 1
            usual = (0, layers.LAST) if step > 0 else (-1, -layers.LAST)
            start, stop = (
                edge if own is None else own for own, edge in zip((each.start, each.stop), usual, strict=True)
            )
            value, axis = g("slice", value, [start], [stop], [axis], [step]), axis + 1
    return Flow(value, rank, None, x.dtype)


def _reduced(op: str, use: Use, *, axis: int | list[int] | None = None, keepdims: bool = False) -> Flow:
    axes = list(range(use.x.rank)) if axis is None else axes_of(axis, use.x.rank)
    if not use.x.is_real:
        raise UnsupportedError(f"its input has the type {use.x.dtype}")
    found = use.g(op, use.real, axes)
    return Flow(found, use.x.rank) if keepdims else Flow(use.g("squeeze", found, axes), use.x.rank - len(axes))


OPERATORS: dict[str, Translator] = {
    **{name: partial(_arithmetic, name.lower()) for name in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    **{name: partial(_compare, name.lower()) for name in ("Equal", "Less", "Greater")},
    "NotEqual": partial(_compare, "unequal"),
    "LogicalAnd": partial(_logical, "minimum"),
    "LogicalOr": partial(_logical, "maximum"),
    "LogicalNot": lambda use: _negated(use, use.x),
    **{name: partial(_reduced, op) for name, op in (("Sum", "sum"), ("Mean", "mean"), ("Max", "largest"))},
    "GetItem": _item,
    "Any": _any,
    "All": _all,
    "ExpandDims": _expand_dims,
    "BroadcastTo": _broadcast,
    "ZerosLike": partial(_filled, 0),
    "OnesLike": partial(_filled, 1),
    "Cast": lambda use, *, dtype: use.g.cast(use.x, dtype),
    "Concatenate": lambda use, *, axis=0: concatenate(use, axis=axis),
    "Softmax": softmax,
}
