"""The operators of layers: those with weights, norms and pooling, and our own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.graph import layers, windows
from leanlstm.graph.windows import Window
from leanlstm.pytorch.capture.aten.movement import moved
from leanlstm.pytorch.capture.operators import ACCELERATORS
from leanlstm.pytorch.capture.values import Translation, Value


def product(t: Translation, a: Value, b: Value, bias: Value | None = None, *, transposed: bool = False) -> Value:
    if not t.is_real(a):
        raise ValueError("the engine multiplies only float32 matrices")
    if b.constant is None or b.ndim != 2:
        y = t("matmul", a, t("transpose", b, None) if transposed else b)
    else:
        matrix = t.array(b) if transposed else t.array(b).T
        if bias is not None and bias.constant is not None and bias.shape == [len(matrix)]:
            return t.linear(a, b, matrix, t.array(bias))
        y = t.linear(a, b, matrix, None)
    return y if bias is None else t("add", y, bias)


def _embedding(t: Translation, table: Value, ids: Value, *_: Any, **__: Any) -> Value:
    t.builder.label = table.name.removesuffix(".weight") or t.builder.label
    return t.layer(layers.embedding, table, ids)


def _windows(sizes: Sequence[Any], *settings: Any) -> list[Window]:
    """`settings` are the strides, the pads and the dilations, each for all axes or for every one."""
    given: list[Any] = [
        each if isinstance(each, str) else np.broadcast_to(each, len(sizes)).tolist() for each in settings
    ]
    strides, pads, dilations = given
    if not all(isinstance(each, int) for each in (*sizes, *strides, *dilations)):
        raise ValueError("the engine needs its window to have a fixed size")
    spans = [(size - 1) * dilation * (pads == "same") for size, dilation in zip(sizes, dilations, strict=True)]
    pairs = (
        [(each // 2, each - each // 2) for each in spans] if isinstance(pads, str) else [(each, each) for each in pads]
    )
    return [Window(*each) for each in zip(sizes, strides, dilations, pairs, strict=True)]


def _with_features_last(t: Translation, x: Value, axes: int, layer: Callable[[Value], Value]) -> Value:
    batched = x.ndim == axes + 2
    y = layer(moved(t, x if batched else t("unsqueeze", x, [0]), [0, *range(2, axes + 2), 1]))
    y = moved(t, y, [0, axes + 1, *range(1, axes + 1)])
    return y if batched else t("squeeze", y, [0])


def _convolution(
    t: Translation,
    x: Value,
    weights: Value,
    bias: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    moving = _windows(weights.shape[2:], stride, pad, dilation)
    return _convolved(windows.convolution, t, x, weights, bias, moving, groups)


def _transposed_convolution(
    t: Translation,
    x: Value,
    weights: Value,
    bias: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    extra: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    plain = _windows(weights.shape[2:], stride, pad, dilation)
    ends = zip(plain, *(np.broadcast_to(each, len(plain)).tolist() for each in (pad, extra)), strict=True)
    moving = [window._replace(pads=(cut, cut - more)) for window, cut, more in ends]
    return _convolved(windows.transposed_convolution, t, x, weights, bias, moving, groups)


def _convolved(
    layer: Callable[..., int], t: Translation, x: Value, weights: Value, bias: Any, moving: list[Window], groups: int
) -> Value:
    given = moving, np.moveaxis(t.array(weights), 1, -1), None if bias is None else t.array(bias, "bias"), groups
    return _with_features_last(t, x, len(moving), lambda last: t.layer(layer, weights.layer_name, last, *given))


def _max_pool(
    axes: int,
    t: Translation,
    x: Value,
    size: Any,
    stride: Any = (),
    pad: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Value:
    return _pooled(
        t, x, windows.max_pooling, _windows(np.broadcast_to(size, axes).tolist(), stride or size, pad, dilation), ceil
    )


def _average_pool(
    axes: int,
    t: Translation,
    x: Value,
    size: Any,
    stride: Any = (),
    pad: Any = 0,
    ceil: bool = False,
    pads_count: bool = True,
) -> Value:
    pool = partial(windows.average_pooling, counts_pads=pads_count)
    return _pooled(t, x, pool, _windows(np.broadcast_to(size, axes).tolist(), stride or size, pad, 1), ceil)


def _pooled(t: Translation, x: Value, pool: Callable[..., int], moving: list[Window], ceil: bool) -> Value:
    moving = [each._replace(overhangs=ceil) for each in moving]
    return _with_features_last(t, x, len(moving), lambda last: t.layer(pool, last, moving))


def _adaptive_pool(op: str, t: Translation, x: Value, wanted: Sequence[Any]) -> Any:
    """A size that is no multiple of the result's cannot be reshaped, and so is refused."""
    y, shape = x, x.shape
    for axis, size in enumerate(wanted, x.ndim - len(wanted)):
        if size == 1:
            y = t(op, y, [axis])
        elif size != shape[axis]:
            if shape[axis] % size if isinstance(shape[axis], int) else not isinstance(size, int):
                raise ValueError("the engine has it only for windows of one size")
            y = t(
                "squeeze", t(op, t.reshaped(y, [*shape[:axis], size, -1, *shape[axis + 1 :]]), [axis + 1]), [axis + 1]
            )
        shape[axis] = size
    return [y, None] if op == "largest" else y


def _scaled(t: Translation, x: Value, gain: Value | None, offset: Value | None, trailing: int = 0) -> Value:
    for op, each in ("multiply", gain), ("add", offset):
        if each is not None:
            x = t(op, x, t("unsqueeze", each, list(range(1, trailing + 1))) if trailing else each)
    return x


def _layer_norm(
    t: Translation, x: Value, shape: Any, gain: Any = None, offset: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    return _scaled(t, t.layer(layers.normalised, x, list(range(-len(shape), 0)), eps), gain, offset)


def _group_norm(
    t: Translation, x: Value, groups: Any, gain: Any = None, offset: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    rows = t.layer(layers.normalised, t.reshaped(x, [x.shape[0], groups, -1]), [2], eps)
    return _scaled(t, t.reshaped(rows, x.shape), gain, offset, x.ndim - 2)


def _channel_norm(
    first: list[int], t: Translation, x: Value, gain: Any, offset: Any, mean: Any, variance: Any, own: bool, *rest: Any
) -> Value:
    """With `own`, it takes the statistics of x itself, over its later axes and those in `first`."""
    eps = float(rest[1])
    if own and mean is not None:
        raise ValueError("it updates its running statistics, even in eval mode")
    if own:
        return _scaled(t, t.layer(layers.normalised, x, [*first, *range(2, x.ndim)], eps), gain, offset, x.ndim - 2)
    gain = t("divide", 1.0 if gain is None else gain, t("sqrt", t("add", variance, eps)))
    return _scaled(t, x, gain, t("subtract", 0.0 if offset is None else offset, t("multiply", mean, gain)), x.ndim - 2)


def _affine(t: Translation, token: str, x: Value, _: int) -> Value:
    return Value(t.builder.add_layer("linear", ACCELERATORS[token].name, [t.number(x)], 1)[0])


def _recurrent(t: Translation, token: str, x: Value, batch_sizes: Any, states: Sequence[Value], _: Any) -> list[Value]:
    lengths = None if batch_sizes is None else _lengths(t, x, batch_sizes)
    given = [None if each is None else t.number(each) for each in (x, lengths, *states, None, None, None)]
    y, *last = map(Value, t.builder.add_layer("recurrent", ACCELERATORS[token].name, given[:5], 3))
    return [replace(y, lengths=lengths, zero_padded=True), *last[: len(t.result) - 1]]


def _pack(t: Translation, x: Value, lengths: Value) -> list[Value]:
    reason = f"at {t.builder.label}, each length must be from 1 to the number of steps, and the first ones are"
    lengths = t.require(
        lengths, t("minimum", t("subtract", lengths, 1), t("subtract", x.shape[0], lengths)), reason, lengths
    )
    total, longest = (t.reshaped(t(op, lengths, [0]), []) for op in ("sum", "largest"))
    for like, size in zip(t.result, (total, longest), strict=True):
        t.symbols[Value(like=like).shape[0]] = t.number(size)
    batch_sizes = t.reshaped(t("sum", _is_live(t, longest, lengths), [1]), [-1])
    return [Value(t.number(x), lengths=lengths), Value(t.number(batch_sizes), counts=lengths)]


def _unpack(t: Translation, data: Value, batch_sizes: Value, value: float, steps: Any) -> list[Value]:
    lengths, count = _lengths(t, data, batch_sizes), t.reshaped(Value(t.number(steps)), [1])
    y = t("slice", data, [0], count, [0], None)
    missing = t("subtract", count, t("slice", t("shape", y), [0], [1], None, None))
    y = t("pad", y, t("concatenate", 0, [0] * (data.ndim + 1), missing, [0] * data.ndim), None)
    if value or not data.zero_padded:
        live = _is_live(t, steps, lengths)
        y = t(
            "where", t("unsqueeze", live, list(range(2, data.ndim + 1))) if data.ndim > 1 else live, y, t.like(y, value)
        )
    return [y, Value(t.number(lengths))]


def _is_live(t: Translation, steps: Any, lengths: Value) -> Value:
    return t("less", t("unsqueeze", t("count_to", steps), [1]), lengths)


def _lengths(t: Translation, data: Value, batch_sizes: Value) -> Value:
    if data.lengths is None or batch_sizes.counts is None or t.number(data.lengths) != t.number(batch_sizes.counts):
        raise ValueError("its data must come from the pack_padded_sequence that gave its batch sizes")
    return data.lengths


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "linear": partial(product, transposed=True),
    "embedding": _embedding,
    **dict.fromkeys(["conv1d", "conv2d"], _convolution),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d"], _transposed_convolution),
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2)},
    **{f"avg_pool{axes}d": partial(_average_pool, axes) for axes in (1, 2)},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive_pool, "largest") for axes in (1, 2)},
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive_pool, "mean") for axes in (1, 2)},
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": partial(_channel_norm, [0]),
    "instance_norm": partial(_channel_norm, []),
    "leanlstm.affine": _affine,
    "leanlstm.recurrent": _recurrent,
    "leanlstm.pack": _pack,
    "leanlstm.unpack": _unpack,
}
