"""The operators that work along axes, and the products of two tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from leanlstm.graph import layers
from leanlstm.graph.einsum import einsum
from leanlstm.pytorch.capture.aten import arithmetic
from leanlstm.pytorch.capture.aten.movement import moved
from leanlstm.pytorch.capture.aten.weights import product
from leanlstm.pytorch.capture.values import Translation, Value


def _axes(x: Value, dim: Any) -> list[int]:
    return (
        sorted(axis % x.ndim for axis in np.ravel(dim).tolist())
        if x.ndim and dim not in (None, [])
        else [*range(x.ndim)]
    )


def _kept(t: Translation, y: Value, axes: list[int], keepdim: bool) -> Value:
    return y if keepdim or not axes else t("squeeze", y, axes)


def _along(t: Translation, op: str, x: Value, axes: list[int]) -> Value:
    if op == "smallest":
        return t.layer(layers.negative, _along(t, "largest", t.layer(layers.negative, x), axes))
    return t(op, x, axes) if axes else x


def _reduce(op: str, t: Translation, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    return _kept(t, _along(t, op, arithmetic.converted(t, x), _axes(x, dim)), _axes(x, dim), keepdim)


def _top(t: Translation, x: Value, count: Any, dim: int = -1, largest: bool = True, _: bool = True) -> list[Value]:
    return t.several("top_k", 2, x, count, dim, int(largest))


def _sort(t: Translation, x: Value, dim: int = -1, descending: bool = False, **options: Any) -> list[Value]:
    return _top(t, x, x.shape[dim], dim, descending)


def _arg_extreme(op: str, t: Translation, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = x if op == "largest" else t.layer(layers.negative, x)  # so that a NaN wins either way
    if dim is None:
        return t.reshaped(_top(t, t.reshaped(x, [-1]), 1, 0)[1], t.shape)
    return _kept(t, _top(t, x, 1, dim)[1], [dim], keepdim)


def _extreme(op: str, t: Translation, x: Value, dim: Any = None, keepdim: bool = False) -> Value | list[Value]:
    if isinstance(dim, Value):
        return arithmetic.TRANSLATIONS["maximum" if op == "largest" else "minimum"](t, x, dim)
    found = _kept(t, _along(t, op, x, _axes(x, dim)), _axes(x, dim), keepdim)
    return found if dim is None else [found, _arg_extreme(op, t, x, dim, keepdim)]


def _spread(t: Translation, x: Value, *given: Any, root: bool, with_mean: bool, **options: Any) -> Any:
    """The overloads take (unbiased), (dim, unbiased, keepdim) or (dim, *, correction, keepdim)."""
    names = ["unbiased"] if given and isinstance(given[0], bool) else ["dim", "unbiased", "keepdim"]
    options |= dict(zip(names, given, strict=False))
    correction = int(options.get("unbiased", True)) if options.get("correction") is None else options["correction"]
    axes = _axes(x, options.get("dim"))
    mean = _along(t, "mean", x, axes)
    centred, count = t("subtract", x, mean), t.cast(math.prod(x.shape[axis] for axis in axes), real=True)
    total = _along(t, "sum", t("multiply", centred, centred), axes)
    variance = t("divide", total, t("maximum", t("subtract", count, float(correction)), 0.0))
    found = [
        _kept(t, each, axes, options.get("keepdim", False))
        for each in (t("sqrt", variance) if root else variance, mean)
    ]
    return found if with_mean else found[0]


def _norm(t: Translation, x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    axes, sizes = _axes(x, dim), t.layer(layers.absolute, x)
    if order in (2, None):
        found = t("sqrt", _along(t, "sum", t("multiply", x, x), axes))
    elif order in (1, math.inf, -math.inf):
        found = _along(t, "sum" if order == 1 else "largest" if order > 0 else "smallest", sizes, axes)
    elif order:
        found = t("power", _along(t, "sum", t("power", sizes, float(order)), axes), 1 / order)
    else:
        raise ValueError("the engine has no norm of order 0")
    return _kept(t, found, axes, keepdim)


def _softmax(t: Translation, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    return t("softmax", arithmetic.converted(t, x), dim)


def _log_softmax(t: Translation, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    return t.layer(layers.log_softmax, arithmetic.converted(t, x), dim)


def _attention(
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    mask: Any = None,
    dropout: float = 0,
    causal: bool = False,
    **more: Any,
) -> Value:
    if dropout or more.get("enable_gqa"):
        raise ValueError("the engine has it without dropout and grouped queries")
    scale = more.get("scale")
    scale = t("divide", 1.0, t("sqrt", t.like(q, q.shape[-1]))) if scale is None else t.like(q, scale)
    scores = t("matmul", t("multiply", q, scale), moved(t, k, [*range(k.ndim - 2), k.ndim - 1, k.ndim - 2]))
    if causal:
        mask = t.layer(layers.is_at_most, t("count_to", k.shape[-2]), t("unsqueeze", t("count_to", q.shape[-2]), [1]))
    if mask is None:
        return t("matmul", t("softmax", scores, -1), v)
    scores = t("add", scores, mask if t.is_real(mask) else t("where", mask, 0.0, -math.inf))
    sees_nothing = t("equal", t("largest", scores, [-1]), -math.inf)
    return t("where", sees_nothing, 0.0, t("matmul", t("softmax", scores, -1), v))


def _einsum(t: Translation, equation: str, operands: Sequence[Value], **_: Any) -> Value:
    name = next((each.layer_name for each in operands if each.constant is not None), "")
    return t.layer(einsum, name, equation, list(map(t.number, operands)), [each.ndim for each in operands])


def _running_sum(t: Translation, x: Value, dim: int, **_: Any) -> Value:
    return t("running_sum", arithmetic.converted(t, x), dim) if x.ndim else arithmetic.converted(t, x)


def _log_sum_exp(t: Translation, x: Value, dim: Any, keepdim: bool = False) -> Value:
    axes = _axes(x, dim)
    return _kept(t, t.layer(layers.log_sum_exp, arithmetic.converted(t, x), t.number(axes)), axes, keepdim)


def _added_product(t: Translation, c: Value, a: Value, b: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    if (alpha, beta) == (1, 1):
        return product(t, a, b, c)
    y = t("multiply", product(t, a, b), float(alpha))
    return t("add", y, t("multiply", c, float(beta))) if beta else y


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduce, "sum"),
    "mean": partial(_reduce, "mean"),
    "prod": partial(_reduce, "product"),
    **dict.fromkeys(["amax", "any", "_is_any_true"], partial(_reduce, "largest")),
    **dict.fromkeys(["amin", "all", "_is_all_true"], partial(_reduce, "smallest")),
    "max": partial(_extreme, "largest"),
    "min": partial(_extreme, "smallest"),
    "argmax": partial(_arg_extreme, "largest"),
    "argmin": partial(_arg_extreme, "smallest"),
    "topk": _top,
    "sort": _sort,
    **{
        name + suffix: partial(_spread, root=name == "std", with_mean=bool(suffix))
        for name in ("var", "std")
        for suffix in ("", "_mean")
    },
    **dict.fromkeys(["norm", "linalg_vector_norm"], _norm),
    **dict.fromkeys(["softmax", "_softmax"], _softmax),
    **dict.fromkeys(["log_softmax", "_log_softmax"], _log_softmax),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], product),
    **dict.fromkeys(["addmm", "baddbmm"], _added_product),
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
    "cumsum": _running_sum,
    "logsumexp": _log_sum_exp,
}
