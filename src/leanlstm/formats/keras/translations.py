"""Keras's layers of one input, in a graph's operators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.core import Network
from leanlstm.formats.keras.flows import Flow, Translator, Use
from leanlstm.formats.keras.settings import HARD_SIGMOID_SLOPES, UnsupportedError, activation_name
from leanlstm.graph import layers

Sizes = int | list[int]
MASKED_LOGIT = -1e9


def axes_of(axis: Sizes, rank: int) -> list[int]:
    return sorted(each % rank for each in np.ravel(axis).tolist())


def recurrent(use: Use, network: Network, options: dict[str, Any]) -> list[Flow]:
    """The state, as it is passed and returned, has each cell's h and then its c."""
    g, count, both = use.g, len(network.kind.state), len(network.layers[0]) > 1
    cells = range(sum(map(len, network.layers)))
    if use.x.rank != 3 or (use.state and [each.rank for each in use.state] != [2] * count * len(cells)):
        raise UnsupportedError("its input must have three axes, and its initial_state one matrix for each state")
    g.parts.setdefault(use.name, replace(network, repeats_output=False, processing_order=False))
    # A constant of one row serves every row.
    rows = g("concatenate", g.constant(0), g("slice", g("shape", use.real), [0], [1], None, None), [1])
    first = [g.cast(each, "float32").value for each in use.state]
    first = [g("unsqueeze", g("expand", each, rows) if each in g.constants else each, [0]) for each in first]
    state = [g("concatenate", g.constant(0), *first[at::count]) if first and at < count else None for at in range(2)]
    mask = None if use.mask is None else g("transpose", use.flags(use.mask, 2), None)
    y, *last = g.add_layer("recurrent", use.name, [g("transpose", use.real, [1, 0, 2]), None, *state, mask], 3)

    def flipped(x: int) -> int:
        return g("slice", x, [-1], [-(2**62)], [0], [-1])

    if network.processing_order:
        y, mask = flipped(y), None if mask is None else flipped(mask)
    if mask is not None and network.repeats_output:
        y = g("hold", y, mask)
    elif mask is not None and both and use.version.is_standalone:  # it has no zero_output_for_mask
        forward, backward = g.add_several("split", [y, g.constant(2), None], 2)
        backward = flipped(g("hold", flipped(backward), flipped(mask)))
        y = g("concatenate", g.constant(2), g("hold", forward, mask), backward)
    states = [Flow(g("gather", each, g.constant(at), g.constant(0)), 2) for at in cells for each in last[:count]]
    if options.get("return_sequences"):
        output = Flow(g("transpose", y, [1, 0, 2]), 3, past_steps(use))
    elif both:
        value = g("concatenate", g.constant(-1), states[0].value, states[count].value)
        if mask is not None and first:  # a row without a live step keeps its state, and puts out zeros
            value = g("where", g("transpose", g("largest", mask, [0]), None), value, 0.0)
        output = Flow(value, 2)
    else:
        output = Flow(g("gather", y, g.constant(-1), g.constant(0)), 2)
    return [output, *states] if options.get("return_state") else [output]


def past_steps(use: Use) -> Flow | None:
    """The mask after a recurrent layer or a TimeDistributed, at which Keras 3.16 ends it."""
    return use.x.mask if use.version.release < (3, 16) else None


def _activated(use: Use, x: int, activation: Any) -> int:
    g = use.g
    functions: dict[str, Callable[[], int]] = {
        "linear": lambda: x,
        "relu": lambda: g("maximum", x, 0.0),
        "sigmoid": lambda: g("sigmoid", x),
        "tanh": lambda: g("tanh", x),
        "exponential": lambda: g("exp", x),
        "softmax": lambda: g("softmax", x, g.constant(-1)),
        "log_softmax": lambda: layers.log_softmax(g, x, -1),
        "leaky_relu": lambda: layers.leaky_relu(g, x, g.constant(0.2)),
        "hard_sigmoid": lambda: layers.hard_sigmoid(g, x, HARD_SIGMOID_SLOPES[use.version.major], 0.5),
        "elu": lambda: layers.elu(g, x, 1.0),
        "gelu": lambda: layers.gelu(g, x),
        "softplus": lambda: layers.softplus(g, x),
        "silu": lambda: g("multiply", x, g("sigmoid", x)),
        "swish": lambda: g("multiply", x, g("sigmoid", x)),
    }
    try:
        return functions[activation_name(activation, functions)]()
    except UnsupportedError as reason:
        use.obstacles.append(str(reason))
        return x


def _dense(use: Use, *, units: int, activation: Any = None, use_bias: bool = True) -> Flow:
    y = use.linear(use.real, use.weight().T, use.weight() if use_bias else None)
    return use.keeping(_activated(use, y, activation))


def _embedding(use: Use, *, output_dim: int, mask_zero: bool = False, sparse: bool = False) -> Flow:
    use.require("sparse", sparse, False)
    g, x = use.g, use.x
    table, ids = g.constant(use.weight()), g.cast(x, "int64").value
    # From Keras 3.3 a negative id counts from the end of the table.
    rows = g("gather", table, ids, g.constant(0)) if use.version.release >= (3, 3) else layers.embedding(g, table, ids)
    mask = Flow(g.truth(x), x.rank, None, "bool") if mask_zero else None
    return Flow(rows, x.rank + 1, mask)


def _masking(use: Use, *, mask_value: Any = 0.0) -> Flow:
    g, (x, value) = use.g, use.g.alike([use.x, use.g.flow(mask_value)])
    kept = g("largest", layers.is_unequal(g, x.value, value.value), [x.rank - 1])
    mask = Flow(g("squeeze", kept, [x.rank - 1]), x.rank - 1, None, "bool")
    return replace(x, value=g("where", kept, x.value, g.like(x.value, 0)), mask=mask)


def _window(use: Use, size: Sizes, stride: Sizes, dilation: Sizes, padding: str, data_format: str) -> layers.Window:
    use.require("data_format", data_format, "channels_last")
    use.require("padding", padding, "valid", "causal", "same")
    if use.x.rank != 3:
        raise UnsupportedError(f"its input has {use.x.rank} axes, and not three")
    size, stride, dilation = (int(np.ravel(each).item()) for each in (size, stride, dilation))
    pads: dict[str, Any] = {"valid": (0, 0), "causal": ((size - 1) * dilation, 0), "same": "end"}
    return layers.Window(size, stride, dilation, pads[padding])


def _convolution(
    use: Use,
    *,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str = "channels_last",
    dilation_rate: Sizes = 1,
    groups: int = 1,
    activation: Any = None,
    use_bias: bool = True,
) -> Flow:
    window = _window(use, kernel_size, strides, dilation_rate, padding, data_format)
    weights, bias = use.weight().transpose(2, 0, 1), use.weight() if use_bias else None
    y = layers.convolution(use.g, use.real, [window], weights, bias, groups, use.linear)
    return Flow(_activated(use, y, activation), 3)


def _pooling(
    pool: Callable[..., int],
    use: Use,
    *,
    pool_size: Sizes,
    strides: Sizes,
    padding: str = "valid",
    data_format: str = "channels_last",
) -> Flow:
    return Flow(pool(use.g, use.real, [_window(use, pool_size, strides, 1, padding, data_format)]), 3)


def _global_pooling(op: str, use: Use, *, data_format: str = "channels_last", keepdims: bool = False) -> Flow:
    use.require("data_format", data_format, "channels_last")
    g, x = use.g, use.real
    if use.mask is None:
        pooled = g(op, x, [1])
    else:
        live = g("unsqueeze", use.flags(use.mask, 2), [2])
        weights, x = g("to_float", live), g("where", live, x, 0.0)
        if use.mask.dtype != "bool" and use.version.release < (3, 15):  # a mask of numbers weighs the steps
            weights = g("unsqueeze", g.cast(use.mask, "float32").value, [2])
            x = g("multiply", x, weights)
        pooled = g("divide", g("sum", x, [1]), g("sum", weights, [1]))
    return Flow(pooled, 3) if keepdims else Flow(g("squeeze", pooled, [1]), 2)


def _along(use: Use, axes: list[int]) -> Any:
    """The next weight, which lies along those axes."""
    return np.expand_dims(use.weight(), [at - axes[0] for at in range(axes[0], use.x.rank) if at not in axes])


def _scaled(use: Use, x: int, gamma: Any, beta: Any) -> Flow:
    x = x if gamma is None else use.g("multiply", x, gamma)
    return use.keeping(x if beta is None else use.g("add", x, beta))


def _norm_axes(use: Use, axis: Sizes) -> list[int]:
    if (axes := axes_of(axis, use.x.rank)) != [each % use.x.rank for each in np.ravel(axis)]:
        raise UnsupportedError(f"its axes {axis} are not in ascending order")
    return axes


def _layer_norm(
    use: Use,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    rms_scaling: bool = False,
) -> Flow:
    g, x, axes = use.g, use.real, _norm_axes(use, axis)
    if rms_scaling:  # in spite of its name it divides by the deviation from the mean
        centred = g("subtract", x, g("mean", x, axes))
        y = g("divide", x, g("sqrt", g("add", g("mean", g("multiply", centred, centred), axes), float(epsilon))))
    else:
        y = layers.normalised(g, x, axes, epsilon)
    gamma = _along(use, axes) if scale or rms_scaling else None
    return _scaled(use, y, gamma, _along(use, axes) if center and not rms_scaling else None)


def _batch_norm(
    use: Use,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    renorm: bool = False,
) -> Flow:
    axes = _norm_axes(use, axis)
    gamma, beta, mean, variance = (_along(use, axes) if has else None for has in (scale, center, True, True))
    assert variance is not None
    del use.weights[: 3 * renorm]  # these statistics serve only in training
    gain = 1 / np.sqrt(variance.astype(np.float64) + epsilon)
    return _scaled(use, use.g("multiply", use.g("subtract", use.real, mean), gain), gamma, beta)


def _relu(use: Use, *, max_value: float | None = None, negative_slope: float = 0.0, threshold: float = 0.0) -> Flow:
    use.require("threshold", threshold, 0.0)
    g, x = use.g, use.real
    y = layers.leaky_relu(g, x, g.constant(float(negative_slope))) if negative_slope else g("maximum", x, 0.0)
    return use.keeping(y if max_value is None else g("minimum", y, float(max_value)))


def _leaky_relu(use: Use, *, negative_slope: float | None = None, alpha: float = 0.3) -> Flow:
    return _relu(use, negative_slope=alpha if negative_slope is None else negative_slope)


def softmax(use: Use, *, axis: Sizes | None = -1) -> Flow:
    g, x, rank = use.g, use.real, use.x.rank
    if use.mask is not None:
        if use.mask.dtype != "bool":
            raise UnsupportedError(f"its mask has the type {use.mask.dtype}")
        x = g("where", use.flags(use.mask, rank), x, MASKED_LOGIT)
    if len(axes := list(range(rank)) if axis is None else axes_of(axis, rank)) == 1:
        y = g("softmax", x, g.constant(axes[0]))
    else:
        powers = g("exp", g("subtract", x, g("largest", x, axes)))
        y = g("divide", powers, g("sum", powers, axes))
    if use.mask is not None and use.version.release >= (3, 10):
        y = g("where", use.mask.value, y, 0.0)
    return use.keeping(y)


def _moved(use: Use, value: int, rank: int) -> Flow:
    return Flow(value, rank, None, use.x.dtype)


def _flatten(use: Use, *, data_format: str | None = None) -> Flow:
    use.require("data_format", data_format, "channels_last", None)
    return _moved(use, use.g("flatten", use.x.value, use.g.constant(1)), 2)


def _reshape(use: Use, *, target_shape: list[int]) -> Flow:
    return _moved(use, use.g("reshape", use.x.value, [0, *target_shape], None), 1 + len(target_shape))


def _repeat(use: Use, *, n: int) -> Flow:
    return _moved(use, use.g("expand", use.g("unsqueeze", use.x.value, [1]), [1, n, 1]), 3)


# These work on the last axis, or value by value, so TimeDistributed changes nothing about them.
BY_STEP: dict[str, Translator] = {
    "Dense": _dense,
    "Activation": lambda use, *, activation: use.keeping(_activated(use, use.real, activation)),
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    **dict.fromkeys(["Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout"], lambda use: use.x),
    "Identity": lambda use: use.x if use.version.major == 3 else replace(use.x, mask=None),
}
TRANSLATIONS: dict[str, Translator] = {
    **BY_STEP,
    "Embedding": _embedding,
    "Masking": _masking,
    "Conv1D": _convolution,
    "MaxPooling1D": partial(_pooling, layers.max_pooling),
    "AveragePooling1D": partial(_pooling, layers.average_pooling),
    "GlobalMaxPooling1D": partial(_global_pooling, "largest"),
    "GlobalAveragePooling1D": partial(_global_pooling, "mean"),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Softmax": softmax,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": lambda use, *, dims: _moved(use, use.g("transpose", use.x.value, [0, *dims]), use.x.rank),
    "RepeatVector": _repeat,
}
