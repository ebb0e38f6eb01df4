"""Convolutions and pooling along one or two axes, in a graph's operators. Values are (images, *axes, features)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leanlstm.core import Affine, LinearMap
from leanlstm.core.arrays import Array
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.layers import LAST, sizes

LEAST_FOR_A_MAP = 8  # outputs of each feature; fewer would leave most of a vector idle


class Window(NamedTuple):
    """How a convolution or a pooling moves along one axis.

    `pads` are before and after it. Or they keep its length over the stride, with an odd one at the "end" or "start".
    With `overhangs`, a last window may reach beyond the pads.
    """

    size: int
    stride: int
    dilation: int
    pads: tuple[int, int] | str
    overhangs: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def convolution(
    g: GraphBuilder, name: str, x: int, windows: Sequence[Window], weights: Array, bias: Array | None, groups: int
) -> int:
    """`weights` are (outputs, *sizes, a group's features). Their matrix becomes the part `name`."""
    y, is_split = _convolved(g, name, x, windows, weights, bias, groups)
    return g("reshape", y, [*[0] * (len(windows) + 1), len(weights)], None) if is_split else y


def _convolved(
    g: GraphBuilder, name: str, x: int, windows: Sequence[Window], weights: Array, bias: Array | None, groups: int
) -> tuple[int, bool]:
    """And whether its features are split into two axes, the groups and their outputs."""
    geometry, rank = _geometry(g, x, windows), len(windows) + 1
    if groups < 1 or len(weights) % groups or not weights.size:
        raise ValueError(f"weights of shape {weights.shape} do not make {groups} groups")
    copies = len(weights) // groups
    if weights.shape[-1] > 1 or copies >= (LEAST_FOR_A_MAP if groups > 1 else 2):
        part = Affine(LinearMap.of(weights.reshape(len(weights), -1)), bias, groups=groups)
        return g.add_affine(name, part, x, *geometry), False
    added = None if bias is None else bias.reshape(groups, copies).T.ravel()
    y = g("depthwise", x, *geometry, weights.reshape(groups, copies, -1).T, added)
    if copies == 1:
        return y, False
    return g("transpose", g("reshape", y, [*[0] * rank, copies, groups], None), [*range(rank), rank + 1, rank]), True


def transposed_convolution(
    g: GraphBuilder, name: str, x: int, windows: Sequence[Window], weights: Array, bias: Array | None, groups: int
) -> int:
    """`weights` are (features, *sizes, a group's outputs), and the pads are cut off the result.

    It is a plain convolution that gives all the pixels between two inputs at once, and so multiplies no zeros.
    """
    count, plain, cuts = len(windows), [], []
    for axis, window in enumerate(windows, 1):
        weights, own, cut = _by_phase(weights, 2 * axis - 1, window)
        plain.append(own)
        cuts.append(cut)
    strides, own_outputs = [each.stride for each in windows], weights.shape[-1]
    # From (groups, features, taps and phases of each axis, outputs) to (groups, phases, outputs, taps, features).
    order = [0, *range(3, 2 * count + 2, 2), -1, *range(2, 2 * count + 2, 2), 1]
    filters = weights.reshape(groups, -1, *weights.shape[1:]).transpose(order)
    added = None if bias is None else np.tile(bias.reshape(groups, 1, -1), (1, math.prod(strides), 1)).ravel()
    filters = filters.reshape(-1, *filters.shape[count + 2 :])
    if math.prod(strides) == 1:
        return convolution(g, name, x, plain, filters, added, groups)
    y, _ = _convolved(g, name, x, plain, filters, added, groups)
    shape = g(
        "concatenate", g.constant(0), g("multiply", sizes(g, y, 0, count + 1), [1, *strides]), [groups * own_outputs]
    )
    y = g("reshape", y, [*[0] * (count + 1), groups, *strides, own_outputs], None)
    between = [at for axis in range(1, count + 1) for at in (axis, count + 1 + axis)]
    y = g("reshape", g("transpose", y, [0, *between, count + 1, 2 * count + 2]), shape, [1])
    return g(
        "slice", y, [first for first, _ in cuts], [-last or LAST for _, last in cuts], [*range(1, count + 1)], None
    )


def _by_phase(weights: Array, axis: int, window: Window) -> tuple[Array, Window, tuple[int, int]]:
    """Splits that axis into the taps of a plain window, and the pixels that each gives. With what is then to be cut."""
    _require_sound(window)
    assert not isinstance(window.pads, str)
    stride, (before, after), span = window.stride, window.pads, window.span
    if stride == 1:
        pads = span - 1 - before, span - 1 - after
        return np.expand_dims(np.flip(weights, axis), axis + 1), window._replace(pads=pads), (0, 0)
    taps = -(-span // stride)
    shift = -before % stride if -before % stride + span <= taps * stride else 0  # so that less needs cutting
    spread = np.zeros((*weights.shape[:axis], taps * stride, *weights.shape[axis + 1 :]), weights.dtype)
    np.moveaxis(spread, axis, 0)[shift : shift + span : window.dilation] = np.moveaxis(weights, axis, 0)
    spread = np.flip(spread.reshape(*weights.shape[:axis], taps, stride, *weights.shape[axis + 1 :]), axis)
    first, beyond = before + shift, span + shift - stride - after
    return (
        spread,
        Window(taps, 1, 1, (taps - 1 - first // stride, -(-beyond // stride))),
        (first % stride, -beyond % stride),
    )


def max_pooling(g: GraphBuilder, x: int, windows: Sequence[Window]) -> int:
    return g("pool_largest", x, *_geometry(g, x, windows))


def average_pooling(g: GraphBuilder, x: int, windows: Sequence[Window], *, counts_pads: bool = False) -> int:
    window, pads = _geometry(g, x, windows)
    total = g("pool_sum", x, window, pads)
    if all(not each.overhangs and (counts_pads or each.pads == (0, 0)) for each in windows):
        return g("divide", total, float(math.prod(each.size for each in windows)))
    shape = sizes(g, x, 1, len(windows) + 1)
    if counts_pads:  # but not what hangs over them
        counted = _geometry(g, x, [each._replace(overhangs=False) for each in windows])[1]
        shape = g("add", shape, g("reshape", g("sum", g("reshape", counted, [2, -1], None), [0]), [-1], None))
        pads = g("subtract", pads, counted)
    return g(
        "divide", total, g("pool_sum", g("expand", 1.0, g("concatenate", g.constant(0), [1], shape, [1])), window, pads)
    )


def _geometry(g: GraphBuilder, x: int, windows: Sequence[Window]) -> tuple[int, int]:
    """As the operators take it."""
    if len(windows) not in (1, 2):
        raise ValueError("the engine has windows along one or two axes")
    pairs = [g("unsqueeze", _pads(g, x, axis, each), [1]) for axis, each in enumerate(windows, 1)]
    return g.constant([each[:3] for each in windows]), g("reshape", g("concatenate", g.constant(1), *pairs), [-1], None)


def _pads(g: GraphBuilder, x: int, axis: int, window: Window) -> int:
    _require_sound(window)
    if not (isinstance(window.pads, str) or window.overhangs):
        return g.constant(list(window.pads))
    if isinstance(window.pads, str) and window.stride == 1:
        pads = [(window.span - 1) // 2, window.span // 2]
        return g.constant(pads if window.pads == "end" else pads[::-1])
    steps, stride = sizes(g, x, axis, axis + 1), [window.stride]

    def rounded_down(place: int) -> int:
        return g("multiply", g("divide", place, stride), stride)

    if isinstance(window.pads, str):
        total = g(
            "maximum", g("subtract", g("add", rounded_down(g("subtract", steps, [1])), [window.span]), steps), [0]
        )
        return g("divide", g("add", total, [0, 1] if window.pads == "end" else [1, 0]), [2])
    # The last window starts before the pads at the end.
    before, after = window.pads
    last = rounded_down(g("add", steps, [before + min(after - window.span + window.stride, 0) - 1]))
    return g("concatenate", g.constant(0), [before], g("subtract", g("add", last, [window.span - before]), steps))


def _require_sound(window: Window) -> None:
    if min(window[:3]) < 1:
        raise ValueError(f"its window has a size, stride and dilation of {window[:3]}")
