"""Resampling, overlapping and Fourier transforms."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from leanlstm.formats.onnx.translations.node import Translation, Translator
from leanlstm.graph import layers, signals


def _resize(t: Translation) -> int:
    """Axis by axis. One whose size stays is left alone once the shapes are known."""
    g, is_old = t.builder, t.opset < 11
    mode, rounding = (
        t.attribute("mode", "nearest"),
        t.attribute("nearest_mode", "floor" if is_old else "round_prefer_floor"),
    )
    coordinates = t.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    source = _SOURCES[coordinates]
    for key in ("cubic_coeff_a", "extrapolation_value", "exclude_outside"):  # none matters in these modes
        t.attribute(key)
    if mode not in ("nearest", "linear") or t.attribute("antialias", 0) or not g.is_real(t[0]):
        raise ValueError("the engine has only the modes nearest and linear, for float32 and without antialias")
    if t.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise ValueError("the engine keeps no aspect ratio")
    scales = (
        g.constant(np.float32(t.attribute("scales"))) if "scales" in t.attributes else t.optional(1 if is_old else 2)
    )
    wanted, axes = t.optional(3), t.attribute("axes")
    count = g.shape(scales if wanted is None and scales is not None else t[3])[0]
    rank, x = count if axes is None and isinstance(count, int) else g.rank(t[0]), t[0]
    for at, axis in enumerate(each % rank for each in axes or range(rank)):
        given = t("slice", scales if wanted is None else t("to_float", wanted), [at], [at + 1], None, None)
        copies = (wanted is None and g.values[given].scalar) or 0.0
        if copies >= 1 and copies.is_integer() and mode == "nearest" and (coordinates, rounding) in _REPEATING:
            x = t.layer(signals.repeated, x, axis, int(copies))
            continue
        before = t("to_float", t.layer(layers.sizes, x, axis, axis + 1))
        scale, after = (
            (given, t("floor", t("multiply", before, given))) if wanted is None else (t("divide", given, before), given)
        )

        def resized(x: int = x, axis: int = axis, sizes: tuple[int, ...] = (before, after, scale)) -> list[int]:
            places = source(t, t("to_float", t("count_to", t("to_int64", sizes[1]))), *sizes)
            if mode == "linear":
                return [t.layer(signals.interpolated, x, axis, rank, places)]
            return [t.layer(signals.nearest, x, axis, _ROUNDINGS[rounding](t, places))]

        (x,) = g.branch(t("equal", scale, 1.0), partial(list, [x]), resized)
    return x


def _half_pixel(t: Translation, places: int, _: int, __: int, scale: int) -> int:
    return t("subtract", t("divide", t("add", places, 0.5), scale), 0.5)


def _corners(t: Translation, places: int, before: int, after: int, _: int) -> int:
    return t("divide", t("multiply", places, t("subtract", before, 1.0)), t("maximum", t("subtract", after, 1.0), 1.0))


_SOURCES: dict[str, Callable[..., int]] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda t, at, before, after, scale: t(
        "where", t("less", 1.0, after), _half_pixel(t, at, before, after, scale), 0.0
    ),
    "asymmetric": lambda t, places, _, __, scale: t("divide", places, scale),
    "align_corners": _corners,
}
_REPEATING = {  # at a whole scale
    ("asymmetric", "floor"),
    *product(["half_pixel", "pytorch_half_pixel"], ["round_prefer_floor", "round_prefer_ceil"]),
}
_ROUNDINGS: dict[str, Callable[[Translation, int], int]] = {
    "floor": lambda t, x: t("floor", x),
    "ceil": lambda t, x: t.layer(layers.ceiling, x),
    "round_prefer_floor": lambda t, x: t.layer(layers.ceiling, t("subtract", x, 0.5)),
    "round_prefer_ceil": lambda t, x: t("floor", t("add", x, 0.5)),
}


def _columns_to_image(t: Translation) -> int:
    block = t.fixed(t[2], "block_shape").tolist()
    count = len(block)
    strides, pads, dilations = map(
        t.attribute, ("strides", "pads", "dilations"), ([1] * count, [0] * 2 * count, [1] * count)
    )
    if max(dilations) > 1:
        raise ValueError("the engine has it only without dilations")
    return t.layer(signals.folded, t[0], t[1], list(zip(block, strides, pads, pads[count:], strict=False)))


def _short_time_fourier(t: Translation) -> int:
    if (window := t.optional(2)) is None:
        window = t.builder.constant(np.ones(t.fixed(t[3], "frame_length").item(), np.float32))
    x = t("unsqueeze", t[0], [2]) if t.builder.rank(t[0]) == 2 else t[0]
    return t.layer(signals.short_time_fourier, x, window, t[1], one_sided=bool(t.attribute("onesided", 1)))


def _fourier(t: Translation) -> int:
    axis = t.attribute("axis", 1 if t.opset < 20 else -2) if t.optional(2) is None else t.fixed(t[2], "axis").item()
    one_sided, inverse, order = t.attribute("onesided", 0), t.attribute("inverse", 0), None
    if axis != -2:
        order = list(range(t.builder.rank(t[0])))
        order[axis], order[-2] = order[-2], order[axis]
    x = t[0] if order is None else t("transpose", t[0], order)
    length = None if t.optional(1) is None else t("reshape", t[1], [1], None)
    if inverse and one_sided:
        usual = t("multiply", t("subtract", t.layer(layers.sizes, x, -2, -1), [1]), [2])
        y = t("unsqueeze", t.layer(signals.real_signal, x, usual if length is None else length), [-1])
    else:
        x = x if length is None else t.layer(signals.fitted, x, -2, length)
        y = t.layer(signals.inverse_fourier, x) if inverse else t.layer(signals.fourier, x, one_sided=bool(one_sided))
    return y if order is None else t("transpose", y, order)


TRANSLATIONS: dict[str, Translator] = {
    "Resize": _resize,
    "Upsample": _resize,
    "Col2Im": _columns_to_image,
    "STFT": _short_time_fourier,
    "DFT": _fourier,
}
