"""The symbolic numbers of a capture, in a graph's operators: sizes, conditions on them, and the items of tensors."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import sympy

from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder

EXACT_DENOMINATOR = 1024  # a size times a float with no larger a denominator is exact in Python's arithmetic


def _chained(op: str) -> Callable[..., int]:
    return lambda g, *terms: reduce(partial(g, op), terms)


def _real(op: str) -> Callable[..., int]:
    return lambda g, *terms: g(op, *(layers.cast(g, each, "float32") for each in terms))


FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": _chained("add"),
    "Mul": _chained("multiply"),
    **dict.fromkeys(["Max", "Or"], _chained("maximum")),
    **dict.fromkeys(["Min", "And"], _chained("minimum")),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], layers.floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], layers.modulo),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], _real("divide")),
    "FloatPow": _real("power"),
    **{f"OpaqueUnaryFn_{name}": _real(name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    "Abs": layers.absolute,
    "ToFloat": lambda g, x: layers.cast(g, x, "float32"),
    "Identity": lambda g, x: x,
    "Equality": _chained("equal"),
    "Unequality": layers.is_unequal,
    "StrictLessThan": _chained("less"),
    "StrictGreaterThan": lambda g, a, b: g("less", b, a),
    "LessThan": layers.is_at_most,
    "GreaterThan": lambda g, a, b: layers.is_at_most(g, b, a),
    "Not": lambda g, x: g("equal", x, g.constant(0)),
}
ROUNDINGS = ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling")


def evaluate(g: GraphBuilder, expr: Any, symbols: Mapping[sympy.Symbol, int]) -> int:
    """A scalar. Raises ValueError for what the graph cannot compute just as Python does."""
    name = type(expr).__name__
    if expr in symbols:
        return symbols[expr]
    if not expr.free_symbols:
        return g.constant(int(expr) if expr.is_Integer else float(expr) if expr.is_Number else bool(expr))
    if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
        return FUNCTIONS["Mul"](g, *[evaluate(g, expr.args[0], symbols)] * int(expr.args[1]))
    if name == "Piecewise":
        *cases, (result, _) = ([evaluate(g, each, symbols) for each in case] for case in expr.args)
        return reduce(lambda rest, case: g("where", case[1], case[0], rest), reversed(cases), result)
    if name in ROUNDINGS and (ratio := _ratio(expr.args[0])) is not None:
        above, below = (evaluate(g, sympy.sympify(each), symbols) for each in ratio)
        if name == "TruncToInt":
            return g("divide", above, below)
        is_floor = name.lower().startswith("floor")
        quotient = layers.floor_divide(g, above if is_floor else layers.negative(g, above), below)
        return quotient if is_floor else layers.negative(g, quotient)
    if name not in FUNCTIONS:
        raise ValueError(f"the engine cannot compute the number {expr}")
    terms = [evaluate(g, each, symbols) for each in expr.args]
    if any(map(g.is_real, terms)):
        terms = [layers.cast(g, each, "float32") for each in terms]
    return FUNCTIONS[name](g, *terms)


def _ratio(expr: Any) -> tuple[Any, Any] | None:
    """As two whole numbers, since float32 might round to the other side of one."""
    name = type(expr).__name__
    if expr.is_integer:
        return expr, 1
    if expr.is_Number:
        exact = Fraction(float(expr))
        return exact.as_integer_ratio() if exact.denominator <= EXACT_DENOMINATOR else None
    terms = [ratio for each in expr.args if (ratio := _ratio(each)) is not None]
    if len(terms) < len(expr.args) or name not in ("ToFloat", "Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
        return None
    if name == "Add":
        return reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), terms)
    return reduce(lambda a, b: (a[0] * b[0], a[1] * b[1]), [terms[0], terms[1][::-1]] if "Div" in name else terms)
