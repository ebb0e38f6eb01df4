"""The operators that work value by value."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from leanlstm.graph import layers
from leanlstm.pytorch.capture.values import DTYPES, Translation, Value


def _promoted(translate: Callable[..., Value]) -> Callable[..., Value]:
    """With all of its positional arguments in one type."""

    def promoted(t: Translation, *given: Any, **options: Any) -> Value:
        real = t.result.is_floating_point() or any(each is not None and t.is_real(each) for each in given)
        return translate(t, *(None if each is None else t.cast(each, real=real) for each in given), **options)

    return promoted


def _operator(op: str) -> Callable[..., Value]:
    return _promoted(lambda t, *given: t(op, *given))


def _layer(build: Callable[..., int]) -> Callable[..., Value]:
    return _promoted(lambda t, *given: t.layer(build, *given))


def _logical(op: str) -> Callable[..., Value]:
    return lambda t, *given: t(op, *(_truth(t, each) for each in given))


def _truth(t: Translation, x: Any) -> Value:
    is_flag = isinstance(x, Value) and x.like is not None and x.like.dtype == torch.bool
    return x if is_flag else t.layer(layers.cast, Value(t.number(x)), "bool")


def _of_flags(translate: Callable[..., Value]) -> Callable[..., Value]:
    def checked(t: Translation, *given: Any) -> Value:
        if t.result.dtype != torch.bool:
            raise ValueError("the engine has it only for flags")
        return translate(t, *given)

    return checked


def _not(t: Translation, x: Value) -> Value:
    return t("equal", x, t.like(x, 0))


def _xor(t: Translation, a: Any, b: Any) -> Value:
    return t.layer(layers.is_unequal, _truth(t, a), _truth(t, b))


def _sum(op: str, t: Translation, a: Value, b: Value, alpha: Any = 1) -> Value:
    total = t(op, a, b if alpha == 1 else t("multiply", b, t.like(b, alpha)))
    return t("minimum", total, 1) if t.result.dtype == torch.bool else total


def _truncated(t: Translation, x: Value) -> Value:
    return t("where", t("less", x, 0.0), t.layer(layers.ceiling, x), t("floor", x))


def _whole_or(translate: Callable[[Translation, Value], Value]) -> Callable[..., Value]:
    return lambda t, x: translate(t, x) if t.is_real(x) else x


def _divide(t: Translation, a: Value, b: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return t.layer(layers.floor_divide, a, b)
    return _truncated(t, t("divide", a, b)) if rounding_mode and t.is_real(a) else t("divide", a, b)


def _remainder(mode: str, t: Translation, a: Value, b: Value) -> Value:
    return t("subtract", a, t("multiply", _divide(t, a, b, rounding_mode=mode), b))


def _power(t: Translation, x: Any, exponent: Any) -> Value:
    real = t.result.is_floating_point()
    x = t.cast(x, real=real)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return x if exponent == 1 else t("multiply", _power(t, x, exponent - 1), x)
    if not real:
        raise ValueError("the engine has no such power of whole numbers")
    return t("sqrt", x) if exponent == 0.5 else t("power", x, t.cast(exponent, real=True))


def _clamp(t: Translation, x: Value, least: Value | None = None, most: Value | None = None) -> Value:
    x = x if least is None else t("maximum", x, least)
    return x if most is None else t("minimum", x, most)


def _where(t: Translation, condition: Value, a: Any, b: Any) -> Value:
    return t("where", condition, *(t.cast(each, real=t.result.is_floating_point()) for each in (a, b)))


def _elu(t: Translation, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = x if input_scale == 1 else t("leaky_relu", x, float(input_scale))
    y = t.layer(layers.elu, x, alpha)
    return y if scale == 1 else t("multiply", y, float(scale))


def _gelu(t: Translation, x: Value, *, approximate: str = "none") -> Value:
    return t.layer(layers.gelu if approximate == "none" else layers.tanh_gelu, x)


def _softplus(t: Translation, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x if beta == 1 else t("multiply", x, float(beta))
    y = t.layer(layers.softplus, scaled)
    y = y if beta == 1 else t("divide", y, float(beta))
    return y if threshold >= 17 else t("where", t("less", float(threshold), scaled), x, y)  # from 17 on, y is x


def _rrelu(t: Translation, x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    if training:
        raise ValueError("it draws random numbers, even in eval mode")
    return t("leaky_relu", x, (lower + upper) / 2)


def _hard_sigmoid(t: Translation, x: Value) -> Value:
    return t.layer(layers.hard_sigmoid, x, 1 / 6, 0.5)


def converted(t: Translation, x: Value, *_: Any, **__: Any) -> Value:
    """To the type of the result."""
    return x if x.like.dtype == t.result.dtype else t.layer(layers.cast, x, DTYPES[t.result.dtype])


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    **{name: _operator(name) for name in ("sigmoid", "tanh", "exp", "sqrt", "log", "erf", "sin", "cos")},
    **{name: _operator(name) for name in ("maximum", "minimum", "atan2")},
    **dict.fromkeys(["to", "_to_copy", "type_as"], converted),
    "add": _promoted(partial(_sum, "add")),
    "sub": _promoted(partial(_sum, "subtract")),
    "rsub": _promoted(lambda t, a, b, alpha=1: _sum("subtract", t, b, a, alpha)),
    "mul": _operator("multiply"),
    "div": _promoted(_divide),
    "floor_divide": _layer(layers.floor_divide),
    "remainder": _promoted(partial(_remainder, "floor")),
    "fmod": _promoted(partial(_remainder, "trunc")),
    "pow": _power,
    "neg": _layer(layers.negative),
    "abs": _layer(layers.absolute),
    "sign": _layer(layers.sign),
    "reciprocal": _promoted(lambda t, x: t("divide", 1.0, x)),
    "rsqrt": _promoted(lambda t, x: t("divide", 1.0, t("sqrt", x))),
    "log1p": _layer(layers.log1p),
    "expm1": _layer(layers.expm1),
    "log2": _promoted(lambda t, x: t("divide", t("log", x), math.log(2))),
    "log10": _promoted(lambda t, x: t("divide", t("log", x), math.log(10))),
    "exp2": lambda t, x: _power(t, 2.0, x),
    "atan": _promoted(lambda t, x: t("atan2", x, 1.0)),
    "tan": _promoted(lambda t, x: t("divide", t("sin", x), t("cos", x))),
    "floor": _whole_or(lambda t, x: t("floor", x)),
    "ceil": _whole_or(lambda t, x: t.layer(layers.ceiling, x)),
    "trunc": _whole_or(_truncated),
    "round": _whole_or(lambda t, x: t.layer(layers.rounded, x)),
    "clamp": _promoted(_clamp),
    "clamp_min": _operator("maximum"),
    "clamp_max": _operator("minimum"),
    "hardtanh": lambda t, x, least=-1, most=1: _promoted(_clamp)(t, x, least, most),
    "relu": lambda t, x: t("maximum", x, t.like(x, 0)),
    "leaky_relu": lambda t, x, slope=0.01: t("leaky_relu", x, float(slope)),
    "rrelu": _rrelu,
    "_prelu_kernel": _operator("leaky_relu"),
    "elu": _elu,
    "selu": lambda t, x: _elu(t, x, *layers.SELU),
    "celu": lambda t, x, alpha=1: _elu(t, x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda t, x: t("multiply", x, t("sigmoid", x)),
    "mish": lambda t, x: t("multiply", x, t("tanh", _softplus(t, x))),
    "softplus": _softplus,
    "log_sigmoid": lambda t, x: _softplus(t, x, -1),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda t, x: t("multiply", x, _hard_sigmoid(t, x)),
    "eq": _operator("equal"),
    "ne": _layer(layers.is_unequal),
    "lt": _operator("less"),
    "gt": _promoted(lambda t, a, b: t("less", b, a)),
    "le": _layer(layers.is_at_most),
    "ge": _promoted(lambda t, a, b: t.layer(layers.is_at_most, b, a)),
    "isnan": lambda t, x: t.layer(layers.is_unequal, x, x),
    "isinf": lambda t, x: t("equal", t.layer(layers.absolute, t.cast(x, real=True)), math.inf),
    "logical_and": _logical("minimum"),
    "logical_or": _logical("maximum"),
    "logical_xor": _xor,
    "logical_not": _not,
    "bitwise_and": _of_flags(_logical("minimum")),
    "bitwise_or": _of_flags(_logical("maximum")),
    "bitwise_xor": _of_flags(_xor),
    "bitwise_not": _of_flags(_not),
    "where": _where,
    "masked_fill": lambda t, x, mask, value: _where(t, mask, value, x),
}
