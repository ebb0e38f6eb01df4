"""The operators that work along axes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from leanlstm.formats.onnx.translations.node import Translation, Translator
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.layers import LAST


def _reduce(op: str, t: Translation, x: int | None = None) -> int:
    axes, keeps, idles = t.optional(1, "axes"), t.attribute("keepdims", 1), t.attribute("noop_with_empty_axes", 0)
    if op == "mean" and not t.builder.is_real(t[0]):
        raise ValueError("the engine has means only of float32")
    if (
        axes is None
        or (axes in t.builder.constants and not t.fixed(axes, "axes").size)
        or t.builder.shape(axes) == (0,)
    ):
        axes = t.builder.constant(np.zeros(0, np.int64)) if idles else None
    elif not isinstance(t.builder.shape(axes)[0] if t.builder.rank(axes) else 1, int):
        raise ValueError("the number of its axes must be known beforehand")
    x = t[0] if x is None else x
    reduced = t.layer(layers.log_sum_exp, x, axes) if op == "log_sum_exp" else t(op, x, axes)
    return reduced if keeps else t("squeeze", reduced, axes)


def _running_sum(t: Translation) -> int:
    axis = t("reshape", t[1], [1], None)

    def turned(x: int) -> int:
        return t("slice", x, [-1], [-LAST], axis, [-1]) if backwards else x

    backwards = t.attribute("reverse", 0)
    x = turned(t[0])
    if t.attribute("exclusive", 0):
        zero = t("expand", t.like(0), t("shape", t("slice", x, [0], [1], axis, None)))
        x = t("concatenate", axis, zero, t("slice", x, [0], [-1], axis, None))
    return turned(t("running_sum", x, axis))


def _unit_norm(t: Translation) -> int:
    axis, is_plain = [t.attribute("axis", -1)], t.attribute("p", 2) == 1
    total = t("sum", t.layer(layers.absolute, t[0]) if is_plain else t("multiply", t[0], t[0]), axis)
    return t("divide", t[0], t("where", t("equal", total, 0.0), 1.0, total if is_plain else t("sqrt", total)))


def _softmax(t: Translation, along: Callable[[GraphBuilder, int, int], int]) -> int:
    if t.opset >= 13:
        return along(t.builder, t[0], t.attribute("axis", -1))
    return t.shaped_like(along(t.builder, t("flatten", t[0], t.number("axis", 1)), 1))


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


def _global_pooling(op: str, t: Translation) -> int:
    kept, rest = (t("slice", t("shape", t[0]), [a], [b], None, None) for a, b in ((0, 2), (2, LAST)))
    shape = t("concatenate", t.builder.constant(0), kept, t("minimum", rest, [1]))
    return t("reshape", t(op, t("reshape", t[0], [0, 0, -1], None), [2]), shape, [1])


TRANSLATIONS: dict[str, Translator] = {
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
    "GlobalMaxPool": partial(_global_pooling, "largest"),
    "GlobalAveragePool": partial(_global_pooling, "mean"),
    "ReduceL1": lambda t: _reduce("sum", t, t.layer(layers.absolute, t[0])),
    "ReduceSumSquare": lambda t: _reduce("sum", t, t("multiply", t[0], t[0])),
    "ReduceLogSum": lambda t: t("log", _reduce("sum", t)),
    "ReduceLogSumExp": partial(_reduce, "log_sum_exp"),
    "CumSum": _running_sum,
    "LpNormalization": _unit_norm,
}
