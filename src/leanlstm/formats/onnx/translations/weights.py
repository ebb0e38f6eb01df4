"""The operators of layers: those with weights, norms and pooling."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from leanlstm.core import Affine
from leanlstm.formats.onnx.translations.node import Translation, Translator
from leanlstm.graph import layers, windows
from leanlstm.graph.einsum import einsum
from leanlstm.graph.windows import Window

SAME = {"SAME_UPPER": "end", "SAME_LOWER": "start"}


def _layer_norm(t: Translation) -> int:
    if t.attribute("stash_type", 1) != 1:
        raise ValueError("the engine has its sums only in float32")
    rows = layers.normalised(t.builder, t("flatten", t[0], t.number("axis", -1)), [1], t.attribute("epsilon", 1e-5))
    scaled = t("multiply", t.shaped_like(rows), t[1])
    return scaled if t.optional(2) is None else t("add", scaled, t[2])


def _instance_norm(t: Translation) -> int:
    rows = layers.normalised(t.builder, t("reshape", t[0], [0, 0, -1], None), [2], t.attribute("epsilon", 1e-5))
    return t.shaped_like(t("add", t("multiply", rows, t("unsqueeze", t[1], [1])), t("unsqueeze", t[2], [1])))


def _batch_norm(t: Translation) -> int:
    t.attribute("momentum")
    if t.attribute("training_mode", 0) or not t.attribute("spatial", 1):
        raise ValueError("the engine has it only for inference, by channel")
    gain = t("divide", t[1], t("sqrt", t("add", t[4], t.number("epsilon", 1e-5))))
    offset = t("subtract", t[2], t("multiply", t[3], gain))
    # With the axes reversed, the channels are the last but one, whatever the rank.
    scaled = t("multiply", t("transpose", t[0], None), t("unsqueeze", gain, [1]))
    return t("transpose", t("add", scaled, t("unsqueeze", offset, [1])), None)


def _matmul(t: Translation) -> int:
    matrix = t.builder.constants.get(t[1])
    return (
        t.layer(layers.linear, t.name, t[0], matrix.T, None)
        if matrix is not None and matrix.ndim == 2
        else t("matmul", t[0], t[1])
    )


def _gemm(t: Translation) -> int:
    a, b = (
        t("transpose", t[at], None) if t.attribute(key, 0) else t[at] for at, key in enumerate(["transA", "transB"])
    )
    alpha, beta = t.attribute("alpha", 1.0), t.attribute("beta", 1.0)
    c = None if t.optional(2) is None or not beta else t[2] if beta == 1 else t("multiply", t[2], beta)
    if (matrix := t.builder.constants.get(b)) is None:
        product = t("multiply", t("matmul", a, b), alpha)
    elif c in t.builder.constants and (bias := t.fixed(c, "bias")).shape == matrix.shape[1:]:
        return t.layer(layers.linear, t.name, a, alpha * matrix.T, bias)
    else:
        product = t.layer(layers.linear, t.name, a, alpha * matrix.T, None)
    return product if c is None else t("add", product, c)


def _windows(t: Translation, sizes: Sequence[int]) -> list[Window]:
    count, overhangs = len(sizes), bool(t.attribute("ceil_mode", 0))
    strides, dilations = (t.attribute(key, [1] * count) for key in ("strides", "dilations"))
    pads, automatic = t.attribute("pads", [0] * 2 * count), t.attribute("auto_pad", "NOTSET")
    if automatic != "NOTSET" and (any(pads) or automatic not in ("VALID", *SAME)):
        raise ValueError("it has both pads and auto_pad, or an unknown auto_pad")
    pairs = [SAME.get(automatic) or (pads[at], pads[count + at]) for at in range(count)]
    return [Window(*each, overhangs) for each in zip(sizes, strides, dilations, pairs, strict=True)]


def _with_features_last(t: Translation, count: int, layer: Callable[[int], int]) -> int:
    y = layer(t("transpose", t[0], [0, *range(2, count + 2), 1]))
    return t("transpose", y, [0, count + 1, *range(1, count + 1)])


def _convolution(t: Translation, *, transposed: bool = False) -> int:
    weights, bias = t.fixed(t[1], "weights"), None if t.optional(2) is None else t.fixed(t[2], "bias")
    t.attribute("kernel_shape")
    moving, groups, weights = _windows(t, weights.shape[2:]), t.attribute("group", 1), np.moveaxis(weights, 1, -1)
    if transposed:
        moving = list(map(_cropping, moving, t.attribute("output_padding", [0] * len(moving))))
    elif isinstance(t.stored, Affine) and t.stored.groups < groups:  # the second release saved it as one dense matrix
        own = np.eye(groups, dtype=weights.dtype).repeat(len(weights) // groups, axis=0)
        weights, groups = np.einsum("og,o...i->o...gi", own, weights).reshape(*weights.shape[:-1], -1), 1
    layer = windows.transposed_convolution if transposed else windows.convolution
    return _with_features_last(t, len(moving), lambda x: t.layer(layer, t.name, x, moving, weights, bias, groups))


def _cropping(window: Window, extra: int) -> Window:
    """Of a transposed convolution, with its output_padding."""
    if not isinstance(window.pads, str):
        return window._replace(pads=(window.pads[0], window.pads[1] - extra))
    if (total := window.span + extra - window.stride) < 0:
        raise ValueError("with auto_pad, its stride must be no longer than its window")
    before = (total + (window.pads == "start")) // 2
    return window._replace(pads=(before, total - before - extra))


def _pooling(t: Translation, pool: Callable[..., int], **options: bool) -> int:
    t.attribute("storage_order")  # of the indices, which we do not give
    moving = _windows(t, t.attribute("kernel_shape"))
    return _with_features_last(t, len(moving), lambda x: t.layer(pool, x, moving, **options))


TRANSLATIONS: dict[str, Translator] = {
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": partial(_convolution, transposed=True),
    "MaxPool": partial(_pooling, pool=windows.max_pooling),
    "AveragePool": lambda t: _pooling(
        t, windows.average_pooling, counts_pads=bool(t.attribute("count_include_pad", 0))
    ),
    "Einsum": lambda t: t.layer(einsum, t.name, t.attribute("equation"), t.inputs),
}
