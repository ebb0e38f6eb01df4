"""Keras's convolutions, pooling and other layers along one or two axes. None hands on a mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from leanlstm.formats.keras.activations import activated
from leanlstm.formats.keras.flows import Flow, Sizes, Translator, Use
from leanlstm.formats.keras.settings import UnsupportedError
from leanlstm.graph import layers, signals, windows
from leanlstm.graph.windows import Window

LAST = "channels_last"


def _require_layout(count: int, use: Use, data_format: str | None) -> None:
    use.require("data_format", data_format, LAST, None)
    if use.x.rank != count + 2:
        raise UnsupportedError(f"its input has {use.x.rank} axes, and not {count + 2}")


def _windows(count: int, use: Use, geometry: list[Sizes], padding: str, data_format: str) -> list[Window]:
    """`geometry` has the sizes, the strides and the dilations."""
    _require_layout(count, use, data_format)
    use.require("padding", padding, "valid", "causal", "same")
    found = []
    for size, stride, dilation in zip(*(np.broadcast_to(each, count).tolist() for each in geometry), strict=True):
        pads: dict[str, Any] = {"valid": (0, 0), "causal": ((size - 1) * dilation, 0), "same": "end"}
        found.append(Window(size, stride, dilation, pads[padding]))
    return found


def _cropping(window: Window) -> Window:
    """A transposed convolution gives a stride's worth for each input, and with "valid" all that its windows reach."""
    overlap = window.span - window.stride
    before = max(overlap, 0) // 2
    return window._replace(pads=(before, overlap - before) if window.pads == "end" else (0, min(overlap, 0)))


def _convolution(
    count: int,
    kind: str,
    use: Use,
    *,
    kernel_size: Sizes,
    filters: int | None = None,
    depth_multiplier: int = 1,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str = LAST,
    dilation_rate: Sizes = 1,
    groups: int = 1,
    activation: Any = None,
    use_bias: bool = True,
) -> Flow:
    moving = _windows(count, use, [kernel_size, strides, dilation_rate], padding, data_format)
    g, x, kernel = use.g, use.real, use.weight()
    if kind in ("Depthwise", "Separable"):
        groups, kernel = kernel.shape[-2], kernel.reshape(*kernel.shape[:-2], 1, -1)
    if kind == "Separable":
        x = windows.convolution(g, f"{use.name}/depthwise", x, moving, np.moveaxis(kernel, -1, 0), None, groups)
        moving, groups, kernel = [Window(1, 1, 1, (0, 0))] * count, 1, use.weight()
    layer, moving = (
        (windows.transposed_convolution, list(map(_cropping, moving)))
        if kind == "Transpose"
        else (windows.convolution, moving)
    )
    y = layer(g, use.name, x, moving, np.moveaxis(kernel, -1, 0), use.weight() if use_bias else None, groups)
    return Flow(activated(use, y, activation), count + 2)


def _pooling(
    count: int,
    pool: Callable[..., int],
    use: Use,
    *,
    pool_size: Sizes,
    strides: Sizes,
    padding: str = "valid",
    data_format: str = LAST,
) -> Flow:
    return Flow(pool(use.g, use.real, _windows(count, use, [pool_size, strides, 1], padding, data_format)), count + 2)


def _global_pooling(count: int, op: str, use: Use, *, data_format: str = LAST, keepdims: bool = False) -> Flow:
    _require_layout(count, use, data_format)
    g, x, axes = use.g, use.real, list(range(1, count + 1))
    if use.mask is None:
        pooled = g(op, x, axes)
    else:
        live = g("unsqueeze", use.flags(use.mask, 2), [2])
        weights, x = g("to_float", live), g("where", live, x, 0.0)
        if use.mask.dtype != "bool" and use.version.release < (3, 15):  # a mask of numbers weighs the steps
            weights = g("unsqueeze", g.cast(use.mask, "float32").value, [2])
            x = g("multiply", x, weights)
        pooled = g("divide", g("sum", x, axes), g("sum", weights, axes))
    return Flow(pooled, count + 2) if keepdims else Flow(g("squeeze", pooled, axes), 2)


def _zero_padding(count: int, use: Use, *, padding: Sizes, data_format: str | None = None) -> Flow:
    _require_layout(count, use, data_format)
    pads = np.pad(np.reshape(padding, (count, 2)), ((1, 1), (0, 0))).T.ravel()
    return Flow(use.g("pad", use.real, pads, None), count + 2)


def _crop(count: int, use: Use, *, cropping: Sizes, data_format: str | None = None) -> Flow:
    _require_layout(count, use, data_format)
    starts, cuts = np.reshape(cropping, (count, 2)).T.tolist()
    ends = [-each or layers.LAST for each in cuts]
    return Flow(use.g("slice", use.real, starts, ends, list(range(1, count + 1)), None), count + 2)


def _upsampling(
    count: int, use: Use, *, size: Sizes, data_format: str | None = None, interpolation: str = "nearest"
) -> Flow:
    _require_layout(count, use, data_format)
    use.require("interpolation", interpolation, "nearest")
    x = use.real
    for axis, copies in enumerate(np.broadcast_to(size, count).tolist(), 1):
        x = signals.repeated(use.g, x, axis, copies)
    return Flow(x, count + 2)


def _layers(count: int) -> dict[str, Translator]:
    return {
        f"Conv{count}D": partial(_convolution, count, ""),
        f"Conv{count}DTranspose": partial(_convolution, count, "Transpose"),
        **{f"{kind}Conv{count}D": partial(_convolution, count, kind) for kind in ("Depthwise", "Separable")},
        f"MaxPooling{count}D": partial(_pooling, count, windows.max_pooling),
        f"AveragePooling{count}D": partial(_pooling, count, windows.average_pooling),
        f"GlobalMaxPooling{count}D": partial(_global_pooling, count, "largest"),
        f"GlobalAveragePooling{count}D": partial(_global_pooling, count, "mean"),
        f"ZeroPadding{count}D": partial(_zero_padding, count),
        f"Cropping{count}D": partial(_crop, count),
        f"UpSampling{count}D": partial(_upsampling, count),
    }


CONVOLUTIONS = _layers(1) | _layers(2)
