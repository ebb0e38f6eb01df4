"""Keras's layers in a graph's operators. Each raises UnsupportedError for what it cannot give exactly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from leanlstm.adapters.keras.settings import HARD_SIGMOID_SLOPES, UnsupportedError
from leanlstm.core import Affine, LinearMap, Network
from leanlstm.core.arrays import Array
from leanlstm.core.graph import layers
from leanlstm.core.graph.builder import GraphBuilder


class Flow(NamedTuple):
    """A tensor of Keras. Its mask has all its axes but the last."""

    value: int
    rank: int
    mask: int | None = None


@dataclass
class Use:
    """One call of a layer. An option is taken out as it is read, so those that are left are unknown."""

    g: GraphBuilder
    name: str
    options: dict[str, Any]
    inputs: list[Flow]
    weights: list[Array]
    major: int

    @property
    def x(self) -> Flow:
        if len(self.inputs) != 1:
            raise UnsupportedError(f"it is given {len(self.inputs)} inputs")
        return self.inputs[0]

    def option(self, name: str, default: Any = None) -> Any:
        return self.options.pop(name, default)

    def single(self, name: str) -> int:
        """A size, which Keras may write as a list of one."""
        (size,) = np.ravel(self.option(name)).tolist()
        return int(size)

    def require(self, name: str, *values: Any) -> None:
        """The first is the default."""
        if (found := self.option(name, values[0])) not in values:
            raise UnsupportedError(f"its {name} is {found!r}, and only {values[0]!r} is supported")

    def weight(self, present: bool = True) -> Array | None:
        return self.weights.pop(0) if present else None

    def linear(self, x: int, matrix: Array, bias: Array | None) -> int:
        self.g.parts.setdefault(self.name, Affine(LinearMap.of(matrix), bias))
        return self.g.add_layer("linear", self.name, [x], 1)[0]

    def bias(self) -> Array | None:
        return self.weight(self.option("use_bias", True))

    def window(self, size: int, dilation: int = 1) -> layers.Window:
        self.require("data_format", "channels_last")
        pads: dict[str, Any] = {"valid": (0, 0), "causal": ((size - 1) * dilation, 0), "same": "end"}
        return layers.Window(size, self.single("strides"), dilation, pads[self.option("padding")])

    def activated(self, x: int) -> int:
        g, name = self.g, self.option("activation") or "linear"
        functions: dict[str, Callable[[], int]] = {
            "linear": lambda: x,
            "relu": lambda: g("maximum", x, 0.0),
            "sigmoid": lambda: g("sigmoid", x),
            "tanh": lambda: g("tanh", x),
            "exponential": lambda: g("exp", x),
            "softmax": lambda: g("softmax", x, g.constant(-1)),
            "log_softmax": lambda: layers.log_softmax(g, x, -1),
            "leaky_relu": lambda: layers.leaky_relu(g, x, g.constant(0.2)),
            "hard_sigmoid": lambda: layers.hard_sigmoid(g, x, HARD_SIGMOID_SLOPES[self.major], 0.5),
            "elu": lambda: layers.elu(g, x, 1.0),
            "gelu": lambda: layers.gelu(g, x),
            "softplus": lambda: layers.softplus(g, x),
            "silu": lambda: g("multiply", x, g("sigmoid", x)),
            "swish": lambda: g("multiply", x, g("sigmoid", x)),
        }
        if not isinstance(name, str) or name not in functions:
            raise UnsupportedError(f"its activation {name!r:.80} is not one of {', '.join(functions)}")
        return functions[name]()

    def keeping(self, value: int) -> Flow:
        """A result with the input's rank and mask."""
        return self.x._replace(value=value)


def recurrent(use: Use, network: Network, *, both: bool) -> list[Flow]:
    """The state, as it is passed and returned, has each cell's h and then its c."""
    g, (x, *first), count = use.g, use.inputs, len(network.kind.state)
    inner = use.options["layer"]["config"] if both else use.options
    if inner.get("stateful") or inner.get("time_major"):
        raise UnsupportedError("it is stateful or time-major; pass its state as inputs, and pair them with state=")
    g.parts.setdefault(use.name, replace(network, repeats_output=False, processing_order=False))
    state = [
        g("concatenate", g.constant(0), *(g("unsqueeze", each.value, [0]) for each in first[at::count]))
        if first and at < count
        else None
        for at in range(2)
    ]
    mask = None if x.mask is None else g("transpose", x.mask, None)
    y, *last = g.add_layer("recurrent", use.name, [g("transpose", x.value, [1, 0, 2]), None, *state, mask], 3)
    if network.processing_order:
        y, mask = (None if each is None else g("slice", each, [-1], [-(2**62)], [0], [-1]) for each in (y, mask))  # type: ignore[assignment]
    if mask is not None and network.repeats_output:
        y = g("hold", y, mask)
    cells = range(sum(map(len, network.layers)))
    states = [Flow(g("gather", each, g.constant(at), g.constant(0)), 2) for at in cells for each in last[:count]]
    if inner.get("return_sequences"):
        output = Flow(g("transpose", y, [1, 0, 2]), 3, x.mask)
    elif both:
        if mask is not None and first:
            raise UnsupportedError("it has both a mask and an initial state, and returns only its last output")
        output = Flow(g("concatenate", g.constant(-1), states[0].value, states[count].value), 2)
    else:
        output = Flow(g("gather", y, g.constant(-1), g.constant(0)), 2)
    return [output, *states] if inner.get("return_state") else [output]


def _dense(use: Use) -> Flow:
    use.option("units")
    return use.keeping(use.activated(use.linear(use.x.value, use.weights.pop(0).T, use.bias())))


def _embedding(use: Use) -> Flow:
    g, x = use.g, use.x
    use.option("output_dim")
    ids = g("to_int64", x.value) if g.is_real(x.value) else x.value
    mask = layers.is_unequal(g, x.value, g.like(x.value, 0)) if use.option("mask_zero") else None
    return Flow(g("gather", use.weights.pop(0), ids, g.constant(0)), x.rank + 1, mask)


def _masking(use: Use) -> Flow:
    g, x = use.g, use.x
    unequal = layers.is_unequal(g, x.value, g.constant(float(use.option("mask_value", 0.0))))
    kept = g("largest", g("to_float", unequal), [-1])
    return Flow(g("multiply", x.value, kept), x.rank, g("to_int64", g("squeeze", kept, [-1])))


def _convolution(use: Use) -> Flow:
    use.option("filters")
    kernel, window = use.weights.pop(0), use.window(use.single("kernel_size"), use.single("dilation_rate"))
    weights, groups = kernel.transpose(2, 0, 1), use.option("groups", 1)
    return Flow(
        use.activated(layers.convolution(use.g, use.x.value, [window], weights, use.bias(), groups, use.linear)), 3
    )


def _pooling(pool: Callable[..., int], use: Use) -> Flow:
    return Flow(pool(use.g, use.x.value, [use.window(use.single("pool_size"))]), 3)


def _global_pooling(op: str, use: Use) -> Flow:
    g, x = use.g, use.x
    use.require("data_format", "channels_last")
    if op == "mean" and x.mask is not None:
        weights = g("unsqueeze", g("to_float", x.mask), [2])
        pooled = g("divide", g("sum", g("multiply", x.value, weights), [1]), g("sum", weights, [1]))
    else:
        pooled = g(op, x.value, [1])
    return Flow(pooled, 3) if use.option("keepdims") else Flow(g("squeeze", pooled, [1]), 2)


def _scaled(use: Use, x: int) -> Flow:
    """By the gamma and the beta that a norm has."""
    for op, key in (("multiply", "scale"), ("add", "center")):
        if (weight := use.weight(use.option(key, True))) is not None:
            x = use.g(op, x, weight)
    return use.keeping(x)


def _require_last_axis(use: Use) -> None:
    use.require("axis", -1, [-1], use.x.rank - 1, [use.x.rank - 1])


def _layer_norm(use: Use) -> Flow:
    _require_last_axis(use)
    return _scaled(use, layers.normalised(use.g, use.x.value, [-1], use.option("epsilon", 1e-3)))


def _batch_norm(use: Use) -> Flow:
    _require_last_axis(use)
    use.option("momentum")
    variance, mean = use.weights.pop(), use.weights.pop()
    gain = 1 / np.sqrt(variance.astype(np.float64) + use.option("epsilon", 1e-3))
    return _scaled(use, use.g("multiply", use.g("subtract", use.x.value, mean), gain))


def _relu(use: Use) -> Flow:
    g, most, slope = use.g, use.option("max_value"), use.option("negative_slope")
    y = layers.leaky_relu(g, use.x.value, g.constant(float(slope))) if slope else g("maximum", use.x.value, 0.0)
    return use.keeping(y if most is None else g("minimum", y, float(most)))


def _leaky_relu(use: Use) -> Flow:
    slope = use.option("negative_slope", use.option("alpha"))
    return use.keeping(layers.leaky_relu(use.g, use.x.value, use.g.constant(float(slope))))


def _softmax(use: Use) -> Flow:
    _require_no_mask(use)
    return use.keeping(use.g("softmax", use.x.value, use.g.constant(use.single("axis"))))


def _dropout(use: Use) -> Flow:
    for name in ("rate", "stddev", "noise_shape"):
        use.option(name)
    return use.x


def _require_no_mask(use: Use) -> None:
    if any(each.mask is not None for each in use.inputs):
        raise UnsupportedError("its input has a mask, which releases of Keras treat differently in this layer")


def _merge(op: str, use: Use) -> Flow:
    _require_no_mask(use)
    rank = max(each.rank for each in use.inputs)
    # Keras gives an input of a lower rank new axes after the batch.
    values = [
        use.g("unsqueeze", x.value, np.arange(1, 1 + rank - x.rank)) if x.rank < rank else x.value for x in use.inputs
    ]
    return Flow(reduce(partial(use.g, op), values), rank)


def _average(use: Use) -> Flow:
    total = _merge("add", use)
    return total._replace(value=use.g("divide", total.value, float(len(use.inputs))))


def _concatenate(use: Use) -> Flow:
    first, axis = use.inputs[0], use.option("axis", -1)
    if len({each.mask for each in use.inputs}) > 1 or axis % first.rank != first.rank - 1:
        _require_no_mask(use)
    return first._replace(value=use.g("concatenate", use.g.constant(axis), *(each.value for each in use.inputs)))


def _dot(use: Use) -> Flow:
    g, (a, b) = use.g, use.inputs
    pairs = zip((a, b), np.broadcast_to(use.option("axes"), 2).tolist(), strict=True)
    if max(a.rank, b.rank) > 3:
        raise UnsupportedError("its inputs have more than three axes")
    # Each as (batch, others, the axis that is summed).
    left, right = (
        g("unsqueeze", x.value, [1])
        if x.rank == 2
        else x.value
        if axis % 3 == 2
        else g("transpose", x.value, [0, 2, 1])
        for x, axis in pairs
    )
    product = g("matmul", left, g("transpose", right, [0, 2, 1]))
    return Flow(product, 3) if a.rank == b.rank == 3 else Flow(g("flatten", product, g.constant(1)), 2)


def _flatten(use: Use) -> Flow:
    use.require("data_format", "channels_last", None)
    return Flow(use.g("flatten", use.x.value, use.g.constant(1)), 2)


def _reshape(use: Use) -> Flow:
    shape = [0, *use.option("target_shape")]
    return Flow(use.g("reshape", use.x.value, shape, None), len(shape))


def _repeat(use: Use) -> Flow:
    return Flow(use.g("expand", use.g("unsqueeze", use.x.value, [1]), [1, use.option("n"), 1]), 3)


Translator = Callable[[Use], Flow]

# These work on the last axis, or value by value, so TimeDistributed changes nothing about them.
BY_STEP: dict[str, Translator] = {
    "Dense": _dense,
    "Activation": lambda use: use.keeping(use.activated(use.x.value)),
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    **dict.fromkeys(["Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "Identity"], _dropout),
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
    "Softmax": _softmax,
    **{name: partial(_merge, name.lower()) for name in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    "Average": _average,
    "Concatenate": _concatenate,
    "Dot": _dot,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": lambda use: Flow(use.g("transpose", use.x.value, [0, *use.option("dims")]), use.x.rank),
    "RepeatVector": _repeat,
}
