"""The shapes of an operator's outputs, as far as they follow from those of its inputs.

An operator needs no rule here. Without one its shapes are unknown, and the passes leave alone what rests on them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, TypeAlias

from leanlstm.core.network import Network, Part
from leanlstm.graph.structure import Node

MOST_AXES = 8
Size: TypeAlias = int | str | None
"""A number, the name of an open size, or None where nothing is known."""
Shape: TypeAlias = tuple[Size, ...] | None


def shapes_of(node: Node, inputs: Sequence[Any], part: Part | None) -> list[Shape]:
    """Each of `inputs` is None, or has a `shape` and a `constant`."""
    # A rule fails on a shape or a constant that is unknown, and on a node that no call could run.
    with suppress(TypeError, AttributeError, LookupError, ValueError, ZeroDivisionError):
        if part is not None:
            if isinstance(part, Network):
                steps, rows, *_ = inputs[0].shape or (None, None)
                (cells, _, h_width), *c = part.state_shapes(1)
                return [(steps, rows, part.outputs), (cells, rows, h_width), (cells, rows, c[0][2] if c else 0)]
            return [(*(_over_windows(*inputs) if inputs[1:] else inputs[0].shape)[:-1], part.map.outputs)]
        if node.op == "split":
            return _split(len(node.outputs), *inputs)
        return [tuple(RULES[node.op](*inputs))] * len(node.outputs)
    return [None] * len(node.outputs)


def numbers_of(node: Node, inputs: Sequence[Any]) -> Shape:
    """Those of its output, where that is made of sizes."""
    with suppress(TypeError, AttributeError, LookupError, ValueError):
        return tuple(NUMBERS[node.op](*inputs))
    return None


def common(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def order_of(x: Any, order: Any) -> list[int]:
    """Of a transposition. Raises one of the errors above if it is not known."""
    return list(range(len(x.shape)))[::-1] if order is None else _axes(order, len(order.constant))


def _axes(given: Any, rank: int) -> list[int]:
    return [axis % rank for axis in given.constant.ravel().tolist()]


def _with(x: Any, axes: Sequence[int], size: Size) -> list[Size]:
    return [size if axis in axes else each for axis, each in enumerate(x.shape)]


def _broadcast(*shapes: Sequence[Size]) -> list[Size]:
    """An open size may be 1, and so gives way to any other."""
    columns = [set(sizes) - {1} or {1} for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    fixed = [{size for size in sizes if isinstance(size, int)} or sizes for sizes in columns]
    return [sizes.pop() if len(sizes) == 1 else None for sizes in fixed][::-1]


def _vector(x: Any) -> list[Size]:
    """What is known of each of its numbers."""
    (count,) = x.shape
    if count > MOST_AXES:
        raise ValueError("they are no sizes")
    return list(x.numbers or [None] * count)


def _reshape(x: Any, shape: Any, literal: Any) -> list[Size]:
    own, sizes = dict(enumerate(x.shape or ())), _vector(shape)
    if not literal:  # an open size may be 0 too
        sizes = [own.get(at) if n == 0 else None if isinstance(n, str) else n for at, n in enumerate(sizes)]
    return [None if size == -1 else size for size in sizes]


def _flatten(x: Any, axis: Any) -> list[Size]:
    sides = (x.shape or [None])[: axis.constant.item()], (x.shape or [None])[axis.constant.item() :]
    return [side[0] if x.shape and len(side) == 1 else None for side in sides]


def _split(count: int, x: Any, axis: Any, sizes: Any) -> list[Shape]:
    (at,) = _axes(axis, len(x.shape))
    is_even = isinstance(x.shape[at], int) and x.shape[at] % count == 0
    pieces = [x.shape[at] // count if is_even else None] * count if sizes is None else sizes.numbers or [None] * count
    return [tuple(_with(x, [at], size)) for size, _ in zip(pieces, range(count), strict=True)]


def _unsqueeze(x: Any, axes: Any) -> list[Size]:
    rank, sizes = len(x.shape) + axes.constant.size, iter(x.shape)
    return [1 if axis in _axes(axes, rank) else next(sizes, None) for axis in range(rank)]


def _slice(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> list[Size]:
    shape = list(x.shape)
    for at, axis in enumerate(range(starts.shape[0]) if axes is None else _axes(axes, len(shape))):
        size, shape[axis] = shape[axis], None
        if isinstance(size, int) and steps is None and starts.constant is not None and ends.constant is not None:
            shape[axis] = len(range(size)[starts.constant[at] : ends.constant[at]])
    return shape


def _over_windows(x: Any, window: Any, *_: Any) -> list[Size]:
    return [x.shape[0] if x.shape else None, *[None] * (window.constant.size // 3 + 1)]


def _concatenate(axis: Any, *pieces: Any) -> list[Size]:
    (at,) = _axes(axis, len(pieces[0].shape))
    sizes = [each.shape[at] for each in pieces]
    return _with(pieces[0], [at], sum(sizes) if all(isinstance(size, int) for size in sizes) else None)


def _pad(x: Any, pads: Any, *_: Any) -> list[Size]:
    changed = range(len(x.shape)) if pads.constant is None else pads.constant.reshape(2, -1).any(0).nonzero()[0]
    return _with(x, list(changed), None)


def _gather(x: Any, ids: Any, axis: Any) -> list[Size]:
    (at,) = _axes(axis, len(x.shape))
    return [*x.shape[:at], *ids.shape, *x.shape[at + 1 :]]


def _reduced(x: Any, axes: Any) -> list[Size]:
    return _with(x, range(len(x.shape)) if axes is None else _axes(axes, len(x.shape)), 1)


def _matmul(a: Any, b: Any) -> list[Size]:
    return [*_broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]]


UNARY = "sigmoid tanh exp sqrt log erf elu sin cos floor to_float to_int64 to_int32"
BROADCAST = "add subtract multiply divide maximum minimum leaky_relu atan2 power equal less where"
ELEMENTWISE = frozenset(f"{UNARY} {BROADCAST}".split())
UNCHANGED = f"{UNARY} softmax hold put_along require put_at running_sum"
RULES: dict[str, Callable[..., Sequence[Size]]] = {
    **dict.fromkeys(UNCHANGED.split(), lambda x, *_: x.shape),
    **dict.fromkeys(BROADCAST.split(), lambda *given: _broadcast(*(each.shape for each in given))),
    **dict.fromkeys(["sum", "mean", "largest", "product"], _reduced),
    **dict.fromkeys(["pad", "pad_reflect", "pad_edge"], _pad),
    **dict.fromkeys(["depthwise", "pool_sum", "pool_largest"], _over_windows),
    "take_at": lambda x, ids: [*ids.shape[:-1], *x.shape[int(ids.shape[-1]) :]],
    "fourier": lambda x: [*x.shape[:-1], 2],
    "shape": lambda x: [None if x.shape is None else len(x.shape)],
    "size": lambda x: [],
    "count_to": lambda count: [size if isinstance(size, str) else None for size in count.numbers or [None]],
    "reshape": _reshape,
    "flatten": _flatten,
    "squeeze": lambda x, axes: [size for at, size in enumerate(x.shape) if at not in _axes(axes, len(x.shape))],
    "unsqueeze": _unsqueeze,
    "transpose": lambda x, order: [x.shape[axis] if x.shape else None for axis in order_of(x, order)],
    "expand": lambda x, shape: _broadcast(x.shape, _vector(shape)),
    "slice": _slice,
    "top_k": lambda x, count, axis, largest: _with(x, _axes(axis, len(x.shape)), None),
    "concatenate": _concatenate,
    "windows": lambda x, window: [x.shape[0], None, int(window.constant[0]), x.shape[2]],
    "gather": _gather,
    "take_along": lambda x, ids, axis: ids.shape,
    "matmul": _matmul,
}
NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["unsqueeze", "squeeze", "reshape", "require"], lambda x, *_: x.numbers),
    "to_int32": lambda x: [None if isinstance(n, int) and abs(n) >= 2**31 else n for n in x.numbers],
    "shape": lambda x: x.shape,
    "concatenate": lambda _, *pieces: [n for each in pieces for n in _vector(each)],
    "gather": lambda x, ids, _: [_vector(x)[at] for at in ids.numbers],
    "slice": lambda x, starts, ends, _, steps: None if steps else _vector(x)[starts.numbers[0] : ends.numbers[0]],
}
