"""The operators that work value by value."""

import math
from collections.abc import Callable
from functools import partial, reduce

from leanlstm.formats.onnx.translations.node import Translation, Translator, dtype_of
from leanlstm.graph import layers


def _cast(t: Translation) -> int:
    t.attribute("saturate"), t.attribute("round_mode")  # only for types of eight bits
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


def _modulo(t: Translation) -> int:
    if t.builder.is_real(t[0]):
        raise ValueError("the engine has it only for whole numbers")
    return (layers.remainder if t.attribute("fmod", 0) else layers.modulo)(t.builder, t[0], t[1])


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


def _cast_like(t: Translation) -> int:
    t.attribute("saturate"), t.attribute("round_mode")
    if not t.builder.is_real(t[1]):
        raise ValueError("the engine casts only to the type of a float32 value")
    return t.layer(layers.cast, t[0], "float32")


def _is_infinite(t: Translation) -> int:
    signs = [sign for sign, key in ((1, "detect_positive"), (-1, "detect_negative")) if t.attribute(key, 1)]
    return reduce(partial(t, "maximum"), [t("equal", t[0], sign * math.inf) for sign in signs], t("less", t[0], t[0]))


def _selu(t: Translation) -> int:
    alpha, scale = map(t.attribute, ("alpha", "gamma"), layers.SELU)
    return t("multiply", t.layer(layers.elu, t[0], alpha), scale)


TRANSLATIONS: dict[str, Translator] = {
    **{name: _same(name.lower()) for name in ("Add", "Sigmoid", "Tanh", "Exp", "Sqrt", "Log", "Equal", "Less")},
    **{name: _same(name.lower()) for name in ("Where", "Erf", "Sin", "Cos", "Floor")},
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
    "HardSigmoid": lambda t: layers.hard_sigmoid(t.builder, t[0], t.attribute("alpha", 0.2), t.attribute("beta", 0.5)),
    "HardSwish": lambda t: t("multiply", t[0], layers.hard_sigmoid(t.builder, t[0], 1 / 6, 0.5)),
    "Elu": lambda t: layers.elu(t.builder, t[0], t.attribute("alpha", 1.0)),
    "Softplus": lambda t: layers.softplus(t.builder, t[0]),
    "LeakyRelu": lambda t: t("leaky_relu", t[0], t.number("alpha", 0.01)),
    "PRelu": _same("leaky_relu"),
    "Gelu": lambda t: t.layer(
        {"none": layers.gelu, "tanh": layers.tanh_gelu}[t.attribute("approximate", "none")], t[0]
    ),
    "Selu": _selu,
    "Mish": lambda t: t("multiply", t[0], t("tanh", t.layer(layers.softplus, t[0]))),
    "Mean": lambda t: t("divide", _chained("add")(t), float(len(t.inputs))),
    "Tan": lambda t: t("divide", t("sin", t[0]), t("cos", t[0])),
    "Atan": lambda t: t("atan2", t[0], 1.0),
    "Sign": lambda t: t("where", t("equal", t[0], t[0]), t.layer(layers.sign, t[0]), t[0]),
    "Round": lambda t: t.layer(layers.rounded, t[0]),
    "Xor": lambda t: t.layer(layers.is_unequal, t[0], t[1]),
    "IsNaN": lambda t: t.layer(layers.is_unequal, t[0], t[0]),
    "IsInf": _is_infinite,
    "CastLike": _cast_like,
}
