"""The operators that make tensors, and that move or pick their values."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from leanlstm.graph import layers, signals
from leanlstm.graph.layers import LAST
from leanlstm.pytorch.capture.assumptions import expression
from leanlstm.pytorch.capture.aten.arithmetic import converted
from leanlstm.pytorch.capture.values import DTYPES, Translation, Value

PADS = {"constant": "pad", "reflect": "pad_reflect", "replicate": "pad_edge"}
UNCHANGED = ("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy", "dropout", "feature_dropout")


def places(t: Translation, x: Value) -> Value:
    """For each value of x, its place among them all."""
    count = math.prod(x.shape)
    return t.reshaped(Value(t.number(np.arange(count))) if isinstance(count, int) else t("count_to", count), x.shape)


def put(t: Translation, x: Value, at: Value, values: Value) -> Value:
    """x, with `values` at those of its `places`."""
    flat = (t.reshaped(each, [-1]) for each in (x, at, t("expand", values, t("shape", at))))
    return t.reshaped(t("put_along", next(flat), next(flat), 0, next(flat)), x.shape)


def moved(t: Translation, x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else t("transpose", x, list(order))


def _unchanged(t: Translation, x: Value, share: float = 0, train: bool = False, **_: Any) -> Value:
    if share and train:
        raise ValueError("it draws random numbers, even in eval mode")
    return x


def _filled(t: Translation, value: Any) -> Value:
    return t("expand", t.layer(layers.cast, Value(t.number(value)), DTYPES[t.result.dtype]), t.shape)


def _copied(t: Translation, _: Value, source: Any, *__: Any) -> Value:
    is_alike = isinstance(source, Value) and source.shape == t.shape
    return converted(t, source) if is_alike else _filled(t, source)


def _arange(t: Translation, *given: Any, **_: Any) -> Value:
    if len(given) == 1 and not t.is_real(given[0]):
        counted = t("count_to", given[0])
    else:
        start, end, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
        if any(map(t.is_real, given)):  # the capture has counted them in double precision
            steps = t("to_float", t("count_to", t.shape[0]))
            counted = t("add", t("multiply", steps, t.like(steps, step)), t.like(steps, start))
        else:
            counted = t.layer(layers.count_between, *map(t.number, (start, end, step)))
    return t.cast(counted, real=t.result.is_floating_point())


def _squeeze(t: Translation, x: Value, dim: Any = None) -> Value:
    if dim is None:
        return t("squeeze", x, None)
    g, y = t.builder, t.number(x)
    for axis in sorted(each % x.ndim for each in np.ravel(dim).tolist())[::-1] if x.ndim else ():
        is_one = t.number(t("equal", x.shape[axis], 1))
        (y,) = g.branch(is_one, lambda y=y, axis=axis: [g("squeeze", y, [axis])], lambda y=y: [y])  # type: ignore[misc]
    return Value(y)


def _transpose(t: Translation, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return moved(t, x, order)


def _slice(t: Translation, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    if (start or 0, LAST if end is None else end, step) == (0, LAST, 1):
        return x
    return t("slice", x, [start or 0], [LAST if end is None else end], [dim], None if step == 1 else [step])


def _split(t: Translation, x: Value, _: Any, dim: int = 0) -> list[Value]:
    edges = list(accumulate((expression(each.shape[dim]) for each in t.result), initial=0))
    return [_slice(t, x, dim, start, end) for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


def _broadcast(t: Translation, tensors: Sequence[Value]) -> list[Value]:
    spread = reduce(lambda total, each: t("expand", total, t("shape", each)), tensors[1:], tensors[0])
    return [t("expand", each, t("shape", spread)) for each in tensors]


def _concatenate(t: Translation, pieces: Sequence[Value], dim: int = 0) -> Value:
    kept = [each for each in pieces if each.ndim == t.result.ndim]  # an empty vector goes with anything
    return t("concatenate", dim, *(converted(t, each) for each in kept))


def _pad(t: Translation, x: Value, pads: Sequence[Any], mode: str = "constant", value: Any = None) -> Value:
    before, after = ([*[0] * (x.ndim - len(pads) // 2), *pads[side::2][::-1]] for side in (0, 1))
    if mode in PADS:
        return t(PADS[mode], x, before + after, *([t.like(x, value or 0)] if mode == "constant" else []))
    for axis, (size, low, high) in enumerate(zip(x.shape, before, after, strict=True)):
        if (low, high) != (0, 0):  # circular
            counted = t("subtract", t("count_to", size + low + high), low)
            x = t("gather", x, t.layer(layers.modulo, counted, t.number(size)), axis)
    return x


def _unfold(t: Translation, x: Value, dim: int, size: Any, step: Any) -> Value:
    dim %= x.ndim
    starts = t("multiply", t("count_to", t.shape[dim]), step)
    windows = t("gather", x, t("add", t("unsqueeze", starts, [1]), t("count_to", size)), dim)
    return moved(t, windows, [*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1])


def _fold(t: Translation, x: Value, image: Sequence[Any], *settings: Any) -> Value:
    blocks, dilations, pads, strides = (np.broadcast_to(each, 2).tolist() for each in settings)
    if dilations != [1, 1] or not all(isinstance(each, int) for each in (*blocks, *pads, *strides)):
        raise ValueError("the engine has it only for blocks of a fixed size, without dilation")
    rows, axes = x if x.ndim > 2 else t("unsqueeze", x, [0]), list(zip(blocks, strides, pads, pads, strict=True))
    return t.reshaped(t.layer(signals.folded, rows, t.number(t.shape[-2:]), axes), t.shape)


def _index(t: Translation, x: Value, given: Sequence[Value | None]) -> Value:
    indices = {axis: each for axis, each in enumerate(given) if each is not None}
    if any(each.like.dtype not in (torch.int32, torch.int64) for each in indices.values()):
        raise ValueError("it picks by a mask, which gives a result of any size")
    axes, shape = list(indices), x.shape
    if len(axes) == 1:
        return t("gather", x, indices[axes[0]], axes[0])
    # Picking from a count checks each index, and counts a negative one from the end.
    checked = [(t("gather", t("count_to", shape[axis]), each, 0), shape[axis]) for axis, each in indices.items()]
    flat = reduce(lambda total, each: t("add", t("multiply", total, each[1]), each[0]), checked[1:], checked[0][0])
    rest = [axis for axis in range(x.ndim) if axis not in indices]
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    sizes = [shape[axis] for axis in rest]
    merged = [*sizes[:at], math.prod(shape[axis] for axis in axes), *sizes[at:]]
    return t("gather", t.reshaped(moved(t, x, [*rest[:at], *axes, *rest[at:]]), merged), flat, at)


def _index_put(t: Translation, x: Value, given: Sequence[Value | None], values: Value, adds: bool = False) -> Value:
    *skipped, mask = given
    if adds:
        raise ValueError("the engine has it only without accumulate")
    if mask is not None and mask.like.dtype == torch.bool and not any(skipped) and values.shape in ([], [1]):
        spread = t.reshaped(mask, [*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)])
        return t("where", spread, converted(t, values), x)
    return put(t, x, _index(t, Value(t.number(places(t, x)), like=x.like), given), converted(t, values))


def _ids(t: Translation, ids: Value) -> Value:
    return t.layer(layers.from_the_start, ids)


def _take_along(t: Translation, x: Value, ids: Value, dim: int | None = None) -> Value:
    if dim is None:
        return t("gather", t.reshaped(x, [-1]), t.reshaped(ids, [-1]), 0)
    sizes = [x.shape[axis] if axis == dim % x.ndim else size for axis, size in enumerate(t.shape)]
    return t("take_along", t("expand", x, sizes), t("expand", ids, t.shape), dim)


def _scatter(t: Translation, x: Value, dim: int, ids: Value, source: Any) -> Value:
    if isinstance(source, Value) and source.shape != ids.shape:
        source = t("slice", source, [0] * ids.ndim, ids.shape, None, None)
    return t("put_along", x, _ids(t, ids), dim, t("expand", t.like(x, source), ids.shape))


def _repeat(t: Translation, x: Value, repeats: Sequence[Any]) -> Value:
    extra = len(repeats) - x.ndim
    return t.layer(layers.tile, t("unsqueeze", x, list(range(extra))) if extra else x, t.number(repeats))


def _flip(t: Translation, x: Value, dims: Sequence[int]) -> Value:
    return t("slice", x, [-1] * len(dims), [-LAST] * len(dims), dims, [-1] * len(dims))


def _as_captured(t: Translation, x: Value, *_: Any) -> Value:
    return t.reshaped(x, t.shape)


def _made_of(value: Any) -> Callable[..., Value]:
    return lambda t, *_, **__: _filled(t, value)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(UNCHANGED, _unchanged),
    **dict.fromkeys(["view", "reshape", "_unsafe_view"], lambda t, x, shape: t.reshaped(x, list(shape))),
    **dict.fromkeys(["flatten", "unflatten", "view_as", "reshape_as"], _as_captured),
    **dict.fromkeys(["expand", "expand_as"], lambda t, x, *_, **__: t("expand", x, t.shape)),
    "broadcast_tensors": _broadcast,
    **dict.fromkeys(["squeeze", "squeeze_"], _squeeze),
    **dict.fromkeys(["unsqueeze", "unsqueeze_"], lambda t, x, dim: t("unsqueeze", x, [dim])),
    **dict.fromkeys(["transpose", "transpose_", "t", "t_"], _transpose),
    "permute": lambda t, x, order: moved(t, x, [axis % x.ndim for axis in order]),
    "select": lambda t, x, dim, index: t("gather", x, index, dim),
    "slice": _slice,
    **dict.fromkeys(["split", "split_with_sizes", "chunk"], _split),
    "unbind": lambda t, x, dim=0: [t("gather", x, at, dim) for at in range(len(t.result))],
    "cat": _concatenate,
    "stack": lambda t, pieces, dim=0: t("concatenate", dim, *(t("unsqueeze", converted(t, x), [dim]) for x in pieces)),
    "pad": _pad,
    "constant_pad_nd": lambda t, x, pads, value=0: _pad(t, x, pads, "constant", value),
    "flip": _flip,
    "repeat": _repeat,
    "unfold": _unfold,
    "col2im": _fold,
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    "index_put": _index_put,
    "index_select": lambda t, x, dim, ids: t("gather", x, _ids(t, ids if ids.ndim else t.reshaped(ids, [1])), dim),
    "gather": lambda t, x, dim, ids, **_: t("take_along", x, _ids(t, ids), dim),
    "take_along_dim": _take_along,
    "scatter": _scatter,
    **dict.fromkeys(["copy", "copy_"], _copied),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _made_of(0)),
    **dict.fromkeys(["empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"], _made_of(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _made_of(1)),
    **dict.fromkeys(
        ["full", "full_like", "new_full", "fill", "scalar_tensor"], lambda t, *given, **_: _filled(t, given[-1])
    ),
    "arange": _arange,
}
