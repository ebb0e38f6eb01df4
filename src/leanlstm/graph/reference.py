"""What each operator of a graph computes, in plain NumPy. Slow, and written to be read."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from leanlstm.core import reference
from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import Affine
from leanlstm.core.network import Network
from leanlstm.core.outputs import repeated
from leanlstm.graph.structure import LOOPS, Block, Graph, Node

MOST_OPEN_STEPS = 100_000
Nudge: TypeAlias = Callable[[Array], Array]
Layers: TypeAlias = Mapping[str, Callable[..., Any]]
"""For each part, a function: of (..., taps, features) for an affine map, and of x, (h, c) and a mask for a network."""


def run(
    graph: Graph, feeds: Mapping[str, Array], layers: Layers | None = None, nudge: Nudge = np.asarray
) -> list[Array]:
    """`layers` stand in for the parts' own reference. `nudge` disturbs their outputs, and values about to be ranked."""
    values = every_value(graph, feeds, layers, nudge)
    return [values[each].astype(port.dtype) for each, port in zip(graph.body.results, graph.outputs, strict=True)]


def every_value(
    graph: Graph, feeds: Mapping[str, Array], layers: Layers | None = None, nudge: Nudge = np.asarray
) -> dict[int, Array]:
    if layers is None:
        layers = {
            name: partial(_affine, part) if isinstance(part, Affine) else partial(_network, part)
            for name, part in graph.parts.items()
        }
    values = {value: held(feeds[port.name]) for value, port in enumerate(graph.inputs)} | dict(graph.constants)

    def follow(block: Block, *arguments: Array) -> list[Array]:
        values.update(zip(block.arguments, map(np.asarray, arguments), strict=True))
        for node in block.nodes:
            inputs: list[Any] = [None if value is None else values[value] for value in node.inputs]
            made = outputs_of(node, [nudge(inputs[0]), *inputs[1:]] if node.op == "top_k" else inputs)
            values.update(zip(node.outputs, made if node.part is None else map(nudge, made), strict=True))
        return [values[value] for value in block.results]

    def outputs_of(node: Node, inputs: list[Any]) -> Sequence[Array]:
        if node.op in LOOPS:
            return (_scan if node.op == "scan" else repeat_while)(partial(follow, node.branches[0]), *inputs)
        if node.branches:
            return follow(node.branches[0 if inputs[0].item() else 1])
        if node.part is None:
            return apply(node.op, inputs, len(node.outputs))
        if node.op == "recurrent":
            return _recurrent(layers[node.part], *inputs)
        return [held(layers[node.part](_taps(0, *inputs) if node.op == "convolve" else inputs[0][..., None, :]))]

    follow(graph.body)
    return values


def held(values: Any) -> Array:
    """In one of the two types that a graph computes in."""
    array = np.asarray(values)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def apply(op: str, inputs: Sequence[Any], outputs: int = 1) -> list[Array]:
    """A plain operator."""
    with np.errstate(all="ignore"):
        found = _split(outputs, *inputs) if op == "split" else OPERATORS[op](*inputs)
    return [held(each) for each in (found if isinstance(found, list) else [found])]


def filled(state: Sequence[Array | None], shapes: Sequence[tuple[int, ...]]) -> tuple[Array, ...]:
    """As many arrays as `shapes`, with zeros for those that are absent."""
    return tuple(np.zeros(n, np.float32) if each is None else each for n, each in zip(shapes, state, strict=False))


def rows_of(taps: Array, groups: int) -> Array:
    """From (..., taps, features) to the rows that an affine map takes, in which each group's inputs lie together."""
    *lead, count, features = taps.shape
    return taps.reshape(*lead, count, groups, features // groups).swapaxes(-3, -2).reshape(*lead, count * features)


def live_steps(steps: int, lengths: Array | None, mask: Array | None) -> Array | None:
    """Flags for each step and row of a recurrent node, or None where all count."""
    return np.arange(steps)[:, None] < lengths if lengths is not None else None if mask is None else mask != 0


def _affine(affine: Affine, taps: Array) -> Array:
    return reference.apply_affine(affine, rows_of(taps, affine.groups))


def _network(network: Network, x: Array, state: Sequence[Array | None], mask: Array | None) -> Any:
    return reference.run(network, x, filled(state, network.state_shapes(x.shape[1])), mask)


def _recurrent(layer: Callable[..., Any], x: Array, lengths: Any, first_h: Any, first_c: Any, mask: Any) -> list[Array]:
    """y, h and c, which has no width for a kind without one. A row of length 0 ends in a state of zeros."""
    y, last = layer(x, (first_h, first_c), live_steps(len(x), lengths, mask))
    h, *c = (each if lengths is None else np.where(lengths[:, None] > 0, each, 0) for each in last.arrays)
    return [held(each) for each in (y, h, c[0] if c else h[..., :0])]


def _scan(body: Callable[..., list[Array]], steps: Array, count: Array, *given: Array) -> list[Array]:
    carried, sequences, rows = [*given[: count.item()]], given[count.item() :], []
    if not steps.item():  # one step on zeros shows the shapes
        shown = body(*carried, *(np.zeros(each.shape[1:], each.dtype) for each in sequences))
        return carried + [each[None][:0] for each in shown[len(carried) :]]
    for step in range(steps.item()):
        results = body(*carried, *(each[step] for each in sequences))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return carried + list(map(np.stack, zip(*rows, strict=True)))


def repeat_while(body: Callable[..., list[Any]], most: Array, *carried: Any) -> Sequence[Any]:
    for step in range(most.item()):
        if not carried[0].item():
            break
        if step == MOST_OPEN_STEPS:
            raise ValueError(f"a loop has not ended after {step} steps")
        carried = tuple(body(*carried))
    return carried


def _axes(given: Array | None) -> tuple[int, ...] | None:
    return None if given is None else tuple(given.ravel().tolist())


def _reshape(x: Array, shape: Array, literal: Array | None) -> Array:
    """Unless `literal` is given, a size of 0 is that of the same axis of x."""
    return x.reshape([x.shape[axis] if size == 0 and literal is None else size for axis, size in enumerate(shape)])


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None, steps: Array | None) -> Array:
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = at if axes is None else axes[at]
        index[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else int(steps[at]))
    return x[tuple(index)]


def _split(count: int, x: Array, axis: Array, sizes: Array | None) -> list[Array]:
    edges = np.arange(1, count) * math.ceil(x.shape[axis.item()] / count) if sizes is None else np.cumsum(sizes)[:-1]
    return np.split(x, edges, axis.item())


def _pad(mode: Any, x: Array, pads: Array, value: Array | None = None) -> Array:
    """A negative pad cuts."""
    pairs = pads.reshape(2, x.ndim).T
    kept = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pairs, strict=True))]
    options: Any = {} if value is None else {"constant_values": value.item()}
    return np.pad(kept, pairs.clip(0), mode, **options) if x.ndim else x


def _windows(x: Array, window: Array) -> Array:
    """(rows, steps, features) to (rows, windows, size, features)."""
    size, stride, dilation = window
    return sliding_window_view(x, (size - 1) * dilation + 1, axis=1)[:, ::stride, :, ::dilation].swapaxes(2, 3)


def _taps(outside: float, x: Array, window: Array, pads: Array) -> Array:
    """From (images, *axes, features) to (images, *axes, taps, features)."""
    size, stride, dilation = window.reshape(-1, 3).T
    pairs = np.pad(pads.reshape(2, -1), ((0, 0), (1, 1)))
    x = _pad("constant", _pad("constant", x, pairs.clip(0), np.array(outside)), pairs.clip(None, 0))
    view = sliding_window_view(x, ((size - 1) * dilation + 1).tolist(), tuple(range(1, x.ndim - 1)))
    view = view[tuple(slice(None, None, step) for step in (1, *stride, 1, *dilation))]
    return np.moveaxis(view, x.ndim - 1, -1).reshape(*view.shape[: x.ndim - 1], size.prod(), x.shape[-1])


def _depthwise(x: Array, window: Array, pads: Array, weights: Array, bias: Array | None) -> Array:
    """The weights are (taps, copies, features), and the outputs lie as (copies, features)."""
    taps = _taps(0, x, window, pads)
    y = np.concatenate([np.einsum("...tf,tf->...f", taps, each) for each in weights.swapaxes(0, 1)], -1)
    return y if bias is None else y + bias


def _put_at(x: Array, ids: Array, updates: Array) -> Array:
    """The last axis of `ids` has a place on the first axes of x."""
    result = np.array(x)
    result[tuple(np.moveaxis(ids, -1, 0))] = updates
    return result


def _fourier(x: Array) -> Array:
    """Along the axis before the last. That has the real part, and may have the imaginary one."""
    y = np.fft.fft(x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]])
    return np.stack([y.real, y.imag], -1)


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f" and not b.all():
        raise ValueError("it divides a whole number by zero")
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _softmax(x: Array, axis: Array) -> Array:
    powers = np.exp(x - x.max(axis.item(), keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis.item(), keepdims=True)


def _top_k(x: Array, count: Array, axis: Array, largest: Array) -> list[Array]:
    """Of equal values the first comes first, and a NaN counts as the largest."""
    ranks = np.searchsorted(np.unique(x), x)
    order = np.argsort(-ranks if largest.item() else ranks, axis.item(), kind="stable")
    places = order.take(np.arange(count.item()), axis.item())
    return [np.take_along_axis(x, places, axis.item()), places]


def _along(ids: Array, axis: Array) -> tuple[Array, ...]:
    """An index in which each id picks along the axis, at its own place on the other axes."""
    index: list[Any] = list(np.indices(ids.shape))
    index[axis.item()] = ids
    return tuple(index)


def _put_along(x: Array, ids: Array, axis: Array, updates: Array) -> Array:
    result = np.array(x)
    result[_along(ids, axis)] = updates
    return result


def _require(x: Array, checked: Array, shown: Array | None) -> Array:
    """The node's label says why a call is refused, and `shown` or else the negative number follows it."""
    if (checked < 0).any():
        raise ValueError(f"a requirement fails for {checked.min() if shown is None else shown.tolist()}")
    return x


OVER_WINDOWS: dict[str, Callable[..., Array]] = {
    "depthwise": _depthwise,
    "pool_sum": lambda *given: _taps(0, *given).sum(-2),
    "pool_largest": lambda *given: _taps(-np.inf, *given).max(-2),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **OVER_WINDOWS,
    "shape": lambda x: np.array(x.shape, np.int64),
    "size": np.size,
    "reshape": _reshape,
    "flatten": lambda x, axis: x.reshape(math.prod(x.shape[: axis.item()]), math.prod(x.shape[axis.item() :])),
    "squeeze": lambda x, axes: x.squeeze(_axes(axes)),
    "unsqueeze": lambda x, axes: np.expand_dims(x, axes.ravel().tolist()),
    "transpose": lambda x, order: x.transpose(_axes(order)),
    "expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "slice": _slice,
    "concatenate": lambda axis, *pieces: np.concatenate(pieces, axis.item()),
    "pad": partial(_pad, "constant"),
    "pad_reflect": partial(_pad, "reflect"),
    "pad_edge": partial(_pad, "edge"),
    "windows": _windows,
    "hold": lambda y, mask: repeated(np.where(mask[..., None], y, 0), mask != 0, False),
    "gather": lambda x, ids, axis: x.take(ids, axis.item()),
    "take_along": lambda x, ids, axis: x[_along(ids, axis)],
    "put_along": _put_along,
    "take_at": lambda x, ids: x[tuple(np.moveaxis(ids, -1, 0))],
    "put_at": _put_at,
    "count_to": lambda count: np.arange(count.item()),
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "atan2": np.arctan2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "log": np.log,
    "elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "erf": np.vectorize(math.erf, [float]),
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "power": np.power,
    "equal": np.equal,
    "less": np.less,
    "where": np.where,
    "to_float": lambda x: x.astype(np.float32),
    "to_int64": lambda x: x.astype(np.int64),
    "to_int32": lambda x: x.astype(np.int32),
    "sum": lambda x, axes: x.sum(_axes(axes), np.float64 if x.dtype.kind == "f" else None, keepdims=True),
    "mean": lambda x, axes: x.mean(_axes(axes), np.float64, keepdims=True),
    "largest": lambda x, axes: x.max(_axes(axes), keepdims=True),
    "product": lambda x, axes: x.prod(_axes(axes), keepdims=True),
    "running_sum": lambda x, axis: x.cumsum(axis.item(), np.float64 if x.dtype.kind == "f" else None),
    "fourier": _fourier,
    "softmax": _softmax,
    "top_k": _top_k,
    "matmul": np.matmul,
    "require": _require,
}
